"""What a kind of GPU must supply: capabilities, a renderer, a compiler, an allocator and a launcher."""

from __future__ import annotations

import math
import os
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from chervil.devices.executable import OnDevice
from chervil.errors import ChervilError, DeviceError
from chervil.frozen import frozen
from chervil.ir.dtypes import Array, DType
from chervil.ir.target.gpu import GpuTarget

if TYPE_CHECKING:
    from chervil.ir.kernel import Kernel

FORKED = "a GPU driver that was opened before a fork cannot be used after it; start processes with 'spawn'"
ALIGNMENT = 16  # of the widest load, and so of a block's address and size
MAX_BUFFER_BYTES = 2**31 - ALIGNMENT  # indices have 32 bits
_MAX_CACHED_PROGRAMS = 1024
_T = TypeVar("_T")


@frozen
class Adapter:
    description: str
    is_software: bool
    open: Callable[[str], Driver]  # takes the device's name
    check: Callable[[], None] = lambda: None  # raises DeviceError if no model could be compiled for it


@frozen
class Shader:
    """A kernel as a driver takes it.

    It takes the buffers, and then int32 arguments: the number of workgroups, the first fault site, and the sizes. A
    kernel that checks indices has one more buffer, of five words: a flag, the site, the index in two, and the size.
    """

    name: str
    code: str  # from `Driver.compile`
    workgroup_size: int
    writes: Sequence[bool]  # for each buffer
    argument_count: int
    checks_indices: bool = False
    shared_bytes: int = 0

    @classmethod
    def of(cls, kernel: Kernel, code: str) -> Self:
        from chervil.devices.gpu.printer import has_faults, written

        writes = [memory in written(kernel) for memory in kernel.buffers] + [True] * has_faults(kernel)
        arguments, faults = 2 + len(kernel.sizes), has_faults(kernel)
        return cls(kernel.name, code, kernel.workgroup_size, writes, arguments, faults, kernel.shared_bytes)


@dataclass(eq=False)
class Batch:
    """Launches that are replayed: each one's program, and its positions in the constants followed by other blocks."""

    launches: Sequence[tuple[Any, Sequence[int]]]
    constants: Sequence[Block] = ()  # nothing ever writes to them again
    prepared: Any = None  # the driver's own, for these constants


class OutOfMemory(DeviceError):
    """The driver cannot allocate a buffer."""


class Block:
    """A buffer on a device, of a multiple of 16 bytes. It is freed with its last reference."""

    __slots__ = ("__weakref__", "driver", "handle", "nbytes")

    def __init__(self, driver: Driver, handle: Any, nbytes: int) -> None:
        self.driver, self.handle, self.nbytes = driver, handle, nbytes

    def __del__(self) -> None:
        self.driver.discard(self.handle)


@frozen
class DeviceArray(OnDevice):
    """A tensor in row-major order at the start of a block. Nothing writes to it, unless it is a KV cache."""

    block: Block
    dtype: DType
    shape: tuple[int, ...]

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        return replace(self, shape=shape)

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Array:
        with self.block.driver as driver:
            (data,) = driver.read([(self.block, math.prod(self.shape) * self.dtype.itemsize)])
        return data.view(self.dtype).reshape(self.shape)


