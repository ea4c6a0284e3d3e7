"""Tensors that keep their place in a GPU's memory while their contents change, and which other libraries may share."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from chervil.devices import dlpack
from chervil.devices.device import Device
from chervil.devices.executable import Data, OnDevice
from chervil.devices.gpu import Gpu
from chervil.devices.gpu.driver import ALIGNMENT, Block, DeviceArray
from chervil.errors import InputError
from chervil.ir.dtypes import Array, DType
from chervil.ir.strides import row_major

# Memory without addresses is known by handles.
_handles: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()


class _Producer:
    """For DLPack's consumers. It ignores their streams, since `wait` orders the work."""

    def __init__(self, export: Callable[[], object]) -> None:
        self._export = export

    def __dlpack__(self, **_: Any) -> object:
        return self._export()


class MutableArray(OnDevice):
    """A row-major tensor at `offset` bytes into a block. Call `wait` before using it, and after writing to it."""

    def __init__(self, device: Gpu, array: DeviceArray, offset: int = 0, is_shared: bool = False) -> None:
        self.device, self.dtype, self.shape = device, array.dtype, array.shape
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.is_shared = is_shared  # another library may know its address
        self._array, self._offset = array, offset

    @classmethod
    def holding(cls, device: Device, array: Array) -> Self:
        assert isinstance(device, Gpu)
        return cls(device, device.upload(np.asarray(array, order="C"), is_blank=False))

    @classmethod
    def of_output(cls, device: Device, output: Data) -> Self:
        assert isinstance(device, Gpu) and isinstance(output, DeviceArray)
        return cls(device, output)

    @classmethod
    def at(cls, device: Device, address: int, dtype: DType, shape: tuple[int, ...], owner: object = None) -> Self:
        """The memory at an address of the device, or behind a handle from `address`. It is not copied."""
        assert isinstance(device, Gpu)
        if not (nbytes := math.prod(shape) * dtype.itemsize):
            return cls.holding(device, np.empty(shape, dtype))
        if device.dlpack_device is None:
            block = _handles.get(address)
            if block is None or block.driver is not device.driver or block.nbytes < nbytes:
                problem = f"{address:#x} is not the handle of {nbytes:,} bytes that Chervil allocated"
                raise InputError(f"{problem}, and the device {device.name!r} cannot use another library's memory")
            return cls(device, DeviceArray(block, dtype, shape))
        offset = address % ALIGNMENT
        span = _borrowed(device, address - offset, offset + nbytes, owner)
        return cls(device, DeviceArray(span, dtype, shape), offset, is_shared=True)

    @classmethod
    def from_dlpack(cls, device: Device, producer: Any) -> Self:
        """The capsule is of the old form, in which a producer puts only memory that may be written."""
        assert device.dlpack_device is not None
        view, release = dlpack.borrow(owner := _Producer(producer.__dlpack__), device.dlpack_device[1], dlpack.NO_WAIT)
        weakref.finalize(owner, release).atexit = False
        if not view.is_contiguous and all(view.shape):
            raise InputError(f"the tensor must be contiguous, but has the strides {list(view.strides)}")
        return cls.at(device, view.address, view.dtype, view.shape, owner)

    def reshape(self, shape: tuple[int, ...]) -> Self:
        return type(self)(self.device, self._array.reshape(shape), self._offset, self.is_shared)

    def address(self) -> int:
        """Of the first element. On a device whose memory has no addresses, it is a handle that only `at` takes."""
        block = self._array.block
        if self.device.dlpack_device is None:
            _handles[id(block)] = block
            return id(block)
        self.is_shared = True
        capsule = self.device.driver.to_dlpack(
            DeviceArray(block, np.dtype(np.uint8), (self.nbytes,)), dlpack.NO_WAIT, False
        )
        return (dlpack.contents(capsule).tensor.data or 0) + self._offset

    def write(self, source: Array | MutableArray) -> None:
        """The source has as many bytes. Only from another device does it go through the host."""
        if not self.nbytes:
            return
        data = source if isinstance(source, np.ndarray) else source.__chervil_input__(self.device)
        if isinstance(data, np.ndarray) and self._offset:
            data = self.device.upload(np.asarray(data, order="C"), is_blank=False)
        with self.device.driver as driver:
            if not isinstance(data, DeviceArray):
                driver.write(self._array.block, np.ascontiguousarray(data).reshape(-1).view(np.uint8))
            elif data.block is not self._array.block:
                driver.copy(data.block, self._array.block, self._offset, self.nbytes)

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        return np.asarray(self._aligned())

    def __chervil_input__(self, reader: Device | None) -> Data:
        return self._aligned() if reader is not None and self.device.shares_memory(reader) else np.asarray(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        """A device that shares its memory only through the host passes for the host."""
        return self.device.dlpack_device or dlpack.HOST

    def __dlpack__(self, **arguments: Any) -> Any:
        """Its own memory, which the consumer may write to, or else a copy on the host."""
        own = self.device.dlpack_device
        if own is None or tuple(arguments.get("dl_device") or own) != own:
            if arguments.get("copy") is False:
                raise BufferError(f"this tensor on {self.device.name!r} can be exported there only as a copy")
            return np.asarray(self).__dlpack__(**arguments)
        shared = self
        if arguments.get("copy"):
            shared = self.holding(self.device, np.empty(self.shape, self.dtype))
            shared.write(self)
            wait([shared])
        view = dlpack.TensorView(shared.address(), own[1], self.dtype, self.shape, row_major(self.shape))
        return dlpack.export(view, shared, versioned=False)

    def _aligned(self) -> DeviceArray:
        if not self._offset:
            return self._array
        return replace(self._array, block=_borrowed(self.device, self.address(), self.nbytes, self))


def wait(arrays: Iterable[MutableArray]) -> None:
    """For this thread's work on their devices. Where one is shared, for all work there, other libraries' too."""
    for driver, is_shared in {(x.device.driver, x.is_shared) for x in arrays}:
        with driver:
            if is_shared:
                driver.finish_shared()
            else:
                driver.finish_own()


def _borrowed(device: Gpu, address: int, nbytes: int, owner: object) -> Block:
    """The driver makes a copy if the address is not aligned."""
    assert device.dlpack_device is not None
    view = dlpack.TensorView(address, device.dlpack_device[1], np.dtype(np.uint8), (nbytes,), (1,))
    return device.driver.from_dlpack(_Producer(lambda: dlpack.export(view, owner, versioned=False))).block
