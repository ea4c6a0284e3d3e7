"""One-dimensional convolution by Winograd's F(4, 3): 6 multiplications for 4 outputs of three taps, not 12.

A longer filter is cut into groups of three taps, which count as more input channels. With dilation, a patch's pixels
and outputs lie that far apart.
"""

from collections.abc import Iterator

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import TensorType, Value
from chervil.ir.target import CpuTarget
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, both
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks, tiles, winograd, winograd_guard
from chervil.lower.schedules.cpu.choices import Choice
from chervil.lower.schedules.cpu.winograd_transforms import (
    FILTER,
    input_transform,
    output_transform,
    panels_of,
    transformed,
)
from chervil.lower.select import views
from chervil.lower.size_estimates import estimate

_SIZE, _SPAN = 4, 6
_MAX_TAPS = 33
_MIN_LENGTH = 128  # fewer patches would wait for the weights, which are twice as many
_MIN_OUTPUTS = 48  # with fewer, the input transform costs what the matmuls save


@frozen
class Winograd1d(winograd.Winograd):
    """Convolves [batch, length, channels]."""

    taps: Dim
    dilation: Dim
    length: Dim  # of the result
    shape_fields, number_fields = ("outputs", "taps", "length"), ("dilation", "pads")

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(FLOAT32, (inputs[0].shape[0], self.length, self.outputs))

    @property
    def label(self) -> str:
        return "conv_winograd1d"


def suits(conv: ops.Conv, x: Value, w: Value, target: CpuTarget) -> bool:
    if w.rank != 3 or not winograd.is_allowed(conv, w, target) or estimate(x.shape[1]) < _MIN_LENGTH:
        return False
    assert isinstance(w.op, ops.Constant)
    outputs, _, taps = w.op.array.shape
    # The first pixel is read in place of padding. With no more padding than this, the window's check says there is one.
    has_pixel = dims.at_most(sum(conv.window.pads[0]), (taps - 1) * conv.window.dilations[0])
    return has_pixel and outputs >= _MIN_OUTPUTS and 3 <= taps <= _MAX_TAPS and winograd_guard.accepts(w.op.array)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: CpuTarget, choice: Choice) -> Value:
    assert isinstance(w.op, ops.Constant)
    (outputs, _, taps), array = w.op.array.shape, w.op.array
    tile = tiles.choose_tile(target, FLOAT32, outputs, choice.vectors)
    groups = np.pad(array, ((0, 0), (0, 0), (0, -taps % 3))).reshape(*array.shape[:2], -1, 3).swapaxes(1, 2)
    points = transformed(panels_of(groups.reshape(outputs, -1, 3), tile.nr), np.array(FILTER[_SIZE]))
    arrays = points, panels_of(array, tile.nr), winograd_guard.channel_scales(array)
    blocking = tile, winograd.patches_per_task(tile, points, target), outputs % tile.nr == 0
    (length,) = conv.window.positions(x.shape[1:2], (taps,))
    op = Winograd1d(_SIZE, conv.window.pads, outputs, *blocking, taps, conv.window.dilations[0], length)
    return build.apply(op, views.with_even_steps(x, contiguous=True), *map(build.constant, arrays))


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    kernel = _SequenceKernel(context)
    yield kernel.scheduled(2 * context.anchor.output.type.size * kernel.op.taps * kernel.x.shape[-1])


