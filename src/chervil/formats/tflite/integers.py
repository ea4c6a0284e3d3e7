"""The operators that work on the stored integers of quantised tensors, with the help of their scales or zero points.

Deep quantised networks amplify any difference in rounding, so these round as LiteRT's default kernels do.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chervil.formats.building.common import along, expect_rank, full
from chervil.formats.building.interpolation import interpolate, tap_weights, taps_around
from chervil.formats.tensorflow.operators import images, shapes, windows
from chervil.formats.tensorflow.registry import OPERATORS, Item, TfCall, operator
from chervil.formats.tflite.fixed_point import requantize
from chervil.formats.tflite.operators import BOUNDS, centred, concatenation, dequantized, quantize
from chervil.formats.tflite.quantization import LAYERS
from chervil.formats.tflite.schema import Quantization, TensorDef
from chervil.formats.tflite.tf_aliases import TF_ALIASES
from chervil.ir import build, dims, dtypes
from chervil.ir.build import add, clamp, elementwise, mul
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import Value
from chervil.ir.ops import expect

PREFIX = "integer "

_SUMS = ("ADD", "SUB")
_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
_PADS = ("PAD", "PADV2")
_COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL")
_ZERO_FILLED = (*_PADS, "SPACE_TO_BATCH_ND", "ZEROS_LIKE")
_STORED = (np.int8, np.uint8, np.int16)
_RESIZE_STEPS = 1024  # to a pixel, in the coordinates of LiteRT's integer interpolation
_FACTOR_BITS = 20  # so that a sum of two products with bytes fits an int32
_MAX_K = 2**31 // 255**2


def applies(builtin: str, inputs: Sequence[TensorDef | None], outputs: Sequence[TensorDef]) -> bool:
    if builtin in (*_POOLS, "RESIZE_BILINEAR"):
        return outputs[0].dtype in _STORED
    if builtin in (*_ZERO_FILLED, "CONCATENATION"):
        return outputs[0].quantization is not None
    if builtin in _COMPARISONS:
        return all(x and x.quantization and x.quantization.scale.size == 1 for x in inputs)
    if builtin not in (*LAYERS, *_SUMS):
        return False
    quantized = [inputs[LAYERS[builtin]], inputs[1], *outputs] if builtin in LAYERS else [*inputs, *outputs]
    scales = [x.quantization.scale for x in quantized if x and x.quantization and x.dtype in (np.int8, np.uint8)]
    if len(scales) < len(quantized) or not np.all(scales[-1] > 0):
        return False
    if builtin in LAYERS:
        (x, w, y), weights = scales, inputs[1]
        assert weights
        k = math.prod(weights.shape[1:3] if builtin == "DEPTHWISE_CONV_2D" else weights.shape[1:])
        biases = [bias for bias in inputs[max(LAYERS[builtin], 1) + 1 :] if bias]
        return len(x) == len(y) == w.ndim == 1 and k < _MAX_K and all(b.dtype == INT32 for b in biases)
    ratios = np.concatenate(scales) / scales[-1][0]
    return len(ratios) == len(quantized) and bool(np.all((ratios > 2**-8) & (ratios < 2**8)))


def _zero(call: TfCall) -> int:
    """The zero point of the result."""
    return int(quantization.zero.item()) if (quantization := call["quantizations"][-1]) else 0


def _bounds(call: TfCall) -> list[int]:
    """Those of the fused activation, as stored values. LiteRT rounds their ties away from zero."""
    quantization, limits = call["quantizations"][-1], np.iinfo(call["dtype"])
    bounds = np.array(BOUNDS[call.get("fused_activation_function", 0)], FLOAT32)
    bounds /= (quantization and quantization.scale[0]) or 1
    rounded = np.trunc(bounds.astype(float) + np.copysign(0.5, bounds))
    return [int(bound) for bound in np.clip(rounded + _zero(call), limits.min, limits.max)]


def _result(call: TfCall, steps: Value) -> Value:
    """From a whole number of the result's steps to its stored value, within the bounds of the fused activation."""
    (low, high), zero, limits = _bounds(call), _zero(call), np.iinfo(call["dtype"])
    values = add(steps, zero)
    is_saturated = dtypes.is_float(values.dtype) and (low, high) == (limits.min, limits.max)  # by the cast
    return build.cast(values if is_saturated else clamp(values, low, high), call["dtype"])


@operator(*(PREFIX + name for name in LAYERS))
def layer(call: TfCall, *given: Value | None) -> Value:
    builtin, quantizations, operands = call.op.removeprefix(PREFIX), call["quantizations"], list(given)
    for position in (first := LAYERS[builtin], 1):
        operands[position] = (x := operands[position]) and centred(x, quantizations[position])
    sums = OPERATORS[builtin].convert(call, *operands)
    assert isinstance(sums, Value)
    factor = build.constant(quantizations[first].scale * quantizations[1].scale / quantizations[-1].scale)
    return _result(call, elementwise("round", mul(build.cast(sums, FLOAT32), along(factor, -1, sums))))


