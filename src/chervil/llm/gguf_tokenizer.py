"""Restates the vocabulary in a GGUF file's metadata as a tokenizer.json."""

import json
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from chervil.errors import ModelError, UnsupportedError, listed
from chervil.frozen import frozen

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    """The pattern of GPT-4, with its own length for a run of digits."""
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, suffix: str) -> str:
    """That of GPT-4o, in which a capital starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@frozen
class _PreTokenizer:
    """What a file says of its byte-level BPE only by a name."""

    patterns: Sequence[str]  # each splits the pieces of the one before
    ignore_merges: bool = False  # a piece that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # unless the file says
    is_nfc: bool = False


_PRE_TOKENIZERS = {
    name: pre
    for names, pre in {
        "default": _PreTokenizer([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
        "gpt-2 phi-2": _PreTokenizer([_GPT2]),
        "smollm starcoder refact": _PreTokenizer([r"\p{N}", _GPT2]),
        "llama-bpe llama3 llama-v3": _PreTokenizer([_words("{1,3}")], ignore_merges=True, adds_bos=True),
        "dbrx smaug-bpe": _PreTokenizer([_words("{1,3}")]),
        "qwen2 deepseek-r1-qwen": _PreTokenizer([_words("")], is_nfc=True),
        "tekken pixtral": _PreTokenizer([_cased_words("", "")], ignore_merges=True, adds_bos=True),
        "gpt-4o": _PreTokenizer([_cased_words("{1,3}", f"{_CONTRACTION}?")]),
    }.items()
    for name in names.split()
}


def from_metadata(metadata: Mapping[str, Any], label: str) -> dict[str, Any]:
    """With the keys of a tokenizer_config.json, and under "tokenizer" the text of a tokenizer.json."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind = keys.get("model", "none")
    if kind in ("none", "no_vocab") or "tokens" not in keys:
        raise ModelError(f"{label} holds no tokenizer, so it serves only generate_ids and logits")
    tokens = _list(keys, "tokens", str, label)
    types = _list({"token_type": [_NORMAL] * len(tokens)} | keys, "token_type", int, label, len(tokens))
    if kind == "gpt2":
        parts, defaults = _byte_level(keys, label)
    elif kind == "llama":
        parts, defaults = _sentencepiece(keys, types, label)
    else:
        raise UnsupportedError(f"{label} has a tokenizer of the kind {kind!r}; Chervil reads 'gpt2' and 'llama'")
    keys = defaults | keys
    parts["model"] |= {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}}
    # The markers of this architecture's SentencePiece models take the white space after them. GGUF has no key for it.
    strips = kind == "llama" and keys.get("general.architecture") == "phi3"
    added = [
        {"id": number, "content": token, "special": type_ != _USER_DEFINED}
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        | dict.fromkeys(("lstrip", "single_word", "normalized"), False)
        for number, (token, type_) in enumerate(zip(tokens, types))
        if type_ in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
    ]
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {f"{name}_token": keys.get(f"{key}_token_id", -1) for name, key in names.items()}
    special = {
        name: tokens[number] for name, number in ids.items() if type(number) is int and 0 <= number < len(tokens)
    }
    if keys["add_bos_token"]:
        if "bos_token" not in special:
            raise ModelError(f"{label} asks for a BOS token, but names none (tokenizer.ggml.bos_token_id)")
        single = [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        bos = {"bos": {"id": "bos", "ids": [ids["bos_token"]], "tokens": [special["bos_token"]]}}
        parts["post_processor"] = {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": bos}
    return special | {
        "tokenizer": json.dumps({"version": "1.0", "added_tokens": added, **parts}, ensure_ascii=False),
        "chat_template": keys.get("tokenizer.chat_template"),
    }


def _byte_level(keys: Mapping[str, Any], label: str) -> tuple[dict[str, Any], dict[str, Any]]:
    if not (name := keys.get("pre")):
        raise ModelError(f"{label} does not name its pre-tokenizer (tokenizer.ggml.pre); convert the model again")
    if (pre := _PRE_TOKENIZERS.get(str(name))) is None:
        known = listed(sorted(_PRE_TOKENIZERS), len(_PRE_TOKENIZERS))
        raise UnsupportedError(f"{label} uses the pre-tokenizer {name!r}; Chervil has {known}")
    splits = [{"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False} for x in pre.patterns]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if pre.is_nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": {"merges": _list(keys, "merges", str, label), "ignore_merges": pre.ignore_merges},
    }, {"add_bos_token": pre.adds_bos}


def _sentencepiece(keys: Mapping[str, Any], types: Sequence[int], label: str) -> tuple[dict[str, Any], dict[str, Any]]:
    tokens, scores = keys["tokens"], _list(keys, "scores", Real, label, len(types))
    # SentencePiece merges the pair that makes the piece of the best score, and of equals the leftmost.
    # Pieces of equal score are runs of spaces, where the leftmost pair is the one with the longest left part.
    pieces = {token: score for token, score, type_ in zip(tokens, scores, types) if type_ == _NORMAL}
    if len(set(pieces.values())) == 1:  # converted from a tokenizer.json, which has no scores; ids are in their order
        pieces = {piece: -(rank if piece.strip(_SPACE) else len(pieces)) for rank, piece in enumerate(pieces)}
    splits = sorted(
        (-score, -cut, piece[:cut], piece[cut:])
        for piece, score in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    normalizers: list[dict[str, Any]] = [_replacing(" ", _SPACE)]
    decoders: list[dict[str, Any]] = [_replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if keys.get("add_space_prefix", True):
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = next((token for token, type_ in zip(tokens, types) if type_ == _UNKNOWN), None)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": [x[2:] for x in splits], "byte_fallback": True, "unk_token": unknown, "fuse_unk": True},
    }, {"add_bos_token": True, "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0}


def _list(keys: Mapping[str, Any], key: str, kind: type, label: str, length: int | None = None) -> list[Any]:
    items = keys.get(key)
    if isinstance(items, list) and length in (None, len(items)) and all(isinstance(x, kind) for x in items[:1]):
        return items  # an array's items have one type
    wanted = "strings" if length is None else f"{length} numbers, one for each token"
    raise ModelError(f"{label}: tokenizer.ggml.{key} must be a list of {wanted}")


def _replacing(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
