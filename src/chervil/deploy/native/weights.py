"""The weights file: a header of 64 bytes, and then each constant at a multiple of 64."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from chervil.formats.files import bytes_of, digest_of
from chervil.frozen import frozen
from chervil.ir.dtypes import Array
from chervil.ir.plan import ALIGNMENT

_MAGIC, _VERSION = b"CHVWGHTS", 1
# The magic, the version, the size of the file, and the digest of what follows the header.
_HEADER = struct.Struct("<8sQQ32s8x")
_WORDS_AT_A_TIME = 1 << 18


@frozen
class Weights:
    data: bytes
    offsets: Sequence[int]  # of each constant; equal ones share theirs

    @classmethod
    def of(cls, constants: Sequence[Array]) -> Weights:
        body = bytearray()
        places: dict[str, int] = {}
        offsets = []
        for data in map(bytes_of, constants):
            if (digest := digest_of(data)) not in places:
                places[digest] = _HEADER.size + len(body)
                body += data
                body += bytes(-len(body) % ALIGNMENT)
            offsets.append(places[digest])
        digest_bytes = bytes.fromhex(digest_of(memoryview(body)))
        return cls(_HEADER.pack(_MAGIC, _VERSION, _HEADER.size + len(body), digest_bytes) + body, offsets)

    @property
    def header(self) -> bytes:
        return self.data[: _HEADER.size]

    @property
    def checksum(self) -> tuple[int, int]:
        """Fletcher's: the sum of the 32-bit words and the sum of its running values, modulo 2^64."""
        words, total, weighted = np.frombuffer(self.data, "<u4"), 0, 0
        for start in range(0, words.size, _WORDS_AT_A_TIME):
            running = np.cumsum(words[start : start + _WORDS_AT_A_TIME], dtype=np.uint64)
            weighted += total * running.size + int(running.sum())
            total += int(running[-1])
        return total % 2**64, weighted % 2**64
