"""What generation needs to know beside the decoder. What only parsing the model tells is kept in the cache."""

import json
from collections.abc import Callable
from typing import Any

from chervil.errors import ModelError
from chervil.formats.llm.decoders import describe
from chervil.formats.llm.locations import ModelFiles
from chervil.formats.source import Source
from chervil.llm.sampling import recommended
from chervil.runtime.cache.disk import Cache, memoized

_GGUF_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


def generation_config(files: ModelFiles, source: Source, cache: Cache | None) -> dict[str, Any]:
    """What `describe` gives but the metadata, and under "sampling" the options that the model recommends."""

    def described() -> dict[str, Any]:
        found = describe(files, source)
        if (metadata := found.pop("metadata", None)) is not None:
            found["sampling"] = {name: metadata.get(f"general.sampling.{x}") for name, x in _GGUF_SAMPLING.items()}
        return found

    config: dict[str, Any]
    if files.kind == "genai":  # its digest leaves the configuration out
        config = described() | {"sampling": _json(files, files.main.name).get("search") or {}}
    elif files.kind == "checkpoint":  # its digest leaves this file out, whose stop tokens `describe` reads
        sampling = _json(files, "generation_config.json")
        key = f"generation {source.digest} {json.dumps(sampling.get('eos_token_id'))}"
        config = memoized(cache, key, described) | {"sampling": sampling}
    else:
        config = memoized(cache, f"generation {source.digest}", described)
    return config | {"sampling": recommended(config["sampling"])}


def tokenizer_config(files: ModelFiles, source: Source, cache: Cache | None) -> dict[str, Any]:
    """With "tokenizer", the text of a tokenizer.json; "chat_template", a text or None; and the likes of "bos_token"."""

    def from_gguf() -> dict[str, Any]:
        from chervil.llm.gguf_tokenizer import from_metadata

        return from_metadata(describe(files, source)["metadata"], files.label)

    return memoized(cache, f"tokenizer {source.digest}", from_gguf) if files.kind == "gguf" else from_folder(files)


def from_folder(files: ModelFiles) -> dict[str, Any]:
    if (tokenizer := _read(files, "tokenizer.json", str)) is None:
        advice = "copy it from the model's repository, or have transformers' AutoTokenizer save one"
        raise ModelError(f"{files.label} has no tokenizer.json, which text needs; {advice}")
    config = _json(files, "tokenizer_config.json")
    if "eos_token" not in config:
        config = _json(files, "special_tokens_map.json") | config
    template = _read(files, "chat_template.jinja", str) or config.get("chat_template")
    template = template or _json(files, "chat_template.json").get("chat_template")
    if isinstance(template, list):  # the others are for tools or retrieval
        template = {x.get("name"): x.get("template") for x in template if isinstance(x, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    tokens = {
        key: x.get("content") if isinstance(x, dict) else x for key, x in config.items() if key.endswith("_token")
    }
    special = {key: token for key, token in tokens.items() if isinstance(token, str)}
    return special | {"tokenizer": tokenizer, "chat_template": template if isinstance(template, str) else None}


def _json(files: ModelFiles, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    config = _read(files, name, json.loads)
    if not isinstance(config, dict | None):
        raise ModelError(f"cannot read {name} of {files.label}: it holds no JSON object")
    return config or {}


def _read(files: ModelFiles, name: str, parse: Callable[[str], Any]) -> Any:
    try:
        return None if (path := files.find(name)) is None else parse(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name} of {files.label}: {error}") from None
