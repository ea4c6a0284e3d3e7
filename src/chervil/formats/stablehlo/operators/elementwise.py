"""Pointwise operators of StableHLO and CHLO."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building.arithmetic import atan2, expm1, logarithm, sign_of
from chervil.formats.building.common import widen
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.formats.stablehlo.operators.bits import is_real, signed_bits, total_order_key, width_of
from chervil.formats.stablehlo.operators.shapes import place_axes
from chervil.formats.stablehlo.parse import expansion
from chervil.formats.stablehlo.size_idioms import floor_div_or_mod, known_maximum, unequal
from chervil.ir import build, dtypes, ops
from chervil.ir.build import absolute, add, at_most, both, cast, clamp, div, elementwise, equal, less, mul, sub, where
from chervil.ir.dtypes import BOOL, FLOAT64
from chervil.ir.graph import Value

_PRIMITIVES = {
    **{name: name for name in ("abs", "ceil", "floor", "log", "sqrt", "tanh", "tan", "and", "or", "xor", "not", "add")},
    **{f"chlo.{name}": name for name in ("erf", "tan", "asin", "acos", "atan", "sinh", "cosh")},
    **{f"chlo.{name}": name for name in ("asinh", "acosh", "atanh")},
    "negate": "neg",
    "subtract": "sub",
    "multiply": "mul",
    "minimum": "min",
    "maximum": "max",
    "exponential": "exp",
    "log_plus_one": "log1p",
    "logistic": "sigmoid",
    "sine": "sin",
    "cosine": "cos",
    "round_nearest_even": "round",
    "mhlo.erf": "erf",
    "@mhlo.erf": "erf",
    "@mhlo.tan": "tan",
}
_CPU_CALLS = {"@cpu_lgamma_ffi": "chlo.lgamma", "@cpu_digamma_ffi": "chlo.digamma"}  # as JAX 0.12 lowers them
_ON_BOOLS = {"add": "or", "mul": "and"}


@operator(*_PRIMITIVES, pointwise=True)
def primitive(call: HloCall, *operands: Value) -> Value:
    function = _PRIMITIVES[call.op]
    if function == "max" and (size := known_maximum(call.region, *operands)):
        return size
    if dtypes.is_narrow(call.dtype):
        return cast(elementwise(function, *map(widen, operands)), call.dtype)
    return elementwise(_ON_BOOLS.get(function, function) if call.dtype == BOOL else function, *operands)


def _is_negative(x: Value) -> Value:
    """Also for -0."""
    return less(signed_bits(x), 0)


def _with_sign_of(x: Value, size: Value) -> Value:
    return where(_is_negative(x), elementwise("neg", size), size)


def _round_away(x: Value) -> Value:
    whole = elementwise("floor", absolute(x))
    return _with_sign_of(x, where(at_most(0.5, sub(absolute(x), whole)), add(whole, 1), whole))


def _cube_root(x: Value) -> Value:
    """A step of Newton's method makes up for the rounding of 1/3."""
    root = _with_sign_of(x, elementwise("pow", absolute(x), 1 / 3))
    better = sub(root, div(sub(root, div(x, mul(root, root))), 3))
    return where(build.is_nan(better), root, better)


def _fma(a: Value, b: Value, c: Value) -> Value:
    """Rounding twice is harmless, except where `c` is negated to cancel the product and leave its rounding error."""
    if c.op != ops.Elementwise("neg"):
        return add(mul(a, b), c)
    if a.dtype == FLOAT64:
        raise UnsupportedError("a float64 fma with a negated addend is not supported, as it would be rounded twice")
    return cast(add(mul(cast(a, FLOAT64), cast(b, FLOAT64)), cast(c, FLOAT64)), a.dtype)


_COMPOSED: dict[str, Callable[..., Value]] = {
    "rsqrt": lambda x: div(1, build.sqrt(x)),
    "exponential_minus_one": expm1,
    "exp2": lambda x: elementwise("pow", build.scalar(2, x.dtype), x),
    "log2": partial(logarithm, base=2),
    "fma": _fma,
    "sign": sign_of,
    "round_nearest_afz": _round_away,
    "cbrt": _cube_root,
    "atan2": partial(atan2, is_negative=_is_negative),
    "real": lambda x: x,
    "imag": lambda x: build.broadcast(build.constant(0, x.dtype), x.shape),
    "clamp": lambda low, x, high: clamp(x, low, high),
    "chlo.square": lambda x: mul(x, x),
}


@operator(*_COMPOSED, pointwise=True, widened=True)
def composed(call: HloCall, *operands: Value) -> Value:
    return _COMPOSED[call.op](*operands)


@operator("is_finite", pointwise=True)
def is_finite(call: HloCall, x: Value) -> Value:
    return less(absolute(widen(build.rounded(x))), math.inf)


