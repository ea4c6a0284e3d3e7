"""The C library's float32 functions, for a device whose own are inaccurate or undefined at the edges."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from chervil.ir.dtypes import FLOAT32, INT32, INT64, UINT32
from chervil.ir.kernel import Opcode
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.functions import elementwise, log1p, polynomial, with_sign_of

_UINT64 = np.dtype(np.uint64)
# The binary digits of 2 / pi, after a word of zeros for small angles.
_TWO_OVER_PI = (0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB)


def _series(coefficient: Callable[[int], float], count: int) -> list[float]:
    return [coefficient(n) for n in reversed(range(count))]


# Taylor series in x^2, of f(x) / x but for the cosine.
_SIN = _series(lambda n: (-1) ** n / math.factorial(2 * n + 1), 5)
_COS = _series(lambda n: (-1) ** n / math.factorial(2 * n), 6)
_SINH = _series(lambda n: 1 / math.factorial(2 * n + 1), 6)
_ATAN = _series(lambda n: (-1) ** n / (2 * n + 1), 9)


def _decompose(x: Reg) -> tuple[Reg, Reg]:
    """The uint32 m and the int32 e with |x| = m * 2^(e - 150)."""
    bits = x.bitcast(INT32) & 0x7FFFFFFF
    exponent, fraction = bits >> 23, bits & 0x7FFFFF
    return exponent.equals(0).select(fraction, fraction | 0x800000).cast(UINT32), exponent.at_least(1)


def _reduce_angle(x: Reg) -> tuple[Reg, Reg]:
    """Payne and Hanek's reduction: |x| as quarter turns, modulo 4, and the angle left, from -pi/4 to pi/4."""
    mantissa, exponent = _decompose(x)
    start = (exponent - 120).at_least(0)  # earlier digits of 2 / pi make whole turns
    word, shift = start >> 5, (start & 31).cast(UINT32)
    words = [x.builder.constant(0, UINT32)] * 4
    for first in range(5):
        words = [
            word.equals(first).select(x.builder.constant(_TWO_OVER_PI[first + n], UINT32), words[n]) for n in range(4)
        ]
    high, middle, low = (
        ((a << shift) | ((b >> 1) >> (31 - shift))).cast(_UINT64) * mantissa.cast(_UINT64) for a, b in pairwise(words)
    )
    turns = (high << 32) + middle + (low >> 32)  # in units of 2^-62 quarter turns
    count = (turns + 2**61) >> 62
    rest = (turns - (count << 62)).cast(INT64).cast(FLOAT32) * (math.pi * 2.0**-63)
    small = abs(x) < 0.78
    return small.select(0, count.cast(INT32)), small.select(abs(x), (abs(x) < math.inf).select(rest, math.nan))


def _sine(count: Reg, rest: Reg) -> Reg:
    value = (count & 1).equals(0).select(rest * polynomial(rest * rest, _SIN), polynomial(rest * rest, _COS))
    return (count & 2).equals(0).select(value, -value)


def _odd(x: Reg, magnitude: Reg) -> Reg:
    return (x.bitcast(INT32) < 0).select(-magnitude, magnitude)


def _sin(x: Reg) -> Reg:
    return _odd(x, _sine(*_reduce_angle(x)))


def _cos(x: Reg) -> Reg:
    count, rest = _reduce_angle(x)
    return _sine(count + 1, rest)


def _angle(y: Reg, x: Reg) -> Reg:
    """The angle of a point in the first quadrant."""
    steep = x < y
    t = steep.select(x, y) / steep.select(y, x)
    far = t > math.sqrt(2) - 1
    u = far.select((t - 1.0) / (t + 1.0), t)
    angle = u.fma(polynomial(u * u, _ATAN), far.cast(FLOAT32) * (math.pi / 4))
    return steep.select(math.pi / 2 - angle, angle)


def _sqrt_one_minus_square(x: Reg) -> Reg:
    return (abs(x) <= 1.0).select(((1.0 - x) * (1.0 + x)).apply(Opcode.SQRT), math.nan)


def _acos(x: Reg) -> Reg:
    angle = _angle(_sqrt_one_minus_square(x), abs(x))
    return (x < 0.0).select(math.pi - angle, angle)


def _hyperbolic(x: Reg, sign: float) -> Reg:
    root = elementwise("exp", abs(x) * 0.5)  # exp(|x|) itself would overflow too early
    return root * 0.5 * root + (0.5 * sign) / (root * root)


