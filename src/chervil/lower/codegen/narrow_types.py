"""Types that registers do not hold as memory does: small floats and integers widen, and objects are handles.

Where the device has no instruction for a conversion it is done on the bits, since LLVM would call a library that the
process need not have.
"""

import math

import numpy as np

from chervil.ir import dtypes
from chervil.ir.dtypes import FLOAT32, INT32, INT64, OBJECT, DType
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
        return x.cast(wide).apply("shl", spare).apply("shr", spare)
    if dtype == _FLOAT16 and target.converts_float16:
        return x.bitcast(_FLOAT16).cast(FLOAT32)
    if dtype == _FLOAT16 and target.unpacks_float16 and x.register.literal is None:
        return x.builder.compute("widen_float16", x, dtype=FLOAT32)
    bits = x.cast(INT32)
    if dtypes.name_of(dtype) == "bfloat16":
        return bits.apply("shl", 16).bitcast(FLOAT32)
    if dtypes.name_of(dtype) == "float8_e8m0fnu":
        power = bits.apply("shl", _FRACTION_BITS).bitcast(FLOAT32)
        return bits.equals(255).select(math.nan, bits.equals(0).select(2.0**-_BIAS, power))
    form = _Format(dtype)
    code = bits & (form.sign - 1)
    # No float32 on the way is subnormal, since GPUs may take those for 0.
    normal = (code + ((_BIAS - form.bias) << form.fraction_bits)).apply("shl", _FRACTION_BITS - form.fraction_bits)
    small = code.cast(FLOAT32) * 2.0 ** (1 - form.bias - form.fraction_bits)
    size = (code < (1 << form.fraction_bits)).select(small, normal.bitcast(FLOAT32))
    size = (code <= form.largest).select(size, math.nan)
    if math.isinf(form.value(form.overflow)):
        size = code.equals(form.overflow).select(math.inf, size)
    value = (bits & form.sign).equals(0).select(size, -size)
    return bits.equals(form.sign).select(form.value(form.sign), value)  # -0, or the NaN that takes its place


def narrow(x: Reg, dtype: DType, target: Target) -> Reg:
    """Floats round to the nearest, and ties to even. Integers wrap."""
    wide, stored = dtypes.compute_type(dtype), stored_type(dtype)
    if wide == dtype:
        return x
    if wide != FLOAT32:
        return x.cast(stored) & ((1 << dtypes.bits_of(dtype)) - 1)
    if dtype == _FLOAT16 and target.converts_float16:
        return x.cast(_FLOAT16).bitcast(stored)
    bits = x.bitcast(INT32)
    if dtypes.name_of(dtype) == "bfloat16":
        return x.equals(x).select(_dropped(bits, 16), bits.apply("shr", 16) | 0x40).cast(stored)
    if dtypes.name_of(dtype) == "float8_e8m0fnu":
        exponent = (bits + (1 << 22)).apply("shr", _FRACTION_BITS)
        least = bits < 3 << 21  # below 1.5 * 2^-127
        return ((bits > 0) & (bits < 0x7F800000)).select(least.select(0, exponent), 255).cast(stored)
    form = _Format(dtype)
    size = abs(x).at_most(2.0**17)
    # The last place of this sum is the format's smallest step.
    rounder = np.float32(2.0 ** (_FRACTION_BITS + 1 - form.bias - form.fraction_bits))
    subnormal = (size + float(rounder)).bitcast(INT32) - int(rounder.view(np.int32))
    rebiased = size.bitcast(INT32) - ((_BIAS - form.bias) << _FRACTION_BITS)
    code = (size < 2.0 ** (1 - form.bias)).select(subnormal, _dropped(rebiased, _FRACTION_BITS - form.fraction_bits))
    signed = (code <= form.largest).select(code, form.overflow) | (bits.apply("shr", 31) & form.sign)
    signed = (code.equals(0) & (bits < 0)).select(form.code(-0.0), signed)
    return x.equals(x).select(signed, form.code(math.nan)).cast(stored)


class _Format:
    """A float of a sign, an exponent and a fraction. ml_dtypes knows which codes are special."""

    def __init__(self, dtype: DType) -> None:
        import ml_dtypes

        info, self._dtype = ml_dtypes.finfo(dtype), dtype  # type: ignore[no-untyped-call]
        self.fraction_bits, self.bias, self.sign = int(info.nmant), 1 - int(info.minexp), 1 << (int(info.bits) - 1)
        self.largest, self.overflow = self.code(float(info.max)), self.code(math.inf)

    def code(self, value: float) -> int:
        return int(np.array(value, FLOAT32).astype(self._dtype).view(stored_type(self._dtype)))

    def value(self, code: int) -> float:
        return float(np.array(code, stored_type(self._dtype)).view(self._dtype).astype(FLOAT32))


def _dropped(bits: Reg, count: int) -> Reg:
    odd = bits.apply("shr", count) & 1
    return (bits + odd + ((1 << (count - 1)) - 1)).apply("shr", count)
