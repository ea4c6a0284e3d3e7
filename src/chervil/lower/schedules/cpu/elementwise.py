"""Schedules that visit each index once: elementwise operators, copies and concatenation."""

from collections.abc import Iterator
from dataclasses import replace

from chervil.ir import dims, dtypes, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.strides import unflatten
from chervil.lower.codegen import data_movement, loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.data_movement import Body
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks, transposing
from chervil.lower.select import views


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    fits, transposed = transposing.schedule(context) or (0, None)
    if transposed:
        yield transposed
    if fits != 1:
        plain = map_over(context, *_copy(context))
        yield replace(plain, tasks=plain.tasks * (1 - fits))


def _copy(context: CpuContext) -> tuple[Shape, Body]:
    """Where the last axis merges others, as after tiling, the loops take those apart, so that no index is divided."""
    root = source = context.group.root
    while isinstance(source.op, ops.Reshape) and source.node.inputs[0] not in context.in_memory:
        source = source.node.inputs[0]
    if source.rank <= root.rank or dims.at_most(source.shape[-1], 4) or context.is_contiguous(root, root.rank - 1):
        return data_movement.copy(root)

    def body(e: Elements, index: Index, mask: Reg | None) -> None:
        e.write(views.reshaped_index(index, source.shape, root.shape), e.at(source, index, mask), mask)

    return source.shape, body


def concat(context: CpuContext) -> Iterator[Scheduled]:
    return (map_over(context, shape, body) for shape, body in data_movement.concat(context.anchor))


def _only_moves(context: CpuContext) -> bool:
    """Whether it only concatenates or gathers rows in memory. Wider vectors then amortise the index arithmetic."""
    node = context.group.root.node
    is_stored = all(
        ops.under_views(x)[0] in context.in_memory
        for x in node.inputs[: 1 if isinstance(node.op, ops.Gather) else None]
    )
    return isinstance(node.op, ops.Concat | ops.Gather) and is_stored and node.output.dtype != dtypes.BOOL


def map_over(context: CpuContext, shape: Shape, body: Body, cost: Dim = 1, scalar: bool = False) -> Scheduled:
    """Run `body` over `shape`, in vectors along as many of the last axes as are contiguous in every operand."""
    split, contiguous = context.last_run(shape, body)
    length = dims.product(shape[split:])
    scalar = scalar or (not contiguous and dims.at_most(length, 4)) or length == 1
    lanes = context.target.lanes(dtypes.FLOAT32)
    wide = 4 * context.target.vector_bytes // context.group.root.dtype.itemsize
    e = context.elements(1 if scalar else wide if contiguous and length % wide == 0 and _only_moves(context) else lanes)
    b = e.builder
    rows = tasks.RowBlocks(shape[:split], length * cost)
    count = dims.maximum(tasks.MIN_TASK_ELEMENTS // b.lanes // dims.maximum(cost, 1), 1)
    grid = rows.count, dims.ceildiv(dims.ceildiv(length, b.lanes), count)
    row_block, column_block = b.task(*grid)
    with rows.each(b, row_block) as outer:
        short = scalar and cost == 1 and dims.at_most(length, 4)
        vectors = loops.vectors(b, length) if grid[1] == 1 else loops.vectors(b, length, column_block * count, count)
        for position, mask in ((i, None) for i in loops.each(b, length)) if short else vectors:
            body(e, [*outer, *unflatten(position, shape[split:])], mask)
    return Scheduled(e, dims.product(grid))
