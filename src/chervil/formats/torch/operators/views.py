"""Operators whose result may share its operand's memory. Each is built of views only, so that a write can go back."""

from collections.abc import Sequence
from typing import Any

from chervil.errors import UnsupportedError
from chervil.formats.building.common import axes_of, axis_of, merged, picked, split
from chervil.formats.building.shapes import from_start, sliced
from chervil.formats.torch.registry import AtenCall, axis_in, operator
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value

_TO_THE_END = (1 << 63) - 1


@operator("alias", "detach", "lift_fresh", "resolve_conj", "resolve_neg", "positive", shares="always", complex="parts")
@operator("clone", "_to_copy", complex="parts")
def same(call: AtenCall, x: Value) -> Value:
    return x


@operator("contiguous", "to", "type_as", shares="no_op", complex="parts")
def converted(call: AtenCall, x: Value, other: Value | None = None, copy: bool = False) -> Value:
    return x


@operator("reshape", "reshape_as", "flatten", "ravel", shares="reshape", complex="parts")
@operator("view_as", "_unsafe_view", "_reshape_alias", "unflatten", shares="always", complex="parts")
@operator("squeeze", "unsqueeze", shares="always", complex="parts")
def reshape(call: AtenCall, x: Value, **sizes: Any) -> Value:
    return build.reshape(x, call.shape)


@operator("view", shares="always", complex="parts")
def view(call: AtenCall, x: Value, size: Sequence[Dim] = (), dtype: str = "") -> Value:
    if x.dtype == call.dtype:
        return build.reshape(x, call.shape)
    kinds = {"f" if dtypes.is_float(t) else t.kind for t in (x.dtype, call.dtype)}
    if x.dtype.itemsize != call.dtype.itemsize or kinds not in ({"f", "i"}, {"i", "u"}):
        raise UnsupportedError(f"a view of {x.dtype} as {call.dtype} is not supported")
    return build.apply(ops.Bitcast(call.dtype), x) if "f" in kinds else build.cast(x, call.dtype)


@operator("expand", "expand_as", "broadcast_to", shares="always", complex="parts")
def expand(call: AtenCall, x: Value, **sizes: Any) -> Value:
    return build.broadcast(x, call.shape)


@operator("permute", shares="always", complex="parts")
def permute(call: AtenCall, x: Value, dims: Sequence[int]) -> Value:
    return build.transpose(x, axes_of(dims, x.rank))


@operator("transpose", "swapdims", "t", "mT", shares="always", complex="parts")
def transpose(call: AtenCall, x: Value, dim0: int = -1, dim1: int = -2) -> Value:
    if x.rank < 2:
        return x
    perm, a, b = list(range(x.rank)), axis_of(dim0, x.rank), axis_of(dim1, x.rank)
    perm[a], perm[b] = b, a
    return build.transpose(x, perm)


@operator("swapaxes", shares="always", complex="parts")
def swapaxes(call: AtenCall, x: Value, axis0: int, axis1: int) -> Value:
    return transpose(call, x, axis0, axis1)


@operator("numpy_T", shares="always", complex="parts")
def reversed_axes(call: AtenCall, x: Value) -> Value:
    return build.transpose(x, range(x.rank)[::-1])


@operator("movedim", "moveaxis", shares="always", complex="parts")
def movedim(call: AtenCall, x: Value, source: int | list[int], destination: int | list[int]) -> Value:
    if not x.rank:
        return x
    old, new = (axes_of(axes if isinstance(axes, list) else [axes], x.rank) for axes in (source, destination))
    perm = [axis for axis in range(x.rank) if axis not in old]
    for place, axis in sorted(zip(new, old)):
        perm.insert(place, axis)
    return build.transpose(x, perm)


def slice_of(
    call: AtenCall, x: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim, count: Dim | None
) -> Value:
    """With the `count` that PyTorch inferred, which has no clamps where it proved or guarded that none is needed."""
    axis, (stride,) = axis_of(dim, x.rank), call.ints(step, 1, "the step of a slice")
    if count is None:
        return sliced(call.region, x, axis, start or 0, _TO_THE_END if end is None else end, stride)
    size = x.shape[axis]
    first = from_start(call.region, start or 0, size) if count != size or stride > 1 else 0
    first = first if call.region.usually(0, first) else dims.maximum(first, 0)
    return build.slice_axis(x, axis, 0 if count == 0 else first, count, stride)


