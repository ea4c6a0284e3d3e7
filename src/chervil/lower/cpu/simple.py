"""Schedules for what memory bounds: maps, reductions, normalisations, concatenation and scatter."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from chervil.ir import composites, dims, dtypes, ops
from chervil.ir.dims import Dim, Shape, Symbol
from chervil.ir.graph import Value
from chervil.ir.plan import THREADS
from chervil.lower import functions
from chervil.lower.builder import Reg, flatten, unflatten
from chervil.lower.cpu import loops
from chervil.lower.cpu.schedule import Context, Scheduled
from chervil.lower.elements import Elements, Index
from chervil.lower.functions import exp_nonpositive

Body = Callable[[Elements, Index, Reg | None], None]


def elementwise(context: Context) -> Iterator[Scheduled]:
    root = context.group.root
    yield _map(context, root.shape, lambda e, index, mask: e.write(index, e.at(root, index, mask), mask))


def concat(context: Context) -> Iterator[Scheduled]:
    op = context.anchor.op
    assert isinstance(op, ops.Concat | ops.Append)

    def copy(part: Value, start: Dim, e: Elements, index: Index, mask: Reg | None) -> None:
        e.write(_replaced(index, op.axis, index[op.axis] + start), e.at(part, index, mask), mask)

    start, parts = (op.start, context.anchor.inputs[1:]) if isinstance(op, ops.Append) else (0, context.anchor.inputs)
    for part in parts:
        if 0 not in part.shape:
            yield _map(context, part.shape, partial(copy, part, start))
        start += part.shape[op.axis]


def scatter(context: Context) -> Iterator[Scheduled]:
    node = context.anchor
    assert isinstance(node.op, ops.Scatter)
    x, updates, *indices = node.inputs
    yield _map(context, x.shape, lambda e, index, mask: e.write(index, e.at(x, index, mask), mask))
    e = context.elements(1)
    b, rank = e.builder, max(index.rank for index in indices)
    with b.loop(0, updates.type.size) as flat:  # one task, since updates to one element have an order
        index = b.unflatten(flat, updates.shape)
        found, valid = e.looked_up(node, x.shape, [e.lined_up(i, index[:rank]) for i in indices], None)
        with b.when(valid):
            place, element = [*found, *index[rank:]], e.at(updates, index)
            if node.op.function:
                element = functions.elementwise(node.op.function, e.load(node.output, flatten(place, x.shape)), element)
            e.write(place, element)
    yield Scheduled(e, 1)


def cumulative(context: Context) -> Iterator[Scheduled]:
    op, (x,) = context.anchor.op, context.anchor.inputs
    assert isinstance(op, ops.Cumulative)
    dtype = dtypes.compute_type(x.dtype)

    def run(e: Elements, index: Index, mask: Reg | None) -> None:
        total = e.builder.variable(e.builder.constant(dtypes.identity_of(op.function, dtype), dtype, e.builder.lanes))
        with e.builder.loop(0, x.shape[op.axis]) as position:
            here = _replaced(index, op.axis, position)
            total.set(functions.elementwise(op.function, total.get(), e.at(x, here, mask)))
            e.finish(here, total.get(), mask)

    scalar = all(size == 1 for size in x.shape[op.axis + 1 :])
    yield _map(context, tuple(_replaced(x.shape, op.axis, 1)), run, x.shape[op.axis], scalar)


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
            return over(e, rest[1:], _replaced(index, rest[0], position), lanes, read)

        return loops.reduce_axis(e.builder, op.function, dtype, x.shape[rest[0]], deeper, lanes)

    def across_results(e: Elements, index: Index, mask: Reg | None) -> None:
        e.finish(index, over(e, axes, index, e.builder.lanes, lambda here: e.at(x, here, mask)), mask)

    probe = context.elements(1)
    symbols = [0 if size == 1 else Symbol(f"$$axis{axis}", 0, size - 1) for axis, size in enumerate(x.shape)]
    probe.at(x, symbols)
    last = symbols[axes[-1]] if axes else 0
    along_memory = isinstance(last, Symbol) and probe.is_contiguous(last)
    if not along_memory or dims.at_most(x.shape[axes[-1]], 3):
        yield _map(context, result.shape, across_results, depth)
        return

    e = context.elements(context.lanes(dtype))

    def row(index: Index) -> Reg:
        def read(position: Dim, mask: Reg | None) -> Reg:
            return e.at(x, _replaced(index, axes[-1], position), mask)

        return loops.reduce_row(e.builder, op.function, dtype, x.shape[axes[-1]], read)

    yield Scheduled(
        e, loops.for_rows(e.builder, result.shape, depth, lambda i: e.finish(i, over(e, axes[:-1], i, 1, row)))
    )


def softmax(context: Context) -> Iterator[Scheduled]:
    (x,) = context.anchor.inputs
    dtype, length = dtypes.compute_type(x.dtype), x.shape[-1]
    e = context.elements(context.lanes(dtype))
    b = e.builder
    room = dims.ceildiv(length, b.lanes) * b.lanes
    kept = e.scratch("row", dtype, room * THREADS)

    def keep(position: Dim, element: Reg) -> Reg:
        b.store(kept, b.worker * room + position, element)
        return element

    def recall(position: Dim) -> Reg:
        return b.load(kept, b.worker * room + position)

    def softmax_row(index: Index) -> None:
        top = loops.reduce_row(b, "max", dtype, length, lambda i, mask: keep(i, e.at(x, [*index, i], mask)))
        total = loops.reduce_row(b, "add", dtype, length, lambda i, _: keep(i, exp_nonpositive(recall(i) - top)))
        for i, mask in loops.vectors(b, length):
            e.finish([*index, i], recall(i) * (1.0 / total), mask)

    yield Scheduled(e, loops.for_rows(b, x.shape[:-1], length, softmax_row))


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

    yield Scheduled(e, loops.for_rows(b, x.shape[:-1], length, normalize_row))


def _map(context: Context, shape: Shape, body: Body, cost: Dim = 1, scalar: bool = False) -> Scheduled:
    """Run `body` over `shape`, in vectors along as many of the last axes as lie evenly in every operand."""
    split, contiguous = _split(context, shape, body)
    rows, length = dims.product(shape[:split]), dims.product(shape[split:])
    scalar = scalar or (not contiguous and dims.at_most(length, 4)) or length == 1
    e = context.elements(1 if scalar else context.lanes(dtypes.FLOAT32))
    b = e.builder
    height = loops.rows_per_task(rows, length * cost)
    count = dims.maximum(loops.TASK_ELEMENTS // b.lanes // dims.maximum(cost, 1), 1)
    grid = dims.ceildiv(rows, height), dims.ceildiv(dims.ceildiv(length, b.lanes), count)
    band, piece = b.task(*grid)
    with loops.block(b, band, height, rows) as row:
        outer = b.unflatten(row, shape[:split])
        short = scalar and cost == 1 and dims.at_most(length, 4)
        pieces = loops.vectors(b, length) if grid[1] == 1 else loops.vectors(b, length, piece * count, count)
        for position, mask in ((i, None) for i in loops.each(b, length)) if short else pieces:
            body(e, [*outer, *unflatten(position, shape[split:])], mask)
    return Scheduled(e, dims.product(grid))


def _split(context: Context, shape: Shape, body: Body) -> tuple[int, bool]:
    """The first of the axes that are walked as one, and whether that walk is contiguous."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for split in axes:
        e = context.elements(1)
        outer = [Symbol(f"$$axis{axis}", 0, size - 1) if size != 1 else 0 for axis, size in enumerate(shape[:split])]
        position = Symbol("$$position", 0, dims.product(shape[split:]) - 1)
        body(e, [*outer, *unflatten(position, shape[split:])], None)
        if e.is_contiguous(position):
            return split, True
    return max(axes, default=0), False


def _replaced(index: Index, axis: int, position: Dim) -> list[Dim]:
    return [*index[:axis], position, *index[axis + 1 :]]
