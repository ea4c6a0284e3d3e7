"""How far a result is from the expected one."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from chervil.cli.results import flattened
from chervil.errors import listed
from chervil.frozen import frozen
from chervil.ir import dtypes
from chervil.ir.dtypes import Array
from chervil.ir.scalars import widened

# A GPU's division, roots and other functions need not be rounded correctly.
GPU_TOLERANCE = 1e-3


@frozen
class Difference:
    """`error` is the largest difference as a share of the largest finite expected value."""

    name: str
    error: float
    tolerance: float
    detail: str

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance and self.error != math.inf

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "agrees": self.agrees} | asdict(self)


def compare(
    got: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float | None = None, on_gpu: bool = False
) -> list[Difference]:
    """One for each expected output. That of a sequence is its worst element's."""
    differences = []
    for name, value in expected.items():
        ours, theirs = dict(flattened({name: got[name]} if name in got else {})), dict(flattened({name: value}))
        if ours.keys() != theirs.keys():
            found = [Difference(name, math.inf, 0, f"got {listed(ours, 3) or 'nothing'}, expected {listed(theirs, 3)}")]
        else:
            found = [_difference(name, ours[key], theirs[key], tolerance, on_gpu) for key in theirs]
        differences.append(max(found, key=lambda x: (not x.agrees, x.error)))
    return differences


def max_error(got: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    return max((difference.error for difference in compare(got, expected)), default=0.0)


def _difference(
    name: str, got: Array | None, expected: Array | None, tolerance: float | None, on_gpu: bool
) -> Difference:
    if tolerance is None and expected is not None and dtypes.is_float(expected.dtype):
        tolerance = 1e-4 if expected.dtype.itemsize >= 4 else 1e-2
        if on_gpu and expected.dtype == dtypes.FLOAT32:
            tolerance = GPU_TOLERANCE
    types = ["nothing" if x is None else f"{x.dtype.name}{list(x.shape)}" for x in (got, expected)]
    if types[0] != types[1]:
        return Difference(name, math.inf, tolerance or 0, f"got {types[0]}, expected {types[1]}")
    error, detail = (0.0, "identical") if got is None or expected is None else _measure(got, expected)
    return Difference(name, error, tolerance or 0, detail)


def _measure(got: Array, expected: Array) -> tuple[float, str]:
    a, b = widened(got.ravel()), widened(expected.ravel())
    with np.errstate(all="ignore"):
        if b.dtype == dtypes.OBJECT:
            gaps = np.where(a == b, 0, math.inf)
        elif dtypes.is_float(b.dtype):
            gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a.astype(np.float64) - b))
            gaps[np.isnan(gaps)] = math.inf
        else:  # float64 would hide a small gap between large integers
            gaps = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    if not gaps.any():
        return 0.0, "identical"
    worst = int(gaps.argmax())
    place = [int(index) for index in np.unravel_index(worst, got.shape)]
    scale = 1 if b.dtype == dtypes.OBJECT else np.abs(b[np.isfinite(b)].astype(np.float64)).max(initial=0)
    return float(gaps[worst] / (scale or 1)), f"at {place}: got {a[worst]!s}, expected {b[worst]!s}"
