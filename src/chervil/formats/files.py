"""Bytes that are known by their digest, and files that appear whole or not at all."""

from __future__ import annotations

import os
import stat
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from blake3 import blake3

from chervil.errors import ModelError
from chervil.formats import stamps, system
from chervil.frozen import frozen
from chervil.ir.dtypes import Array

Bytes: TypeAlias = bytes | memoryview

# Small enough to be hashed while it is still in the core's cache.
_CHUNK = 1 << 18
_MAX_IN_MEMORY = 4 << 20
# A smaller file is hashed as fast as its digest could be looked up.
_MIN_DEFERRED_BYTES = 4 << 20


def digest_of(data: Bytes) -> str:
    return blake3(data).hexdigest()


def bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def read_into(descriptor: int, offset: int, destination: memoryview, new_hasher: Callable[[], Any] = blake3) -> str:
    """Fill `destination` from a file, and return the digest of what there was to read."""
    hasher, done = new_hasher(), 0
    while done < len(destination):
        count = system.read_at(descriptor, offset + done, destination[done : done + _CHUNK])
        if not count:
            break
        hasher.update(destination[done : done + count])
        done += count
    return str(hasher.hexdigest())


def exists(path: Path) -> bool:
    """False only if there is no such name. A broken link exists, and a failure to look is an error."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from None
    return True


def write_atomically(path: Path, chunks: Iterable[Bytes], durable: bool = False) -> None:
    """Whoever has the earlier file open keeps it. A `durable` file also survives a power cut."""
    temporary = path.with_name(f".chervil-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):
                os.chmod(temporary, stat.S_IMODE(path.stat().st_mode))
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        system.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.chmod(temporary, stat.S_IWRITE)  # Windows removes no read-only file
        with suppress(OSError):
            temporary.unlink()
        raise


class OpenFile:
    """A file that stays readable when its name is removed or given to another. Reads share no position."""

    def __init__(self, descriptor: int, path: Path | None) -> None:
        self.descriptor, self.path = descriptor, path
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.status, self.opened_ns = os.fstat(descriptor), time.time_ns()
        self._digest: str | None = None
        self.has_assumed_digest = False
        self.has_lasting_digest = False  # it holds for as long as the file's stamp stays what `status` says

    @classmethod
    def open(cls, path: Path) -> OpenFile:
        try:
            file = cls(system.open_for_reading(path), path.absolute())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', error)}") from None
        if not stat.S_ISREG(file.status.st_mode):
            kind = "a folder" if stat.S_ISDIR(file.status.st_mode) else "a pipe or a device"
            raise ModelError(f"cannot read {str(path)!r}: expected a file, but it is {kind}")
        return file

    def is_at_path(self) -> bool:
        """Whether another process would find this file, as it was opened, under its name."""
        try:
            return self.path is not None and stamp(self.path.stat()) == stamp(self.status)
        except OSError:
            return False

    def chunks(self, offset: int, size: int) -> Iterator[memoryview]:
        for start in range(0, size, _CHUNK):
            chunk = np.empty(min(_CHUNK, size - start), np.uint8).data
            yield chunk[: system.read_at(self.descriptor, offset + start, chunk)]

    def digest(self, offset: int, size: int) -> str:
        hasher = blake3()
        try:
            for chunk in self.chunks(offset, size):
                hasher.update(chunk)
        except OSError as error:
            raise ModelError(f"cannot read {str(self.path)!r}: {error.strerror}") from None
        return hasher.hexdigest()

    def whole_digest(self) -> str:
        if self._digest is None:
            is_safe = stamps.is_settled(self.status, self.opened_ns) and stamps.stamps_next_write(self.descriptor)
            self._digest = self.digest(0, self.status.st_size)
            before, after = map(stamps.change_stamp, (self.status, os.fstat(self.descriptor)))
            self.has_lasting_digest = is_safe and before == after
        return self._digest

    def assume_digest(self, digest: str) -> None:
        """Unless it is known already. Whatever is read of the file is still checked against it."""
        if self._digest is None:
            self.has_assumed_digest, self._digest = True, digest

    def head(self, size: int) -> bytes:
        return b"".join(self.chunks(0, size))


def stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@frozen
class Blob:
    """Bytes in memory or in a file. Each read checks them, so a file that has changed is never taken for the old."""

    place: bytes | OpenFile | Path | tuple[Array, ...]
    size: int
    known_digest: str | None  # None for a whole open file, which is hashed when its digest is first needed
    offset: int = 0
    is_checked: bool = False  # whether the digest is this open file's own

    @classmethod
    def of_file(cls, file: OpenFile) -> Blob:
        size = file.status.st_size
        return cls(file, size, file.digest(0, size) if size < _MIN_DEFERRED_BYTES else None, is_checked=True)

    @classmethod
    def of_bytes(cls, data: Bytes) -> Blob:
        return cls.of_arrays((np.frombuffer(data, np.uint8),)).stored()

    @classmethod
    def of_arrays(cls, arrays: tuple[Array, ...]) -> Blob:
        """Their bytes one after the other, without a copy."""
        hasher = blake3()
        for array in arrays:
            hasher.update(bytes_of(array))
        return cls(arrays, sum(array.nbytes for array in arrays), hasher.hexdigest())

    def stored(self) -> Blob:
        """Without its arrays. Large data goes to an unnamed file, if the disk has space for one."""
        if not isinstance(self.place, tuple):
            return self
        if self.size > _MAX_IN_MEMORY:
            import tempfile

            with suppress(OSError), tempfile.TemporaryFile() as file:
                file.writelines(map(bytes_of, self.place))
                file.flush()
                return Blob(OpenFile(os.dup(file.fileno()), None), self.size, self.digest, is_checked=True)
        return Blob(b"".join(map(bytes_of, self.place)), self.size, self.digest)

    @property
    def digest(self) -> str:
        if self.known_digest is not None:
            return self.known_digest
        assert isinstance(self.place, OpenFile)
        return self.place.whole_digest()

    @property
    def path(self) -> Path | None:
        if isinstance(self.place, OpenFile):
            return self.place.path
        return self.place if isinstance(self.place, Path) else None

    def read(self) -> memoryview:
        """A copy, which outlives any change to the file."""
        if isinstance(self.place, tuple):
            return memoryview(b"".join(map(bytes_of, self.place)))
        if isinstance(self.place, bytes):
            return memoryview(self.place)
        file = self.place if isinstance(self.place, OpenFile) else OpenFile.open(self.place)
        data = np.empty(self.size, np.uint8).data
        try:
            digest = read_into(file.descriptor, self.offset, data)
        except OSError as error:
            raise ModelError(f"cannot read {str(self.path)!r}: {error.strerror}") from None
        self._expect(digest)
        return data.toreadonly()

    def verify(self) -> None:
        """The check of `read`, for a file that is open."""
        assert isinstance(self.place, OpenFile)
        self._expect(self.place.digest(self.offset, self.size))

    def _expect(self, digest: str) -> None:
        if digest != self.digest:
            raise ModelError(f"{str(self.path)!r} is damaged, or has changed since it was opened")

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.place, Path) or (isinstance(self.place, OpenFile) and self.place.is_at_path()):
            return Blob, (self.path, self.size, self.digest, self.offset)
        return Blob.of_bytes, (bytes(self.read()),)
