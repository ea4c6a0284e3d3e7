"""Convolution, and reductions over sliding windows."""

from collections.abc import Sequence

import numpy as np

from chervil.formats.building.common import flipped, full, merged, pad_or_crop, reshape_axis
from chervil.formats.building.reductions import prefix_scan
from chervil.formats.building.windows import transposed_conv
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.formats.stablehlo.operators.indexing import scattered
from chervil.formats.stablehlo.operators.matmul import promoted
from chervil.formats.stablehlo.operators.reductions import (
    accumulated,
    plain_reductions,
    reduce_last_axis,
    tree_reduce,
    with_initial_value,
)
from chervil.formats.stablehlo.operators.shapes import dilated, place_axes
from chervil.formats.stablehlo.program import HloBlock
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import Window


def _ones(call: HloCall, name: str, count: int) -> tuple[int, ...]:
    return tuple(call.get(name) or [1] * count)


def _pads(call: HloCall, count: int, given: Value | None = None) -> ops.Pads:
    if given is None:
        flat: list[Dim] = call.get("padding", np.zeros(2 * count, int)).ravel().tolist()
    else:
        flat = call.region.sizes(given, "the padding", signed=True)
    return tuple(zip(flat[::2], flat[1::2]))


def _positions(call: HloCall, sizes: Shape, taps: Sequence[Dim], window: Window) -> Shape:
    """Zero where a window is larger than its padded input, which is taken to be rare if the sizes are dynamic."""
    counts = window.positions(sizes, tuple(taps))
    for count in counts:
        if not isinstance(count, int) and not call.region.is_from_data(count):
            call.region.assume(1, count, "the number of windows")
    return tuple(max(count, 0) if isinstance(count, int) else count for count in counts)


def _padded(call: HloCall, x: Value, window: Window, fill: build.Operand = 0) -> tuple[Value, Window]:
    """So that the window, which covers the last axes, has no negative padding."""
    amounts = [amount for pair in window.pads for amount in pair]
    is_guessed = not call.region.sources.cautious and not call.region.is_from_data(*amounts)
    if all(dims.at_most(0, n) or (is_guessed and not dims.at_most(n, -1)) for n in amounts):
        for amount in amounts:
            call.region.assume(0, amount, "an amount of padding")
        return x, window
    x = pad_or_crop(x, [(0, 0)] * (x.rank - len(window.pads)) + list(window.pads), fill)
    return x, Window(window.strides, window.dilations, ((0, 0),) * len(window.pads))


