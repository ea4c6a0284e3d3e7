"""Tokenizers that the tests train, text that is hard for them, and a tiny model that can chat."""

import io
import json
import random
from functools import cache

import sentencepiece
from llm_models import save_checkpoint, tiny_model
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

ATOMS = [" ", "  ", " " * 7, "\n", "\n\n", "\t", "\r\n", "\u00a0", "-", "==", "...", "/", "$", "<", "1", "2024", "½"]
ATOMS += ["a", "the", " cat", "The", "camelCase", "HTTP", "'s", "'LL"]
ATOMS += ["é", "e\u0301", "日本語", "привет", "ไทย", "٣", "🦙", "👩\u200d👧"]
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = """{% for message in messages %}
{% if message.role not in ("system", "user", "assistant") %}{{ raise_exception("Unknown role") }}{% endif %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def hard_texts(count, seed=0, more=()):
    rng = random.Random(seed)
    return ["".join(rng.choices([*ATOMS, *more], k=rng.randint(1, 16))) for _ in range(count)]


@cache
def _byte_level_model(size):
    """Trained without a pre-tokenizer's cuts, so that merges cross them and a wrong cut gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=MARKERS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(hard_texts(3000, seed=1), trainer)
    return tokenizer.to_str()


def byte_level(pattern=None, size=1500, nfc=False, ignore_merges=False):
    """Without a pattern, it cuts as GPT-2's does."""
    tokenizer = Tokenizer.from_str(_byte_level_model(size))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    tokenizer.normalizer = normalizers.NFC() if nfc else None
    tokenizer.model.ignore_merges = ignore_merges
    return tokenizer


def byte_level_metadata(tokenizer, pre):
    """As llama.cpp's converter writes it."""
    tokens = sorted(vocabulary := tokenizer.get_vocab(), key=vocabulary.get)
    types = {number: 3 if x.special else 4 for number, x in tokenizer.get_added_tokens_decoder().items()}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [types.get(number, 1) for number in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
    }


@cache
def sentence_pieces(space_prefix=True, symbols=()):
    """With the options of Llama 2. The emoji are left out of training, so they fall back to bytes."""
    texts = [x.replace("🦙", "").replace("👩", "") for x in hard_texts(3000, seed=1)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        user_defined_symbols=list(symbols),
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_metadata(pieces, symbols=()):
    ids, names = range(pieces.vocab_size()), pieces.id_to_piece(list(range(pieces.vocab_size())))
    kinds = {2: pieces.is_unknown, 3: pieces.is_control, 6: pieces.is_byte, 4: lambda x: names[x] in symbols}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [x.replace("▁", " ") if x in symbols else x for x in names],
        "tokenizer.ggml.scores": [pieces.get_score(x) for x in ids],
        "tokenizer.ggml.token_type": [next((kind for kind, test in kinds.items() if test(x)), 1) for x in ids],
    }


def save_chat_model(folder):
    """A checkpoint with a tokenizer and a template. It returns transformers' model."""
    model = tiny_model(vocab_size=320, max_position_embeddings=1200, eos_token_id=0)
    save_checkpoint(model, folder)
    byte_level(size=320).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": CHATML}))
    return model
