"""The fused operators that nn.MultiheadAttention and nn.TransformerEncoderLayer call in inference."""

import math

from chervil.formats.building import attention
from chervil.formats.building.common import onto, split, unsqueezed
from chervil.formats.torch.operators.matmul import linear
from chervil.formats.torch.operators.normalization import layer_norm
from chervil.formats.torch.registry import AtenCall, operator
from chervil.ir import build
from chervil.ir.composites import Attention, Softmax
from chervil.ir.dtypes import BOOL
from chervil.ir.graph import Value

_KEY_PADDING = 1  # the type of a mask that is [batch, keys]


@operator("_native_multi_head_attention")
def multi_head_attention(
    call: AtenCall,
    query: Value,
    key: Value,
    value: Value,
    embed_dim: int,
    num_head: int,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> list[Value]:
    """Any element of the mask that is not 0 hides its key."""
    weights, biases = (split(x, 0, [embed_dim] * 3) for x in (qkv_weight, qkv_bias))
    q, k, v = (attention.split_heads(linear(call, *x), num_head) for x in zip((query, key, value), weights, biases))
    scale, bias = 1 / math.sqrt(embed_dim // num_head), None
    if mask:
        mask = unsqueezed(mask, 1, 2) if mask_type == _KEY_PADDING and mask.rank == 2 else build.with_rank(mask, 4)
        bias = attention.additive_mask(build.logical_not(build.cast(mask, BOOL)), q.dtype)
        bias = onto(bias, (*q.shape[:3], k.shape[2]))
    attended = build.apply(Attention(scale), q, k, v, *filter(None, [bias]))
    y = linear(call, attention.merge_heads(attended), proj_weight, proj_bias)
    if not need_weights or not call.wants(1):
        return [y]
    scores = attention.attention_scores(q, k, scale)
    probabilities = build.apply(Softmax(3), build.add(scores, call.lift(bias)) if bias else scores)
    return [y, build.reshape(build.mean(probabilities, [1] * average_attn_weights), call.shape_of(1))]


@operator("_transformer_encoder_layer_fwd")
def encoder_layer(
    call: AtenCall,
    x: Value,
    embed_dim: int,
    num_heads: int,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    mask: Value | None = None,
    mask_type: int | None = None,
    **weights: Value,
) -> Value:
    def attend(y: Value) -> Value:
        own = (weights[f"{layer}_{kind}"] for layer in ("qkv", "proj") for kind in ("weight", "bias"))
        qkv_weight, qkv_bias, weight, bias = own
        operands = y, y, y, embed_dim, num_heads, qkv_weight, qkv_bias, weight, bias
        return multi_head_attention(call, *operands, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(y: Value) -> Value:
        y = call.lift(linear(call, y, weights["ffn_weight_1"], weights["ffn_bias_1"]))
        y = build.elementwise("gelu", y) if use_gelu else build.maximum(y, 0)
        return linear(call, y, weights["ffn_weight_2"], weights["ffn_bias_2"])

    def normalized(y: Value, number: int) -> Value:
        weight, bias = weights[f"norm_weight_{number}"], weights[f"norm_bias_{number}"]
        return layer_norm(call, y, [embed_dim], weight, bias, eps)[0]

    for number, part in enumerate((attend, feed_forward), 1):
        x = build.add(call.lift(x), call.lift(part(normalized(x, number) if norm_first else x)))
        x = x if norm_first else normalized(x, number)
    return x