@operator("convolution", "dynamic_conv")
def convolution(call: HloCall, x: Value, w: Value, padding: Value | None = None) -> Value:
    numbers, count = call["dimension_numbers"], x.rank - 2
    x, w = promoted(x, w, call.dtype)
    x_axes = numbers.input_batch_dimension, numbers.input_feature_dimension
    w_axes = numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension
    x = build.transpose(x, [*x_axes, *numbers.input_spatial_dimensions])
    w = build.transpose(w, [*w_axes, *numbers.kernel_spatial_dimensions])
    w = build.reshape(w, call.region.fixed(w.shape, "the shape of a convolution's weights"))
    w = flipped(w, *(axis for axis, is_reversed in enumerate(call.get("window_reversal", ()), 2) if is_reversed))
    groups = call["feature_group_count"]
    if (batches := call["batch_group_count"]) > 1:  # each part of the batch has its own outputs, as a group does
        x, groups = merged(build.move_axis(reshape_axis(x, 0, batches, x.shape[0] // batches), 0, 1), 1, 3), batches
    x = call.region.conform(x, (x.shape[0], w.shape[1] * groups, *x.shape[2:]), "the input")
    strides, dilations, gaps = (_ones(call, name, count) for name in ("window_strides", "rhs_dilation", "lhs_dilation"))
    window = Window(strides, dilations, _pads(call, count, padding))
    y = _convolved(call, x, w, window, gaps, groups, numbers.input_feature_dimension > count)
    places = [numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions]
    return build.cast(place_axes(y, places, y.rank), call.dtype)


def _convolved(
    call: HloCall, x: Value, w: Value, window: Window, gaps: Sequence[int], groups: int, last: bool
) -> Value:
    """With the channels first. If they were `last` in the program, the operator that is built keeps them there."""
    if not gaps:
        x, w = (build.reshape(y, (*y.shape, 1)) for y in (x, w))
        return reshape_axis(_convolved(call, x, w, Window((1,), (1,), ((0, 0),)), (1,), groups, False), 2)
    spread = dilated(x, (1, 1, *gaps))
    shape = (x.shape[0], w.shape[0], *_positions(call, spread.shape[2:], w.shape[2:], window))
    if 0 in (*shape, *x.shape, *w.shape):
        return full(shape, 0, x.dtype)
    if max(gaps) > 1 and max(window.strides) == 1:
        return _transposed(x, w, window, gaps, groups, shape)
    x, window = _padded(call, spread, window)
    if last:
        return build.move_axis(build.apply(ops.Conv(window, groups, True), build.move_axis(x, 1, -1), w), -1, 1)
    return build.apply(ops.Conv(window, groups), x, w)


def _transposed(x: Value, w: Value, window: Window, gaps: Sequence[int], groups: int, shape: Shape) -> Value:
    """A convolution of a dilated input, which spends nothing on the zeros."""
    starts = [(taps - 1) * step - pair[0] for taps, step, pair in zip(w.shape[2:], window.dilations, window.pads)]
    w = flipped(w, *range(2, w.rank))
    w = merged(build.move_axis(reshape_axis(w, 0, groups, w.shape[0] // groups), 2, 1), 0, 2)
    y = transposed_conv(x, w, Window(tuple(gaps), window.dilations, window.pads), groups)
    return pad_or_crop(y, [(-start, start + size - own) for start, size, own in zip([0, 0, *starts], shape, y.shape)])


def _taps(x: Value, taps: Sequence[Dim], window: Window, positions: Shape, fill: Value) -> Value:
    """[*positions, taps]: the elements of each window."""
    x, rank = pad_or_crop(x, window.pads, fill), x.rank
    indices = [
        build.add(
            build.mul(build.iota(positions[i], i, 2 * rank), window.strides[i]),
            build.mul(build.iota(taps[i], rank + i, 2 * rank), window.dilations[i]),
        )
        for i in range(rank)
    ]
    return merged(build.gather(x, indices) if rank else x, rank)


@operator("reduce_window")
def reduce_window(call: HloCall, *operands: Value) -> list[Value]:
    rank = operands[0].rank
    window = Window(_ones(call, "window_strides", rank), _ones(call, "window_dilations", rank), _pads(call, rank))
    taps, gaps = call["window_dimensions"], _ones(call, "base_dilations", rank)
    return _reduce_windows(call, call.operation.regions[0], operands, taps, window, gaps)


@operator("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(call: HloCall, *operands: Value) -> list[Value]:
    *data, taps, strides, gaps, dilations, padding = operands
    steps = [tuple(call.region.ints(x, "a window's strides and dilations")) for x in (strides, dilations, gaps)]
    window = Window(steps[0], steps[1], _pads(call, len(steps[0]), padding))
    body = call.scope.functions[call["called_computations"][0]].body
    return _reduce_windows(call, body, data, call.region.sizes(taps, "a window's sizes"), window, steps[2])


def _reduce_windows(
    call: HloCall, body: HloBlock, operands: Sequence[Value], taps: Sequence[Dim], window: Window, gaps: Sequence[int]
) -> list[Value]:
    half = len(operands) // 2
    inputs, initial = call.alike(operands[:half]), operands[half:]
    positions = _positions(call, dilated(inputs[0], gaps).shape, taps, window)
    if 0 in positions:
        return [full(positions, 0, like.dtype) for like in body.results]
    if not (functions := plain_reductions(body)):
        rows = [_taps(dilated(x, gaps, first), taps, window, positions, first) for x, first in zip(inputs, initial)]
        return reduce_last_axis(call, body, rows, initial)
    results = []
    for function, x, first, like in zip(functions, inputs, initial, body.results):
        x = accumulated(x, like)
        x = dilated(x, gaps, dtypes.identity_of(function, x.dtype))
        results.append(
            build.cast(with_initial_value(call, function, _pooled(call, function, x, taps, window), first), like.dtype)
        )
    return results


def _pooled(call: HloCall, function: ops.Reduction, x: Value, taps: Sequence[Dim], window: Window) -> Value:
    moving = [axis for axis in range(x.rank) if (taps[axis], window.pads[axis]) != (1, (0, 0))]
    if len(moving) == 1 and max(window.strides + window.dilations) == 1:  # JAX's running sums
        size, pads = x.shape[moving[0]], window.pads[moving[0]]
        if taps[moving[0]] == size and pads in ((size - 1, 0), (0, size - 1)):
            return prefix_scan(function, x, moving[0], exclusive=False, reverse=pads[0] == 0)
    x, window = _padded(call, x, window, dtypes.identity_of(function, x.dtype))
    return build.apply(ops.Pool(function, tuple(call.region.fixed(taps, "a window's sizes")), window), x)


@operator("select_and_scatter")
def select_and_scatter(call: HloCall, x: Value, source: Value, initial: Value) -> Value:
    """Padding is never selected."""
    (select, combine), taps, size = call.operation.regions, _ones(call, "window_dimensions", x.rank), x.type.size
    window = Window(_ones(call, "window_strides", x.rank), (1,) * x.rank, _pads(call, x.rank))
    positions = _positions(call, x.shape, taps, window)
    source = call.region.conform(source, positions, "the source")

    def better(pairs: list[Value]) -> list[Value]:
        a, a_place, b, b_place = pairs
        (keeps,) = call.lifted(select, [a, b])
        keeps = build.where(build.equal(a_place, size), build.constant(False, BOOL), keeps)
        keeps = build.elementwise("or", keeps, build.equal(b_place, size))
        return [build.where(keeps, a, b), build.where(keeps, a_place, b_place)]

    values = _taps(x, taps, window, positions, build.constant(0, x.dtype))
    places = _taps(build.reshape(build.iota(size), x.shape), taps, window, positions, build.scalar(size, INT64))
    _, chosen = tree_reduce(call, better, [values, places])
    (result,) = scattered(call, combine, [build.broadcast(initial, [size])], [merged(source, 0)], merged(chosen, 0))
    return build.reshape(result, x.shape)
