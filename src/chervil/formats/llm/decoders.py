"""A language model's files as a `Source`, whose graph has the ports of `ports.py`. Opening one parses nothing."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from chervil.errors import InputError, ModelError
from chervil.formats.files import Blob, OpenFile
from chervil.formats.llm.fields import Fields, json_object, naming
from chervil.formats.llm.locations import SPLIT_SUFFIX, WEIGHTS, WEIGHTS_INDEX, ModelFiles
from chervil.formats.mapping import MappedBlobs
from chervil.formats.source import Source

WEIGHT_TYPES = ("int8", "int4")
_GENERATION_CONFIG = "generation_config.json"


def open_decoder(files: ModelFiles, weights: str | None = None) -> Source:
    """`weights` quantises a float model."""
    if weights is not None and weights not in WEIGHT_TYPES:
        raise InputError(f"weights must be None, 'int8' or 'int4', not {weights!r:.80}")
    if files.kind == "genai":
        from chervil.formats.llm.genai import open_genai

        if weights:
            problem = f"weights={weights!r} does not apply to an onnxruntime-genai folder"
            raise InputError(f"{files.label}: {problem}, whose graph decides the weights' type")
        return open_genai(files)
    if files.kind == "gguf":
        return _source("gguf", files.label, files.main, partial(_other_part, files), weights)
    # The cache trusts the main file to decide which others there are, as config.json would not.
    if single := files.find(WEIGHTS):
        return _source("safetensors", files.label, single, files.fetch, weights)
    return _source("safetensors_index", files.label, files.fetch(WEIGHTS_INDEX), files.fetch, weights)


def describe(files: ModelFiles, source: Source) -> dict[str, Any]:
    """Plain JSON. The source's digest decides it for a GGUF file; a folder has more to say in other files.

    "context" is the trained length, "vocabulary" the size of the logits, and "eos_ids" the tokens that end a text.
    A GGUF file's "metadata" has its keys tokenizer.* and general.*.

    "rope_switch" is there for LongRoPE: a run that ends beyond so many tokens rotates them by other frequencies, so its
    cache does not go with that of a run that does not. A sequence that crosses it must be run again from its start,
    with more than so many tokens in the first run.
    """
    if files.kind == "genai":
        from chervil.formats.llm.genai import describe_genai

        return describe_genai(files)
    from chervil.formats.llm.builder import DecoderModel

    with closing(MappedBlobs()) as mapped:
        model = source.model(mapped.read)
        mapped.expect_unchanged()
    assert isinstance(model, DecoderModel)
    config = model.config
    facts: dict[str, Any] = {
        "context": config.context,
        "vocabulary": config.vocabulary,
        "eos_ids": list(config.eos_ids),
    }
    if switches := [x.rope.original for x in config.layers if x.rope and x.rope.long]:
        facts["rope_switch"] = switches[0]
    if model.metadata is None:
        if path := files.find(_GENERATION_CONFIG):  # a chat model often names the end of a turn only here
            with naming(files.label):
                generation = Fields(json_object(Blob.of_file(OpenFile.open(path)).read(), _GENERATION_CONFIG))
            facts["eos_ids"] = list(dict.fromkeys([*config.eos_ids, *generation.ids("eos_token_id")]))
    else:
        facts["metadata"] = {key: x for key, x in model.metadata.items() if key.startswith(("tokenizer.", "general."))}
    return facts


def _source(kind: str, label: str, main: Path, locate: Callable[[str], Path], weights: str | None) -> Source:
    file = OpenFile.open(main)
    return Source(kind, label, Blob.of_file(file), path=file.path, locate=locate, signature=weights or "")


def _other_part(files: ModelFiles, suffix: str) -> Path:
    """A part is known by the end of its name, so that the cache still serves when all are renamed."""
    if not (found := SPLIT_SUFFIX.search(files.main.name)):
        raise ModelError(f"{files.label}: the file is split, so its name must end in -00001{suffix[6:]}")
    return files.fetch(files.main.name[: found.start()] + suffix)
