"""Elementwise functions in terms of others, for formats that lack them or leave their edges undefined."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from chervil.ir import build, dtypes, ops
from chervil.ir.build import add, div, equal, exp, less, mul, sqrt, sub, where
from chervil.ir.dtypes import FLOAT64, Array, DType
from chervil.ir.graph import Value

_abs, _neg, _log1p, _tanh, _atan, _erf, _or, _at_most = (
    partial(build.elementwise, name) for name in ("abs", "neg", "log1p", "tanh", "atan", "erf", "or", "le")
)
_ERF_IS_ONE = 6  # from here on, even in float64
_LARGE = 2.0**30  # from here on, 1 is nothing beside a number's square


def array_of(x: Value) -> Array | None:
    """Of a constant, which a change of layout may have transposed."""
    if isinstance(x.op, ops.Transpose) and (array := array_of(x.node.inputs[0])) is not None:
        return array.transpose(x.op.perm)
    return x.op.array if isinstance(x.op, ops.Constant) else None


def _signed_as(x: Value, magnitude: Value) -> Value:
    return where(less(x, 0), _neg(magnitude), magnitude)


def _cosh(x: Value) -> Value:
    root = exp(mul(_abs(x), 0.5))  # exp(x) would overflow sooner than the result
    return add(mul(mul(root, 0.5), root), div(div(0.5, root), root))


def _asinh(x: Value) -> Value:
    a, square = _abs(x), mul(x, x)
    near = _log1p(add(a, div(square, add(sqrt(add(square, 1)), 1))))
    return _signed_as(x, where(less(a, _LARGE), near, _log_of_twice(a)))


def _acosh(x: Value) -> Value:
    over = sub(x, 1)
    return where(less(x, _LARGE), _log1p(add(over, mul(sqrt(over), sqrt(add(x, 1))))), _log_of_twice(x))


def _log_of_twice(x: Value) -> Value:
    return add(build.elementwise("log", x), math.log(2))


def _log1p_by_log(x: Value) -> Value:
    """The quotient makes up for what rounding took from the sum."""
    total = add(x, 1)
    corrected = mul(build.elementwise("log", total), div(x, sub(total, 1)))
    return where(_or(equal(total, 1), equal(x, math.inf)), x, corrected)


@cache
def _erf_series(is_double: bool) -> tuple[Sequence[float], Sequence[float]]:
    """Polynomials over [-1, 1]: erf(x) / x in x * x up to 1, and erfc(x) * exp(x * x) in 1 / x beyond."""

    def near(u: float) -> float:
        return math.erf(x := math.sqrt((u + 1) / 2)) / x

    def far(u: float) -> float:
        return math.erfc(x := 2 * _ERF_IS_ONE / (u * (_ERF_IS_ONE - 1) + _ERF_IS_ONE + 1)) * math.exp(x * x)

    chebyshev = np.polynomial.chebyshev
    first, second = (
        chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(function), degree)).tolist()
        for function, degree in zip((near, far), (11, 24) if is_double else (6, 9))
    )
    return first, second


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = add(mul(x, coefficients[-1]), coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = add(mul(total, x), coefficient)
    return total


def _erf_by_series(x: Value) -> Value:
    (near, far), a = _erf_series(x.dtype == FLOAT64), build.minimum(_abs(x), _ERF_IS_ONE)
    place = sub(div(2 * _ERF_IS_ONE / (_ERF_IS_ONE - 1), a), (_ERF_IS_ONE + 1) / (_ERF_IS_ONE - 1))
    tail = sub(1, mul(exp(_neg(mul(a, a))), _polynomial(place, far)))
    return where(less(a, 1), mul(x, _polynomial(sub(mul(mul(a, a), 2), 1), near)), _signed_as(x, tail))


def _gelu_tanh(x: Value) -> Value:
    inner = mul(add(x, mul(mul(mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi))
    return mul(mul(x, add(_tanh(inner), 1)), 0.5)


def _atan_by_float32(x: Value) -> Value:
    """One step of Newton's method on sin(y) - x * cos(y), whose error is the cube of the one before."""
    x = build.clamp(x, -(2.0**60), 2.0**60)
    y = build.cast(_atan(build.cast(x, dtypes.FLOAT32)), x.dtype)
    sin, cos = build.elementwise("sin", y), build.elementwise("cos", y)
    return add(y, div(sub(mul(x, cos), sin), add(cos, mul(x, sin))))


# For float32 and float64; "atan" is for float64 alone.
FORMULAS: dict[str, Callable[[Value], Value]] = {
    "erf": _erf_by_series,
    "gelu": lambda x: mul(mul(x, add(_erf(div(x, math.sqrt(2))), 1)), 0.5),
    "gelu_tanh": _gelu_tanh,
    "log1p": _log1p_by_log,
    "tan": lambda x: div(build.elementwise("sin", x), build.elementwise("cos", x)),
    "atan": _atan_by_float32,
    "asin": lambda x: _atan(div(x, sqrt(mul(sub(1, x), add(x, 1))))),
    "acos": lambda x: mul(_atan(sqrt(div(sub(1, x), add(x, 1)))), 2),
    "sinh": lambda x: mul(_tanh(x), _cosh(x)),
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: _signed_as(x, mul(_log1p(div(mul(_abs(x), 2), sub(1, _abs(x)))), 0.5)),
}


def integer_division(function: str, a: Value, b: Value, raw: Callable[[Value, Value], Value]) -> Value:
    """For "div" or "rem", by one that may trap on a zero divisor, and on the minimum integer over -1."""
    is_signed = a.dtype.kind == "i"
    if (known := array_of(b)) is not None and not np.isin(known, [0, -1]).any():
        return raw(a, b)
    may_trap = _or(equal(b, 0), equal(b, -1)) if is_signed else equal(b, 0)
    result = raw(a, where(may_trap, 1, b))
    return where(may_trap, mul(a, b), result) if function == "div" else result


def shift(function: str, x: Value, count: Value, raw: Callable[[Value, Value], Value]) -> Value:
    """For "shl" or "shr", by one that is defined only for counts below the type's width."""
    bits = dtypes.bits_of(x.dtype)
    if (known := array_of(count)) is not None and ((known >= 0) & (known < bits)).all():
        return raw(x, count)
    is_out_of_range = _or(less(count, 0), _at_most(bits, count))
    result = raw(x, where(is_out_of_range, bits - 1, count))
    return result if function == "shr" and x.dtype.kind == "i" else where(is_out_of_range, 0, result)


def cast(x: Value, dtype: DType, raw: Callable[[Value, DType], Value]) -> Value:
    """A `Cast`, by one that is defined only for floats that fit the integer type."""
    source, target = dtypes.compute_type(x.dtype), dtypes.compute_type(dtype)
    if dtype == source or x.dtype == target:
        return raw(x, dtype)
    if x.dtype != source or dtype != target:
        return build.cast(build.cast(build.cast(x, source), target), dtype)
    if dtype == dtypes.BOOL:
        return build.logical_not(equal(x, 0))
    if not (dtypes.is_float(source) and dtypes.is_integer(dtype)):
        return raw(x, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    number = build.maximum(where(equal(x, x), x, 0), float(low))
    if dtype.itemsize < source.itemsize:  # the largest integer is a float
        return raw(build.minimum(number, float(high)), dtype)
    is_high = _at_most(float(high + 1), x)
    return where(is_high, high, raw(where(is_high, 0, number), dtype))
