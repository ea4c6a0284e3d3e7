"""Finds GELU, normalisation, softmax and attention among the primitive operators that exporters write."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from chervil.ir import build, composites, dtypes, ops
from chervil.ir.graph import Value
from chervil.passes import patterns
from chervil.passes.constants import number_in
from chervil.passes.engine import rule
from chervil.passes.patterns import Function, Is, Near, Once, Operand, Pattern, Splat, names

x, q, keys, v, dots, weights, guard, scaled = names("x q keys v dots weights guard scaled")
bias, second_bias, softmax = names("bias second_bias softmax")
axis, axes, count, share, epsilon, centred = names("axis axes count share epsilon centred")
z, tail, inverse, scale, masked, mask, fill = names("z tail inverse scale masked mask fill")
rounded, wide, clamped, coarse = names("rounded wide clamped coarse")
factor, divisor, key_factor, key_divisor = names("factor divisor key_factor key_divisor")


def Product(a: Pattern, b: Pattern, c: Operand) -> Pattern:
    """Three factors, grouped in any way."""
    return (a * b) * c | (a * c) * b | (b * c) * a


def Mean(of: Pattern) -> Pattern:
    """The rule must ask `_is_mean` whether the sum is divided by the right number."""
    total = patterns.Reduce(of, Is("add"), axes)
    return total / count | total * Splat(share)


def Rounded(of: Pattern) -> Pattern:
    """The model casts the value to 16 bits. The rule must be sure that it does not overflow there."""
    return patterns.Upcast(patterns.Cast(of))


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


_variance = Mean(x * x) + Splat(epsilon) | Mean(x * x)  # in float16, an epsilon of 1e-12 is 0
_spread = Function("sqrt", _variance) | _variance**0.5
_inverse = 1 / _spread | _variance**-0.5


@rule(x / _spread | x * (_inverse | rounded @ Rounded(_inverse)))
def recognise_rms_norm(
    root: Value,
    x: Value,
    axes: tuple[int, ...],
    epsilon: float = 0.0,
    count: Value | None = None,
    share: float | None = None,
    rounded: Value | None = None,
) -> Value | None:
    """x / sqrt(mean(x * x) + epsilon) along one axis is `Normalize`."""
    min_epsilon = 2**-30 if rounded else 0  # with less, the reciprocal may overflow float16
    if x.type != root.type or not _is_mean(x, axes, count, share) or not min_epsilon <= epsilon < math.inf:
        return None
    return build.apply(composites.Normalize(axes[0], epsilon, centred=False), x)


@rule(patterns.Normalize(x - Mean(x), axis, epsilon, centred))
def recognise_layer_norm(
    root: Value,
    x: Value,
    axes: tuple[int, ...],
    axis: int,
    epsilon: float,
    centred: bool,
    count: Value | None = None,
    share: float | None = None,
) -> Value | None:
    """An RMS normalisation of x - mean(x) is a centred one of x."""
    if x.type != root.type or centred or axes != (axis,) or not _is_mean(x, axes, count, share):
        return None
    return build.apply(composites.Normalize(axis, epsilon), x)


@rule(patterns.Cast(Once(wide @ patterns.Normalize(patterns.Cast(x), axis, epsilon))))
def normalize_in_float32(root: Value, wide: Value, x: Value, epsilon: float) -> Value | None:
    """A normalisation that is cast up to float64 and down to 16 bits, as PyTorch exports one, is done in float32."""
    fits = dtypes.compute_type(x.dtype) == dtypes.FLOAT32 and epsilon >= 2**-100
    if wide.dtype != dtypes.FLOAT64 or not dtypes.is_16_bit_float(root.dtype) or not fits:
        return None
    return build.cast(build.apply(wide.op, build.cast(x, dtypes.FLOAT32)), root.dtype)


_moments = Mean(x * x) - Mean(x) * Mean(x)
_fast_spread = Function("sqrt", (Function("max", _moments, 0) | _moments) + Splat(epsilon))


@rule((x - Mean(x)) / _fast_spread | (x - Mean(x)) * (1 / _fast_spread))
def recognise_moments_norm(
    root: Value, x: Value, axes: tuple[int, ...], epsilon: float, count: Value | None = None, share: float | None = None
) -> Value | None:
    """A layer normalisation whose variance is mean(x * x) - mean(x) ** 2 is `Normalize` too."""
    if x.type != root.type or not _is_mean(x, axes, count, share) or not 0 <= epsilon < math.inf:
        return None
    return build.apply(composites.Normalize(axes[0], epsilon), x)


@rule(centred * Once(scaled @ (inverse @ (1 / (_spread | _fast_spread)) * scale)))
def normalize_before_scale(root: Value, centred: Value, scaled: Value, inverse: Value, scale: Value) -> Value | None:
    """y * (1 / spread * scale) is y * (1 / spread) * scale, where the scale varies along the normalised axis."""
    is_outer = centred.shape == root.shape and scaled.shape != inverse.shape
    return build.mul(build.mul(centred, inverse), scale) if is_outer else None


_exponentials = Function("exp", x - patterns.Reduce(x, Is("max"), axes))
_total = patterns.Reduce(_exponentials, Is("add"), axes)


@rule(_exponentials / (_total | Rounded(_total)))
def recognise_softmax(x: Value, axes: tuple[int, ...]) -> Value | None:
    """exp(x - max(x)) over its sum is `Softmax`. Without the maximum it is not, since exp may overflow."""
    return build.apply(composites.Softmax(axes[0]), x) if len(axes) == 1 else None


_keys = keys * Splat(key_factor) | keys / Splat(key_divisor) | keys
_dots = Once(dots @ patterns.MatMul(q, _keys))
_scores = Once(_dots * Splat(factor) | _dots / Splat(divisor)) | _dots
_biased = Once(_scores + bias)
_softmax = softmax @ patterns.Softmax(_biased | Once(_biased + second_bias) | _scores, axis)
_weights = weights @ (_softmax | patterns.Cast(Once(_softmax)))
_guarded = guard @ Function("where", Function("not", Function("eq", weights, weights)), 0, Once(_weights, readers=2))


@rule(
    patterns.MatMul(
        Once(_softmax | _guarded | patterns.Upcast(Once(_weights | _guarded | patterns.Cast(Once(_guarded))))), v
    )
)
def recognise_attention(
    root: Value,
    q: Value,
    keys: Value,
    v: Value,
    dots: Value,
    softmax: Value,
    axis: int,
    factor: float = 1,
    divisor: float = 1,
    key_factor: float = 1,
    key_divisor: float = 1,
    bias: Value | None = None,
    second_bias: Value | None = None,
    weights: Value | None = None,
    guard: Value | None = None,
    masks: bool = False,
) -> Value | None:
    """softmax(q @ keys * scale + bias) @ v is `Attention`, with or without a guard that turns NaN weights to 0."""
    widened = root.node.inputs[0].shape != dots.shape or keys.shape != dots.node.inputs[1].shape
    if widened or axis != softmax.rank - 1:
        return None
    if dots.dtype != root.dtype or (weights and not dtypes.is_float(weights.dtype)):
        return None
    if not all(map(_is_scale, (factor, divisor, key_factor, key_divisor))):
        return None
    if root.shape[:-2] != dots.shape[:-2]:
        return None  # Each set of weights serves several sets of values.
    operands = [build.broadcast(y, root.shape[:-2] + y.shape[-2:]) for y in (q, build.move_axis(keys, -1, -2), v)]
    attention = composites.Attention(factor * key_factor / (divisor * key_divisor), guard is not None, masks)
    biases = [y for y in (bias, second_bias) if y]
    return build.apply(attention, *operands, *([build.add(*biases)] if second_bias else biases))


_masked = masked @ (Function("where", mask, _scores, Splat(fill)) | Function("where", mask, Splat(fill), _scores))
_masked_softmax = Once(softmax @ patterns.Softmax(Once(_masked), axis))


@rule(patterns.MatMul(_masked_softmax | Once(Rounded(_masked_softmax)), v))
def recognise_masked_attention(masked: Value, mask: Value, fill: float, parts: Mapping[str, Any]) -> Value | None:
    """So is one whose scores a `where` replaces by a negative number, where `mask_as_bias` cannot add it instead."""
    if not fill < 0:
        return None
    choices = (x if number_in(x) is not None else build.scalar(0, x.dtype) for x in masked.node.inputs[1:])
    return recognise_attention.replaced({**parts, "bias": build.where(mask, *choices), "masks": True})


_scaled = scaled @ (x * Splat(factor) | x / Splat(divisor))


@rule(patterns.Attention(_scaled, keys) | patterns.Attention(q, _scaled))
def scale_in_attention(root: Value, scaled: Value, x: Value, factor: float = 1, divisor: float = 1) -> Value | None:
    """A constant factor or divisor of the queries or the keys joins the attention's scale."""
    assert isinstance(root.op, composites.Attention)
    if x.type != scaled.type or not (_is_scale(factor) and _is_scale(divisor)):
        return None
    operands = list(root.node.inputs)
    operands[operands.index(scaled)] = x
    scale = root.op.scale * factor / divisor
    return build.apply(replace(root.op, scale=scale), *operands) if _is_scale(scale) else None


def _is_scale(number: float) -> bool:
    """Whether a factor is so moderate that applying it earlier or later changes only the rounding."""
    return 2**-20 <= number <= 2**20


def _is_mean(x: Value, axes: tuple[int, ...], count: Value | None, share: float | None) -> bool:
    if len(axes) != 1 or not dtypes.is_float(x.dtype):
        return False
    size = x.shape[axes[0]]
    if count is None:
        return isinstance(size, int) and size > 0 and share == float(x.dtype.type(1 / size))
    if isinstance(count.op, ops.Cast) and isinstance(sizes := count.node.inputs[0].op, ops.Sizes):
        return sizes.elements == (size,)
    return number_in(count) == size


RULES = (
    *(recognise_gelu, recognise_gelu_tanh, recognise_gelu_erfc),
    *(recognise_rms_norm, recognise_layer_norm, normalize_in_float32, recognise_moments_norm, normalize_before_scale),
    *(recognise_softmax, recognise_attention, scale_in_attention),
)
# It waits until `mask_as_bias` has had its turn.
LATE_RULES = (recognise_masked_attention, scale_in_attention)
