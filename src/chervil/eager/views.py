"""Strided views of a device's storage. Nothing here touches an element."""

import math
from collections.abc import Sequence
from functools import lru_cache

from chervil.eager.protocol import Ints, View
from chervil.errors import InputError
from chervil.ir.strides import row_major
from chervil.runtime.request.inputs import show

_MAX_AXES = 64  # as in NumPy, which must be able to hold any tensor
_MAX_ELEMENTS = 2**59


def checked_shape(shape: Ints) -> Ints:
    if min(shape, default=0) < 0:
        raise InputError(f"a shape has no negative sizes, but got {show(shape)}")
    if len(shape) > _MAX_AXES or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise InputError(f"the shape {show(shape)} is too large for a tensor")
    return shape


def checked_axes(axes: Ints, shape: Ints) -> Ints:
    """Counted from the start."""
    if outside := [axis for axis in axes if not -len(shape) <= axis < len(shape)]:
        raise InputError(f"axis {outside[0]} is out of range for the shape {show(shape)}")
    counted = tuple(axis % len(shape) for axis in axes)
    if len(set(counted)) < len(counted):
        raise InputError(f"the axes {show(axes)} name one axis twice")
    return counted


@lru_cache(maxsize=1024)
def common_shape(*shapes: Ints) -> Ints:
    rank = max(map(len, shapes))
    choices = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))]
    if any(len(sizes) > 1 for sizes in choices):
        raise InputError(f"the shapes {' and '.join(map(show, shapes))} do not broadcast together")
    return checked_shape(tuple(sizes.pop() if sizes else 1 for sizes in choices))


def broadcast(x: View, shape: Ints) -> View:
    if x.shape == shape:
        return x
    added = len(shape) - len(x.shape)
    strides = [0] * added
    for old, new, stride in zip(x.shape, shape[added:], x.strides):
        if old in (1, new):
            strides.append(stride if old == new else 0)
    if added < 0 or len(strides) < len(shape):
        raise InputError(f"the shape {show(x.shape)} does not broadcast to {show(shape)}")
    return x.as_strided(shape, strides)


def transposed(x: View, axes: Sequence[int]) -> View:
    return x.as_strided([x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes])


def reshaped(x: View, shape: Ints) -> View | None:
    """For a shape of as many elements. None if no strides can say it."""
    if 0 in shape:
        return x.as_strided(shape, row_major(shape))
    runs = [(size, stride) for _, size, (stride,) in merged_axes(x.shape, (x.strides,))]
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return x.as_strided(shape, strides[::-1])


def merged_axes(shape: Ints, strides: Sequence[Ints], marked: Ints = ()) -> list[tuple[bool, int, Ints]]:
    """The fewest axes that visit the same elements of each operand in the same order, with marked axes kept apart.

    Each says whether it is marked, and gives its size and each operand's stride.
    """
    merged: list[tuple[bool, int, Ints]] = []
    for axis, (size, steps) in enumerate(zip(shape, zip(*strides))):
        if size != 1:
            is_marked = axis in marked
            if merged and merged[-1][0] == is_marked and merged[-1][2] == tuple(step * size for step in steps):
                size *= merged.pop()[1]
            merged.append((is_marked, size, steps))
    return merged
