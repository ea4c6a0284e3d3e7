"""The matmuls that run on tensor cores, and where their sums go."""

from collections.abc import Sequence

import numpy as np

from chervil.frozen import frozen
from chervil.ir import dims, kernel, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import DType
from chervil.ir.graph import Node, TensorType
from chervil.ir.strides import flatten
from chervil.ir.target.matrix import MatrixInstruction
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import gemm as plain
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.schedules.gpu.select_matmul import GpuMatMul
from chervil.lower.select import views

_ROWS_IN_FLIGHT = 8  # in an epilogue that loads from each row, as a residual sum does, to hide the latency


@frozen
class TensorCoreMatMul(views.ReadsPadding):
    """A [*batch, *M, *K] times the transpose of B [*batch, N, K] is [*batch, *M, N]. Rows are whole, aligned chunks.

    For TF32, B may have 16 bits and an `interleaved` K.
    """

    kind: str
    k_rank: int
    instruction: MatrixInstruction
    dtype: DType  # of the result
    is_b_ready: bool  # or else it is rounded or split as A is

    def infer(self, *inputs: TensorType) -> TensorType:
        a, b = inputs
        batch = ops.lined_up(a.shape[: b.rank - 2], b.shape[:-2])
        return TensorType(self.dtype, (*batch, *a.shape[b.rank - 2 : -self.k_rank], b.shape[-2]))

    @property
    def label(self) -> str:
        return self.kind


@frozen
class DequantizingMatMul(GpuMatMul):
    """Its weights are dequantised to TF32 on their way to shared memory. One row takes the matrix-vector kernel."""

    instruction: MatrixInstruction | None = None


class Gemm:
    """The operands and sizes of either operator. `b` is None where the weights are `quantized`."""

    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, TensorCoreMatMul | DequantizingMatMul) and node.op.instruction
        self.instruction, self.a, self.shape = node.op.instruction, node.inputs[0], node.output.shape
        self.quantized = plain.Gemm(node) if isinstance(node.op, DequantizingMatMul) else None
        self.b = None if self.quantized else node.inputs[1]
        self.b_type = (self.b or self.a).dtype  # in shared memory
        self.is_b_ready = isinstance(node.op, DequantizingMatMul) or node.op.is_b_ready
        rank = node.inputs[1].rank - (3 if self.quantized else 2)
        self.batch, self.m_shape, self.k_shape = self.shape[:rank], self.shape[rank:-1], self.a.shape[-node.op.k_rank :]
        self.m, self.n, self.k = dims.product(self.m_shape), self.shape[-1], dims.product(self.k_shape)
        self.sum_type = np.dtype(self.instruction.sum_type)


class Output:
    """Where a vector of sums goes: through the fused operators, or with split-K to memory, for a second kernel."""

    def __init__(self, context: GpuContext, gemm: Gemm, splits: Dim) -> None:
        self._context, self._gemm, self._splits = context, gemm, splits
        widest = 8 if context.group.root.dtype.itemsize < 4 else 4
        self.lanes = next(n for n in (8, 4, 2, 1) if n <= widest and gemm.n % n == 0)
        own = {context.anchor, *context.group.epilogue}
        operands = (x for node in context.group.epilogue for x in node.inputs if x.node not in own)
        self.unroll = _ROWS_IN_FLIGHT if any(x.type.size == dims.product(gemm.shape) for x in operands) else 1

    def write(self, e: Elements, vectors: Sequence[tuple[Index, Reg]], split: Dim, splits: Dim) -> None:
        b = e.builder
        if not dims.at_most(2, splits):
            with b.when(b.holds((splits, 1))):
                for index, sums in vectors:
                    e.finish(index, sums)
        if splits != 1:
            with b.when(b.holds((2, splits))):
                for index, sums in vectors:
                    b.store(*self._partial_sum(e, split, index), sums)

    def reduction(self) -> Scheduled:
        """Adds the partial sums in a fixed order."""
        (e, b), shape = self._context.start(self.lanes), self._gemm.shape
        threads = (*shape[:-1], shape[-1] // self.lanes)
        with grid.thread_index(b, threads) as (*outer, vector):
            index = [*outer, vector * self.lanes + b.along]
            total = b.variable(b.constant(0, self._gemm.sum_type, self.lanes))
            with b.loop(0, self._splits) as split:
                total.set(total.get() + b.load(*self._partial_sum(e, split, index)))
            e.finish(index, total.get())
        return Scheduled(e, grid.workgroups_for(b, threads))

    def _partial_sum(self, e: Elements, split: Dim, index: Index) -> tuple[kernel.Memory, Dim]:
        shape = (self._splits, *self._gemm.shape)
        return e.scratch("partial_sums", self._gemm.sum_type, dims.product(shape)), flatten([split, *index], shape)
