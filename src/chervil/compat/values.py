"""OrtValue. On the host it holds a NumPy array. What it needs for a GPU is imported only when it is put on one."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from chervil.compat import elements
from chervil.compat.allocators import OrtMemoryInfo, device_of
from chervil.compat.errors import InvalidCall
from chervil.compat.providers import card_with_memory
from chervil.devices import open_device
from chervil.devices.device import Device
from chervil.devices.executable import OnDevice
from chervil.errors import ChervilError
from chervil.ir.dtypes import Array

if TYPE_CHECKING:
    from chervil.devices.gpu.mutable import MutableArray

Tensor: TypeAlias = "Array | MutableArray"
Content: TypeAlias = "Tensor | list[Array] | None"


class Place(NamedTuple):
    """A GPU's memory."""

    device_type: str  # ONNX Runtime's name for it
    device: Device


class OrtValue:
    """A tensor, a sequence of them, or an empty optional. On the host, a tensor shares the memory of its array.

    Each call on a GPU's tensor waits for the work that may use it, and returns when its own is done.
    """

    def __init__(self, content: Content, declared_type: str = "", place: Place | None = None) -> None:
        self._content, self._declared_type, self._place = content, declared_type, place

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        if not isinstance(array, np.ndarray):
            raise InvalidCall(f"expected a NumPy array, but got {type(array).__name__}")
        if (place := place_of(device_type, device_id)) is None:
            return cls(np.asarray(array, order="C"))
        with as_invalid_call():
            value = placed(np.asarray(array, elements.memory_type(array.dtype)), place)
            wait_for([content_of(value)])
        return value

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, read as a type that NumPy may lack."""
        dtype = elements.memory_type(onnx_element_type)
        if dtype.itemsize != array.itemsize:
            raise InvalidCall(f"an array of {array.dtype} cannot be read as {dtype}: their sizes differ")
        return cls.ortvalue_from_numpy(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        if memory_info is not None:
            device_type, device_id = device_of(memory_info)
        return cls.ortvalue_from_numpy(np.zeros(shape, elements.memory_type(element_type)), device_type, device_id)

    @classmethod
    def from_dlpack(cls, tensor: Any, /) -> OrtValue:
        from chervil.devices.dlpack import CUDA

        if not hasattr(tensor, "__dlpack__"):  # a capsule, which NumPy refuses unless it is on the host
            return cls.ortvalue_from_numpy(np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: tensor)))
        kind, number = tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else (None, 0)
        place = place_of("cuda", number) if kind == CUDA else None
        if place is None:
            return cls.ortvalue_from_numpy(np.from_dlpack(tensor))
        from chervil.devices.gpu.mutable import MutableArray

        with as_invalid_call():
            return cls(MutableArray.from_dlpack(place.device, tensor), place=place)

    def numpy(self) -> Array:
        """Of a tensor on a GPU, a copy."""
        with as_invalid_call():
            wait_for([tensor := tensor_of(self)])
            return np.asarray(tensor)

    def shape(self) -> list[int]:
        return list(tensor_of(self).shape)

    def element_type(self) -> int:
        return elements.number_of(tensor_of(self).dtype)

    def data_type(self) -> str:
        return elements.tensor_type(self.element_type()) if self.is_tensor() else self._declared_type

    def data_ptr(self) -> int:
        tensor = tensor_of(self)
        return tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.address()

    def tensor_size_in_bytes(self) -> int:
        return tensor_of(self).nbytes

    def device_name(self) -> str:
        return self._place.device_type if self._place else "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return not isinstance(self._content, list | None)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        target, source = tensor_of(self), tensor_of(data) if isinstance(data, OrtValue) else np.asarray(data)
        if (source.dtype, source.nbytes) != (target.dtype, target.nbytes) or not is_writable(target):
            raise InvalidCall(f"{describe(source)} cannot be written to {describe(target)}")
        write([(target, source)])

    @property
    def _ortvalue(self) -> OrtValue:
        """ONNX Runtime's value wraps a native one with the same methods, which clients reach for."""
        return self

    def _get_c_value(self) -> OrtValue:
        return self

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **arguments: Any) -> Any:
        wait_for([tensor := tensor_of(self)])
        return tensor.__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return tensor_of(self).__dlpack_device__()


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise InvalidCall(f"there are {len(src)} sources, but {len(dst)} destinations")
    for source, target in zip(src, dst):
        target.update_inplace(source)


def content_of(value: OrtValue) -> Content:
    return value._content  # noqa: SLF001


def tensor_of(value: OrtValue) -> Tensor:
    if isinstance(content := content_of(value), list) or content is None:
        raise InvalidCall(f"this value is {'a sequence' if value.has_value() else 'empty'}, not a tensor")
    return content


def place_of_value(value: OrtValue) -> Place | None:
    return value._place  # noqa: SLF001


def place_of(device_type: str, device_id: int) -> Place | None:
    """None is the host."""
    if (device_type := device_type.lower()) == "cpu":
        return None
    with as_invalid_call():
        return Place(device_type, open_device(card_with_memory(device_type, device_id)))


def placed(content: Content, place: Place | None, declared_type: str = "") -> OrtValue:
    """It is copied only if it is elsewhere. Strings and sequences stay on the host."""
    if is_on_gpu(content):
        if place and place.device.shares_memory(content.device):
            return OrtValue(content, declared_type, place)
        content = np.asarray(content)
    if place is None or not isinstance(content, np.ndarray) or content.dtype.hasobject:
        return OrtValue(content, declared_type)
    from chervil.devices.gpu.mutable import MutableArray

    return OrtValue(MutableArray.holding(place.device, content), declared_type, place)


def value_at(place: Place | None, address: int, element_type: Any, shape: Sequence[int]) -> OrtValue:
    """The caller keeps this memory alive, as ONNX Runtime requires too."""
    dtype, sizes = elements.memory_type(element_type), tuple(map(int, shape))
    if min(sizes, default=0) < 0 or ((count := math.prod(sizes)) and not 0 < address < 2**64):
        raise InvalidCall(f"there is no tensor of the shape {list(sizes)} at the address {address:#x}")
    if place:
        from chervil.devices.gpu.mutable import MutableArray

        with as_invalid_call():
            return OrtValue(MutableArray.at(place.device, int(address), dtype, sizes), place=place)
    if not count:
        return OrtValue(np.empty(sizes, dtype))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(int(address))
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(sizes))


def write(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """To each target from its source, which has the same type and size."""
    tensors = [tensor for pair in pairs for tensor in pair]
    with as_invalid_call():
        wait_for(tensors)
        for target, source in pairs:
            if isinstance(target, np.ndarray):
                target[...] = np.asarray(source).reshape(target.shape)
            else:
                target.write(source)
        wait_for(tensors)


def wait_for(contents: Iterable[object]) -> None:
    if on_gpus := list(filter(is_on_gpu, contents)):
        from chervil.devices.gpu.mutable import wait

        wait(on_gpus)


def is_on_gpu(content: object) -> TypeGuard[MutableArray]:
    return isinstance(content, OnDevice)


def is_writable(tensor: Tensor) -> bool:
    return not isinstance(tensor, np.ndarray) or tensor.flags.writeable


def describe(tensor: Tensor) -> str:
    return f"{'' if is_writable(tensor) else 'read-only '}{tensor.dtype}{list(tensor.shape)}"


@contextmanager
def as_invalid_call() -> Iterator[None]:
    try:
        yield
    except InvalidCall:
        raise
    except (ChervilError, BufferError) as error:
        raise InvalidCall(str(error)) from error
