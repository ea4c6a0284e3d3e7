"""One row times a matrix, as in decoding. Each weight is read once, by one thread.

Neighbouring threads take neighbouring columns, so their loads coalesce. A discrete GPU also splits K in a workgroup.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.graph import Value
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen.builder import Reg, Var, both
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.all_reduce import all_reduce
from chervil.lower.schedules.gpu.gemm import Gemm, OutputBlock
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.size_estimates import estimate

_MAX_CHUNK = 32  # steps of K that share one load of the scales
_COLUMN_BYTES = 32  # of other weights, that are loaded together
_MAX_THREADS = 256
_MIN_THREADS_N = 4  # 64 contiguous bytes
_A_LANES = 4
_EXPONENT_BITS = 0xFF << 23


def applies(gemm: Gemm, target: GpuTarget) -> Dim:
    """1 where the sizes suit this kernel, else 0."""
    is_never_one = math.gcd(*dims.terms_of(gemm.m).values()) != 1
    if not (gemm.op.codes or target.tuning.min_workgroups) or gemm.op.k_rank > 1 or is_never_one:
        return 0
    too_long = target.max_trip_count and not dims.at_most(2 * gemm.k // _chunk_length(gemm), target.max_trip_count)
    return 0 if too_long else dims.equal(gemm.m, 1)


def kernel(context: GpuContext, gemm: Gemm) -> Scheduled:
    t, chunk = gemm.op.tiling, _chunk_length(gemm)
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
    has_whole_words = gemm.op.codes and chunk % gemm.per_word == 0 and gemm.dtype == FLOAT32
    add = _add_codes if has_whole_words and t.min_workgroups else _add_weights  # a CPU gains nothing from the first
    with b.loop(0, dims.ceildiv(chunks, splits)) as turn:
        own = turn * splits + split
        with b.when(None if chunks % splits == 0 else b.holds((own + 1, chunks))):
            add(block, totals, b.alias(own, chunks) * chunk, chunk)
    if splits > 1:
        totals[0].set(all_reduce(b, "add", totals[0].get(), splits, threads_n))
    with b.when(both(b.holds((split, 0)), b.holds((number + 1, dims.product(parts))))):
        block.epilogue(0, totals)
    return Scheduled(e, dims.product(workgroups), gemm.flops)


def _workgroup(target: GpuTarget, gemm: Gemm, parts: int, chunks: int) -> tuple[int, int]:
    """The splits of K, and the threads along N."""
    t, threads_n = target.tuning, target.tuning.threads_n
    if not t.min_workgroups:
        return 1, t.threads_m * t.threads_n
    while threads_n > _MIN_THREADS_N and parts // threads_n < 2 * t.min_workgroups:
        threads_n //= 2
    fitting = target.shared_bytes // (2 * gemm.op.tiling.lanes * max(gemm.dtype.itemsize, 4))
    size = min(_MAX_THREADS, target.max_workgroup_size, fitting)
    return 1 << (max(min(size // threads_n, chunks), 1).bit_length() - 1), threads_n


def _chunk_length(gemm: Gemm) -> int:
    """The steps of K that a thread takes at a time. On a GPU their loads are all in flight together."""
    if gemm.op.codes:
        return math.gcd(gemm.group_size, _MAX_CHUNK)
    longest = _COLUMN_BYTES // gemm.packed_b.dtype.itemsize
    return math.gcd(longest, *dims.terms_of(gemm.k).values())


def _add_weights(block: OutputBlock, totals: Sequence[Var], start: Dim, length: int) -> None:
    run, factors = (block.gemm.max_run, block.load_factors(start)) if block.gemm.op.codes else (length, [])
    with block.b.loop(0, length // run) as step:
        first = start + step * run
        for scalar, b_vectors in zip(_load_a(block, first, run), block.load_b(first, run, factors)):
            for total, vector in zip(totals, b_vectors):
                total.set(block.gemm.multiply_add(scalar, vector, total.get()))


def _add_codes(block: OutputBlock, totals: Sequence[Var], start: Dim, length: int) -> None:
    """The sum is scaled once. An offset goes with each weight, or an infinite input would give NaN."""
    gemm, (total,), column = block.gemm, totals, block.columns[0] + block.b.along

    def load(x: Value, row: Dim) -> Reg:
        return block.e.lined_up(x, [*block.panel, row, column])

    words = [load(gemm.packed_b, start // gemm.per_word + n) for n in range(length // gemm.per_word)]
    scale, *offset = (load(x, start // gemm.group_size) for x in gemm.factors)
    part = block.b.constant(0, gemm.dtype, block.b.lanes)
    for scalar, code in zip(_load_a(block, start, length), (x for word in words for x in _decoded(word, gemm))):
        part = scalar.fma(code.fma(scale, *offset) if offset else code, part)
    total.set(part + total.get() if offset else part.fma(scale, total.get()))


def _decoded(word: Reg, gemm: Gemm) -> Iterator[Reg]:
    """Each code minus the zero point, exactly, by one AND and one subtraction.

    A code stays where it is, in a float's fraction. The AND also picks the exponent at which its lowest bit counts 1.
    """
    assert gemm.op.codes
    width = gemm.op.codes.stored_bits
    for half in ((x & 0xFFFF) | _EXPONENT_BITS for x in (word, word >> 16)):
        for shift in range(0, 16, width):
            power = np.float32(2 ** (23 - shift))
            biased = half & (int(power.view(INT32)) | (2**width - 1) << shift)
            yield biased.bitcast(FLOAT32) - (float(power) + gemm.op.codes.zero)


def _load_a(block: OutputBlock, first: Dim, count: int) -> Iterator[Reg]:
    b, row = block.b, [0] * len(block.gemm.m_shape)
    lanes = block.gemm.a_lanes(b.lanes) if b.lanes == _A_LANES and count % b.lanes == 0 else 1
    for k in range(0, count, lanes):
        loaded = block.load_a(row, [first + k + (b.along if lanes > 1 else 0)])
        yield from map(loaded.extract, range(lanes))
