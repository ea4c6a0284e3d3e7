"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import windows
from chervil.formats.building.common import expect_rank, full, pad_or_crop, picked, resized, unsqueezed
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.build import absolute, both, clamp
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import Window, expect

_MAX_INDEXED_TAPS = 1024
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _per_axis(call: OnnxCall, name: str, count: int, default: int) -> tuple[int, ...]:
    """The default is also the minimum."""
    numbers = tuple(call.get(name) or [default] * count)
    if len(numbers) != count or min(numbers, default=default) < default:
        raise ModelError(f"attribute {name!r} is {list(numbers)}, but needs {count} numbers of at least {default}")
    return numbers


def _auto_pad(call: OnnxCall) -> str:
    return str(call.choice("auto_pad", _AUTO_PADS)) if call.get("auto_pad") else "NOTSET"


def _stated_window(call: OnnxCall, count: int) -> Window:
    pads = _per_axis(call, "pads", 2 * count, 0) if _auto_pad(call) == "NOTSET" else (0,) * 2 * count
    strides, dilations = _per_axis(call, "strides", count, 1), _per_axis(call, "dilations", count, 1)
    return Window(strides, dilations, tuple(zip(pads, pads[count:])))


def _window(call: OnnxCall, space: Shape, taps: Sequence[int]) -> Window:
    window, mode = _stated_window(call, len(space)), _auto_pad(call)
    return windows.same_padded(window, space, taps, mode == "SAME_UPPER") if mode.startswith("SAME") else window


def _weight_shape(call: OnnxCall, x: Value, w: Value) -> list[int]:
    expect(x.rank == w.rank >= 3, f"cannot convolve {x.type} with {w.type}")
    shape = call.region.fixed(w.shape, "the shape of the weights")
    if list(call.get("kernel_shape") or shape[2:]) != shape[2:]:
        raise ModelError(f"kernel_shape is {list(call['kernel_shape'])}, but the weights are {w.type}")
    return shape


def _with_channels(call: OnnxCall, x: Value, channels: int) -> Value:
    call.region.require(x.shape[1], "equals", channels, "the input channels of a convolution")
    return resized(x, 1, channels)


