"""How a block's codes lie in 32-bit words, so that a shift and a mask give the operand of a dot-product instruction."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chervil.frozen import frozen
from chervil.ir import dims, dtypes
from chervil.ir.composites import Dequantize
from chervil.ir.dims import Dim
from chervil.ir.dtypes import Array
from chervil.ir.target.cpu import CpuTarget
from chervil.ir.target.matrix import DOT_INT8, DOT_INT16, DOT_UINT8, DOT_UINT8_PAIRS, DOT_UINT8_SMALL, MatrixInstruction

STEP = 32  # so many codes of a column fill `bits` words
MAX_ACTIVATION = 127


class Field(NamedTuple):
    """Where one bit plane of a code lies."""

    word: Dim  # within the step
    shift: Dim
    width: int
    significance: int  # the bit of the code that it starts at


@frozen
class BlockLayout:
    """The packed weights are int32 [panels, K / STEP, bits, NR].

    A dot product takes a word of `k` parts. Of a block, part j of word t is element j * `words` + t, so that
    the activations are packed without shuffles. Codes are split into bit planes of 8, 4, 2 and 1 bits.
    """

    bits: int
    block: int  # of the activations: 16 or 32, which divides the weights'
    microkernel: MatrixInstruction
    lanes: int
    vectors: int

    @classmethod
    def choose(cls, op: Dequantize, target: CpuTarget) -> "BlockLayout | None":
        if op.block % 16:
            return None
        bits, block = 8 if op.bits == 7 else op.bits, 16 if op.block % STEP else STEP
        microkernel = next((x for x in target.microkernels if x in (DOT_UINT8, DOT_INT8)), DOT_INT16)
        # Half of a block's products share a 16-bit sum. It may wrap, as long as the centred result fits.
        if DOT_UINT8_SMALL in target.microkernels and (block // 2 * MAX_ACTIVATION << bits - 1) < 1 << 15:
            microkernel = DOT_UINT8_PAIRS
        vectors = 4 if target.vector_bytes == 16 and target.vector_registers > 16 else 2
        return cls(bits, block, microkernel, target.lanes(dtypes.INT32), vectors)

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def words(self) -> int:
        """The dot products of one block."""
        return self.block // self.microkernel.k

    @property
    def part_bits(self) -> int:
        return 32 // self.microkernel.k

    @property
    def centre(self) -> int:
        """The code that the integer sums take for 0."""
        return 1 << self.bits - 1

    @property
    def flips_sign(self) -> bool:
        """A signed instruction takes bytes with the centre already subtracted."""
        return self.bits == 8 and self.microkernel == DOT_INT8

    def fields(self, word: Dim) -> Iterator[Field]:
        """Those of part 0, for this dot product of a step. Each further part lies `part_bits` higher."""
        first = 0
        for width in (8, 4, 2, 1):
            if self.bits & width:
                count = self.part_bits // width
                yield Field(first + word // count, word % count * width, width, first)
                first += width

    def in_each_part(self, number: int) -> int:
        return sum(number << shift for shift in range(0, 32, self.part_bits))

    def pack(self, codes: Array) -> Array:
        """From uint8 [columns, K], of whole panels and steps."""
        parts, (n, k) = self.microkernel.k, codes.shape
        source = (codes ^ 128 if self.flips_sign else codes).reshape(n // self.nr, self.nr, -1, parts, self.words)
        operands = np.empty((self.words, n // self.nr, k // self.block, self.nr, parts), f"<u{4 // parts}")
        for part in range(parts):
            operands[..., part] = source[..., part, :].transpose(3, 0, 2, 1)
        words = operands.view("<u4").reshape(self.words, n // self.nr, k // STEP, -1, self.nr)
        packed = np.zeros((self.bits, n // self.nr, k // STEP, self.nr), np.uint32)
        for number in range(STEP // parts):
            operand = words[number % self.words, :, :, number // self.words]
            for word, shift, width, significance in self.fields(number):
                packed[dims.evaluate(word, {})] |= (
                    (operand >> significance) & self.in_each_part(2**width - 1)
                ) << shift
        return packed.view(np.int32).transpose(1, 2, 0, 3)
