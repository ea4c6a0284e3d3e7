"""DLPack, by the array API standard's protocol. NumPy makes and takes the capsules of host memory."""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from chervil.eager.protocol import Handler
from chervil.eager.views import View
from chervil.errors import InputError
from chervil.ir import dtypes
from chervil.ir.dtypes import Array, name_of

HOST = (1, 0)

_HOST_TYPES = (1, 3, 11)  # plain, and pinned by CUDA or ROCm
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_UNSIGNED = 1
# The codes of the types that NumPy lacks, which pass through it as unsigned integers.
_CODES = {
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


def device_of(handler: Handler) -> tuple[int, int]:
    """A device that shares its memory only through the host passes for the host."""
    return (handler.driver and handler.driver.dlpack_device) or HOST


def export(
    x: View, stream: Any, max_version: tuple[int, int] | None, dl_device: tuple[int, int] | None, copy: bool | None
) -> Any:
    """A tensor's own memory goes only into a versioned capsule, which can say that it is read-only."""
    own, is_versioned = device_of(x.handler), max_version is not None and max_version[0] >= 1
    wanted = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if wanted not in (own, HOST):
        raise BufferError(f"a tensor on {x.handler.name!r} cannot be exported to the DLPack device {wanted}")
    if wanted != HOST:
        assert x.handler.driver is not None
        shares = is_versioned and not copy and x.offset == 0 and x.is_row_major
        _expect_sharing(x, copy, shares or not x.size)
        array = x.handler.dense(x if shares or not x.size else x.handler.copy(x))
        return x.handler.driver.to_dlpack(array, stream, is_versioned)
    if stream is not None and own == HOST:
        raise BufferError(f"a tensor on {x.handler.name!r} is exported from the host, so stream must be None")
    name, is_versioned = name_of(x.dtype), is_versioned and _NUMPY_HAS_VERSIONS
    if dtypes.is_narrow(x.dtype) and name not in _CODES:
        raise BufferError(f"{name} takes a byte for each element here, unlike in DLPack; convert it with astype")
    # Some consumers abort the process on a negative stride.
    may_share = is_versioned and (copy is False or min(x.strides, default=0) >= 0)
    shared = x.handler.host_view(x) if may_share else None
    _expect_sharing(x, copy, shared is not None)
    host = x.handler.download(x) if shared is None else shared
    host = host.view(f"uint{8 * host.itemsize}") if name in _CODES else host
    capsule = host.__dlpack__(max_version=max_version, copy=copy) if is_versioned else host.__dlpack__()
    if name in _CODES:
        _type_code(capsule).value = _CODES[name]
    return capsule


def borrow(producer: Any, handler: Handler) -> View | Array:
    """A view if the handler's driver can read the producer's memory, else an array. The producer may change either."""
    device: tuple[int, ...] = HOST
    with suppress(AttributeError, *_REFUSALS):  # NumPy may still be able to read it
        device = tuple(map(int, producer.__dlpack_device__()))
    try:
        if handler.driver is not None and device == handler.driver.dlpack_device:
            return handler.adopt(handler.driver.from_dlpack(producer))
        return _on_host(producer, is_there=device[0] in _HOST_TYPES)
    except _REFUSALS as error:
        raise InputError(f"this {type(producer).__name__} cannot be read through DLPack: {error}") from None


def _on_host(producer: Any, is_there: bool) -> Array:
    if is_there and hasattr(producer, "__array__"):
        with suppress(TypeError):  # a type that NumPy lacks
            return np.asarray(producer)
    try:
        capsule = producer.__dlpack__(
            max_version=(1, 0) if _NUMPY_HAS_VERSIONS else None, **{} if is_there else {"dl_device": HOST}
        )
    except TypeError:  # a producer from before these arguments
        capsule = producer.__dlpack__()
    code = _type_code(capsule)
    name = next((name for name, known in _CODES.items() if known == code.value), None)
    if name:
        code.value = _UNSIGNED
    array = np.from_dlpack(_Exported(capsule))
    return array.view(dtypes.from_name(name)) if name else array


class _Exported:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **_: Any) -> Any:
        return self._capsule


def _type_code(capsule: Any) -> ctypes.c_uint8:
    if (name := _capsule_name(capsule)) not in _TENSOR_OFFSETS:
        raise BufferError(f"its capsule is named {name!r}")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + _CODE_OFFSET)


def _expect_sharing(x: View, copy: bool | None, shares: bool) -> None:
    if copy is False and not shares:
        raise BufferError(f"this tensor on {x.handler.name!r} can be exported only as a copy, and copy is False")
