"""Finds the loops whose trip count follows from sizes alone."""

from collections.abc import Iterator

from chervil.formats.graph import Resizer
from chervil.formats.writing.functions import array_of
from chervil.ir import control, dims, dtypes, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Graph, Node, Value

_WIDE = (dtypes.INT32, dtypes.INT64)  # no counter wraps in these


def trip_count(node: Node) -> Dim | None:
    """For a loop that goes on while counters, which step upward, are below sizes."""
    assert isinstance(node.op, control.Loop)
    ranges = [_range_of(node, node.op, test) for test in _conjuncts(node.op.body.outputs[0])]
    if not ranges or None in ranges:
        return None
    count = dims.minimum(*(dims.ceildiv(limit - start, step) for start, limit, step in filter(None, ranges)))
    # The first iteration depends on a condition of its own, which is nearly always the same test.
    first = [_size(x) for x in _conjuncts(node.inputs[0])]
    if {*first, 1} == {1, *(dims.less(start, limit) for start, limit, _ in filter(None, ranges))}:
        return dims.maximum(count, 0)
    return None if None in first else dims.product(x or 0 for x in first) * dims.maximum(count, 1)


def with_counted_trips(graph: Graph) -> Graph:
    """The graph with the count of each such loop in the place of its symbol, so that its stacks have known sizes."""
    while counts := next(_counts(graph), None):  # one at a time, as a count may be in terms of another
        graph = Resizer(counts).graph(graph, graph.inputs)
    return graph


def is_counted(node: Node) -> bool:
    """After `with_counted_trips`."""
    return isinstance(node.op, control.Loop) and trip_count(node) == node.op.trips


def _counts(graph: Graph) -> Iterator[dict[Symbol, Dim]]:
    for node in graph.effects:
        if isinstance(node.op, control.Loop) and (count := trip_count(node)) is not None and count != node.op.trips:
            yield {node.op.trips: count}
        for region in node.op.regions:
            yield from _counts(region)


def _conjuncts(x: Value) -> list[Value]:
    if x.op == ops.Elementwise("and"):
        return [y for operand in x.node.inputs for y in _conjuncts(operand)]
    return [] if _size(x) == 1 else [x]


def _range_of(node: Node, loop: control.Loop, test: Value) -> tuple[Dim, Dim, int] | None:
    """The start, the limit and the step, for the test `counter + step < limit`."""
    if test.op != ops.Elementwise("lt"):
        return None
    following, limit = test.node.inputs[0], _size(test.node.inputs[1])
    inner = {*loop.free, *(symbol for effect in loop.body.effects for symbol in effect.op.binds)}
    if limit is None or dims.symbols_of(limit) & inner or following.op != ops.Elementwise("add"):
        return None
    for counter, result, initial in zip(loop.body.inputs[: loop.carried], loop.body.outputs[1:], node.inputs[1:]):
        others = [_size(x) for x in following.node.inputs if x != counter]
        start, step = _size(initial), others[0] if len(others) == 1 else None
        if result == following and counter.dtype in _WIDE and start is not None and isinstance(step, int) and step > 0:
            return start, limit, step
    return None


def _size(x: Value) -> Dim | None:
    """A scalar integer or bool, if it follows from sizes."""
    if isinstance(x.op, ops.Sizes):
        return x.op.elements[0]
    if (known := array_of(x)) is not None:
        return int(known.item()) if known.dtype.kind in "biu" else None
    if x.op not in (ops.Elementwise("lt"), *map(ops.Cast, (*_WIDE, dtypes.BOOL))):
        return None
    operands = [size for y in x.node.inputs if (size := _size(y)) is not None]
    if len(operands) < len(x.node.inputs):
        return None
    if isinstance(x.op, ops.Elementwise):
        return dims.less(*operands)
    return operands[0] if x.dtype != dtypes.BOOL else 1 - dims.equal(operands[0], 0)
