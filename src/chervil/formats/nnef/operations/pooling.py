"""Pooling and its reverse, resampling, and normalisation over a window."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.common import full, repeated, reshape_axis
from chervil.formats.building.interpolation import interpolate, tap_weights, taps_around
from chervil.formats.building.reductions import arg_reduce
from chervil.formats.building.windows import transposed_conv
from chervil.formats.nnef.operations.reductions import normalize_by
from chervil.formats.nnef.operations.shapes import pad_with_border
from chervil.formats.nnef.operations.windows import grows_only, reverse_window, unpadded, window_of, without_padding
from chervil.formats.nnef.registry import OPERATIONS, PLAIN, Ints, Sizes, Sliding, operation
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Shape
from chervil.ir.graph import Value
from chervil.ir.ops import Window, expect


def _pooled(function: ops.Reduction, x: Value, size: Ints, border: str, window: Window) -> Value:
    is_neutral = border == "ignore" or (border, function) == ("constant", "add")
    if not is_neutral or not grows_only(window):
        fill = dtypes.identity_of(function, x.dtype) if is_neutral else 0
        x, window = pad_with_border(x, window.pads, border, fill), unpadded(window)
    return build.apply(ops.Pool(function, tuple(size), window), x)


def _ones(x: Value, size: Ints, window: Window) -> Value:
    """Shaped like `x` on the axes that the window moves along."""
    moves = zip(x.shape, size, window.strides, window.pads)
    return full([1 if (taps, step, pads) == (1, 1, (0, 0)) else own for own, taps, step, pads in moves], 1, x.dtype)


def _averaged(x: Value, size: Ints, border: str, window: Window) -> Value:
    is_cut = border == "ignore" and window != unpadded(window)
    count = _pooled("add", _ones(x, size, window), size, border, window) if is_cut else math.prod(size)
    return build.div(_pooled("add", x, size, border, window), count)


def _tap_indices(positions: Shape, size: Ints, window: Window, taps: Value) -> list[Value]:
    """On each axis of the padded tensor, where these taps lie. They count row by row through each window."""
    limits.check_nodes(math.prod(size))
    offsets = np.indices(size).reshape(len(size), -1) * np.reshape(window.dilations, (-1, 1))
    starts = (
        build.mul(build.iota(n, axis, taps.rank), step) for axis, (n, step) in enumerate(zip(positions, window.strides))
    )
    return [build.add(start, build.gather(build.constant(row), [taps])) for start, row in zip(starts, offsets)]


def _argmax_pool(x: Value, size: Ints, border: str, window: Window) -> Value:
    every_tap = build.iota(math.prod(size), x.rank, x.rank + 1)
    padded = pad_with_border(x, window.pads, border, -math.inf if border == "ignore" else 0)
    windows = build.gather(padded, _tap_indices(window.positions(x.shape, tuple(size)), size, window, every_tap))
    return reshape_axis(arg_reduce("max", windows, x.rank, last=False), x.rank)


def _register_pool(name: str, function: Callable[[Value, Ints, str, Window], Any]) -> None:
    def apply(input: Value, size: Ints, sliding: Sliding = PLAIN) -> Any:
        return function(input, size, sliding.border, window_of(input.shape, size, sliding))

    OPERATIONS.add(apply, name)


_register_pool("max_pool", lambda *arguments: _pooled("max", *arguments))
_register_pool("avg_pool", _averaged)
_register_pool("rms_pool", lambda x, *arguments: build.sqrt(_averaged(build.mul(x, x), *arguments)))
_register_pool("argmax_pool", _argmax_pool)
_register_pool("max_pool_with_index", lambda *arguments: (_pooled("max", *arguments), _argmax_pool(*arguments)))


@operation
def box(input: Value, size: Ints, sliding: Sliding = PLAIN, normalize: bool = False) -> Value:
    window, border = window_of(input.shape, size, sliding), sliding.border
    return _averaged(input, size, border, window) if normalize else _pooled("add", input, size, border, window)


def _transposed_box(x: Value, size: Ints, window: Window, sizes: Shape) -> Value:
    """Each element is added to all of its window, an axis at a time."""
    for axis, (taps, step, dilation) in enumerate(zip(size, window.strides, window.dilations)):
        if (taps, step) != (1, 1):
            moved = build.move_axis(x, axis, -1)
            rows = build.reshape(moved, (dims.product(moved.shape[:-1]), 1, moved.shape[-1]))
            rows = transposed_conv(rows, full((1, 1, taps), 1, x.dtype), Window((step,), (dilation,), ((0, 0),)), 1)
            x = build.move_axis(build.reshape(rows, (*moved.shape[:-1], rows.shape[2])), -1, axis)
    return without_padding(x, window, sizes)


@operation
def debox(
    input: Value, size: Ints, sliding: Sliding = PLAIN, output_shape: Sizes = (), normalize: bool = False
) -> Value:
    window, sizes = reverse_window(input.shape, size, sliding, output_shape)
    sums = _transposed_box(input, size, window, sizes)
    if normalize and sliding.border == "ignore":
        return build.div(sums, _transposed_box(full(input.shape, 1, input.dtype), size, window, sizes))
    return build.div(sums, math.prod(size)) if normalize else sums


@operation
def sample(input: Value, index: Value, size: Ints, sliding: Sliding = PLAIN) -> Value:
    window = window_of(input.shape, size, sliding)
    positions = window.positions(input.shape, tuple(size))
    expect(index.shape == positions, f"the index is {index.type}, but must have shape {list(positions)}")
    return build.gather(
        pad_with_border(input, window.pads, sliding.border), _tap_indices(positions, size, window, index)
    )


@operation
def desample(input: Value, index: Value, size: Ints, sliding: Sliding = PLAIN, output_shape: Sizes = ()) -> Value:
    expect(index.shape == input.shape, f"the index {index.type} does not fit {input.type}")
    window, sizes = reverse_window(input.shape, size, sliding, output_shape)
    zeros = full([own + before + after for own, (before, after) in zip(sizes, window.pads)], 0, input.dtype)
    return without_padding(
        build.scatter(zeros, input, _tap_indices(input.shape, size, window, index), "add"), window, sizes
    )


def _factors(x: Value, factor: Ints) -> Sequence[int]:
    expect(len(factor) == x.rank - 2 and min(factor, default=1) > 0, f"the factors {list(factor)} do not fit {x.type}")
    return (1, 1, *factor)


@operation
def nearest_downsample(input: Value, factor: Ints) -> Value:
    for axis, step in enumerate(_factors(input, factor)):
        input = build.slice_axis(input, axis, 0, dims.ceildiv(input.shape[axis], step), step)
    return input


@operation
def area_downsample(input: Value, factor: Ints) -> Value:
    size = _factors(input, factor)
    return box(input, size, Sliding(padding=[(0, 0)] * input.rank, stride=size), normalize=True)


@operation
def nearest_upsample(input: Value, factor: Ints) -> Value:
    for axis, times in enumerate(_factors(input, factor)):
        input = repeated(input, axis, times)
    return input


@operation
def multilinear_upsample(input: Value, factor: Ints, method: str = "symmetric", border: str = "replicate") -> Value:
    if method not in ("symmetric", "asymmetric", "aligned"):
        raise ModelError(f"there is no method {method!r}")
    for axis, times in enumerate(_factors(input, factor)):
        if times > 1:
            size = input.shape[axis]
            source = build.cast(build.iota(size * times), dtypes.FLOAT32)
            if method == "aligned":
                source = build.div(build.mul(source, size - 1), size * times - 1)
            else:
                source = build.div(build.sub(source, (times - 1) / 2 if method == "symmetric" else 0), times)
            places, distances = taps_around(source, 1)
            padded = pad_with_border(input, [(1, 1) if i == axis else (0, 0) for i in range(input.rank)], border)
            input = interpolate(padded, axis, build.add(places, 1), tap_weights(distances, None))
    return input


@operation
def local_response_normalization(
    input: Value, size: Ints, alpha: float = 1.0, beta: float = 0.5, bias: float = 1.0
) -> Value:
    base = build.add(build.mul(box(build.mul(input, input), size, normalize=True), alpha), bias)
    return build.div(input, build.elementwise("pow", base, beta))


@operation
def local_mean_normalization(input: Value, size: Ints) -> Value:
    return build.sub(input, box(input, size, normalize=True))


@operation
def local_variance_normalization(input: Value, size: Ints, bias: float = 0.0, epsilon: float = 0.0) -> Value:
    return normalize_by(input, build.sqrt(box(build.mul(input, input), size, normalize=True)), bias, epsilon)


@operation
def local_contrast_normalization(input: Value, size: Ints, bias: float = 0.0, epsilon: float = 0.0) -> Value:
    return local_variance_normalization(local_mean_normalization(input, size), size, bias, epsilon)
