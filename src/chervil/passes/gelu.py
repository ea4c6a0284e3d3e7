"""Finds GELU among the primitive operators that exporters write."""

import math
from functools import reduce

from chervil.ir import build, dtypes
from chervil.ir.graph import Value
from chervil.passes.engine import rule
from chervil.passes.patterns import Function, Near, Operand, Pattern, Rounded, names

x, z, tail, scaled, clamped, coarse = names("x z tail scaled clamped coarse")


def Product(a: Pattern, b: Pattern, c: Operand) -> Pattern:
    """Three factors, grouped in any way."""
    return (a * b) * c | (a * c) * b | (b * c) * a


_erf = Function("erf", x / Near(math.sqrt(2)) | x * Near(math.sqrt(0.5)))
_slope, _cubic = Near(math.sqrt(2 / math.pi)), Near(0.044715)
_tanh = Function(
    "tanh",
    _slope * (x + (_cubic * (x * x * x) | _cubic * x * (x * x) | Product(_cubic, x, x) * x))
    | Product(_slope, x, 1 + Product(_cubic, x, x)),
)


@rule(Product(x, 1 + _erf, 0.5))
def recognise_gelu(root: Value, x: Value) -> Value | None:
    """0.5 * x * (1 + erf(x / sqrt(2))) is `gelu`."""
    return build.elementwise("gelu", x) if x.type == root.type else None


@rule(Product(x, 1 + _tanh, 0.5))
def recognise_gelu_tanh(root: Value, x: Value) -> Value | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) is `gelu_tanh`."""
    return build.elementwise("gelu_tanh", x) if x.type == root.type else None


def Polynomial(of: Pattern, *coefficients: float) -> Pattern:
    """By Horner's method, from the highest power down."""
    return reduce(lambda total, term: total * of + term, map(Near, coefficients))


# erfc(z) as XLA spells it in float32, with the coefficients of the Cephes library.
_argument, _size, _square = Function("neg", x) * Near(math.sqrt(0.5)), Function("abs", z), z * z
_near_zero = (
    7.853861353e-5,
    -8.010193625e-4,
    5.188327686e-3,
    -2.685381194e-2,
    0.1128358515,
    -0.3761262582,
    1.128379166,
)
_below_two = (0.0232682, -0.1387039, 0.3687424, -0.5824733, 0.6210004, -0.4944515, 0.340488, -0.2741127, 0.5638259)
_above_two = (-10.47766, 12.97719, -7.495518, 2.921019, -1.015265, 0.4218463, -0.2820767, 0.5641895)
_series = Function("where", Function("lt", _size, 2), *(Polynomial(1 / _square, *c) for c in (_below_two, _above_two)))
_exponent = Function("neg", _square)
_decay = Function("exp", _exponent) * (1 / _size) * _series
_tail = tail @ Function("where", Function("lt", _exponent, Near(-88.72284)), 0, _decay)
_cephes_erfc = Function(
    "where",
    Function("lt", Function("abs", z @ _argument), 1),
    Function("sub", 1, z * Polynomial(_square, *_near_zero)),
    Function("where", Function("lt", z, 0), Function("sub", 2, _tail), tail),
)

# erfc(z) as JAX 0.12 spells it. It splits |z| into a coarse part, whose square is exact, and a rest.
_clamped = Function("min", _size, Near(10.5))
_coarse = coarse @ Function("sub", (clamped @ _clamped) + Near(49152), Near(49152))
_reciprocal = 1 / (clamped + 2)
_scaled_tail = scaled @ (
    _reciprocal
    * Polynomial(
        _reciprocal, -29.737734, 71.75746, -61.370052, 17.306908, -0.70904815, 3.217843, 1.9474115, 1.1293609, 0.5641759
    )
)
_rest = Function("neg", Function("sub", clamped, coarse) * (clamped + coarse))
_split_tail = tail @ (
    Function("exp", Function("neg", _coarse * coarse))
    * (_scaled_tail + scaled * (_rest * Polynomial(_rest, 0.16667373, 0.5000528, 1)))
)
_erfc = _cephes_erfc | Function("where", Function("lt", z @ _argument, 0), Function("sub", 2, _split_tail), tail)


@rule(Product(x, _erfc | Rounded(_erfc), 0.5))
def recognise_gelu_erfc(root: Value, x: Value, z: Value) -> Value | None:
    """0.5 * x * erfc(-x / sqrt(2)) is `gelu`, where erfc is the polynomials that XLA or JAX puts in its place."""
    return build.elementwise("gelu", x) if x.type == root.type and z.dtype == dtypes.FLOAT32 else None


RULES = (recognise_gelu, recognise_gelu_tanh, recognise_gelu_erfc)