def _biased(call: OnnxCall, y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    bias = call.region.conform(bias, y.shape[1:2], "the bias")
    return build.add(y, build.reshape(bias, (1, y.shape[1], *[1] * (y.rank - 2))))


@operator("Conv")
def conv(call: OnnxCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    shape, groups = _weight_shape(call, x, w), call.positive("group")
    op = ops.Conv(_window(call, x.shape[2:], shape[2:]), groups)
    return _biased(call, build.apply(op, _with_channels(call, x, shape[1] * groups), w), bias)


@operator("ConvTranspose")
def conv_transpose(call: OnnxCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    (channels, _, *taps), groups = _weight_shape(call, x, w), call.positive("group")
    count, window = len(taps), _stated_window(call, len(taps))
    strides, spans = window.strides, windows.spans_of(taps, window)
    y = windows.transposed_conv(_with_channels(call, x, channels), w, window, groups)

    mode, wanted = _auto_pad(call), call.get("output_shape", ())[-count:]
    expect(len(wanted) in (0, count), f"output_shape does not fit {x.type}")
    crops: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]
    for i, extra in enumerate(_per_axis(call, "output_padding", count, 0)):
        natural = (x.shape[2 + i] - 1) * strides[i] + spans[i] + extra
        before, after = window.pads[i]
        if wanted or mode.startswith("SAME"):
            total = natural - (wanted[i] if wanted else x.shape[2 + i] * strides[i])
            before = windows.halves(dims.maximum(total, 0), mode == "SAME_UPPER")[0]
            after = (total if wanted else dims.maximum(total, 0)) - before
        crops.append((-before, natural - after - y.shape[2 + i]))
    return _biased(call, pad_or_crop(y, crops), bias)


@operator("DeformConv", widened=True)
def deform_conv(
    call: OnnxCall, x: Value, w: Value, offsets: Value, bias: Value | None = None, mask: Value | None = None
) -> Value:
    outputs, members, *taps = _weight_shape(call, x, w)
    groups, bands = (call.positive(name) if name in call.attributes else 1 for name in ("group", "offset_group"))
    x, count, window = _with_channels(call, x, members * groups), len(taps), _stated_window(call, len(taps))
    batch, space, area = x.shape[0], window.positions(x.shape[2:], tuple(taps)), math.prod(taps)
    offsets = call.region.conform(offsets, (batch, bands * area * count, *space), "the offsets")
    offsets = build.reshape(offsets, (batch, bands, *taps, count, *space))

    # The axes are the batch, the offset groups, the taps, the output's space, two neighbours an axis, and the channels.
    rank = 2 + 3 * count
    indices, weights = [build.iota(batch, 0, rank), build.iota(bands, 1, rank)], build.constant(1, x.dtype)
    for i, size in enumerate(x.shape[2:]):
        tap, place = build.iota(taps[i], 2 + i, rank), build.iota(space[i], 2 + count + i, rank)
        start = build.add(build.mul(tap, window.dilations[i]), build.mul(place, window.strides[i]))
        shift = build.reshape(picked(offsets, 2 + count, i), (batch, bands, *taps, *space, *[1] * count))
        source = build.add(build.cast(build.sub(start, window.pads[i][0]), x.dtype), shift)
        near = build.add(build.elementwise("floor", source), build.cast(build.iota(2, rank - count + i, rank), x.dtype))
        is_inside = both(build.less(-1, near), build.less(near, size))
        weights = build.mul(weights, build.where(is_inside, build.sub(1, absolute(build.sub(near, source))), 0))
        indices.append(clamp(build.cast(near, INT64), 0, size - 1))
    pixels = build.gather(build.move_axis(resized(x, 1, bands, x.shape[1] // bands), 2, -1), indices)
    samples = build.reduce("add", build.mul(pixels, unsqueezed(weights, -1)), range(rank - count, rank))
    samples = build.reshape(samples, (batch, bands, area, dims.product(space), x.shape[1] // bands))
    samples = build.mul(samples, build.reshape(mask, (*samples.shape[:4], 1))) if mask else samples
    columns = build.reshape(build.move_axis(samples, 4, 2), (batch, groups, members * area, dims.product(space)))
    y = build.matmul(build.reshape(w, (groups, outputs // groups, members * area)), columns)
    return _biased(call, build.reshape(y, (batch, outputs, *space)), bias)


@frozen
class _Pooling:
    taps: tuple[int, ...]
    stated: Window
    window: Window  # also padded where the last position overhangs
    counts: Shape  # of positions; unlike the window's, they may be 0
    has_gaps: bool  # whether a dilated window may step over the whole input

    def op(self, function: ops.Reduction) -> ops.Pool:
        strides, dilations, pads = self.window.strides, self.window.dilations, self.window.pads
        whole = Window((1, 1, *strides), (1, 1, *dilations), ((0, 0), (0, 0), *pads))
        return ops.Pool(function, (1, 1, *self.taps), whole)

    def reduce(self, function: ops.Reduction, x: Value) -> Value:
        return windows.cropped(build.apply(self.op(function), x), self.counts)


def _pooling(call: OnnxCall, x: Value) -> _Pooling:
    expect_rank(x, 3)
    expect(call["kernel_shape"], "kernel_shape is empty")
    region, space, taps = call.region, x.shape[2:], _per_axis(call, "kernel_shape", x.rank - 2, 1)
    stated = _window(call, space, taps)
    pads, has_gaps = [], False
    for size, (before, after), stride, dilation, span in zip(
        space, stated.pads, stated.strides, stated.dilations, windows.spans_of(taps, stated)
    ):
        padded_size = size + before + after
        if _auto_pad(call).startswith("SAME"):
            pass
        elif call.get("ceil_mode"):  # the last window must start before the padding at the end
            after = dims.minimum(after + stride - 1, span - 1)
        elif span > 1 and not windows.assumed_at_most(region, span, padded_size, "a window and its padded input"):
            after += (stride - 1) * dims.less(
                padded_size, span
            )  # ONNX Runtime rounds the number of positions towards 0
        pads.append((before, after))
        if dilation > 1 and before != 0:
            has_gaps |= not windows.assumed_at_most(region, dilation, size, "a window's dilation and its input")
    return _Pooling(taps, stated, *windows.pad_to_fit(region, replace(stated, pads=tuple(pads)), space, taps), has_gaps)


@operator("MaxPool", note=f"Indices for windows that cover up to {_MAX_INDEXED_TAPS:,} elements.")
def max_pool(call: OnnxCall, x: Value) -> list[Value]:
    pooling = _pooling(call, x)
    y = pooling.reduce("max", x)
    if pooling.has_gaps and dtypes.is_float(x.dtype):  # a window of only padding gives the lowest finite number
        y = build.maximum(y, dtypes.finite_range(x.dtype)[0])
    if not call.wants(1):
        return [y]
    if math.prod(pooling.taps) > _MAX_INDEXED_TAPS:
        call.region.fixed(x.shape[2:], "the sizes under a large window")
    kept, window = pooling.op("max").clipped(x.shape)
    taps = call.region.fixed(kept, "a window")
    if math.prod(taps) > _MAX_INDEXED_TAPS:
        raise UnsupportedError(f"indices are not supported for a window of {list(pooling.taps)}")
    order = [0, 1, *range(2, x.rank)[:: -1 if call.choice("storage_order", (0, 1)) else 1]]
    numbers = build.transpose(build.reshape(build.iota(x.type.size), [x.shape[axis] for axis in order]), order)
    values, numbers, found = build.pad(x, window.pads), build.pad(numbers, window.pads, -1), full(y.shape, -1, INT64)
    for tap in reversed(list(product(*map(range, taps)))):
        starts = tuple(t * dilation for t, dilation in zip(tap, window.dilations))
        value, number = (build.apply(ops.Slice(starts, window.strides, y.shape), a) for a in (values, numbers))
        hit = build.elementwise("or", build.equal(value, y), build.is_nan(value))
        found = build.where(both(hit, build.less(-1, number)), number, found)
    return [y, found]


@operator(
    "AveragePool",
    widened=True,
    note="`count_include_pad` leaves out the cells that `ceil_mode` adds, as in ONNX Runtime. A dilated window that "
    "fits its input counts them, as in the standard's test.",
)
def average_pool(call: OnnxCall, x: Value) -> Value:
    pooling = _pooling(call, x)
    sums, stated = pooling.reduce("add", x), pooling.stated
    ones = full((1, 1, *x.shape[2:]), 1, x.dtype)
    if call.get("count_include_pad"):
        ones = build.pad(ones, [(0, 0), (0, 0), *stated.pads], 1)
        overhang = tuple((0, after - own) for (_, after), (_, own) in zip(pooling.window.pads, stated.pads))
        if call.version < 19 and not call.get("ceil_mode"):  # until then, ONNX Runtime counts the cells that overhang
            overhang = ()
        pooling = replace(pooling, window=replace(stated, pads=overhang))
    if all(pair == (0, 0) for pair in pooling.window.pads):
        return build.div(sums, math.prod(pooling.taps))
    cells = pooling.reduce("add", ones)
    if call.get("count_include_pad") and max(stated.dilations) > 1:
        pairs = zip(ones.shape[2:], windows.spans_of(pooling.taps, stated))
        too_small = build.sizes([dims.total(dims.less(padded_size, span) for padded_size, span in pairs)], ())
        cells = build.where(build.equal(too_small, 0), math.prod(pooling.taps), cells)
    return build.div(sums, build.maximum(cells, 1) if pooling.has_gaps else cells)


@operator("LpPool", widened=True)
def lp_pool(call: OnnxCall, x: Value) -> Value:
    expect((p := call["p"]) > 0, f"attribute 'p' is {p}, but must be positive")
    return build.elementwise("pow", _pooling(call, x).reduce("add", build.elementwise("pow", absolute(x), p)), 1 / p)


@operator("LRN", widened=True)
def local_response_normalization(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 2)
    size = call.positive("size")
    return windows.local_response_norm(x, 1, size, call["bias"], call["alpha"] / size, call["beta"])


@operator("Col2Im")
def col2im(call: OnnxCall, x: Value, image: Value, block: Value) -> Value:
    expect_rank(x, 3, 3)
    space, taps = call.region.sizes(image, "image_shape"), call.region.ints(block, "block_shape")
    return windows.col2im(call.region, x, space, taps, _stated_window(call, len(taps)))
