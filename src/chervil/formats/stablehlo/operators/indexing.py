"""Gathers, whose starts are clamped, and scatters, which drop what falls outside."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from chervil.formats.building import flow
from chervil.formats.building.common import full, merged, picked, widen
from chervil.formats.building.region import MAX_SIGNED_SIZE, Region
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.formats.stablehlo.operators.reductions import plain_reductions
from chervil.formats.stablehlo.operators.shapes import place_axes
from chervil.formats.stablehlo.program import HloBlock
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.build import at_most, both, clamp
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value


def _position(index: Value) -> Value:
    """As int64, and so far from its limits that an offset can be added."""
    if index.dtype.itemsize == 8:
        index = clamp(index, 0 if index.dtype.kind == "u" else -MAX_SIGNED_SIZE, MAX_SIGNED_SIZE)
    return build.cast(index, INT64)


def _start(region: Region, index: Value, last: Dim) -> Dim | Value:
    """Clamped, and a dim if it is known before the run."""
    region.require(0, "at_most", last, "the room that a slice leaves")
    if last == 0:
        return 0
    if not index.rank and (known := region.folder.symbolic(index)) is not None:
        return dims.minimum(dims.maximum(known.item(), 0), last)
    return clamp(build.cast(index, INT64) if index.dtype != np.uint64 else _position(index), 0, last)


def _windows(x: Value, starts: Mapping[int, Dim | Value], sizes: Sequence[Dim], batch: Sequence[Dim]) -> Value:
    """[*batch, *sizes]: a slice for each of the starts, which line up with `batch`."""
    looked_up = {axis: start for axis, start in sorted(starts.items()) if isinstance(start, Value)}
    for axis, size in enumerate(sizes):
        if not isinstance(start := starts.get(axis, 0), Value):
            x = build.slice_axis(x, axis, start, size)
    if not looked_up:
        return build.broadcast(x, (*batch, *sizes))
    first, rank = min(looked_up), len(batch) + len(looked_up)
    order = [*range(first), *looked_up, *(axis for axis in range(first, x.rank) if axis not in looked_up)]
    indices = []
    for place, (axis, start) in enumerate(looked_up.items(), len(batch)):
        start = build.reshape(start, start.shape + (1,) * (rank - start.rank))
        indices.append(start if sizes[axis] == 1 else build.add(start, build.iota(sizes[axis], place, rank)))
    found = build.gather(build.transpose(x, order), indices, first)
    places = [order.index(axis) + len(batch) * (axis >= first) for axis in range(x.rank)]
    return build.broadcast(build.transpose(found, [*range(first, first + len(batch)), *places]), (*batch, *sizes))


@operator("dynamic_slice")
def dynamic_slice(call: HloCall, x: Value, *indices: Value) -> Value:
    sizes = call["slice_sizes"]
    starts = (_start(call.region, index, own - size) for index, own, size in zip(indices, x.shape, sizes))
    return _windows(x, dict(enumerate(starts)), sizes, ())


@operator("dynamic_update_slice")
def dynamic_update_slice(call: HloCall, x: Value, update: Value, *indices: Value) -> Value:
    count = max((axis + 1 for axis in range(x.rank) if update.shape[axis] != x.shape[axis]), default=0)
    if not count:
        return update
    starts = (_start(call.region, indices[i], x.shape[i] - update.shape[i]) for i in range(count))
    return build.scatter(x, update, [build.add(build.iota(update.shape[i], i, count), s) for i, s in enumerate(starts)])


def _components(indices: Value, axis: int, count: int) -> tuple[list[Value], list[int]]:
    """The coordinates in the index vectors along `axis`, and the other axes."""
    parts = [indices] if axis == indices.rank else [picked(indices, axis, i) for i in range(count)]
    return parts, [i for i in range(indices.rank) if i != axis]


@operator("gather", "dynamic_gather")
def gather(call: HloCall, x: Value, indices: Value, lengths: Value | None = None) -> Value:
    numbers = call["dimension_numbers"]
    sizes: list[Dim] = call["slice_sizes"] if lengths is None else call.region.sizes(lengths, "the slice's sizes")
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    sizes = [1 if axis in dropped else size for axis, size in enumerate(sizes)]
    parts, others = _components(indices, numbers.index_vector_dim, len(numbers.start_index_map))
    batch, kept = [indices.shape[i] for i in others], [n for axis, n in enumerate(sizes) if axis not in dropped]
    if 0 in batch or 0 in kept:
        found = full([*batch, *kept], 0, x.dtype)
    else:
        starts = {i: _start(call.region, y, x.shape[i] - sizes[i]) for i, y in zip(numbers.start_index_map, parts)}
        for axis, twin in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
            call.region.require(x.shape[axis], "equals", indices.shape[twin], "the sizes of batching axes")
            starts[axis] = build.iota(indices.shape[twin], others.index(twin), len(batch))
        found = build.reshape(_windows(x, starts, sizes, batch), (*batch, *kept))
    places = [*(axis for axis in range(found.rank) if axis not in numbers.offset_dims), *numbers.offset_dims]
    return place_axes(found, places, found.rank)


@operator("torch_index_select")
def torch_index_select(call: HloCall, x: Value, indices: Value) -> Value:
    axis, shared = call["dim"] % x.rank, call["batch_dims"] % max(indices.rank, 1)
    starts: dict[int, Dim | Value] = {i: build.iota(x.shape[i], i, indices.rank) for i in range(shared)}
    starts[axis] = _start(call.region, indices, x.shape[axis] - 1)
    found = _windows(x, starts, [1 if i in starts else size for i, size in enumerate(x.shape)], indices.shape)
    found = build.reshape(found, (*indices.shape, *x.shape[shared:axis], *x.shape[axis + 1 :]))
    between = range(indices.rank, indices.rank + axis - shared)
    order = [*range(shared), *between, *range(shared, indices.rank), *range(between.stop, found.rank)]
    return build.transpose(found, order)


@operator("scatter")
def scatter(call: HloCall, *operands: Value) -> list[Value]:
    half, numbers = len(operands) // 2, call["scatter_dimension_numbers"]
    inputs, indices, updates = call.alike(operands[:half]), operands[half], call.alike(operands[half + 1 :])
    shape, given = inputs[0].shape, updates[0].shape
    parts, others = _components(indices, numbers.index_vector_dim, len(numbers.scattered_dims_to_operand_dims))
    dropped = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    window = dict(zip((axis for axis in range(len(shape)) if axis not in dropped), numbers.update_window_dims))
    starts = dict(zip(numbers.scattered_dims_to_operand_dims, map(_position, parts)))
    batch = [axis for axis in range(len(given)) if axis not in numbers.update_window_dims]
    for axis, twin in zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims):
        starts[axis] = build.iota(indices.shape[twin], others.index(twin), len(batch))

    # Axes that every update covers whole are a row's, and all the others together number the rows.
    whole = [axis for axis in window if axis not in starts and given[window[axis]] == shape[axis]]
    indexed = [axis for axis in range(len(shape)) if axis not in whole]
    spread = [*batch, *(window[axis] for axis in indexed if axis in window)]
    sizes = [*(indices.shape[axis] for axis in others), *(given[axis] for axis in spread[len(batch) :])]
    row, tests = build.constant(0, INT64), []
    for axis in indexed:
        start = starts.get(axis) or build.constant(0, INT64)
        start = build.reshape(start, start.shape + (1,) * (len(sizes) - start.rank))
        if axis in window:
            start = build.add(start, build.iota(given[window[axis]], spread.index(window[axis]), len(sizes)))
        tests.append(both(at_most(0, start), build.less(start, shape[axis])))
        row = build.add(build.mul(row, shape[axis]), start)
    rows, width = dims.product(shape[axis] for axis in indexed), [shape[axis] for axis in whole]
    row = merged(build.broadcast(build.where(reduce(both, tests), row, rows) if tests else row, sizes), 0)

    order = [*spread, *(window[axis] for axis in whole)]
    updates = [call.region.conform(build.transpose(y, order), (*sizes, *width), "the updates") for y in updates]
    tables = [merged(build.transpose(x, indexed + whole), 0, len(indexed)) for x in inputs]
    results = scattered(call, call.operation.regions[0], tables, [merged(y, 0, len(sizes)) for y in updates], row)
    moved = [shape[axis] for axis in indexed + whole]
    return [place_axes(build.reshape(x, moved), indexed + whole, len(shape)) for x in results]


def scattered(
    call: HloCall, body: HloBlock, tables: Sequence[Value], updates: Sequence[Value], rows: Value
) -> list[Value]:
    """Each row of the updates is combined with a row of the tables, or dropped if its number is one past the last."""
    count, height = len(tables), tables[0].shape[0]
    tables, updates = ([build.cast(x, y.dtype) for x, y in zip(each, body.results)] for each in (tables, updates))
    tables = [build.pad(x, [(0, 1), *[(0, 0)] * (x.rank - 1)]) for x in tables]
    if list(body.results) == list(body.arguments[count:]):
        results = [build.scatter(x, y, [rows]) for x, y in zip(tables, updates)]
    elif functions := plain_reductions(body):
        results = [_combined(x, y, rows, function) for x, y, function in zip(tables, updates, functions)]
    elif call.get("unique_indices"):
        results = _updated(call, body, tables, updates, rows)
    else:
        results = _in_rounds(call, body, tables, updates, rows)
    return [build.slice_axis(x, 0, 0, height) for x in results]


def _combined(table: Value, updates: Value, rows: Value, function: ops.Reduction) -> Value:
    if dtypes.is_narrow(table.dtype):
        return build.cast(build.scatter(widen(table), widen(updates), [rows], function), table.dtype)
    return build.scatter(table, updates, [rows], function)


def _updated(
    call: HloCall, body: HloBlock, tables: Sequence[Value], updates: Sequence[Value], rows: Value
) -> list[Value]:
    """For rows that do not repeat."""
    combined = call.lifted(body, [*(build.gather(x, [rows]) for x in tables), *updates])
    return [build.scatter(x, y, [rows]) for x, y in zip(tables, combined)]


def _in_rounds(
    call: HloCall, body: HloBlock, tables: Sequence[Value], updates: Sequence[Value], rows: Value
) -> list[Value]:
    """Each round gives every row the first of the updates that still wait for it."""
    (count,), spare = rows.shape, tables[0].shape[0] - 1

    def any_left(waiting: Value) -> Value:
        return build.reshape(build.reduce("max", build.less(waiting, spare), [0]), ())

    def one_round(inner: Region, carried: list[Value]) -> list[Value]:
        waiting, *current = carried
        first = build.scatter(build.broadcast(build.sizes([count]), [spare + 1]), build.iota(count), [waiting], "min")
        is_due = build.equal(build.gather(first, [waiting]), build.iota(count))
        due, waiting = build.where(is_due, waiting, spare), build.where(is_due, spare, waiting)
        results = _updated(call.inside(inner), body, current, list(map(inner.capture, updates)), due)
        return [any_left(waiting), waiting, *results]

    return flow.loop(call.region, any_left(rows), [rows, *tables], one_round)[1:]
