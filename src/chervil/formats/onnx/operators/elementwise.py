"""Arithmetic, logic and activations."""

from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np

from chervil.formats.building.arithmetic import ACTIVATIONS, floor_mod, power_of, sign_of
from chervil.formats.building.common import onto
from chervil.formats.building.strings import pairwise
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes
from chervil.ir.build import add, at_most, both, clamp, div, elementwise, equal, less, maximum, minimum, mul, where
from chervil.ir.dtypes import BOOL, FLOAT64
from chervil.ir.graph import Value

_SAME_NAME = "Abs Neg Sqrt Exp Log1p Tanh Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
_DIRECT = {
    **{name: name.lower() for name in f"{_SAME_NAME} Add Sub Mul Div And Or Xor Not Where".split()},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}
_FORMULAS: Mapping[str, Callable[..., Value]] = {
    **{name: partial(elementwise, function) for name, function in _DIRECT.items()},
    "Greater": lambda a, b: less(b, a),
    "GreaterOrEqual": lambda a, b: at_most(b, a),
    "Identity": lambda x: x,
    "IsNaN": build.is_nan,
    "Max": lambda *operands: reduce(maximum, operands),
    "Min": lambda *operands: reduce(minimum, operands),
    "Pow": power_of,
    "PRelu": lambda x, slope: where(less(x, 0), mul(x, onto(slope, x.shape)), x),
    "Reciprocal": lambda x: div(1, x),
    "Relu": lambda x: maximum(x, 0),
    "Sign": sign_of,
}


@operator(*_FORMULAS)
def formula(call: OnnxCall, *operands: Value) -> Value:
    if call.op == "Equal" and operands[0].dtype == dtypes.OBJECT:
        return pairwise(call.region, "string_equal", BOOL, *operands)
    return _FORMULAS[call.op](*operands)


@operator("Log", widened=True)  # a sum of exponentials that was rounded to 16 bits would lose its small terms
def log(call: OnnxCall, x: Value) -> Value:
    return elementwise("log", x)


@operator("Floor", "Ceil", "Round")
def rounding(call: OnnxCall, x: Value) -> Value:
    return x if dtypes.is_integer(x.dtype) else elementwise(call.op.lower(), x)


@operator("Erf")
def erf(call: OnnxCall, x: Value) -> Value:
    return build.cast(elementwise("erf", build.cast(x, FLOAT64) if dtypes.is_integer(x.dtype) else x), x.dtype)


@operator("Sum", "Mean", widened=True)
def total(call: OnnxCall, *operands: Value) -> Value:
    result = reduce(add, operands)
    return div(result, len(operands)) if call.op == "Mean" else result


@operator("BitShift")
def bit_shift(call: OnnxCall, x: Value, count: Value) -> Value:
    return elementwise("shl" if call.choice("direction", ("LEFT", "RIGHT")) == "LEFT" else "shr", x, count)


@operator("Mod")
def modulo(call: OnnxCall, a: Value, b: Value) -> Value:
    return elementwise("rem", a, b) if call.choice("fmod", (0, 1)) else floor_mod(call.region, a, b)


@operator("Clip")
def clip(call: OnnxCall, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if call.version < 11:
        return clamp(x, call["min"], call["max"])
    if dtypes.is_float(x.dtype):  # a missing bound is the largest finite number, so it still clips an infinity
        largest = np.nextafter(np.array(np.inf, x.dtype), np.array(0, x.dtype))
        if x.dtype == np.float16:  # computed in float32, where a finite number may be larger
            x = x if low else where(equal(x, -np.inf), -float(largest), x)
            x = x if high else where(equal(x, np.inf), float(largest), x)
        else:
            low, high = low or build.constant(-largest), high or build.constant(largest)
    x = x if low is None else maximum(x, build.reshape(low, ()))
    return x if high is None else minimum(x, build.reshape(high, ()))


@operator("IsInf")
def is_inf(call: OnnxCall, x: Value) -> Value:
    x = build.rounded(x)
    negative = both(equal(x, -np.inf), build.constant(bool(call["detect_negative"])))
    return elementwise("or", negative, both(equal(x, np.inf), build.constant(bool(call["detect_positive"]))))


@operator("Gelu")
def gelu(call: OnnxCall, x: Value) -> Value:
    return elementwise("gelu" if call.choice("approximate", ("none", "tanh")) == "none" else "gelu_tanh", x)


@operator(*ACTIVATIONS, widened=True)
def activation(call: OnnxCall, x: Value) -> Value:
    return ACTIVATIONS[call.op](x, **call.attributes)
