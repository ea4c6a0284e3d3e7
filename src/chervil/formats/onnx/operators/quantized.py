"""Quantisation, and the operators that work on quantised integers."""

import numpy as np

from chervil.formats.building.common import along, axis_of, onto, repeated, widen
from chervil.formats.building.matmul import matmul
from chervil.formats.onnx.operators.casts import to_narrow_float
from chervil.formats.onnx.operators.convolutions import conv
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes
from chervil.ir.build import clamp
from chervil.ir.dtypes import FLOAT32, INT32, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_UINT8: DType = np.dtype(np.uint8)


def _aligned(call: OnnxCall, parameter: Value, x: Value) -> Value:
    """Align a per-tensor, per-axis or per-block scale or zero point with `x`."""
    if not call.get("block_size") or parameter.type.size == 1:
        return along(parameter, call.get("axis", 1) if x.rank > 1 else 0, x)
    axis = axis_of(call["axis"], x.rank)
    expect(parameter.rank == x.rank, f"blocks of {x.type} cannot have parameters {parameter.type}")
    expanded = repeated(parameter, axis, call.positive("block_size"))
    return onto(build.slice_axis(expanded, axis, 0, x.shape[axis]), x.shape)


def _quantized(call: OnnxCall, scaled: Value, zero: Value | None, dtype: DType) -> Value:
    expect(dtypes.is_integer(dtype) or dtypes.is_narrow(dtype), f"cannot quantise to {dtype.name}")
    is_float = dtypes.compute_type(dtype) == FLOAT32
    y = widen(scaled) if is_float else build.elementwise("round", widen(scaled))
    y = build.add(y, build.cast(zero, y.dtype)) if zero else y
    if is_float:
        return to_narrow_float(call, y, dtype)
    if dtypes.is_narrow(dtype):  # a cast to any other integer saturates
        y = clamp(y, *dtypes.finite_range(dtype))
    return build.cast(y, dtype)


def _centred(x: Value, zero: Value | None) -> Value:
    expect(dtypes.is_integer(x.dtype) or dtypes.is_narrow(x.dtype), f"{x.type} is not quantised")
    x = build.cast(x, FLOAT32 if dtypes.compute_type(x.dtype) == FLOAT32 else INT32)
    return build.sub(x, onto(build.cast(zero, x.dtype), x.shape)) if zero else x


@operator("QuantizeLinear")
def quantize_linear(call: OnnxCall, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = zero.dtype if zero else supported_type(call["output_dtype"]) if call.get("output_dtype") else _UINT8
    precision = supported_type(call["precision"]) if call.get("precision") else scale.dtype
    precision = precision if dtypes.is_float(precision) else FLOAT32 if dtypes.is_narrow(precision) else dtypes.FLOAT64
    scaled = build.div(build.cast(x, precision), _aligned(call, build.cast(scale, precision), x))
    return _quantized(call, scaled, zero and _aligned(call, zero, x), dtype)


@operator("DequantizeLinear")
def dequantize_linear(call: OnnxCall, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = supported_type(call["output_dtype"]) if call.get("output_dtype") else scale.dtype
    dtype, factor = FLOAT32 if dtypes.is_narrow(dtype) else dtype, _aligned(call, widen(scale), x)
    return build.cast(build.mul(build.cast(_centred(x, zero and _aligned(call, zero, x)), factor.dtype), factor), dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(call: OnnxCall, x: Value) -> list[Value]:
    low = build.minimum(build.reshape(build.reduce("min", x, range(x.rank)), ()), 0)
    high = build.maximum(build.reshape(build.reduce("max", x, range(x.rank)), ()), 0)
    scale = build.where(build.equal(low, high), 1, build.div(build.sub(high, low), 255))
    zero = _quantized(call, clamp(build.sub(0, build.div(low, scale)), 0, 255), None, _UINT8)
    return [_quantized(call, build.div(x, scale), zero, _UINT8), scale, zero]


def _per_row(parameter: Value, a: Value) -> Value:
    return along(parameter, a.rank - 2, a) if parameter.rank <= 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    call: OnnxCall, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return matmul(_centred(a, a_zero and _per_row(a_zero, a)), _centred(b, b_zero))


@operator("ConvInteger")
def conv_integer(call: OnnxCall, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None) -> Value:
    return conv(call, _centred(x, x_zero and build.reshape(x_zero, ())), _centred(w, w_zero and along(w_zero, 0, w)))


def _requantized(call: OnnxCall, sums: Value, a_scale: Value, b_scale: Value, scale: Value, zero: Value) -> Value:
    factor = build.div(build.mul(widen(a_scale), widen(b_scale)), widen(scale))
    return _quantized(call, build.mul(build.cast(sums, FLOAT32), onto(factor, sums.shape)), zero, zero.dtype)


@operator("QLinearMatMul")
def qlinear_matmul(call: OnnxCall, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    sums = matmul_integer(call, a, b, a_zero, b_zero)
    b_scale = build.reshape(b_scale, ()) if b_scale.type.size == 1 else b_scale
    return _requantized(call, sums, _per_row(a_scale, a), b_scale, _per_row(scale, sums), _per_row(zero, sums))


@operator("QLinearConv")
def qlinear_conv(call: OnnxCall, *operands: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    sums = conv_integer(call, x, w, x_zero, w_zero)
    sums = build.add(sums, along(bias[0], 1, sums)) if bias else sums
    x_scale, scale, zero = (build.reshape(parameter, ()) for parameter in (x_scale, scale, zero))
    return _requantized(call, sums, x_scale, along(w_scale, 1, sums), scale, zero)
