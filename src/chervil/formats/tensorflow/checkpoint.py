"""The variables of a SavedModel: an index, which is a LevelDB table, and the data files that it points into."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building.validate import Opaque
from chervil.formats.detect import is_lfs_pointer
from chervil.formats.protobuf import fields, varint
from chervil.formats.tensorflow import protos
from chervil.installing import missing_extra
from chervil.ir.dtypes import OBJECT, Array

try:
    import google_crc32c
except ImportError as error:
    raise UnsupportedError(missing_extra("a SavedModel", "tensorflow", error)) from None

INDEX = "variables/variables.index"

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
# The fields of an entry, and those of the header, which has the empty key.
_TYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM, _SLICES = range(1, 8)
_SHARDS, _IS_BIG_ENDIAN = 1, 2


class Checkpoint:
    def __init__(self, open_external: Callable[[str], memoryview]) -> None:
        self._open_external = cache(open_external)
        try:
            self._entries = {protos.text_in(key): _message(entry) for key, entry in _table(self._open(INDEX))}
        except (ValueError, IndexError) as error:
            raise ModelError(f"{INDEX} is truncated or damaged ({error})") from None
        header = self._entries.get("", {})
        self._shards = _number(header, _SHARDS)
        if _number(header, _IS_BIG_ENDIAN):
            raise UnsupportedError("its variables were saved on a big-endian machine")

    def array(self, key: str) -> Array | Opaque:
        if key not in self._entries:
            raise ModelError(f"{INDEX} lacks the variable {key!r}; it may belong to another model")
        entry = self._entries[key]
        dtype = Opaque("a partitioned variable") if _SLICES in entry else protos.element_type(_number(entry, _TYPE))
        if isinstance(dtype, Opaque):
            return dtype
        shape = protos.shape_of(protos.parsed(protos.TensorShapeProto(), entry.get(_SHAPE, memoryview(b"")))) or ()
        name = f"variables/variables.data-{_number(entry, _SHARD):05}-of-{self._shards:05}"
        data = self._open(name)[_number(entry, _OFFSET) :][: _number(entry, _SIZE)]
        try:
            if len(data) < _number(entry, _SIZE):
                raise ValueError("it ends too early")
            if dtype == OBJECT:
                return np.array(_strings(data, math.prod(shape)), object).reshape(shape)
            _verify(data, entry.get(_CHECKSUM, b""))
            return np.require(np.frombuffer(data, dtype).reshape(shape), requirements="A")
        except ValueError as error:
            raise ModelError(f"{name} is truncated, damaged or from another save ({error}, at {key!r})") from None

    def _open(self, name: str) -> memoryview:
        try:
            return self._open_external(name)
        except ModelError as error:
            hint = "give the whole folder that was saved, with variables/ beside saved_model.pb"
            raise ModelError(f"this is a SavedModel without its variables ({error}); {hint}") from None


def _table(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    if len(data) < _FOOTER_BYTES or data[-len(_MAGIC) :] != _MAGIC:
        raise ValueError(
            "it is a Git LFS pointer; run `git lfs pull`" if is_lfs_pointer(data) else "it lacks its footer"
        )
    (_, _, *index), _ = _varints(data[-_FOOTER_BYTES:], 0, 4)
    for _, handle in _block(data, *index):
        yield from _block(data, *_varints(handle, 0, 2)[0])


def _block(data: memoryview, offset: int, size: int) -> Iterator[tuple[bytes, memoryview]]:
    """After a block come its kind of compression and its checksum. It ends in a list of offsets, which we skip."""
    block = data[offset : offset + size]
    _verify(data[offset : offset + size + 1], data[offset + size + 1 : offset + size + 5])
    if data[offset + size]:
        raise UnsupportedError(f"{INDEX} is compressed")
    end, position, key = size - 4 - 4 * int.from_bytes(block[-4:], "little"), 0, b""
    while position < end:
        (shared, own, length), position = _varints(block, position, 3)
        key = key[:shared] + block[position : position + own]
        position += own + length
        yield key, block[position - length : position]


def _strings(data: memoryview, count: int) -> list[str]:
    """All the lengths, their checksum, and then all the contents."""
    lengths, start = _varints(data, 0, count)
    ends = np.cumsum([start + 4, *lengths])
    if ends[-1] != len(data):
        raise ValueError("the strings do not fill their place")
    return [protos.text_in(bytes(data[a:b])) for a, b in pairwise(ends)]


def _verify(data: memoryview, stored: memoryview | bytes) -> None:
    """LevelDB stores a CRC-32C rotated and offset."""
    crc = google_crc32c.value(bytes(data))
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != int.from_bytes(stored, "little"):
        raise ValueError("a checksum does not match")


def _varints(data: memoryview, position: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number, position = varint(data, position, len(data))
        numbers.append(number)
    return numbers, position


def _message(data: memoryview) -> dict[int, memoryview]:
    return {tag >> 3: data[start:end] for tag, start, end in fields(data, 0, len(data))}


def _number(message: dict[int, memoryview], field: int) -> int:
    return varint(message[field], 0, len(message[field]))[0] if field in message else 0
