"""Scatter, with the result that applying its updates in order would give."""

from collections.abc import Iterator, Sequence

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.dtypes import INT32
from chervil.ir.graph import TensorType, Value
from chervil.ir.strides import flatten
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen import data_movement, functions
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.elementwise import map_kernel
from chervil.lower.schedules.gpu.grid import GpuContext, Rounds
from chervil.lower.select import sorting

_MAX_SERIAL_UPDATES = 64


@frozen
class LastUpdate(ops.Scatter):
    """From a scatter's indices: for each destination, 1 plus the row-major number of its last update, or 0 for none."""

    destinations: dims.Shape

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(INT32, self.destinations)

    def checks(self, *inputs: TensorType) -> tuple[()]:
        return ()


def as_gather(x: Value, updates: Value, *indices: Value) -> Value:
    """A scatter that replaces elements: an atomic maximum finds the last update of each, and a gather fetches it."""
    destinations, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    last = build.apply(LastUpdate(None, destinations), *indices)
    rows = build.reshape(updates, (dims.product(updates.shape[: updates.rank - len(rest)]), *rest))
    found = build.gather(build.pad(rows, [(1, 0)] + [(0, 0)] * len(rest)), [last])
    return build.where(build.equal(build.reshape(last, destinations + (1,) * len(rest)), 0), x, found)


@frozen
class SortedScatter(ops.Scatter):
    """For matrices (x, updates), and a sorted row of each update's destination packed with its number."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def checks(self, *inputs: TensorType) -> tuple[()]:
        return ()


def by_sorting(op: ops.Scatter, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    """A scatter that reduces, with its destinations in parallel. On a CPU the serial one is faster than the sort."""
    x, updates, *indices = inputs
    destinations, width = x.shape[: len(indices)], dims.product(x.shape[len(indices) :])
    count, size = dims.product(ops.lined_up(*(i.shape for i in indices))), dims.product(destinations)
    if target.tuning.threads_per_row == 1 or target.max_trip_count or dims.at_most(count, _MAX_SERIAL_UPDATES):
        return None
    places = build.reshape(build.gather(build.reshape(build.iota(size), destinations), indices), (1, count))
    order = build.apply(sorting.Sort(count), sorting.pack(places, build.iota(count, 1, 2)))
    matrices = build.reshape(x, (size, width)), build.reshape(updates, (count, width))
    return build.apply(SortedScatter(op.function), *matrices, order)


def apply_sorted(context: GpuContext) -> Iterator[Scheduled]:
    """The thread of a destination's first update applies them all, in their order."""
    function, (x, updates, order) = context.anchor_op(SortedScatter).function, context.anchor.inputs
    assert function is not None
    yield map_kernel(context, *data_movement.copy(x))
    (e, b), count = context.start(1), updates.shape[0]

    def entry(slot: Reg) -> tuple[Reg, Reg]:
        packed = e.at(order, [0, b.bind(slot.at_least(0).at_most(b.index(count - 1)), count)])
        return (packed >> 32).cast(INT32), packed.cast(INT32)

    with grid.thread_index(b, updates.shape) as (first, column):
        slot = b.index(first)
        row, number = entry(slot)
        is_first = slot.equals(0) | (entry(slot - 1)[0] < row)
        with b.when(is_first & (row < b.index(x.shape[0]))):  # an index out of range gave row 0
            index = [b.bind(row, x.shape[0]), column]
            total = b.variable(e.load(context.anchor.output, flatten(index, x.shape)))
            cursor, update = b.variable(slot), b.variable(number)

            def apply() -> Reg:
                element = e.at(updates, [b.bind(update.get(), count), column])
                total.set(functions.elementwise(function, total.get(), element))
                cursor.set(following := cursor.get() + 1)
                next_row, next_number = entry(following)
                update.set(next_number)
                return (following < b.index(count)) & next_row.equals(row)

            b.repeat(apply)
            e.write(index, total.get())
    yield Scheduled(e, grid.workgroups_for(b, updates.shape))


def last_update(context: GpuContext) -> Iterator[Scheduled]:
    node, shape = context.anchor, ops.lined_up(*(x.shape for x in context.anchor.inputs))
    destinations = node.output.shape
    yield map_kernel(context, destinations, lambda e, index, mask: e.write(index, e.builder.constant(0, INT32), mask))
    e, b = context.start(1)
    with grid.thread_index(b, shape) as index:
        found, valid = e.looked_up(node, destinations, [e.lined_up(x, index) for x in node.inputs], None)
        with b.when(valid):
            b.atomic_max(e.memory(node.output), flatten(found, destinations), b.index(b.global_thread + 1))
    yield Scheduled(e, grid.workgroups_for(b, shape))


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    """Updates to one element have an order, so each thread applies its own element of every update, serially."""
    x, updates, *indices = context.anchor.inputs
    yield map_kernel(context, *data_movement.copy(x))
    rank = max(index.rank for index in indices)
    (e, b), outer, inner = context.start(1), updates.shape[:rank], updates.shape[rank:]
    rounds, workgroups = Rounds(context, e, b, dims.product(outer)), grid.workgroups_for(b, inner)
    with grid.thread_index(b, inner) as rest, rounds.loop([], workgroups) as number:
        data_movement.update(e, context.anchor, [*b.unflatten(number, outer), *rest])
    yield Scheduled(e, workgroups, rounds=rounds.count)
