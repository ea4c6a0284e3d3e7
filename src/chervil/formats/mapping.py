"""Lets the compiler read a large model where it lies in the page cache, so that the weights are copied only once."""

import mmap
import os
import sys
from contextlib import suppress

from chervil.errors import ModelError
from chervil.formats.files import Blob, OpenFile, bytes_of, digest_of
from chervil.formats.stamps import change_stamp, is_settled, lease

_MIN_MAPPED_BYTES = 4 << 20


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
        if isinstance(file, tuple) and len(file) == 1:  # an array that its owner may change, such as a module's weight
            if digest_of(view := bytes_of(file[0])) != blob.digest:
                raise ModelError("a weight has changed in memory since the model was compiled")
            return view.toreadonly()
        if sys.platform != "linux" or not isinstance(file, OpenFile) or blob.size < _MIN_MAPPED_BYTES:
            return blob.read()
        try:
            mapping = mmap.mmap(file.descriptor, blob.offset + blob.size, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # a file system that maps nothing, or a file that has shrunk
            return blob.read()
        if blob.known_digest is None:
            file.whole_digest()  # before anything is made of the bytes
        self._mapped.append((blob, file, mapping))
        lease(file.descriptor, is_wanted=True)
        stamp, was_hashed = change_stamp(os.fstat(file.descriptor)), blob.is_checked and not file.has_assumed_digest
        shows_writes = file.path is None or is_settled(file.status, file.opened_ns)
        if not (was_hashed and shows_writes and stamp == change_stamp(file.status)):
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
            if change_stamp(os.fstat(file.descriptor)) != self._stamps.get(file):
                blob.verify()

    def close(self) -> None:
        self.drop_pages()
        while self._mapped:
            lease(self._mapped.pop()[1].descriptor, is_wanted=False)
