"""A mask that replaces attention scores becomes one that is added to them, which `Attention` can take.

A sum would let NaN and infinities through where a `where` hides them, so the scores must be proven finite. That
can be done in a model that starts from a table of embeddings, but never for a float input.
"""

import math
from collections.abc import Callable

import numpy as np

from chervil.ir import build, composites, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Graph, Node, Value, sorted_nodes
from chervil.ir.rewrite import rebuild
from chervil.passes.constants import max_abs, number_in
from chervil.passes.engine import Origin

_MAX_AXIS_LENGTH = 2**32  # no run has the memory for the scores of a longer one
_SLACK = 4  # more than the rounding errors of a long sum can add
_PRESERVING = (*ops.VIEWS, ops.Pad, ops.Concat, ops.Cast)
_SHRINKING = ("neg", "abs", "min", "max", "gelu", "gelu_tanh")
WITHIN_ONE = ("tanh", "sigmoid", "erf", "sin", "cos")


def mask_as_bias(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """A `where` that sets scores before a softmax to a huge negative number is a sum, if the scores are bounded."""
    masks = [node for node in graph.nodes if node.op == ops.Elementwise("where") and _feeds_softmax(graph, node)]
    bounds: dict[Value, float] = {}
    for node in sorted_nodes(masks):
        for value in node.outputs:
            bounds[value] = _rounded(_bound(node, [bounds[x] for x in node.inputs]), value.dtype)
    sides = {node: side for node in masks for side in (1, 2) if _absorbs(node, side, bounds[node.inputs[3 - side]])}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if (side := sides.get(node)) is None:
            return None
        fired(node.origin)
        choices = (inputs[side], build.scalar(0, node.output.dtype))
        return build.add(inputs[3 - side], build.where(inputs[0], *choices[:: 1 if side == 1 else -1]))

    return rebuild(graph, visit) if sides else graph


def _feeds_softmax(graph: Graph, node: Node) -> bool:
    """Directly, or through a bias and a cast."""
    for _ in range(3):
        if len(readers := graph.users[node.output]) != 1:
            return False
        if (node := readers[0]).op.label not in ("add", "cast"):
            break
    return isinstance(node.op, composites.Softmax)


def _absorbs(mask: Node, side: int, bound: float) -> bool:
    """Whether this operand of a `where` is a number that stays the same when any score is added to it."""
    fill, dtype = number_in(mask.inputs[side]), mask.output.dtype
    if fill is None or bound == math.inf or not dtypes.is_float(dtype) or not fill < 0:
        return False
    with np.errstate(all="ignore"):
        return all(dtype.type(fill) + dtype.type(score) == fill for score in (bound, -bound))


def _rounded(bound: float, dtype: dtypes.DType) -> float:
    if not dtypes.is_float(dtype):
        return 1 if dtype == dtypes.BOOL else 2.0 ** (8 * dtype.itemsize) if dtypes.is_integer(dtype) else math.inf
    with np.errstate(all="ignore"):
        return math.inf if math.isnan(bound) else float(dtype.type(bound))


def _bound(node: Node, operands: list[float]) -> float:
    """A bound on the magnitude of the result's elements. Infinity also stands for an element that may be NaN."""
    if math.inf in operands or node.op.is_effect or not dtypes.is_float(node.output.dtype):
        return math.inf
    match node.op:
        case ops.Constant(array):
            return max_abs(array)
        case ops.Gather():
            return operands[0]
        case ops.MatMul():
            return _SLACK * _max_size(node.inputs[0].shape[-1]) * math.prod(operands)
        case composites.Softmax():
            return 1
        case composites.Normalize(axis, epsilon) if epsilon > 2**-100:
            size = _max_size(node.output.shape[axis])
            squares = _rounded(_SLACK * size * 4 * operands[0] * operands[0], dtypes.compute_type(node.output.dtype))
            return _SLACK * math.sqrt(size) if squares < math.inf else math.inf
        case composites.Dequantize(_, _, zero):
            return (operands[0] + abs(zero)) * operands[1] + sum(operands[2:])
        case composites.Attention(scale) as attention:
            dots = _SLACK * _max_size(node.inputs[0].shape[-1]) * operands[0] * operands[1] * max(abs(scale), 1)
            finite = _rounded(dots + (attention.operands(operands).bias or 0), node.output.dtype) < math.inf
            return _SLACK * operands[2] if finite else math.inf
    return pointwise_bound(node, operands)


def pointwise_bound(node: Node, operands: list[float]) -> float:
    """For an elementwise function, a cast or a view, from finite bounds on its operands. Infinity for any other."""
    match node.op:
        case ops.Elementwise("where"):
            return max(operands[1:])
        case ops.Elementwise("add" | "sub"):
            return sum(operands)
        case ops.Elementwise("mul"):
            return math.prod(operands)
        case ops.Elementwise("div") if divisor := number_in(node.inputs[1]):
            return operands[0] / abs(divisor)
        case ops.Elementwise(function) if function in WITHIN_ONE:
            return 1
    return max(operands) if isinstance(node.op, _PRESERVING) or node.op.label in _SHRINKING else math.inf


def _max_size(size: Dim) -> float:
    return min(dims.bounds(size)[1], _MAX_AXIS_LENGTH)
