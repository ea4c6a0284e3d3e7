"""Gives the tensors that JavaScript sees the types that its typed arrays have."""

from dataclasses import replace

from chervil.ir import build, dtypes, ops
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.host import Host
from chervil.ir.rewrite import map_regions, rebuild


def widened(graph: Graph) -> Graph:
    """Inputs, outputs and the operands of host functions have their compute types: float16 crosses as float32."""
    inputs = {
        x.node: build.parameter(x.op.name, dtypes.compute_type(x.dtype), x.shape)
        for x in graph.inputs
        if isinstance(x.op, ops.Input)
    }

    def narrow(node: Node, _: tuple[Value, ...]) -> Value | None:
        return build.cast(inputs[node], node.output.dtype) if node in inputs else None

    graph = rebuild(_with_wide_calls(graph), narrow)
    return replace(graph, inputs=tuple(inputs.values()), outputs=tuple(map(_wide, graph.outputs)))


def _with_wide_calls(graph: Graph) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Node | None:
        if isinstance(node.op, Host):
            return Node(node.op, map(_wide, inputs))
        return Node(map_regions(node.op, _with_wide_calls), inputs) if node.op.regions else None

    return rebuild(graph, visit)


def _wide(x: Value) -> Value:
    return build.cast(x, dtypes.compute_type(x.dtype))
