"""Small builders that several families of operators share."""

from collections.abc import Sequence
from itertools import accumulate

from chervil.ir import build, dims, dtypes
from chervil.ir.build import Operand
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def axis_of(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    expect(len(set(found)) == len(found), f"the axes {list(axes)} repeat")
    return found


def expect_rank(x: Value, low: int, high: int | None = None) -> None:
    wanted = f"at least {low}" if high is None else low if low == high else f"{low} to {high}"
    expect(low <= x.rank <= (x.rank if high is None else high), "{} must have rank {}", x.type, wanted)


def widen(x: Value) -> Value:
    """Upcast to the compute type, such as float32 for a 16-bit float."""
    return build.cast(x, dtypes.compute_type(x.dtype))


def full(shape: Sequence[Dim], number: float, dtype: dtypes.DType) -> Value:
    return build.broadcast(build.constant(number, dtype), shape)


def onto(x: Value, shape: Sequence[Dim]) -> Value:
    """Align `x` for one-way broadcasting to a shape. Its axes of size 1 stay so."""
    expect(x.rank <= len(shape), "{} cannot broadcast to {}", x.type, list(shape))
    if not x.rank:
        return x
    x = build.with_rank(x, len(shape))
    return build.broadcast(x, [1 if own == 1 else size for own, size in zip(x.shape, shape)])


def along(x: Value, axis: int, like: Value) -> Value:
    """Align a scalar, or a vector along one axis of `like`, for broadcasting."""
    if x.type.size == 1:
        return build.reshape(x, ())
    expect_rank(x, 1, 1)
    return onto(build.reshape(x, x.shape + (1,) * (like.rank - 1 - axis_of(axis, like.rank))), like.shape)


def reshape_axis(x: Value, axis: int, *sizes: Dim) -> Value:
    """Reshape one axis into several, or into none."""
    return build.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def unsqueezed(x: Value, *axes: int) -> Value:
    """With new axes of size 1 at these positions of the result."""
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return build.reshape(x, shape)


def merged(x: Value, start: int, stop: int | None = None) -> Value:
    """Reshape a run of axes into one, like `torch.flatten`. `stop` is exclusive."""
    stop = x.rank if stop is None else stop
    return build.reshape(x, (*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:]))


def repeated(x: Value, axis: int, times: Dim) -> Value:
    """Like `numpy.repeat`."""
    if times == 1:
        return x
    spread = reshape_axis(x, axis, x.shape[axis], 1)
    return merged(build.broadcast(spread, (*x.shape[: axis + 1], times, *x.shape[axis + 1 :])), axis, axis + 2)


def picked(x: Value, axis: int, index: Dim) -> Value:
    """One index along an axis, which is dropped, like `torch.select`."""
    return reshape_axis(build.slice_axis(x, axis, index, 1), axis)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    return [build.slice_axis(x, axis, start, size) for start, size in zip(accumulate([0, *sizes]), sizes)]


def inverse_transpose(x: Value, perm: Sequence[int]) -> Value:
    """Undoes a transpose by `perm`."""
    return build.transpose(x, [perm.index(axis) for axis in range(len(perm))])


def flipped(x: Value, *axes: int) -> Value:
    for axis in axes:
        x = build.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def pad_or_crop(x: Value, pads: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
    """Negative amounts remove elements."""
    result = build.pad(x, [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pads], fill)
    for axis, (before, after) in enumerate(pads):
        result = build.slice_axis(result, axis, dims.maximum(-before, 0), x.shape[axis] + before + after)
    return result
