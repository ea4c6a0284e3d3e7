"""Decides which values go to memory. Each of those gets a kernel, into which its other producers are fused.

An anchor is an operator with a loop nest of its own. A kernel has at most one, followed by an epilogue: operators
that take each of the anchor's elements while it is in a register. All other operators are functions of an index.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from chervil.ir import dtypes, ops
from chervil.ir.composites import AlongAxis, Dequantize
from chervil.ir.graph import Graph, Node, Value
from chervil.lower.select.draws import Uniform
from chervil.lower.select.sorting import Sort
from chervil.lower.select.suppression import Suppress
from chervil.lower.select.views import VIEWS, ReadsOnce, ReadsPadding, Stored, Words, is_upcast
from chervil.lower.size_estimates import estimate

_POINTWISE = (ops.Elementwise, ops.Cast, ops.Bitcast)
_FREE = (*VIEWS, ops.Pad, ops.Iota, ops.Sizes)  # cheaper to repeat than to store
_INDEXED = (*_POINTWISE, *_FREE, ops.Gather, Stored, Dequantize, Uniform)
# Anchors that read each element once, so that their producers can be fused in.
_READ_EACH_ONCE = (ops.Reduce, ops.Cumulative, ops.Concat, ops.Append, ops.Scatter, AlongAxis, Sort, ReadsOnce)
_WRITE_IN_PARTS = (ops.Concat, ops.Append, ops.Scatter, Suppress, ReadsOnce)  # so there is no epilogue
_MAX_DEPTH = 40
_MAX_EPILOGUE_LENGTH = 48


@dataclass
class Group:
    root: Value
    anchor: Node | None = None
    epilogue: list[Node] = field(default_factory=list)


@dataclass
class Fusion:
    groups: dict[Value, Group]  # by root
    aliases: dict[Value, Value]  # a reshape, and the value whose memory it shares
    in_memory: set[Value]


class _Demand(NamedTuple):
    """How a kernel reads a value. Two equal demands ask for the same elements at the same time."""

    root: Value
    through: Node | None = None  # the nearest reader that changes the index
    repeated: bool = False


def fuse(graph: Graph, max_reads: int | None = None) -> Fusion:
    """With `max_reads`, groups are cut until no kernel reads more buffers than that, if they can be."""
    kept: set[Value] = set()
    while True:
        fusion = _fuse(graph, kept)
        cuts = {x for group in fusion.groups.values() for x in _cuts(group, fusion, max_reads)} if max_reads else kept
        if cuts <= kept:
            return fusion
        kept |= cuts


def _cuts(group: Group, fusion: Fusion, max_reads: int) -> Iterator[Value]:
    """Values inside a group that go to memory, so that each part of it reads few enough."""
    reads: dict[Value, frozenset[Value]] = {}

    def visit(value: Value) -> Iterator[Value]:
        if value != group.root and value in fusion.in_memory:
            is_literal = isinstance(value.op, ops.Constant) and value.op.array.size == 1
            reads[value] = frozenset(() if is_literal else (value,))
            return
        operands = value.node.inputs
        for operand in operands:
            if operand not in reads:
                yield from visit(operand)
        if isinstance(value.op, ops.Concat):  # each part has a kernel of its own
            return
        while len(union := frozenset().union(*(reads[x] for x in operands))) > max_reads:
            widest = max(operands, key=lambda x: len(reads[x]))
            if len(reads[widest]) == 1:
                break
            reads[widest] = frozenset((widest,))
            yield widest
        reads[value] = union

    return visit(group.root)


def _fuse(graph: Graph, kept: set[Value]) -> Fusion:
    groups = _anchored_groups(graph, {*graph.outputs, *kept})
    owners = {node: group for group in groups.values() for node in (group.anchor, *group.epilogue)}
    # None asks for memory. Each demand comes with its distance from the kernel's root.
    demands: dict[Value, dict[_Demand | None, int]] = {value: {} for value in graph.users}
    outputs = set(graph.outputs)
    materialized = {*outputs, *kept, *(value for node in graph.effects for value in node.inputs)}
    fusion = Fusion(groups, {}, set())
    for node in reversed(graph.nodes):
        if node.op.is_effect or isinstance(node.op, ops.Input | ops.Constant):
            fusion.in_memory.update(node.outputs)
            continue
        value, wanted = node.output, demands[node.output]
        depth = max(wanted.values(), default=0) + 1
        demand: _Demand | None
        if node in owners:
            demand, depth = _Demand(owners[node].root), 0
        elif isinstance(node.op, Words) or (
            isinstance(node.op, ops.Reshape) and value in materialized and value not in outputs
        ):
            fusion.aliases[value], demand = node.inputs[0], None
            materialized.add(node.inputs[0])
        elif value in materialized or depth > _MAX_DEPTH or _must_store(node, list(wanted)):
            groups[value] = Group(value)
            demand, depth = _Demand(value), 0
        else:
            demand = next(iter(wanted)) if len(wanted) == 1 else None
        for operand in node.inputs:
            key = _operand_demand(node, operand, demand)
            demands[operand][key] = max(depth, demands[operand].get(key, 0))
    fusion.in_memory.update(groups, fusion.aliases)
    return fusion


def _must_store(node: Node, wanted: list[_Demand | None]) -> bool:
    is_scalar = isinstance(node.op, _POINTWISE) and all(size == 1 for size in node.output.shape)  # leaves every loop
    if is_scalar or isinstance(node.op, _FREE) or is_upcast(node.output):
        return None in wanted and not isinstance(node.op, VIEWS)
    return isinstance(node.op, Stored) or len(wanted) > 1 or wanted[0] is None or wanted[0].repeated


def _operand_demand(node: Node, operand: Value, demand: _Demand | None) -> _Demand | None:
    if demand is not None and isinstance(node.op, ReadsPadding):
        return _Demand(demand.root, node, repeated=True)
    if demand is None or not isinstance(node.op, _INDEXED + _READ_EACH_ONCE):
        return None
    if isinstance(node.op, (*_POINTWISE, Stored)) and operand.shape == node.output.shape:
        return demand
    grows = estimate(node.output.type.size) > 2 * estimate(operand.type.size)
    return _Demand(demand.root, node, demand.repeated or (grows and not isinstance(node.op, ops.Concat | ops.Pad)))


def _anchored_groups(graph: Graph, outputs: set[Value]) -> dict[Value, Group]:
    order = {node: position for position, node in enumerate(graph.nodes)}
    taken: set[Node] = set()
    groups = {}
    for node in reversed(graph.nodes):  # of two anchors that meet, the later one takes the sum
        if node.op.is_effect or isinstance(node.op, (*_INDEXED, Words, ops.Input, ops.Constant)):
            continue
        epilogue = [] if isinstance(node.op, _WRITE_IN_PARTS) else _epilogue(graph, node, order, taken, outputs)
        taken.update(epilogue)
        root = (epilogue[-1] if epilogue else node).output
        groups[root] = Group(root, node, epilogue)
    return groups


def pointwise_epilogue(graph: Graph, anchor: Node, order: dict[Node, int], taken: set[Node]) -> list[Node]:
    """The anchor's epilogue, up to its first view."""
    nodes = _epilogue(graph, anchor, order, taken, set(graph.outputs))
    return list(takewhile(lambda node: isinstance(node.op, _POINTWISE), nodes))


