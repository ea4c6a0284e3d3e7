"""Padding for sliding windows, transposed convolution, col2im and local response normalisation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from chervil.formats.building.common import flipped, full, merged, pad_or_crop, picked, reshape_axis
from chervil.formats.building.region import Region
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.graph import Value
from chervil.ir.ops import Window

_SMALL_WINDOW = 16
_MAX_SHIFTED_TAPS = 16


def split_padding(total: Dim, is_upper: bool) -> tuple[Dim, Dim]:
    return (total // 2, total - total // 2) if is_upper else (total - total // 2, total // 2)


def spans_of(taps: Sequence[int], window: Window) -> list[int]:
    return [(count - 1) * dilation + 1 for count, dilation in zip(taps, window.dilations)]


def same_padded(window: Window, space: Shape, taps: Sequence[int], is_upper: bool = True) -> Window:
    """Padded so that each size is divided by its stride, rounding up. With `is_upper`, an odd cell goes last."""
    pads = []
    for size, span, stride in zip(space, spans_of(taps, window), window.strides):
        total = (dims.ceildiv(size, stride) - 1) * stride + span - size
        pads.append(split_padding(total if span >= stride else dims.maximum(total, 0), is_upper))
    return replace(window, pads=tuple(pads))


def assumed_at_most(region: Region, left: Dim, right: Dim, what: str) -> bool:
    """Whether a plan may build on left <= right, which holds for all but unusual inputs.

    Even a cautious plan assumes that an input fills a small window: a tiny input is better served by a static plan.
    """
    is_avoided = region.sources.cautious and (region.is_from_data(right) or not dims.at_most(left, _SMALL_WINDOW))
    if is_avoided or not dims.symbols_of(right - left) or dims.at_most(right + 1, left):
        return dims.at_most(left, right)
    region.assume(left, right, what)
    return True


def pad_to_fit(region: Region, window: Window, sizes: Shape, taps: Sequence[int]) -> tuple[Window, Shape]:
    """The window, padded so that it fits at least once on each axis, and the true output sizes, which may be 0."""
    counts, pads = window.positions(sizes, tuple(taps)), []
    for size, span, stride, (before, after) in zip(sizes, spans_of(taps, window), window.strides, window.pads):
        padded = size + before + after
        if span == 1 or assumed_at_most(region, span, padded, "a window and its padded input"):
            pads.append((before, after))
        else:
            region.require(span - stride, "at_most", padded, "a window less its stride, and its padded input")
            pads.append((before, after + dims.maximum(span - padded, 0)))
    return replace(window, pads=tuple(pads)), counts


def cropped(y: Value, counts: Shape) -> Value:
    """The first `counts` elements of the last axes."""
    for axis, count in enumerate(counts, y.rank - len(counts)):
        y = build.slice_axis(y, axis, 0, count)
    return y


def transposed_conv(x: Value, w: Value, window: Window, groups: int, channels_last: bool = False) -> Value:
    """The transposed convolution with weights [channels, outputs / groups, *taps], uncropped.

    Output q * stride + r is a plain convolution at q with the taps r, r + stride, ...: one channel for each r.
    """
    channels, outputs, *taps = (dims.evaluate(size, {}) for size in w.shape)
    count, strides, spans = len(taps), window.strides, spans_of(taps, window)
    lengths = [-(-span // stride) for span, stride in zip(spans, strides)]
    w = reshape_axis(w, 0, groups, channels // groups)
    for i in reversed(range(count)):
        axis = 3 + i
        w = merged(_padded_after(reshape_axis(w, axis, taps[i], 1), axis + 1, window.dilations[i] - 1), axis, axis + 2)
        w = _padded_after(w, axis, lengths[i] * strides[i] - w.shape[axis])
        w = flipped(reshape_axis(w, axis, lengths[i], strides[i]), axis)
    w = build.transpose(w, [0, 2, *range(4, w.rank, 2), 1, *range(3, w.rank, 2)])
    full_overlap = Window((1,) * count, (1,) * count, tuple((length - 1, length - 1) for length in lengths))
    phases = build.apply(ops.Conv(full_overlap, groups, channels_last), x, merged(w, 0, 2 + count))
    axis, space = (1 + count, range(1, 1 + count)) if channels_last else (1, range(2 + count, 2 + 2 * count))
    y = reshape_axis(phases, axis, groups * outputs, *strides)
    interleaved = [each for i, place in enumerate(space) for each in (place, axis + 1 + i)]
    sizes = [y.shape[place] * stride for place, stride in zip(space, strides)]
    if channels_last:
        return build.reshape(build.transpose(y, [0, *interleaved, axis]), (x.shape[0], *sizes, groups * outputs))
    return build.reshape(build.transpose(y, [0, axis, *interleaved]), (x.shape[0], groups * outputs, *sizes))


def _padded_after(x: Value, axis: int, amount: Dim) -> Value:
    return pad_or_crop(x, [(0, amount if i == axis else 0) for i in range(x.rank)])


def local_response_norm(x: Value, axis: int, size: int, bias: float, factor: float, exponent: float) -> Value:
    """x / (bias + factor * the sum of `size` neighbouring squares) ** exponent."""
    ones, taps = (1,) * x.rank, tuple(size if i == axis else 1 for i in range(x.rank))
    window = Window(ones, ones, tuple(split_padding(count - 1, True) for count in taps))
    sums = build.apply(ops.Pool("add", taps, window), build.mul(x, x))
    return build.div(x, build.elementwise("pow", build.add(build.mul(sums, factor), bias), exponent))


def tap_positions(window: Window, taps: Sequence[int], positions: Shape) -> list[Value]:
    """For each axis of the padded input, the index of every tap of every window: [*taps, *positions]."""
    rank = 2 * len(taps)
    return [
        build.add(
            build.mul(build.iota(taps[i], i, rank), window.dilations[i]),
            build.mul(build.iota(positions[i], len(taps) + i, rank), window.strides[i]),
        )
        for i in range(len(taps))
    ]


def col2im(region: Region, x: Value, space: Sequence[Dim], taps: Sequence[int], window: Window) -> Value:
    """Adds up the windows in x, which is [batch, channels * taps, positions], as an image."""
    count, positions = len(taps), window.positions(tuple(space), tuple(taps))
    channels = x.shape[1] // math.prod(taps)
    x = region.conform(x, (x.shape[0], channels * math.prod(taps), dims.product(positions)), "the columns")
    columns = build.reshape(x, (x.shape[0] * channels, *taps, *positions))
    padded = [size + before + after for size, (before, after) in zip(space, window.pads)]
    crops = [(0, 0), *((-before, -after) for before, after in window.pads)]
    if set(window.strides) == {1} and max(taps) <= _MAX_SHIFTED_TAPS:  # then each tap is a shifted image
        for axis, (size, dilation) in enumerate(zip(taps, window.dilations)):
            shifts = ((tap * dilation, (size - 1 - tap) * dilation) for tap in range(size))
            pads = ([*[(0, 0)] * count, shift, *[(0, 0)] * (count - 1 - axis)] for shift in shifts)
            columns = reduce(build.add, [build.pad(picked(columns, 1, tap), own) for tap, own in enumerate(pads)])
        return reshape_axis(pad_or_crop(columns, crops), 0, x.shape[0], channels)
    indices = tap_positions(window, taps, positions)
    sums = build.scatter(full([*padded, columns.shape[0]], 0, x.dtype), build.move_axis(columns, 0, -1), indices, "add")
    image = pad_or_crop(build.move_axis(sums, -1, 0), crops)
    return reshape_axis(image, 0, x.shape[0], channels)
