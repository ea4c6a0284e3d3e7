"""What tuning may decide for one layer on a CPU, in place of the schedules' heuristics."""

from collections.abc import Iterable

from chervil.frozen import frozen
from chervil.ir import build, ops
from chervil.ir.composites import Composite
from chervil.ir.graph import Check, TensorType, Value


@frozen
class Choice:
    """0 leaves a choice to the heuristic."""

    vectors: int = 0  # the register tile's NR, in vectors
    block_eighths: int = 0  # of the core's cache, that a block of weights takes
    patch: int = 0  # the side of Winograd's patches, or 1 to convolve directly


@frozen
class Chosen(Composite):
    """A matmul or a channels-last convolution, with what tuning chose for it."""

    layer: ops.MatMul | ops.Conv
    choice: Choice

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.layer.infer(*inputs)

    def checks(self, *inputs: TensorType) -> Iterable[Check]:
        return self.layer.checks(*inputs)

    def decompose(self, *inputs: Value) -> Value:
        return build.apply(self.layer, *inputs)
