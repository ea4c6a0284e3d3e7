"""Decides which matmuls and convolutions use tensor cores, and gives their operands the type and layout for them."""

from dataclasses import replace

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32, Array
from chervil.ir.graph import Value
from chervil.ir.target.gpu import GpuTarget
from chervil.ir.target.matrix import DOT_INT8, DOT_INT16, DOT_UINT8, MatrixInstruction
from chervil.lower.schedules.gpu import quantized
from chervil.lower.schedules.gpu import select_matmul as plain
from chervil.lower.schedules.gpu.tensor_cores.gemm import DequantizingMatMul, TensorCoreMatMul
from chervil.lower.schedules.gpu.tensor_cores.operands import aligned, instruction_for, may_round, padded_to_chunks
from chervil.lower.schedules.gpu.tensor_cores.shared_tiles import per_chunk
from chervil.lower.select import dot_operands, im2col, views, weights

# A smaller matmul would be mostly padding, and an outer product, as of positions, needs every bit.
_MIN_K, _MIN_N = 16, 8


@frozen
class _Operands:
    """In the types that are stored."""

    instruction: MatrixInstruction
    a: Value
    b: Value
    integers: dot_operands.Narrowed | None = None

    @property
    def zero(self) -> build.Operand:
        return self.integers.zero if self.integers else 0


def from_matmul(a: Value, b: Value, target: GpuTarget) -> Value | None:
    a, b = im2col.matrices(a, b)
    if _is_small(dims.product(a.shape[b.rank - 2 : -1]), b.shape[-2], b.shape[-1]):
        return None
    if blocks := quantized.of_operand(b):
        return _dequantizing(a, b, target) if blocks.op.int8_activations or may_round(target, a) else None
    if (found := _operands(a, b, target)) is None:
        return None
    left = aligned(padded_to_chunks(found.a, -1, _k_multiple(found)))
    return _multiplied("matmul", left, 1, padded_to_chunks(found.b, -2, _k_multiple(found)), found, b.dtype)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: GpuTarget) -> Value | None:
    gemm, groups = im2col.ImplicitGemm(conv, x.type, w.type), conv.groups
    if _is_small(dims.product(gemm.rows), dims.product(w.shape[1:]), w.shape[0] // groups) or 0 in x.shape:
        return None
    if quantized.of_operand(gemm.right(w)) or (found := _operands(x, w, target)) is None:
        return None
    count, x = _k_multiple(found), found.a
    if w.shape[1] % count != 0:
        parts = padded_to_chunks(build.reshape(x, (*x.shape[:-1], groups, w.shape[1])), -1, count)
        x = build.reshape(parts, (*x.shape[:-1], groups * parts.shape[-1]))
    left = gemm.left(build.pad(aligned(x), gemm.pads, found.zero))
    right = gemm.right(padded_to_chunks(found.b, 1, count))
    return gemm.result(_multiplied("conv", left, gemm.k_rank, right, found, w.dtype))


def _is_small(m: Dim, k: Dim, n: Dim) -> bool:
    return m == 1 or dims.at_most(k + 1, _MIN_K) or dims.at_most(n + 1, _MIN_N)


def _dequantizing(a: Value, b: Value, target: GpuTarget) -> Value | None:
    """The weights lie as for the plain kernels, which the matrix-vector kernel and a tied embedding read too."""
    instruction = instruction_for("dequantizing matmul", FLOAT32, target)
    if instruction is None or a.dtype != FLOAT32 or a.shape[-1] % per_chunk(a) != 0:
        return None
    node = plain.from_matmul(a, b, target).node
    op = replace(DequantizingMatMul(**vars(node.op), instruction=instruction), kind="matmul_mma_dequantizing")
    return build.apply(op, aligned(a), *node.inputs[1:])


def _operands(a: Value, b: Value, target: GpuTarget) -> _Operands | None:
    if a.dtype == INT32:
        return _integer_operands(a, b, target)
    if dtypes.compute_type(a.dtype) != FLOAT32:
        return None
    left, right = views.before_upcast(a), views.before_upcast(b)
    if left.dtype == right.dtype != FLOAT32 and (exact := instruction_for("matmul", left.dtype, target)):
        return _Operands(exact, left, right)
    if (tf32 := instruction_for("matmul", FLOAT32, target, 1 if may_round(target, b) else 3)) is None:
        return None
    return _Operands(
        tf32, build.cast(a, FLOAT32), _narrowest_constant(b) if weights.is_constant(b) else build.cast(b, FLOAT32)
    )


def _integer_operands(a: Value, b: Value, target: GpuTarget) -> _Operands | None:
    source, _ = ops.under_views(a)
    cast, _ = ops.under_views((weights.operands_of(source, "sub") or [source])[0])
    is_signed = any(x.dtype == np.int8 for x in cast.node.inputs)  # so that A needs no converted copy
    found = dot_operands.narrowed(a, b, [DOT_INT8 if is_signed else DOT_UINT8])
    if found is None or found.microkernel == DOT_INT16:
        return None
    if (instruction := instruction_for("matmul", found.a.dtype, target)) is None:
        return None
    return _Operands(instruction, found.a, dot_operands.folded(build.cast(dot_operands.folded(b), np.int8)), found)


def _k_multiple(found: _Operands) -> int:
    return max(per_chunk(found.a), per_chunk(found.b))


def _multiplied(kind: str, a: Value, k_rank: int, b: Value, found: _Operands, dtype: dtypes.DType) -> Value:
    """`b` is [*batch, K, N]."""
    rows, instruction = build.move_axis(b, -1, -2), found.instruction
    array = weights.constant_of(rows) if b.dtype == FLOAT32 and instruction.products == 1 else None
    if b.dtype.itemsize < a.dtype.itemsize:
        rows = _interleaved(rows)
    elif array is not None:
        rows = build.constant(_rounded_to_tf32(array))
    name = "int8" if found.integers else dtypes.name_of(a.dtype).replace("float32", "tf32")
    is_b_ready = instruction.products == 1 and (array is not None or b.dtype != FLOAT32)
    op = TensorCoreMatMul(
        f"{kind}_mma_{name}" + "x3" * (instruction.products == 3), k_rank, instruction, dtype, is_b_ready
    )
    sums = build.apply(op, a, aligned(rows))
    return found.integers.corrected(sums, b) if found.integers else sums


def _narrowest_constant(b: Value) -> Value:
    """Constant weights in their fewest bytes, evaluated so that they stay recognisable under more views."""
    array = weights.constant_of(weights.narrowest(b))
    return b if array is None else build.constant(array)


def _interleaved(rows: Value) -> Value:
    """Moves step k of each eight to `fragments.interleaved(k)`."""
    *leading, k = rows.shape
    return build.reshape(build.move_axis(build.reshape(rows, (*leading, k // 8, 2, 4)), -1, -2), rows.shape)


def _rounded_to_tf32(x: Array) -> Array:
    """As `Opcode.ROUND_TF32`. A NaN's payload may lie wholly in the bits that the instruction ignores."""
    rounded = ((x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(FLOAT32)
    return np.where(np.isnan(x), np.float32("nan"), rounded)
