"""Gathers, scatters, segments, and selections whose size comes from data."""

from collections.abc import Mapping

import numpy as np

from chervil.formats.building import indexing
from chervil.formats.building.common import (
    axis_of,
    expect_rank,
    full,
    inverse_transpose,
    merged,
    pad_or_crop,
    reshape_axis,
)
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.ir import build, dtypes, ops
from chervil.ir.build import at_most, both
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_REDUCTIONS: Mapping[str, ops.Reduction] = {"Add": "add", "Sum": "add", "Prod": "mul", "Min": "min", "Max": "max"}


def _signed(indices: Value) -> Value:
    return build.cast(indices, INT64) if indices.dtype.kind == "u" else indices


@operator("Gather", "GatherV2", "ResourceGather")
def gather(call: TfCall, x: Value, indices: Value, axis_value: Value | None = None) -> Value:
    batch = call.get("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    axis = call.axis(axis_value, x.rank) if axis_value else axis_of(call.get("axis", batch), x.rank)
    expect(0 <= batch <= min(axis, indices.rank), f"batch_dims is {batch} for axis {axis} and {indices.type}")
    if not batch:
        return build.gather(x, [_signed(indices)], axis)
    indices = call.region.conform(_signed(indices), x.shape[:batch] + indices.shape[batch:], "the indices")
    rank = axis + indices.rank - batch
    spread = build.reshape(indices, (*indices.shape[:batch], *[1] * (axis - batch), *indices.shape[batch:]))
    return build.gather(x, [*(build.iota(x.shape[i], i, rank) for i in range(axis)), spread])


@operator("GatherNd", "ResourceGatherNd")
def gather_nd(call: TfCall, x: Value, indices: Value) -> Value:
    return indexing.gather_tuples(call.region, x, _signed(indices))


@operator(*(f"TensorScatter{name}" for name in ("Update", "Add", "Sub", "Min", "Max")))
def tensor_scatter(call: TfCall, x: Value, indices: Value, updates: Value) -> Value:
    kind = call.op.removeprefix("TensorScatter")
    if kind == "Sub":
        kind, updates = "Add", build.elementwise("neg", updates)
    return build.scatter(x, updates, indexing.index_tuples(call.region, indices, x.rank), _REDUCTIONS.get(kind))


@operator("ScatterNd")
def scatter_nd(call: TfCall, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = full(call.region.sizes(shape, "the shape"), 0, updates.dtype)
    function: ops.Reduction = "max" if updates.dtype == dtypes.BOOL else "add"
    return build.scatter(zeros, updates, indexing.index_tuples(call.region, indices, zeros.rank), function)


@operator("SparseToDense")
def sparse_to_dense(call: TfCall, indices: Value, shape: Value, values: Value, default: Value) -> Value:
    dense = build.broadcast(build.reshape(default, ()), call.region.sizes(shape, "the shape"))
    rows = indices if indices.rank == 2 else build.reshape(indices, (indices.type.size, 1))
    values = build.broadcast(values, rows.shape[:1])
    return build.scatter(dense, values, indexing.index_tuples(call.region, rows, dense.rank))


@operator("OneHot")
def one_hot(call: TfCall, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = axis_of(call.get("axis", -1), indices.rank + 1)
    index = build.reshape(build.cast(indices, INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    hot = build.equal(index, build.iota(call.region.size(depth, "the depth"), axis, index.rank))
    return build.where(hot, build.reshape(on, ()), build.reshape(off, ()))


@operator("Where")
def where(call: TfCall, x: Value) -> Value:
    return build.move_axis(indexing.true_coordinates(call.region, x), 0, 1)


@operator("ReverseSequence")
def reverse_sequence(call: TfCall, x: Value, lengths: Value) -> Value:
    first = [axis_of(call["seq_dim"], x.rank), axis_of(call.get("batch_dim", 0), x.rank)]
    order = [*first, *(axis for axis in range(x.rank) if axis not in first)]
    y = indexing.reversed_sequences(build.transpose(x, order), build.cast(lengths, INT64))
    return inverse_transpose(y, order)


@operator("TopKV2", results=["values", "indices"])
def top_k(call: TfCall, x: Value, k: Value) -> list[Value]:
    expect_rank(x, 1)
    values, indices = indexing.top_k_of(call.region, x, x.rank - 1, call.region.size(k, "k"))
    return [values, build.cast(indices, call.get("index_type", INT32))]


@operator("Unique", "UniqueWithCounts", results=["y", "idx", "count"])
def unique(call: TfCall, x: Value) -> list[Value]:
    expect_rank(x, 1, 1)
    count = call.region.fresh("size")
    results = [(INT64, [size]) for size in (count, x.shape[0], count)]
    firsts, *others = call.region.host("unique", [reshape_axis(x, 1, 1)], results, [count], ascending=False)
    return [build.gather(x, [firsts]), *(build.cast(y, call.get("out_idx", INT32)) for y in others)]


@operator("LowerBound", "UpperBound")
def search_sorted(call: TfCall, rows: Value, values: Value) -> Value:
    compare = build.less if call.op == "LowerBound" else at_most
    passed = compare(reshape_axis(rows, 1, 1, rows.shape[1]), reshape_axis(values, 2, 1))
    return reshape_axis(build.reduce("add", build.cast(passed, call.get("out_type", INT32)), [2]), 2)


def _segments(function: ops.Reduction, x: Value, ids: Value, count: Dim, empty: float) -> Value:
    """Negative ids go to a spare segment in front, which is then dropped."""
    start = full((count + 1, *x.shape[ids.rank :]), empty, x.dtype)
    places = build.maximum(build.add(build.cast(ids, INT64), 1), 0)
    return build.slice_axis(build.scatter(start, x, [places], function), 0, 1, count)


@operator(*(f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Min", "Max")))
def unsorted_segment(call: TfCall, x: Value, ids: Value, count: Value) -> Value:
    function = _REDUCTIONS[call.op.removeprefix("UnsortedSegment")]
    empty = dtypes.identity_of(function, x.dtype)
    if np.isinf(empty):  # an empty segment gets the extreme finite number
        empty = np.nextafter(np.array(empty, x.dtype), np.array(0, x.dtype))
    return _segments(function, x, ids, call.region.size(count, "the number of segments"), empty)


@operator(*(f"Segment{name}" for name in ("Sum", "Prod", "Min", "Max", "Mean")))
def sorted_segment(call: TfCall, x: Value, ids: Value) -> Value:
    expect_rank(ids, 1, 1)
    last = build.maximum(build.reduce("max", build.cast(ids, INT64), [0]), -1)
    count, kind = call.region.size(build.add(last, 1), "the number of segments"), call.op.removeprefix("Segment")
    function = _REDUCTIONS.get(kind, "add")
    result = _segments(function, x, ids, count, dtypes.identity_of(function, x.dtype))
    if kind in ("Sum", "Prod"):
        return result
    members = reshape_axis(_segments("add", full(ids.shape, 1, INT64), ids, count, 0), 1, *[1] * (x.rank - 1))
    result = build.div(result, build.cast(members, x.dtype)) if kind == "Mean" else result
    return build.where(build.equal(members, 0), 0, result)


@operator("Bincount", "DenseBincount")
def bincount(call: TfCall, x: Value, size: Value, weights: Value) -> Value:
    """Of a matrix, DenseBincount counts each row apart. Without weights, each element counts as 1."""
    bins, is_binary = call.region.size(size, "the number of bins"), call.get("binary_output")
    rows = x if call.op == "DenseBincount" and x.rank == 2 else build.with_rank(merged(x, 0), 2)
    is_plain = is_binary or weights.type.size == 0
    amounts = full(rows.shape, 1, weights.dtype) if is_plain else build.reshape(weights, rows.shape)
    places = build.cast(rows, INT64)
    places = build.where(both(at_most(0, places), build.less(places, bins)), places, bins)
    zeros, row = full((rows.shape[0], bins + 1), 0, weights.dtype), build.iota(rows.shape[0], 0, 2)
    counts = build.slice_axis(build.scatter(zeros, amounts, [row, places], "max" if is_binary else "add"), 1, 0, bins)
    return counts if call.op == "DenseBincount" and x.rank == 2 else reshape_axis(counts, 0)


@operator("RaggedTensorToTensor")
def ragged_to_dense(call: TfCall, shape: Value, values: Value, default: Value, *partition: Value) -> Value:
    """For one ragged axis. A size of -1 in the shape is that of the longest row."""
    region = call.region
    kind = call.choice("row_partition_types", (["ROW_SPLITS"], ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]))
    if len(kind) == 1:
        splits, height = build.cast(partition[0], INT64), partition[0].shape[0] - 1
        starts = build.slice_axis(splits, 0, 0, height)
        lengths = build.sub(build.slice_axis(splits, 0, 1, height), starts)
    else:
        height = region.size(partition[0], "the number of rows")
        lengths = _segments("add", full(partition[1].shape, 1, INT64), partition[1], height, 0)
        starts = build.sub(build.apply(ops.Cumulative("add", 0), lengths), lengths)
    wanted = region.ints(shape, "the shape") if shape.rank else [-1] * (values.rank + 1)
    expect(all(n in (-1, own) for n, own in zip(wanted[2:], values.shape[1:], strict=True)), "the values do not fit")
    rows, width = wanted[0] if wanted[0] >= 0 else height, wanted[1]
    max_length = width if width >= 0 else region.size(build.maximum(build.reduce("max", lengths, [0]), 0), "a length")
    starts, lengths = (reshape_axis(pad_or_crop(x, [(0, rows - height)]), 1, 1) for x in (starts, lengths))
    column = build.iota(max_length, 1, 2)
    places = build.where(build.less(column, lengths), build.add(starts, column), values.shape[0])
    return build.gather(build.concat([values, build.broadcast(default, (1, *values.shape[1:]))], 0), [places])
