"""Convolutions, and Col2Im."""

import math

from chervil.errors import ModelError
from chervil.formats.building import windows
from chervil.formats.building.common import expect_rank, pad_or_crop, picked, reshape_axis, unsqueezed
from chervil.formats.onnx.operators.windows import auto_pad, per_axis, stated_window, window_of
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dims, ops
from chervil.ir.build import absolute, both, clamp
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def _weight_shape(call: OnnxCall, x: Value, w: Value) -> list[int]:
    expect(x.rank == w.rank >= 3, f"cannot convolve {x.type} with {w.type}")
    shape = call.region.fixed(w.shape, "the shape of the weights")
    if list(call.get("kernel_shape") or shape[2:]) != shape[2:]:
        raise ModelError(f"kernel_shape is {list(call['kernel_shape'])}, but the weights are {w.type}")
    return shape


def _with_channels(call: OnnxCall, x: Value, channels: int) -> Value:
    call.region.require(x.shape[1], "equals", channels, "the input channels of a convolution")
    return reshape_axis(x, 1, channels)


def _biased(call: OnnxCall, y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    bias = call.region.conform(bias, y.shape[1:2], "the bias")
    return build.add(y, build.reshape(bias, (1, y.shape[1], *[1] * (y.rank - 2))))


@operator("Conv")
def conv(call: OnnxCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    shape, groups = _weight_shape(call, x, w), call.positive("group")
    op = ops.Conv(window_of(call, x.shape[2:], shape[2:]), groups)
    return _biased(call, build.apply(op, _with_channels(call, x, shape[1] * groups), w), bias)


@operator("ConvTranspose")
def conv_transpose(call: OnnxCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    (channels, _, *taps), groups = _weight_shape(call, x, w), call.positive("group")
    count, window = len(taps), stated_window(call, len(taps))
    strides, spans = window.strides, windows.spans_of(taps, window)
    y = windows.transposed_conv(_with_channels(call, x, channels), w, window, groups)

    mode, wanted = auto_pad(call), call.get("output_shape", ())[-count:]
    expect(len(wanted) in (0, count), f"output_shape does not fit {x.type}")
    crops: list[tuple[Dim, Dim]] = [(0, 0), (0, 0)]
    for i, extra in enumerate(per_axis(call, "output_padding", count, 0)):
        natural = (x.shape[2 + i] - 1) * strides[i] + spans[i] + extra
        before, after = window.pads[i]
        if wanted or mode.startswith("SAME"):
            total = natural - (wanted[i] if wanted else x.shape[2 + i] * strides[i])
            before = windows.split_padding(dims.maximum(total, 0), mode == "SAME_UPPER")[0]
            after = (total if wanted else dims.maximum(total, 0)) - before
        crops.append((-before, natural - after - y.shape[2 + i]))
    return _biased(call, pad_or_crop(y, crops), bias)


@operator("DeformConv", widened=True)
def deform_conv(
    call: OnnxCall, x: Value, w: Value, offsets: Value, bias: Value | None = None, mask: Value | None = None
) -> Value:
    outputs, group_channels, *taps = _weight_shape(call, x, w)
    groups, offset_groups = (
        call.positive(name) if name in call.attributes else 1 for name in ("group", "offset_group")
    )
    x, count, window = _with_channels(call, x, group_channels * groups), len(taps), stated_window(call, len(taps))
    batch, space, area = x.shape[0], window.positions(x.shape[2:], tuple(taps)), math.prod(taps)
    offsets = call.region.conform(offsets, (batch, offset_groups * area * count, *space), "the offsets")
    offsets = build.reshape(offsets, (batch, offset_groups, *taps, count, *space))

    # The axes are the batch, the offset groups, the taps, the output's space, two neighbours an axis, and the channels.
    rank = 2 + 3 * count
    indices, weights = [build.iota(batch, 0, rank), build.iota(offset_groups, 1, rank)], build.constant(1, x.dtype)
    for i, size in enumerate(x.shape[2:]):
        tap, place = build.iota(taps[i], 2 + i, rank), build.iota(space[i], 2 + count + i, rank)
        start = build.add(build.mul(tap, window.dilations[i]), build.mul(place, window.strides[i]))
        shift = build.reshape(picked(offsets, 2 + count, i), (batch, offset_groups, *taps, *space, *[1] * count))
        source = build.add(build.cast(build.sub(start, window.pads[i][0]), x.dtype), shift)
        near = build.add(build.elementwise("floor", source), build.cast(build.iota(2, rank - count + i, rank), x.dtype))
        is_inside = both(build.less(-1, near), build.less(near, size))
        weights = build.mul(weights, build.where(is_inside, build.sub(1, absolute(build.sub(near, source))), 0))
        indices.append(clamp(build.cast(near, INT64), 0, size - 1))
    pixels = build.gather(
        build.move_axis(reshape_axis(x, 1, offset_groups, x.shape[1] // offset_groups), 2, -1), indices
    )
    samples = build.reduce("add", build.mul(pixels, unsqueezed(weights, -1)), range(rank - count, rank))
    samples = build.reshape(samples, (batch, offset_groups, area, dims.product(space), x.shape[1] // offset_groups))
    samples = build.mul(samples, build.reshape(mask, (*samples.shape[:4], 1))) if mask else samples
    columns = build.reshape(build.move_axis(samples, 4, 2), (batch, groups, group_channels * area, dims.product(space)))
    y = build.matmul(build.reshape(w, (groups, outputs // groups, group_channels * area)), columns)
    return _biased(call, build.reshape(y, (batch, outputs, *space)), bias)


@operator("Col2Im")
def col2im(call: OnnxCall, x: Value, image: Value, block: Value) -> Value:
    expect_rank(x, 3, 3)
    space, taps = call.region.sizes(image, "image_shape"), call.region.ints(block, "block_shape")
    return windows.col2im(call.region, x, space, taps, stated_window(call, len(taps)))
