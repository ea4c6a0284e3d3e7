"""Scaled dot-product attention."""

import math

import numpy as np

from chervil.formats.building import attention
from chervil.formats.building.common import expect_rank, onto, widen
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import EXTENSIONS, OnnxCall, OnnxOperator, Version, operator
from chervil.formats.onnx.schemas import PREVIEW, schema_of
from chervil.ir import build
from chervil.ir.composites import Softmax
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@operator("Attention", note="Softmax is computed in at least float32, whatever `softmax_precision` says.")
def attention_(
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
        q, k, v = map(attention.split_heads, (q, k, v), counts)
    if past_k and past_v:
        k, v = attention.append_kv([past_k, past_v], [k, v])
    presents = [k, v]
    k, v, head_dim = attention.repeat_kv(region, q, k, v)
    shape = (*q.shape[:3], k.shape[2])
    k = region.conform(k, (*shape[:2], shape[3], head_dim), "the keys")
    v = region.conform(v, (*k.shape[:3], v.shape[3]), "the values")
    v, scale = build.cast(v, q.dtype), call.get("scale", 1 / math.sqrt(head_dim))

    bias = _bias(call, shape, q.dtype, mask, lengths, past_k.shape[2] if past_k else 0)
    # A row with no key to attend to gives zeros. The causal mask alone always leaves one.
    may_be_empty = mask or lengths or call.get("left_window_size", -1) >= 0
    empty = attention.fully_masked(bias) if bias and may_be_empty else None

    stages = []
    if call["softcap"] or call.wants(3):
        raw, cap = attention.attention_scores(q, k, scale), call["softcap"]
        capped = build.mul(build.elementwise("tanh", build.div(raw, cap)), cap) if cap else raw
        biased = build.add(capped, widen(bias)) if bias else capped
        weights = attention.zeroed(build.apply(Softmax(3), biased), empty)
        stages = [(raw, capped, biased, weights)[call.choice("qk_matmul_output_mode", range(4))]]
        y = build.cast(build.matmul(weights, widen(v)), q.dtype)
    else:
        y = attention.scaled_dot_product(q, k, v, scale, bias, empty)
    y = attention.merge_heads(y) if is_packed else y
    return [y, *presents, *(build.cast(stage, q.dtype) for stage in stages)]


def flex_attention(call: OnnxCall, q: Value, k: Value, v: Value) -> Value:
    for x in (q, k, v):
        expect_rank(x, 4, 4)
    k, v, head_dim = attention.repeat_kv(call.region, q, k, v)
    precision = supported_type(call["softmax_precision"]) if call.get("softmax_precision") else widen(q).dtype

    def modified(name: str, x: Value) -> Value:
        (result,) = call.inline(call[name], call.region, [x]) if name in call.attributes else [x]
        return result

    scores = attention.attention_scores(q, k, call.get("scale", 1 / math.sqrt(head_dim)))
    weights = modified("prob_mod", build.apply(Softmax(3), modified("score_mod", build.cast(scores, precision))))
    return build.cast(build.matmul(weights, build.cast(v, precision)), q.dtype)


if _schema := schema_of("FlexAttention", 1, PREVIEW):
    EXTENSIONS[PREVIEW, "FlexAttention"] = Version(OnnxOperator(flex_attention), _schema)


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
    left, right = (call.get(f"{side}_window_size", -1) for side in ("left", "right"))
    allowed += attention.position_masks(query, key, call["is_causal"], left, right)
    bias = build.constant(0, dtype)
    if mask:
        bias = attention.additive_mask(build.with_rank(mask, 4), dtype)
        if call.version >= 24:  # a short mask hides the keys that it lacks
            bias = build.pad(bias, [(0, 0)] * 3 + [(0, shape[3] - bias.shape[3])], -np.inf)
        bias = onto(bias, shape)
    for condition in allowed:
        bias = build.where(condition, bias, -np.inf)
    return bias if bias.rank else None
