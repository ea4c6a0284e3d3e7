"""Types that registers do not hold as memory does: small floats and integers widen, and objects are handles.

Where the device has no instruction for a conversion it is done on the bits, since LLVM would call a library that the
process need not have.
"""

import math

import numpy as np

from chervil.ir import dtypes
from chervil.ir.dtypes import FLOAT32, INT32, INT64, OBJECT, DType
from chervil.ir.kernel import Opcode
from chervil.ir.target import Target
from chervil.lower.codegen.builder import Reg

_FLOAT16: DType = np.dtype(np.float16)
_FRACTION_BITS, _BIAS = 23, 127  # of float32


def register_type(dtype: DType) -> DType:
    return INT64 if dtype == OBJECT else dtypes.compute_type(dtype)


def stored_type(dtype: DType) -> DType:
    return register_type(dtype) if dtypes.compute_type(dtype) == dtype else np.dtype(f"uint{8 * dtype.itemsize}")


def widen(x: Reg, dtype: DType, target: Target) -> Reg:
    wide = dtypes.compute_type(dtype)
    if wide == dtype:
        return x
    if wide != FLOAT32:
        spare = 8 - dtypes.bits_of(dtype)
        return (x.cast(wide) << spare) >> spare
    if dtype == _FLOAT16 and target.converts_float16:
        return x.bitcast(_FLOAT16).cast(FLOAT32)
    if dtype == _FLOAT16 and target.unpacks_float16 and x.register.literal is None:
        return x.apply(Opcode.WIDEN_FLOAT16)
    bits = x.cast(INT32)
    if dtypes.name_of(dtype) == "bfloat16":
        return (bits << 16).bitcast(FLOAT32)
    if dtypes.name_of(dtype) == "float8_e8m0fnu":
        power = (bits << _FRACTION_BITS).bitcast(FLOAT32)
        return bits.equals(255).select(math.nan, bits.equals(0).select(2.0**-_BIAS, power))
    form = _FloatFormat(dtype)
    encoded = bits & (form.sign - 1)
    # No float32 on the way is subnormal, since GPUs may take those for 0.
    normal = (encoded + ((_BIAS - form.bias) << form.fraction_bits)) << (_FRACTION_BITS - form.fraction_bits)
    small = encoded.cast(FLOAT32) * 2.0 ** (1 - form.bias - form.fraction_bits)
    magnitude = (encoded < (1 << form.fraction_bits)).select(small, normal.bitcast(FLOAT32))
    magnitude = (encoded <= form.max_finite).select(magnitude, math.nan)
    if math.isinf(form.decode(form.overflow)):
        magnitude = encoded.equals(form.overflow).select(math.inf, magnitude)
    value = (bits & form.sign).equals(0).select(magnitude, -magnitude)
    return bits.equals(form.sign).select(form.decode(form.sign), value)  # -0, or the NaN that takes its place


def narrow(x: Reg, dtype: DType, target: Target) -> Reg:
    """Floats round to the nearest, and ties to even. Integers wrap."""
    wide, stored = dtypes.compute_type(dtype), stored_type(dtype)
    if wide == dtype:
        return x
    if wide != FLOAT32:
        return x.cast(stored) & ((1 << dtypes.bits_of(dtype)) - 1)
    if dtype == _FLOAT16 and target.converts_float16:
        return x.cast(_FLOAT16).bitcast(stored)
    if dtype == _FLOAT16 and target.packs_float16:
        return x.apply(Opcode.PACK_FLOAT16, 0).cast(stored)
    bits = x.bitcast(INT32)
    if dtypes.name_of(dtype) == "bfloat16":
        return x.equals(x).select(_shift_rounding(bits, 16), (bits >> 16) | 0x40).cast(stored)
    if dtypes.name_of(dtype) == "float8_e8m0fnu":
        exponent = (bits + (1 << 22)) >> _FRACTION_BITS
        underflows = bits < 3 << 21  # below 1.5 * 2^-127
        return ((bits > 0) & (bits < 0x7F800000)).select(underflows.select(0, exponent), 255).cast(stored)
    form = _FloatFormat(dtype)
    magnitude = abs(x).at_most(2.0**17)
    # The last place of this sum is the format's smallest step.
    rounder = np.float32(2.0 ** (_FRACTION_BITS + 1 - form.bias - form.fraction_bits))
    subnormal = (magnitude + float(rounder)).bitcast(INT32) - int(rounder.view(np.int32))
    rebiased = magnitude.bitcast(INT32) - ((_BIAS - form.bias) << _FRACTION_BITS)
    is_subnormal = magnitude < 2.0 ** (1 - form.bias)
    normal = _shift_rounding(rebiased, _FRACTION_BITS - form.fraction_bits)
    encoded = is_subnormal.select(subnormal, normal)
    signed = (encoded <= form.max_finite).select(encoded, form.overflow) | ((bits >> 31) & form.sign)
    signed = (encoded.equals(0) & (bits < 0)).select(form.encode(-0.0), signed)
    return x.equals(x).select(signed, form.encode(math.nan)).cast(stored)


class _FloatFormat:
    """A float of a sign, an exponent and a fraction. ml_dtypes knows which encodings are special."""

    def __init__(self, dtype: DType) -> None:
        info, self._dtype = dtypes.float_info(dtype), dtype
        self.fraction_bits, self.bias, self.sign = int(info.nmant), 1 - int(info.minexp), 1 << (int(info.bits) - 1)
        self.max_finite, self.overflow = self.encode(float(info.max)), self.encode(math.inf)

    def encode(self, value: float) -> int:
        return int(np.array(value, FLOAT32).astype(self._dtype).view(stored_type(self._dtype)))

    def decode(self, bits: int) -> float:
        return float(np.array(bits, stored_type(self._dtype)).view(self._dtype).astype(FLOAT32))


def _shift_rounding(bits: Reg, count: int) -> Reg:
    odd = (bits >> count) & 1
    return (bits + odd + ((1 << (count - 1)) - 1)) >> count
