"""Resize and GridSample. Coordinates are float32, as in ONNX Runtime, so ties fall the same way."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building.common import axes_of, expect_rank, picked, repeated, reshape_axis, widen
from chervil.formats.building.converters import optional
from chervil.formats.building.interpolation import as_float, interpolate, sample_grid, tap_weights, taps_around
from chervil.formats.building.region import Region
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes
from chervil.ir.build import add, at_most, both, clamp, div, elementwise, mul, sub, where
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, FLOAT64, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# A coordinate this near to the middle of two elements is a tie. Dividing by a rounded scale moves exact ones.
_TIE = 1e-6


@frozen
class _ResizedAxis:
    """How one axis is resized."""

    axis: int
    old: Dim
    new: Dim
    scale: Value
    crop: Sequence[Value]  # its start and its end, or nothing


@operator("Upsample")
def upsample(call: OnnxCall, x: Value, scales: Value | None = None) -> Value:
    return resize(call, x, scales or build.constant(call["scales"], FLOAT32))


@operator("Resize", note="Interpolated integers are truncated, as in ONNX Runtime, except with `cubic` or `antialias`.")
def resize(call: OnnxCall, x: Value, *others: Value | None) -> Value:
    mode = call.choice("mode", ("nearest", "linear", "bilinear", "cubic"))
    transform = call.choice("coordinate_transformation_mode", _TRANSFORMS, "asymmetric")
    roi, scales, sizes = (None, *others, None) if call.version < 11 else optional(others, 3)
    axes = _resized_axes(call, x, roi if transform == "tf_crop_and_resize" else None, scales, sizes)
    y = x if mode == "nearest" or dtypes.is_float(x.dtype) else build.cast(x, FLOAT32)
    y, insides = y if mode == "nearest" else widen(y), []
    for axis in axes:
        if axis.old == axis.new and not axis.crop and call.region.folder.static(axis.scale) == 1:
            continue
        source = _source(axis, transform, is_exact=mode == "nearest")
        if transform == "tf_half_pixel_for_nn" and call.region.folder.static(axis.scale) is None:
            source = where(build.equal(axis.scale, 1), build.cast(build.iota(axis.new), FLOAT32), source)
        if axis.crop:
            inside = both(at_most(0, source), at_most(source, axis.old - 1))
            insides.append(reshape_axis(inside, 0, axis.new, *[1] * (x.rank - 1 - axis.axis)))
        y = _nearest(call, y, axis, source, transform) if mode == "nearest" else _interpolated(call, y, axis, source)
    for inside in insides:
        y = where(inside, y, build.cast(build.constant(call["extrapolation_value"]), y.dtype))
    if not dtypes.is_float(x.dtype) and mode != "nearest" and (mode == "cubic" or call.get("antialias")):
        y = elementwise("round", y)
    return build.cast(y, x.dtype)


def _resized_axes(
    call: OnnxCall, x: Value, roi: Value | None, scales: Value | None, sizes: Value | None
) -> list[_ResizedAxis]:
    region, axes = call.region, axes_of(call.get("axes") or range(x.rank), x.rank)
    olds = [x.shape[axis] for axis in axes]
    scales, sizes, roi = (a if a and region.fixed(a.shape, "a length") != [0] else None for a in (scales, sizes, roi))
    if scales and not sizes:
        factors = _factors(region, build.cast(region.conform(scales, [len(axes)], "scales"), FLOAT32), axes, x.rank)
        news = [_scaled(region, old, factor) for old, factor in zip(olds, factors)]
    elif sizes and not scales:
        news = region.sizes(region.conform(sizes, [len(axes)], "sizes"), "sizes")
        factors = [_ratio(new, old) for old, new in zip(olds, news)]
        policy = call.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
        if policy != "stretch":
            factors = [reduce(build.minimum if policy == "not_larger" else build.maximum, factors)] * len(axes)
            news = [region.size(build.cast(add(mul(as_float(old), factors[0]), 0.5), INT64), "a size") for old in olds]
    else:
        raise ModelError("it needs either scales or sizes")
    roi = roi and build.reshape(build.cast(roi, FLOAT32), (2, len(axes)))
    crops = [[picked(picked(roi, 0, end), 0, i) for end in range(2)] if roi else [] for i in range(len(axes))]
    return list(map(_ResizedAxis, axes, olds, news, factors, crops))


def _factors(region: Region, scales: Value, axes: Sequence[int], rank: int) -> list[Value]:
    """A scalar for each axis. One that is 1 is a constant where it can be, since that axis then needs no work."""
    if (numbers := region.folder.static(scales)) is not None:
        expect(np.all((numbers > 0) & np.isfinite(numbers)), f"scales must be positive, not {numbers.tolist()}")
        return [build.constant(number) for number in numbers]
    if region.sources.observed is not None:
        region.prefer_signature([scales], "scales")
    factors = [picked(scales, 0, i) for i in range(len(axes))]
    known = [region.folder.symbolic(build.equal(factor, 1)) for factor in factors]
    ones = {i for i, is_one in enumerate(known) if is_one is not None and is_one.item() == 1}
    # The batch and the channels are hardly ever resized.
    outer = [i for i, axis in enumerate(axes) if axis < 2 < rank and known[i] is None]
    if outer and region.sources.observed is not None:
        bits = reduce(add, (where(build.equal(factors[i], 1), 0, build.constant(1 << k)) for k, i in enumerate(outer)))
        changed = region.choose(region.size(bits, "scales"), None, "which axes are scaled")
        ones |= {i for k, i in enumerate(outer) if not changed >> k & 1}
    return [as_float(1) if i in ones else factor for i, factor in enumerate(factors)]


def _scaled(region: Region, old: Dim, factor: Value) -> Dim:
    number, new = region.folder.static(factor), build.cast(mul(as_float(old), factor), INT64)
    if number is not None:
        return old * int(number) if float(number).is_integer() else region.size(new, "a size")
    is_valid = both(build.less(0, factor), build.less(factor, np.inf))
    new_size = region.size(where(is_valid, new, -1), "a size", signed=True)
    region.forbid(dims.less(new_size, 0), ModelError("scales must be positive"))
    return region.size(build.maximum(new, 0), "a size")


def _ratio(new: Dim, old: Dim) -> Value:
    whole = 1 if new == old else new // old
    return as_float(whole) if isinstance(whole, int) and whole * old == new else div(as_float(new), as_float(old))


def _source(axis: _ResizedAxis, transform: str, is_exact: bool) -> Value:
    """The coordinate in the input of each place in the output. With `is_exact`, its last bit matters."""
    place, is_single = build.cast(build.iota(axis.new), FLOAT32), at_most(as_float(axis.new), 1)
    last = as_float(axis.old - 1)
    if axis.crop:
        start, end = axis.crop
        spread = add(mul(start, last), div(mul(mul(place, sub(end, start)), last), axis.new - 1))
        return where(is_single, mul(mul(add(start, end), 0.5), last), spread)
    if transform in ("align_corners", "tf_crop_and_resize"):
        return where(is_single, 0, div(mul(place, last), axis.new - 1))
    if transform == "asymmetric":
        return div(place, axis.scale)
    if transform == "half_pixel_symmetric":
        offset = mul(mul(as_float(axis.old), 0.5), sub(1, div(axis.new, mul(axis.scale, axis.old))))
        # ONNX Runtime rounds this sum only once.
        offset, place, scale = (build.cast(x, FLOAT64 if is_exact else FLOAT32) for x in (offset, place, axis.scale))
        return build.cast(sub(add(offset, div(add(place, 0.5), scale)), 0.5), FLOAT32)
    centre = div(add(place, 0.5), axis.scale)
    source = centre if transform == "tf_half_pixel_for_nn" else sub(centre, 0.5)
    return where(is_single, 0, source) if transform == "pytorch_half_pixel" else source


def _nearest(call: OnnxCall, x: Value, axis: _ResizedAxis, source: Value, transform: str) -> Value:
    scale = call.region.folder.static(axis.scale)
    rounding = call.choice("nearest_mode", _ROUNDINGS, "floor")
    repeats = rounding == "floor" if transform == "asymmetric" else "round" in rounding and transform.endswith("pixel")
    if repeats and scale is not None and scale >= 1 and float(scale).is_integer() and axis.new == axis.old * int(scale):
        return repeated(x, axis.axis, int(scale))
    place = elementwise("ceil" if rounding == "ceil" else "floor", source)
    if rounding.startswith("round"):
        past_middle = sub(sub(source, place), 0.5)
        is_up = build.less(_TIE, past_middle) if rounding.endswith("floor") else at_most(-_TIE, past_middle)
        place = where(is_up, add(place, 1), place)
    elif call.version < 11:  # shrinking rounded up
        place = where(build.less(axis.scale, 1), elementwise("ceil", source), place)
    return build.gather(x, [clamp(build.cast(place, INT64), 0, axis.old - 1)], axis.axis)


def _interpolated(call: OnnxCall, x: Value, axis: _ResizedAxis, source: Value) -> Value:
    cubic = call.get("cubic_coeff_a", -0.75) if call["mode"] == "cubic" else None
    support = 1 if cubic is None else 2
    radius, filter_scale = _antialiasing(call.region, axis, support) if call.get("antialias") else (support, None)
    places, distances = taps_around(source, radius)
    weights = tap_weights(mul(distances, filter_scale) if filter_scale else distances, cubic)
    if call.get("exclude_outside"):
        weights = where(both(at_most(0, places), build.less(places, axis.old)), weights, 0)
    if call.get("exclude_outside") or filter_scale:
        total = build.reduce("add", weights, [1])
        weights = div(weights, where(build.equal(total, 0), 1, total))
    if not axis.crop and call.region.is_from_data(axis.new):
        # If the axis stays as it is, a tap of weight 0 must not bring in a NaN from another row or channel.
        stays = build.equal(axis.scale, 1)
        places = where(stays, build.cast(build.iota(axis.new, 0, 2), FLOAT32), places)
        weights = where(stays, 0.5 / support, weights)
    return interpolate(x, axis.axis, places, weights)


def _antialiasing(region: Region, axis: _ResizedAxis, support: int) -> tuple[Dim, Value | None]:
    """The radius of the filter in the input, and the factor on its distances, which is None for 1."""
    if (scale := region.folder.static(axis.scale)) is not None:
        return (math.ceil(support / float(scale)), axis.scale) if 0 < scale < 1 else (support, None)
    if region.sources.observed is not None:
        region.prefer_signature([axis.scale], "the scale")
    filter_scale = build.minimum(axis.scale, 1)
    radius = build.cast(elementwise("ceil", div(support, filter_scale)), INT64)
    # Only an empty result has a radius above that bound.
    return region.size(clamp(radius, support, support * (axis.old + 1)), "the radius of the filter"), filter_scale


@operator("GridSample")
def grid_sample(call: OnnxCall, x: Value, grid: Value) -> Value:
    expect_rank(x, 3)
    expect_rank(grid, x.rank, x.rank)
    mode = call.choice("mode", ("nearest", "linear", "cubic", "bilinear", "bicubic")).removeprefix("bi")
    padding, corners = call.choice("padding_mode", ("zeros", "border", "reflection")), call["align_corners"]
    return sample_grid(call.region, x, grid, mode, padding, corners)
