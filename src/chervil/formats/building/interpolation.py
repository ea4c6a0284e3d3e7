"""Linear and cubic interpolation, along an axis or at the points of a grid."""

from functools import reduce

from chervil.formats.building.common import picked, reshape_axis, widen
from chervil.formats.building.region import Region
from chervil.ir import build, dims, dtypes
from chervil.ir.build import absolute, add, at_most, both, clamp, elementwise, mul, sub, where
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
    return reshape_axis(build.reduce("add", mul(near, weights), [axis + 1]), axis + 1)


def sample_grid(region: Region, x: Value, grid: Value, mode: str, padding: str, corners: bool) -> Value:
    """`mode` is "nearest", "linear" or "cubic", and `padding` is "zeros", "border" or "reflection"."""
    count, dtype = x.rank - 2, x.dtype
    grid = region.conform(widen(grid), (x.shape[0], *grid.shape[1:-1], count), "the grid")
    x = x if mode == "nearest" else widen(x) if dtypes.is_float(dtype) else build.cast(x, grid.dtype)

    # The axes are the batch, the output's space, the taps of each axis of the input's space, and the channels.
    indices, factors, insides = [build.iota(x.shape[0], 0, 1 + 2 * count)], [], []
    for i, size in enumerate(x.shape[2:]):
        unit = add(picked(grid, grid.rank - 1, count - 1 - i), 1)
        source = mul(mul(unit, 0.5), size - 1) if corners else mul(sub(mul(unit, size), 1), 0.5)
        if mode != "cubic":
            source = _apply_padding(source, size, padding, corners)
        if mode == "nearest":
            places = build.reshape(elementwise("round", source), (*source.shape, 1))
        else:
            places, distances = taps_around(source, 2 if mode == "cubic" else 1)
        spread = [places.shape[-1] if j == i else 1 for j in range(count)]
        if mode != "nearest":
            factors.append(
                reshape_axis(tap_weights(distances, -0.75 if mode == "cubic" else None), 1 + count, *spread, 1)
            )
        places = reshape_axis(
            _apply_padding(places, size, padding, corners) if mode == "cubic" else places, 1 + count, *spread
        )
        indices.append(clamp(build.cast(places, INT64), 0, size - 1))
        insides.append(both(at_most(0, places), build.less(places, size)))
    y = build.gather(build.move_axis(x, 1, -1), indices)
    if padding == "zeros":
        inside = reduce(both, insides)
        y = where(build.reshape(inside, (*inside.shape, 1)), y, 0)
    if factors:
        y = build.reduce("add", mul(y, build.cast(reduce(mul, factors), y.dtype)), range(1 + count, 1 + 2 * count))
    return build.cast(build.move_axis(build.reshape(y, (*grid.shape[:-1], x.shape[1])), -1, 1), dtype)


def _apply_padding(source: Value, size: Dim, padding: str, corners: bool) -> Value:
    """Bring coordinates inside the image, unless what lies outside is zero."""
    if padding == "reflection":
        low, period = (0, dims.maximum(2 * (size - 1), 1)) if corners else (-0.5, 2 * size)
        distance = elementwise("rem", absolute(sub(source, low)), period)
        source = add(build.minimum(distance, sub(period, distance)), low)
    return source if padding == "zeros" else clamp(source, 0, size - 1)
