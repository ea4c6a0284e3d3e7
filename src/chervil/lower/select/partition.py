"""Gives the CPU what a GPU cannot run, in as few detours as the order of the work allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import groupby
from typing import ClassVar

from chervil.ir import build, dims, ops
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import FLOAT64, INT64
from chervil.ir.graph import Graph, Node, Op, TensorType, Value
from chervil.ir.host import Host
from chervil.ir.launch import RunKernel
from chervil.ir.plan import CpuFallback
from chervil.ir.target import GpuTarget

_SOURCES = (ops.Constant, ops.Sizes, ops.Iota)  # either side makes its own
_MOVES = (*ops.VIEWS, ops.Pad, ops.Concat, ops.Gather)
_LIGHT = (*_MOVES, ops.Elementwise, ops.Cast, ops.Bitcast)


@dataclass(frozen=True, eq=False)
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


def partition(graph: Graph, target: GpuTarget) -> tuple[Graph, tuple[CpuFallback, ...]]:
    reasons = {node: reason for node in graph.nodes if (reason := obstacle(node, target))}
    if not reasons and not any(node.op.regions for node in graph.effects):
        return graph, ()
    on_cpu = {*reasons, *_between(graph, set(reasons))}
    stages = turns(graph, on_cpu)
    values: dict[Value, Value] = {}
    effects: list[Node] = []
    fallbacks: list[CpuFallback] = []
    for stage, members in groupby(sorted(graph.nodes, key=stages.__getitem__), stages.__getitem__):
        nodes = list(members)
        if stage % 2:
            ready = dict.fromkeys(values[x] for node in nodes for x in node.inputs if x in values)
            effects.append(Node(ops.Keep(), (x for x in ready if not isinstance(x.op, _SOURCES)), ()))
            origin = dict.fromkeys(name for node in nodes if node in on_cpu for name in node.origin)
            fallbacks.append(
                CpuFallback(tuple(dict.fromkeys(reasons[x] for x in nodes if x in reasons)), tuple(origin))
            )
        for is_piece, run in groupby(nodes, lambda node: node in on_cpu and not isinstance(node.op, Host)):
            if is_piece:
                effects.append(_piece(graph, list(run), values))
                continue
            for node in run:
                regions = [partition(region, target) for region in node.op.regions]
                fallbacks += [fallback for _, inner in regions for fallback in inner]
                op = node.op.with_regions([region for region, _ in regions])
                kept = Node(op, [values[x] for x in node.inputs], node.origin) if node.inputs else node
                values.update(zip(node.outputs, kept.outputs))
                effects += [kept] * node.op.is_effect
    return replace(graph, outputs=tuple(values[x] for x in graph.outputs), effects=tuple(effects)), tuple(fallbacks)


def obstacle(node: Node, target: GpuTarget) -> str | None:
    """Why the device cannot run a node, if it cannot."""
    if isinstance(node.op, Host):
        return f"no kernel does {node.op.function!r}"
    if isinstance(node.op, RunKernel):
        from chervil.lower.schedules.simt.needs import Needs

        return Needs(node.op).obstacle(target)
    # Fusion can cut any other kernel down. This one also binds its result and the fault words.
    if isinstance(node.op, ops.Gather | ops.Scatter) and _stored_operands(node) + 2 > target.max_buffers:
        return f"the device binds only {target.max_buffers} buffers"
    moves = isinstance(node.op, (*_MOVES, *_SOURCES, ops.Input)) or node.op == ops.Elementwise("where")
    if target.has_float64 or moves or node.op.is_effect:
        return None
    return "the device has no float64" if any(x.dtype == FLOAT64 for x in (*node.inputs, node.output)) else None


def _stored_operands(node: Node) -> int:
    sources = {ops.under_views(x)[0] for x in node.inputs}
    return sum(
        not isinstance(x.op, ops.Iota) and not (isinstance(x.op, ops.Constant) and x.type.size == 1) for x in sources
    )


def _between(graph: Graph, on_cpu: set[Node]) -> set[Node]:
    """The light nodes on paths from the CPU back to it, which are not worth a visit to the device."""
    after: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, _LIGHT) and any(x.node in on_cpu or x.node in after for x in node.inputs):
            after.add(node)
    between: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in after and any(user in on_cpu or user in between for user in graph.users[node.output]):
            between.add(node)
    return between


def turns(graph: Graph, on_cpu: set[Node]) -> dict[Node, int]:
    """The earliest turn for each node. The device has the even turns, and the CPU the odd ones."""
    stages: dict[Node, int] = {}
    bound: dict[Symbol, int] = {}
    last_effect = 0
    for node in graph.nodes:
        symbols = _symbols((node.types, node.checks, () if node.op.is_effect else node.op)) if bound else ()
        after = [*(stages[x.node] for x in node.inputs), *(bound.get(symbol, 0) for symbol in symbols)]
        stage = max(0, *after, last_effect * node.op.is_effect)
        takes_no_turn = isinstance(node.op, (*_SOURCES, ops.Require, ops.ReadSize, ops.Keep))
        stages[node] = stage = stage + (not takes_no_turn and stage % 2 != (node in on_cpu))
        if node.op.is_effect:
            last_effect = stage
            bound.update(dict.fromkeys(node.op.binds, stage))
    return stages


def _piece(graph: Graph, nodes: Sequence[Node], values: dict[Value, Value]) -> Node:
    """The effect that runs these nodes on the CPU. Its results join `values`."""
    members, inner = set(nodes), dict[Value, Value]()
    operands: list[Value] = []
    parameters: list[Value] = []
    for node in nodes:
        for x in (x for x in node.inputs if x not in inner):
            if isinstance(x.op, _SOURCES):
                inner[x] = x
                continue
            shape = [n if isinstance(n, int) else Symbol(f"$$in{len(operands)}.{i}") for i, n in enumerate(x.shape)]
            operands.append(x)
            parameters.append(build.parameter("", x.dtype, shape))
            inner[x] = build.reshape(parameters[-1], x.shape)
        inner.update(zip(node.outputs, Node(node.op, [inner[x] for x in node.inputs], node.origin).outputs))
    outputs = set(graph.outputs)
    results = [x for node in nodes for x in node.outputs if x in outputs or not members.issuperset(graph.users[x])]
    symbols = tuple(dict.fromkeys(_symbols(tuple((x.op, x.type) for x in inner.values()))))
    symbols = tuple(x for x in symbols if not any(x in parameter.shape for parameter in parameters))
    sizes = [build.parameter("", INT64, ()) for _ in symbols]
    reads = tuple(Node(ops.ReadSize(symbol), [size], ()) for symbol, size in zip(symbols, sizes))
    kernels = (inner[node.output].node for node in nodes if node.op.is_effect)
    body = Graph((*sizes, *parameters), tuple(inner[x] for x in results), effects=(*reads, *kernels))
    origin = tuple(dict.fromkeys(name for node in nodes for name in node.origin))
    piece = Node(OnCpu(body, symbols), [values[x] for x in operands], origin)
    values.update(zip(results, piece.outputs))
    return piece


def _symbols(item: object) -> Iterator[Symbol]:
    """Those in an operator, a type or a tuple of them, each after those in its bound."""
    if isinstance(item, dims.Expr):
        for symbol in sorted(item.symbols, key=lambda symbol: symbol.key):
            yield from _symbols(symbol.high)
            yield symbol
    elif isinstance(item, tuple):
        for part in item:
            yield from _symbols(part)
    elif is_dataclass(item):
        yield from _symbols(tuple(getattr(item, field.name) for field in fields(item)))
