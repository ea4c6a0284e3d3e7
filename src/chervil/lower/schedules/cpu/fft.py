"""A pass of an FFT. Where there are many signals, each has a lane."""

from collections.abc import Iterator

from chervil.lower.codegen.elements import Index
from chervil.lower.schedules import butterflies
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.select.fourier import FftPass


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    op, shape = context.anchor_op(FftPass), butterflies.shape_of(context.anchor)
    e = context.elements(op.lanes)

    def body(index: Index) -> None:
        row = index[0] * op.lanes + e.builder.lane if op.lanes > 1 else index[0]
        butterflies.transform(e, context.anchor, [row, *index[1:]])

    yield Scheduled(e, tasks.for_rows(e.builder, (shape[0] // op.lanes, *shape[1:]), 8 * op.radix * op.lanes, body))
