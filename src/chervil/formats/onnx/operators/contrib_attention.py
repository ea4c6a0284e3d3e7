"""ONNX Runtime's attention operators and rotary embedding. Inside, tensors are [batch, heads, tokens, head_dim]."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from chervil.formats.building import attention
from chervil.formats.building.attention import KeyLimits
from chervil.formats.building.common import expect_rank, merged, onto, picked, reshape_axis, split
from chervil.formats.onnx.operators.attention import attend
from chervil.formats.onnx.operators.contrib import INT, INTS, contrib, refuse
from chervil.formats.onnx.operators.contrib_fused import plus
from chervil.formats.onnx.operators.contrib_quantized import matmul_to_float
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build, dims, dtypes
from chervil.ir.build import at_most, both
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_MASKED: dict[str, Any] = {"num_heads": INT, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}
_PROJECTED: dict[str, Any] = {**_MASKED, "do_rotary": 0, "past_present_share_buffer": 0}
_NO_SHARING = "Not with `do_rotary`, a mask of rank 4, or a past under `past_present_share_buffer`."


def split_last(x: Value, sizes: Sequence[Dim]) -> list[Value]:
    return split(reshape_axis(x, x.rank - 1, dims.total(sizes)), x.rank - 1, sizes)


def attend_merged(
    call: OnnxCall, q: Value, k: Value, v: Value, limits: KeyLimits, bias: Value | None, after_softmax: bool = False
) -> list[Value]:
    """The result with its heads merged, and the scores if the fourth output is wanted."""
    softcap, stage = max(call.get("softcap", 0.0), 0.0), 2 + after_softmax if call.wants(3) else None
    bias = bias and build.cast(bias, q.dtype)
    y, *scores = attend(call.region, q, k, v, call["scale"] or None, limits, bias, True, softcap, stage)
    return [attention.merge_heads(y), *scores]


def _masks(
    call: OnnxCall, q: Value, keys: Dim, past: Dim, mask: Value | None, bias: Value | None
) -> tuple[KeyLimits, Value | None]:
    batch, _, queries, _ = q.shape
    key, terms = build.iota(keys, 3, 4), [bias] if bias else []
    if mask:
        refuse(mask_of_rank_4=mask.rank == 4)
        expect_rank(mask, 1, 3)
        if mask.rank == 1:  # the end of each row's keys; then nothing, their starts, or running sums of lengths
            length = mask.shape[0]
            mismatch = dims.product(length - size for size in (batch, 2 * batch, 3 * batch + 2))
            call.region.require(mismatch, "equals", 0, "a mask's length must be batch, 2 * batch or 3 * batch + 2")
            numbers = build.pad(build.cast(mask, INT64), [(0, batch)])
            end, start = (build.reshape(build.slice_axis(numbers, 0, n, batch), (batch, 1, 1, 1)) for n in (0, batch))
            start = build.mul(start, dims.equal(length, 2 * batch))
            is_visible = both(at_most(start, key), build.less(key, end))
        else:
            is_visible = build.less(0, reshape_axis(mask, 0, mask.shape[0], *[1] * (4 - mask.rank)))
        terms.append(attention.additive_mask(is_visible, q.dtype, call["mask_filter_value"]))
    limits = KeyLimits(causal=bool(call["unidirectional"]) and keys == past + queries)
    if call["unidirectional"] and not limits.causal:
        # The last query sees every key, even if there are more keys than queries.
        query = build.iota(queries, 2, 4)
        is_visible = build.elementwise("or", at_most(key, build.add(query, past)), build.equal(query, queries - 1))
        terms.append(attention.additive_mask(is_visible, q.dtype))
    return limits, reduce(build.add, (onto(x, (*q.shape[:3], keys)) for x in terms)) if terms else None


def _self_attention(
    call: OnnxCall, qkv: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    refuse(do_rotary=call["do_rotary"], past_present_share_buffer=past and call["past_present_share_buffer"])
    sizes = call.get("qkv_hidden_sizes") or [qkv.shape[-1] // 3] * 3
    q, k, v = (attention.split_heads(x, call.positive("num_heads")) for x in split_last(qkv, sizes))
    if mask and mask.shape[1:] == (1,):  # exporters' placeholder, which masks every key alike
        mask = None
    presents = []
    if past or call.wants(1):
        new = build.concat([build.with_rank(x, 5) for x in (k, v)], 0)
        presents = [build.concat([past, new], 3) if past else new]
        k, v = (picked(presents[0], 0, i) for i in (0, 1))
    limits, bias = _masks(call, q, k.shape[2], past.shape[3] if past else 0, mask, bias)
    return [attend_merged(call, q, k, v, limits, bias)[0], *presents]


@contrib("Attention", outputs=2, note=_NO_SHARING, **_PROJECTED, qkv_hidden_sizes=INTS, rotary_embedding_dim=0)
def packed_attention(
    call: OnnxCall,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,  # has a meaning only with a shared buffer
) -> list[Value]:
    return _self_attention(call, plus(build.matmul(x, weights), bias), mask, past, attention_bias)


@contrib("QAttention", outputs=2, note=_NO_SHARING, **_PROJECTED)
def quantized_attention(
    call: OnnxCall,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
) -> list[Value]:
    qkv = matmul_to_float(call, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(call, qkv, mask, past, None)


@contrib("MultiHeadAttention", outputs=4, **_MASKED)
def multi_head_attention(
    call: OnnxCall,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
) -> list[Value]:
    expect((past_k is None) == (past_v is None), "past_key and past_value must come together")
    operands = [x for x in (q, k, v) if x]
    if len(operands) < 3:  # the last holds the rest too, as [batch, tokens, heads, 2 or 3, head_dim]
        packed, count = operands.pop(), 3 - len(operands)
        expect_rank(packed, 5, 5)
        operands += [merged(picked(reshape_axis(packed, 3, count), 3, i), 2) for i in range(count)]
    heads = call.positive("num_heads")
    widths = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in operands]
    biases = split_last(bias, widths) if bias else [None] * 3
    # Keys and values that are already split into heads already have their bias.
    q, k, v = (x if x.rank == 4 else attention.split_heads(plus(x, own), heads) for x, own in zip(operands, biases))
    presents, cached = [k, v], past_k.shape[2] if past_k else 0
    if past_k and past_v and past_sequence_length:  # the KV caches have a fixed capacity, which the presents keep
        cached = call.region.size(past_sequence_length, "past_sequence_length")
        what, pasts = "past_sequence_length with the new keys, and the past's buffer", [past_k, past_v]
        presents = [attention.write_kv(call.region, past, new, cached, what) for past, new in zip(pasts, [k, v])]
        k, v = attention.append_kv([_history(call, past, cached, cache_indirection) for past in pasts], [k, v])
    elif past_k and past_v:
        presents = [k, v] = attention.append_kv([past_k, past_v], [k, v])
    y, *scores = attend_merged(call, q, k, v, *_masks(call, q, k.shape[2], cached, mask, attention_bias))
    if call["unidirectional"]:  # ONNX Runtime's causal mask is finite
        scores = [build.maximum(x, dtypes.finite_range(x.dtype)[0]) for x in scores]
    return [y, *presents, *scores]


def _history(call: OnnxCall, cache: Value, length: Dim, beams: Value | None) -> Value:
    """The tokens that a KV cache holds so far."""
    if beams is None:
        return build.slice_axis(cache, 2, 0, length)
    expect_rank(beams, 3, 3)
    beams = call.region.conform(beams, (*beams.shape[:2], cache.shape[2]), "cache_indirection")
    return attention.gather_beams(cache, beams, length)


@contrib(
    "RotaryEmbedding",
    note="`scale` and `is_packed_batching` do not change the result, as in ONNX Runtime.",
    interleaved=0,
    num_heads=0,
    rotary_embedding_dim=0,
    is_packed_batching=0,
    scale=1.0,
)
def rotary_embedding(call: OnnxCall, x: Value, position_ids: Value, cos: Value, sin: Value) -> Value:
    expect_rank(x, 3, 4)
    heads = x if x.rank == 4 else attention.split_heads(x, call["num_heads"] or x.shape[2] // (2 * cos.shape[1]))
    if position_ids.rank == 2:
        positions = reshape_axis(position_ids, 1, 1, position_ids.shape[1])
    else:
        positions = build.add(build.iota(heads.shape[2]), build.reshape(position_ids, ()))
    pairs = (call["rotary_embedding_dim"] or heads.shape[3]) // 2
    if call["rotary_embedding_dim"] and cos.shape[1:] == (heads.shape[3] // 2,):
        # ONNX Runtime takes tables as wide as a whole head, and reads them as if their rows were shorter.
        rows = cos.shape[0]
        cos, sin = (
            reshape_axis(build.slice_axis(merged(t, 0), 0, 0, rows * pairs), 0, rows, pairs) for t in (cos, sin)
        )
    cos, sin = (call.region.conform(table, (table.shape[0], pairs), "a table of angles") for table in (cos, sin))
    y = attention.apply_rotary(heads, positions, cos, sin, call["interleaved"])
    return y if x.rank == 4 else attention.merge_heads(y)
