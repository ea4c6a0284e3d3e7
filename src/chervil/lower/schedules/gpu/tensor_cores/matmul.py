"""Matmuls and implicit-GEMM convolutions on tensor cores, with a multi-stage pipeline through shared memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32
from chervil.ir.strides import unflatten
from chervil.lower.codegen.builder import Reg, Var
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid, matvec
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.tensor_cores import fragments, shared_tiles, tiling
from chervil.lower.schedules.gpu.tensor_cores.gemm import Gemm, Output
from chervil.lower.schedules.gpu.tensor_cores.shared_tiles import CHUNK_WORDS, GlobalOperand, SharedTile, Store
from chervil.lower.schedules.gpu.tensor_cores.tiling import Tiling
from chervil.lower.size_estimates import estimate

_GROUP_M = 8  # blocks along M that run together, so that a wave's operands fit L2
_ROW_PADDING = 8  # words after each staged row of sums, against bank conflicts


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    """Where the sizes at run time decide which kernel is best, all are launched, and only one has workgroups."""
    gemm = Gemm(context.anchor)
    is_matvec = matvec.applies(gemm.quantized, context.target) if gemm.quantized else 0
    if gemm.quantized and is_matvec != 0:
        yield grid.only_if(is_matvec, matvec.kernel(context, gemm.quantized))
    yield from (grid.only_if(1 - is_matvec, launch) for launch in _kernels(context, gemm))


def _kernels(context: GpuContext, gemm: Gemm) -> Iterator[Scheduled]:
    cores = context.target.tensor_cores
    assert cores
    has_taps = dims.product(gemm.k_shape[:-1]) != 1
    uses_registers = has_taps or bool(gemm.quantized) or not cores.has_async_copies
    problem = tiling.Problem(
        dims.product(gemm.batch),
        gemm.m,
        gemm.n,
        gemm.k * gemm.a.dtype.itemsize,
        uses_registers,
        gemm.instruction.products,
    )
    variants = [x for x in tiling.variants(problem, cores) if x.is_chosen != 0]
    partial_sums = dims.total(x.is_chosen * dims.less(1, x.splits) * x.splits for x in variants)
    output = Output(context, gemm, partial_sums)
    for variant in variants:
        e, b = context.start(output.lanes, variant.tiling.threads)
        block = _Block(context, e, b, gemm, variant.tiling, variant.splits)
        block.epilogue(block.main_loop(), output)
        launch = Scheduled(e, variant.tiling.blocks(problem) * variant.splits, 2 * dims.product(gemm.shape) * gemm.k)
        yield grid.only_if(variant.is_chosen, launch)
    if partial_sums != 0:
        yield grid.only_if(dims.less(0, partial_sums), output.reduction())


class _Block:
    """A workgroup's block of the result, over its part of K."""

    def __init__(self, context: GpuContext, e: Elements, b: GpuBuilder, gemm: Gemm, t: Tiling, splits: Dim) -> None:
        self._e, self._b, self._gemm, self._t, self._splits, self._target = e, b, gemm, t, splits, context.target
        self._warp = warp = fragments.Warp(b, gemm.instruction)
        counts = dims.ceildiv(gemm.m, t.block_m), dims.ceildiv(gemm.n, t.block_n)
        *self._batch, self._split, number = b.task(*gemm.batch, splits, dims.product(counts))
        m_block, n_block = _rasterized(b, number, *counts)
        self._first_m, self._first_n = m_block * t.block_m, n_block * t.block_n
        self._warp_m, self._warp_n = unflatten(warp.number, (t.warps_m, t.warps_n))
        self._height, self._width = t.block_m // t.warps_m, t.block_n // t.warps_n  # of a warp's part

        self._block_k = t.chunks * shared_tiles.per_chunk(gemm.a)
        self._k_blocks = dims.ceildiv(dims.ceildiv(gemm.k, self._block_k), splits)
        self._first_block = self._split * self._k_blocks
        self._end_k = (
            gemm.k if splits == 1 else dims.minimum((self._split + 1) * self._k_blocks * self._block_k, gemm.k)
        )

        b_chunks = t.chunks * gemm.b_type.itemsize // gemm.a.dtype.itemsize
        a_words = t.stages * shared_tiles.tile_words(t.block_m, t.chunks)
        words = a_words + t.stages * shared_tiles.tile_words(t.block_n, b_chunks)
        may_pad = 4 * self._height * (t.block_n + _ROW_PADDING) <= t.shared_bytes  # a second workgroup is worth more
        self._staged_stride = t.block_n + _ROW_PADDING * may_pad
        self._staged_rows = t.block_m if 4 * t.block_m * self._staged_stride <= t.shared_bytes else self._height
        self._shared = shared = b.shared(INT32, max(words, self._staged_rows * self._staged_stride))
        self._a_tile = SharedTile(b, shared, 0, t.block_m, t.chunks)
        self._b_tile = SharedTile(b, shared, a_words, t.block_n, b_chunks)
        self._a_operand = GlobalOperand(context, e, b, gemm.a, shared)
        self._b_operand = GlobalOperand(context, e, b, gemm.b, shared) if gemm.b else None
        assert context.target.tensor_cores
        self._pipeline = shared_tiles.Pipeline(b, context.target.tensor_cores)

    def main_loop(self) -> list[list[Var]]:
        """While one stage is multiplied, the others are being filled, and so are the next step's fragments."""
        b, t, x, pipeline = self._b, self._t, self._warp.instruction, self._pipeline
        rows, columns, steps = self._height // x.m, self._width // x.n, self._block_k // x.k
        totals = [[b.variable(self._warp.zeros()) for _ in range(columns)] for _ in range(rows)]
        for number in range(t.stages - 1):
            pipeline.start(self._copies(number, number))
            pipeline.commit()
        pipeline.wait(t.stages - 2)
        carried = [[b.variable(word) for word in fragment] for fragment in self._fragments(0, 0)]
        with b.loop(0, self._k_blocks) as k_block:
            stage, following, free = (b.bind(b.index((k_block + n) % t.stages), t.stages) for n in (0, 1, t.stages - 1))
            has_more = not dims.at_most(self._k_blocks, t.stages - 1)
            copies = list(self._copies(free, k_block + t.stages - 1)) if has_more else []
            share = -(-len(copies) // (steps - 1)) if pipeline.is_async else len(copies)
            sums = [[total.get() for total in row] for row in totals]
            current = [[word.get() for word in fragment] for fragment in carried]
            for step in range(steps):
                if is_last := step == steps - 1:
                    pipeline.commit()
                    pipeline.wait(t.stages - 2)
                loaded = self._fragments(following, 0) if is_last else self._fragments(stage, step + 1)
                pipeline.start(copies[step * share : (step + 1) * share])
                self._multiply(current, sums)
                current = loaded
            for variable, value in zip(chain(*totals, *carried), chain(*sums, *current)):
                variable.set(value)
        pipeline.wait(0)
        return totals

    def epilogue(self, totals: Sequence[Sequence[Var]], output: Output) -> None:
        """The sums pass through shared memory, so that the fused operators are written once, for coalesced vectors."""
        b, passes = self._b, self._t.block_m // self._staged_rows
        with b.loop(0, passes) as number:
            with b.when(b.index(self._warp_m).equals(b.index(number)) if passes > 1 else None):
                self._stage(totals, 0 if passes > 1 else self._warp_m * self._height)
            b.barrier()
            first_m = self._first_m + number * self._staged_rows
            with b.when(b.holds((first_m + 1, self._gemm.m)) if passes > 1 else None):
                self._finish_rows(first_m, output)
            if passes > 1:
                b.barrier()

    def _copies(self, stage: Dim, k_block: Dim) -> Iterator[Callable[[], Store | None]]:
        """Rows past the end of M or N repeat the last one. Past the end of K, B is zero."""
        b, gemm = self._b, self._gemm
        first_k = (self._first_block + k_block) * self._block_k

        def copy_a(row: Dim, chunk: Dim, destination: Dim) -> Store | None:
            count = shared_tiles.per_chunk(gemm.a)
            m = grid.clamped(b, self._first_m + row, gemm.m)
            *taps, last = b.unflatten(first_k // count + chunk, (*gemm.k_shape[:-1], gemm.k_shape[-1] // count))
            index = [*self._batch, *b.unflatten(m, gemm.m_shape), *taps, last * count]
            return self._a_operand.copy(index, b.holds((first_k + chunk * count + 1, self._end_k)), destination)

        def copy_b(row: Dim, chunk: Dim, destination: Dim) -> Store | None:
            assert gemm.b and self._b_operand
            count = shared_tiles.per_chunk(gemm.b)
            n = grid.clamped(b, self._first_n + row, gemm.n)
            index = [*self._batch, n, b.alias(first_k // count + chunk, gemm.k // count) * count]
            return self._b_operand.copy(index, b.holds((first_k + chunk * count + 1, self._end_k)), destination)

        def dequantize_b(row: Dim, chunk: Dim, destination: Dim) -> Store:
            """The weights are finite, so past the end of K it is enough that A is zero."""
            assert gemm.quantized
            n, width = grid.clamped(b, self._first_n + row, gemm.n), gemm.quantized.op.tiling.block_n
            k = grid.clamped(b, first_k // CHUNK_WORDS + chunk, gemm.k // CHUNK_WORDS) * CHUNK_WORDS
            weights = gemm.quantized.load_b(self._e, [*self._batch, n // width], k, CHUNK_WORDS, n % width)
            return lambda: shared_tiles.store_words(b, self._shared, destination, self._warp.packed(list(weights)))

        b_copies = self._b_tile.copies(
            stage, dequantize_b if gemm.quantized else copy_b, by_columns=bool(gemm.quantized)
        )
        return chain(self._a_tile.copies(stage, copy_a), b_copies)

    def _fragments(self, stage: Dim, step: int) -> list[list[Reg]]:
        """Those of A, and then those of B."""
        warp, x = self._warp, self._warp.instruction
        load_b = warp.load_b if self._gemm.b_type.itemsize == self._gemm.a.dtype.itemsize else warp.load_narrow_b
        a = warp.load_a(self._a_tile, stage, self._warp_m * self._height, self._height // x.m, step)
        return a + load_b(self._b_tile, stage, self._warp_n * self._width, self._width // x.n, step)

    def _multiply(self, operands: Sequence[Sequence[Reg]], sums: list[list[Reg]]) -> None:
        warp, gemm, rows = self._warp, self._gemm, len(sums)
        a_fragments = [warp.prepared(x) for x in operands[:rows]]
        for j, words in enumerate(operands[rows:]):
            if gemm.b_type.itemsize < gemm.a.dtype.itemsize:
                words = list(fragments.widened(words[0], gemm.b_type, self._target))
            if not gemm.is_b_ready:
                words = warp.prepared(words)
            for i in range(rows)[:: -1 if j % 2 else 1]:  # serpentine, so that an operand stays in the reuse cache
                sums[i][j] = warp.multiply(a_fragments[i], words, sums[i][j])

    def _stage(self, totals: Sequence[Sequence[Var]], first_row: Dim) -> None:
        x, first_column = self._warp.instruction, self._warp_n * self._width
        for i, row_totals in enumerate(totals):
            for j, sums in enumerate(total.get() for total in row_totals):
                for element in range(0, sums.lanes, 2):  # neighbours along N
                    row, column = x.sum_layout.position(self._warp.lane, element)
                    offset = (first_row + i * x.m + row) * self._staged_stride + first_column + j * x.n + column
                    words = [sums.extract(element + n).bitcast(INT32) for n in range(2)]
                    shared_tiles.store_words(self._b, self._shared, offset, words)

    def _finish_rows(self, first_m: Dim, output: Output) -> None:
        """Spare threads repeat the last row or vector. Without a branch, the loads of several rows overlap."""
        b, gemm, lanes = self._b, self._gemm, output.lanes
        per_row, first_vector = self._t.block_n // lanes, self._first_n // lanes
        vector, together = (
            grid.clamped(b, first_vector + b.thread % per_row, gemm.n // lanes),
            b.workgroup_size // per_row,
        )
        turns, count = -(-self._staged_rows // together), min(lanes, CHUNK_WORDS)

        def sums_of(turn: Dim) -> tuple[Index, Reg]:
            row = dims.minimum(turn * together + b.thread // per_row, self._staged_rows - 1)
            m = grid.clamped(b, first_m + row, gemm.m)
            offset = (m - first_m) * self._staged_stride + (vector - first_vector) * lanes
            parts = (shared_tiles.load_words(b, self._shared, offset + n, count) for n in range(0, lanes, count))
            index = [*self._batch, *b.unflatten(m, gemm.m_shape), vector * lanes + b.along]
            return index, b.pack([*chain(*parts)]).bitcast(gemm.sum_type)

        unroll = math.gcd(output.unroll, turns)
        with b.loop(0, turns // unroll) as step:
            output.write(self._e, [sums_of(step * unroll + n) for n in range(unroll)], self._split, self._splits)


def _rasterized(b: GpuBuilder, number: Dim, m_blocks: Dim, n_blocks: Dim) -> Sequence[Dim]:
    if m_blocks == 1 or estimate(n_blocks) <= _GROUP_M:
        return b.unflatten(number, (m_blocks, n_blocks))
    group = b.index(number // (_GROUP_M * n_blocks))
    rest, first = b.index(number) - group * b.index(_GROUP_M * n_blocks), group * _GROUP_M
    height = (b.index(m_blocks) - first).at_most(_GROUP_M)
    return b.bind(first + rest - rest / height * height, m_blocks), b.bind(rest / height, n_blocks)
