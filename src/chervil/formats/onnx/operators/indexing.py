"""Gathers, scatters, and selections whose size comes from data."""

from collections.abc import Sequence

from chervil.formats.building import indexing
from chervil.formats.building.common import axis_of, expect_rank, full, merged, picked, unsqueezed, widen
from chervil.formats.building.indexing import coordinates, take_along
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dims, dtypes
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@operator("Gather")
def gather(call: OnnxCall, x: Value, indices: Value) -> Value:
    return build.gather(x, [indices], axis_of(call["axis"], x.rank))


@operator("GatherElements")
def gather_elements(call: OnnxCall, x: Value, indices: Value) -> Value:
    expect_rank(indices, x.rank, x.rank)
    return take_along(x, indices, axis_of(call["axis"], x.rank))


@operator("GatherND")
def gather_nd(call: OnnxCall, x: Value, indices: Value) -> Value:
    return indexing.gather_tuples(call.region, x, indices, call.get("batch_dims", 0))


def _scatter(call: OnnxCall, x: Value, updates: Value, indices: Sequence[Value]) -> Value:
    function = call.choice("reduction", ("none", "add", "mul", "min", "max", "mean"), "none")
    if function == "mean":
        wide = INT64 if dtypes.is_integer(x.dtype) and x.dtype.itemsize < 8 else widen(x).dtype
        total = build.scatter(build.cast(x, wide), build.cast(updates, wide), indices, "add")
        count = build.scatter(full(x.shape, 1, wide), full(updates.shape, 1, wide), indices, "add")
        if wide == INT64:  # round down, not toward zero
            total = build.where(build.less(total, 0), build.sub(total, build.sub(count, 1)), total)
        return build.cast(build.div(total, count), x.dtype)
    if x.dtype == BOOL:
        function = {"add": "max", "mul": "min"}.get(function, function)
    return build.scatter(x, updates, indices, None if function == "none" else function)


@operator("Scatter", "ScatterElements")
def scatter_elements(call: OnnxCall, x: Value, indices: Value, updates: Value) -> Value:
    expect_rank(indices, x.rank, x.rank)
    return _scatter(call, x, updates, coordinates(indices, axis_of(call["axis"], x.rank)))


@operator("ScatterND")
def scatter_nd(call: OnnxCall, x: Value, indices: Value, updates: Value) -> Value:
    if tuples := indexing.index_tuples(call.region, indices, x.rank):
        return _scatter(call, x, updates, tuples)
    whole = _scatter(call, build.with_rank(x, x.rank + 1), updates, [full(indices.shape[:-1], 0, INT64)])
    return build.reshape(whole, x.shape)


@operator("TensorScatter")
def tensor_scatter(call: OnnxCall, cache: Value, update: Value, offsets: Value | None = None) -> Value:
    axis = axis_of(call["axis"], cache.rank)
    expect(axis > 0, "the sequence axis cannot be the batch axis")
    expect_rank(update, cache.rank, cache.rank)
    update = call.region.conform(update, [*cache.shape[:axis], update.shape[axis], *cache.shape[axis + 1 :]], "update")
    indices = [build.iota(size, i, axis + 1) for i, size in enumerate(update.shape[: axis + 1])]
    if offsets:
        indices[axis] = build.add(indices[axis], build.reshape(offsets, (cache.shape[0], *[1] * axis)))
    if call.choice("mode", ("linear", "circular")) == "circular":
        indices[axis] = build.elementwise("rem", indices[axis], cache.shape[axis])
    return build.scatter(cache, update, indices)


@operator("OneHot")
def one_hot(call: OnnxCall, indices: Value, depth: Value, values: Value) -> Value:
    axis, count = axis_of(call["axis"], indices.rank + 1), call.region.size(build.cast(depth, INT64), "depth")
    index = unsqueezed(build.cast(indices, INT64), axis)
    index = build.where(build.less(index, 0), build.add(index, count), index)
    values = call.region.conform(values, [2], "values")
    hot = build.equal(index, build.iota(count, axis, index.rank))
    return build.where(hot, picked(values, 0, 1), picked(values, 0, 0))


@operator("ReverseSequence")
def reverse_sequence(call: OnnxCall, x: Value, lengths: Value) -> Value:
    expect_rank(x, 2)
    time = call.choice("time_axis", (0, 1))
    call.choice("batch_axis", [1 - time])
    return build.move_axis(indexing.reversed_sequences(build.move_axis(x, time, 0), lengths), 0, time)


@operator("NonZero")
def non_zero(call: OnnxCall, x: Value) -> Value:
    return indexing.true_coordinates(call.region, x)


@operator("Compress")
def compress(call: OnnxCall, x: Value, condition: Value) -> Value:
    expect_rank(condition, 1, 1)
    x, axis = (x, axis_of(call["axis"], x.rank)) if "axis" in call.attributes else (merged(x, 0), 0)
    condition = build.slice_axis(condition, 0, 0, dims.minimum(condition.shape[0], x.shape[axis]))
    return build.gather(x, [indexing.true_positions(call.region, condition)], axis)


@operator("MaxUnpool")
def max_unpool(call: OnnxCall, x: Value, indices: Value, shape: Value | None = None) -> Value:
    taps = call["kernel_shape"]
    strides, pads = call.get("strides", [1] * len(taps)), call.get("pads", [0] * 2 * len(taps))
    expect(x.rank - 2 == len(taps) == len(strides) == len(pads) / 2, f"the window's attributes do not fit {x.type}")
    space = [(n - 1) * strides[i] + taps[i] - pads[i] - pads[i + len(taps)] for i, n in enumerate(x.shape[2:])]
    natural = (*x.shape[:2], *space)
    wanted = call.region.sizes(call.region.conform(shape, [x.rank], "output_shape"), "the shape") if shape else natural
    flat = build.scatter(full([dims.product(wanted)], 0, x.dtype), merged(x, 0), [merged(indices, 0)])
    return build.reshape(flat, wanted)
