"""Allocates from a stream-ordered pool where the driver has one, and frees without waiting for the GPU."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from cuda.bindings import driver as bindings

from chervil.devices.cuda.api import Call, CudaError
from chervil.devices.cuda.discovery import GpuInfo
from chervil.devices.cuda.streams import Resource, Stream
from chervil.devices.gpu.driver import OutOfMemory

MAX_IDLE_BYTES = 256 << 20  # that the pool keeps beyond those in use
_MAX_DEFERRED_BYTES, _MAX_DEFERRED = 64 << 20, 256


class Pool:
    """Call its methods under the driver's lock. `wait` is a `Call` that releases the lock meanwhile."""

    def __init__(self, call: Call, wait: Call, gpu: GpuInfo, streams: Sequence[Stream]) -> None:
        self._call, self._wait, self._streams = call, wait, streams
        self._handle: Any = None
        self._used_bytes = self._threshold = 0
        # What cannot be freed in a stream's order waits here, until the host has seen its work finish.
        self._deferred: list[Resource] = []
        if gpu.has_memory_pools:
            properties = bindings.CUmemPoolProps()
            properties.allocType = bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = gpu.ordinal
            with suppress(CudaError):  # as under a limit on the address space
                self._handle = call("cuMemPoolCreate", properties)  # the default pool's settings are not ours to change

    def allocate(self, nbytes: int, stream: Stream) -> Resource:
        with suppress(OutOfMemory):
            return self._allocate(nbytes, stream, self._handle)
        self.trim()
        return self._allocate(nbytes, stream, None)  # a pool grows in larger steps, so this may still fit

    def free(self, resource: Resource) -> None:
        if not resource.is_tracked:
            resource.uses = {stream: stream.queued for stream in self._streams}
        if not resource.is_exported and (resource.release is None or resource.is_idle):
            self._release(resource)
            return
        self._deferred.append(resource)
        if len(self._deferred) > _MAX_DEFERRED or sum(x.nbytes for x in self._deferred) > _MAX_DEFERRED_BYTES:
            self._release_all()

    def release_idle(self) -> None:
        for resource in [x for x in self._deferred if not x.is_exported and x.is_idle]:
            self._deferred.remove(resource)
            self._release(resource)

    def trim(self) -> None:
        """Give all that was freed back to the driver."""
        self._release_all()
        for stream in self._streams:  # the pool keeps memory until the host has seen its free finish
            stream.synchronize()
        if self._handle is not None:
            self._call("cuMemPoolTrimTo", self._handle, 0)

    def _allocate(self, nbytes: int, stream: Stream, pool: Any) -> Resource:
        try:
            if pool is None:
                address = int(self._call("cuMemAlloc", nbytes))
                return Resource(partial(self._call, "cuMemFree", address), address, nbytes)
            memory = Resource(None, int(self._call("cuMemAllocFromPoolAsync", nbytes, pool, stream.handle)), nbytes)
        except CudaError as error:
            if error.status == bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise OutOfMemory from None
            raise
        stream.access([memory], [memory])
        self._count(nbytes)
        return memory

    def _release_all(self) -> None:
        """Only the whole context's wait covers the streams of those who got memory through DLPack."""
        deferred, self._deferred = self._deferred, []
        try:
            if deferred:
                self._wait("cuCtxSynchronize")
        except BaseException:
            self._deferred += deferred
            raise
        for resource in deferred:
            self._release(resource)

    def _release(self, resource: Resource) -> None:
        if resource.release:
            resource.release()
            return
        stream = next(reversed(resource.uses))  # one that used it, so that no other is held up
        stream.access([resource], [resource])
        self._call("cuMemFreeAsync", resource.address, stream.handle)
        self._count(-resource.nbytes)

    def _count(self, nbytes: int) -> None:
        """At each synchronisation the driver shrinks the pool to its threshold, which includes the bytes in use."""
        self._used_bytes += nbytes
        if not MAX_IDLE_BYTES // 2 <= self._threshold - self._used_bytes <= MAX_IDLE_BYTES:
            self._threshold = self._used_bytes + MAX_IDLE_BYTES * 3 // 4
            attribute = bindings.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            self._call("cuMemPoolSetAttribute", self._handle, attribute, bindings.cuuint64_t(self._threshold))
