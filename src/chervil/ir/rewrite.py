"""Copies graphs with changes. Graphs are immutable, so every pass, lowering stage and partitioner is built on this."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from chervil.frozen import frozen
from chervil.ir import ops
from chervil.ir.graph import Graph, Node, Op, Value, originating, sorted_nodes

# Given a node and its new operands, returns its replacement, or None to keep its operator.
Visitor: TypeAlias = Callable[[Node, tuple[Value, ...]], Value | Node | None]


class Rewriter:
    """A copy in the making: what replaces each old value, and the new effects. Give it nodes in topological order."""

    def __init__(self, values: Iterable[tuple[Value, Value]] = ()) -> None:
        self.values = dict(values)
        self.effects: list[Node] = []

    def mapped(self, values: Iterable[Value]) -> tuple[Value, ...]:
        """A value that nothing replaces stands for itself."""
        return tuple([self.values.get(x, x) for x in values])

    def add(self, node: Node, replaces: Iterable[Value]) -> Node:
        self.values.update(zip(replaces, node.outputs))
        if node.op.is_effect:
            self.effects.append(node)
        return node

    def copy(self, node: Node, op: Op | None = None) -> Node:
        return self.add(with_inputs(node, self.mapped(node.inputs), op), node.outputs)

    def visit(self, nodes: Iterable[Node], visitor: Visitor) -> None:
        """The nodes that `visitor` makes get the origin of the node that they replace."""
        for node in nodes:
            inputs = self.mapped(node.inputs)
            with originating(*node.origin):
                result = visitor(node, inputs) or with_inputs(node, inputs)
            if isinstance(result, Value):
                self.values[node.output] = same_type(node.op.label, node.output, result)
            else:
                self.add(result, node.outputs)

    def inline(self, region: Graph, operands: Sequence[Value]) -> tuple[Value, ...]:
        """Copies a region's body in, and returns its outputs."""
        body = Rewriter(zip(region.inputs, operands))
        # An effect is made anew, since two calls of one region are two effects.
        body.visit(
            region.nodes[len(region.inputs) :],
            lambda node, inputs: Node(node.op, inputs) if node.op.is_effect else None,
        )
        self.effects += body.effects
        return body.mapped(region.outputs)

    def finish(self, graph: Graph) -> Graph:
        """`graph`, with the new outputs and effects."""
        return replace(graph, outputs=self.mapped(graph.outputs), effects=tuple(self.effects))


def rebuild(graph: Graph, visitor: Visitor, regions: Callable[[Graph], Graph] | None = None) -> Graph:
    """A copy with the visitor's replacements. `regions`, if given, takes the visitor's place for each inner graph."""

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Node | None:
        return Node(map_regions(node.op, regions), inputs) if regions and node.op.regions else visitor(node, inputs)

    rewriter = Rewriter()
    rewriter.visit(graph.nodes, visit)
    return rewriter.finish(graph)


def rebuild_value(value: Value, visitor: Visitor, skip: Container[Node]) -> Value:
    """Like `rebuild`, for the nodes that one value depends on, back to those in `skip`."""
    rewriter = Rewriter()
    rewriter.visit(sorted_nodes([value.node], skip), visitor)
    return rewriter.values.get(value, value)


@frozen(eq=False)
class Subgraph:
    """Some nodes of a graph in topological order, the values that they read, and those that the rest reads of them."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def to_graph(self, parameters: Sequence[Value], adapt: Callable[[Value, Value], Value] = lambda x, _: x) -> Graph:
        """With a parameter for each input. `adapt(parameter, input)` gives it the input's type, if it has another."""
        rewriter = Rewriter(zip(self.inputs, map(adapt, parameters, self.inputs)))
        for node in self.nodes:
            rewriter.copy(node)
        return rewriter.finish(Graph(tuple(parameters), self.outputs))


def extract_subgraph(graph: Graph, nodes: Iterable[Node], shared: tuple[type[Op], ...] = (ops.Constant,)) -> Subgraph:
    """The results of `shared` operators are not inputs: they belong to each subgraph that reads them."""
    members, kept = dict.fromkeys(nodes), set(graph.outputs)
    read = (x for node in members for x in node.inputs if x.node not in members and not isinstance(x.op, shared))
    made = (x for node in members for x in node.outputs if x in kept or any(y not in members for y in graph.users[x]))
    return Subgraph(tuple(members), tuple(dict.fromkeys(read)), tuple(made))


def map_regions(op: Op, function: Callable[[Graph], Graph]) -> Op:
    return op.with_regions([function(region) for region in op.regions]) if op.regions else op


def with_inputs(node: Node, inputs: tuple[Value, ...], op: Op | None = None) -> Node:
    """The node on other operands, and with another operator if one is given. It is itself if nothing changes."""
    if op is not None and op is not node.op:
        return Node(op, inputs, node.origin)
    return node if inputs == node.inputs else node.on(inputs)


def same_type(name: str, old: Value, new: Value) -> Value:
    if new.type != old.type:
        raise AssertionError(f"{name} replaced {old.type} by {new.type}")
    return new
