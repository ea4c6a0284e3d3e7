"""Which scales and zero points LiteRT's kernels apply. They often differ from those that the tensors declare."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chervil.formats.tflite.schema import Quantization, TensorDef
from chervil.ir.dtypes import FLOAT32

# Where each layer has its input. The weights come second, and the bias comes after both.
LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 2}

# Their kernels work on the stored integers, whatever the scales are.
_UNSCALED = """
    ARG_MAX ARG_MIN ASSIGN_VARIABLE BATCH_TO_SPACE_ND BITCAST BITWISE_XOR BROADCAST_TO CAST DENSIFY DEPTH_TO_SPACE
    DYNAMIC_UPDATE_SLICE EXPAND_DIMS FILL FLOOR_DIV FLOOR_MOD GATHER GATHER_ND IF MATRIX_DIAG MATRIX_SET_DIAG MAXIMUM
    MINIMUM MIRROR_PAD NEG ONE_HOT PACK RANK READ_VARIABLE REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_NEAREST_NEIGHBOR
    REVERSE_SEQUENCE REVERSE_V2 RIGHT_SHIFT SCATTER_ND SELECT SELECT_V2 SHAPE SLICE SPACE_TO_DEPTH SPARSE_TO_DENSE
    SPLIT SPLIT_V SQUEEZE STABLEHLO_COMPOSITE STRIDED_SLICE TILE TOPK_V2 TRANSPOSE UNIQUE UNPACK WHERE WHILE
"""
UNSCALED = frozenset(_UNSCALED.split())

_RECURRENT = ("LSTM", "RNN", "SVDF")  # how their names end
# With float activations, these refuse a zero point. The others disregard it.
_SYMMETRIC = ("BATCH_MATMUL", "EMBEDDING_LOOKUP", "FULLY_CONNECTED")
_CONVERSIONS = ("DEQUANTIZE", "QUANTIZE")
_NEED_SCALES = (*_CONVERSIONS, "HARD_SWISH", "LEAKY_RELU")
_NO_ZERO = np.zeros(1, np.int64)

Operands = Sequence[TensorDef | None]


def as_applied(
    builtin: str, inputs: Operands, outputs: Sequence[TensorDef]
) -> tuple[list[TensorDef | None], list[TensorDef]]:
    """The operator's tensors, each with the quantisation that its kernel takes it to have."""
    is_recurrent = builtin.endswith(_RECURRENT)
    if _is_hybrid(builtin, inputs, outputs):
        return [x and _hybrid(x, builtin) for x in inputs], list(outputs)
    if is_recurrent or builtin in _CONVERSIONS:
        return list(inputs), list(outputs)
    if builtin == "EMBEDDING_LOOKUP" or (builtin == "BATCH_MATMUL" and outputs[0].dtype == np.int32):
        return [x and _plain(x) for x in inputs], list(map(_plain, outputs))
    operands = [x and _unless_wide(x) for x in inputs]
    if builtin in LAYERS:
        (x, w), position = (inputs[LAYERS[builtin]], inputs[1]), max(LAYERS[builtin], 1) + 1
        if x and w and x.quantization and w.quantization:
            if w.dtype == np.int8 and (builtin != "FULLY_CONNECTED" or w.quantization.scale.size > 1):
                operands[1] = replace(w, quantization=replace(w.quantization, zero=_NO_ZERO))
            # A bias is added to the accumulator as it is stored.
            with np.errstate(all="ignore"):  # a file may hold any scale
                unit = Quantization(x.quantization.scale * w.quantization.scale, _NO_ZERO, 0)
            operands[position:] = [
                replace(b, quantization=unit) if b and _is_integer(b) else b for b in inputs[position:]
            ]
    return operands, list(map(_unless_wide, outputs))


def _plain(x: TensorDef) -> TensorDef:
    return replace(x, quantization=None)


def _is_integer(x: TensorDef) -> bool:
    return isinstance(x.dtype, np.dtype) and x.dtype.kind in "iu"


def _unless_wide(x: TensorDef) -> TensorDef:
    """Indices, sizes and other integers of 32 bits or more are plain, even if a converter gave them a scale."""
    return _plain(x) if isinstance(x.dtype, np.dtype) and x.dtype.itemsize > 2 else x


def _is_hybrid(builtin: str, inputs: Operands, outputs: Sequence[TensorDef]) -> bool:
    """Whether the operator has weights and float activations."""
    if builtin not in (*LAYERS, *_SYMMETRIC) and not builtin.endswith(_RECURRENT):
        return False
    x = outputs[0] if builtin == "EMBEDDING_LOOKUP" else inputs[LAYERS.get(builtin, 0)]
    return bool(x and x.dtype in (FLOAT32, np.float16))


def _hybrid(x: TensorDef, builtin: str) -> TensorDef:
    """Hybrid weights are signed and symmetric. Early converters declared them as uint8."""
    if not x.quantization or not _unless_wide(x).quantization:
        return _plain(x)
    zero = x.quantization.zero if builtin in _SYMMETRIC else _NO_ZERO
    return replace(x, quantization=replace(x.quantization, zero=zero, as_signed=x.dtype == np.uint8 and not x.bits))


def defect(builtin: str, inputs: Operands, outputs: Sequence[TensorDef]) -> str | None:
    """Why an operator cannot be computed on real numbers, between a dequantisation and a quantisation."""
    if _is_hybrid(builtin, inputs, outputs) and any(x and x.quantization and x.quantization.zero.any() for x in inputs):
        return f"{builtin} with float activations and weights that have a zero point"
    needs_scales = builtin in _NEED_SCALES or any(x and x.quantization for x in inputs)
    for x in (*inputs, *outputs) if builtin in _NEED_SCALES else outputs:
        if x and needs_scales and _is_integer(x) and not x.quantization:
            return f"{builtin} with an integer tensor that has no scale"
    if any(x.quantization and not np.all(x.quantization.scale > 0) for x in outputs):
        return f"{builtin} with a result whose scale is not positive"
    if any(x and x.quantization and x.quantization.block for x in outputs):
        return f"{builtin} with a result that is quantised by blocks"
    return None
