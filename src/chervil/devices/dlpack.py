"""DLPack's capsules, of version 1 and of the form before it, and how CUDA memory is lent and borrowed in them."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from chervil.frozen import frozen
from chervil.ir import dtypes
from chervil.ir.dtypes import DType
from chervil.ir.strides import row_major

CUDA = 2  # the device type
HOST = (1, 0)  # the device type and number of the CPU's memory
NO_WAIT = -1  # as a stream, it asks the producer not to synchronise
_VERSION = (1, 1)
_READ_ONLY = 1  # a flag; the older form cannot say it
# Each type's code and bits. Those below a byte are missing: DLPack packs them, and Chervil does not.
_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    **{f"float8_{x}": (code, 8) for code, x in enumerate(("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), 10)},
}
# The codes of the types that NumPy lacks, which pass through it as unsigned integers.
TYPE_CODES = {name: code for name, (code, _) in _TYPES.items() if "float8" in name or name == "bfloat16"}
_NAMES = {code: name for name, code in _TYPES.items()}
# A capsule keeps the pointer to its name, so these must stay alive.
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename_capsule = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Legacy(ctypes.Structure):  # DLManagedTensor
    _fields_ = (("tensor", _DLTensor), ("manager", c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):  # DLManagedTensorVersioned
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("manager", c_void_p), ("deleter", _Deleter)),
        *(("flags", c_uint64), ("tensor", _DLTensor)),
    )


class _Carrier(np.ndarray[Any, Any]):
    kept: object


@frozen
class TensorView:
    address: int  # of the first element
    ordinal: int  # of the GPU
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, row_major(self.shape))
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)


def export(view: TensorView, owner: object, versioned: bool) -> object:
    """A capsule that holds `owner` until its consumer calls the deleter, or until it is dropped unused.

    A deleter that was written in Python could not run while an exception is being raised, or after the interpreter has
    ended. So NumPy makes the capsule, with its own deleter, for an empty array that holds the owner.
    """
    if (name := dtypes.name_of(view.dtype)) not in _TYPES:
        raise BufferError(f"a tensor of {name} cannot be shared through DLPack")
    shape, strides = ((c_int64 * len(x))(*x) for x in (view.shape, view.strides))
    carrier = np.empty(0, np.uint8).view(_Carrier)
    carrier.kept = (owner, shape, strides)
    capsule = _capsule_of(carrier, versioned)
    managed = contents(capsule)
    if isinstance(managed, _Versioned):
        managed.major, managed.minor = _VERSION
        managed.flags = _READ_ONLY
    address = view.address if all(view.shape) else None
    managed.tensor = _DLTensor(address, CUDA, view.ordinal, len(shape), *_TYPES[name], 1, shape, strides, 0)
    return capsule


def borrow(producer: Any, ordinal: int, stream: int) -> tuple[TensorView, Callable[[], None]]:
    """The producer's memory, ready for work on the stream, and the function to call once when that work is done."""
    capsule = _capsule_of(producer, versioned=True, stream=stream)
    managed = contents(capsule)
    view = _view(managed, ordinal)  # if this refuses, the capsule is still unused, and calls the deleter itself
    _rename_capsule(capsule, _USED[_capsule_name(capsule)])

    def release() -> None:
        if managed.deleter:
            managed.deleter(ctypes.addressof(managed))

    return view, release


def _capsule_of(producer: Any, versioned: bool, **arguments: int) -> object:
    if versioned:
        with suppress(TypeError):  # from before version 1.0
            return producer.__dlpack__(max_version=_VERSION, **arguments)
    return producer.__dlpack__(**arguments)


def contents(capsule: object) -> _Legacy | _Versioned:
    if type(capsule).__name__ != "PyCapsule" or (name := _capsule_name(capsule)) not in _USED:
        raise BufferError(f"__dlpack__ must give an unused DLPack capsule, not {capsule!r}")
    return (_Legacy if name == b"dltensor" else _Versioned).from_address(_capsule_pointer(capsule, name))


def _view(managed: _Legacy | _Versioned, ordinal: int) -> TensorView:
    if isinstance(managed, _Versioned) and managed.major != _VERSION[0]:
        raise BufferError(f"the tensor has version {managed.major} of DLPack, and Chervil reads version {_VERSION[0]}")
    tensor = managed.tensor
    if (device := (tensor.device_type, tensor.device_id)) != (CUDA, ordinal):
        raise BufferError(f"the tensor is on the DLPack device {device}, not on {(CUDA, ordinal)}")
    if tensor.lanes != 1 or (name := _NAMES.get((tensor.code, tensor.bits))) is None:
        kind = f"code {tensor.code}, {tensor.bits} bits, {tensor.lanes} lanes"
        raise BufferError(f"Chervil has no element type for this tensor's ({kind})")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    return TensorView((tensor.data or 0) + tensor.byte_offset, ordinal, dtypes.from_name(name), shape, strides)
