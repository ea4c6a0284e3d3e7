"""precision="fp16": weights, and the activations that are multiplied by them, are stored in float16.

Everything is still computed in float32. What no weights multiply stays float32 in memory too: masks, attention's
scores, the inputs of norms, and the residual stream of a model that normalises before each layer.
"""

import numpy as np

from chervil.ir import build, composites, ops
from chervil.ir.dtypes import FLOAT32, Array, DType
from chervil.ir.graph import Graph, Node, Op, Value
from chervil.ir.rewrite import rebuild
from chervil.passes.constants import is_small, max_abs
from chervil.passes.masks import WITHIN_ONE

_FLOAT16: DType = np.dtype(np.float16)
_MAX_FLOAT16 = 65504.0
_MIN_PEAK = 2.0**-12  # weights that are all smaller would be mostly subnormal
_MAX_EXACT_INTEGER = 2048
_NORMALIZING = (composites.Softmax, composites.Normalize)


def store_in_float16(graph: Graph) -> Graph:
    weights = _weights(graph)
    activations = _activations(graph, weights)
    halves: dict[Value, Value] = {}  # the old values that have a float16 form

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node.op.is_effect:
            return None
        first = halves.get(node.inputs[0]) if inputs else None
        if node.output in weights:
            halves[node.output] = build.constant(weights[node.output])
            return None  # its other readers keep every bit
        if first and isinstance(node.op, ops.VIEWS):
            halves[node.output] = build.apply(node.op, first)
            if ops.under_views(node.output)[0] in weights:
                return None
            return build.cast(halves[node.output], FLOAT32)
        # Each reader widens for itself, so that no float32 copy goes to memory.
        operands = [
            build.cast(halves[old], FLOAT32) if ops.under_views(old)[0] in activations else new
            for old, new in zip(node.inputs, inputs)
        ]
        if _is_layer(node.op) and ops.under_views(node.inputs[1])[0] in weights:
            second = halves[node.inputs[1]]
            # A kernel's sums are float32, and reach this cast in registers.
            pair = (first, second) if first else (operands[0], build.cast(second, FLOAT32))
            result = build.cast(build.apply(node.op, *pair), FLOAT32)
        elif first and isinstance(node.op, ops.Gather):
            result = build.cast(build.apply(node.op, first, *inputs[1:]), FLOAT32)
        elif inputs:
            result = build.apply(node.op, *operands)
        else:
            return None
        if node.output in activations:
            halves[node.output] = build.cast(result, _FLOAT16)
        return result

    return rebuild(graph, visit, regions=store_in_float16)


def _is_layer(op: Op) -> bool:
    return isinstance(op, ops.MatMul | ops.Conv)


def _weights(graph: Graph) -> dict[Value, Array]:
    """The constants of matmuls, convolutions and large lookups that float16 can hold, rounded."""
    candidates = {ops.under_views(node.inputs[1])[0] for node in graph.nodes if _is_layer(node.op)}
    tables = (ops.under_views(node.inputs[0])[0] for node in graph.nodes if isinstance(node.op, ops.Gather))
    candidates.update(x for x in tables if not is_small(x.type))
    rounded = {}
    for value in candidates:
        if isinstance(value.op, ops.Constant) and value.dtype == FLOAT32:
            array, peak = value.op.array, max_abs(value.op.array)
            are_indices = peak > _MAX_EXACT_INTEGER and np.array_equal(array, np.rint(array))
            if _MIN_PEAK <= peak <= _MAX_FLOAT16 and not are_indices:
                rounded[value] = array.astype(_FLOAT16)
    return rounded


def _activations(graph: Graph, weights: dict[Value, Array]) -> set[Value]:
    """The left operands that come from an earlier layer, and from no mask, size or index."""
    layered: set[Node] = set()
    wide: set[Node] = set()
    for node in graph.nodes:
        op, sources = node.op, [x.node for x in node.inputs]
        if op.is_effect:
            continue
        if _is_layer(op) or isinstance(op, _NORMALIZING) or layered.intersection(sources):
            layered.add(node)
        if isinstance(op, ops.Constant):
            is_wide = node.output.dtype == FLOAT32 and not max_abs(op.array) <= _MAX_FLOAT16
        elif isinstance(op, ops.Cast):
            is_wide = node.inputs[0].dtype.itemsize > 1
        elif isinstance(op, composites.Attention):
            is_wide = sources[2] in wide
        else:
            is_wide = not (isinstance(op, _NORMALIZING) or op.label in WITHIN_ONE) and bool(wide.intersection(sources))
        if is_wide and node.output.dtype == FLOAT32:
            wide.add(node)
    layers = (node for node in graph.nodes if _is_layer(node.op) and ops.under_views(node.inputs[1])[0] in weights)
    leaving = {ops.under_views(x)[0] for x in (*graph.outputs, *(x for node in graph.effects for x in node.inputs))}
    operands = {ops.under_views(node.inputs[0])[0] for node in layers} - leaving
    return {x for x in operands if x.node in layered and x.node not in wide}
