"""What each precision does to the graph, and what it lets lowering do."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.files import digest_of
from chervil.frozen import frozen
from chervil.ir import dtypes
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph
from chervil.ir.target import Numerics, Target

_STORED_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
_NEEDS = {
    "fp16": "is for GPUs",
    "tf32": "needs CUDA and a GPU of compute capability 8.0 or more",
    "bf16": "needs a CPU with AVX512-BF16 or Arm's BF16 instructions, or CUDA and compute capability 8.0 or more",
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
    model_type: str = ""  # see `for_model`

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

    def for_model(self, graph: Graph, target: Target) -> Precision:
        """On tensor cores, a 16-bit model's own precision allows TF32, which has float16's bits and float32's range."""
        if self.name != "exact" or not target.tensor_core_types:
            return self
        from chervil.passes.fp16 import is_narrow_decoder, type_of_layers

        if (dtype := type_of_layers(graph)) is not None:
            return replace(self, name="tf32", model_type=dtypes.name_of(dtype))
        return replace(self, name="tf32") if is_narrow_decoder(graph) else self

    def after_rules(self, graph: Graph, target: Target) -> Graph:
        from chervil.passes.fp16 import store_in_16_bits

        name = _STORED_TYPES.get(self.name, self.model_type)
        is_multiplied = name in target.tensor_core_types
        if not (is_multiplied or self.name == "fp16"):
            return graph
        return store_in_16_bits(graph, dtypes.from_name(name), is_multiplied, is_safe=bool(self.model_type))

    @property
    def numerics(self) -> Numerics:
        magnitudes = self.ranges.magnitudes() if self.name == "q7.8" else {}
        return Numerics(self.name, self.winograd, tuple(magnitudes.items()))


EXACT = Precision("exact", Ranges())