def _sinh(x: Reg) -> Reg:
    return (abs(x) < 1.0).select(x * polynomial(x * x, _SINH), with_sign_of(x, _hyperbolic(x, -1.0)))


def _inverse_hyperbolic(size: Reg, moderate: Reg) -> Reg:
    return (size > 1e9).select(elementwise("log", size) + math.log(2), log1p(moderate))


def _asinh(x: Reg) -> Reg:
    return with_sign_of(x, _inverse_hyperbolic(abs(x), abs(x) + x * x / (x.fma(x, 1.0).apply(Opcode.SQRT) + 1.0)))


def _acosh(x: Reg) -> Reg:
    excess = abs(x - 1.0)
    return (x >= 1.0).select(_inverse_hyperbolic(x, excess + (excess * (x + 1.0)).apply(Opcode.SQRT)), math.nan)


def _atanh(x: Reg) -> Reg:
    size = abs(x)
    edge = size.equals(1.0).select(x.builder.constant(math.inf, FLOAT32), math.nan)
    return with_sign_of(x, (size < 1.0).select(0.5 * log1p(2.0 * size / (1.0 - size)), edge))


def _pow(x: Reg, y: Reg) -> Reg:
    whole = y.equals(y.apply(Opcode.FLOOR))
    count = abs(y).apply(Opcode.MIN, 2.0**24).apply(Opcode.TRUNCATE)
    # Small integer powers are products, so that those with an exact result have it.
    product, square = x.builder.constant(1, FLOAT32), abs(x)
    for bit in range(5):
        product, square = (count & (1 << bit)).equals(0).select(product, product * square), square * square
    general = abs(x).equals(1.0).select(1.0, elementwise("exp", y * elementwise("log", abs(x))))
    size = (whole & (count < 32) & (product >= 2.0**-126)).select((y < 0.0).select(1.0 / product, product), general)
    size = (~whole & (x < 0.0) & (x > -math.inf)).select(math.nan, size)
    return (whole & (count & 1).equals(1)).select(_odd(x, size), size)


def _rem(x: Reg, y: Reg) -> Reg:
    (a, high), (b, low) = _decompose(x), _decompose(y)
    divisor, gap = b.at_least(1), (high - low).at_least(0).cast(UINT32)

    def times(left: Reg, right: Reg) -> Reg:
        """Modulo the divisor, seven bits of `right` at a time so that nothing passes 32 bits."""
        total = x.builder.constant(0, UINT32)
        for shift in (21, 14, 7, 0):
            total = ((total << 7) + left * ((right >> shift) & 127)).apply(Opcode.REM, divisor)
        return total

    power = (x.builder.constant(1, UINT32) << (gap >> 4)).apply(Opcode.REM, divisor)
    for bit in (3, 2, 1, 0):
        power = (times(power, power) << ((gap >> bit) & 1)).apply(Opcode.REM, divisor)
    size = times(power, a).cast(FLOAT32).bitcast(INT32)
    scaled = size + ((low - 150) << 23)
    subnormal = (times(power, a) << (low - 1).at_most(31).cast(UINT32)).cast(INT32)
    size = (size.equals(0) | ((size >> 23) + low <= 150)).select(subnormal, scaled).bitcast(FLOAT32)
    defined = (abs(x) < math.inf) & y.equals(y) & ~b.equals(0)
    is_smaller = (x.bitcast(INT32) & 0x7FFFFFFF) < (y.bitcast(INT32) & 0x7FFFFFFF)
    return defined.select(is_smaller.select(x, with_sign_of(x, size)), math.nan)


FUNCTIONS: dict[Opcode, Callable[..., Reg]] = {
    Opcode.SIN: _sin,
    Opcode.COS: _cos,
    Opcode.TAN: lambda x: _sin(x) / _cos(x),
    Opcode.ASIN: lambda x: with_sign_of(x, _angle(abs(x), _sqrt_one_minus_square(x))),
    Opcode.ACOS: _acos,
    Opcode.ATAN: lambda x: with_sign_of(x, _angle(abs(x), x.builder.constant(1, FLOAT32))),
    Opcode.SINH: _sinh,
    Opcode.COSH: lambda x: _hyperbolic(x, 1.0),
    Opcode.ASINH: _asinh,
    Opcode.ACOSH: _acosh,
    Opcode.ATANH: _atanh,
    Opcode.LOG1P: log1p,
    Opcode.POW: _pow,
    Opcode.REM: _rem,
}
