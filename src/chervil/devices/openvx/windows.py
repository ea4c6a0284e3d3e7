"""Fits sliding windows to vx_khr_nn, whose padding is the same on both sides and whose strides are implied.

The stride is the smallest that gives the size of the output.
"""

import numpy as np

from chervil.devices.openvx.builder import Declined, expect, shape_of
from chervil.ir import dims, ops
from chervil.ir.dtypes import Array
from chervil.ir.graph import Value

FLOOR, CEILING = "VX_NN_DS_SIZE_ROUNDING_FLOOR", "VX_NN_DS_SIZE_ROUNDING_CEILING"

_MAX_GROUPS = 8  # as a dense convolution, a grouped one does this many times its work


def fit_convolution(conv: Value, weights: Array) -> tuple[Array, list[int]]:
    """Weights for two axes, and their padding. Zeros stand in for groups, dilation and uneven padding."""
    op = conv.op
    assert isinstance(op, ops.Conv)
    expect(conv.rank <= 4 and not op.channels_last, "vx_khr_nn convolves only along one or two axes")
    expect(op.groups <= _MAX_GROUPS, "vx_khr_nn has no depthwise or grouped convolution")
    sizes, places, extents, paddings = shape_of(conv.node.inputs[0])[2:], [], [], []
    axes = zip(sizes, shape_of(conv)[2:], weights.shape[2:], op.window.strides, op.window.dilations, _pads(op.window))
    for size, count, taps, stride, dilation, (before, after) in axes:
        span = (taps - 1) * dilation + 1
        while not _implies(stride, size + before + after - span, count, FLOOR):
            after += 1  # no window reaches it
        paddings.append(padding := max(before, after))
        places.append(slice(padding - before, padding - before + span, dilation))
        extents.append(span + 2 * padding - before - after)
    outputs, channels = len(weights) // op.groups, weights.shape[1]
    dense = np.zeros((len(weights), channels * op.groups, *extents), weights.dtype)
    for group in range(op.groups):
        rows = slice(group * outputs, (group + 1) * outputs)
        dense[rows, group * channels : (group + 1) * channels, *places] = weights[rows]
    return dense.reshape(*dense.shape[:2], -1, extents[-1]), [0, *paddings][-2:]


def fit_pooling(pool: Value) -> tuple[list[int], list[int], str]:
    """The taps and the padding of two axes, and the rounding of the output's size."""
    taps, window = spatial_window(pool)
    axes = list(zip(shape_of(pool.node.inputs[0])[2:], shape_of(pool)[2:], taps, window.strides, _pads(window)))
    expect(set(window.dilations) == {1}, "vx_khr_nn has no dilated pooling")
    expect(all(max(pair) < n for _, _, n, _, pair in axes), "vx_khr_nn has no window that is all padding")
    for rounding in (FLOOR, CEILING):
        if all(_implies(stride, size + 2 * pair[0] - n, count, rounding) for size, count, n, stride, pair in axes):
            return [1, *taps][-2:], [0, *(before for before, _ in _pads(window))][-2:], rounding
    raise Declined("vx_khr_nn cannot express this pooling's stride and padding")


def spatial_window(pool: Value) -> tuple[tuple[int, ...], ops.Window]:
    """The taps and the window of a pooling, without the batch and the channels. A reduction is one window."""
    op, sizes, ones = pool.op, shape_of(pool.node.inputs[0]), (1,) * pool.rank
    if isinstance(op, ops.Reduce):
        taps = tuple(size if axis in op.axes else 1 for axis, size in enumerate(sizes))
        op = ops.Pool(op.function, taps, ops.Window(ones, ones, ((0, 0),) * pool.rank))
    assert isinstance(op, ops.Pool)
    window = op.window
    leaves_two = op.taps[:2] == window.strides[:2] == (1, 1) and window.pads[:2] == ((0, 0),) * 2
    expect(3 <= pool.rank <= 4 and leaves_two, "vx_khr_nn pools and reduces only across an image")
    return op.taps[2:], ops.Window(window.strides[2:], window.dilations[2:], window.pads[2:])


def _implies(stride: int, slack: int, count: int, rounding: str) -> bool:
    """Whether a driver finds this stride for `count` windows, the first of which leaves `slack` after it."""

    def positions(step: int) -> int:
        return (slack // step if rounding == FLOOR else -(-slack // step)) + 1

    return slack >= 0 and positions(stride) == count and (count == 1 or stride == 1 or positions(stride - 1) != count)


def _pads(window: ops.Window) -> list[tuple[int, int]]:
    return [(dims.evaluate(before, {}), dims.evaluate(after, {})) for before, after in window.pads]
