"""Gathers and scatters."""

from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building.common import axis_of, full, inverse_transpose, merged, onto, picked, unsqueezed, widen
from chervil.formats.building.indexing import coordinates, true_coordinates, true_positions
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.registry import AtenCall, axis_in, lifted, operator
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Value

_REDUCTIONS: dict[str, ops.Reduction] = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _no_wraparound(index: Value, size: Dim) -> Value:
    """For the operators in which a negative index is an error. It stays out of range, so that the run fails."""
    return build.where(build.less(index, 0), build.sub(index, size), index)


@operator("embedding")
def embedding(
    call: AtenCall,
    weight: Value,
    indices: Value,
    padding_idx: Dim = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    return build.gather(weight, [_no_wraparound(indices, weight.shape[0])])


@operator("index_select")
def index_select(call: AtenCall, x: Value, dim: int, index: Value) -> Value:
    x, axis = build.with_rank(x, max(x.rank, 1)), axis_in(x, dim)
    return build.reshape(build.gather(x, [_no_wraparound(merged(index, 0), x.shape[axis])], axis), call.shape)


@operator("gather")
def gather(call: AtenCall, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return full(index.shape, 0, x.dtype)
    x, axis = build.with_rank(x, max(x.rank, 1)), axis_in(x, dim)
    places = coordinates(_no_wraparound(build.with_rank(index, x.rank), x.shape[axis]), axis)
    return build.reshape(build.gather(x, places), index.shape)


@operator("take")
def take(call: AtenCall, x: Value, index: Value) -> Value:
    return build.gather(merged(x, 0), [index])


@operator("nonzero")
def nonzero(call: AtenCall, x: Value) -> Value:
    if not x.rank:
        return full((true_positions(call.region, x).shape[0], 0), 0, INT64)
    return build.transpose(true_coordinates(call.region, x), (1, 0))


@operator("where", "nonzero_numpy")
def where(call: AtenCall, condition: Value, self: Number | None = None, other: Number = 0) -> list[Value]:
    if self is not None:
        return [build.where(build.cast(condition, BOOL), lifted(self, call.dtype), lifted(other, call.dtype))]
    places = true_coordinates(call.region, build.with_rank(condition, rank := max(condition.rank, 1)))
    return [picked(places, 0, axis) for axis in range(rank)]


@operator("masked_select")
def masked_select(call: AtenCall, x: Value, mask: Value) -> Value:
    shape = build.broadcast_shape(x.shape, mask.shape)
    return build.gather(
        merged(build.broadcast(x, shape), 0), [true_positions(call.region, build.broadcast(mask, shape))]
    )


@operator("masked_scatter")
def masked_scatter(call: AtenCall, x: Value, mask: Value, source: Value) -> Value:
    if source.type.size == 0:
        return build.broadcast(x, call.shape)
    flat = merged(build.broadcast(mask, call.shape), 0)
    ranks = build.sub(build.apply(ops.Cumulative("add", 0), build.cast(flat, INT64)), 1)
    padded = build.pad(merged(source, 0), [(0, 1 - dims.minimum(source.type.size, 1))])
    return build.where(mask, build.reshape(build.gather(padded, [build.where(flat, ranks, 0)]), call.shape), x)


def _by_axis(call: AtenCall, x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The integer index of each indexed axis. A mask indexes as many as it has."""
    found, axis = dict[int, Value](), 0
    for index in indices:
        if index and index.dtype.kind in "bu":
            if not index.rank:
                raise UnsupportedError("a scalar mask is not supported")
            index = call.region.conform(index, x.shape[axis : axis + index.rank], "a mask")
            places = true_coordinates(call.region, index)
            found |= {axis + i: picked(places, 0, i) for i in range(index.rank)}
            axis += index.rank - 1
        elif index:
            found[axis] = index
        axis += 1
    return found


def _are_adjacent(axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] == len(axes) - 1


def _in_front(x: Value, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(x.rank) if axis not in axes)]


@operator("index", "_unsafe_index")
def index_(call: AtenCall, x: Value, indices: Sequence[Value | None]) -> Value:
    found = _by_axis(call, x, indices)
    axes, places = list(found), list(found.values())
    if _are_adjacent(axes):
        return build.gather(x, places, axes[0])
    return build.gather(build.transpose(x, _in_front(x, axes)), places)


def _scattered(x: Value, updates: Value, places: Sequence[Value], function: ops.Reduction | None) -> Value:
    if x.dtype == BOOL and function in ("add", "mul"):
        function = "max" if function == "add" else "min"
    return build.scatter(
        widen(x) if function else x,
        build.cast(updates, dtypes.compute_type(x.dtype) if function else x.dtype),
        places,
        function,
    )


@operator("index_put", "_unsafe_index_put")
def index_put(
    call: AtenCall, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    *skipped, mask = indices
    if mask and mask.dtype == BOOL and not any(skipped) and values.type.size == 1 and not accumulate:
        mask = build.reshape(mask, (*mask.shape, *[1] * (x.rank - len(skipped) - mask.rank)))
        return build.where(onto(mask, x.shape), build.reshape(build.cast(values, x.dtype), ()), x)
    found = _by_axis(call, x, indices)
    axes, places = list(found), list(found.values())
    order, shape = _in_front(x, axes), build.broadcast_shape(*(index.shape for index in places))
    moved = build.transpose(x, order)
    rest, first = moved.shape[len(axes) :], axes[0] if _are_adjacent(axes) else 0
    wanted = (*rest[:first], *shape, *rest[first:])
    updates = build.broadcast(build.reshape(values, values.shape[max(values.rank - len(wanted), 0) :]), wanted)
    updates = build.transpose(updates, _in_front(updates, range(first, first + len(shape))))
    result = _scattered(moved, updates, places, "add" if accumulate else None)
    return inverse_transpose(result, order)


def _reduced(x: Value, updates: Value, places: Sequence[Value], reduce: str | None, include_self: bool) -> Value:
    function = _REDUCTIONS[reduce] if reduce else None
    if function and not include_self:
        x = build.scatter(x, full(updates.shape, dtypes.identity_of(function, x.dtype), x.dtype), places)
    y = _scattered(x, updates, places, function)
    if reduce != "mean":
        return y
    counts = build.scatter(full(x.shape, include_self, y.dtype), full(updates.shape, 1, y.dtype), places, "add")
    counts = build.maximum(counts, 1)
    if dtypes.is_float(y.dtype):
        return build.div(y, counts)
    return build.div(build.sub(y, build.where(build.less(y, 0), build.sub(counts, 1), 0)), counts)


@operator("scatter", "scatter_add", "scatter_reduce")
def scatter(
    call: AtenCall,
    x: Value,
    dim: int,
    index: Value,
    src: Value | None = None,
    value: Number = 0,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if 0 in index.shape:
        return x
    rank, axis = max(x.rank, 1), axis_in(x, dim)
    y, index = build.with_rank(x, rank), build.with_rank(index, rank)
    updates = build.with_rank(src, rank) if src else build.broadcast(lifted(value, x.dtype), index.shape)
    updates = build.apply(ops.Slice((0,) * rank, (1,) * rank, index.shape), updates)
    places = coordinates(_no_wraparound(index, y.shape[axis]), axis)
    return build.reshape(_reduced(y, updates, places, "add" if "add" in call.op else reduce, include_self), x.shape)


@operator("index_add", "index_copy", "index_fill", "index_reduce")
def along_axis(
    call: AtenCall,
    x: Value,
    dim: int,
    index: Value,
    source: Value | None = None,
    value: Number = 0,
    alpha: Number = 1,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    rank, axis, index = max(x.rank, 1), axis_in(x, dim), merged(index, 0)
    rows = build.move_axis(build.with_rank(x, rank), axis, 0)
    updates = build.move_axis(build.with_rank(source, rank), axis, 0) if source else lifted(value, x.dtype)
    updates = build.broadcast(updates, (*index.shape, *rows.shape[1:]))
    if alpha != 1:
        updates = build.elementwise("and" if x.dtype == BOOL else "mul", call.lift(updates), call.lift(alpha))
    places = [_no_wraparound(index, rows.shape[0]) if source else index]
    y = _reduced(rows, updates, places, "add" if "add" in call.op else reduce, include_self)
    return build.reshape(build.move_axis(y, 0, axis), x.shape)


@operator("one_hot")
def one_hot(call: AtenCall, x: Value, num_classes: Dim = -1) -> Value:
    if num_classes == -1:
        num_classes = call.region.size(build.reduce("max", merged(x, 0), [0]), "a class") + 1
    checked = build.gather(build.iota(num_classes), [_no_wraparound(x, num_classes)])
    return build.equal(unsqueezed(checked, -1), build.iota(num_classes))


@operator("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: AtenCall,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    """The modes are sum, mean and max. Padding, and what follows the last offset, go to a spare bag."""
    (bags, width), count, indices = call.shape, indices.type.size, merged(indices, 0)
    rows = widen(embedding(call, weight, indices))
    rows = build.mul(rows, build.reshape(widen(per_sample_weights), (count, 1))) if per_sample_weights else rows
    starts = build.scatter(full([count + 1], 0, INT64), full(offsets.shape, 1, INT64), [offsets], "add")
    bag = build.sub(build.slice_axis(build.apply(ops.Cumulative("add", 0), starts), 0, 0, count), 1)
    if padding_idx is not None and (padding_idx >= 0 or call.op == "embedding_bag"):
        bag = build.where(build.equal(indices, padding_idx % weight.shape[0]), bags, bag)
    y = _reduced(full((bags + 1, width), 0, rows.dtype), rows, [bag], ("sum", "mean", "amax")[mode], False)
    return build.slice_axis(y, 0, 0, bags)


@operator("take_along_dim")
def take_along_dim(call: AtenCall, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take(call, x, merged(indices, 0))
    axis, shape = axis_of(dim, x.rank), call.shape
    x = build.broadcast(x, [*shape[:axis], x.shape[axis], *shape[axis + 1 :]])
    return build.gather(x, coordinates(build.broadcast(indices, shape), axis))
