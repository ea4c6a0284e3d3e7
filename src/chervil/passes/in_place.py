"""Makes a state that grows by concatenation, such as a KV cache, grow in place."""

from collections.abc import Mapping
from typing import TypeAlias

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild
from chervil.passes.checks import keep_checks

# Caches that grow alike: their length after the run, and each one's position among the inputs and its axis.
KvCacheGroup: TypeAlias = tuple[Dim, list[tuple[int, int]]]


def grow_in_place(graph: Graph, pairs: Mapping[str, str]) -> tuple[Graph, list[KvCacheGroup]]:
    """For each pair of an output and an input with output = concat(input, ...), append to the input instead.

    That output goes, and that input becomes a cache with spare capacity along the axis. The caches of a group have the
    same capacity, and each group adds an input of the shape [length before the run, 0].
    """
    positions = {x.op.name: position for position, x in enumerate(graph.inputs) if isinstance(x.op, ops.Input)}
    known = dims.symbols_of(*(size for x in graph.inputs for size in x.shape))
    groups: dict[tuple[Dim, Dim], list[tuple[int, int]]] = {}
    grown: dict[str, Node] = {}
    for name, y in zip(graph.output_names, graph.outputs):
        if name in pairs and isinstance(y.op, ops.Concat) and y.dtype != dtypes.OBJECT:
            position, axis = positions[pairs[name]], y.op.axis
            x = graph.inputs[position]
            # The capacity is reserved before the run, so the new length cannot come from data.
            if y.node.inputs[0] == x and len(y.node.inputs) > 1 and dims.symbols_of(y.shape[axis]) <= known:
                groups.setdefault((x.shape[axis], y.shape[axis]), []).append((position, axis))
                grown[name] = y.node

    inputs, views, caches = list(graph.inputs), {}, {}
    names, taken = list(positions), {symbol.name for symbol in known}
    for number, ((before, _), members) in enumerate(groups.items()):
        label = f"$room{number}"
        while label in taken:
            label += "'"
        inputs.append(build.parameter(label, dtypes.BOOL, (before, 0)))
        for position, axis in members:
            x = graph.inputs[position]
            shape = (*x.shape[:axis], Symbol(label), *x.shape[axis + 1 :])
            caches[x] = inputs[position] = build.parameter(names[position], x.dtype, shape)
            views[x.node] = build.slice_axis(caches[x], axis, 0, before)

    concats, appends = set(grown.values()), []

    def visit(node: Node, operands: tuple[Value, ...]) -> Value | None:
        if node not in concats:
            return views.get(node)
        assert isinstance(node.op, ops.Concat)
        axis, old = node.op.axis, node.inputs[0]
        appends.append(build.apply(ops.Append(axis, old.shape[axis]), caches[old], build.concat(operands[1:], axis)))
        return build.slice_axis(appends[-1], axis, 0, node.output.shape[axis])

    if not grown:
        return graph, []
    body = rebuild(graph, visit)
    kept = [(name, y) for name, y in zip(body.output_names, body.outputs) if name not in grown]
    effects = (*body.effects, Node(ops.Keep(), appends))
    result = Graph(tuple(inputs), tuple(y for _, y in kept), tuple(name for name, _ in kept), effects)
    return keep_checks(graph, result), [(after, members) for (_, after), members in groups.items()]
