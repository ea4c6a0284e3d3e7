"""Picks a decoder's tensors out of a file's, checks them, and brings them into one layout with GGUF's names."""

from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np

from chervil.errors import ModelError, UnsupportedError, listed
from chervil.formats.llm.config import DecoderConfig
from chervil.formats.llm.weights import Tensor

EMBEDDING, HEAD, NORM = "token_embd.weight", "output.weight", "output_norm.weight"
QKV = ("attn_q", "attn_k", "attn_v")
MLP = ("ffn_gate", "ffn_up", "ffn_down")
# Projections that some files stack.
_FUSED = {"attn_qkv": QKV, "ffn_gate_up": MLP[:2]}


def decoder_tensors(
    config: DecoderConfig, stored: Mapping[str, Tensor], spelling: Callable[[str], str]
) -> dict[str, Tensor]:
    """`spelling` gives a name as the file has it. A tensor that is left over may be a feature that is missing here."""

    def take(name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := rest.pop(spelling(name), None)) is None:
            raise ModelError(f"the tensor {spelling(name)!r} is missing")
        if tensor.shape != shape:
            problem = f"the tensor {tensor.name!r} has the shape {list(tensor.shape)}"
            raise ModelError(f"{problem}, but the model's configuration needs {list(shape)}")
        return tensor

    rest, table = dict(stored), (config.vocabulary, config.hidden)
    found = {EMBEDDING: take(EMBEDDING, table), NORM: take(NORM, table[1:])}
    if spelling(HEAD) in rest or not config.is_tied:
        found[HEAD] = take(HEAD, table)
    weights = _layer_shapes(config)
    biases = {role: weights[role][:1] for role in weights if role in config.biased}
    for number in range(len(config.layers)):
        for suffix, shapes in (("weight", weights), ("bias", biases)):
            name = f"blk.{number}.{{}}.{suffix}".format
            for fused, roles in _FUSED.items():
                if spelling(name(fused)) in rest and spelling(name(roles[0])) not in rest and {*roles} <= {*shapes}:
                    starts = [0, *accumulate(shapes[role][0] for role in roles)]
                    whole = take(name(fused), (starts[-1], *shapes[roles[0]][1:]))
                    found |= {name(role): whole.rows(slice(*starts[i : i + 2])) for i, role in enumerate(roles)}
            found |= {name(role): take(name(role), shape) for role, shape in shapes.items() if name(role) not in found}
    if rest:
        raise UnsupportedError(
            f"the model has tensors that its architecture does not use: {listed(map(repr, rest), 3)}"
        )
    return found


def deinterleaved(tensor: Tensor, head_dim: int) -> Tensor:
    """Of a projection whose heads interleave RoPE's pairs. Scores do not depend on the order within a head."""
    return tensor.rows(np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


def _layer_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    norms = ["attn_norm", "ffn_norm", *(["post_attention_norm", "post_ffw_norm"] if config.post_norms else [])]
    return {
        **dict.fromkeys(norms, (hidden,)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"] if config.qk_norms else [], (config.head_dim,)),
        **dict(zip(QKV, [(queries, hidden), (keys, hidden), (keys, hidden)])),
        "attn_output": (hidden, queries),
        **dict(zip(MLP, [(inner, hidden), (inner, hidden), (hidden, inner)])),
    }
