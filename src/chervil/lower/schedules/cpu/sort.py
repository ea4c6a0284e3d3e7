"""Merge sort, with a task for each row."""

from collections.abc import Iterator

from chervil.ir.dtypes import INT64
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.merging import merge


def schedule(context: CpuContext) -> Iterator[Scheduled]:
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
    yield Scheduled(e, rows)
