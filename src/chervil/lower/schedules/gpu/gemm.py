"""How the kernels of `GpuMatMul` read its operands and write its result."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat

from chervil.frozen import frozen
from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim, Shape
from chervil.ir.graph import Node
from chervil.ir.kernel import Opcode
from chervil.ir.strides import unflatten
from chervil.lower.codegen.builder import Reg, Var
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.quantized import WORD_BYTES
from chervil.lower.schedules.gpu.select_matmul import GpuMatMul
from chervil.lower.select import views
from chervil.lower.size_estimates import estimate

K_UNROLL = 4


class Gemm:
    """The operands and sizes of a `GpuMatMul`. M and K may each span several axes, as in an implicit GEMM."""

    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, GpuMatMul)
        self.op, (self.a, self.packed_b, *self.factors) = node.op, node.inputs
        rank, shape = self.packed_b.rank - 3, node.output.shape
        self.batch, self.m_shape, self.k_shape = shape[:rank], shape[rank:-1], self.a.shape[-self.op.k_rank :]
        self.m, self.k = dims.product(self.m_shape), dims.product(self.k_shape)
        self.dtype = dtypes.compute_type(self.a.dtype)
        self.flops = 2 * node.output.type.size * self.k * self.op.microkernel.k
        inner = self.k_shape[-1]
        is_short = isinstance(inner, int) and 0 < inner < 2 * K_UNROLL
        self.k_unroll = estimate(inner) if is_short else K_UNROLL if inner % K_UNROLL == 0 else 1
        self.k_steps = (*self.k_shape[:-1], inner // self.k_unroll)  # of a main loop without shared tiles
        codes = self.op.codes
        self.group_size, self.per_word = (codes.block, codes.codes_per_byte * WORD_BYTES) if codes else (0, 1)
        self.max_run = math.gcd(self.group_size, self.per_word)  # steps of K that share a word and a scale
        self.block_count = dims.product(self.blocks(node.op.tiling.block_m))

    def blocks(self, block_m: int) -> Shape:
        """How many there are along the batch axes, M and N."""
        return *self.batch, dims.ceildiv(self.m, block_m), self.packed_b.shape[-3]

    def a_lanes(self, lanes: int) -> int:
        """The width of a load of A along K: `lanes` where such vectors are whole and contiguous, else 1."""
        return lanes if self.k_shape[-1] % lanes == 0 and views.strides_of(self.a)[-1] == 1 else 1

    def multiply_add(self, a: Reg, b: Reg, total: Reg) -> Reg:
        return a.apply(Opcode(self.op.microkernel.opcode), b, total)

    def load_factors(self, e: Elements, panel: Index, k: Dim, column: Dim) -> list[Reg]:
        """A quantised B's scale, and its offset with the zero point folded in unless both are 0."""
        assert self.op.codes
        scale, *offset = (e.lined_up(x, [*panel, k // self.group_size, column]) for x in self.factors)
        return [scale, sum(offset, scale * -self.op.codes.zero)] if self.op.codes.zero else [scale, *offset]

    def load_b(
        self, e: Elements, panel: Index, first: Dim, count: int, column: Dim, factors: Sequence[Reg] = ()
    ) -> Iterator[Reg]:
        """`count` steps of K from `first`, a multiple of `count`. `factors` are theirs, if they are loaded already."""
        run, width = math.gcd(count, self.max_run), 8 * WORD_BYTES // self.per_word
        for k in (first + start for start in range(0, count, run)):
            word = e.lined_up(self.packed_b, [*panel, k // self.per_word, column])
            if not self.op.codes:
                yield word.cast(self.dtype)
                continue
            scale, *offset = factors or self.load_factors(e, panel, k, column)
            if (skipped := k % self.per_word) != 0:
                word >>= e.builder.index(skipped * width)
            for i in range(run):
                code = ((word >> i * width if i else word) & (2**width - 1)).cast(self.dtype)
                yield code.fma(scale, *offset) if offset else code * scale


@frozen
class OutputBlock:
    """A workgroup's block of the result, as one thread sees it: the loads from global memory, and the epilogue."""

    e: Elements
    b: GpuBuilder
    gemm: Gemm
    panel: Index  # the batch index, and the block's number along N
    first_m: Dim
    rows: Sequence[Dim]  # of the thread's register tile, from the block's corner
    columns: Sequence[Dim]  # where each of its vectors starts

    def has_row(self, row: Dim) -> Reg | None:
        return self.b.holds((self.first_m + row + 1, self.gemm.m))

    def m_index(self, row: Dim) -> Index:
        """Clamped to M, so that a load needs no test."""
        return unflatten(grid.clamped(self.b, self.first_m + row, self.gemm.m), self.gemm.m_shape)

    def load_a(self, m_index: Index, k_index: Index) -> Reg:
        return self.e.lined_up(self.gemm.a, [*self.panel[:-1], *m_index, *k_index])

    def load_factors(self, k: Dim) -> list[list[Reg]]:
        return [self.gemm.load_factors(self.e, self.panel, k, column + self.b.along) for column in self.columns]

    def load_b(self, first: Dim, count: int, factors: Sequence[Sequence[Reg]] = ()) -> Iterator[Sequence[Reg]]:
        """The thread's vectors, for each of `count` steps of K."""
        load, given = partial(self.gemm.load_b, self.e, self.panel, first, count), factors or repeat(())
        return zip(*(load(column + self.b.along, own) for column, own in zip(self.columns, given)))

    def epilogue(self, row: Dim, accumulators: Sequence[Var]) -> None:
        """Applies the fused operators to a thread's vectors of one row, and stores them."""
        b, op = self.b, self.gemm.op
        m_index = b.unflatten(b.alias(self.first_m + row, self.gemm.m), self.gemm.m_shape)
        for column, total in zip(self.columns, accumulators):
            for n, mask in grid.vector_at(b, self.panel[-1] * op.tiling.block_n + column, op.n):
                self.e.finish([*self.panel[:-1], *m_index, n], total.get(), mask)
