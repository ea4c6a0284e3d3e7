"""The quantisation algorithms. They fake-quantise floats, and dequantise a variable's quantised values."""

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building.arithmetic import sign_of
from chervil.formats.nnef.operations.pointwise import clamp, combined, log2, round_half_away
from chervil.formats.nnef.registry import operation, tensor
from chervil.ir import build, dtypes
from chervil.ir.build import absolute
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def _levels(bits: int) -> int:
    expect(1 <= bits <= 64, f"a quantised number cannot have {bits} bits")
    return 1 << bits


def _per_channel(numbers: Value, x: Value) -> Value:
    """Converters give a bias of shape [1, channels] a flat list of scales."""
    return build.reshape(numbers, x.shape) if numbers.rank == 1 and x.shape == (1, *numbers.shape) else numbers


@operation
def zero_point_linear_quantize(
    x: Value, zero_point: Value, scale: Value, bits: int, signed: bool, symmetric: bool
) -> Value:
    zero_point, scale, levels = _per_channel(zero_point, x), _per_channel(scale, x), _levels(bits)
    if dtypes.is_float(x.dtype):
        low, high = (int(symmetric) - levels // 2, levels // 2 - 1) if signed else (0, levels - 1)
        shifted = combined("add", round_half_away(combined("div", x, scale)), zero_point)
        x = build.clamp(shifted, low, high)
        if bits <= 8:  # as bytes, so that the rules find integer matmuls
            x = build.cast(x, np.int8 if signed else np.uint8)
    wide = dtypes.INT32 if x.dtype.itemsize == 1 else dtypes.FLOAT32
    steps = combined("sub", build.cast(x, wide), build.cast(zero_point, wide))
    return combined("mul", build.cast(steps, dtypes.FLOAT32), scale)


@operation
def min_max_linear_quantize(x: Value, min: Value, max: Value, bits: int, signed: bool, symmetric: bool) -> Value:
    low, high = _per_channel(min, x), _per_channel(max, x)
    count, span = float(_levels(bits) - 1 - (signed and symmetric)), combined("sub", high, low)
    if dtypes.is_float(x.dtype):
        steps = round_half_away(build.mul(combined("div", combined("sub", clamp(x, low, high), low), span), count))
    else:
        steps = build.add(build.cast(x, dtypes.FLOAT32), _levels(bits) // 2 - symmetric if signed else 0)
    return combined("add", combined("mul", build.div(steps, count), span), low)


@operation
def linear_quantize(x: Value, min: Value, max: Value, bits: int) -> Value:
    return min_max_linear_quantize(x, min, max, bits, signed=False, symmetric=False)


@operation
def logarithmic_quantize(x: Value, max: Value, bits: int) -> Value:
    if not dtypes.is_float(x.dtype):
        raise UnsupportedError("a tensor file of logarithmically quantised values is not supported")
    top = build.elementwise("ceil", log2(_per_channel(max, x)))
    exponents = round_half_away(clamp(log2(absolute(x)), build.sub(top, _levels(bits) - 1), top))
    return build.mul(sign_of(x), combined("pow", tensor(2.0), exponents))
