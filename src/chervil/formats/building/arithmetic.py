"""Pointwise functions that are not primitives."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from chervil.formats.building.common import widen
from chervil.formats.building.region import Region
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.build import absolute, add, clamp, div, elementwise, equal, less, maximum, minimum, mul, sub, where
from chervil.ir.dtypes import FLOAT64
from chervil.ir.graph import Value


def sign_of(x: Value) -> Value:
    return minimum(x, 1) if x.dtype.kind == "u" else where(less(0, x), 1, where(less(x, 0), -1, x))


def trunc(x: Value) -> Value:
    return where(less(x, 0), elementwise("ceil", x), elementwise("floor", x)) if dtypes.is_float(x.dtype) else x


def floor_mod(region: Region, a: Value, b: Value) -> Value:
    """The remainder with the sign of `b`."""
    rest = elementwise("rem", a, b)
    if a.dtype.kind == "u":
        return rest
    left, right = region.folder.symbolic(a), region.folder.symbolic(b)
    if left is not None and right is not None and all(dims.at_most(1, size) for size in right.flat):
        sizes = np.asarray(left % right)  # far simpler dims than the formula below would fold to
        return build.cast(build.sizes(list(sizes.flat), sizes.shape), a.dtype)
    moved = where(elementwise("xor", less(rest, 0), less(b, 0)), add(rest, b), rest)
    zero = where(less(b, 0), build.constant(-0.0, a.dtype), 0) if dtypes.is_float(a.dtype) else rest
    return where(equal(rest, 0), zero, moved)


def power_of(x: Value, exponent: Value) -> Value:
    if dtypes.is_float(x.dtype) or dtypes.is_float(exponent.dtype):
        dtype = x.dtype if x.dtype == exponent.dtype else widen(x).dtype if dtypes.is_float(x.dtype) else FLOAT64
        return build.cast(elementwise("pow", build.cast(x, dtype), build.cast(exponent, dtype)), x.dtype)
    # By squaring. Past 63 only the bases -1, 0 and 1 have a result in range, and it depends on parity alone.
    size = absolute(exponent)
    size = where(less(size, 64), size, add(elementwise("and", size, 1), 62))
    result, square = build.constant(1, x.dtype), x
    for bit in range(6):
        result = where(equal(elementwise("and", size, 1 << bit), 0), result, mul(result, square))
        square = mul(square, square)
    return where(less(exponent, 0), div(1, result), result)


def _has_minus_sign(x: Value) -> Value:
    return less(build.apply(ops.Bitcast(np.dtype(f"int{8 * x.dtype.itemsize}")), x), 0)


def atan2(y: Value, x: Value, is_negative: Callable[[Value], Value] = _has_minus_sign) -> Value:
    rise, run = absolute(y), absolute(x)
    ratio = where(equal(rise, run), build.cast(less(0, rise), x.dtype), div(rise, run))  # 0/0 and inf/inf
    angle = elementwise("atan", ratio)
    angle = where(is_negative(x), sub(math.pi, angle), angle)
    return where(is_negative(y), elementwise("neg", angle), angle)


def hypot(x: Value, y: Value) -> Value:
    """Scaled by the larger operand, so that no square overflows or underflows."""
    a, b = absolute(x), absolute(y)
    small, large = minimum(a, b), maximum(a, b)
    ratio = where(equal(a, b), 1, div(small, large))
    return mul(large, build.sqrt(add(mul(ratio, ratio), 1)))


def logarithm(x: Value, base: int) -> Value:
    """Exact for the powers of the base, since models take its floor."""
    near = div(elementwise("log", x), math.log(base))
    whole = elementwise("round", near)
    return where(equal(elementwise("pow", base, whole), x), whole, near)


def expm1(x: Value) -> Value:
    """tanh(x / 2) * (exp(x) + 1), which loses no digits near 0."""
    return where(less(absolute(x), 1e-20), x, mul(elementwise("tanh", mul(x, 0.5)), add(build.exp(x), 1)))


def softplus(x: Value) -> Value:
    return add(maximum(x, 0), elementwise("log1p", build.exp(elementwise("neg", absolute(x)))))


def _elu(x: Value, alpha: float) -> Value:
    return where(less(x, 0), mul(expm1(x), alpha), x)


def _shrink(x: Value, lambd: float, bias: float) -> Value:
    real = build.cast(x, FLOAT64) if dtypes.is_integer(x.dtype) else x
    shrunk = where(less(real, -lambd), add(real, bias), where(less(lambd, real), sub(real, bias), 0))
    return build.cast(shrunk, x.dtype)


# Each takes its parameters by their names in ONNX.
ACTIVATIONS: Mapping[str, Callable[..., Value]] = {
    "Celu": lambda x, alpha: where(less(x, 0), mul(expm1(div(x, alpha)), alpha), x),
    "Elu": _elu,
    "Expm1": expm1,
    "HardSigmoid": lambda x, alpha, beta: clamp(add(mul(x, alpha), beta), 0, 1),
    "HardSwish": lambda x: mul(x, clamp(add(mul(x, 1 / 6), 0.5), 0, 1)),
    "LeakyRelu": lambda x, alpha: where(less(x, 0), mul(x, alpha), x),
    "Mish": lambda x: mul(x, elementwise("tanh", softplus(x))),
    "Selu": lambda x, alpha, gamma: mul(_elu(x, alpha), gamma),
    "Shrink": _shrink,
    "Softplus": softplus,
    "Softsign": lambda x: div(x, add(absolute(x), 1)),
    "Swish": lambda x, alpha: mul(x, elementwise("sigmoid", mul(x, alpha))),
    "ThresholdedRelu": lambda x, alpha: where(less(alpha, x), x, 0),
}
