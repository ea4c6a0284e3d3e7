"""Restates operators whose plain form would use a CPU's vectors badly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.graph import Node, Value
from chervil.ir.target import CpuTarget
from chervil.ir.target.matrix import DOT_INT8, DOT_UINT8
from chervil.lower.schedules.cpu.matmul import CpuMatMul
from chervil.lower.select import dot_operands, im2col, views, weights
from chervil.lower.size_estimates import estimate

_MAX_RUNS, _MIN_MEAN_RUN = 3, 8
_MIN_DOT_LENGTH = 32
_MAX_JOINT_TAPS = 25
_SUM_CYCLES = 12
_MIN_TRANSPOSED_TAPS = 4


def expand(node: Node, inputs: Sequence[Value], target: CpuTarget) -> Value | None:
    match node.op:
        case ops.Pool() as pool:
            return _by_axes(pool, inputs[0], node.output.shape)
        case ops.MatMul() | ops.Conv(groups=1, channels_last=True) as layer if node.output.dtype == dtypes.INT32:
            return _with_int8_weights(layer, inputs[0], inputs[1], target)
        case ops.MatMul():
            return _as_dots(*inputs)
        case ops.Conv(groups=1, channels_last=True) as conv:
            return _conv_as_dots(conv, inputs[0], inputs[1], target)
        case ops.Transpose() if _splits_vectors(inputs[0], target):
            return build.apply(node.op, views.stored(inputs[0]))
        case ops.Gather(axis) as gather if type(gather) is ops.Gather:
            is_last = len(inputs) == 2 and axis == inputs[0].rank - 1
            return (is_last and _as_slices(*inputs)) or _in_range(axis, inputs[0], inputs[1:], node.output)
    return None


def _splits_vectors(x: Value, target: CpuTarget) -> bool:
    """Whether it cuts a layer's channels into runs, as before a pixel shuffle, that an epilogue must scatter."""
    source, _ = ops.under_views(x)
    is_split = isinstance(x.op, ops.Reshape) and isinstance(source.op, CpuMatMul) and x.rank > 4
    return is_split and x.shape[-1] != source.shape[-1] and x.shape[-1] % target.lanes(x.dtype) != 0


def _in_range(axis: int, x: Value, indices: Sequence[Value], result: Value) -> Value | None:
    """An interpolation's taps need no tests. Where it reads each row several times, the rows are made contiguous."""
    if weights.is_constant(x) or not all(map(_is_below, indices, x.shape[axis:])):
        return None
    if axis + len(indices) < x.rank and estimate(result.type.size) > estimate(x.type.size):
        x = views.with_even_steps(x, contiguous=True)
    return build.apply(views.GatherInRange(axis), x, *indices)


def resampled_by_rows(reduce: ops.Reduce, products: Value, target: CpuTarget) -> Value | None:
    """Many taps along the last axis, as with antialiasing, would be gathers. Transposed, each is a row of vectors."""
    near, factors = weights.operands_of(products, "mul") or (products, products)
    axis, lanes = products.rank - 2, target.lanes(products.dtype)
    if axis < 1 or near.op != views.GatherInRange(axis) or reduce.axes != (axis + 1,) or near.shape != products.shape:
        return None
    x, *indices = near.node.inputs
    is_large = dims.at_most(lanes, x.shape[-2]) and dims.at_most(_MIN_TRANSPOSED_TAPS, products.shape[-1])
    if x.rank != axis + 1 or not is_large or factors.type.size != dims.product(factors.shape[-2:]):
        return None
    rows = build.apply(views.GatherInRange(axis - 1), views.stored(build.move_axis(x, -1, -2)), *indices)
    sums = build.reduce(reduce.function, build.mul(rows, build.reshape(factors, (*factors.shape[-2:], 1))), [axis])
    return build.move_axis(views.stored(sums), -1, -3)


def _is_below(index: Value, size: dims.Dim) -> bool:
    """And not negative."""
    source, _ = ops.under_views(index)
    if isinstance(source.op, ops.Iota):
        return dims.at_most(source.shape[0], size)
    low = high = source
    if (outer := weights.operands_of(source, "min")) and (inner := weights.operands_of(outer[0], "max")):
        low, high = inner[1], outer[1]
    if not isinstance(low.op, ops.Constant) or not isinstance(high.op, ops.Constant):
        return False
    is_positive = min(low.op.array.min(initial=0), high.op.array.min(initial=0)) >= 0
    return is_positive and dims.at_most(int(high.op.array.max(initial=0)) + 1, size)


def _with_int8_weights(layer: ops.MatMul | ops.Conv, x: Value, w: Value, target: CpuTarget) -> Value | None:
    """Bytes less a zero point need nine bits. Shifted, they fit a byte dot product, and sums of `x` repay the shift."""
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
    return build.reduce("add", build.mul(a, rows), [a.rank - 1])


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


def _as_slices(x: Value, indices: Value) -> Value | None:
    """Constant indices that are a few even runs, as in reflected padding."""
    known = weights.constant_of(indices) if indices.rank == 1 else None
    if known is None or not dims.at_most(int(known.max(initial=0)) + 1, x.shape[-1]) or known.min(initial=0) < 0:
        return None
    parts, start = list[Value](), 0
    while start < len(known):
        steps = np.diff(known[start:])
        step = int(steps[0]) if len(steps) else 1
        count = 1 + int(np.argmin(np.append(steps == step, False)))
        if len(parts) == min(_MAX_RUNS, len(known) // _MIN_MEAN_RUN):
            return None
        part = _columns(x, int(known[start]), count if step else 1, step or 1)
        parts.append(build.broadcast(part, (*x.shape[:-1], count)))
        start += count
    return build.concat(parts, x.rank - 1)


def _columns(x: Value, start: int, count: int, step: int) -> Value:
    """A lookup of rows is done for each part, since it would be stored for several readers."""
    source, *indices = x.node.inputs or (x,)
    if isinstance(x.op, views.GatherInRange) and x.op.axis + len(indices) < source.rank:
        return build.apply(x.op, build.slice_axis(source, source.rank - 1, start, count, step), *indices)
    return build.slice_axis(x, x.rank - 1, start, count, step)


def _by_axes(pool: ops.Pool, x: Value, shape: dims.Shape) -> Value | None:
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
