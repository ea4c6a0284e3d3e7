"""Cuts a graph into the subgraphs that XLA compiles, at the steps that it cannot take.

XLA needs every size beforehand. So Python reads each size that comes from data, and takes the branches and loops whose
sizes or trip counts do; the next subgraph is then compiled for what it found.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from chervil.devices.xla.faults import Site, watching_indices
from chervil.forking import cached_property
from chervil.formats.graph import Resizer
from chervil.formats.stablehlo.writing.elements import is_decisive_division
from chervil.formats.stablehlo.writing.module import module_text
from chervil.formats.stablehlo.writing.operators import is_expressible
from chervil.formats.writing.expansions import computed_as, conv_by_taps
from chervil.formats.writing.loops import is_counted
from chervil.frozen import frozen
from chervil.ir import build, control, dims, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.host import Host
from chervil.ir.partition import partition
from chervil.ir.rewrite import Subgraph, rebuild

# A program cannot be interrupted, so Python takes a longer loop.
_MAX_TRIPS = 1 << 16


@frozen
class StableHloModule:
    """A StableHLO module. It takes a subgraph's inputs and then `weights`. If it has `sites`, a last result tells which
    of them met an index out of range.
    """

    text: str
    weights: Sequence[Array]
    sites: Sequence[Site]


class Piece(Subgraph):
    @cached_property
    def requirements(self) -> list[Node]:
        checks = dict.fromkeys(check for node in self.nodes for check in node.checks)
        return [Node(ops.Require(check), ()) for check in checks]

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        seeing = Resizer({})
        seeing(self._graph)
        return tuple(seeing.sizes)

    def source(self, sizes: Mapping[Symbol, int]) -> StableHloModule:
        graph, sites = watching_indices(_restated(Resizer(sizes)(self._graph)))
        weights: list[Array] = []
        return StableHloModule(module_text(_with_only_control_flow(graph), weights), weights, sites)

    @cached_property
    def _graph(self) -> Graph:
        parameters = [build.parameter(f"input_{n}", x.dtype, x.shape) for n, x in enumerate(self.inputs)]
        return _with_only_control_flow(self.to_graph(parameters))


def _with_only_control_flow(graph: Graph) -> Graph:
    """Of its effects. Python makes the checks, and XLA computes a host function only where it is read."""
    return replace(graph, effects=tuple(node for node in graph.effects if node.op.regions))


def cut(graph: Graph) -> Iterator[Piece | Node]:
    on_cpu = {node: fallback_reason(node) or "" for node in graph.nodes if not _suits_xla(node)}
    for part, fallback in partition(graph, on_cpu.get, reorder=False):
        yield from part.nodes if fallback else [Piece(part.nodes, part.inputs, part.outputs)]


def fallback_reason(node: Node) -> str | None:
    """Why NumPy computes this node, if it does."""
    if node.op.regions or isinstance(node.op, ops.Input | ops.Constant):
        return None
    if isinstance(node.op, Host) and not is_expressible(node):
        return f"the host function {node.op.function}"
    lacking = next((x.dtype for x in (*node.inputs, *node.outputs) if not has_type(x.dtype)), None)
    return None if lacking is None else "strings" if lacking == dtypes.OBJECT else f"the type {lacking.name}"


def has_type(dtype: dtypes.DType) -> bool:
    return dtype != dtypes.OBJECT and not dtypes.name_of(dtype).startswith("float6_")


def _suits_xla(node: Node) -> bool:
    if not node.op.regions:
        return not node.op.binds and fallback_reason(node) is None
    if isinstance(node.op, control.Loop):
        if node.op.free or not is_counted(node) or not dims.at_most(node.op.trips, _MAX_TRIPS):
            return False
    elif node.op.binds:
        return False
    inside = [x for region in node.op.regions for x in region.nodes]
    return all(_suits_xla(x) and not x.checks and all(has_type(y.dtype) for y in x.types) for x in inside)


def _restated(graph: Graph) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if isinstance(node.op, ops.Conv) and dtypes.is_integer(node.output.dtype):
            return conv_by_taps(node.op, *inputs)  # XLA has none on a GPU, and a slow one on the CPU
        if is_decisive_division(graph, node) and node.output.dtype == dtypes.FLOAT32:
            return computed_as(Node(node.op, inputs), dtypes.FLOAT64)  # on a GPU, its float32 division is approximate
        return None

    return rebuild(graph, visit, regions=_restated)
