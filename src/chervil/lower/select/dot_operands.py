"""Prepares a matmul's operands for dot-product instructions, by packing neighbours along K into 32-bit words.

A word has the type of the sums, int32 or float32, so the register tile serves as it is. No integer sum saturates.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import FLOAT32, INT32, Array
from chervil.ir.graph import Value
from chervil.ir.target.matrix import DOT_INT16, MatrixInstruction
from chervil.lower.select import im2col, views, weights


@frozen
class Narrowed:
    """An int32 A in the microkernel's type: `a - zero` is the original, so padding must be `zero`."""

    a: Value
    zero: Value
    microkernel: MatrixInstruction

    def correction(self, b: Value) -> Value | None:
        """What the zero point adds to each column of a matmul with `b`, [..., K, N]."""
        if self.microkernel == DOT_INT16 or (constant := weights.constant_of(b)) is None:
            return None
        excess = build.mul(build.cast(self.zero, INT32), build.constant(constant.sum(-2, INT32)))
        if (known := weights.constant_of(excess)) is None:
            return excess
        return build.constant(known) if known.any() else None

    def corrected(self, sums: Value, b: Value) -> Value:
        if (excess := self.correction(b)) is None:
            return sums
        return build.sub(sums, build.reshape(excess, (*b.shape[:-2], *[1] * (sums.rank - b.rank + 1), b.shape[-1])))


def is_8_bit(value: Value) -> bool:
    """Whether an int32 value is known to be a byte, or a difference of two."""
    if value.dtype != INT32:
        return False
    source, _ = ops.under_views(value)
    if isinstance(source.op, ops.Constant):
        return _is_within(source.op.array, -255, 255)
    return all(_byte(x) is not None for x in weights.operands_of(source, "sub") or [source])


def narrowed(a: Value, b: Value, instructions: Sequence[MatrixInstruction]) -> Narrowed | None:
    """Chooses the fastest integer microkernel that is exact for these operands, if they are 8-bit."""
    if not (is_8_bit(a) and is_8_bit(b)):
        return None
    source, chain = ops.under_views(a)
    shifted, zero = weights.operands_of(source, "sub") or (source, build.constant(0, INT32))
    exact = (x for x in instructions if x.k == 4 and _is_within(weights.constant_of(b), *x.b_range))
    values, dot = _byte(shifted), next(exact, None) if zero.type.size == 1 and shifted.shape == source.shape else None
    if dot and values and (zero_byte := _byte(zero, (values.dtype.type,))) and zero_byte.dtype == values.dtype:
        wanted, zero = np.dtype(dot.a_type), build.reshape(zero, ())
        if values.dtype != wanted:
            shift = 128 if wanted == np.uint8 else -128
            values, zero = build.cast(build.add(shifted, shift), wanted), build.add(zero, shift)
        return Narrowed(build.through(chain, values), build.cast(zero, wanted), dot)
    return Narrowed(build.cast(a, np.int16), build.constant(0, np.int16), DOT_INT16)


def bytes_and_zero(a: Value) -> tuple[Value, int] | None:
    """Of an int32 value that is bytes less one constant."""
    source, chain = ops.under_views(a)
    shifted, zero = weights.operands_of(source, "sub") or (source, build.constant(0, INT32))
    values, known = _byte(shifted), weights.constant_of(zero) if zero.type.size == 1 else None
    if (
        values is None
        or known is None
        or shifted.shape != source.shape
        or not np.array_equal(known.astype(values.dtype), known)
    ):
        return None
    return build.through(chain, values), known.item()


def a_words(x: Value, groups: int, fill: build.Operand = 0) -> Value:
    """The last axis, of `groups` equal parts, as words. Each part is padded to a whole word."""
    *leading, size = x.shape
    parts = im2col.filled(build.reshape(x, (*leading, groups, size // groups)), -1, 4 // x.dtype.itemsize, fill)
    words = views.Words(FLOAT32 if dtypes.is_float(x.dtype) else INT32)
    return build.apply(words, build.reshape(parts, (*leading, groups * parts.shape[-1])))


def image_words(x: Value, pads: ops.Pads, groups: int, fill: Value) -> Value:
    """`a_words` of a padded image. Where a pixel is one word, it is put together from vectors along each channel."""
    channels = x.shape[-1]
    if groups != 1 or not isinstance(channels, int) or not 0 < channels * x.dtype.itemsize < 4:
        return a_words(build.pad(x, pads, fill), groups, fill)

    def channel(y: Value, number: int) -> Value:
        if isinstance(y.op, ops.Cast | ops.Elementwise) and not any(other.rank for other in y.node.inputs[1:]):
            return build.apply(y.op, channel(y.node.inputs[0], number), *y.node.inputs[1:])
        return build.slice_axis(y, y.rank - 1, number, 1)

    def word(parts: Sequence[Value]) -> Value:
        bits = 8 * x.dtype.itemsize
        fields = (build.elementwise("and", build.cast(part, INT32), 2**bits - 1) for part in parts)
        return reduce(build.add, (build.elementwise("shl", field, bits * n) for n, field in enumerate(fields)))

    return views.stored(build.pad(word([channel(x, n) for n in range(channels)]), pads, word([fill] * channels)))


def b_words(b: Value, microkernel: MatrixInstruction) -> Value:
    """[..., K, N] as words [..., K / k, N]. Two bytes stay 16 bits wide, and widen as they are read."""
    if not (is_float := dtypes.is_float(b.dtype)):
        b = build.cast(b, np.int8 if _is_within(weights.constant_of(b), -128, 127) else np.int16)
    (*leading, k, n), per_word = b.shape, microkernel.k
    b = build.move_axis(build.reshape(b, (*leading, k // per_word, per_word, n)), -2, -1)
    if (array := weights.constant_of(b)) is None:
        return build.reshape(build.apply(views.Words(), b), b.shape[:-1])
    word = FLOAT32 if is_float else f"int{8 * per_word * b.dtype.itemsize}"
    return build.constant(np.ascontiguousarray(array).view(word)[..., 0])


def folded(b: Value) -> Value:
    """Evaluates constant weights, so that they are still recognised as constant under more views."""
    return b if (array := weights.constant_of(b)) is None else build.constant(array)


def rounded(x: Value) -> Value:
    return build.cast(x, dtypes.from_name("bfloat16"))


def _byte(value: Value, choices: tuple[type, ...] = (np.uint8, np.int8)) -> Value | None:
    """The 8-bit value that an int32 value equals."""
    source, chain = ops.under_views(value)
    if isinstance(source.op, ops.Constant):
        fitting = [x for x in choices if np.array_equal(source.op.array.astype(x), source.op.array)]
        return build.cast(value, fitting[0]) if fitting else None
    if not isinstance(source.op, ops.Cast) or not dtypes.is_code((narrow := source.node.inputs[0]).dtype):
        return None
    return build.through(chain, build.cast(narrow, dtypes.compute_type(narrow.dtype)))


def _is_within(array: Array | None, low: int, high: int) -> bool:
    return array is not None and array.min(initial=0) >= low and array.max(initial=0) <= high
