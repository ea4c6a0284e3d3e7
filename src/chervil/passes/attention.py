"""Finds softmax and attention among the primitive operators that exporters write."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chervil.ir import build, composites, dtypes
from chervil.ir.graph import Value
from chervil.passes import patterns
from chervil.passes.constants import number_in
from chervil.passes.engine import rule
from chervil.passes.patterns import Function, Is, Once, Rounded, Splat, names

x, q, keys, v, dots, weights, guard, scaled = names("x q keys v dots weights guard scaled")
bias, second_bias, softmax = names("bias second_bias softmax")
axis, axes, masked, mask, fill = names("axis axes masked mask fill")
factor, divisor, key_factor, key_divisor = names("factor divisor key_factor key_divisor")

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
    """Scores that a `where` replaces by a negative number, and that `mask_as_bias` left, are an attention's mask."""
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


RULES = (recognise_softmax, recognise_attention, scale_in_attention)
# It waits until `mask_as_bias` has had its turn.
LATE_RULES = (recognise_masked_attention, scale_in_attention)
