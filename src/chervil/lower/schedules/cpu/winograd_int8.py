"""3x3 convolution of bytes by Winograd's F(2x2), for a CPU that multiplies 16-bit pairs as fast as it does bytes.

With the filter's transform doubled along each axis, everything is an integer, and the result is exact.
"""

from collections.abc import Iterator

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32
from chervil.ir.graph import TensorType, Value
from chervil.ir.kernel import Opcode
from chervil.ir.target import CpuTarget
from chervil.ir.target.matrix import DOT_INT8, DOT_INT16, DOT_UINT8
from chervil.lower.codegen import functions
from chervil.lower.codegen.builder import Reg, both
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tiles, winograd
from chervil.lower.schedules.cpu.winograd_transforms import FILTER, input_transform, panels_of, transformed
from chervil.lower.select import dot_operands, views, weights

_MIN_CHANNELS = 32
_MAX_CHANNELS = 2**31 // (4 * 9 * 255 * 128)  # four times a result must fit


@frozen
class WinogradInt8(winograd.Winograd):
    """Takes uint8 pixels, the transformed weights as words of two int16, and the pixels' zero point.

    A word pairs each channel with the one that is half of the channels further.
    """

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(INT32, super().infer(*inputs).shape)

    @property
    def label(self) -> str:
        return "conv_int8_winograd2"


def from_conv(conv: ops.Conv, x: Value, w: Value, target: CpuTarget) -> Value | None:
    has_byte_dot, lanes = DOT_UINT8 in target.microkernels or DOT_INT8 in target.microkernels, target.lanes(INT32)
    if has_byte_dot or w.dtype != INT32 or not (winograd.is_enabled(conv, target) and winograd.has_patches(conv, x, w)):
        return None
    narrow = dot_operands.narrowed(x, w, [DOT_UINT8])
    if narrow is None or narrow.microkernel == DOT_INT16 or (array := weights.constant_of(w)) is None:
        return None
    outputs, channels = array.shape[:2]
    if min(outputs, channels) < _MIN_CHANNELS or channels > _MAX_CHANNELS or channels % (2 * lanes):
        return None
    tile = tiles.choose_tile(target, INT32, outputs)
    points = transformed(
        panels_of(array.astype(np.int8), tile.nr), 4 * np.kron(FILTER[2], FILTER[2]), np.dtype(np.int16)
    )
    words = np.stack(np.split(points, 2, -2), -1).view(INT32)[..., 0]
    max_block_m = winograd.patches_per_task(tile, words, target)
    op = WinogradInt8(2, conv.window.pads, outputs, tile, max_block_m, outputs % tile.nr == 0)
    return build.apply(op, views.with_even_steps(narrow.a, contiguous=True), build.constant(words), narrow.zero)


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    kernel = _IntegerKernel(context)
    yield kernel.scheduled(36 * context.anchor.output.type.size * kernel.channels)


class _IntegerKernel(winograd.ImageKernel):
    opcode, per_word, is_guarded = Opcode.DOT_INT16, 2, False

    def transform_input(self, patch: Dim) -> None:
        """It transforms two channels at once, as the one number low + high * 2^16."""
        b, (image, top, left) = self.b, self.corner(patch)
        zeros = self.e.at(self.operands[2], []).cast(INT32) * (1 + 2**16)
        ys, xs = ([self.tap(axis, start + n) for n in range(self.span)] for axis, start in enumerate((top, left)))

        def pixel(y: winograd.Tap, x: winograd.Tap) -> Reg:
            low, high = (self.e.at(self.x, [image, y[0], x[0], word + n * self.channels]).cast(INT32) for n in (0, 1))
            return functions.zero_unless(both(y[1], x[1]), (low | high << 16) - zeros)

        with b.loop(0, self.channels // b.lanes) as vector:
            word = b.alias(vector * b.lanes + b.lane, self.channels)
            columns = [input_transform([pixel(y, x) for y in ys]) for x in xs]
            for point, pair in enumerate(x for row in zip(*columns) for x in input_transform(row)):
                # A negative low half has borrowed from the high one.
                self.inputs.store([point, patch, word], pair + ((pair & 0x8000) << 1))

    def result_of(self, total: Reg) -> Reg:
        return total >> 2
