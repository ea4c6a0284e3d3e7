"""Reads rows of a table in the matmul's layout, so that tied embeddings are stored once."""

from collections.abc import Iterator
from functools import reduce
from operator import or_

from chervil.frozen import frozen
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import Op, TensorType
from chervil.lower.codegen.elements import Index
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks
from chervil.lower.schedules.cpu.blocks.layout import STEP, BlockLayout


@frozen
class BlockGather(Op):
    """For (indices, codes, scales) and perhaps offsets, packed as for `BlockMatMul`: those rows of the [N, K] table."""

    layout: BlockLayout
    n: int
    k: int
    block: int
    zero: int
    label = "gather_blocks"

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(FLOAT32, (*inputs[0].shape, self.k))


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    op, (indices, codes, *factors) = context.anchor_op(BlockGather), context.anchor.inputs
    e, layout = context.elements(1), op.layout
    b = e.builder

    def gather_row(position: Index) -> None:
        (row,), is_valid = e.looked_up(context.anchor, (op.n,), [e.at(indices, position)], None)
        with b.when(is_valid), b.loop(0, op.k) as k:
            panel, column = row // layout.nr, row % layout.nr
            number, part = k % STEP // layout.block * layout.words + k % layout.words, k % layout.block // layout.words
            planes = []
            for word, shift, width, significance in layout.fields(number):
                bits = e.at(codes, [panel, k // STEP, word, column])
                planes.append(
                    (bits >> b.index(shift + part * layout.part_bits).cast(INT32) & 2**width - 1) << significance
                )
            code = reduce(or_, planes) ^ 128 * layout.flips_sign
            scale, *offsets = (e.at(x, [panel, k // op.block, column]) for x in factors)
            e.finish([*position, k], sum(offsets, (code - op.zero).cast(FLOAT32) * scale))

    yield Scheduled(e, tasks.for_rows(b, indices.shape, 8 * op.k, gather_row))
