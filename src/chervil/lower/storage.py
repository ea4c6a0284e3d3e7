"""16-bit floats: bits in memory, float32 in registers.

Where the device has no instruction for a conversion it is done on the bits, since LLVM would call a library that the
process need not have.
"""

import numpy as np

from chervil.ir import dtypes
from chervil.ir.dtypes import FLOAT32, INT32, DType
from chervil.ir.target import Target
from chervil.lower.builder import Reg

_BITS: DType = np.dtype(np.uint16)
_FLOAT16: DType = np.dtype(np.float16)
_INFINITY = 0x7F800000


def stored_type(dtype: DType) -> DType:
    return dtype if dtypes.compute_type(dtype) == dtype else _BITS


def widen(x: Reg, dtype: DType, target: Target) -> Reg:
    if stored_type(dtype) == dtype:
        return x
    if dtype != _FLOAT16:
        return x.cast(INT32).apply("shl", 16).bitcast(FLOAT32)
    if target.converts_float16:
        return x.bitcast(_FLOAT16).cast(FLOAT32)
    bits = x.cast(INT32)
    size = (bits & 0x7FFF).apply("shl", 13).bitcast(FLOAT32) * 2.0**112  # moves the exponent to float32's bias
    special = (size >= 2.0**16).select(size.bitcast(INT32) | _INFINITY, size.bitcast(INT32))
    return (special | (bits & 0x8000).apply("shl", 16)).bitcast(FLOAT32)


def narrow(x: Reg, dtype: DType, target: Target) -> Reg:
    """Rounds to the nearest, and ties to even."""
    if stored_type(dtype) == dtype:
        return x
    bits = x.bitcast(INT32)
    if dtype != _FLOAT16:
        return x.equals(x).select(_dropped(bits, 16), bits.apply("shr", 16) | 0x40).cast(_BITS)
    if target.converts_float16:
        return x.cast(_FLOAT16).bitcast(_BITS)
    size = abs(x)
    subnormal = (size + 0.5).bitcast(INT32) - 0x3F000000  # the sum's last place is float16's smallest step
    normal = _dropped(size.at_most(2.0**16).bitcast(INT32) - (112 << 23), 13)
    magnitude = x.equals(x).select((size < 2.0**-14).select(subnormal, normal), 0x7E00)
    return (magnitude | (bits.apply("shr", 16) & 0x8000)).cast(_BITS)


def _dropped(bits: Reg, count: int) -> Reg:
    odd = bits.apply("shr", count) & 1
    return (bits + odd + ((1 << (count - 1)) - 1)).apply("shr", count)
