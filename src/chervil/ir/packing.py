"""Converts between the packed codes of a `Dequantize` and other forms of the same weights."""

from functools import reduce

import numpy as np

from chervil.ir import build, dtypes
from chervil.ir.composites import Dequantize
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Value
from chervil.ir.partial import Folder


def with_zero_points(
    codes: Value, scales: Value, zeros: Array, bits: int, block: int, int8_activations: bool = False
) -> Value:
    """(code - zero) * scale, for constant zero points that broadcast to the scales. Those that vary become offsets."""
    first = float(zeros.flat[0]) if zeros.size else 0.0
    if 0 <= first < 2**bits and first.is_integer() and (zeros == first).all():
        return build.apply(Dequantize(bits, block, int(first), int8_activations), codes, scales)
    middle = 2 ** (bits - 1)
    offsets = build.mul(build.constant(middle - zeros.astype(FLOAT32)), build.cast(scales, FLOAT32))
    offsets = offsets if (array := Folder().static(offsets)) is None else build.constant(array)
    return build.apply(Dequantize(bits, block, middle, int8_activations), codes, scales, offsets)


def packed_codes(integers: Array, bits: int) -> Array:
    """Integers of 2, 4 or 8 bits, whose last axis fills whole bytes. A signed type's lowest value becomes 0."""
    if integers.dtype == np.uint8 and bits == 8:
        return integers
    zero = -dtypes.integer_range(integers.dtype)[0]
    codes, count = (integers.view(np.uint8) ^ np.uint8(zero)) & np.uint8(2**bits - 1), 8 // bits
    shifted = (codes[..., n::count] << n * bits for n in range(1, count))
    return np.ascontiguousarray(reduce(np.bitwise_or, shifted, codes[..., ::count]))


def unpacked_codes(packed: Array, bits: int) -> Array:
    """A byte for each code of 2, 4 or 8 bits along the last axis."""
    if (count := 8 // bits) == 1:
        return packed
    wide = packed.astype(f"<u{count}", order="C")  # a byte's codes land in the bytes of its word
    spread = reduce(np.bitwise_or, (wide << (8 - bits) * n for n in range(1, count)), wide)
    return np.asarray(spread.view(np.uint8) & (2**bits - 1))
