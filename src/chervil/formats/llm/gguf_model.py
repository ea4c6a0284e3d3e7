"""A decoder from a GGUF file, with the conventions of llama.cpp's converter."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from chervil.errors import ModelError, UnsupportedError, listed
from chervil.formats.llm import gguf_file, rope
from chervil.formats.llm.builder import DecoderModel
from chervil.formats.llm.config import DecoderConfig, Layer
from chervil.formats.llm.fields import MAX_CONTEXT, MAX_HEAD_DIM, MAX_LAYERS, Fields, naming
from chervil.formats.llm.locations import split_suffix
from chervil.formats.llm.tensors import EMBEDDING, HEAD, MLP, QKV, decoder_tensors
from chervil.formats.llm.weights import Tensor
from chervil.frozen import frozen
from chervil.ir.dtypes import FLOAT32, Array


@frozen
class _Architecture:
    """What the file does not state."""

    interleaves_pairs: bool = False
    qk_norms: bool = False
    is_gemma: bool = False
    full_period: int = 0  # each so many layers, one has no sliding window
    nope_period: int = 0  # likewise, no RoPE


_ARCHITECTURES = {
    "llama": _Architecture(interleaves_pairs=True),
    "smollm3": _Architecture(interleaves_pairs=True, nope_period=4),
    "qwen2": _Architecture(),
    "qwen3": _Architecture(qk_norms=True),
    "gemma3": _Architecture(qk_norms=True, is_gemma=True, full_period=6),
    "phi3": _Architecture(),
}
# Keys of the architecture that do not change the logits for text. Any other that is set and not read is refused.
_HARMLESS = ("vocab_size", "rope.scaling.finetuned", "vision.", "mm.")
# A file has room for one eos id, and seldom sets the others, so llama.cpp also knows these by their text.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
)
# transformers' names for the keys under rope.scaling.
_SCALING_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}


def read(data: memoryview, read_external: Callable[[str], memoryview], label: str, signature: str = "") -> DecoderModel:
    with naming(label):
        metadata, found = gguf_file.parse(data)
        split = Fields(metadata)
        parts = split.count("split.count", 1, high=99_999, low=0)
        if split.get("split.no"):
            raise ModelError(f"this is a later part of a GGUF file in {parts} parts; give the first")
        for number in range(1, parts):
            part = read_external(split_suffix(number + 1, parts))
            with naming(f"part {number + 1} of {parts}"):
                found += gguf_file.parse(part)[1]
        if repeated := [name for name, count in Counter(x.name for x in found).items() if count > 1]:
            raise ModelError(f"the tensor {repeated[0]!r:.80} is there twice")
        stored = {x.name: x for x in found}
        config = _config(metadata, stored)
        # The name of the up projection also serves for it and the gate together.
        tensors = decoder_tensors(config, stored, lambda name: name.replace("ffn_gate_up", "ffn_up"))
        return DecoderModel(config, tensors, signature, label, metadata)


def _config(metadata: Mapping[str, Any], tensors: dict[str, Tensor]) -> DecoderConfig:
    """Takes RoPE's factors out of the tensors."""
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise UnsupportedError(f"the architecture {name!r:.60} is not supported; Chervil has {listed(_ARCHITECTURES)}")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise UnsupportedError(f"the file is of the type {kind!r:.60}, not a whole model")
    arch, prefix = _ARCHITECTURES[name], f"{name}."
    fields = Fields({key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}, prefix)
    hidden, heads = fields.count("embedding_length"), fields.count("attention.head_count")
    head_dim = fields.count("attention.key_length", hidden // heads, MAX_HEAD_DIM)
    context = fields.count("context_length", high=MAX_CONTEXT)
    layers = _layers(fields, arch, tensors, head_dim, context)
    # The format has no key for Gemma's query_pre_attn_scalar. It differs from head_dim only at this depth.
    scalar = hidden / heads if arch.is_gemma and len(layers) == 62 else head_dim
    biased = {role for role in (*QKV, "attn_output", *MLP) if f"blk.0.{role}.bias" in tensors}
    # If the embedding is missing or empty, the check of the tensors says so.
    vocabulary = (tensors[EMBEDDING].shape[0] if EMBEDDING in tensors and tensors[EMBEDDING].shape else 0) or 1
    config = DecoderConfig(
        vocabulary=vocabulary,
        hidden=hidden,
        intermediate=fields.count("feed_forward_length"),
        heads=heads,
        kv_heads=fields.count("attention.head_count_kv", heads),
        head_dim=head_dim,
        layers=layers,
        epsilon=fields.number("attention.layer_norm_rms_epsilon"),
        attention_scale=fields.number("attention.scale") if fields.get("attention.scale") else scalar**-0.5,
        context=context,
        activation="gelu_tanh" if arch.is_gemma else "silu",
        embedding_scale=hidden**0.5 if arch.is_gemma else 1,
        logit_cap=fields.number("final_logit_softcapping", 0, above=-1),
        qk_norms=arch.qk_norms,
        post_norms=arch.is_gemma,  # and the converter has added 1 to the norms' weights
        eos_ids=_eos_ids(metadata, vocabulary),
        is_tied=HEAD not in tensors,
        biased=frozenset(biased | ({*QKV} if "blk.0.attn_qkv.bias" in tensors else set())),
        interleaves_pairs=arch.interleaves_pairs,
    )
    for key, usual in (("attention.value_length", head_dim), ("attention.causal", True)):
        if fields.get(key, usual) != usual:
            raise UnsupportedError(f"{prefix}{key} = {fields.get(key)!r:.60} is not supported")
    for key, value in fields.unread.items():
        if value and not key.startswith(_HARMLESS):
            raise UnsupportedError(f"{prefix}{key:.80} = {value!r:.60} is not supported")
    return config


def _layers(
    fields: Fields, arch: _Architecture, tensors: dict[str, Tensor], head_dim: int, context: int
) -> tuple[Layer, ...]:
    def pattern(key: str, period: int) -> list[bool]:
        """A flag for each layer, or a period whose last layer alone lacks it."""
        if isinstance(fields.get(key), list):
            return list(map(bool, fields.items(key, count, bool, int)))
        period = fields.count(key, period, low=0)
        return [not period or (number + 1) % period > 0 for number in range(count)]

    count, width = (
        fields.count("block_count", high=MAX_LAYERS),
        fields.count("rope.dimension_count", head_dim, head_dim),
    )
    if arch.interleaves_pairs and width != head_dim:
        raise UnsupportedError(f"RoPE on {width} of a head's {head_dim} elements is not supported in this architecture")
    full = local = _rope(fields, tensors, width, context)
    if arch.is_gemma:
        local = rope.plain(fields.number("rope.freq_base_swa", 10_000, above=1), width)
    window = fields.count("attention.sliding_window", 0, MAX_CONTEXT, low=0)
    slides = [x and window > 0 for x in pattern("attention.sliding_window_pattern", arch.full_period)]
    return tuple(
        Layer((local if is_sliding else full) if has_rope else None, window * is_sliding)
        for is_sliding, has_rope in zip(slides, pattern("attention.rope_pattern", arch.nope_period))
    )


def _rope(fields: Fields, tensors: dict[str, Tensor], width: int, context: int) -> rope.Rope:
    def factors(name: str) -> Array:
        tensor = tensors.pop(f"{name}.weight", None)
        if tensor is None or tensor.shape != (width // 2,):
            raise ModelError(f"the tensor '{name}.weight' must hold {width // 2} factors for RoPE")
        return tensor.array().astype(FLOAT32)

    parameters = {name: fields.get(f"rope.scaling.{key}") for name, key in _SCALING_KEYS.items()}
    parameters["factor"] = parameters["factor"] or fields.get("rope.scale_linear") or 1
    kind = fields.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedError(f"the RoPE scaling {kind!r:.60} is not supported")
    parameters["rope_type"] = kind if kind in ("linear", "yarn") else "default"
    parameters["rope_theta"] = fields.number("rope.freq_base", 10_000, above=1)
    result = rope.scaled(Fields(parameters, "RoPE's "), width, context)
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, worked out
        result = result.divided_by(factors("rope_freqs"))
    elif kind == "longrope" or "rope_factors_long.weight" in tensors:
        original = fields.count("rope.scaling.original_context_length", context, MAX_CONTEXT)
        result = result.with_long(factors("rope_factors_short"), factors("rope_factors_long"), original)
    return replace(result, magnitude=result.magnitude * fields.number("rope.scaling.attn_factor", 1))


def _eos_ids(metadata: Mapping[str, Any], vocabulary: int) -> tuple[int, ...]:
    fields = Fields(metadata)
    ids = [x for name in ("eos", "eot", "eom") for x in fields.ids(f"tokenizer.ggml.{name}_token_id")]
    if isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        ids += [tokens.index(text) for text in _END_TOKENS if text in tokens]
    return tuple(dict.fromkeys(x for x in ids if x < vocabulary))
