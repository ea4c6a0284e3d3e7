"""Reads other libraries' tensors by the array API's DLPack protocol. NumPy takes the capsules of host memory."""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import Data
from chervil.errors import InputError
from chervil.ir import dtypes
from chervil.ir.dtypes import Array

HOST = (1, 0)

_HOST_TYPES = (1, 3, 11)  # plain, and pinned by CUDA or ROCm
NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_UNSIGNED = 1
# The codes of the types that NumPy lacks, which pass through it as unsigned integers.
TYPE_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
# Where the type's code lies in a DLTensor, and where that starts in the structure that each kind of capsule holds.
_CODE_OFFSET = 20
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_REFUSALS = (BufferError, TypeError, ValueError, RuntimeError)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def borrow(producer: Any, reader: Device | None) -> Data:
    """The producer's own memory if `reader` can use it, else a host array. The producer may change either."""
    device: tuple[int, ...] = HOST
    with suppress(AttributeError, *_REFUSALS):  # NumPy may still be able to read it
        device = tuple(map(int, producer.__dlpack_device__()))
    try:
        if reader is not None and device == reader.dlpack_device:
            return reader.from_dlpack(producer)
        return _on_host(producer, is_there=device[0] in _HOST_TYPES)
    except _REFUSALS as error:
        raise InputError(f"this {type(producer).__name__} cannot be read through DLPack: {error}") from None


def _on_host(producer: Any, is_there: bool) -> Array:
    if is_there and hasattr(producer, "__array__"):
        with suppress(TypeError):  # a type that NumPy lacks
            return np.asarray(producer)
    try:
        capsule = producer.__dlpack__(
            max_version=(1, 0) if NUMPY_HAS_VERSIONS else None, **{} if is_there else {"dl_device": HOST}
        )
    except TypeError:  # a producer from before these arguments
        capsule = producer.__dlpack__()
    code = type_code(capsule)
    name = next((name for name, known in TYPE_CODES.items() if known == code.value), None)
    if name:
        code.value = _UNSIGNED
    array = np.from_dlpack(_Exported(capsule))
    return array.view(dtypes.from_name(name)) if name else array


class _Exported:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **_: Any) -> Any:
        return self._capsule


def type_code(capsule: Any) -> ctypes.c_uint8:
    if (name := _capsule_name(capsule)) not in _TENSOR_OFFSETS:
        raise BufferError(f"its capsule is named {name!r}")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + _CODE_OFFSET)
