"""Makes a state that grows by concatenation, such as a KV cache, grow in place."""

from collections.abc import Mapping
from typing import TypeAlias

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Check, Graph, Node, Value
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
    olds: dict[int, Value] = {}  # each input as its concatenation reads it
    required = {check for node in graph.effects if isinstance(node.op, ops.Require) for check in node.checks}
    for name, y in zip(graph.output_names, graph.outputs):
        if name in pairs and isinstance(y.op, ops.Concat) and y.dtype != dtypes.OBJECT:
            position, axis = positions[pairs[name]], y.op.axis
            x = graph.inputs[position]
            old, *new = y.node.inputs
            # The capacity is reserved before the run, so the new length cannot come from data.
            if new and dims.symbols_of(y.shape[axis]) <= known and _is_input(old, x, axis, required):
                groups.setdefault((x.shape[axis], y.shape[axis]), []).append((position, axis))
                grown[name], olds[position] = y.node, old

    inputs, views, caches = list(graph.inputs), {}, {}
    names, taken = list(positions), {symbol.name for symbol in known}
    for number, ((before, _), members) in enumerate(groups.items()):
        label = f"$room{number}"
        while label in taken:
            label += "'"
        inputs.append(build.parameter(label, dtypes.BOOL, (before, 0)))
        for position, axis in members:
            x, old = graph.inputs[position], olds[position]
            shapes = [(*shape[:axis], Symbol(label), *shape[axis + 1 :]) for shape in (x.shape, old.shape)]
            inputs[position] = build.parameter(names[position], x.dtype, shapes[0])
            caches[old] = build.reshape(inputs[position], shapes[1])
            views[x.node] = build.slice_axis(inputs[position], axis, 0, before)
            views[old.node] = build.slice_axis(caches[old], axis, 0, before)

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


def _is_input(value: Value, x: Value, axis: int, required: set[Check]) -> bool:
    """Whether `value` is `x`, perhaps reshaped to sizes that the graph requires it to have, such as a head's."""
    if not isinstance(value.op, ops.Reshape) or value.node.inputs[0] != x:
        return value == x
    if value.rank != x.rank or value.shape[axis] != x.shape[axis]:
        return False
    return all(own == size or Check(own, "equals", size) in required for own, size in zip(x.shape, value.shape))
