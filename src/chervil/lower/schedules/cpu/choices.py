"""What tuning may decide for one layer on a CPU, in place of the schedules' own rules."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from chervil.ir import build, ops
from chervil.ir.composites import Composite
from chervil.ir.graph import Check, TensorType, Value
from chervil.ir.target import CpuTarget


@dataclass(frozen=True)
class Choice:
    """0 leaves a choice to the rule."""

    vectors: int = 0  # across the register tile
    block_eighths: int = 0  # of the core's cache, that a block of weights takes
    patch: int = 0  # the side of Winograd's patches, or 1 to convolve directly


@dataclass(frozen=True)
class Chosen(Composite):
    """A product or a convolution, to be scheduled so."""

    layer: ops.MatMul | ops.Conv
    choice: Choice

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.layer.infer(*inputs)

    def checks(self, *inputs: TensorType) -> Iterable[Check]:
        return self.layer.checks(*inputs)

    def decompose(self, *inputs: Value) -> Value:
        return build.apply(self.layer, *inputs)

    def applied_to(self, target: CpuTarget) -> CpuTarget:
        choice = self.choice
        return replace(target, tile_vectors=choice.vectors, block_eighths=choice.block_eighths, patch=choice.patch)
