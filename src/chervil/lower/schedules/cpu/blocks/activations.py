"""Rounds a matmul's activations to int8, with a scale for each block."""

from collections.abc import Iterator
from functools import reduce
from operator import or_

from chervil.frozen import frozen
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import TensorType
from chervil.ir.kernel import Opcode
from chervil.ir.target.matrix import DOT_UINT8_PAIRS
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.blocks.layout import MAX_ACTIVATION, BlockLayout
from chervil.lower.select import views

# After a block's words: its scale, the integer sum's first value, which centres the codes, and its sum as a float.
SCALE, INITIAL, SUM = range(3)
_ROUNDER = 3 << 22  # a float's last bits are then its nearest integer
_MIN_SCALE = 2.0**-126  # its reciprocal is finite


@frozen
class QuantizeActivations(views.ReadsOnce):
    """float32 [*M, K] as int32 [*M, blocks, words + 3]. A block with a NaN or an infinity gets NaN for its scale."""

    layout: BlockLayout
    label = "quantize"

    def infer(self, *inputs: TensorType) -> TensorType:
        *rows, k = inputs[0].shape
        return TensorType(INT32, (*rows, k // self.layout.block, self.layout.words + 3))


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    layout, (x,) = context.anchor_op(QuantizeActivations).layout, context.anchor.inputs
    e = context.elements(min(layout.lanes, layout.words))
    b, blocks = e.builder, x.shape[-1] // layout.block

    def quantize_row(row: Index) -> None:
        with b.loop(0, blocks) as block:
            starts = range(0, layout.block, b.lanes)
            values = [e.at(x, [*row, block * layout.block + start + b.lane]).splat(b.lanes) for start in starts]
            _quantize(e, layout, [*row, block], values)

    yield Scheduled(e, tasks.for_rows(b, x.shape[:-1], x.shape[-1], quantize_row))


def _quantize(e: Elements, layout: BlockLayout, block: Index, values: list[Reg]) -> None:
    b, per_part = e.builder, layout.words // e.builder.lanes
    # As integers, magnitudes keep their order, and NaN is the largest.
    magnitudes = [x.bitcast(INT32) & 0x7FFFFFFF for x in values]
    largest = functions.across_lanes("max", loops.tree("max", magnitudes)).bitcast(FLOAT32)
    scale = largest.fma(0.0, largest * (1 / MAX_ACTIVATION))
    inverse = 1.0 / scale.apply(Opcode.MAX, _MIN_SCALE)
    rounded = [x.fma(inverse, _ROUNDER).bitcast(INT32) - 0x4B400000 for x in values]
    for vector in range(per_part):
        parts = (
            (x & (1 << layout.part_bits) - 1) << n * layout.part_bits for n, x in enumerate(rounded[vector::per_part])
        )
        e.write([*block, vector * b.lanes + b.lane], reduce(or_, parts))

    if layout.microkernel == DOT_UINT8_PAIRS:  # the two halves of a word have sums of their own
        half = len(rounded) // 2
        both = functions.across_lanes(
            "add", loops.tree("add", rounded[:half]) + (loops.tree("add", rounded[half:]) << 16)
        )
        low, high = (both << 16) >> 16, (both + 0x8000) >> 16
        total, initial = low + high, (low * -layout.centre & 0xFFFF) | high * -layout.centre << 16
    else:
        total = functions.across_lanes("add", loops.tree("add", rounded))
        initial = total * (0 if layout.flips_sign else -layout.centre)
    for position, word in ((SCALE, scale), (INITIAL, initial), (SUM, total.cast(FLOAT32) * scale)):
        e.write([*block, layout.words + position], word if word.dtype == INT32 else word.bitcast(INT32))
