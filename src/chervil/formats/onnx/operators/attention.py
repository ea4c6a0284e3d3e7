"""Scaled dot-product attention."""

import math

import numpy as np
import onnx

from chervil.formats.building.common import at_most, expect_rank, merged, onto, repeated, resized, widen
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import EXTENSIONS, OnnxCall, OnnxOperator, Version, operator
from chervil.ir import build
from chervil.ir.composites import Attention, Softmax
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import BOOL, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect

_PREVIEW = "ai.onnx.preview"


@operator("Attention", note="Softmax is computed in at least float32, whatever `softmax_precision` says.")
def attention(
    call: OnnxCall,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    expect_rank(q, 3, 4)
    expect(q.rank == k.rank == v.rank, f"ranks differ: {q.type}, {k.type}, {v.type}")
    expect((past_k is None) == (past_v is None), "past_key and past_value must come together")
    region, is_packed = call.region, q.rank == 3
    if is_packed:
        counts = [call.positive(f"{name}_num_heads") for name in ("q", "kv", "kv")]
        q, k, v = (build.move_axis(resized(x, 2, n, x.shape[2] // n), 2, 1) for x, n in zip((q, k, v), counts))
    if past_k and past_v:
        k, v = build.concat([past_k, k], 2), build.concat([past_v, v], 2)
    presents = [k, v]
    heads, kv_heads, depth = region.fixed([q.shape[1], k.shape[1], q.shape[3]], "the number and size of heads")
    shape = (*q.shape[:3], k.shape[2])
    k = region.conform(repeated(k, 1, heads // kv_heads), (*shape[:2], shape[3], depth), "the keys")
    v = region.conform(repeated(v, 1, heads // kv_heads), (*k.shape[:3], v.shape[3]), "the values")
    v, scale = build.cast(v, q.dtype), call.get("scale", 1 / math.sqrt(depth))

    bias = _bias(call, shape, q.dtype, mask, lengths, past_k.shape[2] if past_k else 0)
    # A row with no key to attend to gives zeros. The causal mask alone always leaves one.
    dead = None
    if bias and (mask or lengths or call.get("left_window_size", -1) >= 0):
        dead = build.equal(build.reduce("max", bias, [3]), -np.inf)
    biases = [build.where(dead, 0, bias) if dead else bias] if bias else []

    stages = []
    if call["softcap"] or call.wants(3):
        raw = build.mul(build.matmul(widen(q), build.move_axis(widen(k), 3, 2)), scale)
        cap = call["softcap"]
        capped = build.mul(build.elementwise("tanh", build.div(raw, cap)), cap) if cap else raw
        biased = build.add(capped, widen(bias)) if bias else capped
        weights = build.apply(Softmax(3), biased)
        weights = build.where(dead, 0, weights) if dead else weights
        stages = [(raw, capped, biased, weights)[call.choice("qk_matmul_output_mode", range(4))]]
        y = build.cast(build.matmul(weights, widen(v)), q.dtype)
    else:
        y = build.apply(Attention(scale), q, k, v, *biases)
        y = build.where(dead, 0, y) if dead else y
    y = merged(build.move_axis(y, 1, 2), 2) if is_packed else y
    return [y, *presents, *(build.cast(stage, q.dtype) for stage in stages)]


def flex_attention(call: OnnxCall, q: Value, k: Value, v: Value) -> Value:
    for x in (q, k, v):
        expect_rank(x, 4, 4)
    heads, kv_heads, depth = call.region.fixed([q.shape[1], k.shape[1], q.shape[3]], "the number and size of heads")
    k, v = (repeated(x, 1, heads // kv_heads) for x in (k, v))
    precision = supported_type(call["softmax_precision"]) if call.get("softmax_precision") else widen(q).dtype

    def modified(name: str, x: Value) -> Value:
        (result,) = call.inline(call[name], call.region, [x]) if name in call.attributes else [x]
        return result

    scores = build.mul(build.matmul(widen(q), build.move_axis(widen(k), 3, 2)), call.get("scale", 1 / math.sqrt(depth)))
    weights = modified("prob_mod", build.apply(Softmax(3), modified("score_mod", build.cast(scores, precision))))
    return build.cast(build.matmul(weights, build.cast(v, precision)), q.dtype)


if onnx.defs.has("FlexAttention", _PREVIEW):
    EXTENSIONS[_PREVIEW, "FlexAttention"] = Version(
        OnnxOperator(flex_attention), onnx.defs.get_schema("FlexAttention", 1, _PREVIEW)
    )


def _bias(
    call: OnnxCall, shape: Shape, dtype: DType, mask: Value | None, lengths: Value | None, past: Dim
) -> Value | None:
    """What is added to scores of this shape: the mask, and -inf for each key that a query may not see."""
    key, query = build.iota(shape[3], 3, 4), build.add(build.iota(shape[2], 2, 4), past)
    allowed = []
    if lengths:
        lengths = build.reshape(lengths, (shape[0], 1, 1, 1))
        query = build.add(query, build.sub(lengths, shape[2]))
        allowed.append(build.less(key, lengths))
    if call["is_causal"]:
        allowed.append(at_most(key, query))
    if (left := call.get("left_window_size", -1)) >= 0:
        allowed.append(at_most(build.sub(query, key), left))
    if (right := call.get("right_window_size", -1)) >= 0:
        allowed.append(at_most(build.sub(key, query), right))
    bias = build.constant(0, dtype)
    if mask:
        mask = build.with_rank(mask, 4)
        bias = build.where(mask, bias, -np.inf) if mask.dtype == BOOL else build.cast(mask, dtype)
        if call.version >= 24:  # a short mask hides the keys that it lacks
            bias = build.pad(bias, [(0, 0)] * 3 + [(0, shape[3] - bias.shape[3])], -np.inf)
        bias = onto(bias, shape)
    for condition in allowed:
        bias = build.where(condition, bias, -np.inf)
    return bias if bias.rank else None