@operator("slice", shares="always", complex="parts")
def slice_(
    call: AtenCall, x: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: Dim = 1
) -> Value:
    return slice_of(call, x, dim, start, end, step, call.declared()[dim])


@operator("narrow", shares="always", complex="parts")
def narrow(call: AtenCall, x: Value, dim: int, start: Dim | Value, length: Dim) -> Value:
    first = call.region.size(build.cast(start, INT64), "start", signed=True) if isinstance(start, Value) else start
    return build.slice_axis(x, axis_of(dim, x.rank), from_start(call.region, first, x.shape[dim]), length)


@operator("select", shares="always", complex="parts")
def select(call: AtenCall, x: Value, dim: int, index: Dim) -> Value:
    return picked(x, axis_of(dim, x.rank), from_start(call.region, index, x.shape[dim]))


@operator("split", "split_with_sizes", "chunk", "tensor_split", shares="always", complex="parts")
@operator("unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", shares="always", complex="parts")
def split_(call: AtenCall, x: Value, dim: int = 0, indices: Sequence[Dim] = (), **sizes: Any) -> list[Value]:
    counts = [call.shape_of(position)[dim] for position in range(len(call.results))]
    if indices:
        return [slice_of(call, x, dim, start, None, 1, count) for start, count in zip([0, *indices], counts)]
    call.region.require(dims.total(counts), "equals", x.shape[dim], "the sizes of a split")
    return split(x, axis_of(dim, x.rank), counts)


@operator("unbind", shares="always", complex="parts")
def unbind(call: AtenCall, x: Value, dim: int = 0) -> list[Value]:
    return [picked(x, axis_of(dim, x.rank), index) for index in range(len(call.results))]


def diagonal_of(x: Value, offset: int, dim1: int, dim2: int, count: Dim) -> Value:
    axes = axes_of([dim1, dim2], x.rank)
    x = build.transpose(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
    places = [build.add(build.iota(count), max(shift, 0)) for shift in (-offset, offset)]
    return build.move_axis(build.gather(x, places), 0, -1)


@operator("diagonal", shares="always", complex="parts")
def diagonal(call: AtenCall, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return diagonal_of(x, offset, dim1, dim2, call.shape[-1])


@operator("unfold", shares="always", complex="parts")
def unfold(call: AtenCall, x: Value, dimension: int, size: Dim, step: Dim) -> Value:
    if not x.rank:
        return build.slice_axis(build.with_rank(x, 1), 0, 0, size)
    axis = axis_in(x, dimension)
    places = build.add(build.mul(build.iota(call.shape[axis], 0, 2), step), build.iota(size, 1, 2))
    windows = build.gather(build.move_axis(x, axis, 0), [places])
    return build.move_axis(build.move_axis(windows, 1, -1), 0, axis)


@operator("as_strided", shares="always")
def as_strided(
    call: AtenCall, x: Value, size: Sequence[Dim], stride: Sequence[Dim], storage_offset: Dim | None = None
) -> Value:
    """Only of a dense tensor, and within it: the rest of its storage does not exist here."""
    meta = call.operand
    assert meta is not None
    order = sorted(range(x.rank), key=lambda axis: -meta.traced[axis][1])
    strides, offset = [call.symbols.size(meta.strides[axis]) for axis in order], call.symbols.size(meta.offset)
    stored = build.transpose(x, order)
    is_dense = all(
        n == 1 or s == dims.product(stored.shape[i + 1 :]) for i, (n, s) in enumerate(zip(stored.shape, strides))
    )
    if not is_dense or offset is None:
        raise UnsupportedError("as_strided of a tensor with gaps or overlaps is not supported")
    start = 0 if storage_offset is None else storage_offset - offset
    if 0 in size:
        return build.reshape(build.slice_axis(merged(stored, 0), 0, 0, 0), size)
    call.region.require(0, "at_most", start, "the offset of as_strided")
    end = start + dims.dot((n - 1 for n in size), stride)
    call.region.require(end + 1, "at_most", x.type.size, "the extent of as_strided")
    steps = (build.mul(build.iota(n, axis, len(size)), step) for axis, (n, step) in enumerate(zip(size, stride)))
    places = build.sizes([start], ())
    for each in steps:
        places = build.add(places, each)
    return build.gather(merged(stored, 0), [places])
