"""The graph's elementwise functions, in the kernel's instructions.

float32 exp, log, erf, tanh, sigmoid and GELU are vector polynomials: least-squares fits, reweighted toward
minimax. So are sin and cos on a CPU. The tests hold each to its bound.
Other functions and float64 use the C library.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from chervil.ir import dtypes
from chervil.ir.dtypes import BOOL, FLOAT32, INT32, DType
from chervil.ir.kernel import Opcode
from chervil.lower.codegen.builder import Reg

# Each lists its coefficients from the highest power down.
# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.0013807145, 0.008368987, 0.041668504, 0.16666518, 0.49999994)
# (log(1 + f) - f) / f^2 for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (0.089795284, -0.1442688, 0.14883684, -0.16551788, 0.19963478, -0.25002584, 0.33333933, -0.49999982)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625
_TANH = (-0.005717045, 0.020650588, -0.053743497, 0.13331491, -0.33333284)
# erf(x) / x in x^2, for |x| <= 1
_ERF = (7.889123e-05, -0.0008020842, 0.0051895357, -0.026854444, 0.112836, -0.37612626, 1.1283791)
# log2(erfc(x)) for 1 <= x <= 4
_ERFC = (0.0002225133, -0.0038073184, 0.029764224, -0.14519696, -0.9246462, -1.6236947, -0.0010583668)
# log2 of the normal distribution's upper tail, for 0 <= x <= 6
_TAIL = (
    *(-1.661987e-06, 2.5969883e-05, -0.00012585416, -0.00027353346, 0.007228546),
    *(-0.052600347, -0.4591772, -1.1511086, -0.99999994),
)
# 2^r for |r| <= 1/2
_EXP2 = (0.0013276471, 0.009675541, 0.05550713, 0.2402212, 0.69314694, 1.0000001)
# (sin(x) / x - 1) / x^2 in x^2, for |x| <= pi / 2: the Taylor series
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(6, 0, -1))
# (atan(x) / x - 1) / x^2 in x^2, for |x| <= tan(pi / 8): likewise
_ATAN = tuple((-1) ** n / (2 * n + 1) for n in range(8, 0, -1))
# atanh(x) / x in x^2, for |x| <= 0.3: likewise
_ATANH = tuple(1 / (2 * n + 1) for n in range(7, -1, -1))

_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# Their sum is pi. Each but the last has ten bits.
_PI_PARTS = (3.140625, 0.0009679794311523438, -3.259629011154175e-07, 1.215420125655342e-10)
_MAX_ANGLE = 25_000.0  # up to here, the multiples of pi's parts in the range reduction are exact
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, biased as an exponent, in the low bits


def elementwise(function: str, *operands: Reg) -> Reg:
    """The graph's function of this name, or "fma". This is where such a name becomes an `Opcode`."""
    x = operands[-1]
    if x.dtype == FLOAT32 and function in _FLOAT32:
        return _FLOAT32[function](x)
    if function in _COMPOSED:
        return _COMPOSED[function](x)
    opcode = Opcode(function)
    if x.dtype == FLOAT32 and opcode in (Opcode.SIN, Opcode.COS) and x.lanes > 1 and x.builder.calls_lane_by_lane:
        return _sine(opcode, x)
    if x.dtype == FLOAT32 and opcode in (Opcode.ATAN, Opcode.LOG1P) and x.builder.calls_lane_by_lane:
        return _atan(x) if opcode == Opcode.ATAN else log1p(x)
    if x.dtype == BOOL and opcode in _LOGIC:
        return _LOGIC[opcode](*operands)
    if opcode in (Opcode.MIN, Opcode.MAX):
        return _min_or_max(opcode, *operands)
    if opcode in (Opcode.DIV, Opcode.REM) and dtypes.is_integer(x.dtype):
        return _divide(opcode, *operands)
    if opcode in (Opcode.SHL, Opcode.SHR):
        return _shift(opcode, *operands)
    return x.builder.compute(opcode, *operands)


