"""A pass of an FFT, with a thread for each butterfly."""

from collections.abc import Iterator

from chervil.lower.schedules import butterflies
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import GpuContext


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    (e, b), threads = context.start(1), butterflies.shape_of(context.anchor)
    with grid.thread_index(b, threads) as index:
        butterflies.transform(e, context.anchor, index)
    yield Scheduled(e, grid.workgroups_for(b, threads))
