"""Calls of the host functions that several formats have operators for."""

from collections.abc import Sequence

from chervil.formats.building.region import Region
from chervil.ir import build, dtypes
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, FLOAT64, DType
from chervil.ir.graph import Value


def fourier_transform(region: Region, x: Value, axis: int, length: Dim, inverse: bool, onesided: bool) -> Value:
    """Along an axis, cropped or padded to `length`. The last axis holds the real part and then any imaginary one."""
    region.require(1, "at_most", length, "the length of a Fourier transform")
    signal = build.move_axis(x, axis, -2)
    tail = (length, 1) if onesided and inverse else (length // 2 + 1 if onesided else length, 2)
    operands, result = [signal, build.sizes([length], ())], (x.dtype, (*signal.shape[:-2], *tail))
    (y,) = region.host("fourier", operands, [result], inverse=inverse, halved=onesided)
    return build.move_axis(y, x.rank - 2, axis)


def random_numbers(
    region: Region, distribution: str, shape: Sequence[Dim], like: DType, seed: float | None = None
) -> Value:
    """A standard "uniform" or "normal" sample, in float64 if `like` is that and otherwise in float32."""
    dtype = FLOAT64 if like == FLOAT64 else FLOAT32
    options = {"distribution": distribution, "dtype": dtype.name, "seed": seed}
    (sample,) = region.host("random", [build.sizes(shape)], [(dtype, shape)], (), **options)
    if distribution == "uniform" and like != dtype == dtypes.compute_type(like):
        return build.minimum(sample, 1 - float(dtypes.float_info(like).epsneg))  # or it could round up to 1
    return sample