@operator(*(PREFIX + name for name in _SUMS))
def total(call: TfCall, a: Value, b: Value) -> Value:
    """The terms' scales, as fractions of the result's, become integers over one power of two."""
    quantizations: Sequence[Quantization] = call["quantizations"]
    ratios = [float(x.scale[0] / quantizations[-1].scale[0]) for x in quantizations[:2]]
    shift = _FACTOR_BITS + 1 - math.frexp(max(ratios))[1]
    terms = (mul(centred(x, own), round(ratio * 2**shift)) for x, own, ratio in zip((a, b), quantizations, ratios))
    whole = elementwise(call.op.removeprefix(PREFIX).lower(), *terms)
    return _result(call, elementwise("shr", add(whole, 1 << shift - 1), shift))


def _as_tensorflow(call: TfCall) -> TfCall:
    return replace(call, op=TF_ALIASES[call.op.removeprefix(PREFIX)])


def _rounded_away(x: Value) -> Value:
    return build.cast(add(x, build.where(build.less(x, 0), build.constant(-0.5, FLOAT32), 0.5)), INT32)


@operator(*(PREFIX + name for name in _POOLS))
def pool(call: TfCall, x: Value) -> Value:
    """It does not rescale. The averages of small windows often are ties, which go away from the stored value 0."""
    if call.op.endswith("MAX_POOL_2D"):
        y = windows.pool(_as_tensorflow(call), x)
    else:
        y = _rounded_away(windows.pool(_as_tensorflow(call), build.cast(x, FLOAT32)))
    return build.cast(clamp(y, *_bounds(call)) if call.get("fused_activation_function") else y, x.dtype)


@operator(PREFIX + "RESIZE_BILINEAR")
def resize_bilinear(call: TfCall, x: Value, size: Value) -> Value:
    """It does not rescale. Signed types have fixed-point coordinates, except where XNNPACK takes the operator over."""
    before, after = call["quantizations"][0], call["quantizations"][-1]
    if x.dtype == np.uint8 or (x.dtype == np.int8 and _are_equal(before, after) and after.scale.all()):
        return build.cast(elementwise("floor", add(images.resize(_as_tensorflow(call), x, size), 0.5)), x.dtype)
    expect_rank(x, 4, 4)
    y = build.cast(x, FLOAT32)
    for axis, new in enumerate(call.region.sizes(call.region.conform(size, [2], "the size"), "the size"), 1):
        ends = dims.less(1, new) if call.get("align_corners") else 0
        step = (_RESIZE_STEPS * (x.shape[axis] - ends) + (new - ends) // 2) // dims.maximum(new - ends, 1)
        source = add(mul(build.iota(new), step), (step - _RESIZE_STEPS) // 2 if call.get("half_pixel_centers") else 0)
        places, distances = taps_around(mul(build.cast(source, FLOAT32), 1 / _RESIZE_STEPS), 1)
        y = interpolate(y, axis, places, tap_weights(distances, None))
    return build.cast(_rounded_away(y), x.dtype)


def _are_equal(a: Quantization | None, b: Quantization | None) -> bool:
    return bool(a and b and np.array_equal(a.scale, b.scale) and np.array_equal(a.zero, b.zero))


@operator(*(PREFIX + name for name in _ZERO_FILLED))
def zero_filled(call: TfCall, x: Value, *operands: Value | None) -> Value:
    """The stored values are copied, and new elements get the result's zero point."""
    builtin, zero = call.op.removeprefix(PREFIX), _zero(call)
    if builtin == "ZEROS_LIKE":
        return full(x.shape, zero, x.dtype)
    if builtin in _PADS:
        amounts, fill, *_ = *operands, None
        assert amounts
        return shapes.pad(call, x, amounts, fill or build.constant(zero, x.dtype))
    block, amounts = operands
    assert block and amounts
    everywhere = build.pad(amounts, [(1, x.rank - 1 - amounts.shape[0]), (0, 0)])
    x = shapes.pad(call, x, everywhere, build.constant(zero, x.dtype))
    return shapes.space_to_batch(call, x, block, full(amounts.shape, 0, amounts.dtype))


@operator(PREFIX + "CONCATENATION")
def concatenate(call: TfCall, *parts: Value) -> Value:
    """Bytes are rescaled where their quantisation differs from the result's. LiteRT copies int16 in any case."""
    after = call["quantizations"][-1]

    def converted(x: Value, before: Quantization | None) -> Value:
        if x.dtype == np.int16 or _are_equal(before, after):
            return x
        expect(before and after.scale.all(), "an input or the result has no scale")
        return quantize(replace(call, attributes={"quantization": after, "dtype": x.dtype}), dequantized(x, before))

    y = concatenation(call, *map(converted, parts, call["quantizations"]))
    return clamp(y, *_bounds(call)) if call.get("fused_activation_function") else y


@operator(*(PREFIX + name for name in _COMPARISONS))
def comparison(call: TfCall, *operands: Value) -> Item | Sequence[Item]:
    """LiteRT compares the real values in fixed point, with 8 fraction bits. It orders int16 by the stored values."""
    pairs, call = list(zip(operands, call["quantizations"])), _as_tensorflow(call)
    has_scales = any(own.scale.item() for _, own in pairs)
    if has_scales and (operands[0].dtype != np.int16 or call.op in ("Equal", "NotEqual")):
        operands = tuple(requantize(mul(centred(x, own), 256), float(own.scale.item())) for x, own in pairs)
    return OPERATORS[call.op].convert(call, *operands)
