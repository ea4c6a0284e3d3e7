"""Stores the activations of a 16-bit model in 16 bits again, where they are proven to fit and a large layer reads them.

A GPU reads a matmul's left operand once for each tile along N, so this halves most of its activation traffic.
"""

import numpy as np

from chervil.ir import build, ops
from chervil.ir.dtypes import FLOAT32, DType
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild
from chervil.passes.bounds import fitting_float16
from chervil.passes.constants import as_given, is_implicit_upcast, is_small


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
