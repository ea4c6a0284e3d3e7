"""Instruction selection for matmuls and convolutions: chooses the algorithm, microkernel and tile, and packs B."""

from dataclasses import replace

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.graph import Value
from chervil.ir.strides import unpermuted
from chervil.ir.target.cpu import CpuTarget
from chervil.ir.target.matrix import DOT_BFLOAT16, FMA, MatrixInstruction
from chervil.lower.codegen import loops
from chervil.lower.schedules.cpu import matrix_units, packing, tiles, winograd, winograd_1d, winograd_int8
from chervil.lower.schedules.cpu.choices import Choice
from chervil.lower.schedules.cpu.matmul import CpuMatMul
from chervil.lower.select import dot_operands, im2col, views, weights
from chervil.lower.size_estimates import estimate


def from_matmul(a: Value, b: Value, target: CpuTarget, choice: Choice) -> Value:
    a, b = im2col.matrices(a, b)
    layer = _MatMulBuilder("matmul", 1, target, choice)
    if narrow := dot_operands.narrowed(a, b, target.microkernels):
        words = dot_operands.a_words(narrow.a, 1, narrow.zero)
        return layer.on_integers(words, im2col.filled(b, -2, narrow.microkernel.k), narrow)
    if _takes_bfloat16(a, b, target) and b.shape[-2] != 1:  # an outer product, as of positions, needs every bit
        words = dot_operands.a_words(dot_operands.rounded(a), 1)
        return build.cast(layer.on_bfloat16(words, im2col.filled(dot_operands.folded(b), -2, 2)), b.dtype)
    return build.cast(layer.on_fma(views.with_even_steps(_widened(a)), b), b.dtype)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: CpuTarget, choice: Choice) -> Value:
    assert conv.channels_last
    if im2col.is_depthwise(conv, w):
        # float32 is faster than int32, and holds every integer below 2^24. Two bytes differ by 383 at most.
        if all(map(dot_operands.is_8_bit, (x, w))) and dims.at_most(dims.product(w.shape[2:]) * 383**2, 2**24):
            found = dot_operands.bytes_and_zero(x) if 4 * estimate(x.type.size) > target.cache_bytes else None
            image, zero = found or (build.cast(x, dtypes.FLOAT32), 0)
            return build.cast(im2col.depthwise(conv, image, build.cast(w, dtypes.FLOAT32), zero), x.dtype)
        return im2col.depthwise(conv, x, w)
    if choice.patch != 1 and winograd.suits(conv, x, w, target):
        return winograd.from_conv(conv, x, w, target, choice)
    if choice.patch != 1 and winograd_1d.suits(conv, x, w, target):
        return winograd_1d.from_conv(conv, x, w, target, choice)
    if choice.patch != 1 and w.shape[3:] == (3, 3) and isinstance(w.op, ops.Constant) and conv.groups == 1:
        # Winograd serves two of three axes, with the taps along the depth as more channels.
        flat, images = im2col.planes(conv, x, w.op.array.shape[2])
        x_flat, w_flat = build.concat(images, 3), build.constant(np.concatenate(np.moveaxis(w.op.array, 2, 0), 1))
        if winograd.suits(flat, x_flat, w_flat, target):
            return winograd.from_conv(flat, x_flat, w_flat, target, choice)
    return winograd_int8.from_conv(conv, x, w, target) or _implicit_gemm(conv, x, w, target, choice)


def _implicit_gemm(conv: ops.Conv, x: Value, w: Value, target: CpuTarget, choice: Choice) -> Value:
    """The im2col matrix is a view, so nothing is copied but a padded input."""
    gemm = im2col.ImplicitGemm(conv, x.type, w.type)
    layer = _MatMulBuilder("conv", gemm.k_rank, target, choice)
    if narrow := dot_operands.narrowed(x, w, target.microkernels):
        a = gemm.left(dot_operands.image_words(narrow.a, gemm.pads, conv.groups, narrow.zero))
        return gemm.result(layer.on_integers(a, gemm.right(im2col.filled(w, 1, narrow.microkernel.k)), narrow))
    if _takes_bfloat16(x, w, target):
        a = gemm.left(dot_operands.a_words(build.pad(dot_operands.rounded(x), gemm.pads), conv.groups))
        return gemm.result(layer.on_bfloat16(a, gemm.right(im2col.filled(dot_operands.folded(w), 1, 2))))
    return gemm.result(layer.on_fma(gemm.left(_padded(_widened(x), gemm.pads)), gemm.right(w)))


