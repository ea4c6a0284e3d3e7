"""Gives a driver the largest subgraphs that a route takes. Each becomes one call in a graph for the CPU."""

from collections.abc import Mapping, Sequence

from chervil.devices.openvx.builder import Declined, expect, is_constant
from chervil.devices.openvx.network import Piece
from chervil.devices.openvx.routes import Route, Tile
from chervil.devices.openvx.steps import call_of
from chervil.formats.writing.layout import channels_first
from chervil.ir import build, control, dims, ops
from chervil.ir.dtypes import BOOL, FLOAT32
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.partition import fallback_of, partition
from chervil.ir.plan import CpuFallback
from chervil.ir.rewrite import Rewriter, extract_subgraph, map_regions, rebuild, with_inputs
from chervil.passes.engine import count_readers

# They compute nothing, so they are no detour.
_FREE = (ops.Reshape, ops.Require, ops.ReadSize, ops.Keep)


class Partition:
    """`graph` calls the `pieces`, and does the rest itself."""

    def __init__(self, graph: Graph, route: Route) -> None:
        self.pieces: list[Piece] = []
        self.fallbacks: list[CpuFallback] = []
        self._route = route
        self.graph = self._split(graph)

    def _split(self, graph: Graph) -> Graph:
        graph = _with_plain_weights(channels_first(graph))
        tiles, reasons = _cover(graph, self._route)
        covered = {node for tile in tiles.values() for node in tile.nodes}
        rewriter = Rewriter()
        for part in partition(
            graph, lambda node: reasons.get(node, "") if node.inputs and node not in covered else None
        ):
            nodes = part.subgraph.nodes
            self._add_calls(graph, [tiles[node] for node in nodes if node in tiles], rewriter)
            left = [node for node in nodes if node not in covered]
            if working := {x: reasons.get(x, "") for x in left if x.inputs and not isinstance(x.op, _FREE)}:
                self.fallbacks.append(fallback_of(working))
            for node in left:
                rewriter.copy(node, map_regions(node.op, self._split))
        return rewriter.finish(graph)

    def _add_calls(self, graph: Graph, tiles: Sequence[Tile], rewriter: Rewriter) -> None:
        """One call of the driver for these tiles. What is too large for a driver is halved."""
        if not tiles:
            return
        exposed = set(extract_subgraph(graph, (node for tile in tiles for node in tile.nodes)).outputs)
        results = [x for tile in tiles if (x := tile.nodes[-1].output) in exposed]
        piece, operands = self._route.piece(tiles, results)
        if self._route.fits(piece):
            op = call_of(piece, len(self.pieces), [x.type for x in results])
            rewriter.add(Node(op, rewriter.mapped(operands), tuple(piece.network.origin)), results)
            self.pieces.append(piece)
        else:
            del piece
            self._add_calls(graph, tiles[: len(tiles) // 2], rewriter)
            self._add_calls(graph, tiles[len(tiles) // 2 :], rewriter)


def whole(graph: Graph, route: Route) -> tuple[Piece, list[int]]:
    """A graph with one output as one piece, and which input each of the piece's is. Raises Declined."""
    split = Partition(graph, route)
    expect(not split.fallbacks, "; ".join(reason for fallback in split.fallbacks for reason in fallback.reasons))
    expect(len(split.pieces) == 1, "it is not one OpenVX graph")
    (call,) = split.graph.effects
    expect(split.graph.outputs == call.outputs and set(call.inputs) <= set(graph.inputs), "vx_khr_nn has no reshape")
    return split.pieces[0], [graph.inputs.index(x) for x in call.inputs]


def _cover(graph: Graph, route: Route) -> tuple[dict[Node, Tile], dict[Node, str]]:
    """The tiles by their last nodes, and why other nodes have none."""
    readers = count_readers(graph)
    tiles: dict[Node, Tile] = {}
    reasons: dict[Node, str] = {}
    covered: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.inputs and node not in covered:
            try:
                tiles[node] = _tile(node, route, readers)
                covered.update(tiles[node].nodes)
            except Declined as declined:
                reasons[node] = str(declined)
    if route.is_fixed:
        _leave_epilogues(graph, tiles, {node for node in reasons if not isinstance(node.op, _FREE)})
    return tiles, reasons


def _leave_epilogues(graph: Graph, tiles: dict[Node, Tile], on_cpu: set[Node]) -> None:
    """Pointwise work on the CPU's results stays there. It joins the same kernel, and fewer values are rounded."""
    for node in graph.nodes:
        parts = tiles[node].nodes if node in tiles else ()
        sources = {x.node for part in parts for x in part.inputs if not is_constant(x)}.difference(parts)
        if parts and sources <= on_cpu and all(isinstance(x.op, ops.Elementwise | ops.Transpose) for x in parts):
            on_cpu.update(tiles.pop(node).nodes)


def _tile(node: Node, route: Route, readers: Mapping[Value, int]) -> Tile:
    expect(not isinstance(node.op, control.If | control.Loop), "OpenVX has no branch and no loop")
    expect(not node.op.is_effect, f"OpenVX has no {getattr(node.op, 'function', node.op.label)}")
    expect(_is_static(node), "OpenVX needs sizes that are known before the run")
    expect(all(x.type.size != 0 for x in (*node.inputs, node.output)), "OpenVX has no empty tensor")
    expect(not all(map(is_constant, node.inputs)), "OpenVX has no graph without an input")
    tile = route.tile(node, readers)
    expect(all(map(_is_static, tile.nodes)), "OpenVX needs sizes that are known before the run")
    return tile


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
