"""A model's bytes, wherever they came from: known by their content, and parsed only on demand."""

from __future__ import annotations

import json
import os
import posixpath
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.chv import Archive, has_magic
from chervil.formats.detect import HEAD_BYTES, format_of, main_file
from chervil.formats.files import Blob, OpenFile, digest_of, exists
from chervil.formats.hub import HubFile
from chervil.formats.model import Model
from chervil.ir.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram
    from torch.nn import Module
    from torch.onnx import ONNXProgram

ModelLike: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph"
    " | Module | ExportedProgram | ONNXProgram"
)

# Takes the main file, a function that reads a file beside it, and the model's name for messages.
Reader: TypeAlias = Callable[[memoryview, Callable[[str], memoryview], str], Model]

# The keys are stored in .chv files. Each module is imported only when a model needs it.
_READERS = {
    "onnx": ("onnx", "read_model"),
    "onnx_with_kernels": ("cuda.operators", "read_model"),
    "tensorflow": ("tensorflow.frozen", "read"),
    "saved_model": ("tensorflow.saved_model", "read"),
    "tflite": ("tflite.parse", "read"),
    "stablehlo": ("stablehlo.model", "StablehloModel"),
    "nnef": ("nnef.model", "NnefModel"),
    "nnef_quantized": ("nnef.model", "read_quantized"),
    "nnef_archive": ("nnef.model", "read_archive"),
    "pt2": ("torch.archive", "read"),
    "aten": ("torch.archive", "read_captured"),
    "gguf": ("llm.gguf_model", "read"),
    "safetensors": ("llm.checkpoint", "read"),
    "safetensors_index": ("llm.checkpoint", "read_sharded"),
    "genai": ("llm.genai", "read"),
}
# Some exporters write a file for each tensor. Those beyond this count are opened again by name.
_MAX_OPEN_FILES = 16


@dataclass
class Source:
    """`external` holds the weight files that `main` names. It is filled by `model` or `attach`, until `seal`."""

    format: str
    label: str
    main: Blob
    external: dict[str, Blob] = field(default_factory=dict)
    path: Path | None = None
    locate: Callable[[str], Path] | None = None
    signature: str = ""  # the one that was asked for, in a format that may hold several, or a decoder's `weights`
    original: weakref.ref[Graph] | None = None  # what `main` describes, for as long as the caller holds it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"original": None}

    @property
    def kind(self) -> str:
        """All that decides how `main` is read."""
        return f"{self.format}#{self.signature}" if self.signature else self.format

    @property
    def digest(self) -> str:
        return digest_of(json.dumps([self.kind, self.main.digest, self._external_digests()]).encode())

    @property
    def blobs(self) -> list[Blob]:
        return [self.main, *self.external.values()]

    def model(self, read: Callable[[Blob], memoryview] = Blob.read) -> Model:
        read_external = cache(lambda location: read(self._external(location)))
        if self.format in _READERS:
            module, function = _READERS[self.format]
            found = getattr(import_module(f"chervil.formats.{module}"), function)
            if self.format.startswith("safetensors"):  # its library opens paths
                found = partial(found, path_of=self._path_of)
            reader: Reader = partial(found, signature=self.signature) if self.signature else found
            return reader(read(self.main), read_external, self.label)
        if self.format == "graph":
            from chervil.formats.graph import GraphModel, read_graph

            graph = self.original and self.original()
            return GraphModel(graph) if graph else read_graph(read(self.main), read_external)
        raise UnsupportedError(f"{self.label} holds a model in the format {self.format!r}, which this release lacks")

    def attach(self, locations: Iterable[str]) -> None:
        """Open weight files that are already known to belong to the model, without parsing it."""
        for location in locations:
            self._external(location)

    def seal(self) -> None:
        """From now on the digest is final."""
        self.locate = None

    def to_json(self) -> dict[str, Any]:
        return {"format": self.kind, "main": self.main.digest, "external": self._external_digests()}

    @classmethod
    def from_archive(cls, archive: Archive) -> Source:
        entry, path = archive.index["source"], archive.file.path
        external = {location: archive.blob(digest) for location, digest in entry["external"].items()}
        name, _, signature = entry["format"].partition("#")
        return cls(name, str(path), archive.blob(entry["main"]), external, path, signature=signature)

    def _path_of(self, location: str | None) -> Path:
        """Where the main file or an external one still lies, as it was opened."""
        blob = self.main if location is None else self._external(location)
        if blob.path is None or (isinstance(blob.place, OpenFile) and not blob.place.is_at_path()):
            raise ModelError(f"{str(blob.path)!r} has changed since it was opened")
        return blob.path

    def _external_digests(self) -> dict[str, str]:
        return {location: self.external[location].digest for location in sorted(self.external)}

    def _external(self, location: str) -> Blob:
        if location not in self.external:
            if self.locate is None:
                raise ModelError(f"{self.label} keeps weights in the file {location!r}, so give it by its path")
            expect_inside(self.label, location)
            path = self.locate(location)
            blob = Blob.of_file(OpenFile.open(path))
            is_kept_open = len(self.external) < _MAX_OPEN_FILES
            self.external[location] = blob if is_kept_open else Blob(path, blob.size, blob.digest)
        return self.external[location]


