"""Matmuls, and dense convolutions as implicit GEMM: one schedule, whose A operand is any strided view."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from chervil.forking import cached_property
from chervil.frozen import frozen
from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32, UINT16
from chervil.ir.graph import Node, Op, TensorType
from chervil.ir.kernel import Access, Opcode, TileMatMul
from chervil.ir.plan import ODD_TRIP, THREADS
from chervil.ir.strides import flatten
from chervil.ir.target.cpu import CpuTarget
from chervil.ir.target.matrix import DOT_INT16, MMLA_INT8, MatrixInstruction
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Index
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import matrix_units, tasks, tiles
from chervil.lower.select import im2col
from chervil.lower.size_estimates import estimate

_MIN_TASK_MULTIPLY_ADDS = 1 << 17
_MAX_BLOCK_M, _UNLIMITED = 64, 1 << 30
_FEW_PANELS = 4
_MAX_ZIGZAG_HALVES = 8  # of the cache, in B. Of a larger B, too little would stay there.


@frozen
class CpuMatMul(Op):
    """A [*batch, *M, *K] times the packed B [*batch, panels, K, NR] is [*batch, *M, N].

    A quantised B comes with scales and offsets, each with one row for all of K or for each step of K's first axis.
    If it has only K / 2 rows, each byte holds two 4-bit values. Beside a float32 A, uint16 holds bfloat16's bits.
    """

    kind: str
    k_rank: int
    n: Dim
    microkernel: MatrixInstruction
    tile: tiles.RegisterTile
    block_bytes: int  # of B, that stay in the core's cache while the rows of A stream past
    unit: MatrixInstruction | None = None  # B is then as `matrix_units.laid_out` gives it
    # What `planned` decides from the sizes.
    block_n: Dim = 1  # the panels of one task
    min_block_m: Dim = 1  # its row tiles
    max_block_m: Dim = 1
    prefetched: Literal["a", "b", None] = None
    prefetches_result: Dim = 0  # or 1; a number, so that it does not split a family
    with_gemv: bool = False
    zigzags: bool = False
    last_panel: Dim | None = None  # its columns, if it is not full: a family's members must agree on it
    is_planned: bool = False
    shape_fields, number_fields = ("n",), ("block_n", "min_block_m", "max_block_m", "prefetches_result")

    def infer(self, *inputs: TensorType) -> TensorType:
        return im2col.result_type(inputs[0], inputs[1], self.k_rank, self.n)

    @property
    def label(self) -> str:
        return self.kind


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    op, (a, _, *scales), result = context.anchor_op(CpuMatMul), context.anchor.inputs, context.anchor.output
    flops = 2 * result.type.size * dims.product(a.shape[-op.k_rank :]) * op.microkernel.k
    # A large M has a kernel of its own: on AMX, or one that dequantises weights once for each task, not for each tile.
    has_amx, m = op.unit not in (None, MMLA_INT8), _m_of(context.anchor)
    large_m = dims.less(3 * op.tile.mr, m) if scales else dims.less(op.tile.mr, m) if has_amx else 0
    for is_large, chosen in ((False, 1 - large_m), (True, large_m)):
        if chosen != 0:
            dequantizes_once = is_large and not has_amx
            own = op if op.is_planned else planned(context.anchor, context.target, dequantizes_once)
            kind = _MmlaKernel if op.unit == MMLA_INT8 else _AmxKernel if is_large and has_amx else _MatMulKernel
            kernel = kind(context, own, dequantizes_once)
            yield Scheduled(kernel.e, chosen * kernel.write(), chosen * flops)


def planned(anchor: Node, target: CpuTarget, dequantizes_once: bool = False) -> CpuMatMul:
    """The operator with its cache blocking and prefetching."""
    op, (a, packed, *_) = anchor.op, anchor.inputs
    assert isinstance(op, CpuMatMul)
    k_shape, m = a.shape[-op.k_rank :], _m_of(anchor)
    panel = (
        TensorType(a.dtype, (*k_shape, op.tile.nr)) if dequantizes_once else TensorType(packed.dtype, packed.shape[-2:])
    )
    size, count = max(estimate(panel.size), 1), max(estimate(packed.shape[-3]), 1)
    n_blocks = -(-count // max(op.block_bytes // (size * panel.dtype.itemsize), 1))
    block_n, rows = -(-count // n_blocks), tiles.RowTiles(m, op.tile.mr)
    min_block_m = -(-_MIN_TASK_MULTIPLY_ADDS // (size * block_n * rows.height))
    a_bytes, b_bytes = (estimate(x.type.size) * x.dtype.itemsize for x in (a, packed))
    streams_a = a_bytes > target.cache_bytes and all(size == 1 for size in k_shape[:-1])
    return replace(
        op,
        block_n=block_n,
        # A block of A is read once for each block of B, so it must stay in the shared cache.
        min_block_m=max(min_block_m, 8) if n_blocks > 1 else min_block_m,
        max_block_m=_MAX_BLOCK_M if n_blocks > 1 else _UNLIMITED,
        prefetched="b" if b_bytes > target.cache_bytes // 4 else "a" if streams_a else None,
        prefetches_result=int(estimate(anchor.output.type.nbytes) > target.cache_bytes // 2),
        with_gemv=rows.may_be_one_row and not dequantizes_once,
        zigzags=(m == 1 or rows.may_be_one_row) and 1 <= 2 * b_bytes // target.cache_bytes <= _MAX_ZIGZAG_HALVES,
        last_panel=op.n % op.tile.nr or None,
        is_planned=True,
    )


def shareable(anchor: Node, target: CpuTarget) -> CpuMatMul | None:
    """A small static M has tiles of its own height, and quantised weights have blocks of their own length."""
    op, (_, _, *scales), m = anchor.op, anchor.inputs, _m_of(anchor)
    assert isinstance(op, CpuMatMul)
    is_small = isinstance(m, int) and m <= (op.tile.mr - 1) ** 2
    return None if scales or is_small or not isinstance(op.n, int) else planned(anchor, target)


def _m_of(anchor: Node) -> Dim:
    """The result's axes between the batch axes, which are those of the packed B, and N."""
    return dims.product(anchor.output.shape[anchor.inputs[1].rank - 3 : -1])


