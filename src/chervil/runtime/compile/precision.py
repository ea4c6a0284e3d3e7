"""What each precision does to the graph, and what it lets lowering do."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.files import digest_of
from chervil.frozen import frozen
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph
from chervil.ir.target import Numerics, Target

_NEEDS = {
    "fp16": "is for GPUs",
    "bf16": "needs a CPU with AVX512-BF16 or Arm's BF16 instructions",
    "q7.8": "is for OpenVX",
}


class Ranges(dict[str, str]):
    """What calibration found, as a saved engine holds it: each layer's minimum, maximum and mean inputs, in base64."""

    @staticmethod
    def of(arrays: Mapping[str, Array]) -> Ranges:
        return Ranges({layer: base64.b64encode(x.astype("<f4").tobytes()).decode() for layer, x in arrays.items()})

    def arrays(self) -> dict[str, Array]:
        return {layer: np.frombuffer(base64.b64decode(text), "<f4").reshape(3, -1) for layer, text in self.items()}

    def magnitudes(self) -> dict[str, float]:
        return {layer: float(np.abs(x[:2]).max()) for layer, x in self.arrays().items()}


def expect_precision(name: str, allowed: Sequence[str], where: str) -> None:
    if name not in allowed:
        problem = f"precision={name!r} is not for {where}, which takes {', '.join(map(repr, allowed))}"
        raise UnsupportedError(f"{problem}. It {_NEEDS[name]}" if name in _NEEDS else problem)


@frozen
class Precision:
    name: str
    ranges: Ranges
    finds_ranges: str = ""  # the precision whose calibration the plans serve
    winograd: bool = True

    @property
    def key(self) -> str:
        ranges = digest_of(json.dumps(self.ranges, sort_keys=True).encode())
        return f"{self.name} {self.finds_ranges} {self.winograd} {ranges}"

    def before_rules(self, graph: Graph, target: Target) -> Graph:
        from chervil.passes import int8, magnitudes, optimize
        from chervil.passes.statistics import with_statistics

        if self.finds_ranges == "int8":
            return with_statistics(graph, int8.watcher)
        if self.finds_ranges:
            return with_statistics(optimize(graph), magnitudes.watcher)
        return int8.quantize(graph, self.ranges.arrays(), target) if self.name == "int8" else graph

    def after_rules(self, graph: Graph) -> Graph:
        from chervil.passes.fp16 import store_in_float16

        return store_in_float16(graph) if self.name == "fp16" else graph

    @property
    def numerics(self) -> Numerics:
        magnitudes = self.ranges.magnitudes() if self.name == "q7.8" else {}
        return Numerics(self.name, self.winograd, tuple(magnitudes.items()))


EXACT = Precision("exact", Ranges())
