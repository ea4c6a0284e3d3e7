"""Kernels in which each thread computes one element or one vector, on its own."""

from collections.abc import Iterator

from chervil.ir import dims
from chervil.ir.strides import unflatten
from chervil.lower.codegen import data_movement
from chervil.lower.codegen.data_movement import Body
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import GpuContext


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    yield map_kernel(context, *data_movement.copy(context.group.root))


def concat(context: GpuContext) -> Iterator[Scheduled]:
    return (map_kernel(context, shape, body) for shape, body in data_movement.concat(context.anchor))


def map_kernel(context: GpuContext, shape: dims.Shape, body: Body) -> Scheduled:
    """Gives each thread an element of `shape`, or a vector along as many of its last axes as are contiguous."""
    split, contiguous = context.last_run(shape, body)
    length = dims.product(shape[split:])
    e, b = context.start(grid.lanes_for(context.target.tuning, length) if contiguous else 1)
    threads = (*shape[:split], dims.ceildiv(length, b.lanes))
    with grid.thread_index(b, threads) as (*outer, vector):
        for position, mask in grid.vector_at(b, vector * b.lanes, length):
            body(e, [*outer, *unflatten(position, shape[split:])], mask)
    return Scheduled(e, grid.workgroups_for(b, threads))
