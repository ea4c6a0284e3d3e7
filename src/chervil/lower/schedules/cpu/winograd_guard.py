"""When Winograd's convolution is safe.

Its transforms add pixels to outputs whose windows do not hold them, and cancel them again only up to rounding. So an
output's error scales with the largest pixel of its whole patch. Weights whose results should be more exact than that
are convolved directly, and so is a patch whose largest pixel is far above some window's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import numpy as np

from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32, Array
from chervil.ir.kernel import Opcode
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Builder, Reg, Var, both

_MAX_RANGE = 32  # of magnitudes in a patch. ResNet-50's activations reach about 16.
_SAMPLED_CHANNELS = 8
_MAX_SCALE_RATIO = 2.0**40  # between input channels
_MAX_MAGNITUDE = 2.0**100  # leaves headroom for the transforms' gain, so that nothing overflows only in them


def accepts(w: Array) -> bool:
    """Whether no filter of [outputs, channels, *taps] has a structure that the transforms' rounding would break."""
    kernels = w.reshape(*w.shape[:2], -1)
    largest = np.maximum(kernels.max(axis=(1, 2)), -kernels.min(axis=(1, 2)))
    if not 2.0**-64 < largest.max() < 2.0**64:  # nor NaN
        return False
    zeros = kernels == 0
    used = ~zeros.all(axis=0).all(axis=1)  # zeros stay exact where they fill an input channel, or a filter
    # A few channels clear nearly every filter of a trained layer.
    some = np.ascontiguousarray(kernels[:, np.flatnonzero(used)[:_SAMPLED_CHANNELS]].T)
    is_clear = ((some.min(axis=0) < 0) & (some.max(axis=0) > 0)).any(axis=0)
    is_clear &= np.abs(some).max(axis=1).min(axis=0) * 2**12 >= largest
    is_clear &= (np.rint(some * 256) != some * 256).any(axis=(0, 1))
    if zeros.any():
        is_clear &= 16 * np.count_nonzero(zeros[:, used], axis=(1, 2)) < kernels.shape[2] * used.sum()
    return not any(_is_structured(taps[used].T.copy()) for taps in kernels[~is_clear & (largest > 0)])


def _is_structured(taps: Array) -> bool:
    """For one filter, as [taps, channels]."""
    keeps_sign = ((taps.min(axis=0) >= 0) | (taps.max(axis=0) <= 0)).all()
    is_sparse = 16 * np.count_nonzero(taps == 0) >= taps.size
    largest = np.abs(taps).max(axis=1)
    is_masked = largest.min() * 2**12 < largest.max()  # its real window is smaller
    is_integral = (np.rint(taps * 256) == taps * 256).all()  # its sums of integers are exact
    return bool(keeps_sign or is_sparse or is_masked or is_integral)


def channel_scales(w: Array) -> Array:
    """How much each input channel counts: in proportion to its largest weight.

    Each is at least 1, so that no pixel underflows to 0, and so large that a scaled pixel bounds a sum over channels.
    """
    largest = np.maximum(w.max(axis=0), -w.min(axis=0)).reshape(w.shape[1], -1).max(axis=1)
    relative = np.maximum(largest / largest.max() * _MAX_SCALE_RATIO, 1)
    return np.asarray(relative * max(largest.max() * len(largest), 1), FLOAT32)


class Magnitudes:
    """The largest scaled magnitudes in a patch's border and in the four quadrants inside it, over all channels.

    A patch is safe if all five are alike. Each window holds one whole quadrant, so none is then far below the patch;
    nor is any pixel a lone outlier. They are kept as bits, whose order puts NaN above infinity.
    """

    def __init__(self, b: Builder, size: int) -> None:
        self._b, self._half = b, size // 2
        self._border, *self._quadrants = (b.variable(b.constant(0, INT32, b.lanes)) for _ in range(5))

    @contextmanager
    def column(self, number: Dim) -> Iterator[Callable[[Sequence[Reg], Reg], None]]:
        """Yields a function that takes a vector of channels for each pixel of this column, and their scale."""

        def measure_parts(pixels: Sequence[Reg], scale: Reg) -> None:
            for peak, part in zip(peaks, (pixels[:: 2 * half + 1], pixels[1 : 1 + half], pixels[1 + half : -1])):
                measure(peak, part, scale)

        b, half = self._b, self._half
        peaks = [b.variable(b.constant(0, INT32, b.lanes)) for _ in range(3)]
        yield measure_parts
        ends, *inner = (peak.get() for peak in peaks)
        is_left, is_right = (b.holds((1 + side * half, number), (number, (side + 1) * half)) for side in range(2))
        assert is_left and is_right
        _update_max(self._border, ends)
        _update_max(self._border, functions.zero_unless(~(is_left | is_right), loops.tree("max", inner)))
        for quadrant, (peak, is_inside) in zip(self._quadrants, product(inner, (is_left, is_right))):
            _update_max(quadrant, functions.zero_unless(is_inside, peak))

    def are_safe(self, has_bottom: Reg | None, has_right: Reg | None) -> Reg:
        """A patch at the edge may have no outputs in its bottom or right half. None stands for true."""
        peaks = [peak.get() for peak in (*self._quadrants, self._border)]
        needs = (both(*halves) for halves in (*product((None, has_bottom), (None, has_right)), ()))
        return are_alike(loops.tree("max", peaks), list(zip(peaks, needs)))


def measure(peak: Var, pixels: Sequence[Reg], scale: Reg) -> None:
    """Updates a running maximum with the bits of the pixels' scaled magnitudes."""
    largest = loops.tree("max", [x.bitcast(INT32) & 0x7FFFFFFF for x in pixels])
    _update_max(peak, (largest.bitcast(FLOAT32) * scale).bitcast(INT32))


def are_alike(whole: Reg, parts: Sequence[tuple[Reg, Reg | None]]) -> Reg:
    """Whether a patch's peak is near that of each part. A part comes with whether it counts, or None if it does."""
    largest = functions.across_lanes("max", whole).bitcast(FLOAT32)
    safe = largest < _MAX_MAGNITUDE
    for peak, counts in parts:
        is_near = (peak.bitcast(FLOAT32) * _MAX_RANGE >= largest).any()
        safe = safe & (is_near if counts is None else is_near | ~counts)
    return safe


def _update_max(peak: Var, value: Reg) -> None:
    peak.set(peak.get().apply(Opcode.MAX, value))
