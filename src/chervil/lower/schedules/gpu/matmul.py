"""The kernels of `GpuMatMul`. A workgroup computes a block of the result, and each thread a register tile of that.

Small matmuls use split-K within a workgroup, to keep the GPU occupied.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.graph import Node
from chervil.ir.strides import flatten
from chervil.ir.target.gpu import GpuTarget, Tuning
from chervil.lower.codegen.builder import Reg, both
from chervil.lower.codegen.elements import Index
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid, matvec
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.gemm import K_UNROLL, Gemm, OutputBlock
from chervil.lower.schedules.gpu.grid import GpuContext, Rounds
from chervil.lower.select import views
from chervil.lower.size_estimates import estimate

_MIN_INNER_STEPS = 8  # of a nested loop; more entries into it would exceed the margin that `Rounds` leaves
_SPLIT_K_THREADS = 256
_MIN_SPLITS = 4


def schedule(context: GpuContext) -> Iterator[Scheduled]:
    """Where the sizes at run time decide which kernel is best, all are launched, and only one has workgroups."""
    gemm = Gemm(context.anchor)
    is_matvec = matvec.applies(gemm, context.target)
    if is_matvec != 0:
        yield grid.only_if(is_matvec, matvec.kernel(context, gemm))
    if is_matvec != 1:
        yield from (grid.only_if(1 - is_matvec, launch) for launch in _tiled_kernels(context, gemm))


def _tiled_kernels(context: GpuContext, gemm: Gemm) -> Iterator[Scheduled]:
    t, blocks = gemm.op.tiling, gemm.block_count
    min_blocks = dims.evaluate(blocks, {x: max(x.low or 1, 1) for x in dims.symbols_of(blocks)})
    split = _split_k_tiling(gemm, context.target) if min_blocks < t.min_workgroups else None
    is_split = dims.less(blocks, t.min_workgroups) if split else 0
    if split and is_split != 0:
        yield grid.only_if(is_split, _split_k_kernel(context, gemm, split))
    if is_split != 1:
        yield grid.only_if(1 - is_split, _block_kernel(context, gemm))


def is_shareable(node: Node) -> bool:
    """Not with a tuning that has split-K, whose tiles follow the sizes; nor where K decides how far to unroll."""
    gemm = Gemm(node)
    return not (gemm.op.tiling.min_workgroups or gemm.op.codes) and gemm.k_shape[-1] % K_UNROLL == 0


class _ThreadTile:
    """One thread's register tile: accumulators for tile_m rows of tile_n vectors."""

    def __init__(self, b: GpuBuilder, gemm: Gemm, t: Tuning) -> None:
        self._gemm, zero = gemm, b.constant(0, gemm.dtype, t.lanes)
        self.accumulators = [[b.variable(zero) for _ in range(t.tile_n)] for _ in range(t.tile_m)]
        self.variables = [total for totals in self.accumulators for total in totals]

    def microkernel(self, a_scalars: Iterable[Reg], b_vectors: Sequence[Reg]) -> None:
        """Adds the outer product for one k."""
        for totals, scalar in zip(self.accumulators, a_scalars):
            for total, vector in zip(totals, b_vectors):
                total.set(self._gemm.multiply_add(scalar, vector, total.get()))


