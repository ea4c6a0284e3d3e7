"""Which precisions a device gives, and what each does to the graph and the target."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.files import digest_of
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph
from chervil.ir.target import AnyTarget, GpuTarget, Target


class Ranges(dict[str, str]):
    """What calibration found, as a saved engine holds it: each layer's least, largest and mean inputs, in base64."""

    @staticmethod
    def of(arrays: Mapping[str, Array]) -> Ranges:
        return Ranges({layer: base64.b64encode(x.astype("<f4").tobytes()).decode() for layer, x in arrays.items()})

    def arrays(self) -> dict[str, Array]:
        return {layer: np.frombuffer(base64.b64decode(text), "<f4").reshape(3, -1) for layer, text in self.items()}


def expect_precision(name: str, target: AnyTarget) -> None:
    if name == "fp16" and not isinstance(target, GpuTarget):
        raise UnsupportedError("precision='fp16' is for GPUs, and the device is the CPU")
    if name == "bf16" and not (isinstance(target, Target) and "bf16" in target.features):
        need = "needs a CPU with AVX512-BF16 or Arm's BF16 instructions"
        raise UnsupportedError(f"precision='bf16' {need}, and the device is {target.description}")


@dataclass(frozen=True)
class Precision:
    name: str
    ranges: Ranges
    finds_ranges: bool = False  # the plans are those of a calibration

    @property
    def key(self) -> str:
        return f"{self.name} {self.finds_ranges} {digest_of(json.dumps(self.ranges, sort_keys=True).encode())}"

    def before_rules(self, graph: Graph, target: AnyTarget) -> Graph:
        from chervil.passes import int8

        if self.finds_ranges:
            return int8.with_statistics(graph)
        return int8.quantize(graph, self.ranges.arrays(), target) if self.name == "int8" else graph

    def after_rules(self, graph: Graph) -> Graph:
        from chervil.passes.fp16 import store_in_halves

        return store_in_halves(graph) if self.name == "fp16" else graph

    def target(self, target: AnyTarget) -> AnyTarget:
        return (
            replace(target, multiplies_bfloat16=True) if isinstance(target, Target) and self.name == "bf16" else target
        )


EXACT = Precision("exact", Ranges())
