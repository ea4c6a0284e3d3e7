"""Quantised weights as a GPU stores them: in panels of 32-bit words, each with neighbouring codes along K.

A panel is only views of the model's own arrays. So equal ones merge, and a tied embedding table is stored once.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.composites import Dequantize
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Value
from chervil.ir.packing import packed_codes
from chervil.lower.select import im2col, views, weights
from chervil.lower.size_estimates import estimate

WORD_BYTES = 4


@frozen
class QuantizedWeights:
    """The constant operands of a `Dequantize`, [..., N, K]. The last byte of a row may have spare codes."""

    op: Dequantize
    codes: Value
    factors: tuple[Value, ...]  # the scales, and the offsets if there are any

    @property
    def nbytes(self) -> int:
        return sum(estimate(x.type.nbytes) for x in (self.codes, *map(_narrow, self.factors)))

    def table(self) -> Value:
        return build.apply(self.op, self.codes, *self.factors)

    def rows(self, start: int, count: int) -> "QuantizedWeights":
        codes, *factors = (build.slice_axis(x, 0, start, count) for x in (self.codes, *self.factors))
        return replace(self, codes=codes, factors=tuple(factors))

    def columns(self, start: int, count: int) -> "QuantizedWeights":
        """Of whole blocks and whole bytes."""
        per_byte, block = self.op.codes_per_byte, self.op.block
        factors = tuple(build.slice_axis(x, 1, start // block, count // block) for x in self.factors)
        return replace(
            self, codes=build.slice_axis(self.codes, 1, start // per_byte, count // per_byte), factors=factors
        )

    def panels(self, block_n: int) -> Iterator[Value]:
        """The words, the scales and the offsets, each [..., panels, words or blocks, block_n]."""
        yield build.apply(views.Words(), self._byte_panels(block_n))
        yield from (views.stored(im2col.packed(build.move_axis(_narrow(x), -1, -2), block_n)) for x in self.factors)

    def gather(self, ids: Value, block_n: int) -> Value:
        """Rows of the table. They are decoded after the lookup, so no other row is ever widened."""
        (n, row_bytes), (words, *factors) = self.codes.shape, self.panels(block_n)
        codes = build.transpose(build.reshape(words.node.inputs[0], (*words.shape, WORD_BYTES)), (0, 2, 1, 3))
        tables = [build.slice_axis(_as_matrix(codes), 1, 0, row_bytes)]
        tables += [_as_matrix(build.move_axis(x, 2, 1)) for x in factors]
        line = build.reshape(ids, (ids.type.size,))
        return build.apply(self.op, *(build.gather(build.slice_axis(x, 0, 0, n), [line]) for x in tables))

    def _byte_panels(self, block_n: int) -> Value:
        padded = im2col.filled(im2col.filled(self.codes, -1, WORD_BYTES), -2, block_n)
        *batch, n, row_bytes = padded.shape
        panels, words = n // block_n, row_bytes // WORD_BYTES
        moved = build.move_axis(build.reshape(padded, (*batch, panels, block_n, words, WORD_BYTES)), -3, -2)
        return views.stored(build.reshape(moved, (*batch, panels, words, block_n * WORD_BYTES)))


def of_table(table: Value) -> QuantizedWeights | None:
    """For a `Dequantize` of constants."""
    packed = weights.packed_table(table)
    return QuantizedWeights(packed.op, table.node.inputs[0], table.node.inputs[1:]) if packed else None


def of_transpose(b: Value) -> QuantizedWeights | None:
    """For a matmul's [..., K, N] operand that is the transpose of one."""
    source, chain = ops.under_views(b)
    if not isinstance(source.op, Dequantize) or dims.product(b.shape[:-2]) != 1 or b.shape[:-3:-1] != source.shape:
        return None
    moves = [node.op for node in chain if not _adds_or_drops_leading_axes(node.op, node.inputs[0])]
    is_transpose = len(moves) == 1 and isinstance(moves[0], ops.Transpose) and moves[0].perm[-2] > moves[0].perm[-1]
    return of_table(source) if is_transpose else None


def of_operand(b: Value) -> QuantizedWeights | None:
    """For that, or for one that casts and arithmetic make of quantised constants."""
    if found := of_transpose(b):
        return found
    if (blocks := weights.quantized(b)) is None:
        return None
    integers, scales, offsets = (np.swapaxes(x, -1, -2) for x in (blocks.integers, blocks.scales, blocks.offsets))
    zero = _common_zero(scales, offsets)
    op = Dequantize(max(int(integers.max()).bit_length(), 1), blocks.length, zero or 0)
    factors = (build.constant(_halved(x)) for x in ((scales, offsets) if zero is None else (scales,)))
    whole_bytes = np.pad(integers, [(0, 0)] * (integers.ndim - 1) + [(0, -integers.shape[-1] % op.codes_per_byte)])
    return QuantizedWeights(op, build.constant(packed_codes(whole_bytes, op.stored_bits)), tuple(factors))


def _adds_or_drops_leading_axes(op: object, x: Value) -> bool:
    return isinstance(op, ops.Reshape) and op.shape[-2:] == x.shape[-2:]


def _common_zero(scales: Array, offsets: Array) -> int | None:
    """The one zero point that stands for all the offsets."""
    largest = np.unravel_index(np.abs(scales).argmax(), scales.shape)
    zero = np.rint(-float(offsets[largest]) / (float(scales[largest]) or 1))
    fits = abs(zero) <= 256 and np.array_equal((scales.astype(np.float64) * -zero).astype(FLOAT32), offsets)
    return int(zero) if fits else None


def _halved(x: Array) -> Array:
    """In 16 bits, if that loses nothing."""
    with np.errstate(over="ignore", under="ignore"):
        halves = (x.astype(dtypes.from_name(name)) for name in ("float16", "bfloat16"))
        return next((half for half in halves if np.array_equal(half.astype(FLOAT32), x)), x)


def _narrow(factors: Value) -> Value:
    factors = views.before_upcast(factors)
    return factors if dtypes.is_16_bit_float(factors.dtype) else build.cast(factors, FLOAT32)


def _as_matrix(x: Value) -> Value:
    return build.reshape(x, (dims.product(x.shape[:2]), dims.product(x.shape[2:])))