def _block_m(op: CpuMatMul, row_tiles: Dim, panels: Dim, batch: Dim) -> Dim:
    """The row tiles of one task."""
    others = dims.maximum(batch * dims.ceildiv(panels, op.block_n), 1)
    m_blocks = dims.ceildiv(tasks.WANTED_TASKS, others)
    if op.max_block_m != _UNLIMITED:
        m_blocks = dims.maximum(m_blocks, dims.ceildiv(row_tiles, op.max_block_m))
    m_blocks = dims.maximum(dims.minimum(m_blocks, row_tiles // op.min_block_m), 1)
    return dims.maximum(dims.ceildiv(row_tiles, m_blocks), 1)


class _MatMulKernel:
    """A task computes the block (`m_block`, `n_block`) of one matrix: `block_m` row tiles by `block_n` panels."""

    height = 0  # of a row tile, if not the register tile's

    def __init__(self, context: CpuContext, op: CpuMatMul, dequantizes_once: bool) -> None:
        self.op, self.e, self.dequantizes_once = op, context.elements(op.tile.lanes), dequantizes_once
        self.unroll, self.has_gathers = context.target.unroll, not context.has_contiguous_epilogue()
        self.streamed = context.streamed_by_epilogue() if op.prefetches_result != 0 else []
        self.b, self.columns = self.e.builder, tiles.lane_columns(self.e.builder, op.tile.vectors)
        self.a, self.packed, *self.scales_and_offsets = context.anchor.inputs
        shape, rank = context.anchor.output.shape, self.packed.rank - 3
        batch, self.m_shape, self.k_shape = shape[:rank], shape[rank:-1], self.a.shape[-op.k_rank :]
        stored = TensorType(self.packed.dtype, self.packed.shape[-2:])
        dequantized = TensorType(self.a.dtype, (*self.k_shape, op.tile.nr))
        self.panels, self.panel_size = self.packed.shape[-3], stored.size
        self.k_per_byte = 2 if self.scales_and_offsets and dequantized.size != stored.size else 1

        self.padded_k = (*self.k_shape[:-1], dims.ceildiv(self.k_shape[-1], self.b.lanes) * self.b.lanes)
        self.rows = tiles.RowTiles(dims.product(self.m_shape), self.height or op.tile.mr, op.with_gemv)
        self.block_m, self.block_n = _block_m(op, self.rows.count, self.panels, dims.product(batch)), op.block_n
        self.grid = (*batch, dims.ceildiv(self.rows.count, self.block_m), dims.ceildiv(self.panels, self.block_n))
        *self.matrix, self.m_block, self.n_block = self.b.task(*self.grid)
        if op.zigzags:  # a recurrent layer's next step starts with the weights that are still in the cache
            is_reversed = self.b.index(ODD_TRIP * dims.equal(THREADS, 1)) > 0
            blocks = (self.b.index(x) for x in (self.grid[-1] - 1 - self.n_block, self.n_block))
            self.n_block = self.b.bind(is_reversed.select(*blocks), self.grid[-1])
        matrices = ([0 if n == 1 else i for i, n in zip(self.matrix, x.shape)] for x in (self.a, self.packed))
        (self.a_matrix, self.b_matrix), self.first_panel = matrices, self.n_block * self.block_n
        self.b_start = flatten(self.b_matrix, self.packed.shape) * self.panels * self.panel_size
        self.prefetch_stride = self.b.bind(self.b.index(dims.ceildiv(op.tile.nr // self.k_per_byte, self.block_m)))

    def write(self) -> Dim:
        """The loops over a task's block. Returns the number of tasks."""
        b, first = self.b, self.m_block * self.block_m
        if self.dequantizes_once:
            with loops.block(b, self.n_block, self.block_n, self.panels) as panel:
                for _, k in loops.nest(b, self.k_shape):
                    for column in self.columns:
                        self._scratch.store((panel - self.first_panel, *k, column), self._load_b(panel, *k, column))
        for number, flat_rows in self.rows.each(b, first, dims.minimum(first + self.block_m, self.rows.count)):
            rows = [b.unflatten(row, self.m_shape) for row in flat_rows]
            self._pack(rows)
            with loops.block(b, self.n_block, self.block_n, self.panels) as panel:
                self._prefetch_result(flat_rows, panel)
                self._epilogue(flat_rows[0], rows, panel, self._multiply(number - first, rows, panel))
        return dims.product(self.grid)

    def _pack(self, rows: Sequence[Index]) -> None:
        """A dot product reads A where it lies."""

    def _multiply(self, row_tile: Dim, rows: Sequence[Index], panel: Dim) -> list[list[Reg]]:
        b, dtype, load_b = self.b, self.a.dtype, partial(self._load_b, panel)
        if self.dequantizes_once:
            load_b = partial(self._scratch.load, panel - self.first_panel)
        prefetch, opcode = self._prefetcher(row_tile, panel, rows[-1]), Opcode(self.op.microkernel.opcode)
        unroll = self.unroll if self.k_per_byte == 1 else loops.UNROLLED
        return tiles.microkernel(
            b, dtype, rows, self.columns, self.k_shape, self._load_a, load_b, prefetch, opcode, unroll
        )

    def _load_a(self, row: Index, *k: Dim, mask: Reg | None = None) -> Reg:
        return self.e.at(self.a, [*self.a_matrix, *row, *k], mask)

    def _load_b(self, panel: Dim, *index: Dim) -> Reg:
        flat_k, column = self.b.resolve(flatten(index[:-1], self.padded_k if self.op.unit else self.k_shape)), index[-1]
        start = self.b_start + panel * self.panel_size
        element = self.e.load(self.packed, start + flat_k // self.k_per_byte * self.op.tile.nr + column)
        if self.scales_and_offsets:
            return self._dequantize(element.cast(INT32), panel, index[0], flat_k, column)
        if self.op.microkernel == DOT_INT16 and element.dtype.itemsize == 2:  # weights that are stored as int8
            return self.b.compute(Opcode.WIDEN_BYTES, element, dtype=INT32)
        if element.dtype == UINT16 and self.a.dtype == FLOAT32:
            return (element.cast(INT32) << 16).bitcast(FLOAT32)
        return element

    def _dequantize(self, value: Reg, panel: Dim, k_block: Dim, flat_k: Dim, column: Dim) -> Reg:
        if self.k_per_byte == 2:  # K is unrolled far enough to know which nibble this is
            value = value.apply(Opcode.SHR, 4) if flat_k % 2 == 1 else value & 15
        scale, offset = (self.e.lined_up(x, [*self.b_matrix, panel, k_block, column]) for x in self.scales_and_offsets)
        return value.cast(self.a.dtype).fma(scale, offset)

    @cached_property
    def _scratch(self) -> tasks.ScratchArray:
        """The task's block of B, dequantised."""
        return next(tasks.scratch_arrays(self.e, self.a.dtype, (self.block_n, *self.k_shape, self.op.tile.nr)))

    def _prefetcher(self, row_tile: Dim, panel: Dim, last_row: Index) -> Callable[[Index], None] | None:
        """If B does not stay in the cache, each tile prefetches an equal part of its next block. Else A's next rows."""
        e, b, k_shape = self.e, self.b, self.k_shape
        if self.op.prefetched == "b":
            part = (row_tile * self.block_n + panel - self.first_panel) * (self.panel_size // self.block_m)
            start = b.bind(b.index(self.b_start + (self.first_panel + self.block_n) * self.panel_size + part))
            return lambda k: b.prefetch(e.memory(self.packed), start + flatten(k, k_shape) * self.prefetch_stride)
        if self.op.prefetched == "a":
            row = [*self.a_matrix, *last_row, *[0] * len(k_shape)]
            return lambda k: e.prefetch(self.a, row, dims.product(k_shape) + flatten(k, k_shape) * self.op.tile.mr)
        return None

    def _prefetch_result(self, flat_rows: Sequence[Dim], panel: Dim) -> None:
        """The tile's part of the result and of a residual. The hardware does not foresee such short runs."""
        m, n, nr = dims.product(self.m_shape), self.op.n, self.op.tile.nr
        start = flatten(self.matrix, self.grid[:-2]) * m * n + flat_rows[0] * n + panel * nr
        if self.op.prefetches_result == 0:
            return
        with self.b.loop(0, len(flat_rows) * self.op.prefetches_result) as row:
            for value in self.streamed:
                for column in range(0, nr, CpuTarget.cache_line_bytes // value.dtype.itemsize):
                    self.b.prefetch(self.e.memory(value), start + row * n + column)

    def _epilogue(self, first_row: Dim, rows: Sequence[Index], panel: Dim, sums: Sequence[Sequence[Reg]]) -> None:
        """Only the common case is unrolled: a full panel, or the only one, whose accesses are plain vectors."""
        b, n, nr = self.b, self.op.n, self.op.tile.nr
        is_full = None if n % nr == 0 else b.holds(((panel + 1) * nr, n))
        is_unrolled = not self.has_gathers and (is_full is None or (isinstance(n, int) and n < _FEW_PANELS * nr))
        if is_unrolled:
            for columns in tiles.panel_columns(b, panel, self.op.tile.vectors, n):
                self._finish_unrolled(rows, columns, sums)
        elif self.has_gathers or is_full is None:
            self._finish_in_loop(first_row, panel, sums)
        else:
            with b.when(is_full):
                self._finish_unrolled(rows, [(b.alias(panel * nr + x, n), None) for x in self.columns], sums)
            with b.when(~is_full):
                self._finish_in_loop(first_row, panel, sums)

    def _finish_unrolled(self, rows: Sequence[Index], columns: tiles.Columns, sums: Sequence[Sequence[Reg]]) -> None:
        self.e.finish_all(
            ([*self.matrix, *row, column], total, mask)
            for row, totals in zip(rows, sums)
            for (column, mask), total in zip(columns, totals)
        )

    def _finish_in_loop(self, first_row: Dim, panel: Dim, sums: Sequence[Sequence[Reg]]) -> None:
        (spilled,) = tasks.scratch_arrays(self.e, sums[0][0].dtype, (self.op.tile.mr, self.op.tile.nr), name="tile")
        for row, totals in enumerate(sums):
            for column, total in zip(self.columns, totals):
                spilled.store([row, column], total)
        self._finish_stored(first_row, len(sums), panel, spilled)

    def _each_row(self, first_row: Dim, height: int) -> Iterator[tuple[Dim, Index]]:
        b, m = self.b, dims.product(self.m_shape)
        with b.loop(0, dims.minimum(height, m - first_row), height) as offset:
            yield offset, b.unflatten(b.alias(first_row + offset, m), self.m_shape)

    def _finish_stored(self, first_row: Dim, height: int, panel: Dim, sums: tasks.ScratchArray) -> None:
        b, n, tile = self.b, self.op.n, self.op.tile
        start, left = panel * tile.nr, n - panel * tile.nr
        for offset, row in self._each_row(first_row, height):
            with b.loop(0, dims.minimum(dims.ceildiv(left, b.lanes), tile.vectors), tile.vectors) as vector:
                lanes = vector * b.lanes + b.lane
                mask = None if n % b.lanes == 0 else b.holds((lanes + 1, left))
                self.e.finish([*self.matrix, *row, b.alias(start + lanes, n)], sums.load(offset, lanes), mask)


class _AmxKernel(_MatMulKernel):
    height = TileMatMul.SIDE

    def write(self) -> Dim:
        assert self.op.unit
        b, block = self.b, matrix_units.AmxRows(self.e, self.op.unit, self.a, self.k_shape)
        with loops.block(b, self.m_block, self.block_m, self.rows.count) as number:
            for offset, row in self._each_row(number * self.height, self.height):
                block.pack(offset, partial(self._load_a, row))
            with loops.block(b, self.n_block, self.block_n, self.panels) as panel:
                start = b.index(self.b_start + panel * self.panel_size).register
                block.multiply(Access(self.e.memory(self.packed), start))
                self._finish_stored(number * self.height, self.height, panel, block.sums)
        return dims.product(self.grid)


class _MmlaKernel(_MatMulKernel):
    @cached_property
    def _pairs(self) -> matrix_units.RowPairs:
        return matrix_units.RowPairs(self.e, self.a, self.k_shape, self.op.tile.mr)

    def _pack(self, rows: Sequence[Index]) -> None:
        self._pairs.pack([partial(self._load_a, row) for row in rows])

    def _multiply(self, row_tile: Dim, rows: Sequence[Index], panel: Dim) -> list[list[Reg]]:
        def load_b(word: Dim, column: Dim) -> Reg:
            return self.e.load(self.packed, self.b_start + panel * self.panel_size + word * self.op.tile.nr + column)

        return self._pairs.multiply(len(rows), self.columns, load_b)
