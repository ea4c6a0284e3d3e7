"""The compile cache: a folder of records and of the blobs that they share.

Every file is checked when it is read and renamed into place when it is written, so processes need no lock: at worst
two of them build the same plan.
"""

import json
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeAlias

from xxhash import xxh3_128

from chervil.errors import InputError
from chervil.formats.files import bytes_of, digest_of, read_into, write_atomically
from chervil.ir.dtypes import Array
from chervil.runtime.cache.serialize import Blobs, Record
from chervil.version import __version__

_DEFAULT_LIMIT = 8 << 30
_DISK_BLOCK = 4096
_MAX_READERS, _BYTES_PER_READER = 4, 8 << 20
_ABANDONED_AFTER_S = 3600
# Nothing else in the folder is ever removed.
_OWN_FILE = r"[0-9a-f]{64}\.(record|blob)|\.chervil-[0-9a-f]{16}\.tmp"

_warned: set[str] = set()
# How much this process may add to a folder before it measures the folder again.
_allowance: dict[tuple[Path, int], int] = {}


_Runner: TypeAlias = Callable[[Iterable[Callable[[], None]]], None]


def _run_serially(jobs: Iterable[Callable[[], None]]) -> None:
    for job in jobs:
        job()


class Damaged(Exception):
    """A record's blob is missing or wrong."""


@cache
def compiler_identity() -> str:
    """Changes with any source file of the compiler, since an editable install keeps its version number."""
    import llvmlite

    root = Path(__file__).parents[2]
    digests = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "cli"})
        for name in sorted(names):
            if not name.startswith("."):  # not all of the source is Python
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digests.append(digest_of(file.read()))
    return f"chervil {__version__} ({digest_of(''.join(digests).encode())[:16]}), llvmlite {llvmlite.__version__}"


class Cache:
    def __init__(self, folder: str | None, threads: int) -> None:
        self.threads = threads
        folder = folder or os.environ.get("CHERVIL_CACHE_DIR") or _user_folder()
        self.folder = Path(os.path.abspath(os.path.expanduser(folder or "")), "plans")
        limit = os.environ.get("CHERVIL_CACHE_LIMIT") or str(_DEFAULT_LIMIT)
        if not limit.isdecimal():
            raise InputError(f"CHERVIL_CACHE_LIMIT must be a number of bytes, not {limit!r}")
        self.limit = int(limit) if folder else 0

    def get(self, key: str) -> Record | None:
        if not self.limit:
            return None
        path = self._record_path(key)
        try:
            checksum, _, text = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(path, text):
            return None
        record: Record = json.loads(text)
        with suppress(OSError):  # a read-only cache still serves
            for used in (path, *map(self._blob_path, record.get("blobs", ()))):
                os.utime(used)
        return record

    def fill(self, checksums: Mapping[str, str], blobs: Mapping[str, Array]) -> None:
        """Read blobs into these arrays. A damaged one is removed, so that `put` writes it again.

        `get` gives their "checksums" with the record. The digests would take longer to compute than the files to read.
        """
        waiting, intact = sorted(blobs, key=lambda digest: blobs[digest].size), set()

        def work() -> None:
            with suppress(IndexError):
                while digest := waiting.pop():
                    if self._read(digest, blobs[digest]) == checksums[digest]:
                        intact.add(digest)

        # Reading and hashing are most of a warm start, and release the GIL.
        count = min(self.threads, _MAX_READERS, sum(blob.size for blob in blobs.values()) // _BYTES_PER_READER)
        helpers = []
        with suppress(RuntimeError):  # a container may allow no more threads
            for _ in range(count - 1):
                (helper := threading.Thread(target=work)).start()
                helpers.append(helper)
        work()
        for helper in helpers:
            helper.join()
        if damaged := blobs.keys() - intact:
            self._remove(damaged)
            raise Damaged

    def put(self, key: str, record: Record, blobs: Blobs, run: _Runner = _run_serially) -> None:
        """`run` may write the blobs on several threads."""
        if not self.limit:
            return
        path, checksums = self._record_path(key), dict.fromkeys(blobs, xxh3_128().hexdigest())
        record = record | {"checksums": checksums} if blobs else record
        text = json.dumps(record).encode()
        size = sum(map(_on_disk, [len(text), *(blob.size for blob in blobs.values())]))
        if size > self.limit:
            return
        added: list[str] = []
        errors: list[OSError] = []

        def write(digest: str) -> None:
            checksums[digest] = xxh3_128(bytes_of(blobs[digest])).hexdigest()
            with suppress(OSError):
                return os.utime(self._blob_path(digest))
            try:
                if not errors:
                    write_atomically(self._blob_path(digest), [bytes_of(blobs[digest])])
                    added.append(digest)
            except OSError as error:
                errors.append(error)

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            run([partial(write, digest) for digest in blobs])
            if errors:
                raise errors[0]
            text = json.dumps(record).encode()
            write_atomically(path, [_checksum(path, text), b"\n", text])
            self._evict(size)
        except OSError as error:
            self._remove(added)  # on a full disk, the user needs the space more
            _warn_once(str(self.folder), f"cannot write to the cache {str(self.folder)!r} ({error.strerror})")

    def _read(self, digest: str, destination: Array) -> str | None:
        try:
            with open(self._blob_path(digest), "rb", buffering=0) as file:
                return read_into(file.fileno(), 0, destination.data, xxh3_128)
        except OSError:
            return None

    def _remove(self, digests: Iterable[str]) -> None:
        for digest in digests:
            with suppress(OSError):
                self._blob_path(digest).unlink()

    def _evict(self, added: int) -> None:
        """Remove the files that were used longest ago until the rest fit, and those that a killed writer left."""
        account = self.folder, self.limit
        _allowance[account] = _allowance.get(account, 0) - added
        if _allowance[account] >= 0:
            return
        files = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError, PermissionError):  # Windows refuses a file that is in use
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
            with suppress(FileNotFoundError, PermissionError):
                os.unlink(path)
            total -= size
        _allowance[account] = min(self.limit - total, self.limit // 64)

    def _record_path(self, key: str) -> Path:
        return self.folder / f"{digest_of(f'{compiler_identity()} {key}'.encode())}.record"

    def _blob_path(self, digest: str) -> Path:
        return self.folder / f"{digest}.blob"


def _user_folder() -> str | None:
    from platformdirs import user_cache_dir

    with suppress(RuntimeError):  # containers often run as a user who has no home
        if os.path.isabs(folder := user_cache_dir("chervil")):
            return folder
    _warn_once("", "there is no home folder for the cache, and CHERVIL_CACHE_DIR is not set")
    return None


def _warn_once(folder: str, problem: str) -> None:
    if folder not in _warned:
        _warned.add(folder)
        warnings.warn(f"{problem}; plans will not be kept", RuntimeWarning, stacklevel=2)


def _checksum(path: Path, text: bytes) -> bytes:
    """It covers the name too, so that one record cannot stand in for another."""
    return digest_of(path.name.encode() + text).encode()


def _on_disk(size: int) -> int:
    return size + _DISK_BLOCK - size % _DISK_BLOCK


def memoized(cache: Cache | None, key: str, find: Callable[[], Record]) -> Record:
    """What `find` gives, which takes long enough to be worth a record."""
    if cache is None or (record := cache.get(key)) is None:
        record = find()
        if cache:
            cache.put(key, record, {})
    return record
