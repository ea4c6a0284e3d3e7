"""int32 products of 8-bit numbers, on dot-product instructions. No sum saturates.

Neighbours along the depth share an int32 word, so the same register tile serves: four bytes where the target has a
dot product of bytes, else two 16-bit numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import INT32, Array, DType
from chervil.ir.graph import Value
from chervil.ir.target import CpuTarget
from chervil.lower.select import im2col, views, weights

_BYTES: Sequence[DType] = (np.dtype(np.uint8), np.dtype(np.int8))


@dataclass(frozen=True)
class Operands:
    """The left operand narrowed and shifted: `left - zero` is the original, and padding must be `zero`."""

    left: Value
    zero: Value
    step: str  # the kernel function that multiplies words

    @property
    def per_word(self) -> int:
        return 4 // self.left.dtype.itemsize


def is_small(value: Value) -> bool:
    """Whether an int32 value is known to be a byte, or a difference of two."""
    if value.dtype != INT32:
        return False
    source, _ = ops.under_views(value)
    if isinstance(source.op, ops.Constant):
        return bool(np.all((source.op.array >= -255) & (source.op.array <= 255)))
    return all(_byte(x) is not None for x in weights.operands_of(source, "sub") or [source])


def operands(a: Value, b: Value, target: CpuTarget) -> Operands | None:
    if not (is_small(a) and is_small(b)):
        return None
    source, chain = ops.under_views(a)
    whole, zero = weights.operands_of(source, "sub") or (source, build.constant(0, INT32))
    codes, constant = _byte(whole), weights.constant_of(b) if target.byte_dot else None
    plain = (
        zero.type.size == 1 and whole.shape == source.shape and _are_bytes(constant, target.byte_dot.endswith("small"))
    )
    if plain and codes is not None and (narrow := _byte(zero, [codes.dtype])) and narrow.dtype == codes.dtype:
        wanted, zero = np.dtype(target.byte_dot.split("_")[1]), build.reshape(zero, ())
        if codes.dtype != wanted:
            shift = 128 if wanted == np.uint8 else -128
            codes, zero = build.cast(build.add(whole, shift), wanted), build.add(zero, shift)
        return Operands(weights.through(chain, codes), build.cast(zero, wanted), target.byte_dot)
    return Operands(build.cast(a, np.int16), build.constant(0, np.int16), "dot_int16")


def words(x: Value, groups: int, fill: build.Operand, word: DType = INT32) -> Value:
    """The last axis, of `groups` equal parts, as words. Each part is filled up to a whole word."""
    *leading, size = x.shape
    parts = im2col.filled(build.reshape(x, (*leading, groups, size // groups)), -1, 4 // x.dtype.itemsize, fill)
    return build.apply(views.Words(word), build.reshape(parts, (*leading, groups * parts.shape[-1])))


def right_words(b: Value, per_word: int) -> Value:
    """[..., k, n] as words [..., k / per_word, n]. Two bytes stay 16 bits wide, and widen as they are read."""
    constant = weights.constant_of(b)
    b = build.cast(b, np.int8 if _are_bytes(constant) else np.int16)
    *leading, depth, columns = b.shape
    shape = (*leading, depth // per_word, columns)
    b = build.move_axis(build.reshape(b, (*shape[:-1], per_word, columns)), -2, -1)
    if (array := weights.constant_of(b)) is None:
        return build.reshape(build.apply(views.Words(), b), shape)
    return build.constant(np.ascontiguousarray(array).view(f"int{8 * per_word * b.dtype.itemsize}")[..., 0])


def correction(narrowed: Operands, b: Value) -> Value | None:
    """What the left operand's shift adds to each column of a product with `b`, [..., k, n]."""
    if narrowed.per_word == 2 or (constant := weights.constant_of(b)) is None:
        return None
    excess = build.mul(build.cast(narrowed.zero, INT32), build.constant(constant.sum(-2, INT32)))
    if (known := weights.constant_of(excess)) is None:
        return excess
    return build.constant(known) if known.any() else None


def _byte(value: Value, choices: Sequence[DType] = _BYTES) -> Value | None:
    """The 8-bit value that an int32 value equals."""
    source, chain = ops.under_views(value)
    if isinstance(source.op, ops.Constant):
        array = source.op.array
        fitting = [x for x in choices if np.array_equal(array.astype(x), array)]
        return build.cast(value, fitting[0]) if fitting else None
    if not isinstance(source.op, ops.Cast) or not dtypes.is_code((narrow := source.node.inputs[0]).dtype):
        return None
    return weights.through(chain, build.cast(narrow, dtypes.compute_type(narrow.dtype)))


def _are_bytes(array: Array | None, small: bool = False) -> bool:
    """Two `small` weights times two bytes sum to less than 2^15, which quantisers offer as a reduced range."""
    low, high = (-64, 64) if small else (-128, 127)
    return array is not None and array.min(initial=0) >= low and array.max(initial=0) <= high
