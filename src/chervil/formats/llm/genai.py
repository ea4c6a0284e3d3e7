"""Opens a folder that was made for onnxruntime-genai. Only its configuration is parsed until a graph is needed."""

import json
import posixpath
from collections.abc import Callable
from typing import Any

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.files import Blob, OpenFile
from chervil.formats.llm.locations import GENAI_CONFIG, ModelFiles
from chervil.formats.model import Model
from chervil.formats.source import Source

_OTHER_PARTS = ("encoder", "encoder_decoder_init", "embedding", "vision", "speech", "joiner")
# What onnxruntime-genai calls the tensors that the configuration does not name.
_INPUTS = {
    **{name: name for name in ("input_ids", "attention_mask", "position_ids")},
    **{f"past_{part}_names": f"past_key_values.%d.{part}" for part in ("key", "value")},
}
_OUTPUTS = {"logits": "logits", **{f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")}}


def open_genai(files: ModelFiles) -> Source:
    """The ONNX file is the main one, since it names the others. The signature has what the graph needs besides."""
    model = _config(files)
    decoder = model["decoder"]
    layout: dict[str, Any] = {
        key: _count(files, decoder, key) for key in ("num_hidden_layers", "num_key_value_heads", "head_size")
    }
    for section, defaults in (("inputs", _INPUTS), ("outputs", _OUTPUTS)):
        given = _field(files, decoder, section, dict, {})
        layout |= {key: _field(files, given, key, str, default) for key, default in defaults.items()}
    if fixed := [key for key in layout if key.endswith("_names") and "%d" not in layout[key]]:
        raise ModelError(f"{files.label}: {fixed[0]!r} in {GENAI_CONFIG} must have a %d for the layer's number")
    layout["vocab_size"] = _count(files, model, "vocab_size")
    file, folder = _decoder_file(files, decoder), posixpath.dirname(decoder["filename"])
    return Source(
        "genai",
        files.label,
        Blob.of_file(file),
        path=file.path,
        locate=lambda location: files.fetch(posixpath.join(folder, location)),
        signature=json.dumps(layout),
    )


def describe_genai(files: ModelFiles) -> dict[str, Any]:
    model = _config(files)
    ends = model.get("eos_token_id", [])
    ends = ends if isinstance(ends, list) else [ends]
    if any(type(x) is not int for x in ends):
        raise ModelError(f"{files.label}: eos_token_id in {GENAI_CONFIG} must be an integer or a list of them")
    context, vocabulary = (_count(files, model, key) for key in ("context_length", "vocab_size"))
    facts = {"context": context, "vocabulary": vocabulary, "eos_ids": ends}
    # Only the graph says where LongRoPE switches. Few have a comparison at all, and the others need no parser.
    if _contains(file := _decoder_file(files, model["decoder"]), b"Greater"):
        from chervil.formats.llm.genai_rope import rope_switch

        if switch := rope_switch(memoryview(file.head(file.status.st_size)), files.label):
            facts["rope_switch"] = switch
    return facts


def read(data: memoryview, open_external: Callable[[str], memoryview], label: str, signature: str) -> Model:
    from chervil.formats.llm.genai_model import GenaiModel  # a warm start needs no converters

    return GenaiModel(data.cast("B"), open_external, label, json.loads(signature))


def _config(files: ModelFiles) -> dict[str, Any]:
    """The section "model", which must describe a plain decoder."""
    file = OpenFile.open(files.main)
    try:
        config = json.loads(file.head(file.status.st_size))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{files.label}: {GENAI_CONFIG} is not valid JSON: {error}") from None
    model: dict[str, Any] = _field(files, config if isinstance(config, dict) else {}, "model", dict)
    if parts := [f"the {name} model" for name in _OTHER_PARTS if model.get(name)]:
        raise UnsupportedError(f"{files.label} is not a plain decoder: {GENAI_CONFIG} also has {' and '.join(parts)}")
    if _field(files, model, "decoder", dict).get("pipeline"):
        raise UnsupportedError(f"{files.label} is not a plain decoder: {GENAI_CONFIG} splits it into a pipeline")
    return model


def _decoder_file(files: ModelFiles, decoder: dict[str, Any]) -> OpenFile:
    name = _field(files, decoder, "filename", str)
    if (path := files.find(name)) is None:
        raise ModelError(f"{files.label} lacks {name!r}, which {GENAI_CONFIG} names as its decoder")
    return OpenFile.open(path)


def _contains(file: OpenFile, word: bytes) -> bool:
    text, chunks = b"", file.chunks(0, file.status.st_size)
    return any(word in (text := text[-len(word) :] + chunk) for chunk in chunks)


def _field(files: ModelFiles, section: dict[str, Any], key: str, kind: type, default: object = None) -> Any:
    if type(value := section.get(key, default)) is not kind:
        expected = {dict: "an object", str: "a string", int: "an integer"}[kind]
        problem = f"must be {expected}" if key in section else "is missing"
        raise ModelError(f"{files.label}: {key!r} in {GENAI_CONFIG} {problem}")
    return value


def _count(files: ModelFiles, section: dict[str, Any], key: str) -> int:
    count: int = _field(files, section, key, int)
    if count < 1:
        raise ModelError(f"{files.label}: {key!r} in {GENAI_CONFIG} is {count}, but must be positive")
    return count
