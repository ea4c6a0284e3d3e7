"""Packs weights that arrive with each run, as those of a JAX function do, in the order in which they lie."""

from collections.abc import Iterator
from dataclasses import dataclass

from chervil.ir import build, dims, ops
from chervil.ir.graph import Op, TensorType, Value
from chervil.lower.codegen import loops
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.context import Context
from chervil.lower.select import im2col, views

_ROWS = 8  # as many streams as a processor fetches ahead by itself


@dataclass(frozen=True)
class Panels(Op):
    """`forms.packed`. A plain copy would go down each panel, and so use a few bytes of every page at a time."""

    columns: int

    def infer(self, *inputs: TensorType) -> TensorType:
        *batch, depth, width = inputs[0].shape
        return TensorType(inputs[0].dtype, (*batch, dims.ceildiv(width, self.columns), depth, self.columns))

    @property
    def label(self) -> str:
        return "pack"


def packed(b: Value, columns: int) -> Value:
    is_given = isinstance(ops.under_views(b)[0].op, ops.Input)
    if is_given and not dims.symbols_of(*b.shape[-2:]) and views.strides_of(b)[-1] == 1:
        return build.apply(Panels(columns), b)
    return views.stored(im2col.packed(b, columns))


def schedule(context: Context) -> Iterator[Scheduled]:
    (x,), (*batch, panels, depth, columns) = context.anchor.inputs, context.anchor.output.shape
    e = context.elements(context.lanes(x.dtype))
    b, width = e.builder, x.shape[-1]
    height = _ROWS * dims.ceildiv(tasks.rows_per_task(depth, width), _ROWS)
    grid = (*batch, dims.ceildiv(depth, height))
    *matrix, band = b.task(*grid)
    with loops.block(b, band, height // _ROWS, dims.ceildiv(depth, _ROWS)) as group:
        with b.loop(0, panels) as panel:
            with loops.block(b, group, _ROWS, depth) as row:
                for start in range(0, dims.evaluate(columns, {}), b.lanes):
                    column = panel * columns + start + b.lane
                    inside = b.holds((column + 1, width))
                    element = e.at(x, [*matrix, row, b.alias(column, width)], inside)
                    element = element if inside is None else inside.select(element, 0)
                    e.finish([*matrix, panel, row, start + b.lane], element)
    yield Scheduled(e, dims.product(grid))
