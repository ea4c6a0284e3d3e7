"""Reads other libraries' tensors by the array API's DLPack protocol. NumPy takes the capsules of host memory."""

from contextlib import suppress
from typing import Any

import numpy as np

from chervil.devices.device import Device
from chervil.devices.dlpack import HOST, TYPE_CODES, contents
from chervil.devices.executable import Data
from chervil.errors import InputError
from chervil.formats.capsules import array_in
from chervil.ir import dtypes
from chervil.ir.dtypes import Array

_HOST_TYPES = (1, 3, 11)  # plain, and pinned by CUDA or ROCm
NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_UNSIGNED = 1
_REFUSALS = (BufferError, TypeError, ValueError, RuntimeError)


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
        moving = {} if is_there else {"dl_device": HOST}
        capsule = producer.__dlpack__(max_version=(1, 0) if NUMPY_HAS_VERSIONS else None, **moving)
    except TypeError:  # a producer from before these arguments
        capsule = producer.__dlpack__()
    tensor = contents(capsule).tensor
    name = next((name for name, known in TYPE_CODES.items() if known == tensor.code), None)
    if name:
        tensor.code = _UNSIGNED
    array = array_in(capsule)
    return array.view(dtypes.from_name(name)) if name else array
