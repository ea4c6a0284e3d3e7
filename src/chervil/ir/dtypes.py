"""Element types. They are NumPy dtypes, with ml_dtypes for those that NumPy lacks."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
OBJECT: DType = np.dtype(object)  # strings, sequences and optionals

_FLOATS = ("float16", "bfloat16", "float32", "float64")
NAMES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), *_FLOATS)
# These take a byte each. They are only moved and cast: arithmetic needs a cast first.
NARROW_NAMES = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4)),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
)


def from_name(name: str) -> DType:
    spelling: Any = name
    if name == "bfloat16" or name in NARROW_NAMES:
        import ml_dtypes

        spelling = getattr(ml_dtypes, name)
    elif name not in (*NAMES, "object"):
        raise ValueError(f"unknown element type {name!r}")
    dtype: DType = np.dtype(spelling)
    return dtype


@cache
def name_of(dtype: DType) -> str:
    """NumPy works `dtype.name` out anew each time, slowly."""
    return dtype.name


@cache
def is_float(dtype: DType) -> bool:
    return name_of(dtype) in _FLOATS


def is_16_bit_float(dtype: DType) -> bool:
    return name_of(dtype) in _FLOATS[:2]


@cache
def is_narrow(dtype: DType) -> bool:
    return name_of(dtype) in NARROW_NAMES


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_code(dtype: DType) -> bool:
    """Whether this is an integer type of at most 8 bits, as quantised tensors have."""
    return dtype.itemsize == 1 and is_integer(compute_type(dtype))


@cache
def compute_type(dtype: DType) -> DType:
    """The type in which arithmetic on stored values of `dtype` is done."""
    if is_narrow(dtype) and "int" in name_of(dtype):
        return from_name(name_of(dtype)[:-1] + "8")
    return FLOAT32 if is_narrow(dtype) or (is_float(dtype) and dtype.itemsize < 4) else dtype


def bits_of(dtype: DType) -> int:
    """Of an integer type."""
    return int(name_of(dtype).partition("int")[2])


def integer_range(dtype: DType) -> tuple[int, int]:
    """The minimum and the maximum of an integer type, or of bool."""
    bits = 1 if dtype == BOOL else bits_of(dtype)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if name_of(dtype).startswith("int") else (0, 2**bits - 1)


def float_info(dtype: DType) -> "np.finfo[Any]":
    if dtype.type in (np.float16, np.float32, np.float64):
        return np.finfo(dtype)
    import ml_dtypes  # it is slow to import

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def finite_range(dtype: DType) -> tuple[float, float]:
    if "int" in name_of(dtype):
        low, high = integer_range(dtype)
        return float(low), float(high)
    info = float_info(dtype)
    return float(info.min), float(info.max)


def identity_of(function: str, dtype: DType) -> float:
    """The result of reducing nothing with "add", "mul", "min" or "max"."""
    if function in ("add", "mul"):
        return int(function == "mul")
    if is_float(dtype):
        return -np.inf if function == "max" else np.inf
    if dtype == BOOL:
        return function == "min"
    return int(np.iinfo(dtype).min if function == "max" else np.iinfo(dtype).max)
