"""Tokenizers from a GGUF file's metadata against the models' own, and the stream of text."""

import random

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from llm.vocabularies import (
    MARKERS,
    byte_level,
    byte_level_metadata,
    hard_texts,
    sentence_pieces,
    sentencepiece_metadata,
)

from chervil import InputError, ModelError, UnsupportedError
from chervil.llm.gguf_tokenizer import from_metadata
from chervil.llm.stops import until_stop
from chervil.llm.tokenizer import Tokenizer

# The patterns in these models' own tokenizer.json.
SHORT, SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SMALL = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
CAPITAL = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
LLAMA3 = SHORT + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN2 = SHORT + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
TEKKEN = f"{SMALL}|{CAPITAL}" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
GPT4O = f"{SMALL}{SHORT}?|{CAPITAL}{SHORT}?" + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
BYTE_LEVEL = {
    "gpt-2": {},
    "llama-bpe": {"pattern": LLAMA3, "ignore_merges": True},
    "dbrx": {"pattern": LLAMA3},
    "qwen2": {"pattern": QWEN2, "nfc": True},
    "tekken": {"pattern": TEKKEN, "ignore_merges": True},
    "gpt-4o": {"pattern": GPT4O},
}


def from_gguf(metadata, **changed):
    metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changed.items()}
    return Tokenizer(from_metadata({k: x for k, x in metadata.items() if x is not None}, "m")["tokenizer"], "m")


@pytest.mark.parametrize("pre", BYTE_LEVEL)
def test_byte_level_bpe(pre):
    own = byte_level(**BYTE_LEVEL[pre])
    own.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    ours, bos = from_gguf(byte_level_metadata(own, pre)), [0] * (pre in ("llama-bpe", "tekken"))
    for text in hard_texts(400, more=[*MARKERS[1:], "<think>"]):
        assert ours.encode(text, add_bos=True) == bos + own.encode(text).ids, text


def test_the_default_pre_tokenizer_cuts_punctuation_and_digits():
    own = byte_level()
    pieces = ["the", "==", "202", "4", " ", "202", "4", "'", "s", " cat"]
    expected = [number for piece in pieces for number in own.encode(piece).ids]
    assert from_gguf(byte_level_metadata(own, "default")).encode("".join(pieces), add_bos=True) == expected


def test_a_real_vocabulary(lacking):
    try:
        own = tokenizers.Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    except Exception as error:
        lacking(f"SmolLM2 cannot be downloaded: {error}")
    ours = from_gguf(byte_level_metadata(own, "smollm"))
    for text in hard_texts(400, more=MARKERS):
        ids = own.encode(text).ids
        assert ours.encode(text, add_bos=True) == ids, text
        assert "".join(ours.stream(ids, continues=False)) == own.decode(ids)


@pytest.mark.parametrize(
    ("space_prefix", "symbols"), [(True, ()), (False, ("▁▁", "▁▁▁", "\n", "\n\n", "HTTP"))], ids=["llama2", "gemma"]
)
def test_sentencepiece(space_prefix, symbols):
    own = sentence_pieces(space_prefix, symbols)
    ours = from_gguf(sentencepiece_metadata(own, symbols), add_space_prefix=None if space_prefix else False)
    for text in hard_texts(600):
        assert ours.encode(text, add_bos=True) == own.encode(text, add_bos=True), text
        assert "".join(ours.stream(own.encode(text, add_bos=True), continues=False)) == text
        assert "".join(ours.stream(own.encode(text), continues=True)) == " " * space_prefix + text


def test_without_scores_the_ids_give_the_order_of_the_merges():
    own = sentence_pieces()
    ours = from_gguf(sentencepiece_metadata(own), scores=[-1000.0] * own.vocab_size())
    for text in (" ".join(x.split()) for x in hard_texts(200)):
        assert ours.encode(text, add_bos=False) == own.encode(text), text


