"""Pooling, and normalisation over a window."""

import math
from dataclasses import replace
from itertools import product

from chervil.errors import UnsupportedError
from chervil.formats.building import windows
from chervil.formats.building.common import expect_rank, full
from chervil.formats.onnx.operators.windows import auto_pad, per_axis, window_of
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.build import absolute, both
from chervil.ir.dims import Shape
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import Window, expect

_MAX_INDEXED_TAPS = 1024


@frozen
class _Pooling:
    taps: tuple[int, ...]
    stated: Window
    window: Window  # also padded where the last position overhangs
    counts: Shape  # of positions; unlike the window's, they may be 0
    has_gaps: bool  # whether a dilated window may step over the whole input

    def op(self, function: ops.Reduction) -> ops.Pool:
        strides, dilations, pads = self.window.strides, self.window.dilations, self.window.pads
        whole = Window((1, 1, *strides), (1, 1, *dilations), ((0, 0), (0, 0), *pads))
        return ops.Pool(function, (1, 1, *self.taps), whole)

    def reduce(self, function: ops.Reduction, x: Value) -> Value:
        return windows.cropped(build.apply(self.op(function), x), self.counts)


def _pooling(call: OnnxCall, x: Value) -> _Pooling:
    expect_rank(x, 3)
    expect(call["kernel_shape"], "kernel_shape is empty")
    region, space, taps = call.region, x.shape[2:], per_axis(call, "kernel_shape", x.rank - 2, 1)
    stated = window_of(call, space, taps)
    pads, has_gaps = [], False
    for size, (before, after), stride, dilation, span in zip(
        space, stated.pads, stated.strides, stated.dilations, windows.spans_of(taps, stated)
    ):
        padded_size = size + before + after
        if auto_pad(call).startswith("SAME"):
            pass
        elif call.get("ceil_mode"):  # the last window must start before the padding at the end
            after = dims.minimum(after + stride - 1, span - 1)
        elif span > 1 and not windows.assumed_at_most(region, span, padded_size, "a window and its padded input"):
            # ONNX Runtime rounds the number of positions towards 0.
            after += (stride - 1) * dims.less(padded_size, span)
        pads.append((before, after))
        if dilation > 1 and before != 0:
            has_gaps |= not windows.assumed_at_most(region, dilation, size, "a window's dilation and its input")
    return _Pooling(taps, stated, *windows.pad_to_fit(region, replace(stated, pads=tuple(pads)), space, taps), has_gaps)


@operator("MaxPool", note=f"Indices for windows that cover up to {_MAX_INDEXED_TAPS:,} elements.")
def max_pool(call: OnnxCall, x: Value) -> list[Value]:
    pooling = _pooling(call, x)
    y = pooling.reduce("max", x)
    if pooling.has_gaps and dtypes.is_float(x.dtype):  # a window of only padding gives the lowest finite number
        y = build.maximum(y, dtypes.finite_range(x.dtype)[0])
    if not call.wants(1):
        return [y]
    if math.prod(pooling.taps) > _MAX_INDEXED_TAPS:
        call.region.fixed(x.shape[2:], "the sizes under a large window")
    kept, window = pooling.op("max").clipped(x.shape)
    taps = call.region.fixed(kept, "a window")
    if math.prod(taps) > _MAX_INDEXED_TAPS:
        raise UnsupportedError(f"indices are not supported for a window of {list(pooling.taps)}")
    order = [0, 1, *range(2, x.rank)[:: -1 if call.choice("storage_order", (0, 1)) else 1]]
    numbers = build.transpose(build.reshape(build.iota(x.type.size), [x.shape[axis] for axis in order]), order)
    values, numbers, found = build.pad(x, window.pads), build.pad(numbers, window.pads, -1), full(y.shape, -1, INT64)
    for tap in reversed(list(product(*map(range, taps)))):
        starts = tuple(t * dilation for t, dilation in zip(tap, window.dilations))
        value, number = (build.apply(ops.Slice(starts, window.strides, y.shape), a) for a in (values, numbers))
        hit = build.elementwise("or", build.equal(value, y), build.is_nan(value))
        found = build.where(both(hit, build.less(-1, number)), number, found)
    return [y, found]


@operator(
    "AveragePool",
    widened=True,
    note="`count_include_pad` leaves out the cells that `ceil_mode` adds, as in ONNX Runtime. A dilated window that "
    "fits its input counts them, as in the standard's test.",
)
def average_pool(call: OnnxCall, x: Value) -> Value:
    pooling = _pooling(call, x)
    sums, stated = pooling.reduce("add", x), pooling.stated
    ones = full((1, 1, *x.shape[2:]), 1, x.dtype)
    if call.get("count_include_pad"):
        ones = build.pad(ones, [(0, 0), (0, 0), *stated.pads], 1)
        overhang = tuple((0, after - own) for (_, after), (_, own) in zip(pooling.window.pads, stated.pads))
        if call.version < 19 and not call.get("ceil_mode"):  # until then, ONNX Runtime counts the cells that overhang
            overhang = ()
        pooling = replace(pooling, window=replace(stated, pads=overhang))
    if all(pair == (0, 0) for pair in pooling.window.pads):
        return build.div(sums, math.prod(pooling.taps))
    cells = pooling.reduce("add", ones)
    if call.get("count_include_pad") and max(stated.dilations) > 1:
        pairs = zip(ones.shape[2:], windows.spans_of(pooling.taps, stated))
        too_small = build.sizes([dims.total(dims.less(padded_size, span) for padded_size, span in pairs)], ())
        cells = build.where(build.equal(too_small, 0), math.prod(pooling.taps), cells)
    return build.div(sums, build.maximum(cells, 1) if pooling.has_gaps else cells)


@operator("LpPool", widened=True)
def lp_pool(call: OnnxCall, x: Value) -> Value:
    expect((p := call["p"]) > 0, f"attribute 'p' is {p}, but must be positive")
    return build.elementwise("pow", _pooling(call, x).reduce("add", build.elementwise("pow", absolute(x), p)), 1 / p)


@operator("LRN", widened=True)
def local_response_normalization(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 2)
    size = call.positive("size")
    return windows.local_response_norm(x, 1, size, call["bias"], call["alpha"] / size, call["beta"])