def cast(x: Reg, dtype: DType) -> Reg:
    if x.dtype != FLOAT32 or not dtypes.is_integer(dtype) or np.iinfo(dtype).max > np.iinfo(INT32).max:
        return x.cast(dtype)
    # A saturating cast of a vector would go lane by lane.
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    inside = (x.equals(x).select(x, 0.0) if low else x).apply(Opcode.MAX, low).apply(Opcode.MIN, min(high, 2**31 - 128))
    whole = inside.apply(Opcode.TRUNCATE)
    return (x >= 2.0**31).select(high, whole) if dtype == INT32 else whole.cast(dtype)


def across_lanes(function: str, x: Reg) -> Reg:
    """The reduction of a vector's lanes."""
    builder, shift = x.builder, x.lanes // 2
    while shift:
        x = elementwise(function, x, builder.pure(Opcode.ROTATE, (x, builder.constant(shift, INT32)), x.dtype, x.lanes))
        shift //= 2
    return x.first()


def exp_nonpositive(x: Reg) -> Reg:
    """exp for softmax: x is at most 0 or NaN, and results too small to be normal numbers are 0."""
    if x.dtype != FLOAT32:
        return x.apply(Opcode.EXP)
    rounded, fraction = _split_exp(x.at_least(-88.0))
    return fraction * _exponent_bits(rounded)


