"""Reductions, softmax and normalisation. Several threads share a long row."""

from collections.abc import Callable, Iterator
from functools import partial

from chervil.frozen import frozen
from chervil.ir import build, composites, dims, dtypes, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import DType
from chervil.ir.graph import TensorType, Value
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, both
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import elementwise, grid
from chervil.lower.schedules.gpu.all_reduce import all_reduce
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.reduction_common import Reduction, RowReader, normalized
from chervil.lower.size_estimates import estimate

_MAX_UNROLLED = 9  # elements, as in a pooling window
_MAX_SERIAL_LENGTH = 32  # too short to share among threads
_MAX_ONE_PASS_LENGTH = 8192  # a longer reduction takes two passes, which keeps more threads busy
_CHUNK = 4096  # a multiple of any threads_per_row times its lanes
_MAX_ROW_LENGTH = 1 << 16
_MAX_VECTORS = 8  # of a row, that a thread keeps in registers


@frozen
class PartialReduce(ops.Reduce):
    """The first of two passes: reduces chunks of `length` elements. The result's extra first axis counts them."""

    length: Dim
    label = "inpieces"  # profiles show it

    def infer(self, *inputs: TensorType) -> TensorType:
        whole, extent = super().infer(*inputs), dims.product(inputs[0].shape[axis] for axis in self.axes)
        return TensorType(whole.dtype, (dims.ceildiv(extent, self.length), *whole.shape))


def from_reduce(op: ops.Reduce, x: Value) -> Value | None:
    extent = dims.product(x.shape[axis] for axis in op.axes)
    if dims.at_most(extent, _MAX_ONE_PASS_LENGTH):
        return None
    length = dims.maximum(dims.ceildiv(extent, 8 * _CHUNK * _CHUNK), 1) * _CHUNK
    partials = build.apply(PartialReduce(op.function, op.axes, length), build.cast(x, dtypes.compute_type(x.dtype)))
    return build.cast(build.reshape(build.reduce(op.function, partials, [0]), partials.shape[1:]), x.dtype)


