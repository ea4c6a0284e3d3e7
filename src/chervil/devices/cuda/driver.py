"""Queues work on a CUDA GPU. `api` is `cuda.bindings.driver`, or something with its functions."""

from __future__ import annotations

import base64
import math
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_int, c_void_p
from functools import partial
from itertools import compress
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver as bindings

from chervil.devices import dlpack
from chervil.devices.cuda import versions
from chervil.devices.cuda.api import CudaError, call
from chervil.devices.cuda.discovery import GpuInfo, find_gpus
from chervil.devices.cuda.graphs import Graph, LoadedKernel
from chervil.devices.cuda.memory import Pool
from chervil.devices.cuda.staging import Staging
from chervil.devices.cuda.streams import Resource, Stream
from chervil.devices.cuda.target import MAX_STATIC_SHARED_BYTES
from chervil.devices.gpu import driver
from chervil.devices.gpu.driver import Adapter, Batch, Block, DeviceArray, Driver, OutOfMemory, Shader
from chervil.errors import DeviceError
from chervil.ir.dtypes import Array
from chervil.ir.strides import row_major

if TYPE_CHECKING:
    from chervil.devices.cuda.compiler import Compiled
    from chervil.ir.kernel import Kernel

_LEGACY_STREAM = 1  # in DLPack, whose other streams are the driver's own handles
_MAX_DISCARDED_BYTES = 32 << 20


def adapters(api: Any = bindings) -> list[Adapter]:
    return [Adapter(x.description, False, partial(CudaDriver, api, x), x.expect_compiler) for x in find_gpus(api)]


class _Lease:
    """A thread's hold on a stream, which ends with the thread."""

    def __init__(self, staging: Staging, unused: list[Staging]) -> None:
        self.staging = staging
        weakref.finalize(self, unused.append, staging)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.pushed: list[bool] = []  # for each `with driver:` that this thread is in
        self.lease: _Lease | None = None


