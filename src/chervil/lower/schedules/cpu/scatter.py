"""Scatter: a copy of the operand, and then the updates."""

from collections.abc import Iterator

from chervil.ir import dims
from chervil.lower.codegen import data_movement, loops
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu.elementwise import map_over


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    x, updates = context.anchor.inputs[:2]
    yield map_over(context, *data_movement.copy(x))
    # Where an index picks whole rows, no two lanes meet.
    has_rows = len(context.anchor.inputs) - 2 < x.rank and not dims.at_most(x.shape[-1], 2)
    e = context.elements(context.target.lanes(x.dtype) if has_rows else 1)
    b, (*outer, length) = e.builder, updates.shape or (1,)
    with b.loop(0, dims.product(outer)) as flat:  # one task, since updates to one element have an order
        row = b.unflatten(flat, outer)
        for position, mask in loops.vectors(b, length) if has_rows else ((n, None) for n in loops.each(b, length)):
            data_movement.update(e, context.anchor, [*row, position][: updates.rank], mask)
    yield Scheduled(e, 1)
