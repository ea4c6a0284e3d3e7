"""Shares work out among a CPU's threads."""

from collections.abc import Callable, Sequence

from chervil.ir import dims
from chervil.ir.dims import Dim, Shape
from chervil.ir.plan import THREADS
from chervil.lower.codegen.builder import Builder
from chervil.lower.codegen.loops import block

TASK_ELEMENTS = 8192  # about the least work that is worth handing to another thread
WANTED_TASKS = dims.minimum(THREADS - 1, 1) * THREADS * 8  # enough for threads to even out; 0 for one thread


def rows_per_task(rows: Dim, elements_per_row: Dim) -> Dim:
    wanted = TASK_ELEMENTS // dims.maximum(elements_per_row, 1)
    return dims.maximum(dims.minimum(wanted, rows), 1)


def for_rows(b: Builder, shape: Shape, cost: Dim, body: Callable[[Sequence[Dim]], None]) -> Dim:
    """Run `body` at each index of `shape`, and return the number of tasks."""
    rows = dims.product(shape)
    height = rows_per_task(rows, cost)
    tasks = dims.ceildiv(rows, height)
    with block(b, b.task(tasks)[0], height, rows) as row:
        body(b.unflatten(row, shape))
    return tasks
