"""Finds CUDA GPUs, and queues work on one. `api` is `cuda.bindings.driver`, or something with its functions."""

from __future__ import annotations

import base64
import math
import threading
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count
from operator import ne
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver as bindings

from chervil.devices import dlpack
from chervil.devices.cuda.target import MAX_STATIC_SHARED_BYTES, target_for
from chervil.devices.gpu import driver
from chervil.devices.gpu.driver import Adapter, Batch, Block, DeviceArray, Driver, OutOfMemory, Shader
from chervil.errors import DeviceError
from chervil.frozen import frozen
from chervil.ir.dtypes import Array
from chervil.ir.strides import row_major

if TYPE_CHECKING:
    from chervil.devices.cuda.compiler import Compiled
    from chervil.ir.kernel import Kernel

_INSTALL = "install NVIDIA's driver, release 580 or newer"
_MIN_DRIVER, _MIN_CAPABILITY = 13000, 75  # that CUDA 13 supports
_ALIGNMENT = 16  # of the widest load
_NO_WAIT, _LEGACY_STREAM = -1, 1  # in DLPack, whose other streams are the driver's own handles


class _CudaError(Exception):
    """A failed call of the driver API."""

    def __init__(self, message: str, status: Any) -> None:
        super().__init__(message)
        self.status = status


def _call(api: Any, function: str, *arguments: object) -> Any:
    status, *results = getattr(api, function)(*arguments)
    if status:
        meaning = api.cuGetErrorString(status)[1] or b"no description"
        raise _CudaError(f"{function} gave {status.name} ({meaning.decode(errors='replace')})", status)
    return results[0] if results else None


@frozen
class _GpuInfo:
    ordinal: int
    device: Any
    capability: int
    description: str  # it joins the cache key, so it names all that compiled code depends on
    memory: int
    multiprocessors: int
    shared_bytes: int

    def expect_support(self) -> None:
        if self.capability < _MIN_CAPABILITY:
            need = f"CUDA 13 needs sm_{_MIN_CAPABILITY} (Turing) or newer; use the device 'opencl' or 'webgpu'"
            raise DeviceError(f"the GPU {self.description} is too old: {need}")


