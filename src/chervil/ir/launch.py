"""The operator that runs a hand-written kernel."""

from collections.abc import Iterator
from typing import ClassVar

from chervil.forking import cached_property
from chervil.frozen import frozen
from chervil.ir import dims, ops, simt
from chervil.ir.dims import Shape
from chervil.ir.graph import Check, Op, TensorType


@frozen
class RunKernel(Op):
    """Runs a `simt.Program` on a grid. The results are the operands that it writes to, as it leaves them.

    There is an argument for each parameter: a pointer's is the position of an operand, and a number's is its bits.
    """

    encoded: str
    grid: Shape  # x, y and z
    block: tuple[int, ...]
    shared_bytes: int
    arguments: Shape
    is_effect: ClassVar[bool] = True

    @cached_property
    def program(self) -> simt.Program:
        return simt.decode(self.encoded)

    @cached_property
    def operand_of(self) -> dict[int, int]:
        """For each space that is a buffer."""
        pairs = zip(self.program.parameters, self.arguments)
        return {x.space: dims.evaluate(position, {}) for x, position in pairs if x.space is not None}

    @cached_property
    def written(self) -> list[int]:
        return sorted({self.operand_of[space] for space in self.program.written & self.operand_of.keys()})

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        ops.expect(self.written, "the kernel writes to no tensor")
        return tuple(inputs[position] for position in self.written)

    def checks(self, *inputs: TensorType) -> Iterator[Check]:
        for size in self.grid:
            yield Check(0, "at_most", size, "the size of a grid")
            yield Check(size, "at_most", 2**31 - 1, "the size of a grid")

    @property
    def label(self) -> str:
        return "cuda_kernel"
