"""Operators that NNEF lacks, or that its reference interpreter does not run, in terms of others."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from chervil.formats.building.common import merged
from chervil.formats.writing.expansions import pool_by_taps
from chervil.formats.writing.functions import FORMULAS
from chervil.ir import build, composites, dims, dtypes, ops
from chervil.ir.build import both, logical_not
from chervil.ir.dims import Dim
from chervil.ir.graph import Node, Value

_MAX_MOVED_AXES = 5  # the interpreter's limit for transpose, slice, tile, pad and pooling
_negated, _either = (partial(build.elementwise, name) for name in ("neg", "or"))


def expanded(node: Node) -> Value | None:
    """What stands for a node, if anything must."""
    x, shape = node.inputs[0], node.types[0].shape
    match node.op:
        case composites.Composite() as composite if not isinstance(composite, composites.Softmax):
            return composite.decompose(*node.inputs)
        case ops.Elementwise(function) if function in _FUNCTIONS:
            return _FUNCTIONS[function](x)
        case ops.Elementwise(function) if node.inputs[-1].dtype == dtypes.BOOL and function in _LOGIC:
            return _LOGIC[function](*node.inputs)
        case ops.Elementwise("where") if (
            len({y.shape for y in node.inputs}) == 3 and min(y.rank for y in node.inputs) == 0
        ):
            # The interpreter crashes on a scalar when it has to broadcast the other two.
            return build.where(*(build.with_rank(y, len(shape)) for y in node.inputs))
        case ops.Cumulative(function, axis):
            return _prefix_scan(function, x, axis)
        case ops.Reduce("mul", axes) if x.dtype != dtypes.BOOL:
            for axis in axes:
                x = build.slice_axis(_prefix_scan("mul", x, axis), axis, x.shape[axis] - 1, 1)
            return x
        case ops.Pool("min", taps, window) if dtypes.is_float(x.dtype):
            return _negated(build.apply(ops.Pool("max", taps, window), _negated(x)))
        case ops.Pool(function) as pool if function in ("min", "mul") or not _is_pooled(x):
            return pool_by_taps(pool, x)
        case ops.Conv(channels_last=True) as conv:
            first = build.apply(ops.Conv(conv.window, conv.groups), build.move_axis(x, -1, 1), node.inputs[1])
            return build.move_axis(first, 1, -1)
        case ops.MatMul():
            return _unbroadcast_matmul(x, node.inputs[1], shape)
        case ops.Pad(pads) if x.rank > _MAX_MOVED_AXES or not _is_plain_fill(node.inputs[1]):
            return _pad_by_concat(x, pads, node.inputs[1])
        case ops.Transpose(perm) if _keeps_order(x, perm):
            return build.reshape(x, shape)
        case ops.Transpose(perm) if x.rank > _MAX_MOVED_AXES:
            return _transposed_in_steps(x, perm)
        case ops.Slice(starts, steps) if x.rank > _MAX_MOVED_AXES:
            return _by_axis(x, lambda part, i: build.slice_axis(part, 1, starts[i], shape[i], steps[i]))
        case ops.Broadcast() if x.rank > _MAX_MOVED_AXES:
            return _by_axis(x, lambda part, i: build.broadcast(part, (part.shape[0], shape[i], part.shape[2])))
    return None


def _is_pooled(x: Value) -> bool:
    return x.dtype != dtypes.BOOL and 0 < x.rank <= _MAX_MOVED_AXES


def _round(x: Value) -> Value:
    """NNEF's own `round` does not send ties to even."""
    below = build.elementwise("floor", x)
    rest, half = build.sub(x, below), build.mul(below, 0.5)
    odd_tie = both(build.equal(rest, 0.5), build.less(build.elementwise("floor", half), half))
    return build.where(_either(build.less(0.5, rest), odd_tie), build.add(below, 1), below)


def _prefix_scan(function: ops.Reduction, x: Value, axis: int) -> Value:
    """A Hillis-Steele scan, unrolled."""
    size, distance = dims.evaluate(x.shape[axis], {}), 1
    while distance < size:
        earlier, later = (build.slice_axis(x, axis, start, size - distance) for start in (0, distance))
        x = build.concat([build.slice_axis(x, axis, 0, distance), build.elementwise(function, earlier, later)], axis)
        distance *= 2
    return x


def _unbroadcast_matmul(a: Value, b: Value, shape: Sequence[Dim]) -> Value | None:
    """The interpreter accepts leading axes of size 1, and then reads past them."""
    if a.shape[:-2] == b.shape[:-2]:
        return None
    if dims.product(b.shape[:-2]) == 1:
        return build.reshape(build.matmul(merged(a, 0, a.rank - 1), build.reshape(b, b.shape[-2:])), shape)
    return build.matmul(*(build.broadcast(x, (*shape[:-2], *x.shape[-2:])) for x in (a, b)))


def _is_plain_fill(fill: Value) -> bool:
    """Whether it can be a literal."""
    return dtypes.is_float(fill.dtype) and isinstance(fill.op, ops.Constant) and bool(np.isfinite(fill.op.array))


def _pad_by_concat(x: Value, pads: ops.Pads, fill: Value) -> Value:
    for axis, pair in enumerate(pads):
        sides = ([build.broadcast(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :]))] if n != 0 else [] for n in pair)
        x = build.concat([*next(sides), x, *next(sides)], axis)
    return x


def _keeps_order(x: Value, perm: Sequence[int]) -> bool:
    moved = [axis for axis in perm if x.shape[axis] != 1]
    return moved == sorted(moved)


def _transposed_in_steps(x: Value, perm: Sequence[int]) -> Value:
    order = list(range(x.rank))
    for place, axis in enumerate(perm):
        if (found := order.index(axis)) != place:
            runs = x.shape[:place], x.shape[place:found], x.shape[found : found + 1], x.shape[found + 1 :]
            swapped = build.transpose(build.reshape(x, [dims.product(run) for run in runs]), (0, 2, 1, 3))
            x = build.reshape(swapped, runs[0] + runs[2] + runs[1] + runs[3])
            order.insert(place, order.pop(found))
    return x


def _by_axis(x: Value, change: Callable[[Value, int], Value]) -> Value:
    """Change each axis in turn, as the middle one of three."""
    for axis in range(x.rank):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        part = build.reshape(x, (dims.product(before), x.shape[axis], dims.product(after)))
        if (changed := change(part, axis)) != part:
            x = build.reshape(changed, (*before, changed.shape[1], *after))
    return x


# NNEF's own `gelu` is x * sigmoid(1.702 x), which is up to 0.02 off.
_FUNCTIONS = {"round": _round, **{name: FORMULAS[name] for name in ("erf", "gelu", "gelu_tanh", "log1p")}}
_LOGIC: dict[str, Callable[..., Value]] = {
    "min": both,
    "max": _either,
    "xor": lambda a, b: both(_either(a, b), logical_not(both(a, b))),
    "eq": lambda a, b: _either(both(a, b), logical_not(_either(a, b))),
    "lt": lambda a, b: both(logical_not(a), b),
    "le": lambda a, b: _either(logical_not(a), b),
}
