"""Tells a model's format from its first bytes, whatever its file is called."""

import re
import zlib
from pathlib import Path

from chervil.errors import ModelError
from chervil.formats.files import exists
from chervil.formats.stablehlo.exported import MLIR_MAGIC, is_exported

# Enough to pass the licence at the top of a text file.
HEAD_BYTES = 1 << 14

_EXPORT_KERAS = "load it in Keras and call `model.export(folder)`, which writes a SavedModel"
_EXPORT_TORCH = "load it in PyTorch and give the module, or write a .pt2 file with `torch.export.save`"
_AS_LANGUAGE_MODEL = "`chervil.language_model` and `chervil chat` run a language model"
_CHECKPOINT = "a TensorFlow checkpoint; restore it in TensorFlow, and save a SavedModel with `tf.saved_model.save`"
_LFS_POINTER = b"version https://git-lfs"
_LOOKALIKES = {
    b"model_checkpoint_path:": f"the list of {_CHECKPOINT}",
    _LFS_POINTER: "a Git LFS pointer; `git lfs pull` fetches the real file",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), f"a pickle, such as a PyTorch checkpoint; {_EXPORT_TORCH}"
    ),
    **dict.fromkeys((b"<!doctype", b"<!DOCTYPE", b"<html", b"<HTML"), "an HTML page; the download may have failed"),
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89HDF": f"an HDF5 file, such as a Keras model; {_EXPORT_KERAS}",
    b"GGUF": f"a GGUF file, which holds weights but no graph; {_AS_LANGUAGE_MODEL}",
    b"{": "JSON; give the model's own file",
}
_KNOWN = "Chervil reads ONNX, PyTorch's .pt2, TensorFlow (frozen graphs and SavedModel), TFLite, StableHLO and NNEF"
_COMMENTS = re.compile(r"(?:\s+|(?:#(?![\w.$]+ *= *(?:loc\(|#))|//)[^\n]*\n)*+")
_TEXT_OPENINGS = {
    "nnef": r"version\s+\d+\.\d+\s*;",
    "stablehlo": r'#[\w.$]+ *=|"?(?:builtin\.)?module\b|"?func\.func\b',
    "tensorflow": r"(?:node|versions|library)\s*:?\s*[{<]",
    "saved_model": r"saved_model_schema_version\s*:|meta_graphs\s*:?\s*[{<]",
}
_MAIN_FILES = ("saved_model.pb", "saved_model.pbtxt", "graph.nnef")
_MODEL_SUFFIXES = (".onnx", ".tflite", ".pb", ".mlir", ".pt2")
_PT2_ENTRY = (
    rb"/data/(weights|constants|aotinductor|sample_inputs)/|/models/|/archive_format|serialized_exported_program"
)


def format_of(head: bytes, label: str) -> str:
    """The name that `Source` knows the format by. A file that is no model gets an error that says what it is."""
    if not head:
        raise ModelError(f"{label}: the file is empty")
    if found := _binary_format(head) or _text_format(head):
        return found
    if kind := _lookalike(head) or _tensorflow_part(head, label):
        raise ModelError(f"{label}: this is not a model that Chervil reads; it looks like {kind}")
    return "onnx"  # protobuf has no magic number, so only its parser can tell


def is_lfs_pointer(data: memoryview) -> bool:
    return bytes(data[: len(_LFS_POINTER)]) == _LFS_POINTER


def unknown_format(cause: str) -> ModelError:
    return ModelError(f"this is not an ONNX model ({cause}), nor one of another known format; {_KNOWN}")


