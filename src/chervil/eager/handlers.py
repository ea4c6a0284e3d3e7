"""The handlers of tensors in the host's memory and in a GPU's."""

import math
from typing import Any

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import Executable, RunContext
from chervil.devices.gpu import Gpu
from chervil.devices.gpu.driver import DeviceArray, OutOfMemory
from chervil.devices.gpu.executable import GpuExecutable
from chervil.eager.compiled import MAX_IDLE_BYTES, CompiledHandler
from chervil.eager.protocol import View
from chervil.errors import DeviceError
from chervil.ir.dtypes import Array
from chervil.ir.strides import row_major

_MIN_PARALLEL_WORK = 1 << 15  # less does not repay waking the pool
# A freed block stays until the work that uses it is done, so the host may not run too far ahead of a GPU.
_MAX_QUEUED_BYTES = 1 << 28
_MIN_COUNTED_BYTES = 1 << 16
_SERIAL = RunContext()


class HostHandler(CompiledHandler):
    """Its storage is a flat array, of whatever type."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._parallel = RunContext(self._threads)
        self._last_large: Executable | None = None  # the one operator that keeps much working memory

    def upload(self, array: Array) -> View:
        return self.adopt(_copied(array))

    def download(self, x: View) -> Array:
        return _copied(self.host_view(x))

    def host_view(self, x: View) -> Array:
        if 0 in x.shape:
            return np.frombuffer(b"", x.dtype).reshape(x.shape)
        # Through a memoryview, so that no change of the array's flags makes it writable.
        memory, size = np.frombuffer(x.storage.view(np.uint8).data.toreadonly(), np.uint8), x.dtype.itemsize
        return np.ndarray(x.shape, x.dtype, memory, x.offset * size, [stride * size for stride in x.strides])

    def adopt(self, result: Array) -> View:
        return View(self, result.reshape(-1), result.dtype, result.shape, row_major(result.shape))

    def dense(self, x: View) -> Array:
        return self.host_view(x) if x.is_row_major else self.download(x)

    def _execute(self, device: Device, executable: Executable, inputs: list[Any], work: int) -> Array:
        try:
            result: Array = executable.run(inputs, self._parallel if work >= _MIN_PARALLEL_WORK else _SERIAL)[0]
            return result.reshape(-1)
        finally:
            if executable.peak_bytes > MAX_IDLE_BYTES:
                last, self._last_large = self._last_large, executable
                if last is not None and last is not executable:
                    last.release()


class GpuHandler(CompiledHandler):
    """Its storage is a flat DeviceArray, of whatever type."""

    def __init__(self, device: Device) -> None:
        assert isinstance(device, Gpu)
        super().__init__(device)
        self.driver, self._context = device.driver, RunContext(self._threads, keep_on_device=(True,))
        self._last_large: tuple[Gpu, GpuExecutable] | None = None
        self._queued_bytes = 0

    @property
    def is_lost(self) -> bool:
        return self.driver.loss is not None

    def upload(self, array: Array) -> View:
        with self.driver as driver:
            try:
                block = driver.allocate(array.nbytes)
            except OutOfMemory:
                problem = f"a tensor needs {array.nbytes:,} bytes"
                raise DeviceError(f"{driver.target.description} is out of memory: {problem}") from None
            if array.size:
                driver.write(block, (array if array.flags.c_contiguous else _copied(array)).reshape(-1).view(np.uint8))
        return self.adopt(DeviceArray(block, array.dtype, array.shape))

    def download(self, x: View) -> Array:
        return self.dense(x).__array__() if x.size else np.empty(x.shape, x.dtype)

    def adopt(self, result: DeviceArray) -> View:
        return View(self, self._queued(result), result.dtype, result.shape, row_major(result.shape))

    def dense(self, x: View) -> DeviceArray:
        is_ready = (x.offset == 0 and x.is_row_major) or not x.size
        return DeviceArray((x if is_ready else self.copy(x)).storage.block, x.dtype, x.shape)

    def _open(self) -> Gpu:
        return Gpu(self.driver)

    def _execute(self, device: Gpu, executable: GpuExecutable, inputs: list[Any], work: int) -> DeviceArray:
        try:
            (result,) = executable.run(inputs, self._context)
        finally:
            if device.allocator.allocated_bytes > MAX_IDLE_BYTES:
                last, self._last_large = self._last_large, (device, executable)
                if last is not None and last[1] is not executable:
                    self._queued_bytes += last[0].allocator.allocated_bytes
                    last[1].drop_working_memory()
        assert isinstance(result, DeviceArray)
        return self._queued(result)

    def _queued(self, result: DeviceArray) -> DeviceArray:
        self._queued_bytes += max(result.block.nbytes, _MIN_COUNTED_BYTES)
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            self._queued_bytes = 0
            self.device.synchronize()
        return DeviceArray(result.block, result.dtype, (math.prod(result.shape),))


def _copied(array: Array) -> Array:
    try:
        return array.copy()
    except MemoryError as error:
        raise DeviceError(f"a tensor needs more memory than there is: {error}") from None
