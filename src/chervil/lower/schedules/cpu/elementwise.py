"""Schedules that visit each index once: elementwise operators, copies and concatenation."""

from collections.abc import Iterator

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim, Shape
from chervil.ir.strides import unflatten
from chervil.lower.codegen import data_movement, loops
from chervil.lower.codegen.data_movement import Body
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    yield map_over(context, *data_movement.copy(context.group.root))


def concat(context: CpuContext) -> Iterator[Scheduled]:
    return (map_over(context, shape, body) for shape, body in data_movement.concat(context.anchor))


def map_over(context: CpuContext, shape: Shape, body: Body, cost: Dim = 1, scalar: bool = False) -> Scheduled:
    """Run `body` over `shape`, in vectors along as many of the last axes as are contiguous in every operand."""
    split, contiguous = context.last_run(shape, body)
    rows, length = dims.product(shape[:split]), dims.product(shape[split:])
    scalar = scalar or (not contiguous and dims.at_most(length, 4)) or length == 1
    e = context.elements(1 if scalar else context.target.lanes(dtypes.FLOAT32))
    b = e.builder
    block_rows = tasks.rows_per_task(rows, length * cost)
    count = dims.maximum(tasks.MIN_TASK_ELEMENTS // b.lanes // dims.maximum(cost, 1), 1)
    grid = dims.ceildiv(rows, block_rows), dims.ceildiv(dims.ceildiv(length, b.lanes), count)
    row_block, column_block = b.task(*grid)
    with loops.block(b, row_block, block_rows, rows) as row:
        outer = b.unflatten(row, shape[:split])
        short = scalar and cost == 1 and dims.at_most(length, 4)
        vectors = loops.vectors(b, length) if grid[1] == 1 else loops.vectors(b, length, column_block * count, count)
        for position, mask in ((i, None) for i in loops.each(b, length)) if short else vectors:
            body(e, [*outer, *unflatten(position, shape[split:])], mask)
    return Scheduled(e, dims.product(grid))