def _epilogue(graph: Graph, anchor: Node, order: dict[Node, int], taken: set[Node], outputs: set[Value]) -> list[Node]:
    """The longest run of readers after which only the last one's result is still needed."""
    run: list[Node] = []
    waiting: list[int] = []
    last, length, bytes_length = anchor, 0, 0
    while True:
        if not waiting:
            length = len(run)
            bytes_length = length if dtypes.is_code(last.output.dtype) else bytes_length
        users = graph.users[last.output]
        if last.output in outputs or isinstance(last.op, Stored) or len(run) + len(users) > _MAX_EPILOGUE_LENGTH:
            break
        for user in users:
            if order[user] not in waiting:
                heapq.heappush(waiting, order[user])
        alone = length == len(run) and len(waiting) == 1
        user = graph.nodes[heapq.heappop(waiting)]
        pointwise = isinstance(user.op, _POINTWISE) and user.output.shape == last.output.shape
        if user in taken and alone and bytes_length and _dequantizes(run[bytes_length:]):
            return run[:bytes_length]  # the later epilogue reads a quarter as much
        if user in taken or not (pointwise or (alone and _keeps_last_axis(user))):
            break
        run.append(last := user)
    return run[:length]


def _dequantizes(nodes: list[Node]) -> bool:
    return len(nodes) <= 4 and all(isinstance(x.op, ops.Cast) or x.op.label in ("sub", "mul") for x in nodes)


def _keeps_last_axis(node: Node) -> bool:
    """Whether elements that follow each other along the last axis still do so after this view."""
    if isinstance(node.op, ops.Transpose):
        return node.op.perm[-1] == len(node.op.perm) - 1
    return isinstance(node.op, ops.Reshape | Stored)
