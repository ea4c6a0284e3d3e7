"""Restates operators whose plain form would use a CPU's vectors badly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.graph import Node, Value
from chervil.ir.target import CpuTarget
from chervil.ir.target.matrix import DOT_INT8, DOT_UINT8
from chervil.lower.schedules.cpu import lookups
from chervil.lower.schedules.cpu.matmul import CpuMatMul
from chervil.lower.select import dot_operands, im2col, views, weights
from chervil.lower.size_estimates import estimate

_MIN_DOT_LENGTH = 32
_MAX_JOINT_TAPS = 25
_SUM_CYCLES = 12


def expand(node: Node, inputs: Sequence[Value], target: CpuTarget) -> Value | None:
    match node.op:
        case ops.Pool() as pool:
            return _separable_pool(pool, inputs[0], node.output.shape)
        case ops.MatMul() | ops.Conv(groups=1, channels_last=True) as layer if node.output.dtype == dtypes.INT32:
            return _with_int8_weights(layer, inputs[0], inputs[1], target)
        case ops.MatMul():
            return _as_dots(*inputs)
        case ops.Conv(groups=1, channels_last=True) as conv:
            return _conv_as_dots(conv, inputs[0], inputs[1], target)
        case ops.Transpose() if _splits_vectors(inputs[0], target):
            return build.apply(node.op, views.stored(inputs[0]))
        case ops.Gather(axis) as gather if type(gather) is ops.Gather:
            return lookups.expand(axis, inputs, node.output)
    return None


def _splits_vectors(x: Value, target: CpuTarget) -> bool:
    """Whether it cuts a layer's channels into runs, as before a pixel shuffle, that an epilogue must scatter."""
    source, _ = ops.under_views(x)
    is_split = isinstance(x.op, ops.Reshape) and isinstance(source.op, CpuMatMul) and x.rank > 4
    return is_split and x.shape[-1] != source.shape[-1] and x.shape[-1] % target.lanes(x.dtype) != 0


def _with_int8_weights(layer: ops.MatMul | ops.Conv, x: Value, w: Value, target: CpuTarget) -> Value | None:
    """Weights less their zero point need nine bits. Shifted, they fit int8, and the row sums of `x` undo the shift."""
    if DOT_UINT8 not in target.microkernels and DOT_INT8 not in target.microkernels:
        return None
    source, _ = ops.under_views(w)
    is_signed_byte = isinstance(source.op, ops.Cast) and source.node.inputs[0].dtype == np.int8
    array = None if is_signed_byte or not dot_operands.is_8_bit(x) else weights.constant_of(w)
    if array is None or not array.size or -128 <= array.min() <= array.max() <= 127:
        return None
    k_axes = tuple(range(1, w.rank)) if isinstance(layer, ops.Conv) else (w.rank - 2,)
    shift = array.min(k_axes, keepdims=True) + 128
    if (array.max(k_axes, keepdims=True) - shift).max() > 127:
        return None
    sums = build.reduce("add", x, [x.rank - 1])
    if isinstance(layer, ops.Conv):
        window = layer.window
        around = ops.Window((1, *window.strides, 1), (1, *window.dilations, 1), ((0, 0), *window.pads, (0, 0)))
        sums = build.apply(ops.Pool("add", (1, *array.shape[2:], 1), around), sums)
    shifted = build.apply(layer, x, build.cast(build.constant((array - shift).astype(np.int8)), w.dtype))
    return build.add(shifted, build.mul(sums, build.constant(shift.ravel() if isinstance(layer, ops.Conv) else shift)))


def _as_dots(a: Value, b: Value) -> Value | None:
    """A matrix times a vector is a dot product for each row, where the matrix is no weight that could be packed."""
    if a.dtype != dtypes.FLOAT32 or dims.at_most(a.shape[-1], _MIN_DOT_LENGTH) or 1 not in (a.shape[-2], b.shape[-1]):
        return None
    rows = build.move_axis(b, -1, -2)
    if (
        (b.shape[-1] != 1 and weights.is_constant(b))
        or weights.quantized(b)
        or any(views.strides_of(x)[-1] != 1 for x in (a, rows))
    ):
        return None
    products = build.mul(a, rows)  # either operand may lack the batch axes
    return build.reduce("add", products, [products.rank - 1])


def _conv_as_dots(conv: ops.Conv, x: Value, w: Value, target: CpuTarget) -> Value | None:
    """So few output channels, as of a waveform or a mask, would leave most of a register tile's lanes empty."""
    lanes, (outputs, channels, *taps) = target.lanes(dtypes.FLOAT32), w.shape
    is_plain = x.dtype == dtypes.FLOAT32 and target.numerics.precision != "bf16" and isinstance(w.op, ops.Constant)
    if not is_plain or conv.window.dilations[-1] != 1 or not dims.at_most(1, outputs):
        return None
    # Each row of taps costs its loads and one sum across the lanes, where a tile has two multiply-adds in a cycle.
    if estimate(outputs * ((run := taps[-1] * channels) // lanes + _SUM_CYCLES)) > 0.4 * estimate(run):
        return None
    gemm = im2col.ImplicitGemm(conv, x.type, w.type)
    windows = gemm.left(views.stored(padded) if (padded := build.pad(x, gemm.pads)) != x else x)
    filters = views.stored(build.reshape(build.move_axis(w, 1, -1), (outputs, *taps[:-1], run)))
    products = build.mul(build.reshape(windows, (*gemm.rows, 1, *taps[:-1], run)), filters)
    return build.reduce("add", products, range(x.rank, products.rank))


def _separable_pool(pool: ops.Pool, x: Value, shape: dims.Shape) -> Value | None:
    """One axis at a time, if the window is large, or if it slides along the vectors: those then meet no padding."""
    axes, window = [axis for axis, taps in enumerate(pool.taps) if taps != 1], pool.window
    is_large = len(axes) > 1 and not dims.at_most(dims.product(pool.taps), _MAX_JOINT_TAPS)
    if not (is_large or x.rank - 1 in axes) or x.dtype != dtypes.compute_type(x.dtype):
        return None
    for axis in range(x.rank):
        taps, strides, dilations = (
            tuple(n if i == axis else 1 for i, n in enumerate(each))
            for each in (pool.taps, window.strides, window.dilations)
        )
        pads = tuple(pair if i == axis else (0, 0) for i, pair in enumerate(window.pads))
        own = replace(pool, taps=taps, window=ops.Window(strides, dilations, pads))
        if (taps[axis], strides[axis], pads[axis]) != (1, 1, (0, 0)):
            x = im2col.pooled(
                own, x, (*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]), stores_padding=axis == x.rank - 1
            )
    return x
