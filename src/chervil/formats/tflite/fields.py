"""The fields of a flatbuffer table that are newer than the `tflite` package, whose accessors would skip them."""

import struct
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import tflite

# By table and slot, for messages.
_NAMES = {("FullyConnectedOptions", 5): "quant_spec", ("BlockwiseQuantization", 3): "block_shape"}


@cache
def _slot_count(kind: str) -> int:
    counts: list[int] = []
    getattr(tflite, f"{kind}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


def integer_at(table: Any, slot: int) -> int:
    """A 32-bit field of a `flatbuffers.Table`, or 0 where it is absent."""
    offset = table.Offset(4 + 2 * slot)
    return struct.unpack_from("<i", table.Bytes, table.Pos + offset)[0] if offset else 0


def unread_in(table: Any, kind: str, known: int) -> str | None:
    """Describes the first field that a `flatbuffers.Table` has after its `known` first slots."""
    vtable = table.Pos - struct.unpack_from("<i", table.Bytes, table.Pos)[0]
    (size,) = struct.unpack_from("<H", table.Bytes, vtable)
    if size <= 4 + 2 * known:
        return None
    offsets = np.frombuffer(table.Bytes, "<u2", size // 2, vtable)[2 + known :]
    for slot in (np.flatnonzero(offsets) + known).tolist():
        name = _NAMES.get((kind, slot))
        if not name or table.VectorLen(table.Offset(4 + 2 * slot)):  # the named fields are vectors
            return f"the field {name or f'number {slot}'} of {kind}"
    return None


def unread(accessor: Any, extra: int = 0) -> str | None:
    """The same for one of the package's objects. The caller reads `extra` more slots than the package has."""
    kind = type(accessor).__name__
    return unread_in(accessor._tab, kind, _slot_count(kind) + extra) if accessor else None
