"""The GGUF container: metadata, and tensors that are views of the file.

The gguf package's reader opens a path, not the checked bytes that a model is cached by, and takes seconds over a
vocabulary. So only its tables of types are used.
"""

import math
import struct
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError, listed
from chervil.formats.llm.fields import Fields
from chervil.formats.llm.locations import GGUF_MAGIC
from chervil.formats.llm.weights import BLOCK_TYPES, FLOATS, Tensor
from chervil.installing import missing_extra
from chervil.ir.dtypes import Array

try:
    from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
except ImportError as error:
    raise UnsupportedError(missing_extra("GGUF", "llm", error)) from None

_NUMBERS = {
    GGUFValueType[name].value: code
    for name, code in [
        *[("UINT8", "B"), ("INT8", "b"), ("UINT16", "H"), ("INT16", "h"), ("UINT32", "I"), ("INT32", "i")],
        *[("UINT64", "Q"), ("INT64", "q"), ("FLOAT32", "f"), ("FLOAT64", "d"), ("BOOL", "?")],
    ]
}
_TENSOR_TYPES = {kind.value: (kind.name.lower(), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
_MAX_ENTRIES, _MAX_ELEMENTS, _MAX_AXES, _MAX_DEPTH = 1 << 16, 1 << 22, 4, 4


def parse(data: memoryview) -> tuple[dict[str, Any], list[Tensor]]:
    """The metadata as plain Python values, and the tensors, with their axes in NumPy's order."""
    cursor = _Cursor(data)
    if cursor.take(4) != GGUF_MAGIC:
        raise ModelError("this is not a GGUF file")
    if (version := cursor.number("I")) not in (2, 3):
        kind = f"version {version} of GGUF" if version & 0xFFFF or not version else "big-endian GGUF"
        raise UnsupportedError(f"{kind} is not supported")
    tensors, keys = cursor.count("tensors", _MAX_ENTRIES), cursor.count("metadata keys", _MAX_ENTRIES)
    metadata = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(keys)}
    table = [(cursor.string(), cursor.shape(), cursor.number("I"), cursor.number("Q")) for _ in range(tensors)]
    alignment = Fields(metadata).count("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    body = np.frombuffer(data, np.uint8)[cursor.position + -cursor.position % alignment :]
    return metadata, [_tensor(body, *row) for row in table]


def _tensor(body: Array, name: str, shape: tuple[int, ...], type_number: int, start: int) -> Tensor:
    kind, block, block_bytes = _TENSOR_TYPES.get(type_number, (f"number {type_number}", 0, 0))
    if kind not in FLOATS and kind not in BLOCK_TYPES:
        known = listed((x.upper() for x in (*FLOATS, *sorted(BLOCK_TYPES))), 20)
        found = kind.upper() if block else kind
        raise UnsupportedError(f"the tensor {name!r:.80} has the type {found}; Chervil reads {known}")
    if math.prod(shape[-1:]) % block:
        raise ModelError(f"the tensor {name!r:.80} of shape {list(shape)} is not rows of whole {kind.upper()} blocks")
    end = start + math.prod(shape) // block * block_bytes
    if end > len(body):
        raise ModelError(f"the file is truncated: the tensor {name!r:.80} ends {end - len(body):,} bytes after it")
    return Tensor(name, kind, shape, body[start:end])


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self._data, self.position = data, 0

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise ModelError(f"the file is truncated or damaged: its header goes beyond its {len(self._data):,} bytes")
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > limit:
            raise ModelError(f"the file is damaged: its header claims {count:,} {what}")
        return count

    def string(self) -> str:
        return str(self.take(int.from_bytes(self.take(8), "little")), "utf-8", "replace")

    def shape(self) -> tuple[int, ...]:
        return tuple(reversed([self.number("Q") for _ in range(self.count("axes", _MAX_AXES, "I"))]))

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY or depth > _MAX_DEPTH:
            raise ModelError(f"the file is damaged: its metadata has a value of type {kind}")
        kind, count = self.number("I"), self.count("elements of an array", _MAX_ELEMENTS)
        if kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        return [self.string() if kind == GGUFValueType.STRING else self.value(kind, depth + 1) for _ in range(count)]
