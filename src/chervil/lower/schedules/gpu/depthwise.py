"""Depthwise convolution, channels last: a thread takes a vector of channels for adjacent pixels, which share loads."""

from collections.abc import Iterator, Sequence

from chervil.ir import dims, dtypes, ops
from chervil.ir.graph import Value
from chervil.lower.codegen.builder import Reg, Var
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.select.im2col import Depthwise
from chervil.lower.size_estimates import estimate


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    op, (x, w), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, Depthwise)
    window, (_, height, _, channels) = op.window, x.shape
    columns, pixels = result.shape[2], context.target.tuning.pixels_per_thread
    if isinstance(columns, int):
        pixels = -(-columns // -(-columns // pixels))
    e, b = context.start(grid.dividing_lanes(context.target.tuning, channels))
    threads = (*result.shape[:2], dims.ceildiv(columns, pixels), channels // b.lanes)
    with grid.thread_index(b, threads) as (image, row, tile, vector):
        column, channel = tile * pixels, vector * b.lanes + b.along
        accumulators = [b.variable(b.constant(0, dtypes.compute_type(x.dtype), b.lanes)) for _ in range(pixels)]
        with b.loop(0, w.shape[0]) as tap_row:
            y = row * window.strides[0] - window.pads[0][0] + tap_row * window.dilations[0]
            with b.when(b.holds((0, y), (y + 1, height))):
                _add_filter_row(e, window, x, w, [image, y, column, channel, tap_row], accumulators)
        for n, total in enumerate(accumulators):
            with b.when(b.holds((column + n + 1, columns))):
                e.finish([image, row, b.alias(column + n, columns), channel], total.get())
    yield Scheduled(e, grid.workgroups_for(b, threads), 2 * result.type.size * w.shape[0] * w.shape[1])


def _add_filter_row(e: Elements, window: ops.Window, x: Value, w: Value, index: Index, totals: Sequence[Var]) -> None:
    """The microkernel: one row of the filter, unrolled, over input row `y`, for the outputs from `column` on."""
    b, (_, height, width, _), (image, y, column, channel, tap_row) = e.builder, x.shape, index
    zero = b.constant(0, dtypes.compute_type(x.dtype), b.lanes)

    def load(offset: int) -> Reg:
        row, i = b.alias(y, height), column * window.strides[1] - window.pads[1][0] + offset
        inside = b.holds((0, i), (i + 1, width))
        return e.guarded(inside, None, zero, lambda _: e.at(x, [image, row, b.alias(i, width), channel]))

    loaded: dict[int, Reg] = {}
    for tap in range(estimate(w.shape[1])):
        weight = e.at(w, [tap_row, tap, channel])
        for n, total in enumerate(totals):
            if (offset := n * window.strides[1] + tap * window.dilations[1]) not in loaded:
                loaded[offset] = load(offset)
            total.set(loaded[offset].fma(weight, total.get()))
