"""Gives a driver the largest subgraphs that a route takes. Each becomes one call in a graph for the CPU."""

from collections.abc import Sequence

from chervil.devices.openvx.builder import Declined, expect, is_constant
from chervil.devices.openvx.network import Piece
from chervil.devices.openvx.routes import Route, RuleMatch
from chervil.devices.openvx.steps import call_of
from chervil.formats.writing.layout import channels_first
from chervil.ir import build, control, dims, ops
from chervil.ir.dtypes import BOOL, FLOAT32
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.partition import fallback_of, partition
from chervil.ir.plan import CpuFallback
from chervil.ir.rewrite import Rewriter, extract_subgraph, map_regions, rebuild, with_inputs
from chervil.passes.patterns import Readers

# They compute nothing, so they are no CPU fallback.
_FREE = (ops.Reshape, ops.Require, ops.ReadSize, ops.Keep)


class Partition:
    """`graph` calls the `pieces`, and does the rest itself."""

    def __init__(self, graph: Graph, route: Route) -> None:
        self.pieces: list[Piece] = []
        self.fallbacks: list[CpuFallback] = []
        self._route = route
        self.graph = self._split(graph)

    def _split(self, graph: Graph) -> Graph:
        graph = _with_plain_weights(channels_first(self._route.restated(graph)))
        matches, reasons = _cover(graph, self._route)
        covered = {node for match in matches.values() for node in match.nodes}
        on_cpu = {node: reasons.get(node, "") for node in graph.nodes if node.inputs and node not in covered}
        rewriter = Rewriter()
        for part, _ in partition(graph, on_cpu.get):
            self._add_calls(graph, [matches[node] for node in part.nodes if node in matches], rewriter)
            left = [node for node in part.nodes if node not in covered]
            if working := {x: on_cpu[x] for x in left if x in on_cpu and not isinstance(x.op, _FREE)}:
                self.fallbacks.append(fallback_of(working))
            for node in left:
                rewriter.copy(node, map_regions(node.op, self._split))
        return rewriter.finish(graph)

    def _add_calls(self, graph: Graph, matches: Sequence[RuleMatch], rewriter: Rewriter) -> None:
        """One call of the driver for these matches. What is too large for a driver is halved."""
        if not matches:
            return
        exposed = set(extract_subgraph(graph, (node for match in matches for node in match.nodes)).outputs)
        results = [x for match in matches if (x := match.nodes[-1].output) in exposed]
        subgraph, operands = self._route.subgraph(matches, results)
        if self._route.fits(subgraph):
            op = call_of(subgraph, len(self.pieces), [x.type for x in results])
            rewriter.add(Node(op, rewriter.mapped(operands), tuple(subgraph.network.origin)), results)
            self.pieces.append(subgraph)
        else:
            del subgraph
            self._add_calls(graph, matches[: len(matches) // 2], rewriter)
            self._add_calls(graph, matches[len(matches) // 2 :], rewriter)


def whole(graph: Graph, route: Route) -> tuple[Piece, list[int]]:
    """A graph with one output as one OpenVX graph, and the position of each of that one's inputs. Raises Declined."""
    split = Partition(graph, route)
    expect(not split.fallbacks, "; ".join(reason for fallback in split.fallbacks for reason in fallback.reasons))
    expect(len(split.pieces) == 1, "it is not one OpenVX graph")
    (call,) = split.graph.effects
    expect(split.graph.outputs == call.outputs and set(call.inputs) <= set(graph.inputs), "vx_khr_nn has no reshape")
    return split.pieces[0], [graph.inputs.index(x) for x in call.inputs]


def _cover(graph: Graph, route: Route) -> tuple[dict[Node, RuleMatch], dict[Node, str]]:
    """The matches by their last nodes, and why other nodes have none."""
    readers = Readers(graph)
    matches: dict[Node, RuleMatch] = {}
    reasons: dict[Node, str] = {}
    covered: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.inputs and node not in covered:
            try:
                matches[node] = _match(node, route, readers)
                covered.update(matches[node].nodes)
            except Declined as declined:
                reasons[node] = str(declined)
    if route.is_fixed:
        _leave_epilogues(graph, matches, {node for node in reasons if not isinstance(node.op, _FREE)})
    return matches, reasons


def _leave_epilogues(graph: Graph, matches: dict[Node, RuleMatch], on_cpu: set[Node]) -> None:
    """Pointwise work on the CPU's results stays there. It joins the same kernel, and fewer values are rounded."""
    for node in graph.nodes:
        parts = matches[node].nodes if node in matches else ()
        sources = {x.node for part in parts for x in part.inputs if not is_constant(x)}.difference(parts)
        if parts and sources <= on_cpu and all(isinstance(x.op, ops.Elementwise | ops.Transpose) for x in parts):
            on_cpu.update(matches.pop(node).nodes)


def _match(node: Node, route: Route, readers: Readers) -> RuleMatch:
    expect(not isinstance(node.op, control.If | control.Loop), "OpenVX has no branch and no loop")
    expect(not node.op.is_effect, f"OpenVX has no {getattr(node.op, 'function', node.op.label)}")
    expect(_is_static(node), "OpenVX needs sizes that are known before the run")
    expect(all(x.type.size != 0 for x in (*node.inputs, node.output)), "OpenVX has no empty tensor")
    expect(not all(map(is_constant, node.inputs)), "OpenVX has no graph without an input")
    match = route.match(node, readers)
    expect(all(map(_is_static, match.nodes)), "OpenVX needs sizes that are known before the run")
    return match


def _is_static(node: Node) -> bool:
    sizes = [size for x in (*node.inputs, node.output) for size in x.shape]
    return not node.checks and not dims.symbols_of(*sizes, *getattr(node.op, "starts", ()))


def _with_plain_weights(graph: Graph) -> Graph:
    """The optimiser leaves quantised and repeated weights as they are stored. A driver needs them written out."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        may_vary = node.op.is_effect or isinstance(node.op, ops.Input | ops.Sizes | ops.Gather | ops.Scatter)
        if not may_vary and fixed.issuperset(x.node for x in node.inputs) and _is_static(node):
            fixed.add(node)

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node in fixed and node.inputs and node.output.dtype in (FLOAT32, BOOL):
            return build.constant(evaluate(Graph((), (with_inputs(node, inputs).output,)), [])[0])
        return None

    return rebuild(graph, visit)
