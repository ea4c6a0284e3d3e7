"""Reshapes, slices, ranges and padding whose sizes may be symbols, or come from data."""

from collections import Counter
from collections.abc import Sequence

from chervil.formats.building.common import axis_of, expect_rank, widen
from chervil.formats.building.region import MAX_SIGNED_SIZE, Region
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.build import absolute, clamp
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT64, INT64
from chervil.ir.graph import Value, current_origin, describe_origin
from chervil.ir.ops import expect

# Exporters write "to the end" as this or more.
_LARGE_BOUND = 10**9
# Up to this many sizes from data, a squeeze has a case for each subset, in which the other sizes stay known.
_MAX_SQUEEZED = 2


def arange(region: Region, *operands: Value) -> Value:
    """The range for (start, limit, step)."""
    start, limit, delta = (build.reshape(widen(x), ()) for x in operands)
    step = region.folder.static(delta)
    expect(step is None or step != 0, "the step of a range cannot be 0")
    if dtypes.is_float(start.dtype):
        first, last, stride = (build.cast(x, FLOAT64) for x in (start, limit, delta))
        steps = build.div(build.sub(last, first), stride)
        count = build.maximum(build.cast(build.elementwise("ceil", steps), INT64), 0)
    else:
        first, last, stride = (build.cast(x, INT64) for x in (start, limit, delta))
        span = build.maximum(build.where(build.less(stride, 0), build.sub(first, last), build.sub(last, first)), 0)
        count = build.div(build.add(span, build.sub(absolute(stride), 1)), absolute(stride))
    positions = build.cast(build.iota(region.size(count, "the length of a range")), start.dtype)
    return build.cast(build.add(build.mul(positions, delta), start), operands[0].dtype)


def reshaped(region: Region, x: Value, shape: Value, copies: bool = False) -> Value:
    """One size may be -1. With `copies`, a 0 keeps the size of its axis."""
    expect_rank(shape, 1, 1)
    shape = build.reshape(shape, region.fixed(shape.shape, "the rank of a reshape"))
    if region.folder.symbolic(shape) is None:
        shape = _resolved_in_a_run(region, x, shape, copies)
        copies = False
    sizes = region.sizes(shape, "the shape", signed=region.folder.symbolic(shape) is not None)
    for axis, size in enumerate(sizes[: x.rank] if copies else ()):
        if size == 0:
            sizes[axis] = x.shape[axis]
        elif size != x.shape[axis] and dims.bounds(size)[0] <= 0 <= dims.bounds(size)[1]:
            others = sizes[:axis] + sizes[axis + 1 :]
            if dims.product(sizes) == x.type.size and all(dims.at_most(1, other) for other in others):
                continue  # were it 0, the input would be empty, and only copying a 0 could be right
            if region.is_from_data(size):
                sizes[axis] = dims.select(dims.equal(size, 0), x.shape[axis], size)
            else:
                region.assume(1, size, "a size in a reshape")
    for size in sizes:
        if not isinstance(size, int) and not region.is_from_data(size):
            region.assume(0, size, "a size in a reshape")
    expect(sizes.count(-1) <= 1, f"the shape {sizes} has more than one -1")
    # Cancel the sizes that stay, so that -1 has a meaning beside a 0 too.
    old, new = Counter(x.shape), Counter(size for size in sizes if size != -1)
    inferred = dims.floordiv(dims.product((old - new).elements()), dims.product((new - old).elements()))
    return build.reshape(x, [inferred if size == -1 else size for size in sizes])


def _resolved_in_a_run(region: Region, x: Value, shape: Value, copies: bool) -> Value:
    """A shape from data, with its 0 and -1 replaced. Entries that are known and positive still fold."""
    (rank,) = region.fixed(shape.shape, "the rank of a reshape")
    if copies:
        shape = build.where(build.equal(shape, 0), build.sizes((x.shape + (0,) * rank)[:rank]), shape)
    inferred = build.div(x.type.size, absolute(build.reduce("mul", shape, [0])))
    return build.where(build.equal(shape, -1), inferred, shape)


def squeezed(region: Region, x: Value, axes: Sequence[int]) -> Value:
    """Without axes, every one of size 1 goes."""
    chosen = {axis_of(axis, x.rank) for axis in axes}
    for axis in chosen:
        region.require(x.shape[axis], "equals", 1, "a squeezed size")
    if not chosen:
        chosen = {axis for axis, size in enumerate(x.shape) if size == 1}
        is_one = {size: dims.equal(size, 1) for size in x.shape if size != 1}
        varying = [n for n in is_one if region.is_from_data(is_one[n]) and not region.sources.assumes_ranks]
        for size in (size for size in is_one if size not in varying):
            region.guess(is_one[size], False, "no size from data is 1, as that would change the rank")
        if varying:
            region.sources.squeezes[describe_origin(current_origin())] = None
        if len(varying) > _MAX_SQUEEZED:
            return _without_ones(region, x)
        if varying:
            bits = dims.total(is_one[size] * 2**i for i, size in enumerate(varying))
            ones = region.choose(bits, range(2 ** len(varying)), "which sizes are 1")
            chosen |= {axis for axis, n in enumerate(x.shape) if n in varying and ones >> varying.index(n) & 1}
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


