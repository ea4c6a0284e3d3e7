"""Kernels in which each thread computes one element or one vector, on its own."""

from collections.abc import Iterator

from chervil.ir import dims, ops
from chervil.ir.graph import Value
from chervil.ir.kernel import Memory
from chervil.ir.strides import unflatten
from chervil.lower.codegen import data_movement
from chervil.lower.codegen.data_movement import Body
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    yield map_kernel(context, *data_movement.copy(context.group.root))


def concat(context: GpuContext) -> Iterator[Scheduled]:
    return (map_kernel(context, shape, body) for shape, body in data_movement.concat(context.anchor))


def append(context: GpuContext) -> Iterator[Scheduled]:
    return concat(_AppendContext(context.group, context.in_memory, context.target))


class _AppendContext(GpuContext):
    def start(self, lanes: int, workgroup_size: int | None = None) -> tuple[Elements, GpuBuilder]:
        _, b = super().start(lanes, workgroup_size)
        return _AppendElements(self.group, self.in_memory, self.target, b), b


class _AppendElements(Elements):
    """New elements may be computed from old ones, and a kernel must not bind a buffer twice if it writes to it."""

    def memory(self, value: Value) -> Memory:
        root = self.group.root
        return super().memory(root if value == ops.under_views(root.node.inputs[0])[0] else value)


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