def fits_one_kernel(length: Dim, target: GpuTarget) -> bool:
    """Whether softmax or normalisation can take rows of this length whole."""
    if target.max_trip_count:
        return dims.at_most(length, target.max_trip_count // 4)
    return not dims.at_most(_MAX_ROW_LENGTH, length)


class RowThreads:
    """The team of threads for one row. All must reach every barrier, so spare ones redo the last row, unwritten."""

    def __init__(self, b: GpuBuilder, size: int, rows: Shape) -> None:
        self.b, self.size = b, size
        count, rows_per_workgroup = dims.product(rows), b.workgroup_size // size
        row = b.workgroup * rows_per_workgroup + b.thread // size
        self.thread = b.alias(b.thread % size, size)
        self.index = b.unflatten(grid.clamped(b, row, count), rows)
        self.is_active = b.holds((row + 1, count))
        self.workgroups = dims.ceildiv(count, rows_per_workgroup)

    def vectors(self, extent: Dim) -> Iterator[tuple[Dim, Reg | None]]:
        """This thread's part of the row."""
        with self.b.loop(0, dims.ceildiv(extent, self.size * self.b.lanes)) as step:
            yield from grid.vector_at(self.b, (step * self.size + self.thread) * self.b.lanes, extent)

    def reduce(self, function: str, dtype: DType, extent: Dim, read: RowReader, chunk: Shape = ()) -> Reg:
        """Gives every thread the reduction of the row, or of the `chunk` that has this start and length."""
        b, (first, length) = self.b, chunk or (0, extent)
        identity = b.constant(dtypes.identity_of(function, dtype), dtype, b.lanes)

        def element(step: Dim) -> Reg:
            result = b.variable(identity)
            for position, mask in grid.vector_at(b, first + (step * self.size + self.thread) * b.lanes, extent):
                result.set(read(position, mask) if mask is None else mask.select(read(position, mask), identity))
            return result.get()

        own = loops.reduce_axis(b, function, dtype, dims.ceildiv(length, self.size * b.lanes), element, b.lanes)
        return all_reduce(b, function, functions.across_lanes(function, own), self.size)

    def all_reduce(self, function: str, own: Reg) -> Reg:
        """It is a barrier too, which shuffles alone would not be."""
        if 1 < self.size <= self.b.subgroup_size:
            self.b.barrier()
        return all_reduce(self.b, function, own, self.size)


class _RowInRegisters:
    """A row that its threads read from global memory once. A position is the number of one of a thread's vectors."""

    def __init__(self, row: RowThreads, dtype: DType, length: Dim, count: int, read: RowReader) -> None:
        b, self._row, self._length = row.b, row, length
        self._starts = [(n * row.size + row.thread) * b.lanes for n in range(count)]
        self._values: dict[Dim, Reg] = {}
        for n, start in enumerate(self._starts):
            value = b.variable(b.constant(0, dtype, b.lanes))
            for position, mask in grid.vector_at(b, start, length):
                value.set(read(position, mask))
            self._values[n] = value.get()

    def read(self, number: Dim, mask: Reg | None) -> Reg:
        return self._values[number]

    def reduce(self, function: str, read: RowReader) -> Reg:
        b, parts = self._row.b, []
        for n, start in enumerate(self._starts):
            part, inside = read(n, None), b.holds((start + b.along + 1, self._length))
            parts.append(part if inside is None else inside.select(part, dtypes.identity_of(function, part.dtype)))
        return all_reduce(b, function, functions.across_lanes(function, loops.tree(function, parts)), self._row.size)

    def results(self, result: RowReader) -> Iterator[tuple[Dim, Reg, Reg | None]]:
        for n, start in enumerate(self._starts):
            yield from ((i, result(n, None), mask) for i, mask in grid.vector_at(self._row.b, start, self._length))


class GpuReduction(Reduction):
    def chunk(self, index: Index) -> tuple[Dim, Dim]:
        """The first position and the count. The last chunk may reach past the extent."""
        if isinstance(self.op, PartialReduce):
            return index[0] * self.op.length, dims.minimum(self.op.length, self.extent)
        return 0, self.extent

    def serial(self, e: Elements, index: Index, mask: Reg | None) -> None:
        """One thread makes an element, or a vector of them."""
        b, function, extent, (first, length) = e.builder, self.op.function, self.extent, self.chunk(index)
        identity = b.constant(dtypes.identity_of(function, self.dtype), self.dtype)

        def element(step: Dim) -> Reg:
            read = partial(self.read, e, index, b.alias(first + step, extent))
            return e.guarded(b.holds((first + step + 1, extent)), mask, identity, read)

        if isinstance(extent, int) and extent <= _MAX_UNROLLED:
            total = loops.tree(function, [self.read(e, index, i, mask) for i in range(extent)] or [identity])
        else:
            total = loops.reduce_axis(b, function, self.dtype, length, element, b.lanes)
        e.finish(index, total, mask)


def reduce(context: GpuContext) -> Iterator[Scheduled]:
    r, shape, tuning = GpuReduction(context.anchor), context.anchor.output.shape, context.target.tuning
    if not r.axes or dims.at_most(r.extent, _MAX_SERIAL_LENGTH) or not context.is_contiguous(r.x, r.axes[-1]):
        yield elementwise.map_kernel(context, shape, r.serial)
        return
    lanes = grid.lanes_for(tuning, r.extent) if len(r.axes) == 1 else grid.dividing_lanes(tuning, r.shape[-1])
    e, b, row = _start_rows(context, lanes, shape, dims.minimum(r.extent, _CHUNK))
    total = row.reduce(r.op.function, r.dtype, r.extent, partial(r.read, e, row.index), r.chunk(row.index))
    with b.when(both(row.is_active, b.holds((row.thread, 0)))):
        e.finish(row.index, total)
    yield Scheduled(e, row.workgroups)


def along_rows(context: GpuContext) -> Iterator[Scheduled]:
    """Softmax or normalisation: reductions of a row, and then a pass that writes it."""
    op, (x,) = context.anchor.op, context.anchor.inputs
    dtype, length = dtypes.compute_type(x.dtype), x.shape[-1]
    e, b, row = _start_rows(context, grid.lanes_for(context.target.tuning, length), x.shape[:-1], length)

    def read(i: Dim, mask: Reg | None) -> Reg:
        return e.at(x, [*row.index, i], mask)

    def result(reduce: Callable[[str, RowReader], Reg], read: RowReader) -> RowReader:
        if isinstance(op, composites.Normalize):
            return normalized(op, length, partial(reduce, "add"), read)
        return _softmax(reduce, read)

    count = dims.bounds(dims.ceildiv(length, row.size * b.lanes))[1]
    if row.size > 1 and count <= _MAX_VECTORS:
        held = _RowInRegisters(row, dtype, length, int(count), read)
        results = held.results(result(held.reduce, held.read))
    else:
        at = result(lambda function, of: row.reduce(function, dtype, length, of), read)
        results = ((i, at(i, mask), mask) for i, mask in row.vectors(length))
    with b.when(row.is_active):
        for i, value, mask in results:
            e.finish([*row.index, i], value, mask)
    yield Scheduled(e, row.workgroups * dims.minimum(length, 1))


def _softmax(reduce: Callable[[str, RowReader], Reg], read: RowReader) -> RowReader:
    maximum = reduce("max", read)

    def exponential(i: Dim, mask: Reg | None) -> Reg:
        return functions.exp_nonpositive(read(i, mask) - maximum)

    scale = 1.0 / reduce("add", exponential)
    return lambda i, mask: exponential(i, mask) * scale


def _start_rows(context: GpuContext, lanes: int, rows: Shape, length: Dim) -> tuple[Elements, GpuBuilder, RowThreads]:
    t, subgroup = context.target.tuning, context.target.subgroup_size
    size = min(t.threads_per_row, 1 << max((estimate(length) // lanes).bit_length() - 2, 0))  # a few vectors each
    if subgroup and dims.at_most(length, subgroup * lanes * _MAX_VECTORS):
        size = min(size, subgroup)  # then there is no barrier
    # A thread with a whole row has a long loop, so many of them in one workgroup would leave other cores idle.
    e, b = context.start(lanes, max(size, t.workgroup_size) if t.threads_per_row > 1 else t.threads_m)
    return e, b, RowThreads(b, size, rows)
