"""`while`, with the scans that JAX spells by it."""

from collections.abc import Mapping, Sequence

from chervil.formats.building import flow
from chervil.formats.building.common import flipped, full, reshape_axis
from chervil.formats.building.region import Region
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Graph, Value

_MAX_UNROLLED = 64


@frozen
class _Scan:
    """A loop from 0 to `trips` that writes one row of each stack an iteration. `stacks` maps position to step."""

    trips: Dim
    stacks: Mapping[int, int]
    has_layers: bool  # whether each iteration multiplies by weights of its own


@operator("while")
def while_(call: HloCall, *operands: Value) -> Sequence[Value]:
    test, body = call.operation.regions
    # StableHLO carries all that the body reads. Loop invariants stay outside, where constants and sizes fold.
    changing = [i for i, (before, after) in enumerate(zip(body.arguments, body.results)) if before is not after]
    scan = _as_scan(call, operands, changing)
    stacks = scan.stacks if scan else {}
    carried = [i for i in changing if i not in stacks]

    def iteration(inside: HloCall, values: Sequence[Value]) -> list[Value]:
        """(condition, *carried, *rows of the stacks)"""
        given = dict(zip(carried, values)) | {i: full(operands[i].shape, 0, operands[i].dtype) for i in stacks}
        results = inside.run(body, _arguments(call, inside.region, operands, given))
        rows = [reshape_axis(results[i].node.inputs[1], 0) for i in stacks]
        return [*inside.run(test, results), *(results[i] for i in carried), *rows]

    values = [operands[i] for i in carried]
    if scan and scan.has_layers and isinstance(scan.trips, int) and scan.trips <= _MAX_UNROLLED:
        history = []  # unrolled, each layer's weights are a constant that is packed once
        for _ in range(scan.trips):
            _, *results = iteration(call, values)
            values = results[: len(carried)]
            history.append([build.reshape(row, (1, *row.shape)) for row in results[len(carried) :]])
        values += [build.concat(rows, 0) for rows in zip(*history)]
    else:
        (going,) = call.run(test, operands)
        values = flow.loop(call.region, going, values, lambda inner, own: iteration(call.inside(inner), own))
    found = dict(zip([*carried, *stacks], values))
    for i, step in stacks.items():
        stack = build.reshape(found[i], operands[i].shape)
        found[i] = stack if step > 0 else flipped(stack, 0)
    return [found.get(i, x) for i, x in enumerate(operands)]


def _arguments(call: HloCall, region: Region, operands: Sequence[Value], given: Mapping[int, Value]) -> list[Value]:
    return [given.get(i) or region.reach(x, call.region) for i, x in enumerate(operands)]


def _known(region: Region, x: Value) -> Dim | None:
    """The one element of an integer tensor."""
    found = region.folder.symbolic(x) if dtypes.is_integer(x.dtype) and x.type.size == 1 else None
    return None if found is None else found.item()


def _as_scan(call: HloCall, operands: Sequence[Value], changing: Sequence[int]) -> _Scan | None:
    """Found by a trial iteration in which the counter is a symbol."""
    test, body = call.operation.regions
    comparison = test.producer(test.results[0])
    if not comparison or comparison.attributes.get("comparison_direction") != "LT":
        return None
    counter = next((i for i in changing if test.arguments[i] is comparison.operands[0]), None)
    if counter is None or _known(call.region, operands[counter]) != 0:
        return None
    trial = Region(call.region)
    given = {i: build.parameter("", operands[i].dtype, operands[i].shape) for i in changing}
    (going,) = call.inside(trial).run(test, _arguments(call, trial, operands, given))
    trips = _known(trial, going.node.inputs[1]) if going.op == ops.Elementwise("lt") else None
    if trips is None or not call.region.usually(1, trips) or dims.at_most(trips, 1):
        return None
    number = Symbol(call.region.fresh("pass").name, 0, trips - 1)
    given[counter] = build.scalar(number, operands[counter].dtype)
    results = call.inside(trial).run(body, _arguments(call, trial, operands, given))
    if _known(trial, results[counter]) != number + 1 or any(results[i].type != given[i].type for i in changing):
        return None
    graph = Graph((), tuple(results), effects=tuple(trial.effects))

    def step_of(i: int) -> int | None:
        node = results[i].node
        if node.op != ops.Scatter(None) or len(node.inputs) != 3 or given[i] in (*node.inputs[1:], *results):
            return None
        is_read = graph.users.get(given[i]) != [node] or graph.users[results[i]]
        is_alone = not is_read and results.count(results[i]) == 1
        is_whole = node.inputs[1].shape == (1, *given[i].shape[1:]) and given[i].shape[0] == trips
        row = _known(trial, node.inputs[2]) if is_alone and is_whole else None
        return 1 if row == number else -1 if row == trips - 1 - number else None

    layers = (node for node in graph.nodes if isinstance(node.op, ops.MatMul | ops.Conv))
    has_layers = any(_is_sliced_by(node.inputs[1], number) for node in layers)
    return _Scan(trips, {i: step for i in changing if (step := step_of(i))}, has_layers)


def _is_sliced_by(x: Value, number: Symbol) -> bool:
    while isinstance(x.op, (*ops.VIEWS, ops.Cast)):
        if isinstance(x.op, ops.Slice) and number in dims.symbols_of(*x.op.starts):
            return True
        x = x.node.inputs[0]
    return False
