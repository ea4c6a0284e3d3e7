"""Weights that are quantised in blocks, and the arithmetic of their integer matmul in NumPy."""

import numpy as np

from chervil.ir import build
from chervil.ir.composites import Dequantize


def table(n, k, bits, block, zero, has_offsets=False, codes=None, scales=None, int8_activations=True):
    """A `Dequantize`, and its weights."""
    rng = np.random.default_rng([n, k, bits])
    op = Dequantize(bits, block, zero, int8_activations)
    codes = rng.integers(0, 2**bits, (n, k), np.uint8) if codes is None else codes
    shifts = np.arange(0, 8, 8 // op.codes_per_byte, dtype=np.uint8)
    packed = np.bitwise_or.reduce(codes.reshape(n, -1, len(shifts)) << shifts, -1)
    # Few enough bits that centring the offsets rounds nothing.
    factors = [(rng.integers(-7, 8, (n, k // block)) / 16).astype(np.float16) for _ in range(1 + has_offsets)]
    factors[0] = factors[0] if scales is None else scales
    spread = [np.repeat(x.astype(np.float64), block, 1) for x in factors]
    value = build.apply(op, *map(build.constant, (packed, *factors)))
    return value, (codes.astype(int) - zero) * spread[0] + sum(spread[1:])


def linear(x, weights):
    return build.matmul(x, build.transpose(weights, (1, 0)))


def rounded(x, block):
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    scales = np.abs(blocks).max(-1, keepdims=True) * np.float32(1 / 127)
    inverses = 1 / np.maximum(scales, np.float32(2**-126))
    return (np.rint(blocks.astype(np.float64) * inverses) * scales).reshape(x.shape)
