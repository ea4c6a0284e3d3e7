"""Convolution, pooling and normalisation over channels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from chervil.formats.building.common import along, expect_rank, full, merged, pad_or_crop, reshape_axis, widen
from chervil.formats.building.windows import cropped, local_response_norm, pad_to_fit, same_padded, transposed_conv
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.ir import build, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.ops import Window, expect

T = TypeVar("T")


def _channel_axis(call: TfCall, rank: int) -> int:
    layout = call.choice("data_format", ("NHWC", "NDHWC", "NCHW", "NCDHW"), "NHWC")
    return 1 if layout.startswith("NC") and rank > 1 else rank - 1


def _space(items: Sequence[T], channels: int) -> tuple[T, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in (0, channels))


def _around(space: Sequence[T], batch: T, channels: T, axis: int) -> list[T]:
    return [batch, channels, *space] if axis == 1 else [batch, *space, channels]


def _window(call: TfCall, shape: Sequence[Dim], taps: Sequence[int]) -> Window:
    """Over every axis, as the attributes are."""
    padding, ones = call.choice("padding", ("SAME", "VALID", "EXPLICIT")), [1] * len(shape)
    amounts = call["explicit_paddings"] if padding == "EXPLICIT" else [0, 0] * len(shape)
    window = Window(tuple(call["strides"]), tuple(call.get("dilations", ones)), tuple(zip(amounts[::2], amounts[1::2])))
    window.positions(tuple(shape), tuple(taps))  # checks the attributes
    return same_padded(window, tuple(shape), taps) if padding == "SAME" else window


def _spatial_window(call: TfCall, shape: Sequence[Dim], taps: Sequence[int]) -> Window:
    axis = _channel_axis(call, len(shape))
    window = _window(call, shape, _around(taps, 1, 1, axis))
    is_plain = all((window.strides[i], window.pads[i]) == (1, (0, 0)) for i in (0, axis))
    expect(is_plain, "the batch and the channels cannot have strides or padding")
    return Window(_space(window.strides, axis), _space(window.dilations, axis), _space(window.pads, axis))


def _outputs_first(w: Value) -> Value:
    return build.transpose(w, [w.rank - 1, w.rank - 2, *range(w.rank - 2)])


def convolved(call: TfCall, x: Value, w: Value) -> Value:
    """With weights [outputs, channels / groups, *taps]."""
    axis, (_, members, *taps) = _channel_axis(call, x.rank), call.region.fixed(w.shape, "the shape of the weights")
    (channels,) = call.region.fixed([x.shape[axis]], "the number of channels")
    return build.apply(ops.Conv(_spatial_window(call, x.shape, taps), channels // members, axis != 1), x, w)


@operator("Conv2D", "Conv3D")
def conv(call: TfCall, x: Value, w: Value) -> Value:
    expect_rank(x, w.rank)
    batch = x.shape[: x.rank - w.rank + 1]
    y = convolved(call, merged(x, 0, len(batch)), _outputs_first(w))
    return reshape_axis(y, 0, *batch)


@operator("DepthwiseConv2dNative")
def depthwise_conv(call: TfCall, x: Value, w: Value) -> Value:
    expect_rank(w, 4, 4)
    call.region.require(x.shape[_channel_axis(call, 4)], "equals", w.shape[2], "the input channels of a convolution")
    return convolved(call, x, reshape_axis(build.move_axis(merged(w, 2), 2, 0), 1, 1, w.shape[0]))


@operator("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_transpose(call: TfCall, shape: Value, w: Value, x: Value) -> Value:
    """The gradient of a convolution whose input has this shape. The weights are [*taps, outputs, channels]."""
    axis = _channel_axis(call, x.rank)
    *taps, members, channels = call.region.fixed(w.shape, "the shape of the weights")
    sizes = call.region.sizes(shape, "the shape of the result")
    sizes = _around(sizes, x.shape[0], members, axis) if len(sizes) == len(taps) else sizes
    (outputs,) = call.region.fixed([sizes[axis]], "the number of channels")
    window = _spatial_window(call, sizes, taps)
    space = _space(sizes, axis)
    x = call.region.conform(x, _around(window.positions(space, tuple(taps)), x.shape[0], channels, axis), "the input")
    y = transposed_conv(x, _outputs_first(w), window, outputs // members, channels_last=axis != 1)
    ends = zip(window.pads, space, _space(y.shape, axis))
    crops = [(-before, size + before - whole) for (before, _), size, whole in ends]
    return pad_or_crop(y, _around(crops, (0, 0), (0, 0), axis))


@operator("MaxPool", "MaxPool3D", "MaxPoolV2", "AvgPool", "AvgPool3D")
def pool(call: TfCall, x: Value, *options: Value) -> Value:
    """An average leaves the padding out."""
    given = {name: call.region.ints(option, name) for name, option in zip(("ksize", "strides"), options)}
    call = replace(call, attributes={**call.attributes, **given})
    taps = tuple(call["ksize"])
    window, counts = pad_to_fit(call.region, _window(call, x.shape, taps), x.shape, taps)
    if call.op.startswith("Max"):
        return cropped(build.apply(ops.Pool("max", taps, window), x), counts)
    op, wide = ops.Pool("add", taps, window), widen(x)
    if all(pair == (0, 0) for pair in window.pads):
        return build.cast(build.div(build.apply(op, wide), math.prod(taps)), x.dtype)
    ones = full([1 if count == 1 else size for count, size in zip(taps, x.shape)], 1, wide.dtype)
    return cropped(build.cast(build.div(build.apply(op, wide), build.apply(op, ones)), x.dtype), counts)


@operator("BiasAdd", "BiasAddV1")
def bias_add(call: TfCall, x: Value, bias: Value) -> Value:
    return build.add(x, along(bias, _channel_axis(call, x.rank), x))


@operator(
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    results=["y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2", "reserve_space_3"],
)
def batch_norm(call: TfCall, x: Value, scale: Value, shift: Value, mean: Value, variance: Value) -> Value:
    """With `is_training`, the moments are those of the input. Keras 2 writes layer normalisation so."""
    axis, wide = _channel_axis(call, x.rank), widen(x)
    if call.get("is_training", True):
        others = [i for i in range(x.rank) if i != axis]
        wide = build.sub(wide, build.mean(wide, others))
        mean, variance = build.constant(0, wide.dtype), build.mean(build.mul(wide, wide), others)
    else:
        mean, variance = along(mean, axis, x), along(variance, axis, x)
    factor = build.div(along(scale, axis, x), build.sqrt(build.add(variance, call.get("epsilon", 1e-4))))
    shift = build.sub(along(shift, axis, x), build.mul(mean, factor))
    return build.cast(build.add(build.mul(wide, factor), shift), x.dtype)


@operator("LRN")
def local_response_normalization(call: TfCall, x: Value) -> Value:
    size = 2 * call.get("depth_radius", 5) + 1
    terms = call.get("bias", 1), call.get("alpha", 1), call.get("beta", 0.5)
    return build.cast(local_response_norm(widen(x), x.rank - 1, size, *terms), x.dtype)
