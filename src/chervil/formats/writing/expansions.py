"""Operators in terms of others, for formats that lack them or leave a part of their meaning open."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import TypeVar

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building.common import full, merged, reshape_axis
from chervil.formats.writing.functions import array_of
from chervil.ir import build, control, dims, dtypes, ops
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.dtypes import INT64, DType
from chervil.ir.graph import Graph, Node, Value

Sliding = TypeVar("Sliding", ops.Conv, ops.Pool)


def computed_as(node: Node, dtype: DType) -> Value:
    """The same operator on operands of another type, such as one that is wider. Indices and conditions stay."""
    data = {ops.Gather: range(1), ops.Scatter: range(2)}.get(type(node.op), range(len(node.inputs)))
    data = range(1, 3) if node.op == ops.Elementwise("where") else data
    operands = (build.cast(x, dtype) if position in data else x for position, x in enumerate(node.inputs))
    return build.cast(build.apply(node.op, *operands), node.output.dtype)


def identity(function: str, dtype: DType) -> Value:
    return build.constant(dtypes.identity_of(function, dtype), dtype)


def floor_quotient(a: Value, b: Value) -> Value:
    rest = build.elementwise("rem", a, b)
    is_short = build.where(build.less(b, 0), build.less(0, rest), build.less(rest, 0))
    return build.sub(build.div(a, b), build.cast(is_short, a.dtype))


def forward_bounds(cut: ops.Slice, sizes: Shape) -> tuple[list[Dim], list[Dim], list[int]]:
    """The starts, limits and positive strides that take a slice's elements. They are inside even if it is empty."""
    starts, limits = [], []
    for size, start, step, count in zip(sizes, cut.starts, cut.steps, cut.shape):
        first = start if step > 0 else start + step * (count - 1)
        starts.append(first if dims.at_most(1, count) else dims.maximum(dims.minimum(first, size), 0))
        limits.append(starts[-1] + dims.maximum(abs(step) * (count - 1) + 1, 0))
    return starts, limits, [abs(step) for step in cut.steps]


def from_start(index: Value, size: Dim) -> Value:
    """An index as int64, and no longer counted from the end."""
    if (known := array_of(index)) is not None and (known >= 0).all():
        return build.constant(known, INT64)
    if _is_iota(index):
        return index
    index = build.cast(index, INT64)
    return build.where(build.less(index, 0), build.add(index, size), index)


def stacked_indices(indices: Sequence[Value], sizes: Shape) -> Value:
    """Indices that line up as one tensor, whose last axis runs through them."""
    shape = ops.lined_up(*(index.shape for index in indices))
    spread = (build.broadcast(from_start(index, size), shape) for index, size in zip(indices, sizes))
    return build.concat([build.reshape(index, (*shape, 1)) for index in spread], len(shape))


def last_wins_updates(node: Node) -> Value:
    """For a scatter without a reduction: updates to one index all become the last, so their order cannot matter."""
    x, updates, *indices = node.inputs
    shape, known = ops.lined_up(*(index.shape for index in indices)), list(map(array_of, indices))
    if dims.at_most(count := dims.product(shape), 1) or any(_is_iota(x) and x.type.size == count for x in indices):
        return updates
    if not dims.symbols_of(*x.shape[: len(indices)]) and all(index is not None for index in known):
        places = np.broadcast_arrays(*(np.asarray(i, INT64) % dims.maximum(n, 1) for i, n in zip(known, x.shape)))
        if len(np.unique(np.stack(places, -1).reshape(-1, len(places)), axis=0)) == count:
            return updates
    numbers = build.reshape(build.iota(count), shape)
    last = build.scatter(full(x.shape[: len(indices)], 0, INT64), numbers, indices, "max")
    return build.gather(merged(updates, 0, len(shape)), [build.gather(last, indices)])


def _is_iota(x: Value) -> bool:
    return _is_iota(x.node.inputs[0]) if isinstance(x.op, ops.Reshape) else isinstance(x.op, ops.Iota)


