"""Weights that are quantised in blocks, in as many bits as the graph has them."""

from functools import reduce

import numpy as np

from chervil.formats.writing.functions import array_of
from chervil.formats.writing.translation import Scope, native
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.composites import Dequantize
from chervil.ir.dtypes import FLOAT32, INT32, Array
from chervil.ir.graph import TensorType, Value
from chervil.ir.packing import packed_codes, unpacked_codes
from chervil.ir.partial import Folder

_BLOCK_SIZES = (16, 32, 64, 128, 256)  # of ONNX Runtime's MatMulNBits


def table(scope: Scope, op: Dequantize, codes: Value, *factors: Value) -> Value:
    """Arithmetic on a tensor of a narrow type. ONNX Runtime would take DequantizeLinear as permission to round."""
    bits = op.stored_bits
    if bits == 8 or (packed := Folder().static(codes)) is None:
        return op.decompose(codes, *factors)
    blocks = (*factors[0].shape, 1)
    if (key := (packed.ctypes.data, packed.shape, packed.strides, bits, op.block)) not in scope.derived:
        narrow = unpacked_codes(packed, bits).view(dtypes.from_name(f"uint{bits}"))
        scope.derived[key] = packed, build.constant(narrow.reshape(len(packed), narrow.shape[1] // op.block, op.block))
    scales, *offsets = (build.reshape(build.cast(x, FLOAT32), blocks) for x in factors)
    centred = build.cast(build.sub(build.cast(scope.derived[key][1], INT32), op.zero), FLOAT32)
    return build.reshape(reduce(build.add, offsets, build.mul(centred, scales)), (blocks[0], blocks[1] * op.block))


def matmul_n_bits(result: TensorType, a: Value, b: Value) -> Value | None:
    """Only ONNX Runtime's own operator can say that a matmul may round its activations to int8."""
    weights = b.node.inputs[0] if b.op == ops.Transpose((1, 0)) else b
    if weights is b or not isinstance(op := weights.op, Dequantize) or not op.int8_activations:
        return None
    arrays = [array for x in weights.node.inputs if (array := Folder().static(x)) is not None]
    if len(arrays) < len(weights.node.inputs) or op.block not in _BLOCK_SIZES or 0 in weights.shape:
        return None
    (packed, scales, *offsets), bits = arrays, op.stored_bits
    if (zeros := _zero_points(op, scales, *offsets)) is None:
        return None
    # Reshaped in the file, the bytes are stored once for a table that is tied to the weights.
    codes = build.reshape(build.constant(packed), (*scales.shape, op.block * bits // 8))
    operands = [a, codes, build.cast(build.constant(scales), FLOAT32)]
    if (zeros != 2 ** (bits - 1)).any():
        whole_bytes = np.pad(zeros, [(0, 0), (0, -zeros.shape[1] % op.codes_per_byte)])
        operands.append(build.constant(packed_codes(whole_bytes, bits)))
    n, k = (dims.evaluate(size, {}) for size in weights.shape)
    attributes = {"K": k, "N": n, "bits": bits, "block_size": op.block, "accuracy_level": 4}
    return native("com.microsoft.MatMulNBits", result, *operands, **attributes)


def gathered_rows(scope: Scope, weights: Value, indices: Value) -> Value | None:
    """For a table whose bytes a MatMulNBits holds: the rows are gathered, and then unpacked."""
    folder = Folder()
    if not isinstance(weights.op, Dequantize) or (packed := folder.static(weights.node.inputs[0])) is None:
        return None
    if matmul_n_bits not in scope.derived:
        layers = (x for x in scope.graph.nodes if isinstance(x.op, ops.MatMul))
        found = filter(None, (matmul_n_bits(x.output.type, *x.inputs) for x in layers))
        arrays = (array_of(ops.under_views(x.node.inputs[1])[0]) for x in found)
        scope.derived[matmul_n_bits] = {x.ctypes.data for x in arrays if x is not None}
    if packed.ctypes.data not in scope.derived[matmul_n_bits]:
        return None
    flat = build.reshape(indices, (indices.type.size,))
    stored = (x if (array := folder.static(x)) is None else build.constant(array) for x in weights.node.inputs)
    return weights.op.decompose(*(build.gather(x, [flat]) for x in stored))


def _zero_points(op: Dequantize, scales: Array, offsets: Array | None = None) -> Array | None:
    """The codes that stand for the offsets, if there are such."""
    wide, steps = scales.astype(FLOAT32), np.zeros(scales.shape, FLOAT32)
    if offsets is not None:
        with np.errstate(all="ignore"):
            steps = np.rint(np.where(offsets == 0, 0, offsets / wide))
            if not np.array_equal(steps * wide, offsets):
                return None
    zeros = op.zero - steps
    return zeros.astype(np.uint8) if ((zeros >= 0) & (zeros < 2**op.stored_bits)).all() else None
