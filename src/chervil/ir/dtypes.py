"""Element types. They are NumPy dtypes, with ml_dtypes for those that NumPy lacks."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_FLOATS = ("float16", "bfloat16", "float32", "float64")
NAMES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), *_FLOATS)


def from_name(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    if name not in NAMES:
        raise ValueError(f"unknown element type {name!r}")
    dtype: DType = np.dtype(name)
    return dtype


@cache
def name_of(dtype: DType) -> str:
    """NumPy works `dtype.name` out anew each time, slowly."""
    return dtype.name


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name in _FLOATS)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def compute_type(dtype: DType) -> DType:
    """The type in which arithmetic on stored values of `dtype` is done."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def identity_of(function: str, dtype: DType) -> float:
    """The result of reducing nothing with "add", "mul", "min" or "max"."""
    if function in ("add", "mul"):
        return int(function == "mul")
    if is_float(dtype):
        return -np.inf if function == "max" else np.inf
    if dtype == BOOL:
        return function == "min"
    return int(np.iinfo(dtype).min if function == "max" else np.iinfo(dtype).max)
