"""A mask that replaces attention scores becomes one that is added to them, which `Attention` can take.

A sum would let NaN and infinities through where a `where` hides them, so the scores must be proven finite. That
can be done in a model that starts from a table of embeddings, but never for a float input.
"""

import math
from collections.abc import Callable

import numpy as np

from chervil.ir import build, composites, dtypes, ops
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild
from chervil.passes.bounds import finite_bounds
from chervil.passes.constants import number_in
from chervil.passes.engine import Origin


def mask_as_bias(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """A `where` that sets scores before a softmax to a huge negative number is a sum, if the scores are bounded."""
    masks = [node for node in graph.nodes if node.op == ops.Elementwise("where") and _feeds_softmax(graph, node)]
    bounds = finite_bounds(masks)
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
