"""Moves what a target cannot run into regions that are lowered for its host."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import groupby
from typing import ClassVar

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Graph, Node, Op, TensorType, Value, origin_of
from chervil.ir.host import Host
from chervil.ir.partition import partition
from chervil.ir.plan import CpuFallback
from chervil.ir.rewrite import Rewriter, Subgraph, extract_subgraph, map_regions

_CHEAP = (*ops.MOVES, ops.Elementwise, ops.Cast, ops.Bitcast)


@frozen(eq=False)
class OnCpu(Op):
    """Runs a graph, which takes the symbols as int64 scalars and then the operands, with sizes of its own."""

    graph: Graph
    symbols: tuple[Symbol, ...]
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return tuple(x.type for x in self.graph.outputs)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.graph,)

    def with_regions(self, regions: Sequence[Graph]) -> Op:
        return replace(self, graph=regions[0])


def with_cpu_fallbacks(graph: Graph, unsupported: Callable[[Node], str | None], found: list[CpuFallback]) -> Graph:
    """A record of each fallback is appended to `found`."""
    reasons = {node: reason for node in graph.nodes if (reason := unsupported(node))}
    if not reasons and not graph.has_regions:
        return graph
    reasons = dict.fromkeys(_between_fallbacks(graph, reasons), "") | reasons
    rewriter = Rewriter()
    for part, fallback in partition(graph, reasons.get):
        if fallback:
            found.append(fallback)
            # The device finishes all that the fallback reads before it starts, so there is one transfer.
            ready = (x for x in part.inputs if not isinstance(x.op, ops.GENERATORS))
            rewriter.effects.append(Node(ops.Keep(), rewriter.mapped(ready), ()))
        # A Host operator is a step of its own in any plan.
        for is_region, run in groupby(part.nodes, lambda x: x in reasons and not isinstance(x.op, Host)):
            if is_region:
                subgraph = extract_subgraph(graph, run, shared=ops.GENERATORS)
                call = Node(_on_cpu(subgraph), rewriter.mapped(subgraph.inputs), origin_of(subgraph.nodes))
                rewriter.add(call, subgraph.outputs)
                continue
            for node in run:
                rewriter.copy(node, map_regions(node.op, lambda x: with_cpu_fallbacks(x, unsupported, found)))
    return rewriter.finish(graph)


def _between_fallbacks(graph: Graph, on_cpu: Container[Node]) -> set[Node]:
    """The cheap nodes on paths from the CPU back to it, which are not worth a transfer to the device."""
    after: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, _CHEAP) and any(x.node in on_cpu or x.node in after for x in node.inputs):
            after.add(node)
    between: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in after and any(user in on_cpu or user in between for user in graph.users[node.output]):
            between.add(node)
    return between


def _on_cpu(subgraph: Subgraph) -> OnCpu:
    parameters: list[Value] = []
    for position, x in enumerate(subgraph.inputs):
        shape = [n if isinstance(n, int) else Symbol(f"$$in{position}.{axis}") for axis, n in enumerate(x.shape)]
        parameters.append(build.parameter("", x.dtype, shape))
    body = subgraph.to_graph(parameters, lambda parameter, x: build.reshape(parameter, x.shape))
    inputs, values = set(subgraph.inputs), (x for node in subgraph.nodes for x in (*node.inputs, *node.outputs))
    symbols = tuple(dict.fromkeys(dims.symbols_in(tuple(x.type if x in inputs else (x.op, x.type) for x in values))))
    sizes = [build.parameter("", INT64, ()) for _ in symbols]
    reads = (Node(ops.ReadSize(symbol), [size], ()) for symbol, size in zip(symbols, sizes))
    return OnCpu(Graph((*sizes, *parameters), body.outputs, effects=(*reads, *body.effects)), symbols)
