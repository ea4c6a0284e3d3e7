"""Finds an attention's structure in its operands: heads that share their keys, and masks that are made of positions."""

import math
from dataclasses import replace

import numpy as np

from chervil.ir import build, composites, dims, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Value
from chervil.passes.engine import rule
from chervil.passes.patterns import Attention, names
from chervil.passes.positions import Conditions, MaskReader
from chervil.passes.repeats import unrepeated

q, k, v, bias = names("q k v bias")

_MAX_DEPTH = 8


@rule(Attention(q, k, v))
def group_heads(root: Value, q: Value, k: Value, v: Value) -> Value | None:
    """Keys and values that are repeated for neighbouring heads are shared by a group of them."""
    assert isinstance(root.op, composites.Attention)
    axis = q.rank - 3
    if axis < 0 or not (keys := unrepeated(k, axis)) or not (values := unrepeated(v, axis)) or keys[1] != values[1]:
        return None
    return build.apply(replace(root.op, groups=root.op.groups * keys[1]), q, keys[0], values[0], *root.node.inputs[3:])


@rule(Attention(q, k, v, bias))
def limit_keys(root: Value, q: Value, k: Value, v: Value, bias: Value) -> Value | None:
    """A mask that hides the later keys, or those beyond a window, is `causal` or `window`."""
    op, queries, keys = root.op, q.shape[-2], k.shape[-2]
    assert isinstance(op, composites.Attention)
    if op.has_lengths or bias.shape[-2:] != (queries, keys) or not dims.at_most(queries, keys):
        return None
    if not (fill := _max_fill(bias, _MAX_DEPTH)) <= composites.MASKING_BIAS:
        return None
    *leading, query, key = (0 if size == 1 else Symbol(f"$index{axis}") for axis, size in enumerate(bias.shape))
    position = keys - queries + query

    def unmasked(key: dims.Dim) -> Conditions:
        with np.errstate(all="ignore"):
            found = MaskReader().conditions(bias, (*leading, query, key), lambda array: array == 0)
        return [margin for margin in found if margin is None or not dims.at_most(0, margin)]

    limited, needs_no_bias = op, True
    for margin in unmasked(key):
        if margin == position - key:
            limited = replace(limited, causal=True)
        elif margin is not None and isinstance(reach := margin + position - key, int) and reach >= 0:
            limited = replace(limited, window=min(reach + 1, limited.window or reach + 1))
        else:
            needs_no_bias = False
    if needs_no_bias:
        return build.apply(replace(limited, masks=False, causal_bias=False), q, k, v)
    # Under a finite mask, a query that sees no key at all weighs the later ones too. So each must see its own.
    keeps_result = limited != op and (fill == -math.inf or not unmasked(position))
    if keeps_result:
        return build.apply(replace(limited, causal_bias=False), q, k, v, bias)
    adds_hint = limited.causal and not (op.limits_keys or op.causal_bias)
    return build.apply(replace(op, causal_bias=True), q, k, v, bias) if adds_hint else None


def _max_fill(bias: Value, depth: int) -> float:
    """A bound on the elements that are not 0."""
    match bias.op:
        case ops.Constant(array):
            with np.errstate(all="ignore"):
                return float(np.max(array.astype(np.float64), where=array != 0, initial=-math.inf))
        case ops.Elementwise("where") if depth:
            return float(np.max([_max_fill(x, depth - 1) for x in bias.node.inputs[1:]]))
        case op if depth and isinstance(op, (*ops.VIEWS, ops.Cast)) and dtypes.is_float(bias.node.inputs[0].dtype):
            return _max_fill(bias.node.inputs[0], depth - 1)
    return math.inf


RULES = (group_heads, limit_keys)
