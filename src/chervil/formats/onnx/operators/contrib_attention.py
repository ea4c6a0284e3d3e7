"""ONNX Runtime's attention operators and rotary embedding. Inside, tensors are [batch, heads, tokens, depth]."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from chervil.formats.building.common import at_most, both, expect_rank, flipped, merged, onto, picked, resized, widen
from chervil.formats.onnx.operators.casts import range_of
from chervil.formats.onnx.operators.contrib import INT, INTS, contrib, refuse, standard_results
from chervil.formats.onnx.operators.contrib_fused import plus
from chervil.formats.onnx.operators.contrib_quantized import matmul_to_float
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build, dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_MASKED: dict[str, Any] = {"num_heads": INT, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}
_PROJECTED: dict[str, Any] = {**_MASKED, "do_rotary": 0, "past_present_share_buffer": 0}
_NO_SHARING = "Not with `do_rotary`, a mask of rank 4, or a past under `past_present_share_buffer`."


def split_heads(x: Value, heads: Dim) -> Value:
    expect_rank(x, 3, 3)
    return build.move_axis(resized(x, 2, heads, x.shape[2] // heads), 2, 1)


def _join_heads(x: Value) -> Value:
    return merged(build.move_axis(x, 1, 2), 2)


def parts_of(x: Value, sizes: Sequence[Dim]) -> list[Value]:
    """Cut along the last axis."""
    x = resized(x, x.rank - 1, dims.total(sizes))
    return [build.slice_axis(x, x.rank - 1, stop - size, size) for size, stop in zip(sizes, accumulate(sizes))]


def attend(
    call: OnnxCall, q: Value, k: Value, v: Value, bias: Value | None, after_softmax: bool = False
) -> list[Value]:
    """The result, and the scores if the fourth output is wanted."""
    scale = call["scale"] or 1 / math.sqrt(*call.region.fixed(q.shape[3:], "the size of a head"))
    options = {
        "scale": scale,
        "softcap": max(call.get("softcap", 0.0), 0.0),
        "qk_matmul_output_mode": 2 + after_softmax,
    }
    y, _, _, *scores = standard_results(call, "Attention", q, k, v, bias, **options)
    return [_join_heads(y), *scores]


def _masked_bias(
    call: OnnxCall, q: Value, keys: Dim, past: Dim, mask: Value | None, bias: Value | None
) -> Value | None:
    batch, _, queries, _ = q.shape
    key, terms = build.iota(keys, 3, 4), [bias] if bias else []
    if mask:
        refuse(mask_of_rank_4=mask.rank == 4)
        expect_rank(mask, 1, 3)
        if mask.rank == 1:  # the end of each row's keys; then nothing, their starts, or running sums of lengths
            length = mask.shape[0]
            misfit = dims.product(length - size for size in (batch, 2 * batch, 3 * batch + 2))
            call.region.require(misfit, "equals", 0, "a mask's length must be batch, 2 * batch or 3 * batch + 2")
            numbers = build.pad(build.cast(mask, INT64), [(0, batch)])
            end, start = (build.reshape(build.slice_axis(numbers, 0, n, batch), (batch, 1, 1, 1)) for n in (0, batch))
            start = build.mul(start, dims.equal(length, 2 * batch))
            is_seen = both(at_most(start, key), build.less(key, end))
        else:
            is_seen = build.less(0, resized(mask, 0, mask.shape[0], *[1] * (4 - mask.rank)))
        terms.append(build.where(is_seen, build.constant(0, q.dtype), call["mask_filter_value"]))
    if call["unidirectional"]:  # the last query sees every key, even if there are more keys than queries
        query = build.iota(queries, 2, 4)
        is_seen = build.elementwise("or", at_most(key, build.add(query, past)), build.equal(query, queries - 1))
        terms.append(build.where(is_seen, build.constant(0, q.dtype), -np.inf))
    return reduce(build.add, (onto(x, (*q.shape[:3], keys)) for x in terms)) if terms else None


def _self_attention(
    call: OnnxCall, qkv: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    refuse(do_rotary=call["do_rotary"], past_present_share_buffer=past and call["past_present_share_buffer"])
    sizes = call.get("qkv_hidden_sizes") or [qkv.shape[-1] // 3] * 3
    q, k, v = (split_heads(x, call.positive("num_heads")) for x in parts_of(qkv, sizes))
    if mask and mask.shape[1:] == (1,):  # exporters' placeholder, which masks every key alike
        mask = None
    presents = []
    if past or call.wants(1):
        new = build.concat([build.with_rank(x, 5) for x in (k, v)], 0)
        presents = [build.concat([past, new], 3) if past else new]
        k, v = (picked(presents[0], 0, i) for i in (0, 1))
    bias = _masked_bias(call, q, k.shape[2], past.shape[3] if past else 0, mask, bias)
    return [attend(call, q, k, v, bias)[0], *presents]


@contrib("Attention", outputs=2, note=_NO_SHARING, **_PROJECTED, qkv_hidden_sizes=INTS, rotary_embedding_dim=0)
def attention(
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
    if len(operands) < 3:  # the last holds the rest too, as [batch, tokens, heads, 2 or 3, depth]
        packed, count = operands.pop(), 3 - len(operands)
        expect_rank(packed, 5, 5)
        operands += [merged(picked(resized(packed, 3, count), 3, i), 2) for i in range(count)]
    heads = call.positive("num_heads")
    widths = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in operands]
    biases = parts_of(bias, widths) if bias else [None] * 3
    # Keys and values that are already split into heads have had their bias.
    q, k, v = (x if x.rank == 4 else split_heads(plus(x, own), heads) for x, own in zip(operands, biases))
    presents, held = [k, v], past_k.shape[2] if past_k else 0
    if past_k and past_v and past_sequence_length:  # the pasts are buffers of a fixed size, which the presents keep
        held = call.region.size(past_sequence_length, "past_sequence_length")
        presents = [_overwritten(call, past, new, held) for past, new in ((past_k, k), (past_v, v))]
        past_k, past_v = (_history(call, past, held, cache_indirection) for past in (past_k, past_v))
        k, v = build.concat([past_k, k], 2), build.concat([past_v, v], 2)
    elif past_k and past_v:
        presents = [k, v] = [build.concat([past_k, k], 2), build.concat([past_v, v], 2)]
    y, *scores = attend(call, q, k, v, _masked_bias(call, q, k.shape[2], held, mask, attention_bias))
    if call["unidirectional"]:  # ONNX Runtime's causal mask is finite
        scores = [build.maximum(x, range_of(x.dtype)[0]) for x in scores]
    return [y, *presents, *scores]


def _overwritten(call: OnnxCall, buffer: Value, new: Value, start: Dim) -> Value:
    end, room = start + new.shape[2], buffer.shape[2]
    call.region.require(end, "at_most", room, "past_sequence_length with the new keys, and the past's buffer")
    return build.concat([build.slice_axis(buffer, 2, 0, start), new, build.slice_axis(buffer, 2, end, room - end)], 2)


def _history(call: OnnxCall, buffer: Value, length: Dim, beams: Value | None) -> Value:
    """The first tokens. In a beam search, `beams` [batch, beams, room] says which beam of its batch holds each."""
    if beams is None:
        return build.slice_axis(buffer, 2, 0, length)
    expect_rank(beams, 3, 3)
    rows, heads, room, depth = buffer.shape
    batch, width, _ = beams.shape
    beams = call.region.conform(beams, (batch, width, room), "cache_indirection")
    chosen = resized(build.slice_axis(beams, 2, 0, length), 2, 1, length)
    indices = [build.iota(batch, 0, 4), build.cast(chosen, INT64), build.iota(heads, 2, 4), build.iota(length, 3, 4)]
    return build.reshape(build.gather(resized(buffer, 0, batch, width), indices), (rows, heads, length, depth))


def rotated(x: Value, positions: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    """Turns as many pairs as the tables have columns. The positions line up with [batch, heads, tokens]."""
    expect(cos.rank == sin.rank == 2, f"the tables {cos.type} and {sin.type} must be matrices")
    count = cos.shape[1]
    shape, axis = ((count, 2), 4) if is_interleaved else ((2, count), 3)
    pairs = resized(widen(build.slice_axis(x, 3, 0, 2 * count)), 3, *shape)
    rows = (widen(build.gather(table, [onto(positions, x.shape[:3])])) for table in (cos, sin))
    cos, sin = (resized(row, 3, *((count, 1) if is_interleaved else (1, count))) for row in rows)
    signs = build.reshape(build.constant([-1, 1], pairs.dtype), (2, *[1] * (4 - axis)))
    turned = build.add(build.mul(pairs, cos), build.mul(flipped(pairs, axis), build.mul(sin, signs)))
    turned, rest = build.cast(merged(turned, 3), x.dtype), x.shape[3] - 2 * count
    return turned if rest == 0 else build.concat([turned, build.slice_axis(x, 3, 2 * count, rest)], 3)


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
    heads = x if x.rank == 4 else split_heads(x, call["num_heads"] or x.shape[2] // (2 * cos.shape[1]))
    if position_ids.rank == 2:
        positions = resized(position_ids, 1, 1, position_ids.shape[1])
    else:
        positions = build.add(build.iota(heads.shape[2]), build.reshape(position_ids, ()))
    pairs = (call["rotary_embedding_dim"] or heads.shape[3]) // 2
    if call["rotary_embedding_dim"] and cos.shape[1:] == (heads.shape[3] // 2,):
        # ONNX Runtime takes tables as wide as a whole head, and reads them as if their rows were shorter.
        rows = cos.shape[0]
        cos, sin = (resized(build.slice_axis(merged(t, 0), 0, 0, rows * pairs), 0, rows, pairs) for t in (cos, sin))
    cos, sin = (call.region.conform(table, (table.shape[0], pairs), "a table of angles") for table in (cos, sin))
    y = rotated(heads, positions, cos, sin, call["interleaved"])
    return y if x.rank == 4 else _join_heads(y)
