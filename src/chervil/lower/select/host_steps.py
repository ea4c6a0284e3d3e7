"""Restates calls of host functions in operators that a target schedules."""

import json
from collections.abc import Callable, Sequence
from typing import TypeAlias

from chervil.ir.graph import Graph, Node, Value, originating
from chervil.ir.host import Host
from chervil.ir.rewrite import Rewriter, map_regions
from chervil.lower.select.sorting import top_k

# Gives the results of a call in a graph, or None to keep it. The rewriter has its new operands, and takes any effects.
Restate: TypeAlias = Callable[[Host, Node, Graph, Rewriter], Sequence[Value] | None]


def with_kernels(graph: Graph, restate: Restate) -> Graph:
    if not any(isinstance(node.op, Host) for node in graph.all_nodes()):
        return graph
    rewriter = Rewriter()
    for node in graph.nodes:
        with originating(*node.origin):
            results = restate(node.op, node, graph, rewriter) if isinstance(node.op, Host) else None
        if results is None:
            rewriter.copy(node, map_regions(node.op, lambda x: with_kernels(x, restate)))
        else:
            rewriter.values.update(zip(node.outputs, results, strict=True))
    return rewriter.finish(graph)


def sorts(call: Host, node: Node, graph: Graph, rewriter: Rewriter) -> list[Value] | None:
    """A top-k that keeps all its elements, as StableHLO's sort does."""
    if call.function != "top_k" or node.output.shape != node.inputs[0].shape:
        return None
    return [top_k(rewriter.mapped(node.inputs)[0], node.output.shape[-1], **json.loads(call.attributes))]