@operator(
    *(f"chlo.{name}" for name in ("erfc", "erf_inv", "lgamma", "digamma", "polygamma", "zeta", "bessel_i1e")),
    *(f"chlo.{name}" for name in ("next_after", "mulhi", "is_inf", "is_pos_inf", "is_neg_inf")),
    *_CPU_CALLS,
    pointwise=True,
)
def special(call: HloCall, *operands: Value) -> list[Value]:
    block = expansion(_CPU_CALLS.get(call.op, call.op), tuple(x.dtype for x in operands), call.dtype)
    shape = build.broadcast_shape(*(x.shape for x in operands))
    if call.op.endswith("_inf"):
        operands = tuple(map(build.rounded, operands))
    return call.lifted(block, [build.broadcast(x, shape) if x.rank else x for x in operands])


@operator("divide", "remainder", pointwise=True)
def divide(call: HloCall, a: Value, b: Value) -> Value:
    """The specification leaves a zero divisor of integers open. XLA gives all ones, and the dividend as the rest."""
    function = "div" if call.op == "divide" else "rem"
    if dtypes.is_float(call.dtype):
        return elementwise(function, a, b)
    a, b = widen(a), widen(b)
    result = elementwise(function, a, b)
    if not is_real(call.dtype) and ((known := call.region.folder.static(b)) is None or not known.all()):
        result = where(equal(b, 0), a if function == "rem" else build.constant(~np.zeros((), a.dtype)), result)
    return cast(result, call.dtype)


@operator("power", pointwise=True, widened=True)
def power(call: HloCall, x: Value, exponent: Value) -> Value:
    if is_real(x.dtype):
        return elementwise("pow", x, exponent)
    # By squaring, with wrapping. Under a negative exponent, only 1 and -1 have a result other than 0.
    known = call.region.folder.static(exponent)
    count = width_of(x.dtype) if known is None else int(known.max(initial=1)).bit_length()
    result, square = build.constant(1, x.dtype), x
    for bit in range(count):
        is_even = equal(elementwise("and", elementwise("shr", exponent, bit), 1), 0)
        result, square = where(is_even, result, mul(result, square)), mul(square, square)
    return result if x.dtype.kind == "u" else where(both(less(exponent, 0), unequal(absolute(x), 1)), 0, result)


_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQ": equal,
    "NE": unequal,
    "LT": less,
    "LE": at_most,
    "GT": lambda a, b: less(b, a),
    "GE": lambda a, b: at_most(b, a),
}


@operator("compare", pointwise=True)
def compare(call: HloCall, a: Value, b: Value) -> Value:
    is_total = call.get("compare_type") == "TOTALORDER" and is_real(a.dtype)
    a, b = (total_order_key(x) if is_total else widen(x) if dtypes.is_narrow(x.dtype) else x for x in (a, b))
    return _COMPARISONS[call["comparison_direction"]](a, b)


@operator("select", pointwise=True)
def select(call: HloCall, condition: Value, a: Value, b: Value) -> Value:
    if dtypes.is_narrow(a.dtype):
        return cast(where(condition, widen(a), widen(b)), a.dtype)
    choice = where(condition, a, b)
    return floor_div_or_mod(call.region, choice) or choice


@operator("convert", pointwise=True)
def convert(call: HloCall, x: Value) -> Value:
    """A size is cast from its own value, which is the form in which rules know the divisor of a mean."""
    if dtypes.is_integer(x.dtype) and not x.rank and (size := call.region.folder.symbolic(x)) is not None:
        x = x if isinstance(size.item(), int) else build.sizes([size.item()], ())
    if is_real(x.dtype) and dtypes.is_narrow(call.dtype) and not is_real(call.dtype):  # saturates, as wider ones do
        low = 0 if "uint" in call.dtype.name else -(1 << (width_of(call.dtype) - 1))
        x = clamp(widen(x), low, low + (1 << width_of(call.dtype)) - 1)
    return cast(x, call.dtype)


def _broadcasting(op: str, call: HloCall, *operands: Value) -> Sequence[Value]:
    rank = max(x.rank for x in operands)
    if axes := call.get("broadcast_dimensions"):
        operands = tuple(place_axes(x, axes, rank) if 0 < x.rank < rank else x for x in operands)
    shape = build.broadcast_shape(*(x.shape for x in operands))
    return call.scope.convert(replace(call.operation, op=op), [build.broadcast(x, shape) for x in operands])


for _op in (
    *("add", "subtract", "multiply", "divide", "remainder", "power", "minimum", "maximum", "atan2", "compare"),
    *("select", "and", "or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("chlo.next_after", "chlo.polygamma", "chlo.zeta"),
):
    operator(f"chlo.broadcast_{_op.removeprefix('chlo.')}")(partial(_broadcasting, _op))
