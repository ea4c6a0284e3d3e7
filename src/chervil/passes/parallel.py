"""Matrix products that share their left operand, as queries, keys and values do, become one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from chervil.ir import build, dims, ops
from chervil.ir.graph import Graph, Node, Value, originating
from chervil.passes.engine import Origin, joined_origin, rebuild


class _Branch(NamedTuple):
    product: Node
    bias: Value | None
    last: Node  # the sum with the bias, or else the product


def merge_parallel_matmuls(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """Products of one operand with constant matrices are slices of one product, with one bias."""
    groups: dict[Value, list[_Branch]] = {}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        if isinstance(node.op, ops.MatMul) and (branch := _branch(graph, outputs, node)):
            groups.setdefault(node.inputs[0], []).append(branch)
    groups = {x: group for x, group in groups.items() if len({b.product.inputs[1].shape[0] for b in group}) == 1}
    group_of = {branch.last: group for group in groups.values() if len(group) > 1 for branch in group}
    operands: dict[Node, Value] = {}
    slices: dict[Node, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if isinstance(node.op, ops.MatMul):
            operands[node] = inputs[0]
        if node in group_of and node not in slices:
            group = group_of[node]
            x = next(operands[branch.product] for branch in group if branch.last is node)
            origin = joined_origin(part for branch in group for part in (branch.product, branch.last))
            with originating(*origin):
                slices.update(_merged(x, group))
            fired(origin)
        return slices.get(node)

    return rebuild(graph, visit) if group_of else graph


def _branch(graph: Graph, outputs: set[Value], product: Node) -> _Branch | None:
    weights = product.inputs[1]
    if not isinstance(weights.op, ops.Constant) or weights.rank != 2:
        return None
    branch = _Branch(product, None, product)
    readers = graph.users[product.output]
    if len(readers) == 1 and readers[0].op == ops.Elementwise("add") and product.output not in outputs:
        for bias in readers[0].inputs:
            if isinstance(bias.op, ops.Constant) and bias.shape in ((), _row(product.output)):
                branch = _Branch(product, bias, readers[0])
    # An activation is cheaper in its own product's epilogue than after a slice of a larger one.
    activated = any(isinstance(reader.op, ops.Elementwise) for reader in graph.users[branch.last.output])
    return None if activated else branch


def _row(product: Value) -> dims.Shape:
    return (1,) * (product.rank - 1) + product.shape[-1:]


def _merged(x: Value, group: Sequence[_Branch]) -> dict[Node, Value]:
    whole = build.matmul(x, build.concat([branch.product.inputs[1] for branch in group], 1))
    if any(branch.bias for branch in group):
        nothing = build.constant(np.array(-0.0).astype(x.dtype))  # adding it keeps even the sign of a zero
        biases = [build.broadcast(branch.bias or nothing, _row(branch.product.output)) for branch in group]
        whole = build.add(whole, build.concat(biases, x.rank - 1))
    slices = {}
    start: dims.Dim = 0
    for branch in group:
        width = branch.product.output.shape[-1]
        with originating(*branch.last.origin):
            slices[branch.last] = build.slice_axis(whole, x.rank - 1, start, width)
        start += width
    return slices
