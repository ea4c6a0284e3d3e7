"""Splits an operator whose weight is too large for the device into several, each with a shard of the weight."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from chervil.ir import build, ops
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Op, Value
from chervil.lower.select import views, weights
from chervil.lower.size_estimates import estimate

_PANEL = 64  # shards of a multiple of so many columns need little padding


def split_weights(op: Op, inputs: Sequence[Value], limit: int) -> Value | None:
    """The result from smaller weights, or None. A shard that is still too large is split again along another axis."""
    large = [estimate(x.type.nbytes) > limit and weights.is_constant(x) for x in inputs]
    match op:
        case ops.MatMul() if any(large):
            return _matmul(inputs[0], inputs[1], int(large[1]), limit)
        case ops.Conv() if large[1]:
            return _conv(op, inputs[0], inputs[1], limit)
        case ops.Gather(axis) if large[0]:
            return _gather(inputs[0], inputs[1:], axis, limit)
    return None


def _shards(x: Value, axis: int, limit: int, unit: int = 1) -> Iterator[tuple[int, int]]:
    """The start and the length of each, in multiples of `unit`."""
    size = estimate(x.shape[axis])
    step = max(limit * size // estimate(x.type.nbytes) // unit, 1) * unit
    step -= step % _PANEL if step > _PANEL and unit == 1 else 0
    return ((start, min(step, size - start)) for start in range(0, size, step))


def _slice(x: Value, axis: int, start: int, length: int) -> Value:
    """Along an axis that is counted from the end, unless `x` is broadcast along it."""
    return x if -axis > x.rank or x.shape[axis] == 1 else build.slice_axis(x, x.rank + axis, start, length)


def _matmul(a: Value, b: Value, side: int, limit: int) -> Value:
    weight = (a, b)[side]
    outer, inner = (-2, -1) if side == 0 else (-1, -2)
    if batch := [axis for axis in range(-weight.rank, -2) if weight.shape[axis] != 1]:
        axis = batch[0]
        parts = [build.matmul(_slice(a, axis, *x), _slice(b, axis, *x)) for x in _shards(weight, axis, limit)]
    elif estimate(weight.shape[outer]) > min(_PANEL, estimate(weight.shape[inner])):
        axis, slices = outer, (_slice(weight, outer, *x) for x in _shards(weight, outer, limit))
        parts = [build.matmul(a, x) if side else build.matmul(x, b) for x in slices]
    else:
        partials = (build.matmul(_slice(a, -1, *x), _slice(b, -2, *x)) for x in _shards(weight, inner, limit))
        return reduce(build.add, partials)
    return build.concat(parts, parts[0].rank + axis)


def _conv(conv: ops.Conv, x: Value, w: Value, limit: int) -> Value | None:
    axis, per_group = x.rank - 1 if conv.channels_last else 1, estimate(w.shape[0]) // conv.groups
    if w.shape[0] == 1:
        shards = [(build.slice_axis(x, axis, *part), build.slice_axis(w, 1, *part)) for part in _shards(w, 1, limit)]
        return reduce(build.add, (build.apply(conv, *pair) for pair in shards)) if len(shards) > 1 else None
    parts = []
    for start, length in _shards(w, 0, limit, per_group if conv.groups > 1 else 1):
        groups = length // per_group if conv.groups > 1 else 1
        channels = build.slice_axis(x, axis, start // per_group * w.shape[1], groups * w.shape[1])
        parts.append(build.apply(replace(conv, groups=groups), channels, build.slice_axis(w, 0, start, length)))
    return build.concat(parts, axis)


def _gather(table: Value, indices: Sequence[Value], axis: int, limit: int) -> Value:
    indexed = range(axis, axis + len(indices))
    free = max((n for n in range(table.rank) if n not in indexed), key=lambda n: estimate(table.shape[n]), default=None)
    if free is not None and estimate(table.type.nbytes) <= limit * estimate(table.shape[free]):
        shards = (views.stored(build.slice_axis(table, free, *x)) for x in _shards(table, free, limit))
        parts = [build.gather(shard, indices, axis) for shard in shards]
        return build.concat(parts, free if free < axis else free + parts[0].rank - table.rank)
    # Each shard serves the indices inside it. Gathering from an iota first checks their range.
    along = max(indexed, key=lambda n: estimate(table.shape[n]))
    checked = views.stored(build.gather(build.iota(table.shape[along]), [indices[along - axis]]))
    result = None
    for start, length in _shards(table, along, limit):
        nearest = build.clamp(build.sub(checked, start), 0, length - 1)
        local = [nearest if n == along else build.cast(index, INT64) for n, index in zip(indexed, indices)]
        found = build.gather(views.stored(build.slice_axis(table, along, start, length)), local, axis)
        earlier = build.reshape(build.less(checked, start), checked.shape + (1,) * (table.rank - indexed.stop))
        result = found if result is None else views.stored(build.where(earlier, result, found))
    assert result is not None
    return result
