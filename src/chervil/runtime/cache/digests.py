"""Remembers the digests of a model's large files, so that a warm start need not read them."""

from collections.abc import Iterable

from chervil.formats.files import Blob, OpenFile
from chervil.formats.stamps import change_stamp
from chervil.runtime.cache.disk import Cache


def remember_digests(blobs: Iterable[Blob], cache: Cache | None) -> None:
    """Gives each file the digest that is recorded under its stamp, or else hashes it and records that if it is safe."""
    for blob in blobs:
        if cache is None or blob.known_digest or not isinstance(file := blob.place, OpenFile):
            continue
        key = f"digest {change_stamp(file.status)}"
        if record := cache.get(key):
            file.assume_digest(record["digest"])
        elif (digest := file.whole_digest()) and file.has_lasting_digest:
            cache.put(key, {"digest": digest}, {})
