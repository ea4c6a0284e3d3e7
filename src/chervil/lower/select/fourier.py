"""Fourier transforms of a known length, as the passes of Stockham's mixed-radix FFT."""

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims
from chervil.ir.graph import TensorType, Value
from chervil.lower.select.im2col import filled
from chervil.lower.select.views import ReadsOnce
from chervil.lower.size_estimates import estimate

_MAX_RADIX = 20  # whose transform fits in registers
_MAX_LENGTH = 1 << 22


@frozen
class FftPass(ReadsOnce):
    """Joins transforms of length `span`, `radix` at a time, and keeps the first `count` elements of each signal.

    The operands are signals [rows, length, 1 or 2] and twiddle factors [radix, span, 2]. The result is
    [rows / lanes, count, 2, lanes], so that each signal of a vector has a lane.
    """

    radix: int
    span: int
    count: int
    sign: int  # of the exponent
    lanes: int

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].dtype, (inputs[0].shape[0] // self.lanes, self.count, 2, self.lanes))


def fourier(x: Value, length: int, lanes: int, *, inverse: bool, halved: bool) -> Value | None:
    """Like `hosted.fourier`. None for a length with a large prime factor."""
    *leading, given, parts = x.shape
    if not 0 < length <= _MAX_LENGTH or not isinstance(parts, int) or not (radices := _radices(length)):
        return None
    half, is_real, sign = length // 2 + 1, inverse and halved, 1 if inverse else -1
    used = dims.minimum(given, half if is_real else length)
    x = build.slice_axis(build.reshape(x, (rows := dims.product(leading), given, parts)), 1, 0, used)
    lanes = lanes if 4 * estimate(rows) >= lanes else 1
    padded = dims.ceildiv(rows, lanes) * lanes
    x = build.reshape(build.pad(x, [(0, 0), (0, length - used), (0, 0)]), (rows, length, parts))
    x = build.reshape(filled(x, 0, lanes), (padded, length, parts))
    if is_real:  # in half a spectrum, most frequencies also stand for their mirror images
        x = build.mul(x, build.constant(1 + (2 * np.arange(length) % length != 0)[None, :, None], x.dtype))
    span = 1
    for radix in radices:
        angles = np.outer(np.arange(radix), np.arange(span)) * (sign * 2 * np.pi / (radix * span))
        twiddles = build.constant(np.stack([np.cos(angles), np.sin(angles)], -1), x.dtype)
        count = half if halved and not inverse and radix * span == length else length
        x, span = build.apply(FftPass(radix, span, count, sign, lanes), x, twiddles), span * radix
        x = build.reshape(build.move_axis(x, 3, 1), (padded, count, 2))
    x = build.slice_axis(x, 0, 0, rows)
    x = build.slice_axis(x, 2, 0, 1) if is_real else x
    return build.reshape(build.div(x, length) if inverse else x, (*leading, *x.shape[1:]))


def _radices(length: int) -> list[int]:
    """None at all if they would be too large."""
    radix = next(n for n in range(_MAX_RADIX, 0, -1) if length % n == 0)
    if radix == length:
        return [radix]
    return [radix, *rest] if radix > 1 and (rest := _radices(length // radix)) else []
