"""Scatter: a copy of the operand, and then the updates."""

from collections.abc import Iterator

from chervil.lower.codegen import data_movement
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu.elementwise import map_over


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    x, updates = context.anchor.inputs[:2]
    yield map_over(context, *data_movement.copy(x))
    e = context.elements(1)
    with e.builder.loop(0, updates.type.size) as flat:  # one task, since updates to one element have an order
        data_movement.update(e, context.anchor, e.builder.unflatten(flat, updates.shape))
    yield Scheduled(e, 1)