def _block_kernel(context: GpuContext, gemm: Gemm) -> Scheduled:
    """Each thread runs over the whole of K."""
    t = gemm.op.tiling
    e, b = context.start(t.lanes, t.threads_m * t.threads_n)
    tile = _ThreadTile(b, gemm, t)
    *batch, m_block, n_block = b.task(*gemm.blocks(t.block_m))
    thread_m, thread_n = b.unflatten(b.thread, (t.threads_m, t.threads_n))
    rows = [thread_m * t.tile_m + i for i in range(t.tile_m)]
    columns = [(j * t.threads_n + thread_n) * t.lanes for j in range(t.tile_n)]  # interleaved, so accesses coalesce
    block = OutputBlock(e, b, gemm, [*batch, n_block], m_block * t.block_m, rows, columns)
    main_loop = _shared_main_loop if t.block_k else _direct_main_loop
    rounds = main_loop(context, block, tile, block.has_row(rows[0]))
    for row, totals in zip(rows, tile.accumulators):
        with b.when(both(rounds.is_last(), block.has_row(row))):
            block.epilogue(row, totals)
    return Scheduled(e, gemm.block_count, gemm.flops // rounds.count, rounds.count)


def _direct_main_loop(context: GpuContext, block: OutputBlock, tile: _ThreadTile, is_active: Reg | None) -> Rounds:
    """Each thread loads its own operands from global memory."""
    b, steps = block.b, block.gemm.k_steps
    rounds, m_indices = Rounds(context, block.e, b, dims.product(steps)), [block.m_index(row) for row in block.rows]
    per_group, rest = divmod(block.gemm.group_size, block.gemm.k_unroll)
    with b.when(is_active):
        if rounds.count == 1 and per_group >= _MIN_INNER_STEPS and not rest:
            with b.loop(0, dims.product(steps) // per_group) as group:
                factors = block.load_factors(group * block.gemm.group_size)
                with b.loop(0, per_group) as step:
                    _direct_step(block, tile, m_indices, b.unflatten(group * per_group + step, steps), factors)
        elif rounds.count == 1 and dims.at_most(_MIN_INNER_STEPS, steps[-1]):
            with b.loop(0, dims.product(steps[:-1])) as tap, b.loop(0, steps[-1]) as step:
                _direct_step(block, tile, m_indices, [*b.unflatten(tap, steps[:-1]), step])
        else:
            with rounds.loop(tile.variables, block.gemm.block_count) as step:
                _direct_step(block, tile, m_indices, b.unflatten(step, steps))
    return rounds


def _direct_step(
    block: OutputBlock,
    tile: _ThreadTile,
    m_indices: Sequence[Index],
    step: Index,
    factors: Sequence[Sequence[Reg]] = (),
) -> None:
    """One of the `k_steps`, unrolled."""
    b, gemm = block.b, block.gemm
    taps, first = step[:-1], step[-1] * gemm.k_unroll
    is_vector = gemm.k_unroll == b.lanes and views.strides_of(gemm.a)[-1] == 1
    a_vectors = [block.load_a(m, [*taps, first + b.along]) for m in m_indices] if is_vector else []
    for i, b_vectors in enumerate(block.load_b(flatten([*taps, first], gemm.k_shape), gemm.k_unroll, factors)):
        k_index = [*taps, first + i]
        a_scalars = (x.extract(i) for x in a_vectors) if is_vector else (block.load_a(m, k_index) for m in m_indices)
        tile.microkernel(a_scalars, b_vectors)


def _shared_main_loop(context: GpuContext, block: OutputBlock, tile: _ThreadTile, is_active: Reg | None) -> Rounds:
    """The workgroup copies block_k of each operand to shared memory, from which each element is read many times."""
    b, t, shared = block.b, block.gemm.op.tiling, _SharedTiles(block)
    rounds = Rounds(context, block.e, b, dims.ceildiv(block.gemm.k, t.block_k), t.block_k // t.lanes + 1)
    with rounds.loop(tile.variables, block.gemm.block_count) as k_block:
        shared.fill_a(k_block)
        shared.fill_b(k_block)
        b.barrier()
        with b.when(is_active):
            shared.multiply(tile)
        b.barrier()
    return rounds


class _SharedTiles:
    """block_m x block_k of A and block_k x block_n of B, row-major in shared memory, with zeros past the end of K."""

    def __init__(self, block: OutputBlock) -> None:
        b, gemm, t = block.b, block.gemm, block.gemm.op.tiling
        self._block, self._b, self._gemm, self._t = block, b, gemm, t
        self._a_stride = t.block_k + t.lanes  # padded against bank conflicts
        self._a_tile = b.shared(gemm.dtype, t.block_m * self._a_stride)
        self._b_tile = b.shared(gemm.dtype, t.block_k * t.block_n)

    def fill_a(self, k_block: Dim) -> None:
        b, gemm, t = self._b, self._gemm, self._t
        lanes = gemm.a_lanes(t.lanes)
        along = b.along if lanes > 1 else 0
        for row, vector in self._own_elements(t.block_m, t.block_k // lanes):
            k_vector = b.alias(k_block * (t.block_k // lanes) + vector, gemm.k // lanes)
            *taps, last = b.unflatten(k_vector, (*gemm.k_shape[:-1], gemm.k_shape[-1] // lanes))
            value = b.variable(b.constant(0, gemm.dtype), lanes)
            with b.when(self._has_k(k_block * t.block_k + vector * lanes)):
                value.set(self._block.load_a(self._block.m_index(row), [*taps, last * lanes + along]))
            b.store(self._a_tile, row * self._a_stride + vector * lanes + along, value.get())

    def fill_b(self, k_block: Dim) -> None:
        """Of quantised weights a thread takes several steps of K from one load, as long as no thread is left idle."""
        b, gemm, t, block = self._b, self._gemm, self._t, self._block
        run = math.gcd(gemm.max_run, t.block_k, max(t.block_k * t.block_n // t.lanes // b.workgroup_size, 1))
        for row, vector in self._own_elements(t.block_k // run, t.block_n // t.lanes):
            number, column = k_block * (t.block_k // run) + row, vector * t.lanes + b.along
            values = [b.variable(b.constant(0, gemm.dtype), t.lanes) for _ in range(run)]
            with b.when(self._has_k(number * run)):
                first = b.alias(number, gemm.k // run) * run
                for value, loaded in zip(values, gemm.load_b(block.e, block.panel, first, run, column)):
                    value.set(loaded)
            for i, value in enumerate(values):
                b.store(self._b_tile, (row * run + i) * t.block_n + column, value.get())

    def multiply(self, tile: _ThreadTile) -> None:
        b, t = self._b, self._t
        with b.loop(0, t.block_k // t.lanes) as step:
            k = step * t.lanes
            a_vectors = [b.load(self._a_tile, row * self._a_stride + k + b.along) for row in self._block.rows]
            for i in range(t.lanes):
                b_vectors = [b.load(self._b_tile, (k + i) * t.block_n + n + b.along) for n in self._block.columns]
                tile.microkernel((x.extract(i) for x in a_vectors), b_vectors)

    def _has_k(self, k: Dim) -> Reg | None:
        return None if self._gemm.k % self._t.block_k == 0 else self._b.holds((k + 1, self._gemm.k))

    def _own_elements(self, height: int, width: int) -> Iterator[list[Dim]]:
        """The indices of a tile that this thread fills."""
        b = self._b
        for start in range(0, height * width, b.workgroup_size):
            with b.when(b.holds((start + b.thread + 1, height * width))):
                yield b.unflatten(b.alias(start + b.thread, height * width), (height, width))


def _split_k_tiling(gemm: Gemm, target: GpuTarget) -> Tuning | None:
    """In the result, `threads_m` counts the splits of K. None if split-K does not suit, as when K is too short."""
    t, steps = gemm.op.tiling, dims.product(gemm.k_steps)
    if t.tile_n != 1 or (target.max_trip_count and not dims.at_most(steps, target.max_trip_count)):
        return None
    workgroup_size, threads_n = min(_SPLIT_K_THREADS, target.max_workgroup_size), t.threads_n
    max_rows = target.shared_bytes // (workgroup_size * t.lanes * max(gemm.dtype.itemsize, 4))
    tile_m = int(max(min(target.tuning.tile_m, dims.bounds(gemm.m)[1], max_rows), 1))
    blocks = estimate(dims.product(gemm.blocks(tile_m)))
    while threads_n % 8 == 0 and blocks * t.threads_n // threads_n < t.min_workgroups:
        threads_n //= 2
    splits = min(workgroup_size // threads_n, 1 << max(estimate(steps).bit_length() - 2, 0))
    return replace(t, tile_m=tile_m, threads_m=splits, threads_n=threads_n) if splits >= _MIN_SPLITS else None


def _split_k_kernel(context: GpuContext, gemm: Gemm, t: Tuning) -> Scheduled:
    """A workgroup takes tile_m rows of part of a panel. The threads of a column take the steps of K in turn."""
    splits, steps = t.threads_m, dims.product(gemm.k_steps)
    e, b = context.start(t.lanes, splits * t.threads_n)
    tile, blocks = _ThreadTile(b, gemm, t), (*gemm.blocks(t.tile_m), gemm.op.tiling.threads_n // t.threads_n)
    *batch, m_block, n_block, part = b.task(*blocks)
    split, thread_n = b.unflatten(b.thread, (splits, t.threads_n))
    columns = [(part * t.threads_n + thread_n) * t.lanes]
    block = OutputBlock(e, b, gemm, [*batch, n_block], m_block * t.tile_m, range(t.tile_m), columns)
    m_indices = [block.m_index(row) for row in block.rows]
    with b.loop(0, dims.ceildiv(steps, splits)) as turn:
        step = turn * splits + split
        with b.when(None if steps % splits == 0 else b.holds((step + 1, steps))):
            _direct_step(block, tile, m_indices, b.unflatten(b.alias(step, steps), gemm.k_steps))
    _reduce_splits(block, tile, t, split, thread_n)
    return Scheduled(e, dims.product(blocks), gemm.flops)


def _reduce_splits(block: OutputBlock, tile: _ThreadTile, t: Tuning, split: Dim, thread_n: Dim) -> None:
    """Adds the partial sums in a fixed order, through shared memory. The splits take the rows in turn."""
    b, dtype, splits = block.b, block.gemm.dtype, t.threads_m
    partial_sums = b.shared(dtype, t.tile_m * b.workgroup_size * t.lanes)
    for i, total in enumerate(tile.variables):
        b.store(partial_sums, (i * b.workgroup_size + b.thread) * t.lanes + b.along, total.get())
    b.barrier()
    with b.loop(0, dims.ceildiv(t.tile_m, splits)) as turn:
        row = turn * splits + split
        with b.when(both(b.holds((row + 1, t.tile_m)), block.has_row(row))):
            total = b.variable(b.constant(0, dtype, t.lanes))
            with b.loop(0, splits) as other:
                vector = row * b.workgroup_size + other * t.threads_n + thread_n
                total.set(total.get() + b.load(partial_sums, vector * t.lanes + b.along))
            block.epilogue(row, [total])
