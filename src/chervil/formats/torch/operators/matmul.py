"""Matrix products and attention. Operands take the result's type, which is what autocast does."""

import math
from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building import attention
from chervil.formats.building.common import full, onto, unsqueezed
from chervil.formats.building.matmul import einsum, matmul
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.registry import AtenCall, operator
from chervil.ir import build, dims
from chervil.ir.composites import Attention
from chervil.ir.dtypes import BOOL
from chervil.ir.graph import Value


def _product(call: AtenCall, a: Value, b: Value) -> Value:
    return matmul(build.cast(a, call.dtype), build.cast(b, call.dtype))


@operator("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot", "_int_mm")
def matmul_(call: AtenCall, x: Value, **second: Value) -> Value:
    return _product(call, x, *second.values())


@operator("linear")
def linear(call: AtenCall, x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = _product(call, x, build.transpose(weight, range(weight.rank)[::-1]))
    return build.add(y, onto(build.cast(bias, y.dtype), y.shape)) if bias else y


@operator("addmm", "addmv", "baddbmm")
def addmm(call: AtenCall, bias: Value, beta: Number = 1, alpha: Number = 1, **factors: Value) -> Value:
    def scaled(x: Value, factor: Number) -> Value:
        return call.lift(x) if factor == 1 else build.mul(call.lift(x), call.lift(factor))

    y = scaled(_product(call, *factors.values()), alpha)
    return y if beta == 0 else build.add(y, onto(scaled(bias, beta), y.shape))  # with 0, a NaN is ignored


@operator("outer", "ger")
def outer(call: AtenCall, x: Value, vec2: Value) -> Value:
    return build.elementwise("and" if call.dtype == BOOL else "mul", unsqueezed(call.lift(x), 1), call.lift(vec2))


@operator("einsum", shares="untracked")
def einsum_(call: AtenCall, equation: str, tensors: Sequence[Value], path: Sequence[int] | None = None) -> Value:
    return einsum(call.region, equation, [build.cast(x, call.dtype) for x in tensors])


@operator("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
@operator("_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention")
def scaled_dot_product_attention(
    call: AtenCall,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    attn_bias: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    compute_log_sumexp: bool = False,
    return_debug_mask: bool = False,
) -> Value:
    """A query that sees no key gives zeros."""
    if dropout_p:
        raise UnsupportedError("dropout in training mode is not supported; call the module's `eval()`")
    shape, mask = call.shape, attn_mask or attn_bias
    if key.shape[-2] == 0:
        return full(shape, 0, call.dtype)
    q, k, v = (build.with_rank(build.cast(x, call.dtype), max(len(shape), 3)) for x in (query, key, value))
    leading, groups = [1, *shape][-q.rank : -2], 1
    if k.shape[-3] == v.shape[-3] != leading[-1]:
        heads, kv_heads = call.region.fixed([leading[-1], k.shape[-3]], "the number of heads")
        groups = heads // kv_heads
    q = build.broadcast(q, (*leading, *q.shape[-2:]))
    k, v = (build.broadcast(x, (*leading[:-1], leading[-1] // groups, *x.shape[-2:])) for x in (k, v))
    scores = (*q.shape[:-1], k.shape[-2])
    bias = mask and onto(build.with_rank(attention.additive_mask(mask, q.dtype), q.rank), scores)
    if is_causal and bias:
        visible = build.at_most(build.iota(scores[-1], 1, 2), build.iota(scores[-2], 0, 2))
        bias, is_causal = build.where(visible, bias, -math.inf), False
    if is_causal:  # PyTorch counts from the first key, so none past the last query is seen
        k, v = (build.slice_axis(x, x.rank - 2, 0, dims.minimum(*scores[-2:])) for x in (k, v))
    if scale is None:
        scale = 1 / math.sqrt(*call.region.fixed(q.shape[-1:], "the size of a head"))
    y = build.apply(Attention(scale, groups=groups, causal=is_causal), q, k, v, *filter(None, [bias]))
    is_empty = bias and build.equal(build.reduce("max", bias, [bias.rank - 1]), -math.inf)
    return build.reshape(attention.zero_rows(y, is_empty), shape)
