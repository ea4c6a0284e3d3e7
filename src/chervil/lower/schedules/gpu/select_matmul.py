"""Turns matmuls and dense convolutions into `GpuMatMul`: chooses the tiling, and packs B into panels for it.

A convolution is an implicit GEMM: A is an im2col view of the input, which is never stored.
"""

from dataclasses import replace

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.composites import Dequantize
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32, DType
from chervil.ir.graph import TensorType, Value
from chervil.ir.target.gpu import GpuTarget, Tuning
from chervil.ir.target.matrix import FMA, MatrixInstruction
from chervil.lower.schedules.gpu import grid, quantized
from chervil.lower.select import dot_operands, im2col, views, weights


@frozen
class GpuMatMul(views.ReadsPadding):
    """A [*batch, *M, *K] times the packed B [*batch, panels, K, block_n] is [*batch, *M, N].

    A quantised B has a row for each word of `codes`. Its scales and offsets follow, with a row for each block.
    For a dot product, A and B are words of four bytes, and K counts words.
    """

    kind: str
    k_rank: int
    n: Dim
    tiling: Tuning
    dtype: DType  # of the result, which may be wider than the operands
    codes: Dequantize | None = None
    microkernel: MatrixInstruction = FMA
    shape_fields = ("n",)

    def infer(self, *inputs: TensorType) -> TensorType:
        return replace(im2col.result_type(inputs[0], inputs[1], self.k_rank, self.n), dtype=self.dtype)

    @property
    def label(self) -> str:
        return self.kind


def from_matmul(a: Value, b: Value, target: GpuTarget) -> Value:
    a, b = im2col.matrices(views.before_upcast(a), b)
    if narrow := _as_bytes(a, b, target):
        words = dot_operands.a_words(narrow.a, 1, narrow.zero)
        return _on_bytes("matmul", words, 1, im2col.filled(b, -2, narrow.microkernel.k), narrow, target)
    # A slice of a split weight needs a buffer of its own, or the whole weight would be uploaded.
    is_weight = isinstance(ops.under_views(a)[0].op, ops.Constant) and weights.is_constant(a)
    a = views.stored(a) if is_weight else views.with_even_steps(_widened_if_faster(a, target))
    return _tiled("matmul", a, 1, b, target)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: GpuTarget) -> Value:
    gemm = im2col.ImplicitGemm(conv, x.type, w.type)
    if narrow := _as_bytes(x, w, target):
        zeros = build.mul(build.cast(build.cast(narrow.zero, np.uint8), INT32), 0x01010101)
        a = gemm.left(_padded(dot_operands.a_words(narrow.a, conv.groups, narrow.zero), gemm.pads, zeros, target))
        b = gemm.right(im2col.filled(w, 1, narrow.microkernel.k))
        return gemm.result(_on_bytes("conv", a, gemm.k_rank, b, narrow, target))
    a = gemm.left(_padded(_widened_if_faster(views.before_upcast(x), target), gemm.pads, 0, target))
    return gemm.result(_tiled("conv", a, gemm.k_rank, gemm.right(w), target))


def _widened_if_faster(a: Value, target: GpuTarget) -> Value:
    if not (target.tuning.widens_a and dtypes.is_16_bit_float(a.dtype)):
        return a
    source, chain = ops.under_views(a)
    return build.through(chain, views.stored(build.cast(source, FLOAT32)))


def _padded(x: Value, pads: ops.Pads, fill: build.Operand, target: GpuTarget) -> Value:
    padded = build.pad(x, pads, fill)
    # Filling a shared tile tests each element for padding once. Without one the test would be in the innermost loop.
    return padded if padded is x or target.tuning.block_k else views.stored(padded)


def from_gather(table: Value, ids: Value, target: GpuTarget) -> Value | None:
    """A quantised table is stored as a matmul with its transpose would store it."""
    found = quantized.of_table(table)
    return found.gather(ids, _tiling(target, table.dtype, 1, table.shape[0]).block_n) if found else None


def _as_bytes(a: Value, b: Value, target: GpuTarget) -> dot_operands.Narrowed | None:
    narrow = dot_operands.narrowed(a, b, target.dot_instructions) if target.dot_instructions else None
    return narrow if narrow and narrow.microkernel in target.dot_instructions else None


def _on_bytes(kind: str, a: Value, k_rank: int, b: Value, narrow: dot_operands.Narrowed, target: GpuTarget) -> Value:
    b = dot_operands.folded(b)
    words = dot_operands.b_words(b, narrow.microkernel)
    t = _tiling(target, INT32, dims.product(a.shape[b.rank - 2 : -k_rank]), b.shape[-1])
    op = GpuMatMul(f"{kind}_int8", k_rank, b.shape[-1], t, INT32, microkernel=narrow.microkernel)
    return narrow.corrected(build.apply(op, a, views.stored(im2col.packed(words, t.block_n))), b)


def _tiled(kind: str, a: Value, k_rank: int, b: Value, target: GpuTarget) -> Value:
    t = _tiling(target, a.dtype, dims.product(a.shape[b.rank - 2 : -k_rank]), b.shape[-1])
    op = GpuMatMul(kind, k_rank, b.shape[-1], t, b.dtype)
    if found := quantized.of_operand(b):
        panels = (build.with_rank(x, b.rank + 1) for x in found.panels(t.block_n))
        return build.apply(replace(op, kind=f"{kind}_dequantizing", codes=found.op), a, *panels)
    return build.apply(op, a, views.stored(im2col.packed(weights.min_bytes(b), t.block_n)))


def _tiling(target: GpuTarget, dtype: DType, m: Dim, n: Dim) -> Tuning:
    """The target's tiling, shrunk where N or M would leave much of a block empty, and then to fit shared memory."""
    t = target.tuning
    lanes = grid.lanes_for(t, n)
    t = replace(t, lanes=lanes, tile_n=t.tile_n * min(t.lanes // lanes, 4 if t.lanes <= 4 else 1))
    if (max_n := dims.bounds(n)[1]) < 1 << 24:
        while t.threads_n > 1 and t.block_n >= 2 * max_n:
            t = replace(t, threads_n=t.threads_n // 2, threads_m=t.threads_m * 2)
        panels = -(-int(max_n) // t.block_n)
        t = replace(t, tile_n=-(-int(max_n) // (panels * t.threads_n * lanes)))
    while t.block_m >= 2 * dims.bounds(m)[1] and t.block_m > 1:
        t = replace(t, tile_m=t.tile_m // 2) if t.tile_m > 1 else replace(t, threads_m=t.threads_m // 2)
    capacity = target.shared_bytes // max(dtypes.compute_type(dtype).itemsize, 4)
    while t.block_k and t.block_m * (t.block_k + lanes) + t.block_k * t.block_n > capacity:
        t = replace(t, block_k=t.block_k // 2 if t.block_k > lanes else 0)
    return replace(t, block_k=0) if t.threads_m == 1 else t  # no two threads would read the same element of B
