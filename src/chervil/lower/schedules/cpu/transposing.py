"""Maps whose operands are contiguous along another axis than their result: square blocks, transposed in registers."""

from collections.abc import Sequence

from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32
from chervil.ir.kernel import Opcode
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Builder, Reg
from chervil.lower.codegen.data_movement import replaced
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks

_BLOCKS = 8  # along each axis of a task, so that it uses whole cache lines on both sides
_MAX_OPERATORS = 6  # a block repeats their code for each of its rows


def schedule(context: CpuContext) -> tuple[Dim, Scheduled] | None:
    """1 where the sizes hold a block, else 0; and the launch. The result's axes are (outer, across, along)."""
    root = context.group.root
    lanes, axes = context.target.lanes(root.dtype), [n for n, size in enumerate(root.shape) if size != 1]
    if len(axes) < 2 or context.is_contiguous(root, axes[-1]):
        return None
    along, length = axes[-1], root.shape[axes[-1]]
    across = next((n for n in axes[-2::-1] if context.is_contiguous(root, n)), None)
    if across is None or (fits := dims.less(lanes - 1, dims.minimum(length, root.shape[across]))) == 0:
        return None
    trial = context.elements(1)
    trial.at(root, [0] * root.rank)
    if len(trial.nodes) > _MAX_OPERATORS or trial.faults:
        return None
    e = context.elements(lanes)
    b, counts = e.builder, [dims.ceildiv(root.shape[n], lanes) for n in (across, along)]
    grid = list(root.shape)
    grid[across], grid[along] = (dims.ceildiv(count, _BLOCKS) for count in counts)

    def blocks(index: Sequence[Dim]) -> None:
        with (
            loops.block(b, index[across], _BLOCKS, counts[0]) as i,
            loops.block(b, index[along], _BLOCKS, counts[1]) as j,
        ):
            # The last block of an axis overlaps the one before it.
            top, left = (
                b.bind(b.index(dims.minimum(n * lanes, root.shape[axis] - lanes)))
                for n, axis in ((i, across), (j, along))
            )

            def at(row: Dim, column: Dim) -> list[Dim]:
                in_row = replaced(index, across, b.alias(top + row, root.shape[across]))
                return replaced(in_row, along, b.alias(left + column, length))

            columns = [e.at(root, at(b.lane, n)).splat(lanes) for n in range(lanes)]
            for n, row in enumerate(transposed(b, columns)):
                e.write(at(n, b.lane), row)

    cost = dims.product(dims.minimum(root.shape[n], _BLOCKS * lanes) for n in (across, along))
    return fits, Scheduled(e, fits * tasks.for_rows(b, tuple(grid), cost, blocks))


def transposed(b: Builder, vectors: Sequence[Reg]) -> Sequence[Reg]:
    """An in-register transpose. Each perfect shuffle rotates the bits of an element's number by one."""
    count, halves = len(vectors), [b.constant(n, INT32) for n in (0, 1)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[: count // 2], vectors[count // 2 :])
        vectors = [b.pure(Opcode.INTERLEAVE, (x, y, half), x.dtype, count) for x, y in pairs for half in halves]
    return vectors
