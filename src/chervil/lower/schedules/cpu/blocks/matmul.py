"""The matmul: integer dot products within each block, whose sums are scaled and added as floats."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import or_

from chervil.frozen import frozen
from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import Op, TensorType
from chervil.ir.kernel import Opcode
from chervil.ir.target.matrix import DOT_UINT8_PAIRS
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Index
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks, tiles
from chervil.lower.schedules.cpu.blocks.activations import INITIAL, SCALE, SUM
from chervil.lower.schedules.cpu.blocks.layout import STEP, BlockLayout
from chervil.lower.size_estimates import estimate

_MR = 4  # the float totals are in memory, which leaves the registers to the integer sums
_PREFETCH_BYTES = 4096
_MIN_TASK_BYTES = 1 << 15
_MIN_TASK_ROW_TILES = 8  # they share the unpacking of a panel


@frozen
class BlockMatMul(Op):
    """Quantised activations [*M, blocks, words] times packed codes is float32 [*M, N].

    Scales follow, and perhaps offsets, as [panels, K / `block`, NR].
    """

    layout: BlockLayout
    n: int
    block: int

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(FLOAT32, (*inputs[0].shape[:-2], self.n))

    @property
    def label(self) -> str:
        return f"matmul_int{self.layout.bits}_blocks"


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    result, steps = context.anchor.output, context.anchor.inputs[1].shape[1]
    is_gemv = dims.equal(dims.product(result.shape[:-1]), 1)
    for variant, chosen in ((_Gemv, is_gemv), (_Gemm, 1 - is_gemv)):
        if chosen != 0:
            kernel: _Gemv | _Gemm = variant(context)
            yield Scheduled(kernel.e, chosen * kernel.write(), chosen * 2 * result.type.size * steps * STEP)


class _BlockKernel:
    def __init__(self, context: CpuContext) -> None:
        self.op, (self.a, self.codes, *self.factors) = context.anchor_op(BlockMatMul), context.anchor.inputs
        self.layout, self.target = self.op.layout, context.target
        self.e = context.elements(self.layout.lanes)
        self.b, self.columns = self.e.builder, tiles.lane_columns(self.e.builder, self.layout.vectors)
        self.m_shape, self.blocks = self.a.shape[:-2], self.a.shape[-2]
        self.panels, self.steps = map(estimate, self.codes.shape[:2])
        self.step_size = self.layout.bits * self.layout.nr

    def unpack(
        self, panel: Dim, step: Dim, loaded: dict[tuple[Dim, Dim], Reg], half: int, word: int, column: Dim
    ) -> Reg:
        """The weights' operand for one dot product of this block of a step. Each word is loaded once."""
        planes = []
        for position, shift, width, significance in self.layout.fields(half * self.layout.words + word):
            if (position, column) not in loaded:
                loaded[position, column] = self.e.at(self.codes, [panel, step, position, column])
            plane, distance = loaded[position, column], estimate(shift) - significance
            plane = plane >> distance if distance > 0 else plane << -distance if distance else plane
            mask = self.layout.in_each_part(2**width - 1 << significance)
            planes.append(plane if width == self.layout.part_bits else plane & mask)
        return reduce(or_, planes)

    def factors_at(self, panel: Dim, block: Dim, column: Dim) -> list[Reg]:
        return [self.e.at(x, [panel, block * self.layout.block // self.op.block, column]) for x in self.factors]

    def add_block(
        self,
        rows: Sequence[Index],
        block: Dim,
        load_codes: Callable[[int, Dim], Reg],
        load_factors: Callable[[Dim], list[Reg]],
        get_total: Callable[[int, int], Reg],
        set_total: Callable[[int, int, Reg], object],
    ) -> None:
        """The microkernel: adds one block's products to the totals of these rows and a panel's columns."""
        b, layout, opcode = self.b, self.layout, Opcode(self.layout.microkernel.opcode)

        def load_a(row: Index, word: int) -> Reg:
            return self.e.at(self.a, [*row, block, word])

        sums = [[load_a(row, layout.words + INITIAL)] * layout.vectors for row in rows]
        for word in range(layout.words):
            codes = [load_codes(word, column) for column in self.columns]
            for number, row in enumerate(rows):
                a = load_a(row, word)
                sums[number] = [b.compute(opcode, x, a, total) for x, total in zip(codes, sums[number])]
        factors = [load_factors(column) for column in self.columns]
        for number, row in enumerate(rows):
            a_scale = load_a(row, layout.words + SCALE).bitcast(FLOAT32)
            a_sum = load_a(row, layout.words + SUM).bitcast(FLOAT32) if len(self.factors) > 1 else None
            for vector, (dot, (scale, *offsets)) in enumerate(zip(sums[number], factors)):
                if layout.microkernel == DOT_UINT8_PAIRS:
                    dot = dot.apply(Opcode.DOT_INT16, 0x10001, 0)
                total = dot.cast(FLOAT32).fma(scale * a_scale, get_total(number, vector))
                set_total(number, vector, offsets[0].fma(a_sum, total) if a_sum else total)

    def finish(self, row: Index, panel: Dim, totals: Sequence[Reg]) -> None:
        for columns in tiles.panel_columns(self.b, panel, self.layout.vectors, self.op.n):
            self.e.finish_all(([*row, column], total, mask) for (column, mask), total in zip(columns, totals))


class _Gemv(_BlockKernel):
    """For one row, as in decoding: the weights stream from memory, and are unpacked in registers."""

    def write(self) -> Dim:
        b, layout, row = self.b, self.layout, [0] * len(self.m_shape)
        block_n = -(-_MIN_TASK_BYTES // (4 * self.steps * self.step_size))
        count = -(-self.panels // block_n)
        with loops.block(b, b.task(count)[0], block_n, self.panels) as panel:
            totals = [b.variable(b.constant(0, FLOAT32, b.lanes)) for _ in self.columns]
            with b.loop(0, self.steps) as step:
                self._prefetch(panel * self.steps + step)
                unpack = partial(self.unpack, panel, step, {})
                for half in range(STEP // layout.block):
                    block = step * (STEP // layout.block) + half
                    self.add_block(
                        [row],
                        block,
                        partial(unpack, half),
                        partial(self.factors_at, panel, block),
                        lambda _, vector: totals[vector].get(),
                        lambda _, vector, total: totals[vector].set(total),
                    )
            self.finish(row, panel, [total.get() for total in totals])
        return count

    def _prefetch(self, step: Dim) -> None:
        ahead = step + _PREFETCH_BYTES // (4 * self.step_size)
        for start in range(0, self.step_size, self.target.cache_line_bytes // 4):
            self.b.prefetch(self.e.memory(self.codes), ahead * self.step_size + start)
        for x in self.factors:
            self.b.prefetch(self.e.memory(x), ahead * STEP // self.op.block * self.layout.nr)


class _Gemm(_BlockKernel):
    """A task unpacks one panel, and multiplies it by each of its row tiles."""

    def write(self) -> Dim:
        b, e, layout, m = self.b, self.e, self.layout, dims.product(self.m_shape)
        mr = min(m, _MR) if isinstance(m, int) else _MR
        row_tiles = dims.ceildiv(m, mr)
        m_blocks = dims.minimum(dims.ceildiv(tasks.WANTED_TASKS, self.panels), row_tiles // _MIN_TASK_ROW_TILES)
        block_m = dims.maximum(dims.ceildiv(row_tiles, dims.maximum(m_blocks, 1)), 1)
        grid = dims.ceildiv(row_tiles, block_m), self.panels
        m_block, panel = b.task(*grid)
        (codes,) = tasks.scratch_arrays(e, INT32, (self.blocks, layout.words, layout.nr), name="codes")
        factors, totals = tasks.scratch_arrays(e, FLOAT32, (self.blocks, len(self.factors), layout.nr), (mr, layout.nr))
        self._unpack_panel(panel, codes, factors)
        with loops.block(b, m_block, block_m, row_tiles) as tile:
            flat: list[Dim] = [tile * mr + number for number in range(mr)]
            if m % mr != 0:  # the last tile repeats the last row
                flat = [b.bind(b.index(dims.minimum(row, m - 1)), m) for row in flat]
            rows = [b.unflatten(b.alias(row, m), self.m_shape) for row in flat]
            for number in range(len(rows)):
                for column in self.columns:
                    totals.store([number, column], b.constant(0, FLOAT32))
            line = self.target.cache_line_bytes // 4
            next_panel = ((panel + 1) * self.step_size + (tile - m_block * block_m) * line) * self.steps
            with b.loop(0, self.blocks) as block:
                b.prefetch(e.memory(self.codes), next_panel + block * (line * layout.block // STEP))
                self.add_block(
                    rows,
                    block,
                    partial(codes.load, block),
                    lambda column: [factors.load(block, n, column) for n in range(len(self.factors))],
                    lambda number, vector: totals.load(number, self.columns[vector]),
                    lambda number, vector, total: totals.store([number, self.columns[vector]], total),
                )
            with b.loop(0, dims.minimum(m - tile * mr, mr), mr) as offset:
                row = b.unflatten(b.alias(tile * mr + offset, m), self.m_shape)
                self.finish(row, panel, [totals.load(offset, column) for column in self.columns])
        return dims.product(grid)

    def _unpack_panel(self, panel: Dim, codes: tasks.ScratchArray, factors: tasks.ScratchArray) -> None:
        b, layout = self.b, self.layout
        with b.loop(0, self.steps) as step:
            with b.loop(0, layout.vectors) as vector:
                column, unpack = vector * b.lanes + b.lane, partial(self.unpack, panel, step, {})
                for half in range(STEP // layout.block):
                    block = step * (STEP // layout.block) + half
                    for word in range(layout.words):
                        codes.store([block, word, column], unpack(half, word, column))
                    for number, factor in enumerate(self.factors_at(panel, block, column)):
                        factors.store([block, number, column], factor)
