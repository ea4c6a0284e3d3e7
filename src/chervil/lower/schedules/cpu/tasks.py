"""Divides a kernel's work into tasks, and gives each thread its scratch memory."""

from collections.abc import Callable, Iterator

from chervil.ir import dims
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import DType
from chervil.ir.kernel import Memory
from chervil.ir.plan import THREADS
from chervil.ir.strides import strides_of
from chervil.lower.codegen.builder import Builder, Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.codegen.loops import block

MIN_TASK_ELEMENTS = 8192  # less work is not worth handing to another thread
WANTED_TASKS = dims.minimum(THREADS - 1, 1) * THREADS * 8  # enough to balance the load; 0 for one thread


def rows_per_task(rows: Dim, elements_per_row: Dim) -> Dim:
    wanted = MIN_TASK_ELEMENTS // dims.maximum(elements_per_row, 1)
    return dims.maximum(dims.minimum(wanted, rows), 1)


def for_rows(b: Builder, shape: Shape, cost: Dim, body: Callable[[Index], None]) -> Dim:
    """Run `body` at each index of `shape`, and return the number of tasks."""
    rows = dims.product(shape)
    block_rows = rows_per_task(rows, cost)
    tasks = dims.ceildiv(rows, block_rows)
    with block(b, b.task(tasks)[0], block_rows, rows) as row:
        body(b.unflatten(row, shape))
    return tasks


class ScratchArray:
    """An array that each thread has to itself."""

    def __init__(self, b: Builder, memory: Memory, start: Dim, shape: Shape, skew: int) -> None:
        self._b, self._memory, self._start = b, memory, start
        self._strides = (1, *(stride + skew * (axis == 0) for axis, stride in enumerate(strides_of(shape))))

    def load(self, *index: Dim, mask: Reg | None = None) -> Reg:
        return self._b.load(self._memory, self._offset(index), mask)

    def store(self, index: Index, value: Reg) -> Reg:
        self._b.store(self._memory, self._offset(index), value)
        return value

    def _offset(self, index: Index) -> Dim:
        return dims.dot((self._start, *index), self._strides)


def scratch_arrays(
    e: Elements, dtype: DType, *shapes: Shape, skew: int = 0, name: str = "arrays"
) -> Iterator[ScratchArray]:
    """Row-major arrays in one buffer. In those of rank 3, `skew` elements of padding follow each plane."""
    skews = [skew if len(shape) == 3 else 0 for shape in shapes]
    sizes = [dims.product(shape) + shape[0] * padding for shape, padding in zip(shapes, skews)]
    memory, start = e.scratch(name, dtype, dims.total(sizes) * THREADS), e.builder.thread * dims.total(sizes)
    for n, shape in enumerate(shapes):
        yield ScratchArray(e.builder, memory, start + dims.total(sizes[:n]), shape, skews[n])
