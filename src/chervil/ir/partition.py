"""Cuts a graph into subgraphs for a device, and CPU fallbacks for the nodes that the device cannot run."""

from collections.abc import Callable, Container, Iterator
from itertools import groupby
from typing import TypeAlias

from chervil.ir import dims, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph, Node, origin_of
from chervil.ir.plan import CpuFallback
from chervil.ir.rewrite import Subgraph, extract_subgraph

# They launch nothing, so they join whichever side is running.
_EITHER_SIDE = (*ops.GENERATORS, ops.Require, ops.ReadSize, ops.Keep)
# A subgraph, and the record of its fallback if it is on the CPU.
Partition: TypeAlias = tuple[Subgraph, CpuFallback | None]


def partition(graph: Graph, unsupported: Callable[[Node], str | None], *, reorder: bool = True) -> Iterator[Partition]:
    """The partitions in the order in which they run. Inputs and constants are in none, and regions are not entered.

    `unsupported` gives None for a node of the device's, and otherwise the reason, or "" if the node is merely better
    off on the CPU. With `reorder`, nodes move as far as their dependencies allow, so that there are few transfers.
    """
    nodes = [node for node in graph.nodes if not isinstance(node.op, ops.Input | ops.Constant)]
    reasons = {node: reason for node in nodes if (reason := unsupported(node)) is not None}
    stages = _stages(graph, reasons) if reorder else {node: int(node in reasons) for node in nodes}
    for stage, run in groupby(sorted(nodes, key=stages.__getitem__) if reorder else nodes, stages.__getitem__):
        subgraph = extract_subgraph(graph, run)
        on_cpu = {node: reasons[node] for node in subgraph.nodes if node in reasons}
        yield subgraph, fallback_of(on_cpu) if stage % 2 else None


def fallback_of(reasons: dict[Node, str]) -> CpuFallback:
    return CpuFallback(tuple(dict.fromkeys(filter(None, reasons.values()))), origin_of(reasons))


def _stages(graph: Graph, on_cpu: Container[Node]) -> dict[Node, int]:
    """The earliest stage for each node. The device has the even stages, and the CPU the odd ones."""
    stages: dict[Node, int] = {}
    bound: dict[Symbol, int] = {}
    last_effect = 0
    for node in graph.nodes:
        symbols = dims.symbols_in((node.types, node.checks, () if node.op.is_effect else node.op)) if bound else ()
        after = [*(stages[x.node] for x in node.inputs), *(bound.get(symbol, 0) for symbol in symbols)]
        stage = max(0, *after, last_effect * node.op.is_effect)
        stages[node] = stage = stage + (not isinstance(node.op, _EITHER_SIDE) and stage % 2 != (node in on_cpu))
        if node.op.is_effect:
            last_effect = stage
            bound.update(dict.fromkeys(node.op.binds, stage))
    return stages
