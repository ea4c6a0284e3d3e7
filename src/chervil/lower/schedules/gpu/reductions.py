"""Reductions, softmax and normalisation. Several threads share a long row, through shared memory."""

from collections.abc import Iterator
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
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.reduction_common import Reduction, RowReader, normalized
from chervil.lower.size_estimates import estimate

_MAX_UNROLLED = 9  # elements, as in a pooling window
_MAX_SERIAL_LENGTH = 32  # too short to share among threads
_MAX_ONE_PASS_LENGTH = 8192  # a longer reduction takes two passes, which keeps more threads busy
_CHUNK = 4096  # a multiple of any threads_per_row times its lanes
_MAX_ROW_LENGTH = 1 << 16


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
    """The threads of one row. All must reach every barrier, so spare ones redo the last row but write nothing."""

    def __init__(self, b: GpuBuilder, size: int, rows: Shape) -> None:
        self.b, self._size = b, size
        count, rows_per_workgroup = dims.product(rows), b.workgroup_size // size
        row = b.workgroup * rows_per_workgroup + b.thread // size
        self.thread = b.alias(b.thread % size, size)
        self.index = b.unflatten(grid.clamped(b, row, count), rows)
        self.is_active = b.holds((row + 1, count))
        self.workgroups = dims.ceildiv(count, rows_per_workgroup)

    def vectors(self, extent: Dim) -> Iterator[tuple[Dim, Reg | None]]:
        """This thread's part of the row."""
        with self.b.loop(0, dims.ceildiv(extent, self._size * self.b.lanes)) as step:
            yield from grid.vector_at(self.b, (step * self._size + self.thread) * self.b.lanes, extent)

    def reduce(self, function: str, dtype: DType, extent: Dim, read: RowReader, chunk: Shape = ()) -> Reg:
        """Gives every thread the reduction of the row, or of the `chunk` that has this start and length."""
        b, (first, length) = self.b, chunk or (0, extent)
        identity = b.constant(dtypes.identity_of(function, dtype), dtype, b.lanes)

        def element(step: Dim) -> Reg:
            result = b.variable(identity)
            for position, mask in grid.vector_at(b, first + (step * self._size + self.thread) * b.lanes, extent):
                result.set(read(position, mask) if mask is None else mask.select(read(position, mask), identity))
            return result.get()

        own = loops.reduce_axis(b, function, dtype, dims.ceildiv(length, self._size * b.lanes), element, b.lanes)
        return self.all_reduce(function, functions.across_lanes(function, own))

    def all_reduce(self, function: str, own: Reg) -> Reg:
        """By a tree of a fixed shape in shared memory, so the same inputs give the same bits."""
        b, half = self.b, self._size // 2
        if not half:
            return own
        shared = b.shared(own.dtype, b.workgroup_size)
        b.store(shared, b.thread, own)
        while half:
            b.barrier()
            with b.when(b.holds((self.thread + 1, half))):
                pair = b.load(shared, b.thread), b.load(shared, b.thread + half)
                b.store(shared, b.thread, functions.elementwise(function, *pair))
            half //= 2
        b.barrier()
        return b.load(shared, b.thread - self.thread)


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

    if isinstance(op, composites.Normalize):
        result = normalized(op, length, partial(row.reduce, "add", dtype, length), read)
    else:
        result = _softmax(row, dtype, length, read)
    with b.when(row.is_active):
        for i, mask in row.vectors(length):
            e.finish([*row.index, i], result(i, mask), mask)
    yield Scheduled(e, row.workgroups * dims.minimum(length, 1))


def _softmax(row: RowThreads, dtype: DType, length: Dim, read: RowReader) -> RowReader:
    maximum = row.reduce("max", dtype, length, read)

    def exponential(i: Dim, mask: Reg | None) -> Reg:
        return functions.exp_nonpositive(read(i, mask) - maximum)

    scale = 1.0 / row.reduce("add", dtype, length, exponential)
    return lambda i, mask: exponential(i, mask) * scale


def _start_rows(context: GpuContext, lanes: int, rows: Shape, length: Dim) -> tuple[Elements, GpuBuilder, RowThreads]:
    t = context.target.tuning
    size = min(t.threads_per_row, 1 << max((estimate(length) // lanes).bit_length() - 2, 0))  # a few vectors each
    # A thread with a whole row has a long loop, so many of them in one workgroup would leave other cores idle.
    e, b = context.start(lanes, max(size, t.workgroup_size) if t.threads_per_row > 1 else t.threads_m)
    return e, b, RowThreads(b, size, rows)
