"""What a launch really does, for the profiler."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chervil.frozen import frozen
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import Array

# By the first word of an operator's label, before or after instruction selection.
_KINDS = {
    **{x: x for x in ("conv", "matmul", "attention", "softmax", "pool", "reduce", "gather", "scatter", "concat")},
    **{x: x for x in ("sort", "forest", "determinant")},
    "normalize": "norm",
    "cumulative": "scan",
    "append": "concat",
    "pack": "copy",
    "fftpass": "fft",
    "quantizeactivations": "quantize",
    "suppress": "nms",
    "suppressbykeys": "nms",
}


def kind_of(label: str) -> str | None:
    """Of an operator that does more than map or move each element."""
    return _KINDS.get(label.partition("_")[0])


@frozen
class Masking:
    """Which keys the queries of an `Attention` see. Its kernels skip the others."""

    queries: Dim
    keys: Dim
    causal: bool
    window: int
    kv_bytes: Dim
    length: Dim  # the keys in use; or with `lengths_in`, how many int64 lengths lie there
    lengths_in: int | None = None  # a position in the launch's buffers

    def sizes(self) -> Shape:
        return self.queries, self.keys, self.kv_bytes, self.length

    def shares(self, queries: int, keys: int, lengths: Array) -> tuple[float, float]:
        """Of all pairs of a query and a key, those that count; and of all keys, those that some query sees."""
        if not queries * keys * lengths.size:
            return 0, 0
        length = np.clip(lengths.reshape(-1, 1), 0, keys)
        ends = np.maximum(length - queries, 0) + np.arange(1, queries + 1)
        stops = np.minimum(ends if self.causal else np.full_like(ends, keys), length)
        starts = np.clip(ends - self.window if self.window else 0, 0, stops)
        return float(np.mean(stops - starts)) / keys, float(np.mean(stops[:, -1] - starts[:, 0])) / keys


@frozen
class Work:
    """An attention's counts are those without its `masking`, which may depend on data."""

    kind: str = ""
    shape: Shape = ()  # of the result, in the order in which it is stored
    operations: Dim = 0  # two for each multiply-add of the algorithm that runs
    instruction: str = ""  # that does them: a `MatrixInstruction`'s opcode, or the type of plain multiply-adds
    nbytes: Dim = 0  # of its buffers' parts that it reads or writes, each counted once
    masking: Masking | None = None

    def sizes(self) -> Shape:
        return *self.shape, self.operations, self.nbytes, *(self.masking.sizes() if self.masking else ())

    def with_sizes(self, new: Callable[[Dim], Dim]) -> "Work":
        if x := self.masking:
            x = replace(x, queries=new(x.queries), keys=new(x.keys), kv_bytes=new(x.kv_bytes), length=new(x.length))
        return Work(self.kind, tuple(map(new, self.shape)), new(self.operations), self.instruction, new(self.nbytes), x)