class CudaDriver(Driver):
    """A stream for each thread, in the GPU's primary context, which PyTorch and CuPy use too.

    The context is current only inside `with driver:`, so a thread keeps the device that another library chose for it.
    """

    max_concurrent_runs = 4
    _errors = (CudaError,)
    _is_finalizing = staticmethod(sys.is_finalizing)  # blocks may outlive this module's globals
    _reopening = "CUDA cannot reopen it in this process, so restart the process"

    def __init__(self, api: Any, gpu: GpuInfo, name: str) -> None:
        gpu.expect_support()
        super().__init__(name, gpu.target(), gpu.memory * 7 // 8)  # the driver and the screen need some
        self.api, self._gpu, self._call = api, gpu, partial(call, api)
        self._wait = partial(self.unlocked, self._call)
        self.dlpack_device, self._thread = (dlpack.CUDA, gpu.ordinal), _PerThread()
        self._streams: list[Stream] = []
        self._unused: list[Staging] = []  # of threads that have ended
        self._discarded_bytes = 0
        try:
            self._context = self._call("cuDevicePrimaryCtxRetain", gpu.device)
        except CudaError as error:
            raise DeviceError(f"the device {name!r} ({gpu.description}) cannot be opened: {error}") from None
        with self:
            self._pool = Pool(self._call, self._wait, gpu, self._streams)
            self._call("cuStreamSynchronize", self._stream.handle)  # fails if the context was lost earlier

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            super().__exit__(kind, error, _)
        finally:
            if self._thread.pushed.pop():
                self.api.cuCtxPopCurrent()

    @property
    def _staging(self) -> Staging:
        if (lease := self._thread.lease) is None:
            if not self._unused:
                self._streams.append(stream := Stream(self._call, self._wait))
                self._unused.append(Staging(stream, self._call, self.unlocked))
            lease = self._thread.lease = _Lease(self._unused.pop(), self._unused)
        return lease.staging

    @property
    def _stream(self) -> Stream:
        return self._staging.stream

    def compile(self, kernel: Kernel) -> str:
        compiled, nvrtc = self._compiled(kernel), (versions.nvrtc_version() or ())[:2]
        if compiled.is_ptx and nvrtc > self._gpu.driver_version:
            problem = f"NVRTC {versions.show(nvrtc)} has only PTX for {self._gpu.description}, too new for the driver"
            raise DeviceError(f"{problem}; install a driver that supports CUDA {versions.show(nvrtc)}")
        return base64.b64encode(compiled.image).decode()

    def assembly(self, kernel: Kernel) -> str:
        return self._compiled(kernel).ptx

    def _compiled(self, kernel: Kernel) -> Compiled:
        from chervil.devices.cuda.compiler import compile_source

        return compile_source(self.render(kernel), self._gpu.capability)

    def write(self, block: Block, data: Array) -> None:
        self._staging.upload(block.handle, data)

    def read(self, parts: Sequence[tuple[Block, int]]) -> list[Array]:
        self.submissions += 1
        arrays = self._staging.download([(block.handle, nbytes) for block, nbytes in parts])
        self._pool.release_idle()
        return arrays

    def copy(self, source: Block, destination: Block, offset: int, nbytes: int) -> None:
        (stream := self._stream).access([source.handle, destination.handle], [destination.handle])
        start = destination.handle.address + offset
        self._call("cuMemcpyDtoDAsync", start, source.handle.address, nbytes, stream.handle)

    def launch(self, program: LoadedKernel, blocks: Sequence[Block], arguments: Sequence[int]) -> None:
        memory, stream = [block.handle for block in blocks], self._stream
        stream.access(memory, compress(memory, program.writes))
        parameters = ((*[x.address for x in memory], *arguments), program.types)
        grid, workgroup = (arguments[0], 1, 1), (program.workgroup_size, 1, 1)
        shared = program.dynamic_shared_bytes
        self._call("cuLaunchKernel", program.function, *grid, *workgroup, shared, stream.handle, parameters, 0)

    def launch_batch(self, batch: Batch, blocks: Sequence[Block], arguments: Sequence[Sequence[int]]) -> None:
        if batch.prepared is None:
            batch.prepared = Graph(self._call, partial(Block, self, nbytes=0), batch, len(blocks))
        if not (arguments and batch.prepared.launch(self._stream, [block.handle for block in blocks], arguments)):
            super().launch_batch(batch, blocks, arguments)

    def submit(self) -> None:
        """CUDA starts work as soon as it is queued."""

    def finish(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        self.finish_own()

    def finish_own(self) -> None:
        self._staging.synchronize()
        self._pool.release_idle()

    def finish_shared(self) -> None:
        self._wait("cuCtxSynchronize")
        self.finish_own()

    def trim(self) -> None:
        self._pool.trim()

    def discard(self, handle: Resource) -> None:
        """Much memory does not wait for the next call, which may never come once an engine is deleted."""
        super().discard(handle)
        self._discarded_bytes += handle.nbytes
        is_due = not self._is_finalizing() and self._discarded_bytes > _MAX_DISCARDED_BYTES and not self._thread.pushed
        if is_due and self._lock.acquire(blocking=False):
            try:
                with suppress(DeviceError), self:
                    pass
            finally:
                driver.release_if_owned(self._lock)

    def to_dlpack(self, array: DeviceArray, stream: int | None, versioned: bool) -> object:
        if stream is not None and (not isinstance(stream, int) or stream < dlpack.NO_WAIT):
            raise ValueError(f"stream must be None, -1 or the number of a CUDA stream, not {stream!r}")
        memory, strides = array.block.handle, row_major(array.shape)
        view = dlpack.TensorView(memory.address, self._gpu.ordinal, array.dtype, array.shape, strides)
        capsule = dlpack.export(view, array.block, versioned)
        with self:
            memory.is_exported = True
            if stream != dlpack.NO_WAIT and memory.written:
                memory.written[0].precede(bindings.CUstream(stream or _LEGACY_STREAM))
        return capsule

    def from_dlpack(self, producer: Any) -> DeviceArray:
        with self:  # after a fork or a loss, the stream must not reach the producer
            stream = self._stream
        view, release = dlpack.borrow(producer, self._gpu.ordinal, int(stream.handle))
        nbytes = math.prod(view.shape) * view.dtype.itemsize
        borrowed = Block(self, memory := Resource(release, view.address, nbytes), nbytes)
        with self:
            stream.access([memory], [memory])  # the producer has made only this stream wait
            if view.is_contiguous and view.address % driver.ALIGNMENT == 0 and 0 < nbytes <= driver.MAX_BUFFER_BYTES:
                return DeviceArray(borrowed, view.dtype, view.shape)
            try:
                block = self.allocate(nbytes)
            except OutOfMemory:
                problem = f"a copy of the tensor needs {nbytes:,} bytes"
                raise DeviceError(f"{self.target.description} is out of memory: {problem}") from None
            if nbytes and view.is_contiguous:
                self.copy(borrowed, block, 0, nbytes)
            elif nbytes:
                self.write(block, self._gathered(view))
            self.finish_own()  # the producer may change its memory once this returns
        return DeviceArray(block, view.dtype, view.shape)

    def _gathered(self, view: dlpack.TensorView) -> Array:
        """The bytes of the elements in row-major order, picked on the host from the span that holds them."""
        itemsize = view.dtype.itemsize
        strides = [stride * itemsize for stride in view.strides]
        extents = [(size - 1) * stride for size, stride in zip(view.shape, strides)]
        before = -sum(extent for extent in extents if extent < 0)
        (span,) = self._staging.download([(Resource(None, view.address - before), sum(map(abs, extents)) + itemsize)])
        return np.ndarray((*view.shape, itemsize), np.uint8, span, before, (*strides, 1)).flatten()

    def _attach(self) -> None:
        (pushed := self._thread.pushed).append(False)
        self._call("cuCtxPushCurrent", self._context)
        pushed[-1], self._discarded_bytes = True, 0

    def _is_lost(self) -> bool:
        """The errors that ruin a context come back from every later call."""
        return bool(self.unlocked(self.api.cuCtxSynchronize)[0])

    def _allocate(self, nbytes: int) -> Resource:
        return self._pool.allocate(nbytes, self._stream)

    def _free(self, handle: Resource) -> None:
        self._pool.free(handle)

    def _build(self, shaders: Sequence[Shader]) -> list[LoadedKernel]:
        programs = []
        for shader in shaders:
            module = self._call("cuModuleLoadData", base64.b64decode(shader.code))
            holder = Block(self, Resource(partial(self._call, "cuModuleUnload", module), is_tracked=False), 0)
            function = self._call("cuModuleGetFunction", module, shader.name.encode())
            types = (*[c_void_p] * len(shader.writes), *[c_int] * shader.argument_count)
            if dynamic := shader.shared_bytes * (shader.shared_bytes > MAX_STATIC_SHARED_BYTES):
                limit = bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._call("cuFuncSetAttribute", function, limit, dynamic)
            programs.append(LoadedKernel(function, shader.workgroup_size, dynamic, shader.writes, types, holder))
        return programs
