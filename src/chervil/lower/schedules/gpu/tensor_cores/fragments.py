"""A warp's fragments, whose elements the instruction's layouts place."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from chervil.ir import dtypes, kernel
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32, DType
from chervil.ir.kernel import Opcode
from chervil.ir.target import Target
from chervil.ir.target.matrix import Layout, MatrixInstruction
from chervil.lower.codegen import narrow_types
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.tensor_cores.shared_tiles import CHUNK_WORDS, WARP, SharedTile

_PACKINGS = {"float16": Opcode.PACK_FLOAT16, "bfloat16": Opcode.PACK_BFLOAT16}


def corners(layout: Layout, per_word: int) -> list[tuple[int, int]]:
    """The first element of each of the first thread's registers."""
    return [layout.corner(element) for element in range(0, layout.length, per_word)]


def interleaved(k: Dim) -> Dim:
    """With K in this order, a thread's TF32 operands, steps t and t + 4, are the neighbours 2t and 2t + 1."""
    return k % 4 * 2 + k // 4


class Warp:
    """One warp's use of a matrix instruction. An operand's fragment is a list of words."""

    def __init__(self, b: GpuBuilder, instruction: MatrixInstruction) -> None:
        self._b, self.instruction, self.lane = b, instruction, b.thread % WARP
        self.number, self.is_tf32 = b.thread // WARP, instruction.a_type == "float32"
        self._per_chunk = instruction.per_word * CHUNK_WORDS

    def zeros(self) -> Reg:
        return self._b.constant(0, np.dtype(self.instruction.sum_type), self.instruction.sum_layout.length)

    def multiply(self, a: Sequence[Reg], b: Sequence[Reg], sums: Reg) -> Reg:
        if self.instruction.products == 1:
            return self._mma(a, b, sums)
        (a_whole, a_high, a_low), (b_whole, b_high, b_low) = _split(a, 3), _split(b, 3)
        corrections = self._mma(a_low, b_high, self._mma(a_high, b_low, self.zeros()))
        return sums + self._mma(a_whole, b_whole, corrections)  # the instruction's own sums round toward 0

    def _mma(self, a: Sequence[Reg], b: Sequence[Reg], sums: Reg) -> Reg:
        builder = self._b
        operands, result = (builder.pack(a), builder.pack(b), sums), builder.fresh(sums.dtype, sums.lanes)
        builder.emit(kernel.Mma(result.register, self.instruction, *(x.register for x in operands)))
        return result

    def load_a(self, tile: SharedTile, stage: Dim, first_row: Dim, count: int, step: int) -> list[list[Reg]]:
        """`count` fragments down M, from a tile whose rows run along K."""
        x = self.instruction
        own = corners(x.a_layout, x.per_word)
        places = [(n * x.m + row, (step * x.k + k) // self._per_chunk) for n in range(count) for row, k in own]
        return _split(tile.fragments(stage, first_row, places), count)

    def load_b(self, tile: SharedTile, stage: Dim, first_row: Dim, count: int, step: int) -> list[list[Reg]]:
        """`count` fragments along N, from a tile whose rows run along K."""
        x = self.instruction
        own = corners(x.b_layout, x.per_word)
        places = [(n * x.n + row, (step * x.k + k) // self._per_chunk) for n in range(count) for k, row in own]
        return _split(tile.fragments(stage, first_row, places), count)

    def load_narrow_b(self, tile: SharedTile, stage: Dim, first_row: Dim, count: int, step: int) -> list[list[Reg]]:
        """For TF32, from 16-bit weights whose K is `interleaved`. A fragment is one word, for `widened`."""
        return _split(tile.fragments(stage, first_row, [(n * self.instruction.n, step) for n in range(count)]), count)

    def load_transposed_b(self, tile: SharedTile, stage: Dim, count: int, step: int) -> list[list[Reg]]:
        """From a tile whose rows run along N. For TF32, K is `interleaved`."""
        b, x = self._b, self.instruction
        if not self.is_tf32:
            own = corners(x.b_layout, x.per_word)
            places = [(step * x.k + k, (n * x.n + j) // self._per_chunk) for n in range(count) for k, j in own]
            return _split(tile.fragments(stage, 0, places, transposes=True), count)
        words = []
        for n in range(count):
            for element in range(x.b_layout.length):
                k, j = x.b_layout.position(self.lane, element)
                offset = tile.offset(stage, step * x.k + interleaved(k), (n * x.n + j) // CHUNK_WORDS)
                words.append(b.load(tile.memory, offset + j % CHUNK_WORDS))
        return _split(words, count)

    def packed(self, elements: Sequence[Reg]) -> list[Reg]:
        """A fragment of floats, as `multiply` takes it."""
        if self.instruction.products > 1:
            return _split_for_3xtf32(elements)
        if self.is_tf32:
            return [x.apply(Opcode.ROUND_TF32) for x in elements]
        opcode = _PACKINGS[str(self.instruction.a_type)]
        return [low.apply(opcode, high) for low, high in zip(elements[::2], elements[1::2])]

    def prepared(self, words: Sequence[Reg]) -> list[Reg]:
        """The instruction itself would truncate float32, and so shrink every product."""
        return self.packed([x.bitcast(FLOAT32) for x in words]) if self.is_tf32 else list(words)


def widened(word: Reg, dtype: DType, target: Target) -> Iterator[Reg]:
    """A word of two 16-bit floats, as two of TF32, which holds them exactly."""
    assert dtypes.is_16_bit_float(dtype)
    return (narrow_types.widen(x.cast(np.dtype(np.uint16)), dtype, target).bitcast(INT32) for x in (word, word >> 16))


def _split_for_3xtf32(elements: Sequence[Reg]) -> list[Reg]:
    """The elements, their high parts and their rounded low parts. The instruction ignores the 13 lowest bits.

    An infinity stays out of the two corrections, where it would meet a zero or the other sign.
    """
    finite = [(abs(x) < math.inf).select(x, 0.0) for x in elements]
    rests = (x - (x.bitcast(INT32) & -0x2000).bitcast(FLOAT32) for x in finite)
    return [*(x.bitcast(INT32) for x in (*elements, *finite)), *(x.bitcast(INT32) + 0x1000 for x in rests)]


def _split(words: Sequence[Reg], count: int) -> list[list[Reg]]:
    size = len(words) // count
    return [list(words[start : start + size]) for start in range(0, len(words), size)]
