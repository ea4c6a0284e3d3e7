"""Slices, and the gathers, concatenations and pads that are simpler than they look."""

from dataclasses import replace

import numpy as np

from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.graph import Value
from chervil.ir.permuting import permuted
from chervil.passes.constants import array_of
from chervil.passes.engine import rule
from chervil.passes.patterns import AnyOf, Const, Conv, Gather, Once, Pad, Slice, Transpose, names

x, w, index, axis, perm, pads, joined = names("x w index axis perm pads joined")
starts, steps, inner_starts, inner_steps = names("starts steps inner_starts inner_steps")

# Many slices of a concatenation of many parts would otherwise take quadratic time.
_MAX_PARTS = 64


@rule(Slice(x, starts, steps))
def drop_whole_slice(root: Value, x: Value, starts: Shape, steps: tuple[int, ...]) -> Value | None:
    """A slice that takes everything, in order, does nothing."""
    in_order = all(start == 0 and (step == 1 or size == 1) for start, step, size in zip(starts, steps, x.shape))
    return x if in_order and x.shape == root.shape else None


@rule(Slice(Slice(x, inner_starts, inner_steps), starts, steps))
def merge_slices(
    root: Value, x: Value, inner_starts: Shape, inner_steps: tuple[int, ...], starts: Shape, steps: tuple[int, ...]
) -> Value | None:
    """Two slices are one."""
    starts = tuple(first + step * start for first, step, start in zip(inner_starts, inner_steps, starts))
    steps = tuple(1 if count == 1 else a * b for a, b, count in zip(inner_steps, steps, root.shape))
    return build.apply(ops.Slice(starts, steps, root.shape), x) if all(map(dims.is_short, starts)) else None


@rule(Slice(Transpose(x, perm)))
def slice_before_transpose(root: Value, x: Value, perm: tuple[int, ...]) -> Value:
    """A slice goes before a transpose, which may then meet another."""
    return build.transpose(build.apply(permuted(root.op, perm), x), perm)


@rule(Slice(joined @ AnyOf(ops.Concat), starts, steps))
def slice_of_one_part(root: Value, joined: Value, starts: Shape, steps: tuple[int, ...]) -> Value | None:
    """A slice that lies within one part of a concatenation is a slice of that part."""
    assert isinstance(joined.op, ops.Concat)
    axis = joined.op.axis
    start = starts[axis]
    for part in joined.node.inputs[:_MAX_PARTS]:
        if _within(start, steps[axis], root.shape[axis], part.shape[axis]):
            return build.apply(ops.Slice((*starts[:axis], start, *starts[axis + 1 :]), steps, root.shape), part)
        start -= part.shape[axis]
    return None


@rule(AnyOf(ops.Concat))
def drop_empty_parts(root: Value) -> Value | None:
    """Empty parts add nothing to a concatenation, and one part needs none."""
    assert isinstance(root.op, ops.Concat)
    parts = [part for part in root.node.inputs if part.shape[root.op.axis] != 0] or root.node.inputs[:1]
    if len(parts) == len(root.node.inputs) > 1:
        return None
    return build.reshape(build.concat(parts, root.op.axis), root.shape)


@rule(Gather(x, index, axis))
def gather_as_slice(root: Value, x: Value, index: Value, axis: int) -> Value | None:
    """A gather by evenly spaced indices that are sure to be in range is a slice."""
    if len(root.node.inputs) > 2 or (progression := _progression(index)) is None:
        return None
    (first, step), count, size = progression, index.type.size, x.shape[axis]
    for start in (first, first + size):
        if _within(start, step, count, size):
            return build.reshape(build.slice_axis(x, axis, start, count, step), root.shape)
    return None


@rule(Conv(Pad(x, 0, pads), w))
def pad_in_convolution(root: Value, x: Value, w: Value, pads: ops.Pads) -> Value | None:
    """Zeros around the spatial axes are the convolution's own padding."""
    conv = root.op
    assert isinstance(conv, ops.Conv)
    batch, channels, *space = (pads[0], pads[-1], *pads[1:-1]) if conv.channels_last else pads
    if batch != (0, 0) or channels != (0, 0):
        return None
    total = tuple((a + c, b + d) for (a, b), (c, d) in zip(space, conv.window.pads))
    return build.apply(replace(conv, window=replace(conv.window, pads=total)), x, w)


@rule(Conv(x, Once(Const(w))))
def drop_idle_taps(root: Value, x: Value, w: Value) -> Value | None:
    """Finite weights that only ever meet a convolution's padding, as on a very small input, are left out."""
    conv, kept = root.op, w
    assert isinstance(conv, ops.Conv)
    window, pads = conv.window, list(conv.window.pads)
    for axis, (size, count) in enumerate(zip(conv.space(x.shape), conv.space(root.shape))):
        (before, after), taps, dilation = pads[axis], w.shape[2 + axis], window.dilations[axis]
        travel = (count - 1) * window.strides[axis]
        first, last = dims.ceildiv(before - travel, dilation), (before + size - 1) // dilation
        if isinstance(first, int) and isinstance(last, int) and isinstance(taps, int):
            first, last = max(first, 0), min(last, taps - 1)
            padding = before - first * dilation, after - (taps - 1 - last) * dilation
            if first <= last and all(dims.at_most(0, amount) for amount in padding):
                kept, pads[axis] = build.slice_axis(kept, 2 + axis, first, last - first + 1), padding
    if kept is w or not np.isfinite(array_of(w)).all():
        return None
    return build.apply(replace(conv, window=replace(window, pads=tuple(pads))), x, kept)


@rule(AnyOf(ops.Pool))
def clip_pool_window(root: Value) -> Value | None:
    """A pool window that is larger than its input loses the taps that only ever read padding."""
    pool, (x,) = root.op, root.node.inputs
    assert isinstance(pool, ops.Pool)
    taps, window = pool.clipped(x.shape)
    if taps == pool.taps:
        return None
    clipped = ops.Pool(pool.function, tuple(dims.evaluate(count, {}) for count in taps), window)
    return build.reshape(build.apply(clipped, x), root.shape)


def _within(start: Dim, step: int, count: Dim, size: Dim) -> bool:
    """Whether `count` steps from `start` are proven to stay in an axis of this size."""
    low, high = (start, start + step * (count - 1))[:: 1 if step > 0 else -1]
    return dims.at_most(0, low) and dims.at_most(high + 1, size)


def _progression(index: Value) -> tuple[Dim, int] | None:
    """The first element and the step, if the elements in row-major order are evenly spaced."""
    if isinstance(index.op, ops.Reshape):
        index = index.node.inputs[0]
    offset: Dim = 0
    stride = 1
    if isinstance(index.op, ops.Slice):
        source = index.node.inputs[0]
        if any(size != 1 for size in source.shape[:-1] + index.shape[:-1]) or not source.rank:
            return None
        offset, stride, index = index.op.starts[-1], index.op.steps[-1], source
    match index.op:
        case ops.Iota():
            return offset, stride
        case ops.Constant(array) if array.size:
            first = array.item(0)
            step = array.item(1) - first if array.size > 1 else 1
            exact = array.item(-1) == first + step * (array.size - 1)  # the differences below may wrap
            if step and exact and np.all(np.diff(array.ravel().astype(np.int64)) == step):
                return first + step * offset, step * stride
    return None


RULES = (
    *(drop_whole_slice, merge_slices, slice_before_transpose, slice_of_one_part),
    *(drop_empty_parts, gather_as_slice, pad_in_convolution, drop_idle_taps, clip_pool_window),
)
