"""Stands in for `cuda.bindings.driver` where there is no GPU. It says nothing about a real one's speed.

It loads only what the real NVRTC made, and then runs the same source on the host, compiled by g++. Work waits in its
stream until something waits for it, which is the latest that the documentation allows. Where the documentation names
an error it gives that error, and where it leaves the outcome undefined it raises Misuse.

Races are found with vector clocks, as work is queued: two accesses to one allocation, of which one writes, allocates or
frees it, must be ordered by a stream, by an event, or by the host having waited for the first.
"""

import ctypes
import functools
import itertools
import mmap
import re
import threading
from collections import deque
from dataclasses import dataclass, field

from cuda.bindings import driver as real
from cuda_host import FAULTS, HostKernel

from chervil.devices.cuda import compiler, driver
from chervil.devices.gpu.driver import Adapter

Result = real.CUresult
VERSION = real.CUDA_VERSION // 1000 * 1000  # the oldest driver that suits the installed bindings
LEGACY_STREAM, THREAD_STREAM = int(real.CU_STREAM_LEGACY), int(real.CU_STREAM_PER_THREAD)
# The most shared memory that a block can ask for, in KiB, from the CUDA C++ Programming Guide's table.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}

_lock = threading.RLock()
_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Misuse(AssertionError):
    pass


class _Refusal(Exception):
    pass


def _require(condition, error):
    if not condition:
        raise _Refusal(getattr(Result, f"CUDA_ERROR_{error}"))


_numbers = itertools.count(0x1000, 0x10)
_kernels = {}  # by the image that NVRTC made
_compile_source = compiler.compile_source


@functools.cache
def _compile_and_note(source, capability, options=()):
    compiled = _compile_source(source, capability, options)
    _kernels[compiled.image] = HostKernel(source, capability)
    return compiled


compiler.compile_source = _compile_and_note


@dataclass(eq=False)
class _Memory:
    """It reads as NaN, and ends within 16 bytes of a page that faults."""

    nbytes: int
    pool: object = None
    users: int = 0  # operations that wait in a stream
    write: dict = field(default_factory=dict)  # the last, as a stream and its operation's number
    reads: dict = field(default_factory=dict)  # each stream's last since then

    def __post_init__(self):
        capacity = -(-self.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._pages = mmap.mmap(-1, capacity + 2 * mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages)) + mmap.PAGESIZE
        ctypes.memset(start, 0xFF, capacity)
        for fence in (start - mmap.PAGESIZE, start + capacity):
            assert _libc.mprotect(fence, mmap.PAGESIZE, 0) == 0
        self.address = start + (capacity - self.nbytes) // 16 * 16


@dataclass(eq=False)
class _Module:
    kernel: HostKernel
    max_dynamic_shared_bytes: int = 48 << 10
    users: int = 0


@dataclass(eq=False)
class _Pool:
    """It keeps freed bytes until it is trimmed, or until a synchronisation finds it above its threshold."""

    threshold: int = 0
    used: int = 0
    reserved: int = 0
    frees: list = field(default_factory=list)  # a clock and the bytes of each that the host has not seen finish

    @property
    def held(self):
        return self.used + sum(nbytes for _, nbytes in self.frees)


