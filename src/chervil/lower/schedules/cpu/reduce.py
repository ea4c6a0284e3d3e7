"""Reductions and running sums, and the composites that reduce each row: softmax and normalisation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile

from chervil.ir import composites, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.strides import unflatten
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.data_movement import replaced
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.codegen.functions import elementwise, exp_nonpositive
from chervil.lower.codegen.loops import reduce_axis, reduce_row, reduce_together, vectors
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.elementwise import map_over
from chervil.lower.schedules.reduction_common import Reduction, normalized
from chervil.lower.select.views import Windows

_MAX_STRIP_VECTORS = 8
_SHORT_COLUMN = 32


def cumulative(context: CpuContext) -> Iterator[Scheduled]:
    op, (x,) = context.anchor_op(ops.Cumulative), context.anchor.inputs
    dtype = dtypes.compute_type(x.dtype)

    shape, lanes = tuple(replaced(x.shape, op.axis, 1)), context.target.lanes(dtypes.FLOAT32)
    count = _strip_vectors(shape[-1], lanes) or 1

    def run(e: Elements, index: Index, mask: Reg | None) -> None:
        b, (*outer, strip, lane) = e.builder, index if count > 1 else (0, 0)
        columns = [[*outer, (strip * count + n) * lanes + lane] for n in range(count)] if count > 1 else [index]
        totals = [b.variable(b.constant(dtypes.identity_of(op.function, dtype), dtype, b.lanes)) for _ in columns]
        with b.loop(0, x.shape[op.axis]) as position:
            for total, here in zip(totals, (replaced(column, op.axis, position) for column in columns)):
                total.set(elementwise(op.function, total.get(), e.at(x, here, mask)))
                e.finish(here, total.get(), mask)

    scalar = all(size == 1 for size in x.shape[op.axis + 1 :])
    shape = (*shape[:-1], shape[-1] // (count * lanes), lanes) if count > 1 else shape
    yield map_over(context, shape, run, x.shape[op.axis] * count, scalar)


def _strip_vectors(columns: Dim, lanes: int) -> int:
    """Down long columns, one vector at a time would use half of each cache line and defeat prefetching."""
    return next((n for n in range(_MAX_STRIP_VECTORS, 1, -1) if columns % (n * lanes) == 0), 0)


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    reduction, shape = _CpuReduction(context.anchor), context.anchor.output.shape
    x, axes, size, lanes = reduction.x, reduction.axes, reduction.extent, context.target.lanes(dtypes.FLOAT32)
    count = _strip_vectors(shape[-1], lanes) if axes and not dims.at_most(size, _SHORT_COLUMN) else 0
    if count and context.is_contiguous(x, x.rank - 1):
        strips = (*shape[:-1], shape[-1] // (count * lanes), lanes)
        yield map_over(context, strips, partial(reduction.down_strip, count, lanes), size * count)
    elif not (axes and context.is_contiguous(x, axes[-1])) or dims.at_most(x.shape[axes[-1]], 3) or _slides(x):
        yield map_over(context, shape, reduction.down_columns, size)
    else:
        e, count = context.elements(context.target.lanes(x.dtype)), _axes_in_row(context, x, axes)
        yield Scheduled(e, tasks.for_rows(e.builder, shape, size, partial(reduction.along_rows, e, count)))


def _axes_in_row(context: CpuContext, x: Value, axes: Sequence[int]) -> int:
    """How many of the last reduced axes are one contiguous run, which needs only one sum across the lanes."""
    if len(axes) == 1 or axes[-1] != x.rank - 1:
        return 1
    split, _ = context.last_run(x.shape, lambda e, index, mask: e.at(x, index, mask))
    return max(len(list(takewhile(axes.__contains__, range(x.rank - 1, split - 1, -1)))), 1)


def _slides(x: Value) -> bool:
    """Whether it is windows whose neighbours along the last axis are near enough to share a vector."""
    return isinstance(x.op, Windows) and dims.at_most(x.op.strides[-1], 4) and not dims.at_most(x.op.positions[-1], 4)


class _CpuReduction(Reduction):
    """Three ways to vectorise a reduction. Each writes the results at an index."""

    def down_columns(self, e: Elements, index: Index, mask: Reg | None) -> None:
        """One result in each lane."""
        e.finish(index, self._loops(e, self.axes, index, e.builder.lanes, lambda i: e.at(self.x, i, mask)), mask)

    def down_strip(self, count: int, lanes: int, e: Elements, index: Index, mask: Reg | None) -> None:
        """One result in each lane of several neighbouring vectors."""
        *outer, strip, lane = index
        places = [[*outer, (strip * count + n) * lanes + lane] for n in range(count)]
        reads = [partial(self.read, e, place, mask=mask) for place in places]
        totals = reduce_together(e.builder, self.op.function, self.dtype, self.extent, reads, e.builder.lanes)
        for place, total in zip(places, totals):
            e.finish(place, total, mask)

    def along_rows(self, e: Elements, count: int, index: Index) -> None:
        """The last `count` reduced axes in the lanes."""
        first, shape = self.axes[-count], self.shape[-count:]

        def row(start: Index) -> Reg:
            def read(position: Dim, mask: Reg | None) -> Reg:
                return e.at(self.x, [*start[:first], *unflatten(position, shape), *start[first + count :]], mask)

            return reduce_row(e.builder, self.op.function, self.dtype, dims.product(shape), read)

        e.finish(index, self._loops(e, self.axes[:-count], index, 1, row))

    def _loops(self, e: Elements, axes: Sequence[int], index: Index, lanes: int, read: Callable[[Index], Reg]) -> Reg:
        def inner(position: Dim) -> Reg:
            return self._loops(e, axes[1:], replaced(index, axes[0], position), lanes, read)

        if not axes:
            return read(index)
        return reduce_axis(e.builder, self.op.function, self.dtype, self.x.shape[axes[0]], inner, lanes)


def softmax(context: CpuContext) -> Iterator[Scheduled]:
    (x,) = context.anchor.inputs
    dtype, length = dtypes.compute_type(x.dtype), x.shape[-1]
    e = context.elements(context.target.lanes(dtype))
    b, (row,) = e.builder, tasks.scratch_arrays(e, dtype, (dims.ceildiv(length, e.builder.lanes) * e.builder.lanes,))

    def softmax_row(index: Index) -> None:
        top = reduce_row(b, "max", dtype, length, lambda i, mask: row.store([i], e.at(x, [*index, i], mask)))
        total = reduce_row(b, "add", dtype, length, lambda i, _: row.store([i], exp_nonpositive(row.load(i) - top)))
        for i, mask in vectors(b, length):
            e.finish([*index, i], row.load(i) * (1.0 / total), mask)

    yield Scheduled(e, tasks.for_rows(b, x.shape[:-1], length, softmax_row))


def normalize(context: CpuContext) -> Iterator[Scheduled]:
    op, (x,) = context.anchor_op(composites.Normalize), context.anchor.inputs
    dtype, length = dtypes.compute_type(x.dtype), x.shape[-1]
    e = context.elements(context.target.lanes(dtype))
    b = e.builder

    def normalize_row(index: Index) -> None:
        summed = partial(reduce_row, b, "add", dtype, length)
        result = normalized(op, length, summed, lambda i, mask: e.at(x, [*index, i], mask))
        for i, mask in vectors(b, length):
            e.finish([*index, i], result(i, mask), mask)

    yield Scheduled(e, tasks.for_rows(b, x.shape[:-1], length, normalize_row))
