"""The parts of reductions and normalisation that CPU and GPU schedules share."""

from collections.abc import Callable
from typing import TypeAlias

from chervil.ir import composites, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Node
from chervil.ir.kernel import Opcode
from chervil.ir.strides import unflatten
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index

RowReader: TypeAlias = Callable[[Dim, Reg | None], Reg]  # from a position and a mask


class Reduction:
    """The elements of a `Reduce` node's input that make each element of its result, with the reduced axes flattened."""

    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, ops.Reduce)
        self.op, (self.x,), self.dtype = node.op, node.inputs, dtypes.compute_type(node.inputs[0].dtype)
        self.axes = [axis for axis in self.op.axes if self.x.shape[axis] != 1]
        self.shape = [self.x.shape[axis] for axis in self.axes]
        self.extent = dims.product(self.shape)

    def read(self, e: Elements, index: Index, position: Dim, mask: Reg | None = None) -> Reg:
        inner = dict(zip(self.axes, unflatten(position, self.shape)))
        return e.at(self.x, [inner.get(axis, i) for axis, i in enumerate(index[len(index) - self.x.rank :])], mask)


def normalized(op: composites.Normalize, length: Dim, summed: Callable[[RowReader], Reg], read: RowReader) -> RowReader:
    def mean(of: RowReader) -> Reg:
        total = summed(of)
        return total / total.builder.index(length).cast(total.dtype)

    centre = mean(read) if op.centred else None
    deviation: RowReader = read if centre is None else lambda i, mask: read(i, mask) - centre
    scale = 1.0 / (mean(lambda i, mask: (d := deviation(i, mask)) * d) + op.epsilon).apply(Opcode.SQRT)
    return lambda i, mask: deviation(i, mask) * scale
