"""One row times quantised weights, as in decoding. Each word of codes is read once, by one thread.

Neighbouring threads take neighbouring columns, so their loads coalesce. A discrete GPU also splits K in a workgroup.
"""

import math
from collections.abc import Iterator, Sequence

from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen.builder import Reg, Var, both
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.gemm import Gemm, OutputBlock
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.size_estimates import estimate

_MAX_CHUNK = 32  # steps of K that share one load of the scales
_MAX_THREADS = 256
_MIN_THREADS_N = 4  # 64 contiguous bytes
_A_LANES = 4


def applies(gemm: Gemm, target: GpuTarget) -> Dim:
    """1 where the sizes suit this kernel, else 0."""
    if not gemm.op.codes or gemm.op.k_rank > 1:
        return 0
    too_long = target.max_trip_count and not dims.at_most(3 * gemm.k // gemm.max_run, target.max_trip_count)
    return 0 if too_long else dims.equal(gemm.m, 1)


def kernel(context: GpuContext, gemm: Gemm) -> Scheduled:
    t, chunk = gemm.op.tiling, math.gcd(gemm.group_size, _MAX_CHUNK)
    chunks, vectors = gemm.k // chunk, 1 if t.min_workgroups else t.tile_n
    parts = (gemm.packed_b.shape[-3], t.block_n // (vectors * t.lanes))  # one for each thread along N
    splits, threads_n = _workgroup(context.target, gemm, estimate(dims.product(parts)), estimate(chunks))
    e, b = context.start(t.lanes, splits * threads_n)
    workgroups = (*gemm.batch, dims.ceildiv(dims.product(parts), threads_n))
    (*batch, workgroup), (split, thread_n) = b.task(*workgroups), b.unflatten(b.thread, (splits, threads_n))
    number = workgroup * threads_n + thread_n
    panel, part = b.unflatten(grid.clamped(b, number, dims.product(parts)), parts)
    block = OutputBlock(e, b, gemm, [*batch, panel], 0, [0], [(part * vectors + j) * t.lanes for j in range(vectors)])
    totals = [b.variable(b.constant(0, gemm.dtype, t.lanes)) for _ in block.columns]
    with b.loop(0, dims.ceildiv(chunks, splits)) as turn:
        own = turn * splits + split
        with b.when(None if chunks % splits == 0 else b.holds((own + 1, chunks))):
            _add_chunk(block, totals, b.alias(own, chunks) * chunk, chunk)
    if splits > 1:
        _reduce_splits(b, totals[0], split, splits)
    with b.when(both(b.holds((split, 0)), b.holds((number + 1, dims.product(parts))))):
        block.epilogue(0, totals)
    return Scheduled(e, dims.product(workgroups), gemm.flops)


def _workgroup(target: GpuTarget, gemm: Gemm, parts: int, chunks: int) -> tuple[int, int]:
    """The splits of K, and the threads along N."""
    t, threads_n = target.tuning, target.tuning.threads_n
    if not t.min_workgroups:
        return 1, t.threads_m * t.threads_n
    while threads_n > _MIN_THREADS_N and parts // threads_n < t.min_workgroups:
        threads_n //= 2
    size = min(_MAX_THREADS, target.max_workgroup_size, target.shared_bytes // (t.lanes * gemm.dtype.itemsize))
    return 1 << (max(min(size // threads_n, chunks), 1).bit_length() - 1), threads_n


def _add_chunk(block: OutputBlock, totals: Sequence[Var], start: Dim, length: int) -> None:
    run, factors = block.gemm.max_run, block.load_factors(start)
    with block.b.loop(0, length // run) as step:
        first = start + step * run
        for scalar, b_vectors in zip(_load_a(block, first, run), block.load_b(first, run, factors)):
            for total, vector in zip(totals, b_vectors):
                total.set(scalar.fma(vector, total.get()))


def _load_a(block: OutputBlock, first: Dim, count: int) -> Iterator[Reg]:
    b, row = block.b, [0] * len(block.gemm.m_shape)
    lanes = block.gemm.a_lanes(b.lanes) if b.lanes == _A_LANES and count % b.lanes == 0 else 1
    for k in range(0, count, lanes):
        loaded = block.load_a(row, [first + k + (b.along if lanes > 1 else 0)])
        yield from map(loaded.extract, range(lanes))


def _reduce_splits(b: GpuBuilder, total: Var, split: Dim, splits: int) -> None:
    """Gives the first split the sum of all, by a tree of a fixed shape."""
    partial_sums, half = b.shared(total.dtype, b.workgroup_size * b.lanes), splits // 2
    while half:
        with b.when(b.holds((half, split), (split + 1, 2 * half))):
            b.store(partial_sums, b.thread * b.lanes + b.along, total.get())
        b.barrier()
        with b.when(b.holds((split + 1, half))):
            other = b.thread + half * (b.workgroup_size // splits)
            total.set(total.get() + b.load(partial_sums, other * b.lanes + b.along))
        half //= 2