def main_file(folder: Path) -> Path:
    """The file that holds the graph of a model that is a folder."""
    for name in _MAIN_FILES:
        if exists(folder / name):
            return folder / name
    if inner := sorted(x.parent.name for x in folder.glob("*/saved_model.pb")):
        hint = f"; give one of its folders, such as {inner[-1]!r}"
    elif (folder / "checkpoint").is_file() or any(folder.glob("*.index")):
        hint = f"; it looks like {_CHECKPOINT}"
    elif models := sorted(x.name for x in folder.glob("*") if x.suffix.lower() in _MODEL_SUFFIXES):
        hint = f"; give one of its files, such as {models[0]!r}"
    elif (folder / "config.json").is_file():
        hint = "; it looks like a checkpoint, which holds no graph, so export the model to ONNX or as a SavedModel"
        hint += f"; {_AS_LANGUAGE_MODEL} as it is"
    else:
        hint = ""
    raise ModelError(f"cannot read {str(folder)!r}: it is a folder with neither saved_model.pb nor graph.nnef{hint}")


def text_of(data: bytes | memoryview) -> str:
    """A text format's file, as any editor may have saved it."""
    raw = bytes(data)
    try:
        return raw.decode(_encoding(raw)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ModelError(f"byte {error.start} is not valid {error.encoding} text") from None


def _encoding(head: bytes) -> str:
    return "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def _binary_format(head: bytes) -> str | None:
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"PK\x03\x04") and re.search(_PT2_ENTRY, head[:1024]):
        return "pt2"
    if _is_tar(head):
        return "nnef_archive"
    if head.startswith(MLIR_MAGIC) or is_exported(head):
        return "stablehlo"
    # Version 1, then a MetaGraphDef. ONNX's version 1 has its producer's name there, which is text.
    if re.match(rb"\x08\x01\x12[\x80-\xff]{0,4}[\x00-\x7f][\x0a\x12]", head):
        return "saved_model"
    # A NodeDef with its name, then its operator.
    node = re.match(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x0a([\x01-\x7f]|[\x80-\xff][\x01-\x7f])", head)
    if node:
        length = node[1][0] % 128 + 128 * sum(node[1][1:])
        if head[node.end() + length :].startswith(b"\x12"):
            return "tensorflow"
    return None


def _is_tar(head: bytes) -> bool:
    try:
        start = zlib.decompressobj(wbits=31).decompress(head, 512) if head.startswith(b"\x1f\x8b") else head
    except zlib.error:
        return False
    return start[257:263] in (b"ustar\0", b"ustar ")


def _text_format(head: bytes) -> str | None:
    text = head.decode(_encoding(head), errors="replace")
    skipped = _COMMENTS.match(text)
    text = text[skipped.end() if skipped else 0 :]
    return next((name for name, opening in _TEXT_OPENINGS.items() if re.match(opening, text)), None)


def _lookalike(head: bytes) -> str | None:
    if head.startswith(b"PK\x03\x04"):
        if b"metadata.json" in head[:256]:
            return f"a .keras file; {_EXPORT_KERAS}"
        return f"a zip archive, such as a PyTorch checkpoint; {_EXPORT_TORCH}"
    if head[4:8] == b"ORTM":
        return "an .ort file; give the ONNX model that it was made from"
    if head[4:10] == b'\0\0\0\0{"':
        return "a safetensors checkpoint, which holds weights but no graph; export the model to ONNX"
    if head.startswith(b"\x93NUMPY"):
        return "a NumPy array"
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((kind for magic, kind in _LOOKALIKES.items() if start.startswith(magic)), None)


def _tensorflow_part(head: bytes, label: str) -> str | None:
    """The files beside a model that are easily taken for it. Some are bare numbers, so only their names tell."""
    if label.endswith(("fingerprint.pb", "keras_metadata.pb")) or re.search(
        r"\bvariables\.(index|data-[-\w]+)$", label
    ):
        return "a part of a SavedModel; give the folder that holds saved_model.pb"
    is_index = re.match(rb"\0\0.\x08.\x1a", head, re.DOTALL)  # a table whose first key is empty, with a count of shards
    is_meta_graph = re.match(rb"\x0a[\x80-\xff]{0,3}[\x00-\x7f]\x12", head)  # it starts with a list of operators
    if is_index or is_meta_graph or re.search(r"\.data-\d{5}-of-\d{5}$", label):
        return f"a part of {_CHECKPOINT}"
    return None
