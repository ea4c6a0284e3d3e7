"""Packs weights that arrive with each run, as a JAX function's do, reading them in memory order."""

from collections.abc import Iterator

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.graph import Op, TensorType, Value
from chervil.lower.codegen import loops
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.select import im2col, views

_ROWS = 8  # as many streams as a hardware prefetcher follows


@frozen
class PackPanels(Op):
    """`im2col.packed`. A plain copy would go down each panel, and so use a few bytes of every page at a time."""

    nr: int
    label = "pack"

    def infer(self, *inputs: TensorType) -> TensorType:
        *batch, k, n = inputs[0].shape
        return TensorType(inputs[0].dtype, (*batch, dims.ceildiv(n, self.nr), k, self.nr))


def packed(b: Value, nr: int) -> Value:
    is_input = isinstance(ops.under_views(b)[0].op, ops.Input)
    if is_input and not dims.symbols_of(*b.shape[-2:]) and views.strides_of(b)[-1] == 1:
        return build.apply(PackPanels(nr), b)
    return views.stored(im2col.packed(b, nr))


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    (x,), (*batch, panels, k, nr) = context.anchor.inputs, context.anchor.output.shape
    e = context.elements(context.target.lanes(x.dtype))
    b, n = e.builder, x.shape[-1]
    block_k = _ROWS * dims.ceildiv(tasks.rows_per_task(k, n), _ROWS)
    grid = (*batch, dims.ceildiv(k, block_k))
    *matrix, k_block = b.task(*grid)
    with loops.block(b, k_block, block_k // _ROWS, dims.ceildiv(k, _ROWS)) as group:
        with b.loop(0, panels) as panel:
            with loops.block(b, group, _ROWS, k) as row:
                for start in range(0, dims.evaluate(nr, {}), b.lanes):
                    column = panel * nr + start + b.lane
                    inside = b.holds((column + 1, n))
                    element = e.at(x, [*matrix, row, b.alias(column, n)], inside)
                    element = element if inside is None else inside.select(element, 0)
                    e.finish([*matrix, panel, row, start + b.lane], element)
    yield Scheduled(e, dims.product(grid))
