"""A saved engine's container: a header, aligned blobs and a JSON index. docs/reference/storage.md has the layout."""

import json
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.files import Blob, Bytes, OpenFile, bytes_of, digest_of, stamp, write_atomically
from chervil.ir.dtypes import Array
from chervil.ir.plan import ALIGNMENT

MAGIC = b"\x89CHV\r\n\x1a\n"
VERSION = 1
# The magic, the version, and the offset, size and digest of the index.
_HEADER = struct.Struct("<8sQQQ32s")


def has_magic(file: OpenFile) -> bool:
    return file.head(len(MAGIC)) == MAGIC


def is_chv(path: str | os.PathLike[str]) -> bool:
    try:
        return has_magic(OpenFile.open(Path(path)))
    except ModelError:
        return False


def write_chv(path: Path, index: Mapping[str, Any], blobs: Mapping[str, Blob | Array]) -> None:
    """`blobs` are keyed by their digests."""
    places, end = {}, _HEADER.size
    for digest, blob in blobs.items():
        places[digest] = [end, blob.size]
        end += blob.size + -blob.size % ALIGNMENT
    text = json.dumps({**index, "blobs": places}).encode()

    def chunks() -> Iterator[Bytes]:
        yield _HEADER.pack(MAGIC, VERSION, end, len(text), bytes.fromhex(digest_of(text)))
        for blob in blobs.values():
            yield blob.read() if isinstance(blob, Blob) else bytes_of(blob)
            yield bytes(-blob.size % ALIGNMENT)
        yield text

    write_atomically(path, chunks(), durable=True)


class Archive:
    """An open .chv file. The index is checked at once, and each blob when it is first used."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        self.label = repr(str(file.path))
        if not has_magic(file):
            raise ModelError(f"{self.label} is not a saved engine; chervil.compile opens other models")
        header = file.head(_HEADER.size)
        if len(header) < _HEADER.size:
            raise self.damaged("it ends inside its header")
        _, version, offset, size, digest = _HEADER.unpack(header)
        if version != VERSION:
            raise UnsupportedError(f"{self.label} has format version {version}; this release reads version {VERSION}")
        if offset + size != file.status.st_size:
            raise self.damaged(f"it should have {offset + size} bytes, but has {file.status.st_size}")
        self.index: dict[str, Any] = json.loads(bytes(Blob(file, size, digest.hex(), offset).read()))
        self._stamp = stamp(file.status)
        self._mapping: mmap.mmap | None = None
        self._mapped: dict[str, Array] = {}

    def blob(self, digest: str) -> Blob:
        offset, size = self.index["blobs"][digest]
        return Blob(self.file, size, digest, offset)

    def mapped(self, digest: str) -> Array:
        """A blob's bytes where they lie in the file, so that processes share them."""
        if digest not in self._mapped:
            if self._mapping is None:
                self._mapping = mmap.mmap(self.file.descriptor, self.file.status.st_size, access=mmap.ACCESS_READ)
            blob = self.blob(digest)
            data = np.frombuffer(self._mapping, np.uint8, blob.size, blob.offset)
            if digest_of(data.data) != digest:
                raise self.damaged("a checksum does not match")
            self._mapped[digest] = data
        return self._mapped[digest]

    def expect_unchanged(self) -> None:
        """Call before touching mapped bytes: a file that was rewritten in place changes them or takes them away."""
        status = os.fstat(self.file.descriptor)
        if stamp(status) != self._stamp:
            same_size = status.st_size == self.file.status.st_size
            if not (same_size and all(digest_of(data.data) == key for key, data in list(self._mapped.items()))):
                raise ModelError(f"{self.label} was overwritten while an engine was using it; load it again")
            self._stamp = stamp(status)

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.label} is damaged: {cause}")