def cumulative_by_doubling(function: str, x: Value, axis: int) -> Value:
    """A Hillis-Steele scan: each iteration combines every element with one twice as far back as in the last."""
    length = x.shape[axis]
    reach, running = build.parameter("reach", INT64, ()), build.parameter("running", x.dtype, x.shape)
    back = build.sub(build.iota(length), reach)
    combined = build.elementwise(function, build.gather(running, [build.maximum(back, 0)], axis), running)
    is_first = build.reshape(build.less(back, 0), [length if i == axis else 1 for i in range(x.rank)])
    doubled = build.mul(reach, 2)
    body = Graph((reach, running), (build.less(doubled, length), doubled, build.where(is_first, running, combined)))
    going = build.less(1, build.sizes([length], ()))
    return Node(control.Loop(body, 2, Symbol("$passes")), (going, build.constant(1, INT64), x)).outputs[1]


def has_dynamic_padding(window: ops.Window) -> bool:
    return bool(dims.symbols_of(*(amount for pair in window.pads for amount in pair)))


def padded_first(op: Sliding, x: Value) -> tuple[Sliding, Value]:
    """The operator without its padding, and the operand with it."""
    pads: ops.Pads = op.window.pads
    bare = replace(op.window, pads=((0, 0),) * len(pads))
    if isinstance(op, ops.Pool):
        return replace(op, window=bare), build.pad(x, pads, identity(op.function, x.dtype))
    around = [(0, 0), *pads, (0, 0)] if op.channels_last else [(0, 0), (0, 0), *pads]
    return replace(op, window=bare), build.pad(x, around)


def pool_by_taps(pool: ops.Pool, x: Value) -> Value:
    """One axis at a time, so that a window costs the sum of its sides."""
    window, shape = pool.window, pool.window.positions(x.shape, pool.taps)
    x = build.pad(x, window.pads, identity(pool.function, x.dtype))
    for axis, (taps, stride, dilation) in enumerate(zip(pool.taps, window.strides, window.dilations)):
        parts = (build.slice_axis(x, axis, tap * dilation, shape[axis], stride) for tap in range(taps))
        x = reduce(partial(build.elementwise, pool.function), parts)
    return x


def conv_by_taps(conv: ops.Conv, x: Value, w: Value) -> Value:
    """A matmul for each tap of the window, or a multiplication where a group has one channel."""
    if dims.symbols_of(*w.shape[2:]):
        raise UnsupportedError(f"a convolution of {x.dtype.name} whose window has no fixed size")
    taps = [dims.evaluate(size, {}) for size in w.shape[2:]]
    x = x if conv.channels_last else build.move_axis(x, 1, -1)
    space, groups = conv.window.positions(x.shape[1:-1], w.shape[2:]), conv.groups
    x = build.pad(x, [(0, 0), *conv.window.pads, (0, 0)])
    outputs, channels, pixels = w.shape[0], w.shape[1], x.shape[0] * dims.product(space)
    by_tap = build.reshape(w, (groups, outputs // groups, channels, dims.product(taps)))
    by_tap = build.transpose(by_tap, (3, 0, 2, 1))

    def terms() -> Iterator[Value]:
        for number, tap in enumerate(product(*map(range, taps))):
            part, weights = x, reshape_axis(build.slice_axis(by_tap, 0, number, 1), 0)
            for axis, (at, stride, dilation) in enumerate(zip(tap, conv.window.strides, conv.window.dilations)):
                part = build.slice_axis(part, axis + 1, at * dilation, space[axis], stride)
            part = build.reshape(part, (pixels, groups, channels))
            if channels == 1:
                yield build.mul(part, reshape_axis(weights, 1))
            else:
                yield build.move_axis(build.matmul(build.move_axis(part, 1, 0), weights), 0, 1)

    y = build.reshape(reduce(build.add, terms()), (x.shape[0], *space, outputs))
    return y if conv.channels_last else build.move_axis(y, -1, 1)
