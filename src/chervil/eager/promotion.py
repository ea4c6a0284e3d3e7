"""The type in which an operator works: NumPy's choice, except that only a float64 operand leads to float64."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from chervil.errors import InputError, UnsupportedError
from chervil.ir import dtypes
from chervil.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, name_of

# A number has only a kind, which is its Python class.
Kind: TypeAlias = DType | type

FLOAT_FUNCTIONS = ("div", "exp", "log", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos", "mean", "softmax")
_BITWISE = ("and", "or", "xor", "not", "shl", "shr")
_WIDEN_BOOLS = ("floordiv", "mod", "pow", "shl", "shr")
_REFUSE_BOOLS = ("sub", "neg", "matmul")


def checked_dtype(dtype: Any) -> DType:
    """In the machine's byte order. Python's `float` means float32, as its values do."""
    try:
        name = dtype if isinstance(dtype, str) and dtype in (*dtypes.NAMES, *dtypes.NARROW_NAMES) else None
        name = name or name_of(FLOAT32 if dtype is float else np.dtype(dtype).newbyteorder("="))
    except (TypeError, ValueError):
        name = None
    if name is None or dtype is None:
        raise InputError(f"{dtype!r:.80} is not an element type")
    if name not in dtypes.NAMES and name not in dtypes.NARROW_NAMES:
        raise UnsupportedError(f"a tensor holds bools, integers or floats, not {name}")
    return dtypes.from_name(name)


@cache
def working_type(function: str, *kinds: Kind) -> DType:
    """The type to which the operands are cast."""
    dtype = _common([kind for kind in kinds if isinstance(kind, np.dtype)], function)
    if any(kind is float for kind in kinds) or function in FLOAT_FUNCTIONS:
        dtype = dtype if dtypes.is_float(dtype) else FLOAT32
    elif dtype == BOOL and any(kind is int for kind in kinds):
        dtype = INT64
    if (function in _BITWISE and dtypes.is_float(dtype)) or (function in _REFUSE_BOOLS and dtype == BOOL):
        raise InputError(f"{function!r} does not take {name_of(dtype)}; convert the operands with astype")
    if function == "sum" and not dtypes.is_float(dtype):
        return np.dtype(np.uint64) if dtype.kind == "u" else INT64
    return np.dtype(np.int8) if dtype == BOOL and function in _WIDEN_BOOLS else dtype


def _common(types: Sequence[DType], function: str) -> DType:
    if narrow := [dtype for dtype in types if dtypes.is_narrow(dtype)]:
        raise InputError(f"{function!r} does not take {name_of(narrow[0])}; convert the operands with astype")
    if floats := {dtype for dtype in types if dtypes.is_float(dtype)}:
        if len(floats) == 1 and all(dtype in floats or dtype.itemsize == 1 for dtype in types):
            return floats.pop()
        return FLOAT64 if FLOAT64 in floats else FLOAT32
    dtype = np.result_type(BOOL, *types)
    if dtype == FLOAT64:
        raise InputError(f"no integer type holds both {' and '.join(map(name_of, types))}; convert one with astype")
    return dtype
