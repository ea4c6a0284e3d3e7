"""Depthwise convolution, channels last: a run of pixels shares its loads and its weights in registers."""

from collections.abc import Iterator

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.context import Context
from chervil.lower.schedules.size_estimates import estimate
from chervil.lower.select.im2col import Depthwise

_LINE = 64  # bytes of a cache line


def schedule(context: Context) -> Iterator[Scheduled]:
    op, (x, w), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, Depthwise) and isinstance(w.shape[1], int)
    (tap_rows, tap_columns), (_, height, width, channels) = (w.shape[0], w.shape[1]), x.shape
    (down, across), (spread_down, spread), ((top, _), (left, _)) = (
        op.window.strides,
        op.window.dilations,
        op.window.pads,
    )
    columns = result.shape[2]
    dtype = dtypes.compute_type(x.dtype)
    e = context.elements(context.lanes(dtype))
    b = e.builder
    streams = estimate(dims.product(x.shape[1:])) * x.dtype.itemsize > context.target.cache_bytes and down * across <= 9

    def pixels(image: Dim, row: Dim, first: Dim, count: int, inside: bool) -> None:
        origin = row * down - top
        start = dims.maximum(dims.ceildiv(-origin, spread_down), 0)
        # A line's first pixel is read in place of padding, so lines without one are skipped.
        stop = dims.minimum(dims.ceildiv(height - origin, spread_down), tap_rows) * dims.minimum(width, 1)
        for channel, mask in loops.vectors(b, channels):
            if streams:  # the walk across channels hides from the hardware that the next lines are read in order
                passed = dims.substitute(b.resolve(channel), {b.lane: 0}) * count * across
                for later in range(down):
                    corner = [image, origin + (tap_rows - 1) * spread_down + 1 + later, first * across, 0]
                    for step in range(0, count * across * b.lanes, _LINE // x.dtype.itemsize):
                        e.prefetch(x, corner, passed + step)
            sums = [b.variable(b.constant(0, dtype, b.lanes)) for _ in range(count)]
            with b.loop(start, stop, tap_rows) as tap_row:
                y = b.alias(origin + tap_row * spread_down, height)
                weights = [e.at(w, [tap_row, tap, channel], mask) for tap in range(tap_columns)]
                uses = sorted((n * across + tap * spread, n, tap) for n in range(count) for tap in range(tap_columns))
                loaded: dict[int, Reg | None] = {}
                for step, n, tap in uses:
                    if step not in loaded:
                        loaded[step] = read(image, y, first * across - left + step, channel, mask, inside)
                    if (element := loaded[step]) is not None:
                        sums[n].set(element.fma(weights[tap], sums[n].get()))
            e.finish_all(
                ([image, row, b.alias(first + n, columns), channel], total.get(), mask) for n, total in enumerate(sums)
            )

    def read(image: Dim, y: Dim, column: Dim, channel: Dim, mask: Reg | None, inside: bool) -> Reg | None:
        valid = None if inside else b.holds((0, column), (column + 1, width))
        if valid is not None and valid.register.literal == 0:
            return None
        if valid is not None:
            column = b.bind(valid.select(b.index(column), 0))
        return functions.zero_unless(valid, e.at(x, [image, y, b.alias(column, width), channel], mask))

    def line(image: Dim, row: Dim) -> None:
        run = 8 if context.target.vector_registers <= 16 else 14
        if isinstance(columns, int):
            run = -(-columns // -(-columns // run))
        runs = dims.ceildiv(columns, run)
        reach = (run - 1) * across + (tap_columns - 1) * spread + 1
        if isinstance(columns, int) and isinstance(left, int) and isinstance(runs, int) and run * across >= left:
            pixels(image, row, 0, run, False)
            if runs > 2:
                with b.loop(1, runs - 1) as number:
                    pixels(image, row, number * run, run, dims.at_most((runs - 2) * run * across - left + reach, width))
            if runs > 1:
                pixels(image, row, (runs - 1) * run, columns - (runs - 1) * run, False)
            return
        with b.when(b.holds((run, columns))), b.loop(0, runs) as number:
            first = b.bind(b.index(dims.minimum(number * run, columns - run)))  # the last may cover some pixels again
            clear = b.holds((left, first * across), (first * across - left + reach, width))
            with b.when(clear):
                pixels(image, row, first, run, True)
            if clear is not None:
                with b.when(~clear):
                    pixels(image, row, first, run, False)
        with b.when(b.holds((columns + 1, run))), b.loop(0, columns) as column:
            pixels(image, row, column, 1, False)

    count = tasks.for_rows(b, result.shape[:2], columns * channels, lambda index: line(*index))
    yield Scheduled(e, count, 2 * result.type.size * tap_rows * tap_columns)
