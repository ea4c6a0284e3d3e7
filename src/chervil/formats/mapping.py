"""Lets the compiler read a large model where it lies in the page cache, so that the weights are copied only once."""

import mmap
import os
import sys
from contextlib import suppress

from chervil.formats.files import Blob, OpenFile

_MIN_MAPPED_BYTES = 4 << 20
# A write this soon after the last may leave the timestamps as they were: one tick, and FAT's two seconds.
_TICK_NS, _COARSE_NS = 20_000_000, 2_000_000_000


class MappedBlobs:
    """The views that it gives must not be used after `close`.

    Touching the mapping of a file that was cut short ends the process. So each file is leased where Linux allows
    it, which makes a writer wait until `close`.
    """

    def __init__(self) -> None:
        self._mapped: list[tuple[Blob, OpenFile, mmap.mmap]] = []
        self._stamps: dict[OpenFile, tuple[int, ...]] = {}

    def read(self, blob: Blob) -> memoryview:
        file = blob.place
        if sys.platform != "linux" or not isinstance(file, OpenFile) or blob.size < _MIN_MAPPED_BYTES:
            return blob.read()
        try:
            mapping = mmap.mmap(file.descriptor, blob.offset + blob.size, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # a file system that maps nothing, or a file that has shrunk
            return blob.read()
        self._mapped.append((blob, file, mapping))
        _lease(file, is_wanted=True)
        stamp, opened = _stamp(os.fstat(file.descriptor)), file.status
        precision = _TICK_NS if opened.st_ctime_ns % 1_000_000 else _COARSE_NS
        is_settled = file.path is None or file.opened_ns - opened.st_ctime_ns > precision
        if not (blob.is_checked and is_settled and stamp == _stamp(opened)):
            blob.verify()
        self._stamps[file] = stamp
        return memoryview(mapping)[blob.offset :]

    def drop_pages(self) -> None:
        """They return from the page cache when they are next touched."""
        if sys.platform == "linux":
            for _, _, mapping in self._mapped:
                with suppress(OSError):  # a process may have locked all of its memory
                    mapping.madvise(mmap.MADV_DONTNEED)

    def expect_unchanged(self) -> None:
        """Call before keeping anything that was made of the views."""
        for blob, file, _ in self._mapped:
            if _stamp(os.fstat(file.descriptor)) != self._stamps.get(file):
                blob.verify()

    def close(self) -> None:
        self.drop_pages()
        while self._mapped:
            _lease(self._mapped.pop()[1], is_wanted=False)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _lease(file: OpenFile, is_wanted: bool) -> None:
    if sys.platform == "linux":
        import fcntl
        import signal

        with suppress(OSError):  # only the file's owner may, and only while nobody writes to it
            fcntl.fcntl(file.descriptor, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO would end the process
            fcntl.fcntl(file.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK if is_wanted else fcntl.F_UNLCK)
