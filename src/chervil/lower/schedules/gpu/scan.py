"""Running reductions, in an order that only the shape decides.

Where there are too few lines to occupy the GPU, each is cut into chunks. One kernel reduces the chunks, and a second
scans each of them, from the reduction of those before it.
"""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from chervil.ir import dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.kernel import Memory
from chervil.ir.strides import flatten
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, Var, both
from chervil.lower.codegen.data_movement import replaced
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.reductions import RowThreads

_ITEMS = 4  # of one thread in a tile
_MAX_SERIAL_LENGTH = 32  # too short to share among threads
_MIN_COALESCED_LINES = 32  # so many neighbouring lines are better read by a thread each
_MIN_CHUNK, _MAX_CHUNK = 1024, 1 << 15  # the latter keeps a thread's loops within any limit
_SERIAL_THREADS, _SERIAL_LINES = 128, 16  # on a CPU: threads for the chunks, and lines that need no chunks


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    scan = _Scan(context)
    if scan.chunks != 1:
        yield scan.reduce_chunks()
    yield scan.scan_serially() if scan.threads == 1 else scan.scan_tiles()


class _Scan:
    def __init__(self, context: GpuContext) -> None:
        self.context, self.op, self.x = context, context.anchor_op(ops.Cumulative), context.anchor.inputs[0]
        tuning, shape, axis = context.target.tuning, self.x.shape, self.op.axis
        self.dtype, self.length, self.lines = dtypes.compute_type(self.x.dtype), shape[axis], replaced(shape, axis, 1)
        self.identity = dtypes.identity_of(self.op.function, self.dtype)
        self.combine = partial(functions.elementwise, self.op.function)
        longest, neighbours = int(min(dims.bounds(self.length)[1], 2**31)), dims.product(shape[axis + 1 :])
        count = dims.maximum(dims.product(self.lines), 1)
        self.threads, wanted, unit = 1, _SERIAL_THREADS * dims.less(count, _SERIAL_LINES), _MIN_CHUNK
        if tuning.threads_per_row > 1:
            wanted, unit = 4 * max(tuning.min_workgroups, 1) * tuning.workgroup_size, _MIN_CHUNK // 8
            if longest > _MAX_SERIAL_LENGTH and not dims.at_most(_MIN_COALESCED_LINES, neighbours):
                self.threads = min(tuning.threads_per_row, 1 << ((longest - 1) // _ITEMS).bit_length())
                wanted, unit = wanted // self.threads, max(2 * _MIN_CHUNK, self.threads * _ITEMS)
        most = dims.minimum(dims.ceildiv(wanted, count), 256 * self.threads)
        self.size = dims.maximum(dims.ceildiv(self.length, dims.maximum(most, 1) * unit), 1) * unit
        if context.target.max_trip_count:
            self.size = dims.minimum(self.size, _MAX_CHUNK)
        self.chunks = 1 if dims.at_most(self.length, self.size) else dims.ceildiv(self.length, self.size)

    def _start(self, lanes: int, chunks: Dim) -> tuple[Elements, GpuBuilder, RowThreads]:
        e, b = self.context.start(lanes, max(self.threads, self.context.target.tuning.workgroup_size))
        return e, b, RowThreads(b, self.threads, tuple(replaced(self.lines, self.op.axis, chunks)))

    def _totals(self, e: Elements) -> Memory:
        return e.scratch("totals", self.dtype, dims.product(self.lines) * self.chunks)

    def _place(self, index: Index, chunk: Dim) -> Dim:
        axis = self.op.axis
        return flatten(replaced(index, axis, chunk), tuple(replaced(self.lines, axis, self.chunks)))

    def reduce_chunks(self) -> Scheduled:
        """All but the last, which may be short and precedes none."""
        axis = self.op.axis
        lanes = grid.dividing_lanes(self.context.target.tuning) if self.context.is_contiguous(self.x, axis) else 1
        e, b, team = self._start(lanes, dims.maximum(self.chunks - 1, 0))
        chunk = team.index[axis]

        def read(i: Dim, mask: Reg | None) -> Reg:
            return e.at(self.x, replaced(team.index, axis, b.alias(chunk * self.size + i, self.length)), mask)

        with b.when(team.is_active if self.threads == 1 else None):
            total = team.reduce(self.op.function, self.dtype, self.size, read)
            with b.when(both(team.is_active, b.holds((team.thread, 0)))):
                b.store(self._totals(e), self._place(team.index, chunk), total)
        return Scheduled(e, team.workgroups)

    def _carry(self, e: Elements, index: Index, thread: Dim) -> Var:
        """This thread's part of the reduction of the earlier chunks."""
        b, chunk = e.builder, index[self.op.axis]
        total = b.variable(b.constant(self.identity, self.dtype))
        if self.chunks != 1:
            with b.loop(0, (chunk - thread + self.threads - 1) // self.threads, self.chunks) as step:
                earlier = b.load(self._totals(e), self._place(index, step * self.threads + thread))
                total.set(self.combine(total.get(), earlier))
        return total

    def scan_serially(self) -> Scheduled:
        """A thread for each chunk."""
        (e, b), axis = self.context.start(1), self.op.axis
        threads = tuple(replaced(self.lines, axis, self.chunks))
        with grid.thread_index(b, threads) as index:
            total = self._carry(e, index, 0)
            with loops.block(b, index[axis], self.size, self.length) as position:
                here = replaced(index, axis, position)
                total.set(self.combine(total.get(), e.at(self.x, here)))
                e.finish(here, total.get())
        return Scheduled(e, grid.workgroups_for(b, threads))

    def scan_tiles(self) -> Scheduled:
        """Several threads for each chunk, which they take a tile at a time."""
        (e, b, team), axis = self._start(1, self.chunks), self.op.axis
        chunk, identity = team.index[axis], b.constant(self.identity, self.dtype)
        total = self._carry(e, team.index, team.thread)
        if self.chunks != 1:
            total.set(team.all_reduce(self.op.function, total.get()))
        tile = self.threads * _ITEMS
        with b.loop(0, dims.ceildiv(dims.minimum(self.size, self.length), tile)) as step:
            places = [chunk * self.size + step * tile + team.thread * _ITEMS + item for item in range(_ITEMS)]
            indices = [replaced(team.index, axis, b.alias(i, self.length)) for i in places]
            inside = [b.holds((i + 1, self.length)) for i in places]
            own = [e.guarded(x, None, identity, partial(e.at, self.x, i)) for x, i in zip(inside, indices)]
            own = list(accumulate(own, self.combine))
            before, whole = self._across_threads(b, team, own[-1], identity)
            start = self.combine(total.get(), before)
            for is_inside, index, element in zip(inside, indices, own):
                with b.when(both(team.is_active, is_inside)):
                    e.finish(index, self.combine(start, element))
            total.set(self.combine(total.get(), whole))
        return Scheduled(e, team.workgroups)

    def _across_threads(self, b: GpuBuilder, team: RowThreads, own: Reg, identity: Reg) -> tuple[Reg, Reg]:
        """The reductions over the threads before this one, and over all, by Hillis and Steele's scan."""
        halves = [b.shared(self.dtype, b.workgroup_size) for _ in range(2)]

        def earlier(memory: Memory, distance: int) -> Reg:
            value = b.load(memory, b.thread - dims.minimum(team.thread, distance))
            return (b.index(team.thread) < distance).select(identity, value)

        for level in range(self.threads.bit_length()):
            b.store(shared := halves[level % 2], b.thread, own)
            b.barrier()
            if 1 << level < self.threads:
                own = self.combine(earlier(shared, 1 << level), own)
        results = earlier(shared, 1), b.load(shared, b.thread - team.thread + self.threads - 1)
        b.barrier()
        return results
