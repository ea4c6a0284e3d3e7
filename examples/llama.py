"""A checkpoint of the Llama family as ONNX, for text_generation.py. An exporter would do too, but it needs PyTorch."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (NumPy learns bfloat16 from it)
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

# Names that start with @ belong to one layer.
LAYER = """
    @a = RMSNormalization<epsilon = {epsilon}>(x{n}, @input_layernorm)
    @q = MatMul(@a, @q_proj)
    @k = MatMul(@a, @k_proj)
    @v = MatMul(@a, @v_proj)
    @rotated_q = RotaryEmbedding<num_heads = {heads}>(@q, cos, sin, position_ids)
    @rotated_k = RotaryEmbedding<num_heads = {kv_heads}>(@k, cos, sin, position_ids)
    @attended, "present.{n}.key", "present.{n}.value" = Attention
        <is_causal = 1, q_num_heads = {heads}, kv_num_heads = {kv_heads}>
        (@rotated_q, @rotated_k, @v, , "past_key_values.{n}.key", "past_key_values.{n}.value")
    @o = MatMul(@attended, @o_proj)
    @middle = Add(x{n}, @o)
    @b = RMSNormalization<epsilon = {epsilon}>(@middle, @post_attention_layernorm)
    @gate = MatMul(@b, @gate_proj)
    @up = MatMul(@b, @up_proj)
    @activated = Swish(@gate)
    @gated = Mul(@activated, @up)
    @down = MatMul(@gated, @down_proj)
    x{next} = Add(@middle, @down)"""


def as_onnx(repository):
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    count, heads, kv_heads = (config[f"num_{key}"] for key in ("hidden_layers", "attention_heads", "key_value_heads"))
    head_dim, epsilon = config["hidden_size"] // heads, config["rms_norm_eps"]

    stored, lines = {}, []
    for key, array in sorted(load_file(hf_hub_download(repository, "model.safetensors")).items()):
        parts = key.split(".")
        name = f"layer{parts[2]}_{parts[-2]}" if "layers" in parts else parts[-2]
        stored[f"stored_{name}"] = array.T if name.endswith("_proj") else array
        lines.append(f"{name} = Cast<to = {onnx.TensorProto.FLOAT}>(stored_{name})")
    rates = config["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    angles = np.outer(np.arange(config["max_position_embeddings"]), rates)
    stored |= {"cos": np.cos(angles).astype(np.float32), "sin": np.sin(angles).astype(np.float32)}

    lines.append("x0 = Gather(embed_tokens, input_ids)")
    for n in range(count):
        layer = LAYER.format(n=n, next=n + 1, heads=heads, kv_heads=kv_heads, epsilon=epsilon)
        lines.append(layer.replace("@", f"layer{n}_"))
    lines.append(f"last = RMSNormalization<epsilon = {epsilon}>(x{count}, norm)")
    lines.append("lm_head = Transpose(embed_tokens) logits = MatMul(last, lm_head)")

    def caches(prefix, length):
        names = (f"{prefix}.{n}.{part}" for n in range(count) for part in ("key", "value"))
        return ", ".join(f'float[1, {kv_heads}, {length}, {head_dim}] "{name}"' for name in names)

    model = onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["": 24]>
        llama (int64[1, new] input_ids, int64[1, new] position_ids, {caches("past_key_values", "past")})
        => (float[1, new, {config["vocab_size"]}] logits, {caches("present", "total")}) {{ {" ".join(lines)} }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in stored.items())
    return model
