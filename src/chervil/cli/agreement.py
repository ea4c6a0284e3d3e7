"""How far a result is from the expected one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from chervil.ir import dtypes
from chervil.ir.dtypes import Array, DType


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference as a share of the largest finite expected value."""

    name: str
    error: float
    tolerance: float
    detail: str

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance and self.error != math.inf


def compare(
    got: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float | None = None
) -> list[Difference]:
    differences = []
    for name, wanted in expected.items():
        error, detail = _measure(got[name], wanted) if name in got else (math.inf, "it is missing")
        differences.append(Difference(name, error, _usual(wanted.dtype) if tolerance is None else tolerance, detail))
    return differences


def largest_error(got: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    return max((difference.error for difference in compare(got, expected)), default=0.0)


def _usual(dtype: DType) -> float:
    return 0.0 if not dtypes.is_float(dtype) else 1e-4 if dtype.itemsize >= 4 else 1e-2


def _measure(got: Array, expected: Array) -> tuple[float, str]:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return math.inf, f"got {got.dtype.name}{list(got.shape)}, expected {expected.dtype.name}{list(expected.shape)}"
    a, b = got.ravel(), expected.ravel()
    wide = b.astype(np.float64)
    with np.errstate(all="ignore"):
        if dtypes.is_float(b.dtype):
            same = (a == b) | (np.isnan(a) & np.isnan(b))
            gaps = np.where(same, 0, np.abs(a.astype(np.float64) - wide))
            gaps[np.isnan(gaps)] = math.inf
        else:  # float64 would hide a small gap between large integers
            gaps = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    if not gaps.any():
        return 0.0, "identical"
    worst = int(gaps.argmax())
    place = [int(index) for index in np.unravel_index(worst, got.shape)]
    scale = float(np.abs(wide[np.isfinite(wide)]).max(initial=0)) or 1.0
    return float(gaps[worst]) / scale, f"at {place}: got {a[worst]!s}, expected {b[worst]!s}"