def test_control_tokens_and_bos():
    own = sentence_pieces()
    metadata, cat = sentencepiece_metadata(own), own.encode("cat")
    assert from_gguf(metadata).encode("<s>cat</s>\ncat", add_bos=True) == [1, *cat, 2, *own.encode("\ncat")]
    assert from_gguf(metadata).encode("cat", add_bos=False) == cat
    assert from_gguf(metadata, add_bos_token=False).encode("cat", add_bos=True) == cat
    phi = from_gguf(metadata | {"general.architecture": "phi3"})
    assert phi.encode("<s>cat</s>\ncat", add_bos=True) == [1, *cat, 2, *cat]


def test_a_tokenizer_json_that_was_saved_for_training():
    own = byte_level()
    ids = own.encode(text := "the cat " * 9).ids
    own.post_processor = tokenizers.processors.TemplateProcessing("B $A E", special_tokens=[("B", 1), ("E", 2)])
    own.enable_truncation(4)
    own.enable_padding(length=100, direction="left")
    assert Tokenizer(own.to_str(), "m").encode(text, add_bos=True) == [1, *ids]


def test_a_stream_of_any_ids_equals_decoding_at_once():
    own, rng = byte_level(), random.Random(0)
    own.add_tokens(["<思う>"])
    ours = Tokenizer(own.to_str(), "m")
    for _ in range(300):  # many are parts of characters, and some lie beyond the vocabulary
        ids = rng.choices(range(own.get_vocab_size() + 5), k=30)
        assert "".join(ours.stream(ids, continues=False)) == own.decode(ids)


def test_a_character_comes_as_soon_as_it_is_whole():
    own = sentence_pieces()
    ids = [own.piece_to_id(f"<0x{byte:02X}>") for byte in "🦙é".encode() + b"\xc3"]
    stream = from_gguf(sentencepiece_metadata(own)).stream(unread := iter(ids), continues=True)
    assert [(piece, unread.__length_hint__()) for piece in stream] == [("🦙", 3), ("é", 1), ("\ufffd", 0)]


def test_stop_strings_end_a_text_wherever_it_is_cut():
    rng = random.Random(0)
    for _ in range(1000):
        pieces = ["".join(rng.choices("abc", k=rng.randint(1, 3))) for _ in range(8)]
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(0, 2))]
        prefixes = ["".join(pieces[: count + 1]) for count in range(len(pieces))]
        seen = next((text for text in prefixes if any(stop in text for stop in stops)), prefixes[-1])
        assert "".join(until_stop(pieces, stops)) == min((seen.split(x)[0] for x in stops), key=len, default=seen)
    assert list(until_stop(["one <", "b> <", "/", "s> two"], ["</s>"])) == ["one ", "<b> "]


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"pre": "novel"}, UnsupportedError, "pre-tokenizer 'novel'; Chervil has .*qwen2"),
        ({"pre": None}, ModelError, "does not name its pre-tokenizer"),
        ({"model": "rwkv"}, UnsupportedError, "of the kind 'rwkv'"),
        ({"model": "no_vocab"}, ModelError, "holds no tokenizer"),
        ({"tokens": None}, ModelError, "holds no tokenizer"),
        ({"tokens": 7}, ModelError, "tokenizer.ggml.tokens must be a list"),
        ({"merges": None}, ModelError, "tokenizer.ggml.merges must be a list"),
        ({"merges": ["no such"]}, ModelError, "tokenizer of m is invalid"),
        ({"token_type": [1]}, ModelError, "tokenizer.ggml.token_type must be a list of 1500"),
        ({"model": "llama"}, ModelError, "tokenizer.ggml.scores must be a list of 1500"),
        ({"add_bos_token": True, "bos_token_id": 1500}, ModelError, "asks for a BOS token"),
    ],
)
def test_bad_metadata(changed, error, message):
    with pytest.raises(error, match=message):
        from_gguf(byte_level_metadata(byte_level(), "gpt-2"), **changed)


def test_half_a_surrogate_pair():
    with pytest.raises(InputError, match="not valid Unicode"):
        Tokenizer(byte_level().to_str(), "m").encode("\ud83e", add_bos=True)