@frozen
class _MatMulBuilder:
    """Multiplies A [*batch, *M, *K] by B [*batch, K, N] on each kind of microkernel."""

    kind: str
    k_rank: int
    target: CpuTarget
    choice: Choice

    def on_fma(self, a: Value, b: Value) -> Value:
        blocks = weights.quantized(b)
        if blocks is None or (self.k_rank > 1 and blocks.length != b.shape[-2]):
            return self.apply("", FMA, a, weights.upper_halves(b) or views.before_upcast(b))
        values = blocks.integers
        if self.k_rank == 1:
            a = build.reshape(a, (*a.shape[:-1], a.shape[-1] // blocks.length, blocks.length))
            if blocks.length % loops.UNROLLED == 0 and values.max() < 16:
                values = values[..., ::2, :] | values[..., 1::2, :] << 4
        matrices = [build.constant(x) for x in (values, blocks.scales, blocks.offsets)]
        return replace(self, k_rank=max(self.k_rank, 2)).apply("_dequantizing", FMA, a, *matrices)

    def on_integers(self, a: Value, b: Value, narrow: dot_operands.Narrowed) -> Value:
        b = dot_operands.folded(b)  # evaluated once, for the words and the correction
        sums = self.apply("_int8", narrow.microkernel, a, dot_operands.b_words(b, narrow.microkernel))
        return narrow.corrected(sums, b)

    def on_bfloat16(self, a: Value, b: Value) -> Value:
        return self.apply("_bf16", DOT_BFLOAT16, a, dot_operands.b_words(dot_operands.rounded(b), DOT_BFLOAT16))

    def apply(self, suffix: str, microkernel: MatrixInstruction, a: Value, *matrices: Value) -> Value:
        n, block_bytes = matrices[0].shape[-1], self.target.cache_bytes * (self.choice.block_eighths or 2) // 8
        m = dims.product(a.shape[matrices[0].rank - 2 : -self.k_rank])
        unit, vectors = matrix_units.unit_for(microkernel, a, matrices[0], m, self.target), self.choice.vectors
        if unit:
            matrices = (matrix_units.laid_out(matrices[0], a.shape[-1], unit, self.target.lanes(a.dtype)),)
            vectors = matrix_units.VECTORS
        tile = tiles.choose_tile(self.target, a.dtype, n, vectors)
        if microkernel.needs_temporaries:
            tile = replace(tile, mr=tile.mr - max(tile.vectors // 2, 1))
        op = CpuMatMul(self.kind + suffix, self.k_rank, n, microkernel, tile, block_bytes, unit)
        return build.apply(op, a, *(packing.packed(x, tile.nr) for x in matrices))


def _takes_bfloat16(a: Value, b: Value, target: CpuTarget) -> bool:
    """With precision="bf16", only matmuls with float weights do."""
    is_float = dtypes.compute_type(a.dtype) == dtypes.FLOAT32
    return target.numerics.precision == "bf16" and is_float and weights.is_constant(b) and weights.quantized(b) is None


def _widened(x: Value) -> Value:
    """A is read one element at a time, which is too slow a way to widen 16-bit floats."""
    return build.cast(x, dtypes.compute_type(x.dtype))


def _padded(x: Value, pads: ops.Pads) -> Value:
    few_channels = dims.at_most(x.shape[-1], 4)
    if isinstance(x.op, ops.Transpose) and few_channels:  # an image is read in the layout that it has
        return build.transpose(build.pad(x.node.inputs[0], unpermuted(pads, x.op.perm)), x.op.perm)
    if any(pair != (0, 0) for pair in pads):
        return build.pad(x, pads)
    return views.with_even_steps(x, contiguous=not few_channels)