class _Stream(deque):
    """Its clock has, for each stream, the number of the last operation that precedes this one's next."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self):
        self.clock, self.done = {self: 0}, 0


def _advance(clock, other):
    clock.update({stream: number for stream, number in other.items() if number > clock.get(stream, 0)})


def _follows(clock, other):
    return all(clock.get(stream, 0) >= number for stream, number in other.items())


@dataclass(eq=False)
class _Context:
    capability: int
    handle: int = field(default_factory=_numbers.__next__)
    error: object = None  # which every later call gives
    memory: dict = field(default_factory=dict)
    modules: dict = field(default_factory=dict)
    functions: dict = field(default_factory=dict)
    graphs: dict = field(default_factory=dict)
    events: dict = field(default_factory=dict)
    pools: dict = field(default_factory=dict)
    pinned: dict = field(default_factory=dict)
    streams: dict = field(default_factory=lambda: {LEGACY_STREAM: _Stream(), THREAD_STREAM: _Stream()})
    seen: dict = field(default_factory=dict)  # the host's clock


def _entry(results=0, needs="context"):
    """Gives a function the bindings' form: a tuple of a status and the results, which are None after an error."""

    def decorate(function):
        @functools.wraps(function)
        def call(self, *arguments):
            with _lock:
                try:
                    _require(needs is None or self._is_initialised, "NOT_INITIALIZED")
                    if needs == "context":
                        _require(self.current, "INVALID_CONTEXT")
                        self._report(self.current)
                    result = function(self, *arguments)
                except _Refusal as refusal:
                    return (refusal.args[0], *[None] * results)
            return (Result.CUDA_SUCCESS, *[result] * results)

        call.results = results
        return call

    return decorate