def zero_unless(condition: Reg | None, x: Reg) -> Reg:
    """Masks the bits, since a select on a scalar condition would become a branch."""
    if condition is None:
        return x
    bits = np.dtype(f"int{8 * x.dtype.itemsize}")
    return (x.bitcast(bits) & -condition.cast(bits)).bitcast(x.dtype)


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    result = x.fma(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = result.fma(x, coefficient)
    return result


def _exponent_bits(rounded: Reg) -> Reg:
    return (rounded.bitcast(INT32) << 23).bitcast(FLOAT32)


def _split_exp(x: Reg) -> tuple[Reg, Reg]:
    """n + _ROUNDER and exp(x) / 2^n, for the n that is nearest to x / ln(2)."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    return rounded, polynomial(n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x)), (*_EXP, 1.0, 1.0))


def _exp(x: Reg) -> Reg:
    rounded, fraction = _split_exp(x.at_least(-105.0).at_most(89.0))
    # Two factors reach the subnormal numbers and infinity, which one exponent cannot.
    half = (rounded - _ROUNDER).fma(0.5, _ROUNDER)
    return fraction * _exponent_bits(half) * _exponent_bits(rounded - (half - _ROUNDER))


def _exp2(x: Reg) -> Reg:
    """For -127 <= x <= 0, where -127 gives 0."""
    rounded = x + _ROUNDER
    return polynomial(x - (rounded - _ROUNDER), _EXP2) * _exponent_bits(rounded)


def _log(x: Reg) -> Reg:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).bitcast(INT32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    f = (bits - (exponent << 23)).bitcast(FLOAT32) - 1.0
    n = subnormal.select(exponent - 23, exponent).cast(FLOAT32)
    result = n.fma(_LN2_HIGH, polynomial(f, _LOG).fma(f * f, n * _LN2_LOW) + f)
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def log1p(x: Reg) -> Reg:
    u = x / (x + 2.0)
    return (abs(u) < 0.3).select(2.0 * u * polynomial(u * u, _ATANH), _log(x + 1.0))


def with_sign_of(x: Reg, magnitude: Reg) -> Reg:
    return (magnitude.bitcast(INT32) | (x.bitcast(INT32) & -(2**31))).bitcast(FLOAT32)


def _tanh(x: Reg) -> Reg:
    size, square = abs(x), x * x
    decay = exp_nonpositive(size * -2.0)
    near_zero = (polynomial(square, _TANH) * square).fma(size, size)
    return with_sign_of(x, (size < 0.625).select(near_zero, (1.0 - decay) / (1.0 + decay)))


def _erf(x: Reg) -> Reg:
    far = with_sign_of(x, 1.0 - _exp2(polynomial(abs(x).at_most(4.0), _ERFC)))
    return (abs(x) < 1.0).select(x * polynomial(x * x, _ERF), far)


def _atan(x: Reg) -> Reg:
    """From the nearest of the angles 0, π/4 and π/2."""
    size = abs(x)
    is_steep, is_middle = size > 1 + math.sqrt(2), size > math.sqrt(2) - 1
    u = is_steep.select(-1.0, is_middle.select(size - 1.0, size)) / is_steep.select(
        size, is_middle.select(size + 1.0, 1.0)
    )
    base = is_steep.select(math.pi / 2, is_middle.select(math.pi / 4, x.builder.constant(0, FLOAT32)))
    return with_sign_of(x, (polynomial(u * u, _ATAN) * (u * u)).fma(u, u) + base)


def _sigmoid(x: Reg) -> Reg:
    decay = exp_nonpositive(-abs(x))
    return (x < 0.0).select(decay, 1.0) / (1.0 + decay)


def _gelu(x: Reg) -> Reg:
    # The fit keeps falling past 6, so the tail reaches 0 without a clamp on x.
    tail = _exp2(polynomial(abs(x), _TAIL).at_least(-127.0))
    return x * (x < 0.0).select(tail, 1.0 - tail)


def _gelu_tanh(x: Reg) -> Reg:
    scale = 2 * math.sqrt(2 / math.pi)
    return x * _sigmoid(x * (x * x).fma(scale * 0.044715, scale))


def _sine(opcode: Opcode, x: Reg) -> Reg:
    """sin or cos, with Cody and Waite's range reduction. Larger angles take the C library."""
    b, phase = x.builder, 0.5 * (opcode == Opcode.COS)
    rounded = (x.fma(1 / math.pi, phase) if phase else x * (1 / math.pi)) + _ROUNDER
    half_turns, rest = rounded - _ROUNDER - phase, x
    for part in _PI_PARTS:
        rest = half_turns.fma(-part, rest)
    odd = (rounded.bitcast(INT32) + 1) << 31  # _ROUNDER is odd
    near = ((polynomial(rest * rest, _SINE).fma(rest * rest, 1.0) * rest).bitcast(INT32) ^ odd).bitcast(FLOAT32)
    far, result, angle = abs(x) > _MAX_ANGLE, b.variable(near), b.variable(x)
    with b.when(far.any()):  # the angle comes from a variable, or the call would move out of this branch
        result.set(far.select(angle.get().apply(opcode), near))
    return result.get()


def _min_or_max(opcode: Opcode, a: Reg, b: Reg) -> Reg:
    if b.register.literal is not None:
        a, b = b, a
    result = a.apply(opcode, b)
    could_be_nan = dtypes.is_float(a.dtype) and (a.register.literal is None or math.isnan(a.register.literal))
    return a.equals(a).select(result, a) if could_be_nan else result


def _divide(opcode: Opcode, a: Reg, b: Reg) -> Reg:
    """The hardware traps on a divisor of 0, and of -1 when the dividend is the minimum integer."""
    if b.register.literal not in (None, 0, -1):  # which then becomes a multiplication
        return a.apply(opcode, b)
    zero = b.equals(0)
    if b.dtype.kind == "u":
        return zero.select(0, a.apply(opcode, zero.select(1, b)))
    negates = b.equals(-1)
    result = a.apply(opcode, (zero | negates).select(1, b))
    return zero.select(0, negates.select(-result, result))


def _shift(opcode: Opcode, a: Reg, count: Reg) -> Reg:
    last = 8 * a.dtype.itemsize - 1
    inside = (count >= 0) & (count <= last)
    shifted = a.apply(opcode, inside.select(count, last))
    return shifted if opcode == Opcode.SHR and a.dtype.kind == "i" else inside.select(shifted, 0)


_FLOAT32: dict[str, Callable[[Reg], Reg]] = {"exp": _exp, "log": _log, "tanh": _tanh, "erf": _erf, "gelu": _gelu}
_LOGIC: dict[Opcode, Callable[[Reg, Reg], Reg]] = {
    Opcode.EQ: lambda a, b: ~(a ^ b),
    Opcode.LT: lambda a, b: ~a & b,
    Opcode.LE: lambda a, b: ~a | b,
    Opcode.MIN: lambda a, b: a & b,
    Opcode.MAX: lambda a, b: a | b,
}
_COMPOSED: dict[str, Callable[[Reg], Reg]] = {
    "sigmoid": _sigmoid,
    "gelu": lambda x: 0.5 * x * (1.0 + (x * math.sqrt(0.5)).apply(Opcode.ERF)),
    "gelu_tanh": _gelu_tanh,
}
