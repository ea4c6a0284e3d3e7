"""Finds a language model's files, on disk or on the Hugging Face Hub, without parsing them."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from chervil.errors import InputError, ModelError, UnsupportedError, listed
from chervil.formats.detect import HEAD_BYTES, format_of
from chervil.formats.files import OpenFile, exists
from chervil.formats.hub import HubFile
from chervil.formats.source import beside, expect_inside
from chervil.frozen import frozen

CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
GGUF_MAGIC = b"GGUF"
# How the names of a split GGUF file's parts end.
SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_EXPECTED = f"a GGUF file, a folder with {GENAI_CONFIG}, or a folder with {CONFIG} and safetensors weights"


@frozen
class ModelFiles:
    """`main` is the GGUF file (the first, if it is split), config.json or genai_config.json."""

    kind: Literal["gguf", "checkpoint", "genai"]
    label: str
    main: Path
    hub: HubFile | None = None  # where `main` came from, pinned to its commit

    def find(self, name: str) -> Path | None:
        """A file beside the main one, or None if there is none."""
        expect_inside(self.label, name)
        is_there = self.hub.beside(name).exists() if self.hub else exists(beside(self.main, name))
        return self.fetch(name) if is_there else None

    def fetch(self, name: str) -> Path:
        """A file that the model needs. It serves as a `Source`'s `locate`."""
        expect_inside(self.label, name)
        return self.hub.beside(name).fetch() if self.hub else beside(self.main, name)


def locate(source: str | os.PathLike[str]) -> ModelFiles:
    if isinstance(source, str) and source.startswith("hf:"):
        return _on_hub(HubFile.at(source, may_be_folder=True), source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a language model's path or hf: address, but got {type(source).__name__}")
    path = Path(os.fsdecode(source))
    label, path = str(path), path.absolute()
    if not os.path.isdir(path):
        first = path.with_name(_first_part(path.name)) if exists(path) else path
        return _file(label, first)
    if exists(path / CONFIG) and _has_weights(files := ModelFiles("checkpoint", label, path / CONFIG)):
        return files
    if exists(path / GENAI_CONFIG):
        return ModelFiles("genai", label, path / GENAI_CONFIG)
    names = (x.relative_to(path).as_posix() for pattern in ("*", "*/*", "*/*/*") for x in path.glob(pattern))
    return _file(label, path / _only_gguf(label, names))


def split_suffix(number: int, count: int) -> str:
    return f"-{number:05}-of-{count:05}.gguf"


def _on_hub(place: HubFile, label: str) -> ModelFiles:
    def fetched(file: HubFile) -> ModelFiles:
        file = replace(file, name=_first_part(file.name))
        return _file(label, path := file.fetch(), file.pinned(path))

    if place.name.lower().endswith((".gguf", ".json", ".safetensors")):
        return fetched(place)
    # Known names come first, since the Hub's cache remembers them, but no listing.
    if path := (config := place.inside(CONFIG)).find():
        if _has_weights(files := ModelFiles("checkpoint", label, path, config.pinned(path))):
            return files
        place = replace(place, revision=config.pinned(path).revision)
    if path := (config := place.inside(GENAI_CONFIG)).find():
        return ModelFiles("genai", label, path, config.pinned(path))
    names, prefix = place.listing(".gguf"), posixpath.join(place.name, "")
    if place.name in names:
        return fetched(place)
    return fetched(place.inside(_only_gguf(label, (x.removeprefix(prefix) for x in names if x.startswith(prefix)))))


def _file(label: str, path: Path, hub: HubFile | None = None) -> ModelFiles:
    """A configuration or the weights stand for their folder."""
    head = OpenFile.open(path).head(HEAD_BYTES)
    if head.startswith(GGUF_MAGIC):
        return ModelFiles("gguf", label, path, hub)
    if path.name == GENAI_CONFIG:
        return ModelFiles("genai", label, path, hub)
    if path.name in (CONFIG, WEIGHTS, WEIGHTS_INDEX):
        files = ModelFiles("checkpoint", label, path, hub)
        if (config := files.find(CONFIG)) and _has_weights(files):
            return ModelFiles("checkpoint", label, config, hub and hub.beside(CONFIG))
    elif path.suffix.lower() == ".gguf":
        format_of(head, label)  # it names an empty file, a Git LFS pointer or a web page
        raise ModelError(f"{label} is not a GGUF file: it starts with {head[:4]!r}")
    raise ModelError(f"{label} is not a language model; expected {_EXPECTED}")


def _has_weights(files: ModelFiles) -> bool:
    return bool(files.find(WEIGHTS) or files.find(WEIGHTS_INDEX))


def _first_part(name: str) -> str:
    return SPLIT_SUFFIX.sub(r"-00001-of-\2.gguf", name)


def _only_gguf(label: str, listing: Iterable[str]) -> str:
    """The one model among a folder's files, or an error that says what the folder holds instead."""
    names = sorted(x for x in listing if not x.startswith("."))
    models = sorted({_first_part(x) for x in names if x.lower().endswith(".gguf")})
    if len(models) == 1:
        return models[0]
    if models:
        raise ModelError(f"{label} holds several GGUF files, so add the name of one: {listed(models, 40)}")
    if any(re.fullmatch(r"pytorch_model[-\w]*\.bin|[^/]*\.(pth?|ckpt)", x) for x in names):
        advice = "convert them to safetensors, which transformers' `save_pretrained` writes"
        raise UnsupportedError(f"{label} has only pickled weights, which could run code when they are read; {advice}")
    if inner := sorted({posixpath.dirname(x) for x in names if x.endswith((f"/{CONFIG}", f"/{GENAI_CONFIG}"))}):
        raise ModelError(f"{label} holds its models in folders, so add the name of one: {listed(inner, 40)}")
    if CONFIG in names:
        raise ModelError(f"{label} has {CONFIG}, but neither {WEIGHTS} nor {WEIGHTS_INDEX}")
    raise ModelError(f"{label} holds no language model; expected {_EXPECTED}")
