"""Operators on the bits of numbers."""

import math

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building.common import reshape_axis, widen
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.ir import build, dtypes, ops
from chervil.ir.build import add, both, cast, constant, elementwise, less, mul, sub, where
from chervil.ir.dtypes import BOOL, DType
from chervil.ir.graph import Value


def width_of(dtype: DType) -> int:
    name = dtypes.name_of(dtype)
    return 1 if dtype == BOOL else int(name.partition("_")[0].lstrip("bfloatuin"))


def is_real(dtype: DType) -> bool:
    return dtypes.is_float(dtypes.compute_type(dtype))


def _integers(bits: int, signed: bool) -> DType:
    return dtypes.from_name(f"{'' if signed else 'u'}int{bits}")


def reinterpreted(x: Value, dtype: DType) -> Value:
    """The same bits in another type of the same width."""
    if x.dtype == dtype:
        return x
    if any(is_real(each) and width_of(each) < 8 for each in (x.dtype, dtype)):
        raise UnsupportedError("the bits of a float narrower than a byte are not supported")
    whole = _integers(8 * dtype.itemsize, signed=True)
    x = build.apply(ops.Bitcast(whole), x) if is_real(x.dtype) else x
    return build.apply(ops.Bitcast(dtype), cast(x, whole)) if is_real(dtype) else cast(x, dtype)


def signed_bits(x: Value) -> Value:
    return reinterpreted(x, _integers(width_of(x.dtype), signed=True))


def _unsigned_bits(x: Value) -> Value:
    return widen(reinterpreted(x, _integers(width_of(x.dtype), signed=False)))


def total_order_key(x: Value) -> Value:
    """An integer that orders floats totally: -NaN, -inf, ..., -0, +0, ..., +inf, +NaN."""
    bits = signed_bits(x)
    return where(less(bits, 0), elementwise("xor", bits, int(np.iinfo(bits.dtype).max)), bits)


@operator("bitcast_convert")
def bitcast_convert(call: HloCall, x: Value) -> Value:
    """Between widths, the last axis of the narrower type holds the parts, lowest first."""
    old, new = width_of(x.dtype), width_of(call.dtype)
    if old == new:
        return reinterpreted(x, call.dtype)
    if call.scope.is_lifted or min(old, new) == 1:
        raise UnsupportedError(f"it is not supported here from {old} bits to {new}")
    wide = dtypes.compute_type(_integers(max(old, new), signed=False))
    bits, shifts = cast(_unsigned_bits(x), wide), constant(np.arange(0, max(old, new), min(old, new)), wide)
    if old > new:
        result = elementwise("shr", build.reshape(bits, (*x.shape, 1)), shifts)
    else:
        result = reshape_axis(build.reduce("add", elementwise("shl", bits, shifts), [x.rank - 1]), x.rank - 1)
    return reinterpreted(cast(result, _integers(new, signed=False)), call.dtype)


@operator("shift_left", "shift_right_logical", "shift_right_arithmetic", pointwise=True)
def shift(call: HloCall, x: Value, count: Value) -> Value:
    op = call.op
    x = widen(signed_bits(x)) if op == "shift_right_arithmetic" else _unsigned_bits(x)
    return cast(elementwise("shl" if op == "shift_left" else "shr", x, cast(count, x.dtype)), call.dtype)


def _popcount(x: Value) -> Value:
    """Neighbouring counts are summed in fields that double in width, and a multiplication sums the bytes."""
    width = width_of(x.dtype)
    every = (1 << width) - 1
    for step in (1, 2, 4):
        mask = every // ((1 << step) + 1)
        x = add(both(x, constant(mask, x.dtype)), both(elementwise("shr", x, step), constant(mask, x.dtype)))
    return elementwise("shr", mul(x, every // 255), width - 8)


@operator("popcnt", pointwise=True)
def population_count(call: HloCall, x: Value) -> Value:
    return cast(_popcount(_unsigned_bits(x)), call.dtype)


@operator("count_leading_zeros", pointwise=True)
def count_leading_zeros(call: HloCall, x: Value) -> Value:
    width, bits = width_of(x.dtype), _unsigned_bits(x)
    for step in range(width.bit_length() - 1):
        bits = elementwise("or", bits, elementwise("shr", bits, 1 << step))
    return cast(sub(width, _popcount(bits)), call.dtype)


@operator("reduce_precision", pointwise=True)
def reduce_precision(call: HloCall, x: Value) -> Value:
    """Rounds to even. Beyond the exponents that are left, a number becomes an infinity or a zero."""
    own = dtypes.float_info(x.dtype)
    bits, dropped = signed_bits(x), own.nmant - call["mantissa_bits"]
    if dropped > 0:
        half = add(both(elementwise("shr", bits, dropped), constant(1, bits.dtype)), (1 << (dropped - 1)) - 1)
        bits = elementwise("and", add(bits, half), -(1 << dropped))
    y = widen(reinterpreted(bits, x.dtype))
    if call["exponent_bits"] < own.nexp:
        bias, size = (1 << (call["exponent_bits"] - 1)) - 1, build.absolute(y)
        y = where(less(size, 2.0 ** (1 - bias)), mul(y, 0), where(less(size, 2.0 ** (bias + 1)), y, mul(y, math.inf)))
    return where(build.is_nan(widen(x)), x, cast(y, x.dtype))
