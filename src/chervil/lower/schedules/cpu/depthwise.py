"""Depthwise convolution, channels last: a run of output pixels shares its loads and its weights in registers."""

from collections.abc import Iterator

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.select.im2col import Depthwise
from chervil.lower.size_estimates import estimate


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    kernel, result = _DepthwiseKernel(context), context.anchor.output
    count = tasks.for_rows(kernel.b, result.shape[:2], dims.product(result.shape[2:]), lambda i: kernel.write_row(*i))
    rows = _taps_inside(
        result.shape[1], kernel.height, kernel.taps_y, kernel.stride_y, kernel.dilation_y, kernel.pad_top
    )
    columns = _taps_inside(
        result.shape[2], kernel.width, kernel.taps_x, kernel.stride_x, kernel.dilation_x, kernel.pad_left
    )
    operations = 2 * result.shape[0] * rows * columns * kernel.channels
    yield Scheduled(kernel.e, count, 2 * result.type.size * kernel.taps_y * kernel.taps_x, operations=operations)


def _taps_inside(positions: Dim, length: Dim, taps: Dim, stride: Dim, dilation: Dim, pad: Dim) -> Dim:
    """Along one axis, over all windows. The kernel skips those in the padding, which matter on a small image."""
    if dims.symbols_of(positions, length, taps, stride, dilation, pad):
        return positions * dims.minimum(taps, length)
    step, offsets = estimate(stride), (estimate(tap * dilation - pad) for tap in range(estimate(taps)))
    return sum(
        len(range(x if x >= 0 else x % step, min(x + estimate(positions) * step, estimate(length)), step))
        for x in offsets
    )


class _DepthwiseKernel:
    def __init__(self, context: CpuContext) -> None:
        window, (self.x, self.w) = context.anchor_op(Depthwise).window, context.anchor.inputs
        self.taps_y, self.taps_x = self.w.shape[0], dims.evaluate(self.w.shape[1], {})
        (self.stride_y, self.stride_x), (self.dilation_y, self.dilation_x) = window.strides, window.dilations
        (self.pad_top, _), (self.pad_left, _) = window.pads
        (_, self.height, self.width, self.channels), self.out_width = self.x.shape, context.anchor.output.shape[2]
        self.e = context.elements(context.target.lanes(self.x.dtype))
        self.dtype, self.zero = dtypes.compute_type(context.anchor.output.dtype), context.anchor_op(Depthwise).zero
        self.b, self.target = self.e.builder, context.target

    def write_row(self, image: Dim, row: Dim) -> None:
        """Cuts an output row into runs. Those that are clear of the padding need no bounds checks."""
        b, columns, stride, pad = self.b, self.out_width, self.stride_x, self.pad_left
        run = 8 if self.target.vector_registers <= 16 else 14
        if isinstance(columns, int):
            run = -(-columns // -(-columns // run))
        runs, span = dims.ceildiv(columns, run), (run - 1) * stride + (self.taps_x - 1) * self.dilation_x + 1
        if isinstance(columns, int) and isinstance(pad, int) and isinstance(runs, int) and run * stride >= pad:
            self._run(image, row, 0, run)
            if runs > 2:
                inside = dims.at_most((runs - 2) * run * stride - pad + span, self.width)
                with b.loop(1, runs - 1) as number:
                    self._run(image, row, number * run, run, inside)
            if runs > 1:
                self._run(image, row, (runs - 1) * run, columns - (runs - 1) * run)
            return
        with b.when(b.holds((run, columns))), b.loop(0, runs) as number:
            first = b.bind(b.index(dims.minimum(number * run, columns - run)))  # the last may cover some pixels again
            clear = b.holds((pad, first * stride), (first * stride - pad + span, self.width))
            with b.when(clear):
                self._run(image, row, first, run, inside=True)
            if clear is not None:
                with b.when(~clear):
                    self._run(image, row, first, run)
        with b.when(b.holds((columns + 1, run))), b.loop(0, columns) as column:
            self._run(image, row, column, 1)

    def _run(self, image: Dim, row: Dim, first: Dim, count: int, inside: bool = False) -> None:
        """The microkernel and epilogue for `count` pixels from column `first`, a vector of channels at a time."""
        e, b, top, left = self.e, self.b, row * self.stride_y - self.pad_top, first * self.stride_x - self.pad_left
        start = dims.maximum(dims.ceildiv(-top, self.dilation_y), 0)
        # A row's first pixel is read in place of padding, so empty rows are skipped.
        stop = dims.minimum(dims.ceildiv(self.height - top, self.dilation_y), self.taps_y) * dims.minimum(self.width, 1)
        taps = range(self.taps_x)
        uses = sorted((n * self.stride_x + tap * self.dilation_x, n, tap) for n in range(count) for tap in taps)
        for channel, mask in loops.vectors(b, self.channels):
            self._prefetch(image, top, first, count, channel)
            sums = [b.variable(b.constant(0, self.dtype, b.lanes)) for _ in range(count)]
            with b.loop(start, stop, self.taps_y) as tap_y:
                y = b.alias(top + tap_y * self.dilation_y, self.height)
                weights = [e.at(self.w, [tap_y, tap, channel], mask) for tap in taps]
                loaded: dict[int, Reg | None] = {}
                for dx, n, tap in uses:
                    if dx not in loaded:
                        loaded[dx] = self._load(image, y, left + dx, channel, mask, inside)
                    if (element := loaded[dx]) is not None:
                        sums[n].set(element.fma(weights[tap], sums[n].get()))
            places = ([image, row, b.alias(first + n, self.out_width), channel] for n in range(count))
            e.finish_all((place, total.get(), mask) for place, total in zip(places, sums))

    def _load(self, image: Dim, y: Dim, x: Dim, channel: Dim, mask: Reg | None, inside: bool) -> Reg | None:
        """None for a pixel that is known to be padding."""
        valid = None if inside else self.b.holds((0, x), (x + 1, self.width))
        if valid is not None and valid.register.literal == 0:
            return None
        if valid is not None:
            x = self.b.bind(valid.select(self.b.index(x), 0))
        element = self.e.at(self.x, [image, y, self.b.alias(x, self.width), channel], mask)
        if element.dtype != self.dtype:
            element = (element.cast(dtypes.INT32) - self.zero).cast(self.dtype)
        return functions.zero_unless(valid, element)

    def _prefetch(self, image: Dim, top: Dim, first: Dim, count: int, channel: Dim) -> None:
        """The next input rows of a large image. The loop over channels hides their order from the hardware."""
        b, itemsize, pixels = self.b, self.x.dtype.itemsize, count * self.stride_x
        is_large = estimate(dims.product(self.x.shape[1:])) * itemsize > self.target.cache_bytes
        if is_large and self.stride_y * self.stride_x <= 9:
            done = dims.substitute(b.resolve(channel), {b.lane: 0}) * pixels
            for dy in range(1, self.stride_y + 1):
                corner = [image, top + (self.taps_y - 1) * self.dilation_y + dy, first * self.stride_x, 0]
                for distance in range(0, pixels * b.lanes, self.target.cache_line_bytes // itemsize):
                    self.e.prefetch(self.x, corner, done + distance)
