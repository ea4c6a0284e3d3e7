"""Stores weights, and the activations that they multiply, in 16 bits, as precision="fp16" does.

Sums are still float32. What no weights multiply stays float32 in memory too: masks, attention's scores, the inputs of
norms, and the residual stream of a model that normalises before each layer.
"""

from collections.abc import Container
from functools import partial

import numpy as np

from chervil.ir import build, composites, dtypes, ops
from chervil.ir.dtypes import FLOAT32, Array, DType
from chervil.ir.graph import Graph, Node, Op, Value
from chervil.ir.rewrite import rebuild
from chervil.passes.bounds import WITHIN_ONE, fitting_float16
from chervil.passes.constants import as_given, is_small, max_abs

_MAX_FLOAT16 = 65504.0
_MIN_PEAK = 2.0**-12  # weights that are all smaller would be mostly subnormal in float16
_MAX_EXACT_INTEGERS = {"float16": 2048, "bfloat16": 256}
_NORMALIZING = (composites.Softmax, composites.Normalize)


def type_of_layers(graph: Graph) -> DType | None:
    """The 16-bit type in which a model computes all its float matmuls, convolutions and attention."""
    found = {as_given(ops.under_views(x.inputs[0])[0]).dtype for x in _float_layers(graph)}
    return found.pop() if len(found) == 1 and all(map(dtypes.is_16_bit_float, found)) else None


def is_narrow_decoder(graph: Graph) -> bool:
    """Whether it has attention, and all its keys and weights are 16-bit or quantised, as in a GGUF file."""
    layers = _float_layers(graph)
    sources = (ops.under_views(x.inputs[1])[0] for x in layers)
    stored = (x.node.inputs[0] if isinstance(x.op, ops.Cast) else x for x in sources)
    is_narrow = all(isinstance(x.op, composites.Dequantize) or dtypes.is_16_bit_float(x.dtype) for x in stored)
    return is_narrow and any(isinstance(x.op, composites.Attention) for x in layers)


def _float_layers(graph: Graph) -> list[Node]:
    """Without outer products, such as that of positions, which models keep in float32."""
    layers = (x for x in graph.all_nodes() if _is_layer(x.op) or isinstance(x.op, composites.Attention))
    inner = (x for x in layers if not (isinstance(x.op, ops.MatMul) and x.inputs[0].shape[-1] == 1))
    return [x for x in inner if dtypes.is_float(x.output.dtype)]


def store_in_16_bits(graph: Graph, dtype: DType, for_attention: bool = False, is_safe: bool = False) -> Graph:
    """`for_attention` adds attention's operands. If `is_safe`, no weight is rounded, and no activation overflows."""
    weights = _weights(graph, dtype, is_safe)
    activations = _activations(graph, dtype, weights, for_attention)
    if is_safe and dtype == np.float16:
        activations = fitting_float16(activations)
    halves: dict[Value, Value] = {}  # the old values that have a 16-bit form

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node.op.is_effect:
            return None
        first = halves.get(node.inputs[0]) if inputs else None
        if _widens(node, dtype):
            halves[node.output] = inputs[0]
            return None
        if (rounded := weights.get(node.output)) is not None:
            halves[node.output] = build.constant(rounded)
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
            result = build.apply(node.op, operands[0], build.cast(halves[node.inputs[1]], FLOAT32))
        elif first and isinstance(node.op, ops.Gather):
            result = build.cast(build.apply(node.op, first, *inputs[1:]), FLOAT32)
        elif inputs:
            result = build.apply(node.op, *operands)
        else:
            return None
        if node.output in activations:
            halves[node.output] = build.cast(result, dtype)
        return result

    return rebuild(
        graph, visit, regions=partial(store_in_16_bits, dtype=dtype, for_attention=for_attention, is_safe=is_safe)
    )


def _is_layer(op: Op) -> bool:
    return isinstance(op, ops.MatMul | ops.Conv)


def _widens(node: Node, dtype: DType) -> bool:
    return isinstance(node.op, ops.Cast) and (node.inputs[0].dtype, node.output.dtype) == (dtype, FLOAT32)


def _weights(graph: Graph, dtype: DType, is_safe: bool) -> dict[Value, Array | None]:
    """The constants of matmuls, convolutions and large lookups that the type can hold, rounded; None if already so."""
    candidates = {ops.under_views(node.inputs[1])[0] for node in graph.nodes if _is_layer(node.op)}
    tables = (ops.under_views(node.inputs[0])[0] for node in graph.nodes if isinstance(node.op, ops.Gather))
    candidates.update(x for x in tables if not (is_small(x.type) or is_safe))
    found: dict[Value, Array | None] = {}
    for value in candidates:
        if _widens(value.node, dtype) and isinstance(value.node.inputs[0].op, ops.Constant):
            found[value] = None
        elif isinstance(value.op, ops.Constant) and value.dtype == FLOAT32:
            array, peak = value.op.array, max_abs(value.op.array)
            are_indices = peak > _MAX_EXACT_INTEGERS[dtypes.name_of(dtype)] and np.array_equal(array, np.rint(array))
            fits = (_MIN_PEAK if dtype == np.float16 else 0) <= peak <= dtypes.float_info(dtype).max.astype(FLOAT32)
            if fits and not are_indices:
                rounded = array.astype(dtype)
                if not is_safe or np.array_equal(rounded.astype(FLOAT32), array):
                    found[value] = rounded
    return found


def _activations(graph: Graph, dtype: DType, weights: Container[Value], for_attention: bool) -> set[Value]:
    """The left operands that come from an earlier layer, and from no mask, size or index."""
    after_layer: set[Node] = set()
    unbounded: set[Node] = set()
    for node in graph.nodes:
        op, sources = node.op, [x.node for x in node.inputs]
        if op.is_effect:
            continue
        if _is_layer(op) or isinstance(op, _NORMALIZING) or after_layer.intersection(sources):
            after_layer.add(node)
        if isinstance(op, ops.Constant):
            is_unbounded = node.output.dtype == FLOAT32 and not max_abs(op.array) <= _MAX_FLOAT16
        elif isinstance(op, ops.Cast):
            is_unbounded = node.inputs[0].dtype.itemsize > 1 and not _widens(node, dtype)
        elif isinstance(op, composites.Attention):
            is_unbounded = sources[2] in unbounded
        else:
            is_squashed = isinstance(op, _NORMALIZING) or op.label in WITHIN_ONE
            is_unbounded = not is_squashed and not unbounded.isdisjoint(sources)
        if is_unbounded and node.output.dtype == FLOAT32:
            unbounded.add(node)
    layers = (node for node in graph.nodes if _is_layer(node.op) and ops.under_views(node.inputs[1])[0] in weights)
    escaping = {ops.under_views(x)[0] for x in (*graph.outputs, *(x for node in graph.effects for x in node.inputs))}
    read = [node.inputs[0] for node in layers]
    if for_attention:
        read += [x for node in graph.nodes if isinstance(node.op, composites.Attention) for x in node.inputs[:3]]
    operands = {ops.under_views(x)[0] for x in read} - escaping
    computed = (x for x in operands if x.dtype == FLOAT32 and not _widens(x.node, dtype))
    return {x for x in computed if x.node in after_layer and x.node not in unbounded}
