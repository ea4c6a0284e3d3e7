"""The compile cache: a folder of records and of the blobs that they share.

Every file is checked when it is read and renamed into place when it is written, so processes need no lock: at worst
two of them build the same plan.
"""

import json
import os
import re
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from chervil.errors import InputError
from chervil.formats.files import bytes_of, digest_of, read_into, write_atomically
from chervil.ir.dtypes import Array
from chervil.runtime.records import Blobs, Record
from chervil.version import __version__

_DEFAULT_LIMIT = 8 << 30
_DISK_BLOCK = 4096
_ABANDONED_AFTER_S = 3600
# Nothing else in the folder is ever removed.
_OWN_FILE = r"[0-9a-f]{64}\.(record|blob)|\.chervil-[0-9a-f]{16}\.tmp"

_warned: set[Path] = set()
# How much this process may add to a folder before it measures the folder again.
_allowance: dict[tuple[Path, int], int] = {}


class Damaged(Exception):
    """A record's blob is missing or wrong."""


@cache
def compiler_identity() -> str:
    """Changes with any source file of the compiler, since an editable install keeps its version number."""
    import llvmlite

    root = os.path.dirname(os.path.dirname(__file__))
    digests = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "cli"})
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("."):
                with open(os.path.join(folder, name), "rb") as file:
                    digests.append(digest_of(file.read()))
    return f"chervil {__version__} ({digest_of(''.join(digests).encode())[:16]}), llvmlite {llvmlite.__version__}"


class Cache:
    def __init__(self, folder: str | None) -> None:
        folder = folder or os.environ.get("CHERVIL_CACHE_DIR")
        if not folder:
            from platformdirs import user_cache_dir

            folder = user_cache_dir("chervil")
        self.folder = Path(os.path.abspath(os.path.expanduser(folder)), "plans")
        limit = os.environ.get("CHERVIL_CACHE_LIMIT") or str(_DEFAULT_LIMIT)
        if not limit.isdecimal():
            raise InputError(f"CHERVIL_CACHE_LIMIT must be a number of bytes, not {limit!r}")
        self.limit = int(limit)

    def get(self, key: str) -> Record | None:
        path = self._record_path(key)
        try:
            checksum, _, text = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if not self.limit or checksum != _checksum(path, text):
            return None
        record: Record = json.loads(text)
        with suppress(OSError):  # a read-only cache still serves
            for used in (path, *map(self._blob_path, record.get("blobs", ()))):
                os.utime(used)
        return record

    def fill(self, blobs: Mapping[str, Array]) -> None:
        """Read blobs into these arrays. A damaged one is removed, so that `put` writes it again."""
        damaged = [digest for digest, blob in blobs.items() if not self._read(digest, blob)]
        for digest in damaged:
            with suppress(OSError):
                self._blob_path(digest).unlink()
        if damaged:
            raise Damaged

    def put(self, key: str, record: Record, blobs: Blobs) -> None:
        path, text = self._record_path(key), json.dumps(record).encode()
        size = sum(map(_on_disk, [len(text), *(blob.size for blob in blobs.values())]))
        if size > self.limit:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for digest, blob in blobs.items():
                try:
                    os.utime(self._blob_path(digest))
                except OSError:
                    write_atomically(self._blob_path(digest), [bytes_of(blob)])
            write_atomically(path, [_checksum(path, text), b"\n", text])
            self._make_room(size)
        except OSError as error:
            if self.folder not in _warned:
                _warned.add(self.folder)
                message = f"cannot write to the cache {str(self.folder)!r} ({error.strerror}); plans will not be kept"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _read(self, digest: str, destination: Array) -> bool:
        try:
            with open(self._blob_path(digest), "rb", buffering=0) as file:
                return read_into(file.fileno(), 0, destination.data) == digest
        except OSError:
            return False

    def _make_room(self, added: int) -> None:
        """Remove the files that were used longest ago until the rest fit, and those that a killed writer left."""
        account = self.folder, self.limit
        _allowance[account] = _allowance.get(account, 0) - added
        if _allowance[account] >= 0:
            return
        files = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if re.fullmatch(_OWN_FILE, entry.name):
                    status = entry.stat()
                    if not entry.name.endswith(".tmp"):
                        files.append((status.st_mtime_ns, _on_disk(status.st_size), entry.path))
                    elif time.time() - status.st_mtime > _ABANDONED_AFTER_S:
                        os.unlink(entry.path)
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total <= self.limit:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
            total -= size
        _allowance[account] = min(self.limit - total, self.limit // 64)

    def _record_path(self, key: str) -> Path:
        return self.folder / f"{digest_of(f'{compiler_identity()} {key}'.encode())}.record"

    def _blob_path(self, digest: str) -> Path:
        return self.folder / f"{digest}.blob"


def _checksum(path: Path, text: bytes) -> bytes:
    """It covers the name too, so that one record cannot stand in for another."""
    return digest_of(path.name.encode() + text).encode()


def _on_disk(size: int) -> int:
    return size + _DISK_BLOCK - size % _DISK_BLOCK
