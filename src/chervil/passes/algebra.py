"""Identities of elementwise functions and casts. Each holds for NaN, infinities and wrapping integers."""

import math
from functools import cache

import numpy as np

from chervil.ir import build, dtypes, scalars
from chervil.ir.dtypes import BOOL, DType
from chervil.ir.graph import Value
from chervil.passes.constants import every_value
from chervil.passes.engine import rule
from chervil.passes.patterns import Cast, Const, Function, Reduce, Splat, names

x, y, a, b, number, condition, middle = names("x y a b number condition middle")


@rule(x * 1 | x / 1)
def drop_times_one(root: Value, x: Value) -> Value:
    """x * 1 and x / 1 are x."""
    return build.broadcast(x, root.shape)


@rule(x + 0 | x - 0)
def drop_plus_zero(root: Value, x: Value) -> Value:
    """x + 0 and x - 0 are x."""
    return build.broadcast(x, root.shape)


@rule(Function("neg", Function("neg", x)) | Function("not", Function("not", x)))
def drop_double_negation(x: Value) -> Value:
    """Two `neg` or two `not` cancel."""
    return x


@rule(Function("and", x, 1) | Function("or", x, 0))
def drop_neutral_logic(root: Value, x: Value) -> Value | None:
    """For bools, x and true is x, and so is x or false."""
    return build.broadcast(x, root.shape) if x.dtype == BOOL else None


@rule(Function("max", x, Splat(number)) | Function("min", x, Splat(number)))
def drop_open_bound(root: Value, x: Value, number: float) -> Value | None:
    """A bound that no element of the type can pass does nothing."""
    return build.broadcast(x, root.shape) if number == dtypes.identity_of(root.op.label, x.dtype) else None


@rule(Function("max", Function("max", x, Const(a)), Const(b)) | Function("min", Function("min", x, Const(a)), Const(b)))
def merge_bounds(root: Value, x: Value, a: Value, b: Value) -> Value | None:
    """Two lower bounds, or two upper bounds, are one."""
    if a.rank or b.rank:
        return None
    return build.elementwise(root.op.label, x, build.elementwise(root.op.label, a, b))


@rule(Function("where", 1, x, y) | Function("where", 0, y, x) | Function("where", condition, x, x))
def decide_where(root: Value, x: Value) -> Value:
    """A `where` with a constant condition, or with equal choices, is that choice."""
    return build.broadcast(x, root.shape)


@rule(x ** Splat(number))
def expand_power(root: Value, x: Value, number: float) -> Value | None:
    """The powers -1 to 4 are products or a quotient."""
    if number not in (-1, 0, 1, 2, 3, 4):
        return None
    result = build.div(1, x) if number < 0 else x if number else build.scalar(1, x.dtype)
    for _ in range(1, int(number)):
        result = build.mul(result, x)
    return build.broadcast(result, root.shape)


@rule(x ** Splat(number))
def expand_half_power(root: Value, x: Value, number: float) -> Value | None:
    """The powers 0.5 and -0.5 are a square root and its reciprocal, with pow's own results at -inf and -0."""
    if abs(number) != 0.5:
        return None
    result = build.where(build.equal(x, -math.inf), math.inf, build.absolute(build.sqrt(x)))
    return build.broadcast(result if number > 0 else build.div(1, result), root.shape)


@rule(x / Splat(number))
def multiply_by_exact_reciprocal(root: Value, x: Value, number: float) -> Value | None:
    """A float divided by a power of two is a product. Other divisors stay, since a rounding may follow."""
    if not dtypes.is_float(x.dtype) or abs(math.frexp(number)[0]) != 0.5 or not 2**-14 <= abs(number) <= 2**14:
        return None
    return build.broadcast(build.mul(x, 1 / number), root.shape)


@rule(Cast(x))
def drop_cast(root: Value, x: Value) -> Value | None:
    """A cast to the operand's own type does nothing."""
    return x if x.dtype == root.dtype else None


@rule(Cast(Cast(x, middle)))
def merge_casts(root: Value, x: Value, middle: DType) -> Value | None:
    """A cast that loses nothing can be left out before another."""
    return build.cast(x, root.dtype) if _can_skip(x.dtype, middle, root.dtype) else None


@rule(Reduce(x))
def drop_reduction(root: Value, x: Value) -> Value | None:
    """A reduction over axes of size 1 does nothing."""
    return x if x.shape == root.shape else None


@cache
def _can_skip(source: DType, middle: DType, result: DType) -> bool:
    if source.itemsize == 1:
        values = every_value(source)
        with np.errstate(all="ignore"):
            direct = values if source == result else scalars.cast(values, result)
            return scalars.cast(scalars.cast(values, middle), result).tobytes() == direct.tobytes()
    # A float saturates on its way to an integer, where an integer would wrap.
    whole = dtypes.is_integer(source) and dtypes.is_integer(dtypes.compute_type(result))
    return _holds(middle, source) and (not whole or not dtypes.is_float(middle) or _holds(result, source))


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`. NumPy alone would say that of int64 and float64."""
    return wide.itemsize > narrow.itemsize and bool(np.can_cast(narrow, wide))


RULES = (
    *(drop_times_one, drop_plus_zero, drop_double_negation, drop_neutral_logic, drop_open_bound, merge_bounds),
    *(decide_where, expand_power, drop_cast, merge_casts, drop_reduction),
)
# These would hide the patterns that recognition looks for.
LATE_RULES = (expand_half_power, multiply_by_exact_reciprocal)