class Driver(ABC):
    """One device, which does its work as if in the order of the calls.

    Whatever touches the device is called inside `with driver:`, which translates errors and keeps other threads out.
    A driver with several queues lets them in while it transfers, allocates, frees or waits.
    """

    # DLPack's (device type, number) of this memory. None means that other libraries reach it only through the host.
    dlpack_device: tuple[int, int] | None = None

    max_concurrent_runs = 1  # of one model; more need a queue for each thread
    vector_widths: Sequence[int] = (1, 4)  # that its renderer can print
    _reopening = "Compile or load the model again to reopen it"

    def __init__(self, name: str, target: GpuTarget, capacity: int | None) -> None:
        self.name, self.target = name, target
        self.capacity = capacity  # bytes of memory, if the driver tells
        self.loss: str | None = None
        self.shaders_built = self.submissions = 0
        self._lock, self._process = threading.RLock(), os.getpid()
        self._discarded: list[Any] = []
        self._programs: OrderedDict[str, Any] = OrderedDict()

    def __enter__(self) -> Self:
        self.expect_open()
        self._lock.acquire()
        try:
            self._attach()
            while self._discarded:
                self._free(self._discarded.pop())
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if error is not None and isinstance(error, self._errors) and not isinstance(error, ChervilError):
                problem, device = " ".join(str(error).split()), f"the device {self.name!r} ({self.target.description})"
                if self._is_lost():
                    self.loss = f"{device} was lost: {problem}. {self._reopening}"
                raise DeviceError(self.loss or f"{device} failed: {problem}") from error
        finally:
            release_if_owned(self._lock)

    def expect_open(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(FORKED)
        if self.loss:
            raise DeviceError(self.loss)

    def unlocked(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Let other threads use the driver during a slow call."""
        depth = 0
        try:
            while release_if_owned(self._lock):
                depth += 1
            return function(*arguments)
        finally:
            for _ in range(depth):
                self._lock.acquire()

    def allocate(self, nbytes: int) -> Block:
        """Its contents are undefined. Raises OutOfMemory."""
        if (size := rounded(nbytes)) > self.target.max_buffer_bytes:
            problem = f"the largest buffer of {self.target.description} holds {self.target.max_buffer_bytes:,}"
            raise DeviceError(f"a tensor needs {nbytes:,} bytes, but {problem}; use smaller inputs")
        return Block(self, self._allocate(size), size)

    def discard(self, handle: Any) -> None:
        """The garbage collector may call this inside any other call, or after a fork, so freeing is deferred."""
        self._discarded.append(handle)

    def programs(self, shaders: Sequence[Shader]) -> dict[str, Any]:
        """What `launch` takes for each name. Kernels that were built recently, for any model, are not built again."""
        found = {x.name: self._programs[x.name] for x in shaders if x.name in self._programs}
        if missing := [x for x in shaders if x.name not in found]:
            found.update(zip((x.name for x in missing), self._build(missing)))
            self.shaders_built += len(missing)
        for name, program in found.items():
            self._programs[name] = program
            self._programs.move_to_end(name)
        while len(self._programs) > _MAX_CACHED_PROGRAMS:
            self._programs.popitem(last=False)
        return found

    def render(self, kernel: Kernel) -> str:
        """The kernel's source, from the kind's `render.py`, which a warm start does not import."""
        return str(import_module(f"chervil.devices.{self.target.device}.render").render(kernel))

    def compile(self, kernel: Kernel) -> str:
        """What the cache keeps of a kernel: its source, unless the device has a compiler apart from its driver."""
        return self.render(kernel)

    def assembly(self, kernel: Kernel) -> str:
        raise DeviceError(f"the device {self.name!r} does not show its machine code; use --show code")

    def to_dlpack(self, array: DeviceArray, stream: int | None, versioned: bool) -> object:
        """A capsule that keeps the array's block alive, ready for the consumer's stream. It needs no `with driver:`."""
        raise BufferError(f"the device {self.name!r} shares its memory only through the host")

    def from_dlpack(self, producer: Any) -> DeviceArray:
        """The memory of an object on `dlpack_device`, or a copy if its layout is unfit. It needs no `with driver:`."""
        raise BufferError(f"the device {self.name!r} shares its memory only through the host")

    @abstractmethod
    def write(self, block: Block, data: Array) -> None:
        """Copy contiguous bytes to the start of a block. The caller may change them as soon as this returns."""

    @abstractmethod
    def read(self, parts: Sequence[tuple[Block, int]]) -> list[Array]:
        """The given number of bytes from the start of each block, as new uint8 arrays. Either count may be 0."""

    @abstractmethod
    def copy(self, source: Block, destination: Block, offset: int, nbytes: int) -> None:
        """From the start of one block to an offset in another, whose later bytes become undefined. `nbytes` > 0."""

    @abstractmethod
    def launch(self, program: Any, blocks: Sequence[Block], arguments: Sequence[int]) -> None:
        """The first argument, the number of workgroups, is positive."""

    def launch_batch(self, batch: Batch, blocks: Sequence[Block], arguments: Sequence[Sequence[int]]) -> None:
        blocks = [*batch.constants, *blocks]
        for (program, positions), own in zip(batch.launches, arguments):
            self.launch(program, [blocks[position] for position in positions], own)

    @abstractmethod
    def submit(self) -> None:
        """Start the queued work."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for the queued work."""

    def finish_own(self) -> None:
        """Wait at least for the work that this thread has queued."""
        self.finish()

    def finish_shared(self) -> None:
        """Wait for all work that may use memory which another library knows: that library's too."""
        self.finish()

    def trim(self) -> None:
        """Make the memory of freed blocks available to other libraries and processes."""
        self.finish()

    @property
    @abstractmethod
    def _errors(self) -> tuple[type[Exception], ...]:
        """What the driver's library raises."""

    def _attach(self) -> None:  # noqa: B027
        """Make the calling thread ready to use the device."""

    @abstractmethod
    def _is_lost(self) -> bool:
        """After an error, whether the device is of no more use."""

    @abstractmethod
    def _allocate(self, nbytes: int) -> Any: ...

    @abstractmethod
    def _free(self, handle: Any) -> None:
        """Queued work may still use the buffer."""

    @abstractmethod
    def _build(self, shaders: Sequence[Shader]) -> list[Any]: ...


def release_if_owned(lock: threading.RLock) -> bool:
    """After an interrupt, only the lock knows whether this thread has it."""
    try:
        lock.release()
    except RuntimeError:
        return False
    return True


def rounded(nbytes: int) -> int:
    """The size of the block that holds `nbytes`."""
    return max(nbytes + -nbytes % ALIGNMENT, ALIGNMENT)
