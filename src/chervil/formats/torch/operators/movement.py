"""Operators that join, repeat, pad and rearrange tensors."""

from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building.common import axis_of, flipped, merged, onto, pad_or_crop, picked, repeated, unsqueezed
from chervil.formats.building.indexing import diagonal_numbers
from chervil.formats.building.shapes import from_start, pad_with_mode, tiled
from chervil.formats.torch.aliasing import with_view_replaced
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.operators.views import diagonal_of, slice_of
from chervil.formats.torch.registry import AtenCall, axes_in, axis_in, lifted, operator
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value

_MODES = {"reflect": "reflect", "reflection": "reflect", "replicate": "edge", "replication": "edge", "circular": "wrap"}


@operator("cat", "concat", "concatenate", complex="parts")
def cat(call: AtenCall, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = [build.cast(x, call.dtype) for x in tensors if x.shape != (0,)]  # an empty vector joins any rank
    if not parts:
        return tensors[0]
    axis = axis_of(dim, parts[0].rank)
    return build.concat([x for x in parts if x.shape[axis] != 0] or parts, axis)


@operator("stack", complex="parts")
def stack(call: AtenCall, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = [unsqueezed(build.cast(x, call.dtype), dim) for x in tensors]
    return build.concat(parts, axis_of(dim, parts[0].rank))


@operator("repeat", "tile", complex="parts")
def repeat(call: AtenCall, x: Value, repeats: Sequence[Dim] = (), dims: Sequence[Dim] = ()) -> Value:
    counts = [1] * (x.rank - len(repeats or dims)) + list(repeats or dims)
    return tiled(call.region, build.with_rank(x, len(counts)), build.sizes(counts))


@operator("repeat_interleave")
def repeat_interleave(
    call: AtenCall, x: Value, repeats: Dim | Value | None = None, dim: int | None = None, output_size: Dim | None = None
) -> Value:
    x, counts = (build.iota(x.type.size), x) if repeats is None else (x, repeats)
    x, axis = (merged(x, 0), 0) if dim is None else (x, axis_of(dim, x.rank))
    if not isinstance(counts, Value):
        return repeated(x, axis, counts)
    counts = build.broadcast(build.cast(counts, INT64), [x.shape[axis]])
    call.region.size(build.minimum(build.reduce("min", counts, [0]), 0), "repeats")
    total, ends = (
        call.region.size(build.reduce("add", counts, [0]), "repeats"),
        build.apply(ops.Cumulative("add", 0), counts),
    )
    # A position's source is the number of runs that end at or before it.
    marks = build.scatter(
        build.broadcast(lifted(0, INT64), [total + 1]), build.broadcast(lifted(1, INT64), ends.shape), [ends], "add"
    )
    return build.gather(x, [build.slice_axis(build.apply(ops.Cumulative("add", 0), marks), 0, 0, total)], axis)


@operator("flip", complex="parts")
def flip(call: AtenCall, x: Value, dims: Sequence[int]) -> Value:
    return flipped(x, *axes_in(x, dims)) if dims else x


@operator("roll", complex="parts")
def roll(call: AtenCall, x: Value, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Value:
    y = x if dims else merged(x, 0)
    for shift, dim in zip(shifts, dims or [0]):
        size = y.shape[axis := axis_in(y, dim)]
        if size == 0:
            continue
        if isinstance(shift, int) and not isinstance(size, int) and call.region.usually(0, size):
            call.region.assume(abs(shift), size, "the shift of a roll")
            tail = shift if shift >= 0 else size + shift
        else:
            tail = shift % size
        parts = [build.slice_axis(y, axis, size - tail, tail), build.slice_axis(y, axis, 0, size - tail)]
        y = y if tail == 0 else build.concat(parts, axis)
    return build.reshape(y, x.shape)


@operator("pad", "constant_pad_nd", "_pad_circular")
@operator(*(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def pad_(
    call: AtenCall,
    x: Value,
    pad: Sequence[Dim] = (),
    padding: Sequence[Dim] = (),
    mode: str = "",
    value: Number | None = None,
) -> Value:
    amounts = pad or padding
    pairs: list[tuple[Dim, Dim]] = [(0, 0)] * (x.rank - len(amounts) // 2)
    pairs += list(zip(amounts[::2], amounts[1::2]))[::-1]
    kind = next((_MODES[word] for word in (mode or call.op).split("_") if word in _MODES), None)
    if kind is None:
        return pad_or_crop(x, pairs, lifted(0 if value is None else value, x.dtype))
    if kind == "wrap":
        x = pad_or_crop(x, [(dims.minimum(a, 0), dims.minimum(b, 0)) for a, b in pairs])
        for axis, (before, after) in enumerate(pairs):
            before, after, size = dims.maximum(before, 0), dims.maximum(after, 0), x.shape[axis]
            parts = [build.slice_axis(x, axis, size - before, before), x, build.slice_axis(x, axis, 0, after)]
            x = build.concat([part for part in parts if part.shape[axis] != 0 or part is x], axis)
        return x
    # It reflects about the edges that the tensor has before it is cropped.
    x = pad_with_mode(x, [(dims.maximum(a, 0), dims.maximum(b, 0)) for a, b in pairs], kind)
    return pad_or_crop(x, [(dims.minimum(a, 0), dims.minimum(b, 0)) for a, b in pairs])


@operator("tril", "triu")
def triangle(call: AtenCall, x: Value, diagonal: Dim = 0) -> Value:
    distance = diagonal_numbers(*x.shape[-2:])
    return build.where(build.at_most(*((diagonal, distance) if call.op == "triu" else (distance, diagonal))), x, 0)


@operator("pixel_shuffle")
def pixel_shuffle(call: AtenCall, x: Value, upscale_factor: int) -> Value:
    shape, factor = call.shape, upscale_factor
    cells = build.reshape(x, (dims.product(shape[:-2]), factor, factor, *x.shape[-2:]))
    return build.reshape(build.transpose(cells, (0, 3, 1, 4, 2)), shape)


@operator("pixel_unshuffle")
def pixel_unshuffle(call: AtenCall, x: Value, downscale_factor: int) -> Value:
    shape, factor = call.shape, downscale_factor
    cells = build.reshape(x, (dims.product(x.shape[:-2]), shape[-2], factor, shape[-1], factor))
    return build.reshape(build.transpose(cells, (0, 2, 4, 1, 3)), shape)


@operator("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(call: AtenCall, x: Value, groups: Dim) -> Value:
    grouped = build.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return build.reshape(build.move_axis(grouped, 1, 2), x.shape)


@operator("copy", complex="parts")
def copy(call: AtenCall, x: Value, src: Value) -> Value:
    with build.implicit_casts(False):
        return build.broadcast(onto(build.cast(src, x.dtype), x.shape), x.shape)


@operator("resize", "resize_")
def resize(call: AtenCall, x: Value, size: Sequence[Dim]) -> Value:
    """The elements past the old ones are undefined, and zeros here."""
    if call.operand is None or sorted(call.operand.traced, key=lambda pair: -pair[1]) != list(call.operand.traced):
        raise UnsupportedError("resizing a tensor that is not contiguous is not supported")
    return build.reshape(pad_or_crop(merged(x, 0), [(0, dims.product(size) - x.type.size)]), size)


@operator("slice_scatter")
def slice_scatter(
    call: AtenCall, x: Value, src: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: Dim = 1
) -> Value:
    view = slice_of(call, x, dim, start, end, step, src.shape[dim])
    return with_view_replaced(x, view, build.cast(src, x.dtype))


@operator("select_scatter")
def select_scatter(call: AtenCall, x: Value, src: Value, dim: int, index: Dim) -> Value:
    view = picked(x, axis_of(dim, x.rank), from_start(call.region, index, x.shape[dim]))
    return with_view_replaced(x, view, build.cast(src, x.dtype))


@operator("diagonal_scatter")
def diagonal_scatter(call: AtenCall, x: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return with_view_replaced(x, diagonal_of(x, offset, dim1, dim2, src.shape[-1]), build.cast(src, x.dtype))
