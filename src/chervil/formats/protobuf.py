"""Protobuf's wire format, read in place so that weights are not copied. What is not a message raises ValueError."""

import struct
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from chervil.ir.dtypes import Array

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_WIDTHS = {_FIXED64: 8, _FIXED32: 4}
_MAX_DEPTH = 100  # as in the protobuf library


def fields(data: memoryview, position: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The tag of each, which is 8 times its number plus its wire type, and where its content starts and ends."""
    while position < stop:
        head, tag, start = position, data[position], position + 1
        if tag > 127:
            tag, start = varint(data, head, stop)
        if tag < 8 or (wire_type := tag & 7) not in (_VARINT, _DELIMITED, _FIXED32, _FIXED64):
            raise ValueError(f"byte {head} does not start a field")
        if wire_type in _WIDTHS:
            position = start + _WIDTHS[wire_type]
        else:
            if start < stop and (number := data[start]) < 128:
                position = start + 1
            else:
                number, position = varint(data, start, stop)
            if wire_type == _DELIMITED:
                start, position = position, position + number
        if position > stop:
            raise ValueError(f"the field at byte {head} lacks its last {position - stop:,} bytes")
        yield tag, start, position


def varint(data: memoryview, start: int, stop: int) -> tuple[int, int]:
    number = 0
    for position in range(start, min(start + 10, stop)):
        number |= (data[position] & 127) << 7 * (position - start)
        if data[position] < 128:
            return number, position + 1
    raise ValueError(f"the number at byte {start} has no end")


class Kind(NamedTuple):
    """How a field is stored, and what makes its value of the bytes from `start` to `stop`."""

    wire_type: int
    read: Callable[[memoryview, int, int], Any]


def _signed(data: memoryview, start: int, stop: int) -> int:
    if stop == start + 1:
        return data[start]
    number = varint(data, start, stop)[0] & (1 << 64) - 1
    return number - (number >> 63 << 64)


INT = Kind(_VARINT, _signed)
FLOAT = Kind(_FIXED32, lambda data, start, stop: struct.unpack("<f", data[start:stop])[0])
TEXT = Kind(_DELIMITED, lambda data, start, stop: str(data[start:stop], "utf-8", "backslashreplace"))
BYTES = Kind(_DELIMITED, lambda data, start, stop: data[start:stop])
# Long lists of numbers stay as the runs of bytes that hold them, for NumPy to read.
VARINT_BYTES, FIXED32_BYTES, FIXED64_BYTES = (Kind(x, BYTES.read) for x in (_VARINT, _FIXED32, _FIXED64))


class _Field(NamedTuple):
    number: int
    kind: Kind | str  # a string names a message class
    default: Any


def single(number: int, kind: Kind | str, default: Any = None) -> Any:
    return _Field(number, kind, default)


def repeated(number: int, kind: Kind | str) -> Any:
    return _Field(number, kind, ())


class Message:
    """A subclass declares the fields that it wants with `single` and `repeated`. Others are skipped."""

    _classes: ClassVar[dict[str, type["Message"]]] = {}
    # By tag: the name, the kind, whether it is repeated, and whether several values are packed into one field.
    _tags: ClassVar[dict[int, tuple[str, Kind | str, bool, bool]]] = {}

    def __init_subclass__(cls) -> None:
        cls._classes[cls.__name__], cls._tags = cls, {}
        for name, (number, kind, default) in [x for x in vars(cls).items() if isinstance(x[1], _Field)]:
            setattr(cls, name, default)
            wire_type, is_repeated = _DELIMITED if isinstance(kind, str) else kind.wire_type, default == ()
            cls._tags[number << 3 | wire_type] = name, kind, is_repeated, False
            if is_repeated and wire_type != _DELIMITED:
                cls._tags[number << 3 | _DELIMITED] = name, kind, True, kind.read is not BYTES.read

    @classmethod
    def parse(cls, data: memoryview) -> Self:
        """Its fields of bytes are views of `data`."""
        return cls().merge(data, 0, len(data), _MAX_DEPTH)

    def merge(self, data: memoryview, position: int, stop: int, depth: int) -> Self:
        if not depth:
            raise ValueError(f"messages are nested more than {_MAX_DEPTH} deep at byte {position}")
        tags, values = self._tags, vars(self)
        for tag, start, end in fields(data, position, stop):
            if tag not in tags:
                continue
            name, kind, is_repeated, is_packed = tags[tag]
            if isinstance(kind, str):  # a single message that stands twice is merged
                message = (None if is_repeated else values.get(name)) or self._classes[kind]()
                value = message.merge(data, start, end, depth - 1)
            elif is_packed:
                values.setdefault(name, []).extend(_unpacked(kind, data, start, end))
                continue
            else:
                value = kind.read(data, start, end)
            if is_repeated:
                values.setdefault(name, []).append(value)
            else:
                values[name] = value
        return self


def _unpacked(kind: Kind, data: memoryview, start: int, stop: int) -> Iterator[Any]:
    while start < stop:
        end = varint(data, start, stop)[1] if kind.wire_type == _VARINT else start + _WIDTHS[kind.wire_type]
        if end > stop:
            raise ValueError(f"the number at byte {start} has no end")
        yield kind.read(data, start, end)
        start = end


def varints(data: bytes | memoryview) -> Array:
    """A run of them, as uint64."""
    stored = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(stored < 128)
    lengths = np.diff(ends, prepend=-1)
    if lengths.sum() != len(stored) or lengths.max(initial=0) > 10:
        raise ValueError("a number has no end")
    numbers = stored[ends].astype(np.uint64)
    for back in range(1, lengths.max(initial=0)):
        longer = np.flatnonzero(lengths > back)
        numbers[longer] = numbers[longer] << np.uint64(7) | stored[ends[longer] - back] & 127
    return numbers
