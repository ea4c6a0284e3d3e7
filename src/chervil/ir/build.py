"""Functions that make graph nodes. They broadcast as NumPy does, and skip a view that would change nothing."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from chervil.ir import dims, ops
from chervil.ir.dims import Dim, Expr, Shape
from chervil.ir.dtypes import FLOAT32, INT64, DType, is_16_bit_float
from chervil.ir.graph import Node, Op, TensorType, Value, setting

# A number or a dim takes the element type of the value beside it.
Operand: TypeAlias = Value | float | Expr

_implicit: ContextVar[bool] = ContextVar("implicit", default=False)


def apply(op: Op, *inputs: Value) -> Value:
    return Node(op, inputs).result(0)


def through(chain: Sequence[Node], x: Value) -> Value:
    """Applies the operators of a chain from `ops.under_views` to another value."""
    for node in chain:
        x = apply(node.op, x)
    return x


def parameter(name: str, dtype: Any, shape: Sequence[Dim]) -> Value:
    return apply(ops.Input(name, TensorType(np.dtype(dtype), tuple(shape))))


def constant(data: Any, dtype: Any = None) -> Value:
    return apply(ops.Constant(np.asarray(data, dtype)))


def sizes(elements: Sequence[Dim], shape: Sequence[int] | None = None) -> Value:
    """An int64 tensor of dims; a vector unless `shape` says otherwise."""
    shape = (len(elements),) if shape is None else tuple(shape)
    if dims.symbols_of(*elements):
        return apply(ops.Sizes(tuple(elements), shape))
    return constant(np.array(elements, INT64).reshape(shape))


def scalar(number: float | Expr, dtype: DType) -> Value:
    if isinstance(number, Expr):
        return cast(sizes([number], ()), dtype)
    if _implicit.get() and is_16_bit_float(dtype) and abs(float(np.asarray(number, dtype)) - number) > 0:
        return cast(constant(number, FLOAT32), dtype)  # an attribute keeps its digits and its range
    return constant(number, dtype)


def iota(length: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, ... along one axis of a tensor whose other axes have size 1."""
    return reshape(apply(ops.Iota(length)), [length if i == axis else 1 for i in range(rank)])


def implicit_casts(enabled: bool = True) -> setting[bool]:
    """Mark the casts to 16-bit floats that are made inside as a converter's own, which the model did not ask for."""
    return setting(_implicit, enabled)


def cast(x: Value, dtype: Any) -> Value:
    dtype = np.dtype(dtype)
    return x if x.dtype == dtype else apply(ops.Cast(dtype, _implicit.get() and is_16_bit_float(dtype)), x)


def rounded(x: Value) -> Value:
    """A 16-bit float as its type holds it, for a test of whether it overflowed."""
    return apply(ops.Cast(x.dtype), x) if is_16_bit_float(x.dtype) else x


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    return x if tuple(shape) == x.shape else apply(ops.Reshape(tuple(shape)), x)


def with_rank(x: Value, rank: int) -> Value:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == list(range(x.rank)) else apply(ops.Transpose(tuple(perm)), x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(destination % x.rank, perm.pop(source))
    return transpose(x, perm)


def broadcast(x: Value, shape: Sequence[Dim]) -> Value:
    x = with_rank(x, len(shape))
    return x if tuple(shape) == x.shape else apply(ops.Broadcast(tuple(shape)), x)


def slice_axis(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    starts: list[Dim] = [0] * x.rank
    steps, shape = [1] * x.rank, list(x.shape)
    starts[axis], steps[axis], shape[axis] = start, step, count
    return apply(ops.Slice(tuple(starts), tuple(steps), tuple(shape)), x)


def pad(x: Value, pads: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
    if all(pair == (0, 0) for pair in pads):
        return x
    return apply(ops.Pad(tuple(pads)), x, fill if isinstance(fill, Value) else scalar(fill, x.dtype))


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else apply(ops.Concat(axis), *parts)


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    return tuple(dims.broadcast(*meeting) for meeting in zip(*((1,) * (rank - len(s)) + s for s in shapes)))


def line_up(*values: Value, keep: int = 0) -> list[Value]:
    """Broadcasts the values until they line up, as `ops` defines it, apart from their last `keep` axes."""
    if not keep and len({x.shape for x in values} - {()}) < 2:
        return list(values)
    shape = broadcast_shape(*(x.shape[: x.rank - keep] for x in values))

    def lined(x: Value) -> Value:
        x = with_rank(x, len(shape) + keep)
        leading = [1 if own == 1 else common for own, common in zip(x.shape, shape)]
        return broadcast(x, (*leading, *x.shape[len(shape) :]))

    return [x if x.rank == keep else lined(x) for x in values]


def elementwise(function: str, *operands: Operand) -> Value:
    data = operands[1:] if function == "where" else operands
    dtype = next(x.dtype for x in data if isinstance(x, Value))
    values = (x if isinstance(x, Value) else scalar(x, dtype) for x in operands)
    return apply(ops.Elementwise(function), *line_up(*values))


add = partial(elementwise, "add")
sub = partial(elementwise, "sub")
mul = partial(elementwise, "mul")
div = partial(elementwise, "div")
minimum = partial(elementwise, "min")
maximum = partial(elementwise, "max")
equal = partial(elementwise, "eq")
less = partial(elementwise, "lt")
where = partial(elementwise, "where")
exp = partial(elementwise, "exp")
sqrt = partial(elementwise, "sqrt")


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def both(a: Value, b: Value) -> Value:
    return elementwise("and", a, b)


def logical_not(x: Value) -> Value:
    return elementwise("not", x)


def at_most(a: Operand, b: Operand) -> Value:
    return elementwise("le", a, b)


def absolute(x: Value) -> Value:
    return elementwise("abs", x)


def is_nan(x: Value) -> Value:
    return elementwise("not", equal(x, x))


def gather(x: Value, indices: Sequence[Value], axis: int = 0) -> Value:
    return apply(ops.Gather(axis), x, *line_up(*indices))


def scatter(x: Value, updates: Value, indices: Sequence[Value], function: ops.Reduction | None = None) -> Value:
    return apply(ops.Scatter(function), x, updates, *line_up(*indices))


def reduce(function: ops.Reduction, x: Value, axes: Sequence[int]) -> Value:
    return apply(ops.Reduce(function, tuple(sorted(axes))), x) if axes else x


def mean(x: Value, axes: Sequence[int]) -> Value:
    return div(reduce("add", x, axes), dims.product(x.shape[axis] for axis in axes))


def matmul(a: Value, b: Value) -> Value:
    """Both operands have at least two axes."""
    ops.expect(a.rank >= 2 and b.rank >= 2, "cannot multiply {} by {}", a.type, b.type)
    return apply(ops.MatMul(), *line_up(a, b, keep=2))
