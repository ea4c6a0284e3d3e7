"""What the operators that only move elements do at each index. A schedule assigns the indices to threads."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from chervil.ir import ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.graph import Node, Value
from chervil.ir.strides import flatten
from chervil.lower.codegen import functions
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index

Body: TypeAlias = Callable[[Elements, Index, Reg | None], object]


def replaced(index: Index, axis: int, position: Dim) -> list[Dim]:
    """The index, with another position along one axis."""
    return [*index[:axis], position, *index[axis + 1 :]]


def copy(x: Value) -> tuple[Shape, Body]:
    return x.shape, lambda e, index, mask: e.write(index, e.at(x, index, mask), mask)


def concat(node: Node) -> Iterator[tuple[Shape, Body]]:
    op = node.op
    assert isinstance(op, ops.Concat | ops.Append)

    def place(part: Value, start: Dim, e: Elements, index: Index, mask: Reg | None) -> None:
        e.write(replaced(index, op.axis, index[op.axis] + start), e.at(part, index, mask), mask)

    start, parts = (op.start, node.inputs[1:]) if isinstance(op, ops.Append) else (0, node.inputs)
    for part in parts:
        if 0 not in part.shape:
            yield part.shape, partial(place, part, start)
        start += part.shape[op.axis]


def update(e: Elements, node: Node, index: Index, mask: Reg | None = None) -> None:
    """Apply one element of a scatter's updates to its result."""
    assert isinstance(node.op, ops.Scatter)
    x, updates, *indices = node.inputs
    rank = max(i.rank for i in indices)
    found, valid = e.looked_up(node, x.shape, [e.lined_up(i, index[:rank]) for i in indices], None)
    with e.builder.when(valid):
        place, element = [*found, *index[rank:]], e.at(updates, index, mask)
        if node.op.function:
            element = functions.elementwise(
                node.op.function, e.load(node.output, flatten(place, x.shape), mask), element
            )
        e.write(place, element, mask)
