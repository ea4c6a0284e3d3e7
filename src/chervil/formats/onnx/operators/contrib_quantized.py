"""ONNX Runtime's operators on quantised activations."""

from typing import Any

from chervil.formats.building.common import onto, widen
from chervil.formats.onnx.operators.contrib import INT, INTS, contrib, standard, standard_results
from chervil.formats.onnx.operators.contrib_fused import WINDOW, embedded, embedding_rows, plus
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@contrib("QuantizeLinear", "DequantizeLinear", axis=INT)
def linear(call: OnnxCall, x: Value, scale: Value, zero: Value | None = None) -> Value:
    return standard(call, call.op, x, scale, zero)


def _real(call: OnnxCall, x: Value, scale: Value, zero: Value | None) -> Value:
    return standard(call, "DequantizeLinear", x, build.reshape(scale, ()), zero and build.reshape(zero, ()))


def _quantized(call: OnnxCall, x: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    zero = build.reshape(zero, ()) if zero else build.constant(0, like.dtype)
    return standard(call, "QuantizeLinear", x, build.reshape(scale, ()), zero)


def _overhang(call: OnnxCall) -> dict[str, Any]:
    """Unlike the standard's, this average counts what `ceil_mode` adds as padding."""
    if not (call.get("ceil_mode") and call["count_include_pad"]) or call["auto_pad"].startswith("SAME"):
        return {}
    taps = call["kernel_shape"]
    pads, strides = call.get("pads") or [0, 0] * len(taps), call.get("strides") or [1] * len(taps)
    ends = (min(pad + stride, size) - 1 for pad, stride, size in zip(pads[len(taps) :], strides, taps))
    return {"auto_pad": "NOTSET", "ceil_mode": 0, "pads": (*pads[: len(taps)], *ends)}


@contrib("QLinearSigmoid")
@contrib("QLinearLeakyRelu", alpha=0.01)
@contrib("QLinearSoftmax", axis=-1, opset=INT)
@contrib("QLinearGlobalAveragePool", channels_last=0)
@contrib("QLinearAveragePool", **WINDOW, ceil_mode=0, count_include_pad=0, channels_last=0)
def unary(
    call: OnnxCall, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Value:
    real, op = _real(call, x, x_scale, x_zero), call.op.removeprefix("QLinear")
    channels = -1 if call.get("channels_last") else 1
    if op.endswith("Pool"):
        real = standard(call, op, build.move_axis(real, channels, 1), opset=11, **_overhang(call))
        real = build.move_axis(real, 1, channels)
    else:
        real = standard(call, op, real, opset=12 if op == "Softmax" and call["opset"] < 13 else 23)
    return _quantized(call, real, scale, zero, x)


@contrib("QLinearAdd", "QLinearMul")
def binary(
    call: OnnxCall,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    operands = _real(call, a, a_scale, a_zero), _real(call, b, b_scale, b_zero)
    return _quantized(call, standard(call, call.op.removeprefix("QLinear"), *operands), scale, zero, a)


def _rescaled(call: OnnxCall, triples: tuple[Value, ...], scale: Value, zero: Value) -> list[Value]:
    expect(len(triples) % 3 == 0, "each tensor must come with a scale and a zero point")
    reals = (_real(call, *triples[start : start + 3]) for start in range(0, len(triples), 3))
    return [_quantized(call, real, scale, zero, zero) for real in reals]


@contrib("QLinearConcat", axis=INT)
def concat(call: OnnxCall, scale: Value, zero: Value, *triples: Value) -> Value:
    return standard(call, "Concat", *_rescaled(call, triples, scale, zero))


@contrib("QLinearWhere")
def where(call: OnnxCall, condition: Value, *operands: Value) -> Value:
    expect(len(operands) == 8, f"the number of inputs is {len(operands) + 1}, but must be 9")
    return build.where(condition, *_rescaled(call, operands[:6], *operands[6:]))


@contrib("QLinearConv", **WINDOW, dilations=INTS, group=1, channels_last=0)
def conv(call: OnnxCall, x: Value, *operands: Value) -> Value:
    channels = -1 if call["channels_last"] else 1
    return build.move_axis(standard(call, "QLinearConv", build.move_axis(x, channels, 1), *operands), 1, channels)


@contrib("NhwcMaxPool", **WINDOW, dilations=INTS, ceil_mode=0)
def channels_last_max_pool(call: OnnxCall, x: Value) -> Value:
    return build.move_axis(standard(call, "MaxPool", build.move_axis(x, -1, 1)), 1, -1)


@contrib("QEmbedLayerNormalization", outputs=2, epsilon=1e-12)
def embed(
    call: OnnxCall,
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *parameters: Value | None,
) -> list[Value]:
    """The parameters are the scales of the five quantised tensors, then their zero points."""
    expect(len(parameters) == 10, f"the number of inputs is {len(parameters) + 8}, but must be 18")
    rows = embedding_rows([words, positions, segments], input_ids, None, segment_ids)
    triples = zip([*[*rows, None][:3], gamma, beta], parameters[:5], parameters[5:])
    *reals, gamma, beta = (_real(call, x, scale, zero) for x, scale, zero in triples if x and scale)
    expect(len(reals) == len(rows), "a scale is missing")
    return embedded(call, reals, gamma, beta, mask)[:2]


def _scaled(sums: Value, factor: Value) -> Value:
    factor = build.reshape(factor, ()) if factor.type.size == 1 else factor
    return build.mul(build.cast(sums, FLOAT32), onto(widen(factor), sums.shape))


@contrib("QGemm", alpha=1.0, transA=0, transB=0)
def gemm(
    call: OnnxCall,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    expect(a.rank == b.rank == 2, f"{a.type} and {b.type} must be matrices")
    a, b = (build.move_axis(x, 1, 0) if call[name] else x for x, name in ((a, "transA"), (b, "transB")))
    sums = plus(standard(call, "MatMulInteger", a, b, build.reshape(a_zero, ()), b_zero), c)
    y = _scaled(sums, build.mul(build.mul(a_scale, call["alpha"]), b_scale))
    if scale is None:
        expect(zero is None, "y_zero_point needs y_scale")
        return y
    return _quantized(call, y, scale, zero, a) if zero else build.div(y, build.reshape(scale, ()))


@contrib("MatMulIntegerToFloat")
def matmul_to_float(
    call: OnnxCall,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = standard(call, "MatMulInteger", a, b, a_zero and build.reshape(a_zero, ()), b_zero)
    y = _scaled(sums, build.mul(widen(a_scale), widen(b_scale)))
    return build.cast(plus(y, bias and widen(bias)), a_scale.dtype)


@contrib("DynamicQuantizeMatMul")
def dynamic_matmul(
    call: OnnxCall, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = standard_results(call, "DynamicQuantizeLinear", a)
    return matmul_to_float(call, a, b, a_scale, b_scale, a_zero, b_zero, bias)
