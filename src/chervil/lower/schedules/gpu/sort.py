"""Merge sort. A workgroup sorts a tile in registers and shared memory, and each further launch merges pairs of runs.

Each thread makes a few consecutive elements of a merge. A run keeps only those that can still be among the first k.
"""

from collections.abc import Iterator
from functools import partial

from chervil.ir import dims, kernel
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.kernel import Memory
from chervil.ir.plan import ROUND
from chervil.lower.codegen.builder import Reg, both
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.reductions import RowThreads
from chervil.lower.schedules.merging import merge
from chervil.lower.select.sorting import LAST, Sort

_ITEMS = 7  # for each thread; an odd number avoids bank conflicts
_SERIAL_ITEMS = 16  # where threads share nothing
_UNKNOWN_LENGTH = 448  # a tile for rows of any length
_MAX_LENGTH = 1 << 30


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    sort = _MergeSort(context)
    if sort.is_sparse:
        yield from sort.compact()
    yield sort.sort_tiles()
    if not sort.is_one_tile:
        if sort.rounds != 0:
            yield sort.merge_pairs(is_last=False)
        yield sort.merge_pairs(is_last=True)


class _MergeSort:
    """The runs of each row lie end to end, on one of two sides of a scratch buffer in turn."""

    def __init__(self, context: GpuContext) -> None:
        op, target = context.anchor_op(Sort), context.target
        self.context, self.count, self.x = context, op.count, context.anchor.inputs[0]
        self.rows, self.length = self.x.shape
        longest = int(min(dims.bounds(self.length)[1], _MAX_LENGTH))
        self.threads, self.items, self.step = 1, min(_SERIAL_ITEMS, longest), 2 * _SERIAL_ITEMS
        if target.tuning.threads_per_row > 1 and longest > _SERIAL_ITEMS:
            wanted = -(-(longest if longest < _MAX_LENGTH else _UNKNOWN_LENGTH) // _ITEMS)
            most = min(256, target.max_workgroup_size, target.shared_bytes // (8 * _ITEMS))
            self.threads = min(1 << (wanted - 1).bit_length(), 1 << (most.bit_length() - 1))
            self.items = self.step = _ITEMS
        self.tile = self.threads * self.items
        self.is_one_tile = longest <= self.tile
        self.is_sparse = op.is_sparse and not self.is_one_tile
        # A thread merges `step` elements, so that must divide the length of a merged run.
        self.kept = dims.ceildiv(self.count, self.step) * self.step
        self.tiles = 1 if self.is_one_tile else dims.ceildiv(self.length, self.tile)
        self.capacity = self.length
        if not self.is_sparse and self.count != self.length:
            self.capacity = dims.minimum(self.length, self.tiles * self.kept)
        spans = (self.tile << n for n in range(1, 31))
        self.rounds = dims.total(dims.less(span, self.length) for span in spans if span < longest)  # before the last

    def _runs(self, e: Elements) -> Memory:
        return e.scratch("runs", INT64, 2 * self.rows * self.capacity)

    def _start(self, side: Dim, row: Dim) -> Dim:
        return (side * self.rows + row) * self.capacity

    def _lengths(self, e: Elements) -> Memory:
        return e.scratch("lengths", INT32, self.rows)

    def _length(self, e: Elements, row: Dim) -> Reg:
        return e.builder.load(self._lengths(e), row) if self.is_sparse else e.builder.index(self.length)

    def compact(self) -> Iterator[Scheduled]:
        """Copies all but LAST. Their order varies from run to run, which sorting undoes."""
        e, b = self.context.start(1)
        with grid.thread_index(b, (self.rows,)) as (row,):
            b.store(self._lengths(e), row, b.index(0))
        yield Scheduled(e, grid.workgroups_for(b, (self.rows,)))
        e, b = self.context.start(1)
        with grid.thread_index(b, self.x.shape) as (row, position):
            element = e.at(self.x, [row, position])
            with b.when(element < LAST):
                place, counter = b.fresh(INT32), kernel.Access(self._lengths(e), b.index(row).register)
                b.emit(kernel.Atomic(place.register, kernel.AtomicOp.ADD, counter, (b.index(1).register,)))
                b.store(self._runs(e), self._start(1, row) + b.bind(place), element)
        yield Scheduled(e, grid.workgroups_for(b, self.x.shape))

    def sort_tiles(self) -> Scheduled:
        e, b = self.context.start(1, max(self.threads, self.context.target.tuning.workgroup_size))
        team = RowThreads(b, self.threads, (self.rows, self.tiles))
        row, tile = team.index
        left = self._length(e, row) - b.index(tile * self.tile)

        def read(position: Dim, mask: Reg | None) -> Reg:
            if self.is_sparse:
                return b.load(self._runs(e), self._start(1, row) + position)
            return e.at(self.x, [row, b.alias(position, self.length)])

        with b.when(left > 0 if self.is_sparse and self.threads == 1 else None):
            places = [item * self.threads + team.thread for item in range(self.items)]
            last = b.constant(LAST, INT64)
            own = [e.guarded(b.index(i) < left, None, last, partial(read, tile * self.tile + i)) for i in places]
            for low, high in _network(self.items):
                is_in_order, a, z = own[low] < own[high], own[low], own[high]
                own[low], own[high] = is_in_order.select(a, z), is_in_order.select(z, a)
            for item, element in enumerate(own if self.threads == 1 else self._merged_in_workgroup(b, team, own)):
                place = team.thread * self.items + item
                if self.is_one_tile:
                    with b.when(both(team.is_active, b.holds((place + 1, self.count)))):
                        e.finish([row, b.alias(place, self.count)], element)
                    continue
                run = dims.minimum(self.tile, self.kept)
                with b.when(both(team.is_active, b.index(place) < left, b.holds((place + 1, run)))):
                    b.store(self._runs(e), self._start(0, row) + tile * run + place, element)
        return Scheduled(e, team.workgroups * dims.minimum(self.count, 1))

    def _merged_in_workgroup(self, b: GpuBuilder, team: RowThreads, elements: list[Reg]) -> list[Reg]:
        shared, own = b.shared(INT64, b.workgroup_size * self.items), list(map(b.variable, elements))
        with b.loop(0, self.threads.bit_length() - 1) as level:
            for item, element in enumerate(own):
                b.store(shared, b.thread * self.items + item, element.get())
            b.barrier()
            threads = b.index(1) << b.index(level)
            run, number = threads * self.items, b.index(b.thread) & (2 * threads - 1)
            start = (b.index(b.thread) - number) * self.items
            pop = merge(b, shared, start, start + run, start + 2 * run, number * self.items)
            for element in own:
                element.set(pop())
            b.barrier()
        return [element.get() for element in own]

    def merge_pairs(self, is_last: bool) -> Scheduled:
        e, b = self.context.start(1)
        level, results = (self.rounds, self.count) if is_last else (ROUND, self.capacity)
        threads = self.rows, dims.ceildiv(results, self.step)
        with grid.thread_index(b, threads) as (row, part):
            span, length, kept = b.index(self.tile) << b.index(level), self._length(e, row), b.index(self.kept)
            run, first = span.at_most(kept), part * self.step
            spans = length / span
            total = spans * run + (length - spans * span).at_most(run)
            merged = run + run.at_most(kept - run)
            pair = b.index(0) if is_last else b.index(first) / merged
            skipped, start = b.index(first) - pair * merged, b.index(self._start(level % 2, row))
            pairs = (total + 2 * run - 1) / (2 * run)
            with b.when(None if is_last else pair < pairs):
                size = (total - 2 * run * pair).at_most(2 * run)
                start += 2 * run * pair
                left = size - skipped
                pop = merge(b, self._runs(e), start, start + size.at_most(run), start + size, skipped.at_most(size))
                stop = b.index(self.count - first) if is_last else left
                with b.loop(0, b.bind(stop.at_most(self.step).at_least(0)), self.step) as item:
                    if is_last:
                        e.finish([row, b.alias(first + item, self.count)], pop())
                    else:
                        b.store(self._runs(e), self._start(1 - level % 2, row) + first + item, pop())
        workgroups = grid.workgroups_for(b, threads)
        return Scheduled(e, workgroups * dims.minimum(self.count, 1), rounds=1 if is_last else self.rounds)


def _network(count: int) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge sort."""
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for distance in (run >> halvings for halvings in range(level + 1)):
            for low in range(distance % run, count - distance):
                is_lower = (low - distance % run) // distance % 2 == 0
                if is_lower and low // (2 * run) == (low + distance) // (2 * run):
                    yield low, low + distance
