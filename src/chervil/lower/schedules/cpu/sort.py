"""Sorts, with a task for each row: a heap where few elements are kept, and otherwise merge sort."""

from collections.abc import Iterator

from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.kernel import Memory
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Builder, Reg
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.heap import Heap
from chervil.lower.schedules.merging import merge
from chervil.lower.select.sorting import LAST

_MIN_DISCARDED = 32  # times the elements that are kept, for a heap to be faster


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    (rows, length), count = context.anchor.inputs[0].shape, context.anchor.output.shape[1]
    keeps_few = 0 if count == length else dims.less(_MIN_DISCARDED * count, length)
    if keeps_few != 0:
        yield Scheduled(_heap_select(context), rows * keeps_few * dims.minimum(count, 1))
    if keeps_few != 1:
        yield Scheduled(_merge_sort(context), rows * (1 - keeps_few))


def _heap_select(context: CpuContext) -> Elements:
    """The heap has the complements of the smallest elements so far. Most vectors have none that beats its top."""
    e, (x,) = context.elements(context.target.lanes(INT64)), context.anchor.inputs
    b, (rows, length), count = e.builder, x.shape, context.anchor.output.shape[1]
    (row,), heap, (lanes,) = b.task(rows), Heap(e, count), tasks.scratch_arrays(e, INT64, (b.lanes,))
    with b.loop(0, count) as position:
        heap.items.store([position], b.constant(~LAST, INT64))
    heap.size.set(b.index(count))
    for position, mask in loops.vectors(b, length):
        vector = ~e.at(x, [row, position], mask).splat(b.lanes)
        vector = vector if mask is None else mask.select(vector, ~LAST)
        with b.when((vector > heap.items.load(0)).any()):
            lanes.store([b.lane], vector)
            with b.loop(0, b.lanes) as lane, b.when((item := lanes.load(lane)) > heap.items.load(0)):
                heap.replace_top(item)
    with b.loop(0, count) as position:
        e.finish([row, count - 1 - position], ~heap.pop())
    return e


def _merge_from_both_ends(b: Builder, memory: Memory, source: Dim, destination: Dim, run: Dim) -> None:
    """Of two runs of one length. Half of the elements from each end exhaust neither, so nothing tests a bound."""
    fronts = [b.variable(b.index(source + n * run)) for n in (0, 1)]
    backs = [b.variable(b.index(source + n * run - 1)) for n in (1, 2)]
    with b.loop(0, run) as n:
        for places, step, target in ((fronts, 1, n), (backs, -1, 2 * run - 1 - n)):
            i, j = (x.get() for x in places)
            first, second = (b.load(memory, b.bind(x)) for x in (i, j))
            takes_first = first <= second if step == 1 else second < first
            b.store(memory, destination + target, takes_first.select(first, second))
            places[0].set(i + takes_first.cast(INT64) * step)
            places[1].set(j + (~takes_first).cast(INT64) * step)


def _merge_sort(context: CpuContext) -> Elements:
    e, (x,) = context.elements(1), context.anchor.inputs
    b, (rows, length) = e.builder, x.shape
    (row,), runs = b.task(rows), e.scratch("runs", INT64, 2 * rows * length)
    with b.loop(0, length) as position:
        b.store(runs, 2 * row * length + position, e.at(x, [row, position]))
    source, span = b.variable(b.index(2 * row * length)), b.variable(b.index(1))

    def merge_pairs() -> Reg:
        start, run, size = source.get(), span.get(), b.index(length)
        destination = b.index((4 * row + 1) * length) - start  # the row's other half
        with b.loop(0, b.bind((size + 2 * run - 1) / (2 * run))) as pair:
            first = b.index(pair) * 2 * run
            middle, end = (first + run).at_most(size), (first + 2 * run).at_most(size)
            with b.when(is_even := (end - first).equals(2 * run)):
                _merge_from_both_ends(b, runs, b.bind(start + first), b.bind(destination + first), b.bind(run))
            with b.when(~is_even):
                pop = merge(b, runs, start + first, start + middle, start + end, b.index(0))
                with b.loop(b.bind(destination + first), b.bind(destination + end)) as place:
                    b.store(runs, place, pop())
        source.set(destination)
        span.set(2 * run)
        return 2 * run < size

    b.repeat(merge_pairs)
    start = b.bind(source.get())
    with b.loop(0, context.anchor.output.shape[1]) as position:
        e.finish([row, position], b.load(runs, start + position))
    return e
