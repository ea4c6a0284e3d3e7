"""Where an engine's constants live."""

import mmap
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np

from chervil.errors import DeviceError
from chervil.ir.dtypes import Array
from chervil.ir.plan import ALIGNMENT

_HUGE_PAGE = 2 << 20
_Key = TypeVar("_Key")


class BlobPool:
    """One copy of each blob, for as long as some plan uses it."""

    def __init__(self) -> None:
        self._blobs: WeakValueDictionary[str, Array] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._blobs)

    def share(self, blobs: Mapping[str, Array]) -> None:
        for blob in blobs.values():
            blob.flags.writeable = False
        self._blobs.update(blobs)

    def gather(self, sizes: Mapping[str, int], fill: Callable[[dict[str, Array]], None]) -> dict[str, Array]:
        """The blobs with these digests. `fill` writes those that are not here yet, or raises."""
        present = {digest: blob for digest in sizes if (blob := self._blobs.get(digest)) is not None}
        missing = allocate_blobs({digest: size for digest, size in sizes.items() if digest not in present})
        fill(missing)
        self.share(missing)
        return present | missing


def allocate_blobs(sizes: Mapping[_Key, int]) -> dict[_Key, Array]:
    """Aligned parts of one block. Weights stream from memory on every run, and huge pages save TLB misses."""
    from chervil.devices.cpu import llvm

    padded = [size + -size % ALIGNMENT for size in sizes.values()]
    total = sum(padded) + ALIGNMENT
    if total >= llvm.LARGE_WEIGHTS:
        llvm.drop_pages()  # first, so that they do not add to the process's peak
    is_huge = sys.platform == "linux" and total >= _HUGE_PAGE
    try:
        block = private_memory(total + is_huge * _HUGE_PAGE)
    except OSError as error:
        raise DeviceError(f"cannot allocate {total} bytes for the model's weights: {error.strerror}") from None
    offset = 0
    if sys.platform == "linux" and is_huge:
        offset = -np.frombuffer(block, np.uint8).ctypes.data % _HUGE_PAGE
        with suppress(OSError):  # a kernel without transparent huge pages
            block.madvise(mmap.MADV_HUGEPAGE, offset, total - total % _HUGE_PAGE)  # the rest would not fill one
    parts = {}
    for (key, size), step in zip(sizes.items(), padded):
        parts[key] = np.frombuffer(block, np.uint8, size, offset)
        offset += step
    return parts


def private_memory(nbytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
