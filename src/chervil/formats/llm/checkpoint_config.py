"""Reads a checkpoint's config.json as transformers does, in the spellings of its releases 4 and 5."""

from collections.abc import Mapping
from typing import Any

from chervil.errors import UnsupportedError, listed
from chervil.formats.llm import rope
from chervil.formats.llm.config import DecoderConfig, Layer
from chervil.formats.llm.fields import MAX_CONTEXT, MAX_HEAD_DIM, MAX_LAYERS, Fields
from chervil.formats.llm.tensors import MLP, QKV

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
# Each model_type's defaults, where they are not Llama's. Files leave out what equals them, Gemma's even the sizes.
_FAMILIES: Mapping[str, Mapping[str, Any]] = {
    "llama": {},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "smollm3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3_text": {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
    },
    "phi3": {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_REFUSED = {
    "quantization_config": "weights that are already quantised; give the float checkpoint or a GGUF file",
    "quantization": "weights that are already quantised; give the float checkpoint or a GGUF file",
    "num_local_experts": "a mixture of experts",
    "num_experts": "a mixture of experts",
    "attn_logit_softcapping": "soft-capping of attention scores",
    "use_bidirectional_attention": "attention that is not causal",
    "per_layer_config": "layers with configurations of their own",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def decoder_config(document: Mapping[str, Any]) -> DecoderConfig:
    family, given = document.get("model_type"), document
    if family == "gemma3":  # the text part of the multimodal model
        outer = {key: document[key] for key in ("eos_token_id", "tie_word_embeddings") if key in document}
        family, given = "gemma3_text", Fields(document).table("text_config") | outer
    _expect_supported(family, {**given, **document})
    fields, is_gemma = Fields({**_FAMILIES[str(family)], **given}), family == "gemma3_text"
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", hidden // heads, MAX_HEAD_DIM)
    activation = fields.get("hidden_activation", "gelu_pytorch_tanh") if is_gemma else fields.get("hidden_act", "silu")
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation!r:.60} is not supported")
    context = fields.count("max_position_embeddings", 2048, MAX_CONTEXT)
    parameters = {kind: _rope_parameters(fields, str(family), kind) for kind in (_FULL, _SLIDING)}
    ropes = {kind: _rope(x, str(family), head_dim, context) for kind, x in parameters.items()}
    if (yarn := parameters[_FULL]).get("rope_type") == "yarn":  # it is often added without changing the length
        original = yarn.count("original_max_position_embeddings", context, MAX_CONTEXT)
        context = max(context, int(original * yarn.number("factor", 1)))
    biased = {*QKV} if family == "qwen2" else {*QKV, "attn_output"} if fields.get("attention_bias") else set()
    return DecoderConfig(
        vocabulary=fields.count("vocab_size"),
        hidden=hidden,
        intermediate=fields.count("intermediate_size"),
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", heads),
        head_dim=head_dim,
        layers=_layers(fields, str(family), ropes),
        epsilon=fields.number("rms_norm_eps", 1e-6),
        attention_scale=(fields.number("query_pre_attn_scalar", 256) if is_gemma else head_dim) ** -0.5,
        context=context,
        activation=_ACTIVATIONS[activation],
        embedding_scale=hidden**0.5 if is_gemma else 1,
        logit_cap=fields.number("final_logit_softcapping", 0, above=-1) if is_gemma else 0,
        qk_norms=is_gemma or family == "qwen3",
        post_norms=is_gemma,
        eos_ids=fields.ids("eos_token_id"),
        is_tied=bool(fields.get("tie_word_embeddings")),
        biased=frozenset(biased | ({*MLP} if fields.get("mlp_bias") else set())),
        norm_offset=float(is_gemma),
    )


def _expect_supported(family: object, document: Mapping[str, Any]) -> None:
    """An `auto_map` is no reason to refuse: like transformers, this takes a known model_type at its word."""
    if not isinstance(family, str) or family not in _FAMILIES:
        remote = ", and it runs no code that comes with a model" if "auto_map" in document else ""
        known = listed([*_FAMILIES, "gemma3"], 20)
        raise UnsupportedError(f"the model_type {family!r:.60} is not supported; Chervil has {known}{remote}")
    for key, feature in _REFUSED.items():
        if document.get(key):
            raise UnsupportedError(f"{key} is set, but Chervil does not run {feature}")
    if document.get("is_causal") is False:
        raise UnsupportedError("is_causal is false, but Chervil does not run attention that is not causal")
    classes, stem = document.get("architectures") or [], family.removesuffix("_text")
    for name in classes if isinstance(classes, list) else [classes]:
        if str(name).lower() not in (f"{stem}forcausallm", f"{stem}forconditionalgeneration"):
            raise UnsupportedError(f"the architecture {name!r:.60} is not {stem}'s causal language model")


def _layers(fields: Fields, family: str, ropes: Mapping[str, rope.Rope]) -> tuple[Layer, ...]:
    numbers = range(fields.count("num_hidden_layers", high=MAX_LAYERS))
    has_rope, slides = [True for _ in numbers], [True for _ in numbers]
    window = 0 if family == "llama" else fields.count("sliding_window", 0, MAX_CONTEXT, low=0)
    if family == "smollm3":
        period = fields.count("no_rope_layer_interval", 4)
        is_listed = fields.get("no_rope_layers") is not None  # in spite of the name, 1 is a layer with RoPE
        flags = fields.items("no_rope_layers", len(numbers), int, bool) if is_listed else None
        has_rope = [bool(flags[n] if flags else (n + 1) % period) for n in numbers]
        slides = [not x for x in has_rope]
    elif family.startswith("qwen"):
        slides = [n >= fields.count("max_window_layers", low=0) for n in numbers]
    elif family == "gemma3_text":
        slides = [(n + 1) % fields.count("sliding_window_pattern", 6) > 0 for n in numbers]
    if family.startswith(("qwen", "smollm3")) and not fields.get("use_sliding_window"):
        window, slides = 0, [False for _ in numbers]
    if family not in ("llama", "phi3") and fields.get("layer_types") is not None:
        kinds = fields.items("layer_types", len(numbers), str)
        if unknown := sorted({*kinds} - {_FULL, _SLIDING}):
            raise UnsupportedError(f"layers of the type {unknown[0]!r:.60} are not supported")
        slides = [kind == _SLIDING for kind in kinds]
        fields.expect(window or not any(slides), "sliding_window", "set and in use, as there are sliding layers")
    return tuple(
        Layer(ropes[_SLIDING if is_sliding else _FULL] if is_rotated else None, window * is_sliding)
        for is_sliding, is_rotated in zip(slides, has_rope)
    )


def _rope_parameters(fields: Fields, family: str, kind: str) -> Fields:
    """Those of one kind of layer, wherever the file has them."""
    new, old = fields.table("rope_parameters"), fields.table("rope_scaling")
    outer = {key: fields.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if family == "gemma3_text":
        fields.expect({*new} <= {_FULL, _SLIDING}, "rope_parameters", "given for each type of layer")
        own = Fields(new).table(kind) | (old if kind == _FULL else {})
        outer |= {} if kind == _FULL else {"rope_theta": fields.get("rope_local_base_freq")}
    elif {_FULL, _SLIDING} & {*(own := old or new)}:
        raise UnsupportedError(f"RoPE parameters for each type of layer are not supported in {family}")
    found = {"rope_theta": 10_000, "rope_type": own.get("type")}
    found |= {key: x for part in (outer, own) for key, x in part.items() if x is not None}
    if original := fields.get("original_max_position_embeddings"):
        found["original_max_position_embeddings"] = original
    if family == "phi3" and found["rope_type"] in ("su", "yarn"):  # its earlier names
        found["rope_type"] = "longrope"
    return Fields(found, "RoPE's ")


def _rope(parameters: Fields, family: str, head_dim: int, context: int) -> rope.Rope:
    fraction = parameters.number("partial_rotary_factor", 1)
    if fraction > 1 or (fraction < 1 and family != "phi3"):
        raise UnsupportedError(f"a partial_rotary_factor of {fraction} is not supported in {family}")
    return rope.scaled(parameters, int(head_dim * fraction), context)
