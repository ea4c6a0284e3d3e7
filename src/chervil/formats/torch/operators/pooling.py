"""Pooling, with fixed windows or adaptive ones. An input may lack its batch axis."""

import math
from collections.abc import Sequence
from functools import reduce

from chervil.formats.building import windows
from chervil.formats.building.common import merged, reshape_axis
from chervil.formats.building.indexing import take_along
from chervil.formats.building.reductions import arg_reduce
from chervil.formats.torch.operators.convolutions import Sizes, window_of
from chervil.formats.torch.registry import AtenCall, operator
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.build import add, div, mul, sub
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.ops import Window

_RANKS = (1, 2, 3)


def _rank(call: AtenCall) -> int:
    return int(call.op.partition("pool")[2][0])


def _pooled(function: ops.Reduction, x: Value, taps: Sequence[int], window: Window, counts: Sizes) -> Value:
    ones = (1,) * (x.rank - len(taps))
    whole = Window(ones + window.strides, ones + window.dilations, ((0, 0),) * len(ones) + window.pads)
    return windows.cropped(build.apply(ops.Pool(function, (*ones, *taps), whole), x), tuple(counts))


def _with_overhang(window: Window, ceil_mode: bool) -> Window:
    pads = tuple((a, b + (stride - 1) * ceil_mode) for (a, b), stride in zip(window.pads, window.strides))
    return Window(window.strides, window.dilations, pads)


def _spread(x: Value, axis: int, rank: int) -> Value:
    """A vector along one of the last `rank` axes."""
    return build.reshape(x, (*x.shape, *[1] * (rank - 1 - axis)))


def _max_with_indices(x: Value, places: Sequence[Value]) -> list[Value]:
    """`places` has for each axis the [position, tap] of every window, within the input."""
    rank = len(places)
    lined = [
        build.reshape(p, [p.shape[j // rank] if j % rank == i else 1 for j in range(2 * rank)])
        for i, p in enumerate(places)
    ]
    values = merged(build.gather(x, lined, x.rank - rank), x.rank)
    flat = reduce(lambda total, i: add(mul(total, x.shape[i - rank]), lined[i]), range(1, rank), lined[0])
    flat = build.broadcast(merged(flat, rank), values.shape)
    first = arg_reduce("max", values, x.rank, last=False)
    if dtypes.is_float(x.dtype):  # PyTorch takes the first maximum, but the last NaN
        first = build.where(
            build.is_nan(build.reduce("max", values, [x.rank])), arg_reduce("max", values, x.rank, True), first
        )
    return [reshape_axis(y, x.rank) for y in (build.reduce("max", values, [x.rank]), take_along(flat, first, x.rank))]


@operator(*(f"max_pool{rank}d{suffix}" for rank in _RANKS for suffix in ("", "_with_indices")))
def max_pool(
    call: AtenCall,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    rank = _rank(call)
    taps, counts = call.ints(kernel_size, rank, "the window"), call.shape[-rank:]
    window = window_of(call, rank, stride or kernel_size, padding, dilation)
    y = _pooled("max", x, taps, _with_overhang(window, ceil_mode), counts)
    if not call.wants(1):
        return [y]
    places = []
    for i, (size, step) in enumerate(zip(x.shape[-rank:], window.dilations)):
        start = sub(mul(build.iota(counts[i], 0, 2), window.strides[i]), window.pads[i][0])
        # A tap in the padding repeats the nearest one inside.
        low, high = div(add(build.maximum(sub(0, start), 0), step - 1), step), div(sub(size - 1, start), step)
        places.append(
            build.clamp(add(start, mul(build.clamp(build.iota(taps[i], 1, 2), low, high), step)), 0, size - 1)
        )
    return [y, _max_with_indices(x, places)[1]]


@operator(*(f"avg_pool{rank}d" for rank in _RANKS))
def avg_pool(
    call: AtenCall,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    rank = _rank(call)
    taps, counts = call.ints(kernel_size, rank, "the window"), call.shape[-rank:]
    window = window_of(call, rank, stride or kernel_size, padding, [1])
    sums = _pooled("add", call.lift(x), taps, _with_overhang(window, ceil_mode), counts)
    if divisor_override or (not ceil_mode and (count_include_pad or not any(padding))):
        return div(sums, divisor_override or math.prod(taps))
    cells = []
    for i, (size, (amount, _)) in enumerate(zip(x.shape[-rank:], window.pads)):
        start, margin = sub(mul(build.iota(counts[i]), window.strides[i]), amount), amount * count_include_pad
        cells.append(
            _spread(sub(build.minimum(add(start, taps[i]), size + margin), build.maximum(start, -margin)), i, rank)
        )
    return div(sums, call.lift(reduce(mul, cells)))


def _adaptive_windows(size: Dim, count: Dim) -> tuple[Value, Value]:
    """The [position, tap] of each window, whose last place repeats to fill its row, and each window's length."""
    position = build.iota(count, 0, 2)
    start, end = div(mul(position, size), count), div(add(mul(add(position, 1), size), count - 1), count)
    taps = dims.ceildiv(size, count) + (size % count != 0)
    return build.minimum(add(start, build.iota(taps, 1, 2)), sub(end, 1)), sub(end, start)


@operator(*(f"adaptive_avg_pool{rank}d" for rank in _RANKS), "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(call: AtenCall, x: Value, output_size: Sizes) -> Value:
    rank, x = _rank(call), call.lift(x)
    counts, first = call.shape[-rank:], x.rank - rank
    x = build.mean(x, [first + i for i, count in enumerate(counts) if count == 1])
    ratios = [
        size // count if count != 0 and size % count == 0 else None for size, count in zip(x.shape[first:], counts)
    ]
    taps = tuple(ratio if isinstance(ratio, int) and ratio else 1 for ratio in ratios)
    if (area := math.prod(taps)) > 1:
        even = [size // tap for size, tap in zip(x.shape[first:], taps)]
        x = div(_pooled("add", x, taps, Window(taps, (1,) * rank, ((0, 0),) * rank), even), area)
    for axis, count in enumerate(counts, first):
        if x.shape[axis] != count:
            places, lengths = _adaptive_windows(x.shape[axis], count)
            is_inside = _spread(build.less(build.iota(places.shape[1], 1, 2), lengths), axis, x.rank)
            sums = build.reduce("add", build.where(is_inside, build.gather(x, [places], axis), 0), [axis + 1])
            x = reshape_axis(div(sums, call.lift(_spread(lengths, axis, x.rank))), axis + 1)
    return x


@operator(*(f"adaptive_max_pool{rank}d" for rank in _RANKS))
def adaptive_max_pool(call: AtenCall, x: Value, output_size: Sizes) -> list[Value]:
    rank = _rank(call)
    return _max_with_indices(x, [_adaptive_windows(*pair)[0] for pair in zip(x.shape[-rank:], call.shape[-rank:])])
