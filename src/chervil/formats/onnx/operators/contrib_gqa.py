"""ONNX Runtime's GroupQueryAttention. Inside, tensors are [batch, heads, tokens, head_dim]."""

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building import attention
from chervil.formats.building.attention import KeyLimits
from chervil.formats.building.common import merged, onto, pad_or_crop, picked, reshape_axis, widen
from chervil.formats.building.indexing import take_along
from chervil.formats.onnx.operators import kv_caches
from chervil.formats.onnx.operators.contrib import FLOAT, INT, contrib, refuse, standard
from chervil.formats.onnx.operators.contrib_attention import attend_merged, split_last
from chervil.formats.onnx.operators.kv_caches import Step
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build, dims
from chervil.ir.build import clamp
from chervil.ir.dtypes import FLOAT32, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@contrib(
    "GroupQueryAttention",
    outputs=4,
    note="Not with a float8 cache, or `output_qk` beside `sliding_window_cache`. A cache that does not simply grow at "
    "its end (a buffer with spare room, rows of unequal length, a sliding window) is copied at each step, and a "
    "quantised one is dequantised.",
    num_heads=INT,
    kv_num_heads=INT,
    scale=0.0,
    softcap=0.0,
    causal=1,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_output=0,
    sliding_window_cache=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=INT,
    qk_norm_epsilon=1e-6,
    q_norm_epsilon=FLOAT,
    k_norm_epsilon=FLOAT,
)
def group_query_attention(
    call: OnnxCall,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
) -> list[Value]:
    expect((k is None) == (v is None) and (past_k is None) == (past_v is None), "keys and values must come together")
    expect(bool(call.choice("qk_output", range(3))) or not call.wants(3), "output_qk needs the attribute qk_output")
    region, pasts = call.region, [past_k, past_v] if past_k and past_v else []
    heads = [call.positive(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    operands = [q, k, v] if k and v else split_last(q, [count * (q.shape[-1] // sum(heads)) for count in heads])
    q, k, v = map(attention.split_heads, operands, heads)
    batch, _, tokens, _ = q.shape
    is_shared = bool(pasts) and k.shape[2] == 0 != tokens  # no new keys: another layer has filled the cache
    if pasts and k.shape[2] != tokens and not is_shared:
        region.assume(dims.minimum(tokens, 1), k.shape[2], "the number of new keys")
    added = 0 if is_shared else tokens
    k, v = (region.conform(x, (batch, x.shape[1], added, x.shape[3]), "the keys and values") for x in (k, v))
    q, k = _normalized(call, q, q_norm_weight, "q"), _normalized(call, k, k_norm_weight, "k")

    is_sliding, cached = bool(call["sliding_window_cache"]), pasts[0].shape[2] if pasts else None
    given = kv_caches.Lengths(seqlens_k, total_sequence_length, query_seqlens)
    step = region.shared(kv_caches.step_of, given, batch, tokens, added, cached, is_sliding)
    if call["do_rotary"]:
        if not (cos and sin):
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        positions = _rotary_positions(step, position_ids, (batch, 1, tokens))
        q = attention.apply_rotary(q, positions, cos, sin, call["rotary_interleaved"])
        k = k if is_shared else attention.apply_rotary(k, positions, cos, sin, call["rotary_interleaved"])

    scales = [_cache_scale(call, name, scale, x) for name, scale, x in (("k", k_scale, k), ("v", v_scale, v))]
    refuse(float8_cache=any(x.dtype.name.startswith("float8") for x in pasts))
    news = [_quantized(call, x, scale) if scale else x for x, scale in zip((k, v), scales)]
    pasts = [region.conform(x, (*x.shape[:3], new.shape[3]), "the past") for x, new in zip(pasts, news)]
    if is_sliding:
        refuse(output_qk_with_a_sliding_cache=call.wants(3))
        presents, caches, oldest = kv_caches.update_sliding(
            region, pasts, news, step, call.positive("local_window_size")
        )
    else:
        presents = caches = kv_caches.update(pasts, news, step)
        oldest = None
    k, v = (_dequantized(call, x, scale, q.dtype) if scale else x for x, scale in zip(caches, scales))

    keys, is_causal, window = k.shape[2], bool(call.choice("causal", (0, 1))), call["local_window_size"]
    shape, key = (*q.shape[:3], keys), build.add(build.iota(keys, 3, 4), oldest or 0)
    bias = attention_bias
    if bias and is_sliding:
        columns = build.broadcast(build.minimum(key, build.sub(step.lengths, 1)), (batch, *bias.shape[1:3], keys))
        bias = take_along(build.broadcast(bias, (batch, *bias.shape[1:])), columns, 3)
    elif bias:
        bias = pad_or_crop(bias, [(0, 0)] * 3 + [(0, keys - bias.shape[3])])
    has_sink = head_sink or call["smooth_softmax"] == 1
    conditions = [build.less(key, step.lengths), *attention.position_masks(step.query, key, is_causal)]
    conditions += [build.less(build.sub(step.query, key), window)] if window >= 0 else []
    conditions += [build.less(step.query, step.lengths)] if step.counts else []  # padding sees nothing, and gives zeros
    # In these cases the queries are not the last of the keys, or see none.
    if step.counts or has_sink or (is_shared and is_sliding) or window == 0:
        limits, bias = KeyLimits(), attention.apply_masks(onto(bias or build.constant(0, q.dtype), shape), conditions)
    else:
        limits = KeyLimits(is_causal, max(window, 0), None if step.grows else build.sub(step.lengths, oldest or 0))
    if has_sink and bias:  # one more key, an attention sink, whose value is zero
        sink = build.reshape(head_sink, (heads[0], 1, 1)) if head_sink else build.constant(0, q.dtype)
        bias = build.concat([build.broadcast(x, (*shape[:3], n)) for x, n in ((bias, keys), (sink, 1))], 3)
        k, v = (build.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
    y, *scores = attend_merged(call, q, k, v, limits, bias, after_softmax=call["qk_output"] == 2)
    if scores:
        seen = attention.apply_masks(build.slice_axis(scores[0], 3, 0, keys), conditions, 0)
        scores = [build.slice_axis(seen, 3, 0, region.size(step.total, "total_sequence_length"))]
    return [y, *presents, *scores]


def _rotary_positions(step: Step, position_ids: Value | None, shape: dims.Shape) -> Value:
    positions = reshape_axis(step.query, 3)
    if position_ids and step.counts:
        positions = build.reshape(position_ids, shape)
    elif position_ids:  # a first prompt counts on from the first of them
        first, is_first = picked(merged(position_ids, 0), 0, 0), build.equal(step.total, shape[2])
        positions = build.where(is_first, build.add(positions, first), build.reshape(position_ids, shape))
    if step.counts:  # padding may lie beyond the tables
        positions = build.where(reshape_axis(build.less(step.query, step.lengths), 3), positions, 0)
    return positions


def _normalized(call: OnnxCall, x: Value, weight: Value | None, name: str) -> Value:
    epsilon = call.get(f"{name}_norm_epsilon", call["qk_norm_epsilon"])
    return standard(call, "RMSNormalization", x, weight, epsilon=epsilon) if weight else x


def _cache_scale(call: OnnxCall, name: str, scale: Value | None, like: Value) -> Value | None:
    kind = call.choice(f"{name}_quant_type", ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    if kind == "NONE":
        return None
    if scale is None:
        raise ModelError(f"{name}_quant_type needs the input {name}_scale")
    return build.reshape(widen(scale), () if kind == "PER_TENSOR" else (1, like.shape[1], 1, like.shape[3]))


def _quantized(call: OnnxCall, x: Value, scale: Value) -> Value:
    """As int8, or as 4-bit values plus 8, two to a byte, of which the first is the low half."""
    values = build.elementwise("round", build.div(widen(x), scale))
    if call.choice("kv_cache_bit_width", (4, 8)) == 8:
        return build.cast(values, np.int8)
    pairs = reshape_axis(build.add(clamp(values, -8, 7), 8), 3, x.shape[3] // 2, 2)
    return build.cast(build.add(picked(pairs, 4, 0), build.mul(picked(pairs, 4, 1), 16)), np.uint8)


def _dequantized(call: OnnxCall, x: Value, scale: Value, dtype: DType) -> Value:
    if call["kv_cache_bit_width"] == 8:
        return build.cast(build.mul(build.cast(x, FLOAT32), scale), dtype)
    shifted = build.elementwise("shr", reshape_axis(x, 3, x.shape[3], 1), build.constant([0, 4], x.dtype))
    values = build.sub(build.cast(merged(build.elementwise("and", shifted, 15), 3), FLOAT32), 8)
    return build.cast(build.mul(values, scale), dtype)
