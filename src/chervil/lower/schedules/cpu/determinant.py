"""Determinants by Gaussian elimination with partial pivoting. Small matrices go side by side, one in each lane."""

from collections.abc import Iterator

from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.elementwise import map_over

_MAX_UNROLLED_SIDE = 4


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    (x,) = context.anchor.inputs
    side = x.shape[-1]

    def in_registers(e: Elements, index: Index, mask: Reg | None) -> None:
        sides = range(dims.evaluate(side, {}))
        rows = [[e.at(x, [*index, row, column], mask) for column in sides] for row in sides]
        e.finish(index, _of_rows(rows, e.builder.constant(1, x.dtype)), mask)

    def in_memory(index: Index) -> None:
        b = e.builder
        (matrix,) = tasks.scratch_arrays(e, x.dtype, (side, (vectors := dims.ceildiv(side, b.lanes)) * b.lanes))
        with b.loop(0, side) as row:
            for column, mask in loops.vectors(b, side):
                matrix.store([row, column], e.at(x, [*index, row, column], mask))
        product = b.variable(b.constant(1, x.dtype))
        with b.loop(0, side) as k:
            best, pivot = b.variable(b.index(k)), b.variable(matrix.load(k, k))
            with b.loop(k + 1, side) as row:
                is_larger = _is_larger(entry := matrix.load(row, k), pivot.get())
                best.set(is_larger.select(b.index(row), best.get()))
                pivot.set(is_larger.select(entry, pivot.get()))
            other: Dim = b.bind(best.get(), side)
            product.set(product.get() * b.index(other).equals(b.index(k)).select(pivot.get(), -pivot.get()))
            with b.loop(k // b.lanes, vectors) as vector:
                upper, lower = (matrix.load(row, vector * b.lanes + b.lane) for row in (k, other))
                matrix.store([k, vector * b.lanes + b.lane], lower)
                matrix.store([other, vector * b.lanes + b.lane], upper)
            with b.loop(k + 1, side) as row:
                factor = _factor(matrix.load(row, k), pivot.get())
                with b.loop(k // b.lanes, vectors) as vector:
                    column = vector * b.lanes + b.lane
                    matrix.store([row, column], matrix.load(row, column) - factor * matrix.load(k, column))
        e.finish(index, product.get())

    if isinstance(side, int) and side <= _MAX_UNROLLED_SIDE:
        yield map_over(context, x.shape[:-2], in_registers, side**3)
    else:
        e = context.elements(context.target.lanes(x.dtype))
        yield Scheduled(e, tasks.for_rows(e.builder, x.shape[:-2], side * side * side, in_memory))


def _of_rows(rows: list[list[Reg]], product: Reg) -> Reg:
    while rows:
        top, *rest = rows
        for n, row in enumerate(rest):
            swaps = _is_larger(row[0], top[0])
            top, rest[n] = ([swaps.select(*pair) for pair in zip(*order)] for order in ((row, top), (top, row)))
            product = swaps.select(-product, product)
        product = product * top[0]
        rows = [[x - _factor(row[0], top[0]) * y for x, y in zip(row[1:], top[1:])] for row in rest]
    return product


def _is_larger(entry: Reg, pivot: Reg) -> Reg:
    """NaN is the largest, so that it reaches the result."""
    return (abs(entry) > abs(pivot)) | ~entry.equals(entry)


def _factor(entry: Reg, pivot: Reg) -> Reg:
    """A pivot of 0 has only zeros below it."""
    return pivot.equals(0).select(0, entry / pivot)
