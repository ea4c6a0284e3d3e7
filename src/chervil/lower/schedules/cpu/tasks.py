"""Divides a kernel's work into tasks, and gives each thread its scratch memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from chervil.ir import dims
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import DType
from chervil.ir.kernel import Access, Memory
from chervil.ir.plan import THREADS
from chervil.ir.strides import strides_of
from chervil.lower.codegen.builder import Builder, Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.codegen.loops import block

MIN_TASK_ELEMENTS = 8192  # less work is not worth handing to another thread
_SHORT_ROW, _FEW_ROWS = 256, 3
WANTED_TASKS = dims.minimum(THREADS - 1, 1) * THREADS * 8  # enough to balance the load; 0 for one thread


def rows_per_task(rows: Dim, elements_per_row: Dim) -> Dim:
    wanted = MIN_TASK_ELEMENTS // dims.maximum(elements_per_row, 1)
    return dims.maximum(dims.minimum(wanted, rows), 1)


class RowBlocks:
    """Divides the indices of `shape` into `count` tasks. Each index costs as much as so many elements.

    Short rows get a loop of their own for the last axis, since dividing by a dynamic size would cost more than a row.
    """

    def __init__(self, shape: Shape, cost: Dim) -> None:
        last = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
        is_short = dims.at_most(cost, _SHORT_ROW) and dims.product(shape[:last]) != 1
        split = last if is_short and not dims.at_most(dims.product(shape[last:]), _FEW_ROWS) else len(shape)
        self._parts = shape[:split], shape[split:]
        outer, inner = map(dims.product, self._parts)
        self._sizes = rows_per_task(outer, inner * cost), rows_per_task(inner, cost)
        self._grid = dims.ceildiv(outer, self._sizes[0]), dims.ceildiv(inner, self._sizes[1])
        self.count = dims.product(self._grid)

    @contextmanager
    def each(self, b: Builder, task: Dim) -> Iterator[list[Dim]]:
        index: list[Dim] = []
        with ExitStack() as loops:
            for number, size, part in zip(b.unflatten(task, self._grid), self._sizes, self._parts):
                if part:
                    index += b.unflatten(loops.enter_context(block(b, number, size, dims.product(part))), part)
            yield index


def for_rows(b: Builder, shape: Shape, cost: Dim, body: Callable[[Index], None]) -> Dim:
    """Run `body` at each index of `shape`, and return the number of tasks."""
    blocks = RowBlocks(shape, cost)
    with blocks.each(b, *b.task(blocks.count)) as index:
        body(index)
    return blocks.count


class ScratchArray:
    """An array that each thread has to itself."""

    def __init__(self, b: Builder, memory: Memory, start: Dim, shape: Shape, skew: int) -> None:
        self._b, self._memory, self._start = b, memory, start
        self._strides = (1, *(stride + skew * (axis == 0) for axis, stride in enumerate(strides_of(shape))))

    @property
    def start(self) -> Access:
        return Access(self._memory, self._b.index(self._start).register)

    def load(self, *index: Dim, mask: Reg | None = None) -> Reg:
        return self._b.load(self._memory, self._offset(index), mask)

    def store(self, index: Index, value: Reg, mask: Reg | None = None) -> Reg:
        self._b.store(self._memory, self._offset(index), value, mask)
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
