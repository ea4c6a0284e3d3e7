"""Makes a graph report on the values inside it, for calibration."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.control import If, Loop
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild

_REDUCTIONS: Sequence[ops.Reduction] = ("min", "max", "add")

# For a graph or a region: given a node and its new operands, the float32 values to watch, with names and channel axes.
Watcher: TypeAlias = Callable[[Graph], Callable[[Node, tuple[Value, ...]], Iterable[tuple[str, Value, int]]]]


@frozen
class _Statistic:
    """Two rows with a column for each channel, and the function that joins those of several runs of the layer."""

    function: ops.Reduction
    layer: str
    rows: Value


def with_statistics(graph: Graph, watcher: Watcher) -> Graph:
    """More outputs, about each watched value.

    "max NAME ..." has its minima, negated, and its maxima. "add NAME ..." has its sums and their lengths.
    """
    graph, found = _observed(graph, watcher)
    names = [f"output {n}" for n in range(len(graph.outputs))]
    names += [f"{x.function} {x.layer} {n}" for n, x in enumerate(found)]
    return replace(graph, outputs=(*graph.outputs, *(x.rows for x in found)), output_names=tuple(names))


def _observed(graph: Graph, watcher: Watcher) -> tuple[Graph, list[_Statistic]]:
    watched = watcher(graph)
    found: list[_Statistic] = []

    def visit(node: Node, inputs: tuple[Value, ...]) -> Node | None:
        found.extend(x for each in watched(node, inputs) for x in _statistics(*each))
        if not isinstance(node.op, If | Loop):
            return None
        regions = [_observed(region, watcher) for region in node.op.regions]
        inner = [x for _, own in regions for x in own]
        op = node.op.with_regions([_with_statistic_outputs(region, own, inner) for region, own in regions])
        if isinstance(op, If):
            op = replace(op, results=(*op.results, *(x.rows.type for x in inner)))
        new = Node(op, inputs)
        for x, result in zip(inner, new.outputs[len(node.types) :]):
            over_trips = build.reduce(x.function, result, range(result.rank - 2))
            found.append(replace(x, rows=build.reshape(over_trips, x.rows.shape)))
        return new

    return rebuild(graph, visit), found


def _statistics(name: str, x: Value, channel_axis: int) -> list[_Statistic]:
    others = [axis for axis in range(x.rank) if axis != channel_axis]
    row = (1, x.shape[channel_axis])
    low, high, total = (build.reshape(build.reduce(function, x, others), row) for function in _REDUCTIONS)
    length = build.broadcast(build.scalar(dims.product(x.shape[axis] for axis in others), FLOAT32), row)
    return [
        _Statistic("max", name, build.concat([build.elementwise("neg", low), high], 0)),
        _Statistic("add", name, build.concat([total, length], 0)),
    ]


def _with_statistic_outputs(region: Graph, own: Sequence[_Statistic], wanted: Sequence[_Statistic]) -> Graph:
    """For the other branch's layers, a branch returns the reduction's identity."""
    identities = {x: build.constant(dtypes.identity_of(x.function, FLOAT32), FLOAT32) for x in wanted if x not in own}
    more = (build.broadcast(identities[x], x.rows.shape) if x in identities else x.rows for x in wanted)
    return replace(region, outputs=(*region.outputs, *more), output_names=())
