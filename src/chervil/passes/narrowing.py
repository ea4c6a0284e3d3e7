"""Stores the activations of a 16-bit model in 16 bits again, where they are proven to fit and a large layer reads them.

A GPU reads a matmul's left operand once for each tile along N, so this halves most of its activation traffic.
"""

import math
from collections.abc import Collection

import numpy as np

from chervil.ir import build, composites, dims, ops
from chervil.ir.dtypes import FLOAT32, Array, DType
from chervil.ir.graph import Graph, Node, Value, sorted_nodes
from chervil.ir.rewrite import rebuild
from chervil.passes.constants import array_of, as_given, is_implicit_upcast, is_small
from chervil.passes.masks import WITHIN_ONE, pointwise_bound

# Values with a smaller bound may be mostly subnormal. The upper limit allows for rounding errors.
_FLOAT16_BOUNDS = (1, 60000)


def narrow_activations(graph: Graph) -> Graph:
    candidates = _layer_inputs(graph)
    if not candidates and not graph.has_regions:
        return graph
    halves = fitting_float16([x for x, dtype in candidates.items() if dtype == np.float16])
    # bfloat16 has the range of float32.
    chosen = {x: dtype for x, dtype in candidates.items() if dtype != np.float16 or x in halves}
    narrow: dict[Value, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node.op.is_effect:
            return None
        operands = list(inputs)
        if inputs and node.inputs[0] in narrow:
            if isinstance(node.op, ops.VIEWS):
                narrow[node.output] = build.apply(node.op, narrow[node.inputs[0]])
                return None
            operands[0] = build.apply(ops.Cast(FLOAT32, implicit=True), narrow[node.inputs[0]])
        result = build.apply(node.op, *operands) if inputs else node.output
        if node.output in chosen:
            narrow[node.output] = build.cast(result, chosen[node.output])
        return result

    return rebuild(graph, visit, regions=narrow_activations)


def fitting_float16(values: Collection[Value]) -> set[Value]:
    """Those that are proven not to overflow it."""
    bounds: dict[Value, float] = {}
    for node in sorted_nodes(x.node for x in values):
        bounds.update(dict.fromkeys(node.outputs, _bound(node, [bounds[x] for x in node.inputs])))
    low, high = _FLOAT16_BOUNDS
    return {x for x in values if low <= bounds[x] <= high}


def _weights_of(node: Node) -> Value | None:
    """Those of a matmul or a convolution, if they are a large 16-bit constant."""
    if not isinstance(node.op, ops.MatMul | ops.Conv) or not is_implicit_upcast(node.inputs[1]):
        return None
    weights = as_given(node.inputs[1])
    return weights if isinstance(weights.op, ops.Constant) and not is_small(weights.type) else None


def _layer_inputs(graph: Graph) -> dict[Value, DType]:
    """The computed values that only such layers read, with the type of their weights."""
    found: dict[Value, DType] = {}
    read_otherwise = {ops.under_views(x)[0] for x in graph.outputs}
    for node in graph.nodes:
        sources = [] if isinstance(node.op, ops.VIEWS) else [ops.under_views(x)[0] for x in node.inputs]
        if (weights := _weights_of(node)) and found.setdefault(sources[0], weights.dtype) == weights.dtype:
            del sources[0]
        read_otherwise.update(sources)
    computed = (x for x in found if x.node.inputs and not x.op.is_effect and not is_implicit_upcast(x))
    return {x: found[x] for x in computed if x not in read_otherwise}


def _bound(node: Node, operands: list[float]) -> float:
    """A bound on the magnitude of the elements that are not NaN."""
    match node.op:
        case ops.Constant(array) if node.output.dtype.kind == "f" and is_small(node.output.type):
            return float(np.abs(array).max(initial=0)) if not np.isnan(array).any() else math.inf
        case composites.Normalize(axis):
            return math.sqrt(dims.bounds(node.output.shape[axis])[1])
        case composites.Softmax():
            return 1
        case composites.Attention():
            return operands[2]
        case ops.Elementwise(function) if function in WITHIN_ONE:
            return 1
        case ops.Elementwise("where"):
            return max(operands[1:])
        case ops.MatMul() | ops.Conv() if operands[0] < math.inf and isinstance(
            as_given(node.inputs[1]).op, ops.Constant
        ):
            array = array_of(as_given(node.inputs[1]))
            gain = _max_abs_sum(array, tuple(range(1, array.ndim)) if isinstance(node.op, ops.Conv) else (-2,))
            return operands[0] * gain if gain < math.inf else math.inf
    if math.inf in operands or not operands or node.op.is_effect or node.output.dtype.kind != "f":
        return math.inf
    return pointwise_bound(node, operands)


def _max_abs_sum(weights: Array, axes: tuple[int, ...]) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(weights).sum(axes, FLOAT32).max())
