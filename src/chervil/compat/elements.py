"""ONNX's numbers and names for element types, without importing onnx."""

from typing import Any

import numpy as np

from chervil.compat.errors import InvalidCall
from chervil.ir import dtypes
from chervil.ir.dtypes import DType

# In the order of TensorProto.DataType.
_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16"),
    *("float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn"),
    *("float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"),
)
_SPELLINGS = {"float32": "float", "float64": "double", "object": "string"}
_SPELLINGS |= {
    name: name.partition("fn")[0] for name in ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu")
}


def number_of(dtype: DType) -> int:
    name = "object" if dtype.kind in "SU" else dtypes.name_of(dtype)
    if name not in _NAMES:
        raise InvalidCall(f"ONNX has no element type for {dtype}")
    return _NAMES.index(name)


def name_of(number: int) -> str:
    return _NAMES[number if 0 <= number < len(_NAMES) else 0]


def tensor_type(number: int) -> str:
    name = name_of(number)
    return f"tensor({_SPELLINGS.get(name, name).replace('_', '')})"


NUMBERS = {tensor_type(number): number for number in range(1, len(_NAMES))}


def memory_type(element_type: Any) -> DType:
    """The dtype of raw memory, from a NumPy type or an ONNX number."""
    number = element_type if isinstance(element_type, int) else number_of(np.dtype(element_type))
    name = _NAMES[number] if 0 <= number < len(_NAMES) else ""
    # ONNX Runtime packs elements of under a byte, and Chervil does not.
    if name not in dtypes.NAMES and not name.startswith("float8"):
        raise InvalidCall(f"memory cannot be given or allocated for a {tensor_type(number)}")
    return dtypes.from_name(name)