def _without_ones(region: Region, x: Value) -> Value:
    """Built once for each rank, and not for each set of axes."""
    kept = [1 - dims.equal(size, 1) for size in x.shape]
    min_rank, max_rank = kept.count(1), x.rank - kept.count(0)
    rank = region.choose(dims.total(kept), range(min_rank, max_rank + 1), "the number of sizes that are not 1")
    places = [dims.total(kept[:axis]) for axis in range(x.rank)]

    def size_at(place: int) -> Dim:
        # An axis of size 1 adds nothing, whatever its place.
        return 1 + dims.total((size - 1) * dims.equal(own, place) for size, own in zip(x.shape, places))

    return build.reshape(x, [n if isinstance(n := size_at(i), int) else region.named(n) for i in range(rank)])


def tiled(region: Region, x: Value, repeats: Value) -> Value:
    counts = region.sizes(region.conform(repeats, [x.rank], "repeats"), "repeats")
    spread = build.reshape(x, [n for size in x.shape for n in (1, size)])
    copies = build.broadcast(spread, [n for pair in zip(counts, x.shape) for n in pair])
    return build.reshape(copies, [count * size for count, size in zip(counts, x.shape)])


def sliced(region: Region, x: Value, axis: int, first: Dim, last: Dim, step: int) -> Value:
    """x[first:last:step] along an axis. Negative bounds count from the end, and those outside are clamped."""
    expect(step, "a slice's step cannot be 0")
    size, step = x.shape[axis], max(-MAX_SIGNED_SIZE, min(step, MAX_SIGNED_SIZE))
    start, end = _position(region, first, size), _position(region, last, size)
    if step > 0:
        # min(end, size) - max(start, 0), written so that equal lengths get equal dims.
        span = _minimum(region, end - start, end, size - start, size)
        start = _non_negative(region, start)
    else:
        start = size - 1 if first == -1 else _minimum(region, _non_negative(region, start), size - 1)
        span = _minimum(region, start - end, start + 1)
    return build.slice_axis(x, axis, start, dims.ceildiv(_non_negative(region, span), abs(step)), step)


def _position(region: Region, bound: Dim, size: Dim) -> Dim:
    """A slice's bound, counted from the start."""
    if isinstance(bound, int) and abs(bound) >= _LARGE_BOUND and not dims.at_most(abs(bound), size):
        if abs(bound) < MAX_SIGNED_SIZE:
            region.assume(size, abs(bound) - 1, "a size beside a slice's bound")
        return size if bound > 0 else -1
    return from_start(region, bound, size)


def from_start(region: Region, index: Dim, size: Dim) -> Dim:
    """A negative index counts from the end."""
    if region.usually(0, index):
        return index
    return index + size * (1 if region.usually(index, -1) else dims.less(index, 0))


def _minimum(region: Region, *sizes: Dim) -> Dim:
    kept: list[Dim] = []
    proven = dims.minimum(*sizes)
    for size in proven.args if isinstance(proven, dims.Call) and proven.function == "min" else [proven]:
        if not any(region.usually(other, size) for other in kept):
            kept = [other for other in kept if not region.usually(size, other)] + [size]
    return dims.minimum(*kept)


def _non_negative(region: Region, size: Dim) -> Dim:
    return size if region.usually(0, size) else dims.maximum(size, 0)


def pad_with_mode(x: Value, pairs: Sequence[tuple[Dim, Dim]], mode: str) -> Value:
    """Padded with its own elements, by a mode of `numpy.pad`: "edge", "wrap", "symmetric" or "reflect"."""
    for axis, (before, after) in enumerate(pairs):
        total = x.shape[axis] + before + after
        size = x.shape[axis] + dims.minimum(before, 0) + dims.minimum(after, 0)
        x = build.slice_axis(x, axis, dims.maximum(-before, 0), size)
        if total != size:
            index = build.sub(build.iota(total), dims.maximum(before, 0))
            if mode == "edge":
                index = clamp(index, 0, size - 1)
            elif mode == "wrap":
                index = build.elementwise("rem", index, size)
            elif mode == "symmetric":
                index = build.elementwise("rem", build.maximum(index, build.sub(-1, index)), 2 * size)
                index = build.minimum(index, build.sub(2 * size - 1, index))
            else:
                index = build.elementwise("rem", absolute(index), 2 * (size - 1))
                index = build.minimum(index, build.sub(2 * (size - 1), index))
            x = build.apply(ops.Gather(axis), x, index)
    return x