def adapters(api: Any = bindings) -> list[Adapter]:
    """In CUDA's own order, so that "cuda:1" is the same GPU as in other libraries."""
    try:
        version = _call(api, "cuDriverGetVersion")
        release = f"{version // 1000}.{version % 1000 // 10}"
        if version < _MIN_DRIVER:
            raise DeviceError(f"NVIDIA's driver is too old: it supports CUDA {release}, not 13; {_INSTALL}")
        _call(api, "cuInit", 0)
        gpus = [_query(api, ordinal, release) for ordinal in range(_call(api, "cuDeviceGetCount"))]
    except (RuntimeError, OSError):  # the first call loads the driver's library
        raise DeviceError(f"no CUDA driver was found; on a machine with an NVIDIA GPU, {_INSTALL}") from None
    except _CudaError as error:
        if error.status != bindings.CUresult.CUDA_ERROR_NO_DEVICE:
            raise DeviceError(f"CUDA could not start: {error}; {_INSTALL}, and restart the machine") from None
        gpus = []
    if not gpus:
        raise DeviceError("NVIDIA's driver found no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    max(gpus, key=lambda gpu: gpu.capability).expect_support()
    return [Adapter(gpu.description, False, partial(CudaDriver, api, gpu)) for gpu in gpus]


def _query(api: Any, ordinal: int, release: str) -> _GpuInfo:
    device, attributes = _call(api, "cuDeviceGet", ordinal), bindings.CUdevice_attribute
    name = _call(api, "cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace").strip()
    major = _call(api, "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _call(api, "cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    description = f"{name}, sm_{major}{minor}, CUDA {release}"
    sizes = (
        attributes.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    )
    counts = (_call(api, "cuDeviceGetAttribute", x, device) for x in sizes)
    return _GpuInfo(ordinal, device, 10 * major + minor, description, _call(api, "cuDeviceTotalMem", device), *counts)


@dataclass
class _Resource:
    """Memory, a module or a graph."""

    release: Callable[[], None]
    address: int = 0
    is_exported: bool = False  # so other libraries' streams may use it


@frozen
class _LoadedKernel:
    function: Any
    workgroup_size: int
    dynamic_shared_bytes: int
    types: tuple[type, ...]
    module: Block  # a block, so that it too is freed with its last reference


@dataclass
class _Recording:
    """A batch as a CUDA graph, which holds the addresses that it was made with."""

    addresses: list[int]
    last: Sequence[Sequence[int]]  # the arguments of the last run
    graph: Any = None
    nodes: Sequence[Any] = ()  # of the graph that it was instantiated from, which must outlive their use
    arguments: list[Sequence[int]] = field(default_factory=list)  # that each node has now
    current: object = None  # a list of arguments that is known to equal those
    holders: list[Block] = field(default_factory=list)


def _kernel_node(
    program: _LoadedKernel, positions: Sequence[int], addresses: Sequence[int], arguments: Sequence[int]
) -> Any:
    node = bindings.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.gridDimX, node.blockDimX = program.function, arguments[0], program.workgroup_size
    node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
    node.sharedMemBytes = program.dynamic_shared_bytes
    node.kernelParams = (*[addresses[position] for position in positions], *arguments), program.types
    return node


class _Entries(threading.local):
    def __init__(self) -> None:
        self.pushed: list[bool] = []  # for each `with driver:` that this thread is in


class CudaDriver(Driver):
    """One stream in the GPU's primary context, which PyTorch and CuPy use too.

    The context is current only inside `with driver:`, so a thread keeps the device that another library chose for it.
    """

    _errors = (_CudaError,)
    _reopening = "CUDA cannot reopen it in this process, so restart the process"

    def __init__(self, api: Any, gpu: _GpuInfo, name: str) -> None:
        gpu.expect_support()
        target = target_for(gpu.description, gpu.capability, gpu.multiprocessors, gpu.shared_bytes)
        super().__init__(name, target, gpu.memory * 7 // 8)  # the driver and the screen need some
        self.api, self._gpu, self._call = api, gpu, partial(_call, api)
        self.dlpack_device, self._entries = (dlpack.CUDA, gpu.ordinal), _Entries()
        try:
            self._context = self._call("cuDevicePrimaryCtxRetain", gpu.device)
        except _CudaError as error:
            raise DeviceError(f"the device {name!r} ({gpu.description}) cannot be opened: {error}") from None
        with self:
            self._stream = self._call("cuStreamCreate", int(bindings.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._event = self._call("cuEventCreate", int(bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            super().__exit__(kind, error, _)
        finally:
            if self._entries.pushed.pop():
                self.api.cuCtxPopCurrent()

    def compile(self, kernel: Kernel) -> str:
        return base64.b64encode(self._compiled(kernel).image).decode()

    def assembly(self, kernel: Kernel) -> str:
        return self._compiled(kernel).ptx

    def _compiled(self, kernel: Kernel) -> Compiled:
        from chervil.devices.cuda.compiler import compile_source

        return compile_source(self.render(kernel), self._gpu.capability)

    # Host memory goes by its address: the bindings would take an array of one element for a number.

    def write(self, block: Block, data: Array) -> None:
        if data.size:
            self._call("cuMemcpyHtoDAsync", block.handle.address, data.ctypes.data, data.size, self._stream)
            self.finish()  # the copy may not have read the data yet

    def read(self, parts: Sequence[tuple[Block, int]]) -> list[Array]:
        return self._read([(block.handle.address, nbytes) for block, nbytes in parts])

    def _read(self, parts: Sequence[tuple[int, int]]) -> list[Array]:
        arrays = [np.empty(nbytes, np.uint8) for _, nbytes in parts]
        self.submissions += 1
        try:
            for (address, nbytes), array in zip(parts, arrays):
                if nbytes:
                    self._call("cuMemcpyDtoHAsync", array.ctypes.data, address, nbytes, self._stream)
        finally:
            self.finish()  # no copy may outlive its array
        return arrays

    def copy(self, source: Block, destination: Block, offset: int, nbytes: int) -> None:
        start = destination.handle.address + offset
        self._call("cuMemcpyDtoDAsync", start, source.handle.address, nbytes, self._stream)

    def launch(self, program: _LoadedKernel, blocks: Sequence[Block], arguments: Sequence[int]) -> None:
        parameters = ((*[block.handle.address for block in blocks], *arguments), program.types)
        grid, workgroup = (arguments[0], 1, 1), (program.workgroup_size, 1, 1)
        shared = program.dynamic_shared_bytes
        self._call("cuLaunchKernel", program.function, *grid, *workgroup, shared, self._stream, parameters, 0)

    def launch_batch(self, batch: Batch, blocks: Sequence[Block], arguments: Sequence[Sequence[int]]) -> None:
        """Making a graph costs more than a run, so it waits until the addresses and most arguments repeat.

        A decoder's next length then changes only the nodes that depend on it.
        """
        addresses, recording = [block.handle.address for block in blocks], batch.prepared
        if recording is None or recording.addresses != addresses:
            batch.prepared, last = _Recording(addresses, arguments), None
        else:
            last, recording.last = recording.last, arguments
        if last is None or (last is not arguments and 2 * sum(map(ne, last, arguments)) > len(arguments)):
            super().launch_batch(batch, blocks, arguments)
            return
        if recording.graph is None:
            self._record(batch, recording)
        if recording.current is not arguments:
            recording.current = None
            for number in list(compress(count(), map(ne, recording.arguments, arguments))):
                node = _kernel_node(*batch.launches[number], addresses, arguments[number])
                recording.arguments[number] = ()  # in case of an interrupt
                self._call("cuGraphExecKernelNodeSetParams", recording.graph, recording.nodes[number], node)
                recording.arguments[number] = arguments[number]
            recording.current = arguments
        self._call("cuGraphLaunch", recording.graph, self._stream)

    def _record(self, batch: Batch, recording: _Recording) -> None:
        """Built node by node: capturing a stream would fail if another library waited for the GPU meanwhile."""
        source, nodes = self._call("cuGraphCreate", 0), list[Any]()
        recording.holders.append(Block(self, _Resource(partial(self._call, "cuGraphDestroy", source)), 0))
        for launch, own in zip(batch.launches, recording.last):
            node, before = _kernel_node(*launch, recording.addresses, own), nodes[-1:]
            nodes.append(self._call("cuGraphAddKernelNode", source, before, len(before), node))
        graph = self._call("cuGraphInstantiate", source, 0)
        recording.holders.append(Block(self, _Resource(partial(self._call, "cuGraphExecDestroy", graph)), 0))
        recording.nodes, recording.arguments, recording.graph = nodes, list(recording.last), graph

    def submit(self) -> None:
        """CUDA starts work as soon as it is queued."""

    def finish(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def to_dlpack(self, array: DeviceArray, stream: int | None, versioned: bool) -> object:
        if stream is not None and (not isinstance(stream, int) or stream < _NO_WAIT):
            raise ValueError(f"stream must be None, -1 or the number of a CUDA stream, not {stream!r}")
        memory, strides = array.block.handle, row_major(array.shape)
        view = dlpack.TensorView(memory.address, self._gpu.ordinal, array.dtype, array.shape, strides)
        capsule = dlpack.export(view, array.block, versioned)
        with self:
            memory.is_exported = True
            if stream != _NO_WAIT:
                self._call("cuEventRecord", self._event, self._stream)
                self._call("cuStreamWaitEvent", bindings.CUstream(stream or _LEGACY_STREAM), self._event, 0)
        return capsule

    def from_dlpack(self, producer: Any) -> DeviceArray:
        with self:  # after a fork or a loss, the stream must not reach the producer
            stream = int(self._stream)
        view, release = dlpack.borrow(producer, self._gpu.ordinal, stream)
        nbytes = math.prod(view.shape) * view.dtype.itemsize
        borrowed = Block(self, _Resource(release, view.address), nbytes)
        if view.is_contiguous and view.address % _ALIGNMENT == 0 and 0 < nbytes <= driver.MAX_BUFFER_BYTES:
            return DeviceArray(borrowed, view.dtype, view.shape)
        with self:
            try:
                block = self.allocate(nbytes)
            except OutOfMemory:
                problem = f"a copy of the tensor needs {nbytes:,} bytes"
                raise DeviceError(f"{self.target.description} is out of memory: {problem}") from None
            if nbytes and view.is_contiguous:
                self.copy(borrowed, block, 0, nbytes)
            elif nbytes:
                self.write(block, self._gathered(view))
            self.finish()  # the producer may change its memory once this returns
        return DeviceArray(block, view.dtype, view.shape)

    def _gathered(self, view: dlpack.TensorView) -> Array:
        """The bytes of the elements in row-major order, picked on the host from the span that holds them."""
        itemsize = view.dtype.itemsize
        strides = [stride * itemsize for stride in view.strides]
        extents = [(size - 1) * stride for size, stride in zip(view.shape, strides)]
        before = -sum(extent for extent in extents if extent < 0)
        (span,) = self._read([(view.address - before, sum(map(abs, extents)) + itemsize)])
        return np.ndarray((*view.shape, itemsize), np.uint8, span, before, (*strides, 1)).flatten()

    def _attach(self) -> None:
        self._entries.pushed.append(False)
        self._call("cuCtxPushCurrent", self._context)
        self._entries.pushed[-1] = True

    def _is_lost(self) -> bool:
        """The errors that ruin a context come back from every later call."""
        return bool(self.api.cuCtxSynchronize()[0])

    def _allocate(self, nbytes: int) -> _Resource:
        try:
            address = int(self._call("cuMemAlloc", nbytes))
        except _CudaError as error:
            if error.status == bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise OutOfMemory from None
            raise
        return _Resource(partial(self._call, "cuMemFree", address), address)

    def _free(self, handle: _Resource) -> None:
        """The documentation does not promise that cuMemFree waits, and a producer's deleter certainly does not."""
        if handle.is_exported:
            self._call("cuCtxSynchronize")
        else:
            self.finish()
        handle.release()

    def _build(self, shaders: Sequence[Shader]) -> list[_LoadedKernel]:
        programs = []
        for shader in shaders:
            module = self._call("cuModuleLoadData", base64.b64decode(shader.code))
            holder = Block(self, _Resource(partial(self._call, "cuModuleUnload", module)), 0)
            function = self._call("cuModuleGetFunction", module, shader.name.encode())
            types = (*[c_void_p] * len(shader.writes), *[c_int] * shader.argument_count)
            if dynamic := shader.shared_bytes * (shader.shared_bytes > MAX_STATIC_SHARED_BYTES):
                limit = bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._call("cuFuncSetAttribute", function, limit, dynamic)
            programs.append(_LoadedKernel(function, shader.workgroup_size, dynamic, types, holder))
        return programs
