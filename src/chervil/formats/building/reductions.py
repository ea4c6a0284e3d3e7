"""Reductions that are not primitives."""

from collections.abc import Sequence

from chervil.formats.building.common import flipped
from chervil.ir import build, dtypes, ops
from chervil.ir.graph import Value


def arg_reduce(function: ops.Reduction, x: Value, axis: int, last: bool) -> Value:
    """Argmax or argmin, with ties going to the first or the last index. NaN wins."""
    hit = build.equal(x, build.reduce(function, x, [axis]))
    if dtypes.is_float(x.dtype):
        hit = build.elementwise("or", hit, build.is_nan(x))
    positions = build.where(hit, build.iota(x.shape[axis], axis, x.rank), -1 if last else x.shape[axis])
    return build.reduce("max" if last else "min", positions, [axis])


def nan_arg_reduce(function: ops.Reduction, x: Value, axis: int, last: bool) -> Value:
    """The same, but ignoring NaN. The index is 0 if there is only NaN."""
    if not dtypes.is_float(x.dtype):
        return arg_reduce(function, x, axis, last)
    numbers = build.where(build.is_nan(x), float(dtypes.identity_of(function, x.dtype)), x)
    hit, length = build.equal(x, build.reduce(function, numbers, [axis])), x.shape[axis]
    positions = build.where(hit, build.iota(length, axis, x.rank), 0 if last else length)
    found = build.reduce("max" if last else "min", positions, [axis])
    return found if last else build.where(build.less(found, length), found, 0)


def prefix_scan(function: ops.Reduction, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    y = build.apply(ops.Cumulative(function, axis), flipped(x, axis) if reverse else x)
    if exclusive:
        y = build.pad(y, [(int(i == axis), 0) for i in range(x.rank)], dtypes.identity_of(function, x.dtype))
        y = build.slice_axis(y, axis, 0, x.shape[axis])
    return flipped(y, axis) if reverse else y


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance."""
    centred = build.sub(x, mean := build.mean(x, axes))
    return mean, build.mean(build.mul(centred, centred), axes)


def log_softmax(x: Value, axis: int) -> Value:
    top = build.reduce("max", x, [axis])
    logarithm = build.elementwise("log", build.reduce("add", build.exp(build.sub(x, top)), [axis]))
    return build.sub(build.sub(0, logarithm), build.sub(top, x))  # with x - top read twice, it would be stored