class StandIn:
    """A driver with a GPU for each capability."""

    def __init__(self, capabilities=(86,), version=VERSION, memory=1 << 32, multiprocessors=4, has_pools=True):
        self.multiprocessors, self.has_pools = multiprocessors, has_pools
        self.version, self.total_memory, self.free_memory = version, memory, memory
        self.contexts = [_Context(capability) for capability in capabilities]
        self._is_initialised, self._thread, self._fault = False, threading.local(), None

    @property
    def _stack(self):
        return vars(self._thread).setdefault("stack", [])

    @property
    def current(self):
        return self._stack[-1] if self._stack else None

    def _report(self, context):
        if context.error:
            raise _Refusal(context.error)

    def _gpu(self, device):
        _require(0 <= int(device) < len(self.contexts), "INVALID_DEVICE")
        return self.contexts[int(device)]

    def _find(self, table, handle):
        _require(int(handle) in table, "INVALID_HANDLE")
        return table[int(handle)]

    def _add(self, table, kind, value):
        table[handle := next(_numbers)] = value
        return kind(handle)

    def _memory(self, address, nbytes):
        address, known = int(address), self.current.memory
        for memory in [known[address]] if address in known else known.values():
            if memory.address <= address and address + nbytes <= memory.address + memory.nbytes:
                return memory
        raise Misuse(f"{nbytes} bytes at {address:#x} are not in one allocation of the current context")

    def _pinned(self, address, nbytes):
        for memory in self.current.pinned.values():
            if memory.address <= address < memory.address + memory.nbytes:
                if address + nbytes > memory.address + memory.nbytes:
                    raise Misuse(f"{nbytes} bytes at {address:#x} run past their pinned allocation")
                return memory
        return None

    def _queue(self, stream, work, reads=(), writes=(), others=()):
        stream = self._find(self.current.streams, stream)
        _advance(clock := stream.clock, self.current.seen)
        if not all(_follows(clock, x.write) for x in (*reads, *writes)):
            raise Misuse("a race: memory is used before another stream has allocated or written it")
        if not all(_follows(clock, x.reads) for x in writes):
            raise Misuse("a race: memory is written or freed while another stream may read it")
        clock[stream] += 1
        for memory in reads:
            memory.reads[stream] = clock[stream]
        for memory in writes:
            memory.write, memory.reads = {stream: clock[stream]}, {}
        stream.append((work, used := (*reads, *writes, *others)))
        for each in used:
            each.users += 1

    def _drain(self, clock):
        context = self.current
        for stream, number in clock.items():
            while stream.done < number:
                work, used = stream.popleft()
                stream.done += 1
                for each in used:
                    each.users -= 1
                if not context.error:
                    work()

    def _synchronize(self, *streams):
        context = self.current
        for stream in streams:
            self._drain({stream: stream.clock[stream]})
            _advance(context.seen, stream.clock)
        for pool in context.pools.values():
            pool.frees = [free for free in pool.frees if not _follows(context.seen, free[0])]
            self._shrink(pool, pool.threshold)
        self._report(context)

    def _shrink(self, pool, nbytes):
        excess = max(pool.reserved - max(pool.held, nbytes), 0)
        pool.reserved, self.free_memory = pool.reserved - excess, self.free_memory + excess

    def _allocate(self, nbytes, pool=None):
        memory = _Memory(nbytes, pool)
        self.current.memory[memory.address] = memory
        return memory

    def _copy(self, destination, source, nbytes, stream, to_device=True, from_device=True):
        if not all(type(x) in (int, real.CUdeviceptr) for x in (destination, source)):
            raise Misuse("an address must be a number: the bindings take an array of one element for one")
        destination, source = int(destination), int(source)
        reads = [self._memory(source, nbytes)] if from_device else []
        writes = [self._memory(destination, nbytes)] if to_device else []
        pinned = None if reads and writes else self._pinned(destination if reads else source, nbytes)
        queued = ctypes.string_at(source, nbytes) if pinned and writes else None

        def work():
            if queued is not None and queued != ctypes.string_at(source, nbytes):
                raise Misuse("pinned memory was changed before its copy ran")
            ctypes.memmove(destination, source, nbytes)

        self._queue(stream, work, reads, writes, [pinned] if pinned else [])

    @_entry(1, needs=None)
    def cuDriverGetVersion(self):
        return self.version

    @_entry(1, needs=None)
    def cuGetErrorString(self, error):
        return (self._fault or error.name.removeprefix("CUDA_ERROR_").replace("_", " ").lower()).encode()

    @_entry(needs=None)
    def cuInit(self, Flags):
        _require(Flags == 0, "INVALID_VALUE")
        _require(self.contexts, "NO_DEVICE")
        self._is_initialised = True

    @_entry(1, needs="driver")
    def cuDeviceGetCount(self):
        return len(self.contexts)

    @_entry(1, needs="driver")
    def cuDeviceGet(self, ordinal):
        self._gpu(ordinal)
        return real.CUdevice(ordinal)

    @_entry(1, needs="driver")
    def cuDeviceGetName(self, length, dev):
        self._gpu(dev)
        return b"Stand-in\0".ljust(length)[:length]

    @_entry(1, needs="driver")
    def cuDeviceGetAttribute(self, attrib, dev):
        capability = self._gpu(dev).capability
        return {
            "COMPUTE_CAPABILITY_MAJOR": capability // 10,
            "COMPUTE_CAPABILITY_MINOR": capability % 10,
            "MULTIPROCESSOR_COUNT": self.multiprocessors,
            "MEMORY_POOLS_SUPPORTED": int(self.has_pools),
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": SHARED_KIB.get(capability, 48) << 10,
        }[attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_entry(1, needs="driver")
    def cuDeviceTotalMem(self, dev):
        self._gpu(dev)
        return self.total_memory

    @_entry(1, needs="driver")
    def cuDevicePrimaryCtxRetain(self, dev):
        return real.CUcontext(self._gpu(dev).handle)

    @_entry(needs="driver")
    def cuCtxPushCurrent(self, ctx):
        context = next((x for x in self.contexts if x.handle == int(ctx)), None)
        _require(context, "INVALID_CONTEXT")
        self._stack.append(context)

    @_entry(1, needs="driver")
    def cuCtxPopCurrent(self):
        _require(self._stack, "INVALID_CONTEXT")
        return real.CUcontext(self._stack.pop().handle)

    @_entry()
    def cuCtxSynchronize(self):
        self._synchronize(*self.current.streams.values())

    @_entry(1)
    def cuStreamCreate(self, Flags):
        if Flags != real.CUstream_flags.CU_STREAM_NON_BLOCKING:
            raise Misuse("the stand-in has no streams that wait for the default one")
        return self._add(self.current.streams, real.CUstream, _Stream())

    @_entry()
    def cuStreamSynchronize(self, hStream):
        self._synchronize(self._find(self.current.streams, hStream))

    @_entry(1)
    def cuEventCreate(self, Flags):
        _require(0 <= Flags < 8, "INVALID_VALUE")
        return self._add(self.current.events, real.CUevent, {})

    @_entry()
    def cuEventRecord(self, hEvent, hStream):
        self._find(self.current.events, hEvent)
        self.current.events[int(hEvent)] = dict(self._find(self.current.streams, hStream).clock)

    @_entry()
    def cuStreamWaitEvent(self, hStream, hEvent, Flags):
        _require(Flags == 0, "INVALID_VALUE")
        captured = self._find(self.current.events, hEvent)
        _advance(self._find(self.current.streams, hStream).clock, captured)
        self._queue(hStream, lambda: self._drain(captured))

    @_entry(1)
    def cuMemAlloc(self, bytesize):
        _require(bytesize > 0, "INVALID_VALUE")
        _require(bytesize <= self.free_memory, "OUT_OF_MEMORY")
        self.free_memory -= bytesize
        return real.CUdeviceptr(self._allocate(bytesize).address)

    @_entry()
    def cuMemFree(self, dptr):
        _require(memory := self.current.memory.get(int(dptr)), "INVALID_VALUE")
        if memory.users:
            raise Misuse("memory is freed before the work that uses it is done")
        if memory.pool:
            raise Misuse("the stand-in frees a pool's memory only in a stream")
        self.free_memory += self.current.memory.pop(int(dptr)).nbytes

    @_entry(1)
    def cuMemPoolCreate(self, poolProps):
        _require(self.has_pools, "NOT_SUPPORTED")
        _require(poolProps.allocType == real.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, "INVALID_VALUE")
        _require(poolProps.location.type == real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, "INVALID_VALUE")
        return self._add(self._gpu(poolProps.location.id).pools, real.CUmemoryPool, _Pool())

    @_entry()
    def cuMemPoolSetAttribute(self, pool, attr, value):
        if attr.name != "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD" or type(value) is not real.cuuint64_t:
            raise Misuse("the stand-in has only the release threshold, which is a cuuint64_t")
        self._find(self.current.pools, pool).threshold = int(value)

    @_entry()
    def cuMemPoolTrimTo(self, pool, minBytesToKeep):
        self._shrink(self._find(self.current.pools, pool), minBytesToKeep)

    @_entry(1)
    def cuMemAllocFromPoolAsync(self, bytesize, pool, hStream):
        """It reuses the bytes of frees that precede it, but at a new address, since none is promised."""
        _require(bytesize > 0, "INVALID_VALUE")
        pool, stream = self._find(self.current.pools, pool), self._find(self.current.streams, hStream)
        pending = [free for free in pool.frees if not _follows(stream.clock, free[0])]
        growth = max(pool.used + sum(nbytes for _, nbytes in pending) + bytesize - pool.reserved, 0)
        _require(growth <= self.free_memory, "OUT_OF_MEMORY")
        self.free_memory, pool.reserved, pool.used = (
            self.free_memory - growth,
            pool.reserved + growth,
            pool.used + bytesize,
        )
        while pool.held > pool.reserved:
            pool.frees.remove(next(free for free in pool.frees if free not in pending))
        self._queue(hStream, lambda: None, writes=[memory := self._allocate(bytesize, pool)])
        return real.CUdeviceptr(memory.address)

    @_entry()
    def cuMemFreeAsync(self, dptr, hStream):
        _require((memory := self.current.memory.get(int(dptr))) and memory.pool, "INVALID_VALUE")
        self._queue(hStream, lambda: None, writes=[memory])
        del self.current.memory[int(dptr)]
        memory.pool.used -= memory.nbytes
        memory.pool.frees.append((memory.write, memory.nbytes))

    @_entry(1)
    def cuMemHostAlloc(self, bytesize, Flags):
        _require(bytesize > 0 and Flags < 8, "INVALID_VALUE")
        memory = _Memory(bytesize)
        self.current.pinned[memory.address] = memory
        return memory.address

    @_entry()
    def cuMemFreeHost(self, p):
        _require(p in self.current.pinned, "INVALID_VALUE")
        if self.current.pinned[p].users:
            raise Misuse("pinned memory is freed before its copy ran")
        del self.current.pinned[p]

    @_entry()
    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        self._copy(dstDevice, srcHost, ByteCount, hStream, from_device=False)

    @_entry()
    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        self._copy(dstHost, srcDevice, ByteCount, hStream, to_device=False)

    @_entry()
    def cuMemcpyDtoDAsync(self, dstDevice, srcDevice, ByteCount, hStream):
        if abs(int(dstDevice) - int(srcDevice)) < ByteCount:
            raise Misuse("a copy's source and destination overlap")
        self._copy(dstDevice, srcDevice, ByteCount, hStream)

    @_entry(1)
    def cuModuleLoadData(self, image):
        _require(image in _kernels, "INVALID_IMAGE")
        kernel, is_cubin = _kernels[image], image.startswith(b"\x7fELF")
        _require(is_cubin or image.endswith(b"\0"), "INVALID_PTX")
        if not is_cubin:  # a cubin needs only a driver of its major version
            major, minor = map(int, re.search(rb"Cuda compilation tools, release (\d+)\.(\d+)", image).groups())
            _require(1000 * major + 10 * minor <= self.version, "UNSUPPORTED_PTX_VERSION")
        _require(self.version >= VERSION, "INVALID_IMAGE")
        _require(kernel.capability == self.current.capability, "NO_BINARY_FOR_GPU")
        kernel.load()
        return self._add(self.current.modules, real.CUmodule, _Module(kernel))

    @_entry()
    def cuModuleUnload(self, hmod):
        if self._find(self.current.modules, hmod).users:
            raise Misuse("a module is unloaded before its kernel is done")
        del self.current.modules[int(hmod)]

    @_entry(1)
    def cuModuleGetFunction(self, hmod, name):
        _require(self._find(self.current.modules, hmod).kernel.name.encode() == name, "NOT_FOUND")
        return self._add(self.current.functions, real.CUfunction, int(hmod))

    @_entry()
    def cuFuncSetAttribute(self, hfunc, attrib, value):
        if attrib.name != "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES":
            raise Misuse(f"the stand-in lacks {attrib.name}")
        _require(0 <= value <= SHARED_KIB.get(self.current.capability, 48) << 10, "INVALID_VALUE")
        self._find(self.current.modules, self._find(self.current.functions, hfunc)).max_dynamic_shared_bytes = value

    @_entry()
    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        context = self.current
        module = self._find(context.modules, self._find(context.functions, f))
        kernel, (values, types) = module.kernel, kernelParams
        _require(0 < gridDimX < 2**31 and 0 < blockDimX <= min(kernel.max_workgroup_size, 1024), "INVALID_VALUE")
        _require(sharedMemBytes <= module.max_dynamic_shared_bytes, "INVALID_VALUE")
        if (gridDimY, gridDimZ, blockDimY, blockDimZ, extra) != (1, 1, 1, 1, 0):
            raise Misuse("generated kernels have one dimension")
        if not (type(kernelParams) is type(values) is type(types) is tuple and len(values) == len(types)):
            raise Misuse("the arguments must be a tuple of two tuples of one length")
        if types != tuple(ctypes.c_void_p if "*" in x else ctypes.c_int for x in kernel.types):
            raise Misuse(f"{kernel.name} takes {kernel.types}, not {types}")
        packed = [kind(value) for kind, value in zip(types, values)]
        if any(type(value) is not int or value != x.value for value, x in zip(values, packed)):
            raise Misuse(f"an argument does not fit its type: {values}")
        used = [self._memory(value, 1) for kind, value in zip(types, values) if kind is ctypes.c_void_p]
        if any(used.count(x) > 1 for x, kind in zip(used, kernel.types) if not kind.startswith("const")):
            raise Misuse(f"{kernel.name} writes to memory that another of its __restrict__ pointers has")

        def run():
            if outcome := kernel.run(packed, gridDimX, blockDimX, sharedMemBytes):
                context.error = Result.CUDA_ERROR_LAUNCH_FAILED
                self._fault = f"{kernel.name}: {FAULTS.get(outcome, 'an access out of bounds')}"

        writes = [x for x, kind in zip(used, kernel.types) if not kind.startswith("const")]
        self._queue(hStream, run, [x for x in used if x not in writes], writes, [module])

    @_entry(1)
    def cuGraphCreate(self, flags):
        _require(flags == 0, "INVALID_VALUE")
        return self._add(self.current.graphs, real.CUgraph, {})

    @_entry(1)
    def cuGraphAddKernelNode(self, hGraph, dependencies, numDependencies, nodeParams):
        nodes = self._find(self.current.graphs, hGraph)
        if list(map(int, dependencies)) != list(nodes)[-1:] or numDependencies != len(dependencies):
            raise Misuse("each node must wait for the one before it")
        nodes[handle := int(hGraph) << 24 | len(nodes)] = self._kernel_node(nodeParams)
        return real.CUgraphNode(handle)

    def _kernel_node(self, x):
        kernel = self._find(self.current.modules, self._find(self.current.functions, x.func)).kernel
        types = tuple(ctypes.c_void_p if "*" in kind else ctypes.c_int for kind in kernel.types)
        places = (ctypes.c_void_p * len(types)).from_address(x.kernelParams)
        values = tuple(kind.from_address(place).value for kind, place in zip(types, places))
        sizes = x.gridDimX, x.gridDimY, x.gridDimZ, x.blockDimX, x.blockDimY, x.blockDimZ, x.sharedMemBytes
        return (int(x.func), *sizes), (values, types)

    @_entry(1)
    def cuGraphInstantiate(self, hGraph, flags):
        return self._add(self.current.graphs, real.CUgraphExec, (hGraph, {**self._find(self.current.graphs, hGraph)}))

    @_entry()
    def cuGraphExecKernelNodeSetParams(self, hGraphExec, hNode, nodeParams):
        source, nodes = self._find(self.current.graphs, hGraphExec)
        if int(source) not in self.current.graphs:
            raise Misuse("a node was used after its graph was destroyed")
        _require(int(hNode) in nodes, "INVALID_VALUE")
        nodes[int(hNode)] = self._kernel_node(nodeParams)

    @_entry()
    def cuGraphLaunch(self, hGraphExec, hStream):
        """Launches of one graph do not overlap. That adds no order here, so that no race hides behind it."""
        for form, arguments in self._find(self.current.graphs, hGraphExec)[1].values():
            StandIn.cuLaunchKernel.__wrapped__(self, *form, hStream, arguments, 0)

    @_entry()
    def cuGraphDestroy(self, hGraph):
        _require(isinstance(self.current.graphs.pop(int(hGraph), None), dict), "INVALID_VALUE")

    @_entry()
    def cuGraphExecDestroy(self, hGraphExec):
        _require(isinstance(self.current.graphs.pop(int(hGraphExec), None), tuple), "INVALID_VALUE")


class Spy:
    """An API that lists the names of the calls. `before` maps a name to a function that is called first."""

    def __init__(self, api):
        self.api, self.calls, self.before = api, [], {}

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append(name)
            self.before.get(name, lambda *_: None)(*arguments)
            return found(*arguments)

        found = getattr(self.api, name)
        return call if re.match("cu[A-Z]", name) else found


def open_on(api, ordinal=0, name="cuda"):
    return driver.adapters(api)[ordinal].open(name)


@functools.cache
def adapter():
    """Each opening has a stand-in of its own, so that one test's fault does not fail the rest."""
    return Adapter(driver.adapters(StandIn())[0].description, True, lambda name: open_on(StandIn(), name=name))
