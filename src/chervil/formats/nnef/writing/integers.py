"""NNEF computes only on floats. Integers are computed as floats too, where their bounds prove that exact."""

import math
from collections.abc import Sequence
from itertools import product
from typing import TypeAlias

import numpy as np

from chervil.ir import dims, dtypes, ops
from chervil.ir.dtypes import DType
from chervil.ir.graph import Node

Bounds: TypeAlias = tuple[int, int]

EXACT = (1 - 2**24, 2**24 - 1)
_MOVES = (*ops.VIEWS, ops.Gather)
_KEEP_ORDER = ("min", "max", "where")


def is_integer(dtype: DType) -> bool:
    return dtypes.is_integer(dtypes.compute_type(dtype))


def bounds_of(array: dtypes.Array) -> Bounds:
    wide = array.astype(dtypes.compute_type(array.dtype), copy=False)
    return int(np.min(wide)), int(np.max(wide))


def within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def result_bounds(node: Node, operands: Sequence[Bounds | None]) -> Bounds | None:
    """The bounds of an integer result, or None if float32 might not give it. A float operand has no bounds.

    Moving and choosing keep their meaning when a large integer is rounded. Arithmetic does not, nor may it wrap.
    """
    op, limits = node.op, dtypes.integer_range(node.types[0].dtype)
    known = [x for x in operands if x is not None]
    function = getattr(op, "function", None)
    if isinstance(op, ops.Cast):
        return (known[0] if within(known[0], limits) else None) if known else limits
    if isinstance(op, _MOVES):
        return known[0]
    if isinstance(op, ops.Elementwise) and function in ("min", "max"):
        pick = min if function == "min" else max
        return pick(low for low, _ in known), pick(high for _, high in known)
    if isinstance(op, ops.Pad | ops.Concat) or (function in _KEEP_ORDER and not isinstance(op, ops.Pool)):
        chosen = known[function == "where" :]
        return min(low for low, _ in chosen), max(high for _, high in chosen)
    extremes = _extremes(node, known)
    if not extremes or not all(within(x, EXACT) for x in known):
        return None
    bounds = min(extremes), max(extremes)
    return bounds if within(bounds, EXACT) and within(bounds, limits) else None


def _extremes(node: Node, operands: Sequence[Bounds]) -> list[int]:
    shapes = [[dims.evaluate(size, {}) for size in x.shape] for x in node.inputs]
    corners = list(product(*operands))

    def sums(count: int) -> list[int]:
        return [0, *(count * math.prod(corner) for corner in corners)]

    match node.op:
        case ops.Elementwise("add"):
            return [a + b for a, b in corners]
        case ops.Elementwise("sub"):
            return [a - b for a, b in corners]
        case ops.Elementwise("mul"):
            return [a * b for a, b in corners]
        case ops.Elementwise("neg"):
            return [-a for (a,) in corners]
        case ops.Elementwise("abs"):
            return [0, *(abs(a) for (a,) in corners)]
        case ops.Reduce("add", axes):
            return sums(math.prod(shapes[0][axis] for axis in axes))
        case ops.Pool("add", taps):
            return sums(math.prod(taps))
        case ops.MatMul():
            return sums(shapes[0][-1])
        case ops.Conv():
            return sums(math.prod(shapes[1][1:]))
    return []