class _SequenceKernel(winograd.PatchKernel):
    op: Winograd1d

    def patch_grid_of(self) -> Shape:
        return self.x.shape[0], dims.ceildiv(self.out_size[0], _SIZE * self.op.dilation), self.op.dilation

    def _start(self, patch: Dim) -> tuple[Dim, Dim]:
        """Its sequence and its first output."""
        sequence, block, phase = self.place_of(patch)
        return sequence, self.b.bind(self.b.index(block * _SIZE * self.op.dilation + phase))

    def _tap(self, start: Dim, pixel: Dim) -> winograd.Tap:
        """A pixel past the last window counts as padding."""
        position, is_real = self.tap(0, start + pixel * self.op.dilation)
        return position, both(is_real, self.b.holds((pixel + 1, self.op.taps + _SIZE - 1)))

    def _pixel(self, sequence: Dim, tap: winograd.Tap, channel: Dim, mask: Reg | None) -> Reg:
        return functions.zero_unless(tap[1], self.e.at(self.x, [sequence, tap[0], channel], mask))

    def transform_input(self, patch: Dim) -> Reg:
        """Every window holds one of the two middle pixels, which therefore stand for the windows in the guard."""
        b, channels, (sequence, start) = self.b, self.x.shape[-1], self._start(patch)
        largest, *middles = (b.variable(b.constant(0, INT32, b.lanes)) for _ in range(3))
        with b.loop(0, dims.ceildiv(self.op.taps, 3)) as group:
            taps = [self._tap(start, 3 * group + n) for n in range(_SPAN)]
            for channel, mask in loops.vectors(b, channels):
                pixels = [self._pixel(sequence, tap, channel, mask) for tap in taps]
                winograd_guard.measure(largest, pixels, self.e.at(self.scales, [channel], mask))
                for point, element in enumerate(input_transform(pixels)):
                    self.inputs.store([point, patch, group * channels + channel], element, mask)
        taps = [self._tap(start, (self.op.taps + 1) // 2 + n) for n in range(2)]
        for channel, mask in loops.vectors(b, channels):
            for peak, tap in zip(middles, taps):
                winograd_guard.measure(
                    peak, [self._pixel(sequence, tap, channel, mask)], self.e.at(self.scales, [channel], mask)
                )
        has_last = b.holds((start + (_SIZE - 1) * self.op.dilation + 1, self.out_size[0]))
        return winograd_guard.are_alike(largest.get(), list(zip((x.get() for x in middles), (None, has_last))))

    def transform_output(self, chunk: Dim, patch: Dim) -> None:
        b, (length,), (sequence, start) = self.b, self.out_size, self._start(patch)
        for column, channel, mask in self.columns(chunk):
            for n, element in enumerate(output_transform([self.outputs.load(n, patch, column) for n in range(_SPAN)])):
                position = start + n * self.op.dilation
                with b.when(b.holds((position + 1, length))):
                    self.e.finish([sequence, b.alias(position, length), channel], element, mask)

    def convolve_directly(self, chunk: Dim, patch: Dim) -> None:
        def load_a(row: Dim, tap: Dim, channel: Dim) -> Reg:
            return pixels.load(row + tap, channel)

        def load_b(tap: Dim, channel: Dim, lane: Dim) -> Reg:
            return self.e.at(self.plain, [chunk * self.panels + panel, tap, channel, lane])

        b, k_shape, (length,), (sequence, start) = (
            self.b,
            (self.op.taps, self.x.shape[-1]),
            self.out_size,
            self._start(patch),
        )
        (pixels,) = tasks.scratch_arrays(self.e, FLOAT32, (k_shape[0] + _SIZE - 1, k_shape[1]), name="pixels")
        with b.loop(0, k_shape[0] + _SIZE - 1) as pixel:
            for channel, mask in loops.vectors(b, k_shape[1]):
                pixels.store([pixel, channel], self._pixel(sequence, self._tap(start, pixel), channel, mask), mask)
        with b.loop(0, self.panels) as panel:
            for row, totals in enumerate(
                tiles.microkernel(b, FLOAT32, range(_SIZE), self.lanes, k_shape, load_a, load_b)
            ):
                self.store_sums(row, patch, panel, totals)
        with b.loop(0, dims.minimum(dims.ceildiv(length - start, self.op.dilation), _SIZE), _SIZE) as number:
            for column, channel, mask in self.columns(chunk):
                position = b.alias(start + number * self.op.dilation, length)
                self.e.finish([sequence, position, channel], self.outputs.load(number, patch, column), mask)
