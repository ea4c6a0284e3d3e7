"""Branches that are decided before any run."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from chervil.ir import build, control, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph, Node, Value, originating
from chervil.ir.rewrite import with_inputs
from chervil.passes.engine import Origin


def inline_branches(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """An `If` on a constant condition is the branch that it takes."""
    bound = Counter(_bound_symbols(graph))
    taken: dict[Node, Graph] = {}
    for node in graph.effects:
        if isinstance(node.op, control.If) and isinstance(condition := node.inputs[0].op, ops.Constant):
            branch = node.op.regions[not condition.array]
            # The branch's symbols join the graph's own, so they must be its alone.
            if all(bound[symbol] == 1 for effect in branch.effects for symbol in effect.op.binds):
                taken[node] = branch
                fired(node.origin)
    if not taken:
        return graph
    effects: list[Node] = []
    outputs = _copied(graph, graph.inputs, taken, effects)
    return replace(graph, outputs=tuple(outputs), effects=tuple(effects))


def _copied(graph: Graph, inputs: Sequence[Value], taken: Mapping[Node, Graph], effects: list[Node]) -> list[Value]:
    """The outputs of a graph on other inputs. Its effects are appended to `effects`."""
    values = dict(zip(graph.inputs, inputs))
    for node in graph.nodes[len(graph.inputs) :]:
        operands = tuple(values[x] for x in node.inputs)
        if node in taken:
            with originating(*node.origin):
                results = _copied(taken[node], operands[1:], {}, effects)
                effects += _bindings(node, results)
                values.update((old, build.reshape(new, old.shape)) for old, new in zip(node.outputs, results))
        else:
            # An effect is made anew, since two calls of one region are two effects.
            copy = Node(node.op, operands, node.origin) if node.op.is_effect else with_inputs(node, operands)
            values.update(zip(node.outputs, copy.outputs))
            effects += [copy] * node.op.is_effect
    return [values[x] for x in graph.outputs]


def _bound_symbols(graph: Graph) -> Iterator[Symbol]:
    for node in graph.effects:
        yield from node.op.binds
        for region in node.op.regions:
            yield from _bound_symbols(region)


def _bindings(node: Node, results: Sequence[Value]) -> Iterator[Node]:
    """What gives the symbols that an `If` bound their values."""
    for declared, actual in control.bindings(node.types, control.types_of(results)):
        if isinstance(declared, Symbol) and declared in node.op.binds:
            yield Node(ops.ReadSize(declared), [build.sizes([actual], ())])