def open_source(model: ModelLike) -> Source:
    """A path may end in #SIGNATURE, unless a file has that whole name."""
    path, _, signature = (os.fsdecode(model) if isinstance(model, str | os.PathLike) else "").rpartition("#")
    if not path or not (path.startswith("hf:") or os.path.exists(path)) or os.path.lexists(f"{path}#{signature}"):
        return _open(model)
    source = _open(path)
    if source.format not in ("saved_model", "tflite"):
        raise ModelError(f"{source.label} has no signatures, so {signature!r} cannot be chosen")
    return replace(source, signature=signature)


def _open(model: Any) -> Source:
    if isinstance(model, str) and model.startswith("hf:"):
        return _from_hub(model)
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        main = main_file(path) if os.path.isdir(path) else path
        return _from_file(main, str(path), partial(beside, main.absolute()), lambda name: exists(main.parent / name))
    if isinstance(model, bytes | bytearray | memoryview):
        data = bytes(model)
        return Source(format_of(data[:HEAD_BYTES], "the model"), "the model", Blob.of_bytes(data))
    if isinstance(model, Graph):
        return _from_graph(model)
    if _is_a(model, "torch.nn", "Module") or _is_a(model, "torch.export", "ExportedProgram"):
        return open_pytorch(model)
    if _is_a(model, "torch.onnx", "ONNXProgram"):
        return _open(model.model_proto)
    if _is_a(model, "onnx", "ModelProto"):
        try:
            data = model.SerializeToString()
        except Exception as error:  # protobuf's back ends raise different classes for a message over 2 GB
            raise ModelError(f"cannot serialise the model ({error}); save it with external data instead") from None
        return Source("onnx", "the model", Blob.of_bytes(data))
    kinds = "a path, bytes, an onnx.ModelProto, a Graph, or PyTorch's Module, ExportedProgram or ONNXProgram"
    raise ModelError(f"expected {kinds}, but got {type(model).__name__}")


def _is_a(model: object, module: str, name: str) -> bool:
    """An instance can exist only once its library is imported."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def open_pytorch(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Source:
    """A module is traced on the examples. The weights are copied, so later changes do not reach the engine."""
    is_module = _is_a(model, "torch.nn", "Module")
    if not is_module and (example_inputs is not None or dynamic_shapes is not None):
        raise InputError(f"example_inputs and dynamic_shapes are for a torch.nn.Module, not for {type(model).__name__}")
    from chervil.formats.torch.exported import captured, traced

    text, arrays = traced(model, example_inputs, dynamic_shapes) if is_module else captured(model)
    label = f"the module {type(model).__name__}" if is_module else "the exported program"
    return Source("aten", label, Blob.of_bytes(text), {"weights": Blob.of_arrays(arrays).stored()})


def _from_graph(graph: Graph) -> Source:
    """The graph is compiled as it is, and its text only names it in the cache.

    When the caller drops it, its arrays move to a file, so that the engine holds the weights in memory only once.
    """
    from chervil.formats.graph import write_graph

    def move_to_file(_: object) -> None:
        external["arrays"] = external["arrays"].stored()

    text, arrays = write_graph(graph)
    external = {"arrays": Blob.of_arrays(arrays)}
    return Source("graph", "the graph", Blob.of_bytes(text), external, original=weakref.ref(graph, move_to_file))


def _from_file(path: Path, label: str, locate: Callable[[str], Path], has: Callable[[str], bool]) -> Source:
    file = OpenFile.open(path)
    if has_magic(file):
        return Source.from_archive(Archive(file))
    blob, head = Blob.of_file(file), b"".join(file.chunks(0, HEAD_BYTES))
    kind = format_of(head, label)
    # graph.nnef does not name this file, and the cache trusts a main file and its format to decide the others.
    if kind == "nnef" and has("graph.quant"):
        kind = "nnef_quantized"
    return Source(kind, label, blob, path=file.path, locate=locate)


def expect_inside(label: str, location: str) -> None:
    """Refuse a name that leads out of the model's folder, before any file is touched."""
    # On Windows, even looking for a file on another drive may reach out to a server.
    is_rooted = posixpath.isabs(location) or os.path.splitdrive(location)[0]
    if "\0" in location or is_rooted or os.path.normpath(location).split(os.sep)[0] == "..":
        raise _outside(label, location)


def beside(model: Path, location: str) -> Path:
    """The path of a file in the model's folder. A link out of the folder is refused."""
    folder = Path(os.path.realpath(model.parent))
    allowed = [folder, Path(os.path.realpath(model)).parent]
    # In the Hugging Face cache, a snapshot's files are links to the blobs of its repository or of the whole cache.
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            allowed += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    path = Path(os.path.realpath(folder / location))
    if not any(path.is_relative_to(root) for root in allowed):
        raise _outside(str(model), location)
    return path if os.path.exists(path) else folder / location


def _outside(label: str, location: str) -> ModelError:
    return ModelError(f"{label}: the external data {location!r} lies outside the model's folder")


def _from_hub(address: str) -> Source:
    named = HubFile.at(address)
    path = named.fetch()
    main = named.pinned(path)  # a branch may move before the other files are fetched
    return _from_file(path, address, lambda name: main.beside(name).fetch(), lambda name: main.beside(name).exists())
