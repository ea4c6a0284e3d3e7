"""Scaled dot-product attention."""

import math

import numpy as np

from chervil.formats.building import attention
from chervil.formats.building.attention import KeyLimits
from chervil.formats.building.common import expect_rank, onto, repeated, widen
from chervil.formats.building.region import Region
from chervil.formats.onnx.parse import supported_type
from chervil.formats.onnx.registry import EXTENSIONS, OnnxCall, OnnxOperator, Version, operator
from chervil.formats.onnx.schemas import PREVIEW, schema_of
from chervil.ir import build, dims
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
    shape = (*q.shape[:3], k.shape[2])
    limits, bias = _masks(call, shape, q.dtype, mask, lengths, past_k.shape[2] if past_k else 0)
    # A row with no key to attend to gives zeros. The causal mask alone always leaves one.
    may_be_empty = bool(mask or lengths or call.get("left_window_size", -1) >= 0)
    stage = call.choice("qk_matmul_output_mode", range(4)) if call.wants(3) else None
    y, *scores = attend(region, q, k, v, call.get("scale"), limits, bias, may_be_empty, call["softcap"], stage)
    return [attention.merge_heads(y) if is_packed else y, k, v, *scores]


def attend(
    region: Region,
    q: Value,
    k: Value,
    v: Value,
    scale: float | None,
    limits: KeyLimits,
    bias: Value | None,
    may_be_empty: bool,
    softcap: float,
    stage: int | None,
) -> list[Value]:
    """The result, and the scores at a `stage`: as they are, capped, biased, or after the softmax."""
    groups, shape = attention.head_groups(region, q, k), (*q.shape[:3], k.shape[2])
    k = region.conform(k, (shape[0], shape[1] // groups, shape[3], q.shape[3]), "the keys")
    v = build.cast(region.conform(v, (*k.shape[:3], v.shape[3]), "the values"), q.dtype)
    scale, bias = _scale(region, q) if scale is None else scale, bias and onto(bias, shape)
    is_fused = not softcap and stage is None
    mask = limits.masked(bias or build.constant(0, q.dtype), shape) if bias or not is_fused else None
    empty = attention.fully_masked(mask) if mask and mask.rank and may_be_empty else None
    if is_fused:
        return [attention.scaled_dot_product(q, k, v, scale, groups, limits, bias, empty)]
    rows = (*k.shape[:2], groups * shape[2])  # a group's queries are rows of one matrix, so no key is repeated
    raw = build.reshape(attention.attention_scores(build.reshape(q, (*rows, q.shape[3])), k, scale), shape)
    capped = build.mul(build.elementwise("tanh", build.div(raw, softcap)), softcap) if softcap else raw
    biased = build.add(capped, widen(mask)) if mask else capped
    weights = attention.zero_rows(build.apply(Softmax(3), biased), empty)
    y = build.reshape(build.matmul(build.reshape(weights, (*rows, shape[3])), widen(v)), (*shape[:3], v.shape[3]))
    return [build.cast(x, q.dtype) for x in [y] + ([] if stage is None else [(raw, capped, biased, weights)[stage]])]


def _scale(region: Region, q: Value) -> float:
    return 1 / math.sqrt(*region.fixed(q.shape[3:], "the size of a head"))


def flex_attention(call: OnnxCall, q: Value, k: Value, v: Value) -> Value:
    for x in (q, k, v):
        expect_rank(x, 4, 4)
    k, v = (repeated(x, 1, attention.head_groups(call.region, q, x)) for x in (k, v))
    precision = supported_type(call["softmax_precision"]) if call.get("softmax_precision") else widen(q).dtype

    def modified(name: str, x: Value) -> Value:
        (result,) = call.inline(call[name], call.region, [x]) if name in call.attributes else [x]
        return result

    scores = attention.attention_scores(q, k, call["scale"] if "scale" in call.attributes else _scale(call.region, q))
    weights = modified("prob_mod", build.apply(Softmax(3), modified("score_mod", build.cast(scores, precision))))
    return build.cast(build.matmul(weights, build.cast(v, precision)), q.dtype)


if _schema := schema_of("FlexAttention", 1, PREVIEW):
    EXTENSIONS[PREVIEW, "FlexAttention"] = Version(OnnxOperator(flex_attention), _schema)


def _masks(
    call: OnnxCall, shape: Shape, dtype: DType, mask: Value | None, lengths: Value | None, past: Dim
) -> tuple[KeyLimits, Value | None]:
    """For scores of this shape: the limits that `Attention` takes, and a bias with the mask and any other limits."""
    bias = build.constant(0, dtype)
    if mask:
        bias = attention.additive_mask(build.with_rank(mask, 4), dtype)
        if call.version >= 24:  # a short mask hides the keys that it lacks
            bias = build.pad(bias, [(0, 0)] * 3 + [(0, shape[3] - bias.shape[3])], -np.inf)
        bias = onto(bias, shape)
    key, query = build.iota(shape[3], 3, 4), build.add(build.iota(shape[2], 2, 4), past)
    if lengths:
        lengths = build.reshape(lengths, (shape[0], 1, 1, 1))
        query = build.add(query, build.sub(lengths, shape[2]))
    left, right = (call.get(f"{side}_window_size", -1) for side in ("left", "right"))
    is_causal = bool(call["is_causal"]) or right == 0
    # With a length below the number of queries, their positions are negative here, where `Attention` starts at 0.
    if not lengths and dims.maximum(shape[3] - shape[2], 0) == past:
        limits = KeyLimits(is_causal, max(left + 1, 0))
        conditions = [] if is_causal else attention.position_masks(query, key, False, right=right)
    else:
        limits, conditions = KeyLimits(lengths=lengths), attention.position_masks(query, key, is_causal, left, right)
    bias = attention.apply_masks(bias, conditions)
    return limits, bias if bias.rank else None
