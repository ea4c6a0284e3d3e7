"""Branches that are decided before any run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from chervil.ir import build, control, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph, Node, Value, originating
from chervil.ir.rewrite import Rewriter
from chervil.passes.engine import Origin


def inline_branches(graph: Graph, fired: Callable[[Origin], None]) -> Graph:
    """An `If` on a constant condition is the branch that it takes."""
    bound = Counter(symbol for node in graph.all_nodes() for symbol in node.op.binds)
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
    rewriter = Rewriter()
    for node in graph.nodes:
        if node not in taken:
            rewriter.copy(node)
            continue
        with originating(*node.origin):
            results = rewriter.inline(taken[node], rewriter.mapped(node.inputs[1:]))
            rewriter.effects += _bindings(node, results)
            rewriter.values.update((old, build.reshape(new, old.shape)) for old, new in zip(node.outputs, results))
    return rewriter.finish(graph)


def _bindings(node: Node, results: Sequence[Value]) -> Iterator[Node]:
    """A `ReadSize` for each symbol that the inlined `If` bound."""
    for declared, actual in control.bindings(node.types, control.types_of(results)):
        if isinstance(declared, Symbol) and declared in node.op.binds:
            yield Node(ops.ReadSize(declared), [build.sizes([actual], ())])
