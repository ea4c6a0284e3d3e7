"""Pointwise operators. Operands take the result's compute type, which is how PyTorch promotes them."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from chervil.formats.building.arithmetic import (
    ACTIVATIONS,
    atan2,
    expm1,
    floor_mod,
    hypot,
    logarithm,
    power_of,
    sign_of,
    softplus,
    trunc,
)
from chervil.formats.building.common import widen
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.operators import complex_numbers
from chervil.formats.torch.registry import OPERATORS, AtenCall, Complex, lifted, operator
from chervil.ir import build, dtypes
from chervil.ir.build import absolute, add, at_most, both, clamp, div, elementwise, equal, less, mul, sub, where
from chervil.ir.dtypes import BOOL, FLOAT32, INT64, DType
from chervil.ir.graph import Value


def _negated(x: Value) -> Value:
    return elementwise("neg", x)


def _rounded(function: str, x: Value) -> Value:
    return elementwise(function, x) if dtypes.is_float(x.dtype) else x


def _sign(x: Value) -> Value:
    return x if x.dtype == BOOL else where(equal(x, x), sign_of(x), 0)


_PRIMITIVES = ("sqrt", "exp", "log", "log1p", "erf", "tanh", "sigmoid", "neg", "sin", "cos", "tan", "sinh", "cosh")
_INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_UNARY: Mapping[str, Callable[[Value], Value]] = {
    **{name: partial(elementwise, name) for name in _PRIMITIVES},
    **{prefix + name: partial(elementwise, f"a{name}") for name in _INVERSES for prefix in ("a", "arc")},
    **{name: partial(_rounded, name) for name in ("floor", "ceil")},
    "trunc": trunc,
    **dict.fromkeys(("sign", "sgn"), _sign),
    "negative": _negated,
    "frac": lambda x: sub(x, trunc(x)),
    "rsqrt": lambda x: div(1, build.sqrt(x)),
    "reciprocal": lambda x: div(1, x),
    "square": lambda x: mul(x, x),
    "expm1": expm1,
    "exp2": lambda x: elementwise("pow", 2, x),
    "log2": lambda x: logarithm(x, 2),
    "log10": lambda x: logarithm(x, 10),
    "bitwise_not": build.logical_not,
    "relu": lambda x: build.maximum(x, 0),
    "relu6": lambda x: clamp(x, 0, 6),
    "silu": lambda x: mul(x, elementwise("sigmoid", x)),
    "mish": ACTIVATIONS["Mish"],
    "hardswish": ACTIVATIONS["HardSwish"],
    "hardsigmoid": lambda x: ACTIVATIONS["HardSigmoid"](x, 1 / 6, 0.5),
    "selu": lambda x: ACTIVATIONS["Selu"](x, 1.6732632423543772, 1.0507009873554805),
    "log_sigmoid": lambda x: _negated(softplus(_negated(x))),
}
_BINARY: Mapping[str, Callable[[Value, Value], Value]] = {
    **dict.fromkeys(("atan2", "arctan2"), atan2),
    **{
        form.format(name): partial(elementwise, name)
        for name in ("and", "or", "xor")
        for form in ("bitwise_{}", "__{}__")
    },
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), partial(elementwise, "shl")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), partial(elementwise, "shr")),
    "maximum": build.maximum,
    "minimum": build.minimum,
    "fmax": lambda a, b: where(build.is_nan(a), b, where(build.is_nan(b), a, build.maximum(a, b))),
    "fmin": lambda a, b: where(build.is_nan(a), b, where(build.is_nan(b), a, build.minimum(a, b))),
    "fmod": partial(elementwise, "rem"),
}
_COMPARISONS: Mapping[tuple[str, ...], Callable[[Value, Value], Value]] = {
    ("eq",): equal,
    ("ne", "not_equal"): lambda a, b: build.logical_not(equal(a, b)),
    ("lt", "less"): less,
    ("le", "less_equal"): at_most,
    ("gt", "greater"): lambda a, b: less(b, a),
    ("ge", "greater_equal"): lambda a, b: at_most(b, a),
}
_TESTS: Mapping[str, Callable[[Value], Value]] = {
    "isnan": build.is_nan,
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isposinf": lambda x: equal(x, math.inf),
    "isneginf": lambda x: equal(x, -math.inf),
    "isfinite": lambda x: less(absolute(x), math.inf),
}


@operator(*_UNARY)
def unary(call: AtenCall, x: Value) -> Value:
    return _UNARY[call.op](call.lift(x))


@operator(*_BINARY)
def binary(call: AtenCall, x: Number, other: Number) -> Value:
    return _BINARY[call.op](call.lift(x), call.lift(other))


@operator("abs", "absolute", complex="pairs")
def abs_(call: AtenCall, x: Value | Complex) -> Value:
    if isinstance(x, Complex):
        return hypot(x.real, x.imag)
    return x if x.dtype.kind in "bu" else absolute(x)


@operator("round")
def round_(call: AtenCall, x: Value, decimals: int = 0) -> Value:
    if not decimals:
        return _rounded("round", x)
    scale, unscale = (mul, div) if decimals > 0 else (div, mul)
    return unscale(elementwise("round", scale(widen(x), 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@operator("add", "sub", "subtract", "rsub", complex="pairs")
def add_(call: AtenCall, x: Number | Complex, other: Number | Complex, alpha: Number = 1) -> Value | Complex:
    if isinstance(x, Complex) or isinstance(other, Complex):
        left, right = (complex_numbers.pair_of(call, each) for each in (x, other))
        return Complex(_sum(call, left.real, right.real, alpha), _sum(call, left.imag, right.imag, alpha))
    return _sum(call, x, other, alpha)


def _sum(call: AtenCall, x: Number, other: Number, alpha: Number) -> Value:
    a, b = map(call.lift, (other, x) if call.op == "rsub" else (x, other))
    b = b if alpha == 1 else _product(b, call.lift(alpha))
    return elementwise("sub" if "sub" in call.op else "or" if a.dtype == BOOL else "add", a, b)


def _product(a: Value, b: Value) -> Value:
    return both(a, b) if a.dtype == BOOL else mul(a, b)


@operator("mul", "multiply", complex="pairs")
def mul_(call: AtenCall, x: Number | Complex, other: Number | Complex) -> Value | Complex:
    if isinstance(x, Complex) or isinstance(other, Complex):
        return complex_numbers.product(call, x, other)
    return _product(call.lift(x), call.lift(other))


@operator("div", "divide", "true_divide", "floor_divide")
def div_(call: AtenCall, x: Number, other: Number, rounding_mode: str | None = None) -> Value:
    a, b, mode = call.lift(x), call.lift(other), "floor" if call.op == "floor_divide" else rounding_mode
    if mode != "floor":
        return trunc(div(a, b)) if mode else div(a, b)
    whole = div(sub(a, floor_mod(call.region, a, b)), b)
    if not dtypes.is_float(a.dtype):
        return whole
    # Unlike floor(a / b), this agrees with the remainder: 1 // 0.1 is 9.
    is_outweighed = both(equal(absolute(b), math.inf), less(absolute(a), math.inf))
    limit = where(less(mul(sign_of(a), b), 0), call.lift(-1), 0)
    return where(equal(b, 0), div(a, b), where(is_outweighed, limit, elementwise("round", whole)))


@operator("remainder")
def remainder(call: AtenCall, x: Number, other: Number) -> Value:
    return floor_mod(call.region, call.lift(x), call.lift(other))


@operator("pow")
def pow_(call: AtenCall, x: Number, exponent: Number) -> Value:
    base = call.lift(x)
    if isinstance(exponent, int | float) and exponent in (0.5, -0.5):
        return build.sqrt(base) if exponent > 0 else div(1, build.sqrt(base))
    return power_of(base, call.lift(exponent))


def promoted_type(*operands: Number) -> DType:
    """A scalar tensor, and then a number, decides only if it is of a higher kind than the others."""

    def kind(dtype: DType) -> int:
        return 2 if dtypes.is_float(dtype) else int(dtype != BOOL)

    tensors = [x for x in operands if isinstance(x, Value)]
    numbers = [
        BOOL if isinstance(x, bool) else FLOAT32 if isinstance(x, float) else INT64
        for x in operands
        if x not in tensors
    ]
    result = None
    for group in ([x.dtype for x in tensors if x.rank], [x.dtype for x in tensors if not x.rank], numbers):
        if top := {dtype for dtype in group if kind(dtype) == max(map(kind, group))}:
            dtype = (
                np.result_type(*top)
                if len(top) == 1 or kind(min(top, key=str)) < 2
                else np.result_type(*map(dtypes.compute_type, top))
            )
            result = dtype if result is None or kind(dtype) > kind(result) else result
    assert result is not None
    return result


def _comparison(function: Callable[[Value, Value], Value], call: AtenCall, x: Number, other: Number) -> Value:
    dtype = promoted_type(x, other)
    return function(widen(lifted(x, dtype)), widen(lifted(other, dtype)))


for _names, _function in _COMPARISONS.items():
    OPERATORS.add(partial(_comparison, _function), *_names)


@operator(*_TESTS)
def test(call: AtenCall, x: Value) -> Value:
    return _TESTS[call.op](widen(build.rounded(x)) if dtypes.is_float(x.dtype) else build.cast(x, FLOAT32))


@operator("logical_and", "logical_or", "logical_xor", "logical_not")
def logical(call: AtenCall, x: Value, other: Value | None = None) -> Value:
    return elementwise(call.op.removeprefix("logical_"), *(build.cast(each, BOOL) for each in (x, other) if each))


@operator("masked_fill")
def masked_fill(call: AtenCall, x: Value, mask: Value, value: Number) -> Value:
    return where(build.cast(mask, BOOL), lifted(value, x.dtype), x)


@operator("clamp", "clip", "clamp_min", "clamp_max")
def clamp_(call: AtenCall, x: Value, min: Number | None = None, max: Number | None = None) -> Value:
    y = call.lift(x)
    y = y if min is None else build.maximum(y, _bound(call, min))
    return y if max is None else build.minimum(y, _bound(call, max))


def _bound(call: AtenCall, limit: Number) -> Value:
    if isinstance(limit, int | float) and dtypes.is_integer(call.dtype):
        low, high = dtypes.integer_range(call.dtype)
        limit = min(max(limit, low), high)
    return call.lift(limit)


@operator("hardtanh")
def hardtanh(call: AtenCall, x: Value, min_val: Number = -1, max_val: Number = 1) -> Value:
    return clamp_(call, x, min_val, max_val)


@operator("nan_to_num")
def nan_to_num(
    call: AtenCall, x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not dtypes.is_float(x.dtype):
        return x
    (low, high), y = dtypes.finite_range(x.dtype), widen(build.rounded(x))
    finite = where(equal(y, math.inf), high if posinf is None else posinf, y)
    return where(build.is_nan(y), nan or 0, where(equal(y, -math.inf), low if neginf is None else neginf, finite))


@operator("lerp")
def lerp(call: AtenCall, x: Value, end: Value, weight: Number) -> Value:
    a, b, share = map(call.lift, (x, end, weight))
    return where(less(absolute(share), 0.5), add(a, mul(share, sub(b, a))), sub(b, mul(sub(b, a), sub(1, share))))


@operator("addcmul", "addcdiv")
def addcmul(call: AtenCall, x: Value, tensor1: Value, tensor2: Value, value: Number = 1) -> Value:
    scaled = call.lift(tensor1) if value == 1 else mul(call.lift(value), call.lift(tensor1))
    return add(call.lift(x), elementwise(call.op[-3:], scaled, call.lift(tensor2)))
