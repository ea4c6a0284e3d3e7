"""The layer normalisation of the integer LSTM, bit for bit as LiteRT computes it."""

import numpy as np

from chervil.formats.tflite.fixed_point import ONE, requantize, rounding_shift
from chervil.ir import build
from chervil.ir.build import add, clamp, div, elementwise, less, mul, sub
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Value

_MEAN_BITS = 10  # of fraction, in the mean and in the normalised values
_INT32_MAX = 2**31 - 1


def normalized(x: Value, weights: Value, bias: Value, scale: np.float32) -> Value:
    """Along the last axis of 16-bit values. `scale` is that of the weights, and the result has 12 fraction bits."""
    x, axes = build.cast(x, INT64), [x.rank - 1]
    count: Dim = x.shape[-1]
    mean = div(mul(build.reduce("add", x, axes), 1 << _MEAN_BITS), count)
    squares = mul(build.reduce("add", mul(x, x), axes), (1 << 2 * _MEAN_BITS) // count)
    variance = div(sub(squares, mul(mean, mean)), 1 << 2 * _MEAN_BITS)
    multiplier, shift = _inverse_sqrt(build.where(less(variance, 1), max(1, int(10000 * scale)), variance))
    y = _times(sub(mul(x, 1 << _MEAN_BITS), mean), multiplier)
    half = elementwise("shr", elementwise("shl", 1, shift), 1)
    y = elementwise("shr", sub(add(y, half), build.cast(less(mul(y, half), 0), INT64)), shift)  # ties away from zero
    y = rounding_shift(add(mul(build.cast(y, INT32), weights), bias), _MEAN_BITS)
    return clamp(requantize(y, float(scale) * 2**12), -ONE - 1, ONE)


def _times(a: Value, b: Value | int) -> Value:
    """The rounded product of numbers with 31 fraction bits."""
    return elementwise("shr", add(mul(a, b), 2**30), 31)


def _inverse_sqrt(x: Value) -> tuple[Value, Value]:
    """1 / sqrt(x) as a multiplier with 31 fraction bits, and a right shift.

    x is scaled by a power of 4 into [2**27, 2**29), where five of Newton's steps run with 3 integer bits.
    """
    is_large = less(2**29 - 1, x)
    bounds = build.constant(2 ** np.arange(3, 29, 2), INT64)
    pairs = build.reduce("add", build.cast(less(x, bounds), INT64), [x.rank - 1])
    scaled = build.where(is_large, elementwise("shr", x, 2), elementwise("shl", x, mul(pairs, 2)))
    shift = add(sub(11, pairs), build.cast(is_large, INT64))
    half = rounding_shift(elementwise("shr", scaled, 1), 1)
    root = build.constant(2**28, INT64)
    for _ in range(5):
        cube = build.minimum(mul(_times(_times(root, root), root), 2**6), _INT32_MAX)
        root = mul(sub(_times(root, 3 << 27), _times(half, cube)), 2**3)
    root = elementwise("shl", _times(root, round(2**30.5)), build.maximum(elementwise("neg", shift), 0))
    return build.where(less(1, x), root, _INT32_MAX), build.maximum(shift, 0)
