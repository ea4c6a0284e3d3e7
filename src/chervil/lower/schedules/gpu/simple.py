"""Schedules in which workers have nothing to say to each other: maps, running sums and scatter."""

from collections.abc import Iterator
from dataclasses import dataclass

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Shape
from chervil.ir.dtypes import INT32
from chervil.ir.graph import TensorType, Value
from chervil.lower.codegen import data_movement, functions
from chervil.lower.codegen.builder import flatten, unflatten
from chervil.lower.schedules.context import Body, Scheduled, replaced
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import Context, Rounds


@dataclass(frozen=True)
class LastUpdate(ops.Scatter):
    """For a scatter's indices: at each place, 1 plus the row-major number of the last that names it, or else 0."""

    places: Shape

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(INT32, self.places)

    def checks(self, *inputs: TensorType) -> tuple[()]:
        return ()


def replacing(x: Value, updates: Value, *indices: Value) -> Value:
    """A scatter that replaces elements, as a gather: updates race only to name a winner, and the last always wins."""
    places, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    winners = build.apply(LastUpdate(None, places), *indices)
    rows = build.reshape(updates, (dims.product(updates.shape[: updates.rank - len(rest)]), *rest))
    found = build.gather(build.pad(rows, [(1, 0)] + [(0, 0)] * len(rest)), [winners])
    return build.where(build.equal(build.reshape(winners, places + (1,) * len(rest)), 0), x, found)


def elementwise(context: Context) -> Iterator[Scheduled]:
    yield spread(context, *data_movement.copy(context.group.root))


def concat(context: Context) -> Iterator[Scheduled]:
    return (spread(context, shape, body) for shape, body in data_movement.concat(context.anchor))


def last_update(context: Context) -> Iterator[Scheduled]:
    node, shape = context.anchor, ops.lined_up(*(x.shape for x in context.anchor.inputs))
    places = node.output.shape
    yield spread(context, places, lambda e, index, mask: e.write(index, e.builder.constant(0, INT32), mask))
    e, b = context.start(1)
    with grid.one_each(b, shape) as index:
        found, valid = e.looked_up(node, places, [e.lined_up(x, index) for x in node.inputs], None)
        with b.when(valid):
            b.atomic_max(e.memory(node.output), flatten(found, places), b.index(b.global_thread + 1))
    yield Scheduled(e, grid.groups_for(b, shape))


def scatter(context: Context) -> Iterator[Scheduled]:
    """Updates to one element have an order, so a worker takes one element of each update, through all of them."""
    x, updates, *indices = context.anchor.inputs
    yield spread(context, *data_movement.copy(x))
    rank = max(index.rank for index in indices)
    e, b = context.start(1)
    rounds, tasks = Rounds(context, dims.product(updates.shape[:rank])), grid.groups_for(b, updates.shape[rank:])
    with grid.one_each(b, updates.shape[rank:]) as rest, rounds.loop(e, b, [], tasks) as number:
        data_movement.update(e, context.anchor, [*b.unflatten(number, updates.shape[:rank]), *rest])
    yield Scheduled(e, tasks, rounds=rounds.count)


def cumulative(context: Context) -> Iterator[Scheduled]:
    op, (x,) = context.anchor.op, context.anchor.inputs
    assert isinstance(op, ops.Cumulative)
    dtype, lines = dtypes.compute_type(x.dtype), tuple(replaced(x.shape, op.axis, 1))
    e, b = context.start(1)
    rounds, tasks = Rounds(context, x.shape[op.axis]), grid.groups_for(b, lines)
    with grid.one_each(b, lines) as index:
        total = b.variable(b.constant(dtypes.identity_of(op.function, dtype), dtype))
        with rounds.loop(e, b, [total], tasks) as position:
            here = replaced(index, op.axis, position)
            total.set(functions.elementwise(op.function, total.get(), e.at(x, here)))
            e.finish(here, total.get())
    yield Scheduled(e, tasks, rounds=rounds.count)


def spread(context: Context, shape: Shape, body: Body) -> Scheduled:
    """Gives each worker an element of `shape`, or a vector along as many of its last axes as lie evenly."""
    split, contiguous = context.last_run(shape, body)
    length = dims.product(shape[split:])
    e, b = context.start(grid.lanes_for(context.target.tuning, length) if contiguous else 1)
    places = (*shape[:split], dims.ceildiv(length, b.lanes))
    with grid.one_each(b, places) as (*outer, number):
        for position, mask in grid.vector_at(b, number * b.lanes, length):
            body(e, [*outer, *unflatten(position, shape[split:])], mask)
    return Scheduled(e, grid.groups_for(b, places))
