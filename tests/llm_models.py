"""Tiny seeded language models, made by transformers, and saved as checkpoints and as GGUF files."""

import math
from copy import deepcopy

import gguf
import numpy as np
import pytest
import transformers

from chervil.formats.llm import ports
from chervil.formats.llm.decoders import open_decoder
from chervil.formats.llm.locations import locate
from chervil.formats.model import Signature
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import TensorType

torch = pytest.importorskip("torch", reason="transformers, the oracle, needs PyTorch")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# Each model_type's architecture in GGUF, and settings that bring out what is special about it.
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("llama", {"sliding_window": 5}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma3_text": (
        "gemma3",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 5,
            "sliding_window_pattern": 2,
            "final_logit_softcapping": 4.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "phi3": ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 7, "original_max_position_embeddings": 64}),
}
PROMPT = [1, 17, 40, 5, 88, 63, 9, 9, 71, 30, 52]
Type = gguf.GGMLQuantizationType


def tiny_model(family="llama", **settings):
    settings = deepcopy(SIZES | FAMILIES[family][1] | settings)
    config = transformers.AutoConfig.for_model(family, **settings)
    return seeded(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def seeded(model):
    """The usual initialisation would leave attention flat, biases 0 and norms 1, which hides mistakes in all three."""
    random = np.random.default_rng(0)
    for name, x in model.named_parameters():
        spread = 1.2 / math.sqrt(x.shape[-1]) if x.ndim > 1 else 0.2
        x.data = torch.from_numpy(random.normal("norm" in name and x.data.mean().item(), spread, x.shape)).float()
    return model.eval()


def save_checkpoint(model, folder, **options):
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    return folder


def save_gguf(model, path, type_of=lambda name: Type.F32, edit=lambda writer, tensors: None, **options):
    """As llama.cpp's converter would. `type_of` gives each matrix's type, and `edit` may change anything first."""
    config = model.config
    architecture = FAMILIES[config.model_type][0]
    writer = gguf.GGUFWriter(path, architecture, **options)
    tensors = _add_settings(writer, config, architecture)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        x = parameter.detach().float().numpy()
        if architecture in ("llama", "smollm3") and (".q_proj" in name or ".k_proj" in name):
            halves = x.reshape(-1, 2, _head_dim(config) // 2, *x.shape[1:])
            x = np.stack([halves[:, 0], halves[:, 1]], 2).reshape(x.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = x + (architecture == "gemma3" and "norm" in name)
    edit(writer, tensors)
    for name, x in tensors.items():
        kind = type_of(name) if x.ndim == 2 else Type.F32
        writer.add_tensor(name, x if x.dtype == np.uint8 else gguf.quantize(x, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_settings(writer, config, architecture):
    """Returns the tensors that hold RoPE's factors."""
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_eos_token_id(config.eos_token_id)
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if architecture == "gemma3":
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(_head_dim(config) * rope.get("partial_rotary_factor", 1)))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if "beta_fast" in rope:
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
    if kind in ("llama3", "longrope"):
        frequencies, magnitude = transformers.ROPE_INIT_FUNCTIONS[kind](config)
        if kind == "longrope":
            writer.add_rope_scaling_attn_factors(magnitude)
            return {f"rope_factors_{x}.weight": np.float32(rope[f"{x}_factor"]) for x in ("short", "long")}
        plain = rope["rope_theta"] ** -np.linspace(0, 1, len(frequencies), endpoint=False)
        return {"rope_freqs.weight": np.float32(plain / frequencies.numpy())}
    return {}


def reference_logits(model, *pieces):
    """For all the pieces' tokens, each piece in one call on the cache of those before it."""
    cache = transformers.DynamicCache()
    with torch.no_grad():
        return np.concatenate([model(torch.tensor([x]), cache=cache).logits[0] for x in pieces])


def read_decoder(path, weights=None):
    return open_decoder(locate(path), weights).model()


def feed_for(ids, rows=None):
    return {ports.IDS: np.array([ids]), ports.ROWS: np.empty((len(ids) if rows is None else rows, 0), bool)}


def graph_for(decoder, feed):
    return decoder.graph(Signature({name: TensorType(x.dtype, x.shape) for name, x in feed.items()}))


def empty_caches(decoder):
    return {x.name: np.empty((*x.shape[:2], 0, x.shape[3]), x.dtype) for x in decoder.inputs[2:]}


def evaluated_logits(path, *pieces, weights=None):
    """Like `reference_logits`, by the graph's definition: nothing is compiled."""
    decoder, logits = read_decoder(path, weights), []
    caches = empty_caches(decoder)
    for ids in pieces:
        feed = feed_for(ids) | caches
        first, *presents = evaluate(graph_for(decoder, feed), list(feed.values()))
        logits.append(first)
        caches = dict(zip(caches, presents))
    return np.concatenate(logits)


def assert_close(logits, expected):
    """The KV cache is rounded to float16."""
    np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-3 * np.abs(expected).max())
