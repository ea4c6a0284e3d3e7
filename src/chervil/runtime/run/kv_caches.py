"""The memory of tensors that a plan appends to in place."""

import math
import mmap
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import Data
from chervil.errors import DeviceError
from chervil.ir.dtypes import Array, DType
from chervil.ir.plan import allocate
from chervil.runtime.cache.blobs import private_memory

_MIN_CAPACITY = 64
_MIN_MAPPED_BYTES = 1 << 16


class KvCaches:
    """Buffers on the device, each with the same capacity along its own axis. The state knows how much is in use."""

    def __init__(self, device: Device, axes: Mapping[str, int], value_of: Callable[[str], Data], needed: int) -> None:
        """Copies the values one at a time, into buffers that hold at least `needed` positions."""
        self.axes, self._device = axes, device
        self.buffers: dict[str, Data] = {}
        # The names of those that are alike, by the sizes before and after the axis.
        self._alike: dict[tuple[tuple[int, ...], tuple[int, ...]], list[str]] = {}
        position_bytes = 1
        for name, axis in axes.items():
            x = value_of(name)
            self._alike.setdefault(sizes := (x.shape[:axis], x.shape[axis + 1 :]), []).append(name)
            position_bytes = max(position_bytes, math.prod(map(math.prod, sizes)) * x.dtype.itemsize)
        self._max_capacity = device.max_tensor_bytes // position_bytes
        self._move(lambda name: np.asarray(value_of(name)), needed)

    def shapes(self, length: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for (before, after), names in self._alike.items():
            shapes |= dict.fromkeys(names, (*before, length, *after))
        return shapes

    def read(self, name: str, length: int) -> Array:
        """On the host, this is a view of the buffer."""
        return prefix(np.asarray(self.buffers[name]), self.axes[name], length)

    def reserve(self, needed: int, keep: int) -> None:
        """Make the capacity at least `needed`. The first `keep` positions stay the same, even if this fails."""
        if needed > self._capacity:
            self._move(lambda name: self.read(name, keep), needed)

    def _move(self, contents: Callable[[str], Array], needed: int) -> None:
        """Each old buffer goes before the next is copied, so growing does not double the memory."""
        self._capacity = -1  # until all are alike again
        capacity = max(needed, min(max(2 * needed, _MIN_CAPACITY), self._max_capacity))
        for name, axis in self.axes.items():
            old = contents(name)
            new = _untouched((*old.shape[:axis], capacity, *old.shape[axis + 1 :]), old.dtype)
            prefix(new, axis, old.shape[axis])[...] = old
            self.buffers[name] = self._device.upload(new, is_blank=not old.size)
        self._capacity = capacity


def prefix(array: Array, axis: int, length: int) -> Array:
    return array[(slice(None),) * axis + (slice(length),)]


def _untouched(shape: tuple[int, ...], dtype: DType) -> Array:
    """Only the pages that are written take memory, which neither the heap nor huge pages would ensure."""
    try:
        if (nbytes := math.prod(shape) * dtype.itemsize) < _MIN_MAPPED_BYTES:
            return np.ndarray(shape, dtype, allocate(nbytes))
        block = private_memory(nbytes)
    except (MemoryError, OSError, OverflowError, ValueError) as error:
        raise DeviceError(f"the state needs more memory than there is: {error}") from None
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without transparent huge pages
            block.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, dtype, block)
