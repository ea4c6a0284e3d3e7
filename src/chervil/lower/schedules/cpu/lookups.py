"""Restates gathers whose indices are known or bounded, as in padding and interpolation."""

from collections.abc import Sequence

import numpy as np

from chervil.ir import build, dims, ops
from chervil.ir.graph import Value
from chervil.ir.target import CpuTarget
from chervil.lower.select import views, weights
from chervil.lower.size_estimates import estimate

_MAX_RUNS, _MIN_MEAN_RUN = 3, 8
_MIN_TRANSPOSED_TAPS = 4


def expand(axis: int, inputs: Sequence[Value], result: Value) -> Value | None:
    is_last = len(inputs) == 2 and axis == inputs[0].rank - 1
    return (is_last and _as_slices(*inputs)) or _in_range(axis, inputs[0], inputs[1:], result)


def _in_range(axis: int, x: Value, indices: Sequence[Value], result: Value) -> Value | None:
    """An interpolation's taps need no tests. Where it reads each row several times, the rows are made contiguous."""
    if weights.is_constant(x) or not all(map(_is_in_range, indices, x.shape[axis:])):
        return None
    if axis + len(indices) < x.rank and estimate(result.type.size) > estimate(x.type.size):
        x = views.with_even_steps(x, contiguous=True)
    return build.apply(views.GatherInRange(axis), x, *indices)


def resampled_by_rows(reduce: ops.Reduce, products: Value, target: CpuTarget) -> Value | None:
    """Many taps along the last axis, as with antialiasing, would be gathers. Transposed, each is a row of vectors."""
    near, factors = weights.operands_of(products, "mul") or (products, products)
    axis, lanes = products.rank - 2, target.lanes(products.dtype)
    if axis < 1 or near.op != views.GatherInRange(axis) or reduce.axes != (axis + 1,) or near.shape != products.shape:
        return None
    x, *indices = near.node.inputs
    is_large = dims.at_most(lanes, x.shape[-2]) and dims.at_most(_MIN_TRANSPOSED_TAPS, products.shape[-1])
    if x.rank != axis + 1 or not is_large or factors.type.size != dims.product(factors.shape[-2:]):
        return None
    rows = build.apply(views.GatherInRange(axis - 1), views.stored(build.move_axis(x, -1, -2)), *indices)
    sums = build.reduce(reduce.function, build.mul(rows, build.reshape(factors, (*factors.shape[-2:], 1))), [axis])
    return build.move_axis(views.stored(sums), -1, -3)


def _is_in_range(index: Value, size: dims.Dim) -> bool:
    """Whether every index is proven to be from 0 to below `size`."""
    source, _ = ops.under_views(index)
    if isinstance(source.op, ops.Iota):
        return dims.at_most(source.shape[0], size)
    low = high = source
    if (outer := weights.operands_of(source, "min")) and (inner := weights.operands_of(outer[0], "max")):
        low, high = inner[1], outer[1]
    if not isinstance(low.op, ops.Constant) or not isinstance(high.op, ops.Constant):
        return False
    is_positive = min(low.op.array.min(initial=0), high.op.array.min(initial=0)) >= 0
    return is_positive and dims.at_most(int(high.op.array.max(initial=0)) + 1, size)


def _as_slices(x: Value, indices: Value) -> Value | None:
    """Constant indices that are a few arithmetic progressions, as in reflected padding."""
    known = weights.constant_of(indices) if indices.rank == 1 else None
    if known is None or not dims.at_most(int(known.max(initial=0)) + 1, x.shape[-1]) or known.min(initial=0) < 0:
        return None
    parts, start = list[Value](), 0
    while start < len(known):
        steps = np.diff(known[start:])
        step = int(steps[0]) if len(steps) else 1
        count = 1 + int(np.argmin(np.append(steps == step, False)))
        if len(parts) == min(_MAX_RUNS, len(known) // _MIN_MEAN_RUN):
            return None
        part = _columns(x, int(known[start]), count if step else 1, step or 1)
        parts.append(build.broadcast(part, (*x.shape[:-1], count)))
        start += count
    return build.concat(parts, x.rank - 1)


def _columns(x: Value, start: int, count: int, step: int) -> Value:
    """A lookup of rows is done for each part, since it would be stored for several readers."""
    if isinstance(x.op, views.GatherInRange):
        source, *indices = x.node.inputs
        if x.op.axis + len(indices) < source.rank:
            return build.apply(x.op, build.slice_axis(source, source.rank - 1, start, count, step), *indices)
    return build.slice_axis(x, x.rank - 1, start, count, step)
