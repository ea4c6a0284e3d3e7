"""Splits an operator whose weight is too large for the device into several, each with a shard of the weight."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from chervil.ir import build, ops
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Op, Value
from chervil.lower.schedules.gpu import quantized
from chervil.lower.select import views, weights
from chervil.lower.size_estimates import estimate

_PANEL = 64  # shards of a multiple of so many columns need little padding


def split_weights(op: Op, inputs: Sequence[Value], limit: int) -> Value | None:
    """The result from smaller weights, or None. A shard that is still too large is split again along another axis."""
    large = [estimate(x.type.nbytes) > limit for x in inputs]
    match op:
        case ops.MatMul() if large[1] and (found := quantized.of_transpose(inputs[1])):
            return _quantized_matmul(inputs[0], found, limit)
        case ops.Gather(0) if large[0] and len(inputs) == 2 and (found := quantized.of_table(inputs[0])):
            return _quantized_gather(found, inputs[1], limit)
    large = [is_large and weights.is_constant(x) for is_large, x in zip(large, inputs)]
    if isinstance(op, ops.MatMul) and large[1] and (found := quantized.of_operand(inputs[1])):
        if found.nbytes > limit:
            return _matmul(inputs[0], inputs[1], 1, limit * estimate(inputs[1].type.nbytes) // found.nbytes)
        large[1] = False
    match op:
        case ops.MatMul() if any(large):
            return _matmul(inputs[0], inputs[1], int(large[1]), limit)
        case ops.Conv() if large[1]:
            return _conv(op, inputs[0], inputs[1], limit)
        case ops.Gather(axis) if large[0]:
            return _gather(inputs[0], inputs[1:], axis, limit)
    return None


def _shards(x: Value, axis: int, limit: int, unit: int = 1) -> list[tuple[int, int]]:
    return _ranges(estimate(x.shape[axis]), estimate(x.type.nbytes), limit, unit)


def _ranges(size: int, nbytes: int, limit: int, unit: int = 1) -> list[tuple[int, int]]:
    """The start and the length of each shard of an axis, in multiples of `unit`."""
    step = max(limit * size // nbytes // unit, 1) * unit
    step -= step % _PANEL if step > _PANEL and unit == 1 else 0
    return [(start, min(step, size - start)) for start in range(0, size, step)]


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


def _quantized_matmul(a: Value, w: quantized.QuantizedWeights, limit: int) -> Value | None:
    def product(x: Value, shard: quantized.QuantizedWeights) -> Value:
        return build.matmul(x, build.transpose(shard.table(), (1, 0)))

    n, k = map(estimate, w.table().shape)
    if n > _PANEL:
        parts = [product(a, w.rows(*x)) for x in _row_ranges(w, limit)]
        return build.concat(parts, parts[0].rank - 1) if len(parts) > 1 else None
    ranges = _ranges(k, w.nbytes, limit, math.lcm(w.op.block, w.op.codes_per_byte))
    return reduce(build.add, (product(_slice(a, -1, *x), w.columns(*x)) for x in ranges)) if len(ranges) > 1 else None


def _quantized_gather(w: quantized.QuantizedWeights, ids: Value, limit: int) -> Value | None:
    """With the shards of a matmul, which then share their memory."""
    if len(ranges := _row_ranges(w, limit)) == 1:
        return None
    return _sharded_gather(
        ids, ranges, 1, lambda start, length, local: build.gather(w.rows(start, length).table(), [local])
    )


def _row_ranges(w: quantized.QuantizedWeights, limit: int) -> list[tuple[int, int]]:
    rows = estimate(w.codes.shape[0])
    return _ranges(rows, w.nbytes, limit, _PANEL) if w.nbytes > limit else [(0, rows)]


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
    along = max(indexed, key=lambda n: estimate(table.shape[n]))

    def look_up(start: int, length: int, nearest: Value) -> Value:
        local = [nearest if n == along else build.cast(index, INT64) for n, index in zip(indexed, indices)]
        return build.gather(views.stored(build.slice_axis(table, along, start, length)), local, axis)

    return _sharded_gather(indices[along - axis], _shards(table, along, limit), table.rank - indexed.stop, look_up)


def _sharded_gather(
    index: Value, shards: Sequence[tuple[int, int]], inner_rank: int, look_up: Callable[[int, int, Value], Value]
) -> Value:
    """Each shard serves the indices inside it. Gathering from an iota first checks their range."""
    checked, result = views.stored(build.gather(build.iota(sum(shards[-1])), [index])), None
    for start, length in shards:
        found = look_up(start, length, build.clamp(build.sub(checked, start), 0, length - 1))
        earlier = build.reshape(build.less(checked, start), checked.shape + (1,) * inner_rank)
        result = found if result is None else views.stored(build.where(earlier, result, found))
    assert result is not None
    return result
