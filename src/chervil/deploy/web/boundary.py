"""Prepares the tensors that JavaScript sees: a graph's inputs and outputs, and the operands of host functions."""

from collections.abc import Callable
from dataclasses import replace

from chervil.ir import build, dtypes, ops
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.host import Host
from chervil.ir.rewrite import map_regions, rebuild
from chervil.lower.select.views import stored


def widened(graph: Graph) -> Graph:
    """Inputs, outputs and the operands of host functions have their compute types: float16 crosses as float32."""
    inputs = {
        x.node: build.parameter(x.op.name, dtypes.compute_type(x.dtype), x.shape)
        for x in graph.inputs
        if isinstance(x.op, ops.Input)
    }

    def narrow(node: Node, _: tuple[Value, ...]) -> Value | None:
        return build.cast(inputs[node], node.output.dtype) if node in inputs else None

    graph = rebuild(_with_call_operands(graph, _wide), narrow)
    return replace(graph, inputs=tuple(inputs.values()), outputs=tuple(map(_wide, graph.outputs)))


def with_stored_operands(graph: Graph) -> Graph:
    """Keeps the nodes between two host functions on a GPU. Lowering would give them to a CPU, which the plan lacks."""
    return _with_call_operands(graph, lambda x: x if x.op.is_effect or not x.node.inputs else stored(x))


def _with_call_operands(graph: Graph, change: Callable[[Value], Value]) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Node | None:
        if isinstance(node.op, Host):
            return Node(node.op, map(change, inputs))
        return Node(map_regions(node.op, lambda x: _with_call_operands(x, change)), inputs) if node.op.regions else None

    return rebuild(graph, visit)


def _wide(x: Value) -> Value:
    return build.cast(x, dtypes.compute_type(x.dtype))
