"""Depthwise convolution, channels last: a worker takes a vector of channels for a run of pixels, which share loads."""

from collections.abc import Iterator

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import Context
from chervil.lower.select.im2col import Depthwise


def schedule(context: Context) -> Iterator[Scheduled]:
    op, (x, w), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, Depthwise) and isinstance(w.shape[1], int)
    (tap_rows, tap_columns), (_, height, width, channels) = (w.shape[0], w.shape[1]), x.shape
    window, columns, run = op.window, result.shape[2], context.target.tuning.pixels
    if isinstance(columns, int):
        run = -(-columns // -(-columns // run))
    e, b = context.start(grid.dividing_lanes(context.target.tuning, channels))
    zero = b.constant(0, dtypes.compute_type(x.dtype), b.lanes)
    places = (*result.shape[:2], dims.ceildiv(columns, run), channels // b.lanes)

    with grid.one_each(b, places) as (image, row, number, vector):
        channel = vector * b.lanes + b.along

        def read(y: Dim, step: int) -> Reg:
            column = number * run * window.strides[1] - window.pads[1][0] + step
            inside = b.holds((0, column), (column + 1, width))
            return e.guarded(inside, None, zero, lambda _: e.at(x, [image, y, b.alias(column, width), channel]))

        sums = [b.variable(zero) for _ in range(run)]
        with b.loop(0, tap_rows) as tap_row:
            y = row * window.strides[0] - window.pads[0][0] + tap_row * window.dilations[0]
            with b.when(b.holds((0, y), (y + 1, height))):
                loaded: dict[int, Reg] = {}
                for tap in range(tap_columns):
                    weight = e.at(w, [tap_row, tap, channel])
                    for n, total in enumerate(sums):
                        if (step := n * window.strides[1] + tap * window.dilations[1]) not in loaded:
                            loaded[step] = read(b.alias(y, height), step)
                        total.set(loaded[step].fma(weight, total.get()))
        for n, total in enumerate(sums):
            with b.when(b.holds((number * run + n + 1, columns))):
                e.finish([image, row, b.alias(number * run + n, columns), channel], total.get())
    yield Scheduled(e, grid.groups_for(b, places), 2 * result.type.size * tap_rows * tap_columns)
