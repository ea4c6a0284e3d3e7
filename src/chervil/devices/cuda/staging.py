"""Copies between the host and the device, through pinned memory, so that a copy is queued like a launch."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chervil.devices.cuda.api import Call, CudaError
from chervil.devices.cuda.streams import Resource, Stream
from chervil.ir.dtypes import Array

_MIN_BYTES, _MAX_BYTES = 1 << 20, 64 << 20
_CHUNK_BYTES = 1 << 20  # the host copies one chunk while the GPU copies the one before
_MIN_UNLOCKED_BYTES = 1 << 16
_ALIGNMENT = 256


class Staging:
    """A stream's pinned buffer, for one thread. It fills from its start, and is empty again after a wait."""

    def __init__(self, stream: Stream, call: Call, unlocked: Callable[..., Any]) -> None:
        self.stream, self._call, self._unlocked = stream, call, unlocked
        self._address, self._bytes, self._end = 0, np.empty(0, np.uint8), 0

    def upload(self, memory: Resource, data: Array) -> None:
        for start in range(0, data.size, _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            if self._end + chunk.size > self._bytes.size:
                self._make_room()
            offset = self._reserve(chunk.size)
            self._copy(self._bytes[offset : offset + chunk.size], chunk)
            self.stream.access([memory], [memory])
            source, stream = self._address + offset, self.stream.handle
            self._call("cuMemcpyHtoDAsync", memory.address + start, source, chunk.size, stream)

    def download(self, parts: Sequence[tuple[Resource, int]]) -> list[Array]:
        arrays, pending = [np.empty(nbytes, np.uint8) for _, nbytes in parts], list[tuple[Array, int]]()
        for (memory, nbytes), array in zip(parts, arrays):
            for start in range(0, nbytes, _CHUNK_BYTES):
                chunk = array[start : start + _CHUNK_BYTES]
                if self._end + chunk.size > self._bytes.size:
                    self._collect(pending)
                    self._make_room()
                pending.append((chunk, offset := self._reserve(chunk.size)))
                self.stream.access([memory])
                destination, stream = self._address + offset, self.stream.handle
                self._call("cuMemcpyDtoHAsync", destination, memory.address + start, chunk.size, stream)
        self._collect(pending)
        return arrays

    def synchronize(self) -> None:
        self.stream.synchronize()
        self._end = 0

    def _collect(self, pending: list[tuple[Array, int]]) -> None:
        self.synchronize()
        while pending:
            chunk, offset = pending.pop()
            self._copy(chunk, self._bytes[offset : offset + chunk.size])

    def _reserve(self, nbytes: int) -> int:
        offset = self._end
        self._end += nbytes + -nbytes % _ALIGNMENT
        return offset

    def _copy(self, destination: Array, source: Array) -> None:
        if source.size < _MIN_UNLOCKED_BYTES:
            destination[:] = source
        else:
            self._unlocked(np.copyto, destination, source)

    def _make_room(self) -> None:
        """It grows until a run's inputs and outputs fit. Allocating and freeing pinned memory may wait for the GPU."""
        self.synchronize()
        if self._bytes.size < _MAX_BYTES:
            old, nbytes = self._address, max(4 * self._bytes.size, _MIN_BYTES)
            try:
                address = int(self._unlocked(self._call, "cuMemHostAlloc", nbytes, 0))
            except CudaError:
                if old:  # which serves too, with more waits
                    return
                raise
            self._address, self._bytes = address, np.asarray((ctypes.c_uint8 * nbytes).from_address(address))
            if old:
                self._unlocked(self._call, "cuMemFreeHost", old)
