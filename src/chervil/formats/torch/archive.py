"""The `.pt2` archive that `torch.export.save` writes. Its pickled parts are never opened."""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError, listed
from chervil.formats.building.messages import blaming
from chervil.formats.building.validate import Opaque
from chervil.formats.torch.model import AtenModel
from chervil.formats.torch.program import Json, Meta, parse_meta, parse_program, well_formed
from chervil.ir.dtypes import Array

_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the extra field
_SAVE_AGAIN = "load it with `torch.export.load` and save it again with PyTorch 2.9 or later"


def read(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> AtenModel:
    with blaming(label):
        archive = _Archive(data)
        name = archive.program_name()
        program, payloads = parse_program(archive.json(f"models/{name}.json")), dict[str, Any]()
        for part in ("weights", "constants"):
            if (config := f"data/{part}/{name}_{part}_config.json") not in archive.entries:
                raise UnsupportedError(f"its {part} are pickled, as they were before PyTorch 2.9; {_SAVE_AGAIN}")
            with well_formed(config):
                payloads |= {key: (part, x) for key, x in archive.json(config)["config"].items()}
        weights, contents = {}, cache(archive.contents)
        for placeholder, key in program.weights.items():
            with blaming(f"weight {key!r}"), well_formed("its entry"):
                part, payload = payloads[key]
                if payload["use_pickle"]:
                    raise UnsupportedError("it is a pickled tensor subclass, and Chervil never unpickles a file")
                storage = contents(f"data/{part}/{payload['path_name']}")
                weights[placeholder] = _strided(storage, parse_meta(payload["tensor_meta"]))
    return AtenModel(program, weights, label)


def read_captured(data: memoryview, open_external: Callable[[str], memoryview], label: str) -> AtenModel:
    """What `capture.py` made of a program in memory. A weight has an offset in one file, or else a file of its own."""
    with blaming(label), well_formed("its program"):
        document = json.loads(bytes(data))
        program, offsets, weights = parse_program(document), document.get("offsets", {}), {}
        for name in program.weights:
            storage = open_external("weights")[offsets[name] :] if name in offsets else open_external(name)
            weights[name] = _strided(storage, program.main.metas[name], is_row_major=True)
    return AtenModel(program, weights, label)


def _strided(storage: memoryview, meta: Meta, is_row_major: bool = False) -> Array:
    """A complex tensor gains a last axis for its two parts."""
    if isinstance(meta.dtype, Opaque):
        raise UnsupportedError(f"{meta.dtype.what} is not supported")
    part = meta.dtype.itemsize
    size = part * (1 + meta.is_complex)
    shape = [n for n, _ in meta.traced] + [2] * meta.is_complex
    if 0 in shape:
        return np.zeros(shape, meta.dtype)
    if not len(storage):
        raise ModelError("it has no data, as on PyTorch's meta device")
    if is_row_major:
        return np.ndarray(shape, meta.dtype, storage)
    strides = [stride * size for _, stride in meta.traced] + [part] * meta.is_complex
    offset = meta.offset if isinstance(meta.offset, int) else -1
    return np.ndarray(shape, meta.dtype, storage, offset * size, strides)  # it refuses a view that leaves the storage


class _ViewReader(io.RawIOBase):
    """A file over a view. BytesIO would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, len(self._data))[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


class _Archive:
    """`entries` are by their path below the archive's one folder."""

    def __init__(self, data: memoryview) -> None:
        try:
            self._data, self._zip = data, zipfile.ZipFile(_ViewReader(data))
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise ModelError(f"the archive is damaged or truncated ({error})") from None
        self.entries = {x.filename.partition("/")[2]: x for x in self._zip.infolist()}
        if "byteorder" in self.entries and bytes(self.contents("byteorder")) != b"little":
            raise UnsupportedError("it was saved on a big-endian machine")

    def program_name(self) -> str:
        names = [x[len("models/") : -len(".json")] for x in self.entries if x.startswith("models/") and ".json" in x]
        if len(names) == 1 or "model" in names:
            return "model" if "model" in names else names[0]
        if names:
            raise UnsupportedError(f"it holds the programs {listed(map(repr, names))}; save one in a file of its own")
        if any(x.startswith("data/aotinductor/") for x in self.entries):
            raise ModelError("it holds AOTInductor's compiled code and no graph; save it with `torch.export.save`")
        raise UnsupportedError(f"it has the pickled layout of an older PyTorch; {_SAVE_AGAIN}")

    def json(self, path: str) -> Json:
        with well_formed(path):
            return json.loads(bytes(self.contents(path)))

    def contents(self, path: str) -> memoryview:
        if (entry := self.entries.get(path)) is None:
            raise ModelError(f"the archive lacks {path!r}")
        try:
            if entry.compress_type != zipfile.ZIP_STORED:
                return memoryview(self._zip.read(entry))
            start = entry.header_offset + _LOCAL_HEADER.size
            start += sum(_LOCAL_HEADER.unpack_from(self._data, entry.header_offset))
        except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError) as error:
            raise ModelError(f"{path!r} is damaged ({error})") from None
        found = self._data[start : start + entry.file_size]
        if entry.CRC and zlib.crc32(found) != entry.CRC:  # PyTorch can be told to write none
            raise ModelError(f"{path!r} is damaged (its checksum is wrong)")
        return found
