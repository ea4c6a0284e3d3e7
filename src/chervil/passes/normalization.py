"""Finds layer and RMS normalisation among the primitive operators that exporters write."""

import math

from chervil.ir import build, composites, dtypes, ops
from chervil.ir.graph import Value
from chervil.passes import patterns
from chervil.passes.constants import number_in
from chervil.passes.engine import rule
from chervil.passes.patterns import Function, Is, Once, Pattern, Rounded, Splat, names

x, scaled, inverse, scale, rounded, wide = names("x scaled inverse scale rounded wide")
axis, axes, count, share, epsilon, centred = names("axis axes count share epsilon centred")


def Mean(of: Pattern) -> Pattern:
    """The rule must ask `_is_mean` whether the sum is divided by the right number."""
    total = patterns.Reduce(of, Is("add"), axes)
    return total / count | total * Splat(share)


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


def _is_mean(x: Value, axes: tuple[int, ...], count: Value | None, share: float | None) -> bool:
    if len(axes) != 1 or not dtypes.is_float(x.dtype):
        return False
    size = x.shape[axes[0]]
    if count is None:
        return isinstance(size, int) and size > 0 and share == float(x.dtype.type(1 / size))
    if isinstance(count.op, ops.Cast) and isinstance(sizes := count.node.inputs[0].op, ops.Sizes):
        return sizes.elements == (size,)
    return number_in(count) == size


RULES = (recognise_rms_norm, recognise_layer_norm, normalize_in_float32, recognise_moments_norm, normalize_before_scale)
