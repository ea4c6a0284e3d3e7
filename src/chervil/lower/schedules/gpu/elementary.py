"""The C library's float32 functions, for a device whose own are rough or undefined at the edges."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from chervil.ir.dtypes import FLOAT32, INT32, INT64
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.functions import elementwise, polynomial, with_sign_of

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
# The binary digits of 2 / pi, after a word of zeros for small angles.
_TWO_OVER_PI = (0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB)


def _series(coefficient: Callable[[int], float], count: int) -> list[float]:
    return [coefficient(n) for n in reversed(range(count))]


# Taylor series in x^2, of f(x) / x but for the cosine.
_SIN = _series(lambda n: (-1) ** n / math.factorial(2 * n + 1), 5)
_COS = _series(lambda n: (-1) ** n / math.factorial(2 * n), 6)
_SINH = _series(lambda n: 1 / math.factorial(2 * n + 1), 6)
_ATAN = _series(lambda n: (-1) ** n / (2 * n + 1), 9)
_ATANH = _series(lambda n: 1 / (2 * n + 1), 8)


def _parts(x: Reg) -> tuple[Reg, Reg]:
    """The uint32 m and the int32 e with |x| = m * 2^(e - 150)."""
    bits = x.bitcast(INT32) & 0x7FFFFFFF
    exponent, fraction = bits.apply("shr", 23), bits & 0x7FFFFF
    return exponent.equals(0).select(fraction, fraction | 0x800000).cast(_UINT32), exponent.at_least(1)


def _quarter_turns(x: Reg) -> tuple[Reg, Reg]:
    """|x| as a count of quarter turns, modulo 4, and the angle left, from -pi/4 to pi/4. Integers keep it exact."""
    mantissa, exponent = _parts(x)
    start = (exponent - 120).at_least(0)  # earlier digits of 2 / pi make whole turns
    word, shift = start.apply("shr", 5), (start & 31).cast(_UINT32)
    words = [x.builder.constant(0, _UINT32)] * 4
    for first in range(5):
        words = [
            word.equals(first).select(x.builder.constant(_TWO_OVER_PI[first + n], _UINT32), words[n]) for n in range(4)
        ]
    high, middle, low = (
        (a.apply("shl", shift) | b.apply("shr", 1).apply("shr", 31 - shift)).cast(_UINT64) * mantissa.cast(_UINT64)
        for a, b in pairwise(words)
    )
    turns = high.apply("shl", 32) + middle + low.apply("shr", 32)  # in units of 2^-62 quarter turns
    count = (turns + 2**61).apply("shr", 62)
    rest = (turns - count.apply("shl", 62)).cast(INT64).cast(FLOAT32) * (math.pi * 2.0**-63)
    small = abs(x) < 0.78
    return small.select(0, count.cast(INT32)), small.select(abs(x), (abs(x) < math.inf).select(rest, math.nan))


def _sine(count: Reg, rest: Reg) -> Reg:
    value = (count & 1).equals(0).select(rest * polynomial(rest * rest, _SIN), polynomial(rest * rest, _COS))
    return (count & 2).equals(0).select(value, -value)


def _odd(x: Reg, of_size: Reg) -> Reg:
    return (x.bitcast(INT32) < 0).select(-of_size, of_size)


def _sin(x: Reg) -> Reg:
    return _odd(x, _sine(*_quarter_turns(x)))


def _cos(x: Reg) -> Reg:
    count, rest = _quarter_turns(x)
    return _sine(count + 1, rest)


def _angle(y: Reg, x: Reg) -> Reg:
    """The angle of a point in the first quadrant."""
    steep = x < y
    t = steep.select(x, y) / steep.select(y, x)
    far = t > math.sqrt(2) - 1
    u = far.select((t - 1.0) / (t + 1.0), t)
    angle = u.fma(polynomial(u * u, _ATAN), far.cast(FLOAT32) * (math.pi / 4))
    return steep.select(math.pi / 2 - angle, angle)


def _other_side(x: Reg) -> Reg:
    return (abs(x) <= 1.0).select(((1.0 - x) * (1.0 + x)).apply("sqrt"), math.nan)


def _acos(x: Reg) -> Reg:
    angle = _angle(_other_side(x), abs(x))
    return (x < 0.0).select(math.pi - angle, angle)


def _log1p(x: Reg) -> Reg:
    u = x / (x + 2.0)
    return (abs(u) < 0.3).select(2.0 * u * polynomial(u * u, _ATANH), elementwise("log", x + 1.0))


def _hyperbolic(x: Reg, sign: float) -> Reg:
    root = elementwise("exp", abs(x) * 0.5)  # the whole power would overflow too early
    return root * 0.5 * root + (0.5 * sign) / (root * root)


def _sinh(x: Reg) -> Reg:
    return (abs(x) < 1.0).select(x * polynomial(x * x, _SINH), with_sign_of(x, _hyperbolic(x, -1.0)))


def _area(size: Reg, moderate: Reg) -> Reg:
    return (size > 1e9).select(elementwise("log", size) + math.log(2), _log1p(moderate))


def _asinh(x: Reg) -> Reg:
    return with_sign_of(x, _area(abs(x), abs(x) + x * x / (x.fma(x, 1.0).apply("sqrt") + 1.0)))


def _acosh(x: Reg) -> Reg:
    excess = abs(x - 1.0)
    return (x >= 1.0).select(_area(x, excess + (excess * (x + 1.0)).apply("sqrt")), math.nan)


def _atanh(x: Reg) -> Reg:
    size = abs(x)
    edge = size.equals(1.0).select(x.builder.constant(math.inf, FLOAT32), math.nan)
    return with_sign_of(x, (size < 1.0).select(0.5 * _log1p(2.0 * size / (1.0 - size)), edge))


def _pow(x: Reg, y: Reg) -> Reg:
    whole = y.equals(y.apply("floor"))
    count = x.builder.compute("truncate", abs(y).apply("min", 2.0**24), dtype=INT32)
    # Small whole powers are products, so that those with an exact result have it.
    product, square = x.builder.constant(1, FLOAT32), abs(x)
    for bit in range(5):
        product, square = (count & (1 << bit)).equals(0).select(product, product * square), square * square
    general = abs(x).equals(1.0).select(1.0, elementwise("exp", y * elementwise("log", abs(x))))
    size = (whole & (count < 32) & (product >= 2.0**-126)).select((y < 0.0).select(1.0 / product, product), general)
    size = (~whole & (x < 0.0) & (x > -math.inf)).select(math.nan, size)
    return (whole & (count & 1).equals(1)).select(_odd(x, size), size)


def _rem(x: Reg, y: Reg) -> Reg:
    (a, high), (b, low) = _parts(x), _parts(y)
    divisor, gap = b.at_least(1), (high - low).at_least(0).cast(_UINT32)

    def times(left: Reg, right: Reg) -> Reg:
        """Modulo the divisor, seven bits of `right` at a time so that nothing passes 32 bits."""
        total = x.builder.constant(0, _UINT32)
        for shift in (21, 14, 7, 0):
            total = (total.apply("shl", 7) + left * (right.apply("shr", shift) & 127)).apply("rem", divisor)
        return total

    power = x.builder.constant(1, _UINT32).apply("shl", gap.apply("shr", 4)).apply("rem", divisor)
    for bit in (3, 2, 1, 0):
        power = times(power, power).apply("shl", gap.apply("shr", bit) & 1).apply("rem", divisor)
    size = times(power, a).cast(FLOAT32).bitcast(INT32)
    scaled = size + (low - 150).apply("shl", 23)
    subnormal = times(power, a).apply("shl", (low - 1).at_most(31).cast(_UINT32)).cast(INT32)
    size = (size.equals(0) | (size.apply("shr", 23) + low <= 150)).select(subnormal, scaled).bitcast(FLOAT32)
    defined = (abs(x) < math.inf) & y.equals(y) & ~b.equals(0)
    return defined.select(
        ((x.bitcast(INT32) & 0x7FFFFFFF) < (y.bitcast(INT32) & 0x7FFFFFFF)).select(x, with_sign_of(x, size)), math.nan
    )


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: _sin(x) / _cos(x),
    "asin": lambda x: with_sign_of(x, _angle(abs(x), _other_side(x))),
    "acos": _acos,
    "atan": lambda x: with_sign_of(x, _angle(abs(x), x.builder.constant(1, FLOAT32))),
    "sinh": _sinh,
    "cosh": lambda x: _hyperbolic(x, 1.0),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "log1p": _log1p,
    "pow": _pow,
    "rem": _rem,
}
