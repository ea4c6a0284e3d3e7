"""The integer arithmetic that TFLite defines its quantised LSTM by, bit for bit.

Its sigmoid and tanh map 16 bits to 16 bits. They are worked out here for every argument, and a run looks them up.
"""

import math
from functools import cache

import numpy as np

from chervil.ir import build
from chervil.ir.build import add, elementwise, mul, sub
from chervil.ir.dtypes import INT32, INT64, Array
from chervil.ir.graph import Value

ONE = 2**15 - 1  # as near as 15 fraction bits come

# In the order of their bits, so that a negative argument indexes from the end.
_ARGUMENTS = np.arange(2**16).astype(np.int16).astype(np.int64)


def rounding_shift(x: Value, bits: int) -> Value:
    """x / 2**bits, with ties rounded away from zero."""
    if not bits:
        return x
    return elementwise("shr", sub(add(x, 1 << bits - 1), build.cast(build.less(x, 0), x.dtype)), bits)


def requantize(x: Value, factor: float) -> Value:
    """x * factor for int32 x, as `MultiplyByQuantizedMultiplier`: both the Q31 product and the shift are rounded."""
    fraction, exponent = math.frexp(factor)
    product = mul(build.cast(x, INT64), math.floor(fraction * 2**31 + 0.5) << max(exponent, 0))
    return build.cast(rounding_shift(elementwise("shr", add(product, 2**30), 31), min(max(-exponent, 0), 62)), INT32)


@cache
def sigmoid_table() -> Array:
    """For arguments with 3 integer bits."""
    positive = _saturated(2 * _inverse_mean(_exp(-np.abs(_ARGUMENTS), 3)))
    return np.select([_ARGUMENTS > 0, _ARGUMENTS < 0], [positive, ONE - positive], 2**14).astype(np.int32)


@cache
def tanh_table(integer_bits: int) -> Array:
    """tanh(x) is 2 / (1 + exp(-2x)) - 1."""
    size = _saturated(4 * (_inverse_mean(_exp(-np.abs(_ARGUMENTS), integer_bits + 1)) - 2**13))
    return np.asarray(np.sign(_ARGUMENTS) * size, np.int32)


def _fixed(number: float, integer_bits: int = 0) -> int:
    return round(number * 2.0 ** (15 - integer_bits))


def _saturated(x: Array) -> Array:
    return np.asarray(np.clip(x, -ONE - 1, ONE))


def _times(a: Array, b: Array | int) -> Array:
    return np.asarray(np.right_shift(a * b + 2**14, 15))


def _halved(x: Array, times: int) -> Array:
    return np.asarray(x + (1 << times - 1) - (x < 0) >> times)


def _exp(x: Array, integer_bits: int) -> Array:
    """For x <= 0: a series around -1/8 for the last quarter, times exp(-2**k) for each bit k of the rest."""
    quarter = 1 << 13 - integer_bits
    last = x % quarter - quarter
    t = _saturated(last << integer_bits) + _fixed(1 / 8)
    square = _times(t, t)
    higher = _times(_halved(_times(square, square), 2) + _times(square, t), _fixed(1 / 3))
    middle = _fixed(math.exp(-1 / 8))
    result = _saturated(middle + _times(t + _halved(higher + square, 1), middle))
    for k in range(-2, min(integer_bits, 5)):
        result = np.where(last - x & quarter << k + 2, _times(result, _fixed(math.exp(-(2.0**k)))), result)
    return np.select([x == 0, x < -32 * 4 * quarter], [ONE, 0], result)


def _inverse_mean(x: Array) -> Array:
    """2 / (1 + x), with 2 integer bits, by three of Newton's steps."""
    mean = x + ONE + 1 >> 1
    guess = _fixed(48 / 17, 2) + _times(mean, _fixed(-32 / 17, 2))
    for _ in range(3):
        guess = guess + _saturated(4 * _times(guess, 2**13 - _times(mean, guess)))
    return guess
