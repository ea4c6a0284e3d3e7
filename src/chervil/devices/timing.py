"""What a profiled run records of each launch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from chervil.ir import dims
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import INT64, Array
from chervil.ir.graph import TensorType
from chervil.ir.plan import Launch, Port
from chervil.ir.work import Work

MAX_SPANS = 10_000  # of one launch, so that a long loop's profile stays small


class Span(NamedTuple):
    """One call. It began at this time of `perf_counter`."""

    began: float
    seconds: float
    sizes: Mapping[Symbol, int]


@dataclass
class Timing:
    """One launch in one run, summed over the iterations of a loop. The counts are those of `Launch` and its `Work`."""

    launch: Launch
    seconds: float = 0
    calls: int = 0
    flops: int = 0
    traffic: int = 0
    operations: int = 0
    nbytes: int = 0
    spans: list[Span] = field(default_factory=list)

    def add(self, span: Span, read: Callable[[Port], Array] | None) -> None:
        """`read` gives a buffer's contents."""
        launch, sizes = self.launch, span.sizes
        operations, nbytes = dims.evaluate(launch.work.operations, sizes), dims.evaluate(launch.work.nbytes, sizes)
        if x := launch.work.masking:
            queries, keys, kv_bytes, length = (dims.evaluate(n, sizes) for n in x.sizes())
            lengths = np.array([length])
            if x.lengths_in is not None and read:
                lengths = read(Port("", TensorType(INT64, (length,)), launch.buffers[x.lengths_in]))
            pairs, seen = x.shares(queries, keys, lengths)
            operations, nbytes = round(operations * pairs), max(nbytes - round(kv_bytes * (1 - seen)), 0)
        self.seconds += span.seconds
        self.calls += 1
        self.flops += dims.evaluate(launch.flops, sizes)
        self.traffic += dims.evaluate(launch.traffic, sizes)
        self.operations += operations
        self.nbytes += nbytes
        if self.calls <= MAX_SPANS:
            self.spans.append(span)


def symbols_in(launch: Launch) -> frozenset[Symbol]:
    """Those that a span needs."""
    return dims.symbols_of(launch.flops, launch.traffic, *launch.work.sizes())


def host_launch(label: str, origin: tuple[str, ...], results: Sequence[Port] = (), kind: str = "host") -> Launch:
    """Stands in a profile for a step that is no kernel."""
    return Launch("", label=label, origin=origin, work=Work(kind, results[0].type.shape if results else ()))
