"""ONNX Runtime's GroupQueryAttention and its KV caches. Inside, tensors are [batch, heads, tokens, head_dim]."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building import attention
from chervil.formats.building.common import expect_rank, merged, onto, pad_or_crop, picked, resized, widen
from chervil.formats.building.indexing import take_along
from chervil.formats.building.region import Region
from chervil.formats.onnx.operators.contrib import FLOAT, INT, contrib, refuse, standard
from chervil.formats.onnx.operators.contrib_attention import attend, split_last
from chervil.formats.onnx.registry import OnnxCall
from chervil.frozen import frozen
from chervil.ir import build, dims
from chervil.ir.build import absolute, both, clamp
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT64, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_MISS = "the distance by which seqlens_k and total_sequence_length miss the keys"


@frozen
class _Positions:
    """Positions in each row's whole sequence, as [batch, 1, 1, 1]."""

    total: Value  # a scalar bound on the lengths
    lengths: Value  # the number of keys after the step
    starts: Value  # where the new keys go
    counts: Value | None  # how many of them are not padding, if the model gives that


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

    # A first prompt starts at 0, and may end in padding.
    total = build.reshape(build.cast(total_sequence_length, INT64), ())
    lengths = build.add(build.reshape(build.cast(seqlens_k, INT64), (batch, 1, 1, 1)), 1)
    counts = query_seqlens and build.reshape(build.cast(query_seqlens, INT64), (batch, 1, 1, 1))
    is_first = build.equal(total, tokens)
    starts = build.sub(lengths, counts) if counts else build.where(is_first, 0, build.sub(lengths, tokens))
    query = build.add(starts, build.iota(tokens, 2, 4))
    if counts:
        excess = _max_excess(region, build.sub(0, counts), build.sub(counts, tokens))
        region.require(excess, "at_most", 0, "the distance by which query_seqlens misses the queries")
    if call["do_rotary"]:
        if not (cos and sin):
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        positions = resized(query, 3)
        if position_ids and counts:
            positions = build.reshape(position_ids, positions.shape)
        elif position_ids:  # a first prompt counts on from the first of them
            first = picked(merged(position_ids, 0), 0, 0)
            positions = build.where(is_first, build.add(positions, first), build.reshape(position_ids, positions.shape))
        if counts:  # padding may lie beyond the tables
            positions = build.where(resized(build.less(query, lengths), 3), positions, 0)
        q = attention.apply_rotary(q, positions, cos, sin, call["rotary_interleaved"])
        k = k if is_shared else attention.apply_rotary(k, positions, cos, sin, call["rotary_interleaved"])

    scales = [_cache_scale(call, name, scale, x) for name, scale, x in (("k", k_scale, k), ("v", v_scale, v))]
    refuse(float8_cache=any(x.dtype.name.startswith("float8") for x in pasts))
    news = [_quantized(call, x, scale) if scale else x for x, scale in zip((k, v), scales)]
    step = _Positions(total, lengths, lengths if is_shared else starts, counts)
    if call["sliding_window_cache"]:
        presents, caches, key = _sliding_caches(call, pasts, news, step)
    else:
        presents = caches = _caches(region, pasts, news, step)
        key = build.iota(caches[0].shape[2], 3, 4)
    k, v = (_dequantized(call, x, scale, q.dtype) if scale else x for x, scale in zip(caches, scales))

    conditions = [build.less(key, lengths)]
    if counts:  # padding sees nothing, and gives zeros
        conditions.append(build.less(query, lengths))
    conditions += attention.position_masks(query, key, call.choice("causal", (0, 1)))
    if call["local_window_size"] >= 0:
        conditions.append(build.less(build.sub(query, key), call["local_window_size"]))
    is_visible, keys, bias = reduce(both, conditions), k.shape[2], build.constant(0, q.dtype)
    if attention_bias and call["sliding_window_cache"]:
        columns = build.broadcast(build.minimum(key, build.sub(lengths, 1)), (batch, *attention_bias.shape[1:3], keys))
        bias = take_along(build.broadcast(attention_bias, (batch, *attention_bias.shape[1:])), columns, 3)
    elif attention_bias:
        bias = pad_or_crop(attention_bias, [(0, 0)] * 3 + [(0, keys - attention_bias.shape[3])])
    bias = build.where(is_visible, onto(bias, (*q.shape[:3], keys)), -np.inf)
    if head_sink or call["smooth_softmax"] == 1:  # one more key, an attention sink, whose value is zero
        sink = build.reshape(head_sink, (heads[0], 1, 1)) if head_sink else build.constant(0, q.dtype)
        bias = build.concat([build.broadcast(x, (*q.shape[:3], n)) for x, n in ((bias, keys), (sink, 1))], 3)
        k, v = (build.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
    y, *scores = attend(call, q, k, v, bias, after_softmax=call["qk_output"] == 2)
    if scores:
        refuse(output_qk_with_a_sliding_cache=call["sliding_window_cache"])
        seen = build.where(is_visible, build.slice_axis(scores[0], 3, 0, keys), 0)
        scores = [build.slice_axis(seen, 3, 0, region.size(total, "total_sequence_length"))]
    return [y, *presents, *scores]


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
    pairs = resized(build.add(clamp(values, -8, 7), 8), 3, x.shape[3] // 2, 2)
    return build.cast(build.add(picked(pairs, 4, 0), build.mul(picked(pairs, 4, 1), 16)), np.uint8)


def _dequantized(call: OnnxCall, x: Value, scale: Value, dtype: DType) -> Value:
    if call["kv_cache_bit_width"] == 8:
        return build.cast(build.mul(build.cast(x, FLOAT32), scale), dtype)
    shifted = build.elementwise("shr", resized(x, 3, x.shape[3], 1), build.constant([0, 4], x.dtype))
    values = build.sub(build.cast(merged(build.elementwise("and", shifted, 15), 3), FLOAT32), 8)
    return build.cast(build.mul(values, scale), dtype)


def _max_excess(region: Region, *amounts: Value) -> Dim:
    worst = reduce(build.maximum, (build.reshape(build.reduce("max", x, range(x.rank)), ()) for x in amounts))
    return region.size(build.maximum(worst, 0), "a length")


def _caches(region: Region, pasts: Sequence[Value], news: Sequence[Value], step: _Positions) -> list[Value]:
    """The past keys and values, with the new ones written at `starts`."""
    tokens, cached = news[0].shape[2], pasts[0].shape[2] if pasts else 0
    total, starts = step.total, step.starts
    errors = build.sub(1, step.lengths), build.sub(step.lengths, total)
    is_growing = dims.symbols_of(cached) and not region.is_from_data(cached)
    if not pasts or (is_growing and not region.sources.cautious and not step.counts):
        # Appending lets the cache grow in place. When it does not apply, a cautious plan takes the general form below.
        gaps = absolute(build.sub(starts, cached)), absolute(build.sub(total, cached + tokens))
        gap = _max_excess(region, *errors, *gaps)
        if not pasts:
            region.require(gap, "at_most", 0, _MISS)
            return list(news)
        region.assume(gap, 0, _MISS)
        return attention.append_kv(pasts, news)
    region.require(_max_excess(region, *errors, build.sub(0, starts), build.sub(starts, cached)), "at_most", 0, _MISS)
    capacity = dims.maximum(cached, region.size(total, "total_sequence_length"))
    offsets = build.sub(build.iota(capacity, 2, 4), starts)
    is_new = build.less(offsets, step.counts or tokens)
    return [
        build.where(
            build.less(offsets, 0),
            build.pad(past, [(0, 0), (0, 0), (0, capacity - cached), (0, 0)]),
            0 if tokens == 0 else build.where(is_new, attention.gather_tokens(new, clamp(offsets, 0, tokens - 1)), 0),
        )
        for past, new in zip(pasts, news)
    ]


def _sliding_caches(
    call: OnnxCall, pasts: Sequence[Value], news: Sequence[Value], step: _Positions
) -> tuple[list[Value], list[Value], Value]:
    """The presents; the keys and values to attend to; and the position of each of those, `lengths` or more if unused.

    A cache holds the latest tokens from its row 0 on. When it overflows, all but one window's worth are evicted.
    """
    expect(bool(pasts), "sliding_window_cache needs past_key and past_value")
    expect_rank(pasts[0], 4, 4)
    region, window = call.region, call.positive("local_window_size")
    tokens, capacity = news[0].shape[2], pasts[0].shape[2]
    starts, lengths, chunk = step.starts, step.lengths, capacity - window + 1
    region.require(window, "at_most", capacity, "local_window_size and the cache's capacity")
    errors = build.sub(1, lengths), build.sub(lengths, step.total), build.sub(0, starts)
    region.require(_max_excess(region, *errors, build.sub(build.sub(lengths, starts), tokens)), "at_most", 0, _MISS)

    def evicted(length: Value) -> Value:
        return build.mul(build.div(build.maximum(build.add(length, chunk - 1 - capacity), 0), chunk), chunk)

    joined, oldest = attention.append_kv(pasts, news), evicted(starts)
    row = build.iota(capacity + tokens, 3, 4)
    old = build.add(oldest, row)
    positions = build.where(
        build.less(row, capacity),
        build.where(build.less(old, starts), old, lengths),
        build.add(starts, build.sub(row, capacity)),
    )
    kept = build.add(evicted(lengths), build.iota(capacity, 2, 4))
    in_past, in_new = build.sub(kept, oldest), build.add(build.sub(kept, starts), capacity)
    source = clamp(build.where(build.less(kept, starts), in_past, in_new), 0, capacity + tokens - 1)
    presents = [build.where(build.less(kept, lengths), attention.gather_tokens(x, source), 0) for x in joined]
    return presents, joined, positions
