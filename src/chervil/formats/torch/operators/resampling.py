"""Upsampling and grid sampling. Coordinates are computed as PyTorch does, so that ties fall the same way."""

from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building.common import repeated
from chervil.formats.building.interpolation import interpolate, sample_grid, tap_weights, taps_around
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.registry import AtenCall, lifted, operator
from chervil.ir import build, dims, dtypes
from chervil.ir.build import add, clamp, div, mul, sub
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from chervil.ir.graph import Value

_NEAREST = [f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_INTERPOLATING = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]


def _step(old: Dim, new: Dim, factor: Number | None, dtype: DType) -> Value:
    """The distance in the input between two outputs."""
    if isinstance(factor, int | float) and factor > 0:
        return lifted(1 / factor, dtype)
    if isinstance(factor, Value):
        return build.cast(div(1, factor), dtype)
    return div(lifted(old, dtype), lifted(new, dtype))


@operator(*_NEAREST, *_INTERPOLATING, "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
def upsample(
    call: AtenCall,
    x: Value,
    output_size: Sequence[Dim] | None,
    align_corners: bool = False,
    scale_factors: Sequence[Number] | None = None,
    **scales: Number | None,
) -> Value:
    names = ["scales"] if x.rank == 3 else ["scales_d", "scales_h", "scales_w"][5 - x.rank :]
    factors: Sequence[Number | None] = scale_factors or [*map(scales.get, names)]
    if call.op not in _NEAREST and not dtypes.is_float(x.dtype):
        raise UnsupportedError("interpolating integers is not supported")
    for axis, new, factor in reversed(list(zip(range(2, x.rank), call.shape[2:], factors))):
        if call.op in _NEAREST:
            x = _nearest(x, axis, new, factor, "exact" in call.op)
        elif x.shape[axis] != new or (factor not in (None, 1) and "cubic" in call.op and "aa" not in call.op):
            x = _interpolated(call, call.lift(x), axis, new, factor, align_corners)
    return x


def _nearest(x: Value, axis: int, new: Dim, factor: Number | None, is_centred: bool) -> Value:
    old = x.shape[axis]
    times = new // old
    # For other multiples, the rounded step can fall short of a boundary.
    if isinstance(times, int) and times * old == new and times.bit_count() == 1 and factor in (None, times):
        return repeated(x, axis, times)
    place = add(build.cast(build.iota(new), FLOAT32), 0.5 * is_centred)
    source = build.cast(mul(place, _step(old, new, factor, FLOAT32)), INT64)
    return build.gather(x, [clamp(source, 0, old - 1)], axis)


def _interpolated(call: AtenCall, x: Value, axis: int, new: Dim, factor: Number | None, corners: bool) -> Value:
    old, dtype, is_cubic = x.shape[axis], FLOAT64 if x.dtype == FLOAT64 else FLOAT32, "cubic" in call.op
    step = _step(old - 1, dims.maximum(new - 1, 1), None, dtype) if corners else _step(old, new, factor, dtype)
    step = mul(step, dims.minimum(new - 1, 1)) if corners else step
    place, support = build.cast(build.iota(new), dtype), 1 + is_cubic
    if not call.op.endswith("_aa"):
        source = mul(place, step) if corners else sub(mul(add(place, 0.5), step), 0.5)
        places, distances = taps_around(source if is_cubic else build.maximum(source, 0), support)
        return interpolate(x, axis, places, tap_weights(distances, -0.75 if is_cubic else None))
    width = build.maximum(step, 1)
    radius = call.region.size(build.cast(build.elementwise("ceil", mul(width, support)), INT64), "the filter's radius")
    places, distances = taps_around(sub(mul(add(place, 0.5), step), 0.5), radius)
    weights = tap_weights(div(distances, width), -0.5 if is_cubic else None)
    weights = build.where(build.both(build.at_most(0, places), build.less(places, old)), weights, 0)
    return interpolate(x, axis, places, div(weights, build.reduce("add", weights, [1])))


@operator("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(
    call: AtenCall, x: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    mode, padding = ("linear", "nearest", "cubic")[interpolation_mode], ("zeros", "border", "reflection")[padding_mode]
    return sample_grid(call.region, x, grid, mode, padding, align_corners)
