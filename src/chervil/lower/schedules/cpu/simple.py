"""Schedules for what memory bounds: maps, reductions, normalisations, concatenation and scatter."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from chervil.ir import composites, dims, dtypes, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.plan import THREADS
from chervil.lower.codegen import data_movement, functions, loops
from chervil.lower.codegen.builder import Reg, unflatten
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.codegen.functions import exp_nonpositive
from chervil.lower.schedules.context import Body, Scheduled, replaced
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.context import Context

_STRIP = 8  # vectors
_SHORT_COLUMN = 32


def elementwise(context: Context) -> Iterator[Scheduled]:
    yield _map(context, *data_movement.copy(context.group.root))


def concat(context: Context) -> Iterator[Scheduled]:
    return (_map(context, shape, body) for shape, body in data_movement.concat(context.anchor))


def scatter(context: Context) -> Iterator[Scheduled]:
    node = context.anchor
    assert isinstance(node.op, ops.Scatter)
    x, updates = node.inputs[:2]
    yield _map(context, *data_movement.copy(x))
    e = context.elements(1)
    b = e.builder
    with b.loop(0, updates.type.size) as flat:  # one task, since updates to one element have an order
        data_movement.update(e, node, b.unflatten(flat, updates.shape))
    yield Scheduled(e, 1)


def cumulative(context: Context) -> Iterator[Scheduled]:
    op, (x,) = context.anchor.op, context.anchor.inputs
    assert isinstance(op, ops.Cumulative)
    dtype = dtypes.compute_type(x.dtype)

    def run(e: Elements, index: Index, mask: Reg | None) -> None:
        total = e.builder.variable(e.builder.constant(dtypes.identity_of(op.function, dtype), dtype, e.builder.lanes))
        with e.builder.loop(0, x.shape[op.axis]) as position:
            here = replaced(index, op.axis, position)
            total.set(functions.elementwise(op.function, total.get(), e.at(x, here, mask)))
            e.finish(here, total.get(), mask)

    scalar = all(size == 1 for size in x.shape[op.axis + 1 :])
    yield _map(context, tuple(replaced(x.shape, op.axis, 1)), run, x.shape[op.axis], scalar)


def reduce(context: Context) -> Iterator[Scheduled]:
    op, (x,), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, ops.Reduce)
    dtype = dtypes.compute_type(x.dtype)
    axes = [axis for axis in op.axes if x.shape[axis] != 1]
    depth = dims.product(x.shape[axis] for axis in axes)

    def over(e: Elements, rest: Sequence[int], index: Index, lanes: int, read: Callable[[Index], Reg]) -> Reg:
        if not rest:
            return read(index)

        def deeper(position: Dim) -> Reg:
            return over(e, rest[1:], replaced(index, rest[0], position), lanes, read)

        return loops.reduce_axis(e.builder, op.function, dtype, x.shape[rest[0]], deeper, lanes)

    def across_results(e: Elements, index: Index, mask: Reg | None) -> None:
        e.finish(index, over(e, axes, index, e.builder.lanes, lambda here: e.at(x, here, mask)), mask)

    def across_strip(count: int, e: Elements, index: Index, mask: Reg | None) -> None:
        def read(place: Index, position: Dim) -> Reg:
            inner = dict(zip(axes, unflatten(position, [x.shape[axis] for axis in axes])))
            return e.at(x, [inner.get(axis, i) for axis, i in enumerate(place)], mask)

        *outer, strip, lane = index
        places = [[*outer, (strip * count + n) * width + lane] for n in range(count)]
        reads = [partial(read, place) for place in places]
        totals = loops.reduce_together(e.builder, op.function, dtype, depth, reads, e.builder.lanes)
        for place, total in zip(places, totals):
            e.finish(place, total, mask)

    # Down long columns, one vector at a time would use half of each cache line and defeat prefetching.
    width = context.lanes(dtypes.FLOAT32)
    if axes and not dims.at_most(depth, _SHORT_COLUMN):
        count = next((n for n in range(_STRIP, 1, -1) if result.shape[-1] % (n * width) == 0), 0)
        if count and context.is_contiguous(x, x.rank - 1):
            strips = (*result.shape[:-1], result.shape[-1] // (count * width), width)
            yield _map(context, strips, partial(across_strip, count), depth * count)
            return

    along_memory = axes and context.is_contiguous(x, axes[-1])
    if not along_memory or dims.at_most(x.shape[axes[-1]], 3):
        yield _map(context, result.shape, across_results, depth)
        return

    e = context.elements(context.lanes(dtype))

    def row(index: Index) -> Reg:
        def read(position: Dim, mask: Reg | None) -> Reg:
            return e.at(x, replaced(index, axes[-1], position), mask)

        return loops.reduce_row(e.builder, op.function, dtype, x.shape[axes[-1]], read)

    yield Scheduled(
        e, tasks.for_rows(e.builder, result.shape, depth, lambda i: e.finish(i, over(e, axes[:-1], i, 1, row)))
    )


def softmax(context: Context) -> Iterator[Scheduled]:
    (x,) = context.anchor.inputs
    dtype, length = dtypes.compute_type(x.dtype), x.shape[-1]
    e = context.elements(context.lanes(dtype))
    b = e.builder
    room = dims.ceildiv(length, b.lanes) * b.lanes
    kept = e.scratch("row", dtype, room * THREADS)

    def keep(position: Dim, element: Reg) -> Reg:
        b.store(kept, b.thread * room + position, element)
        return element

    def recall(position: Dim) -> Reg:
        return b.load(kept, b.thread * room + position)

    def softmax_row(index: Index) -> None:
        top = loops.reduce_row(b, "max", dtype, length, lambda i, mask: keep(i, e.at(x, [*index, i], mask)))
        total = loops.reduce_row(b, "add", dtype, length, lambda i, _: keep(i, exp_nonpositive(recall(i) - top)))
        for i, mask in loops.vectors(b, length):
            e.finish([*index, i], recall(i) * (1.0 / total), mask)

    yield Scheduled(e, tasks.for_rows(b, x.shape[:-1], length, softmax_row))


def normalize(context: Context) -> Iterator[Scheduled]:
    op, (x,) = context.anchor.op, context.anchor.inputs
    assert isinstance(op, composites.Normalize)
    dtype, length = dtypes.compute_type(x.dtype), x.shape[-1]
    e = context.elements(context.lanes(dtype))
    b = e.builder

    def mean(read: Callable[[Dim, Reg | None], Reg]) -> Reg:
        return loops.reduce_row(b, "add", dtype, length, read) / b.index(length).cast(dtype)

    def normalize_row(index: Index) -> None:
        centre = mean(lambda i, mask: e.at(x, [*index, i], mask)) if op.centred else None

        def deviation(i: Dim, mask: Reg | None) -> Reg:
            element = e.at(x, [*index, i], mask)
            return element if centre is None else element - centre

        scale = 1.0 / (mean(lambda i, mask: (d := deviation(i, mask)) * d) + op.epsilon).apply("sqrt")
        for i, mask in loops.vectors(b, length):
            e.finish([*index, i], deviation(i, mask) * scale, mask)

    yield Scheduled(e, tasks.for_rows(b, x.shape[:-1], length, normalize_row))


def _map(context: Context, shape: Shape, body: Body, cost: Dim = 1, scalar: bool = False) -> Scheduled:
    """Run `body` over `shape`, in vectors along as many of the last axes as lie evenly in every operand."""
    split, contiguous = context.last_run(shape, body)
    rows, length = dims.product(shape[:split]), dims.product(shape[split:])
    scalar = scalar or (not contiguous and dims.at_most(length, 4)) or length == 1
    e = context.elements(1 if scalar else context.lanes(dtypes.FLOAT32))
    b = e.builder
    height = tasks.rows_per_task(rows, length * cost)
    count = dims.maximum(tasks.TASK_ELEMENTS // b.lanes // dims.maximum(cost, 1), 1)
    grid = dims.ceildiv(rows, height), dims.ceildiv(dims.ceildiv(length, b.lanes), count)
    band, piece = b.task(*grid)
    with loops.block(b, band, height, rows) as row:
        outer = b.unflatten(row, shape[:split])
        short = scalar and cost == 1 and dims.at_most(length, 4)
        pieces = loops.vectors(b, length) if grid[1] == 1 else loops.vectors(b, length, piece * count, count)
        for position, mask in ((i, None) for i in loops.each(b, length)) if short else pieces:
            body(e, [*outer, *unflatten(position, shape[split:])], mask)
    return Scheduled(e, dims.product(grid))
