"""Linear and cubic interpolation."""

from chervil.formats.building.common import resized
from chervil.ir import build
from chervil.ir.build import absolute, add, at_most, clamp, elementwise, mul, sub, where
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT64
from chervil.ir.graph import Value


def as_float(size: Dim) -> Value:
    return build.scalar(size, FLOAT32)


def taps_around(source: Value, radius: Dim) -> tuple[Value, Value]:
    """On a new last axis, the integer positions around each coordinate, and their distances from it."""
    source = build.reshape(source, (*source.shape, 1))
    places = add(elementwise("floor", source), build.cast(sub(build.iota(2 * radius), radius - 1), source.dtype))
    return places, absolute(sub(places, source))


def tap_weights(distance: Value, cubic: float | None) -> Value:
    """Linear, or cubic with this coefficient."""
    if cubic is None:
        return build.maximum(sub(1, distance), 0)
    near = add(mul(mul(sub(mul(distance, cubic + 2), cubic + 3), distance), distance), 1)
    far = mul(sub(mul(add(mul(sub(distance, 5), distance), 8), distance), 4), cubic)
    return where(at_most(distance, 1), near, where(build.less(distance, 2), far, 0))


def interpolate(x: Value, axis: int, places: Value, weights: Value) -> Value:
    """The weighted sum of each row of taps along the axis. Taps outside the tensor are clamped to its edge."""
    near = build.gather(x, [clamp(build.cast(places, INT64), 0, x.shape[axis] - 1)], axis)
    weights = build.reshape(build.cast(weights, x.dtype), (*weights.shape, *[1] * (x.rank - 1 - axis)))
    return resized(build.reduce("add", mul(near, weights), [axis + 1]), axis + 1)
