"""Loop shapes that the schedules share. Generators yield once for each variant of a loop's body."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import DType
from chervil.lower.codegen import functions
from chervil.lower.codegen.builder import Builder, Reg, both
from chervil.lower.size_estimates import estimate

_MAX_CHAIN_LENGTH = 512  # rounding errors grow with the number of additions into one sum
UNROLLED = 4


@contextmanager
def block(b: Builder, number: Dim, size: Dim, extent: Dim) -> Iterator[Dim]:
    """A loop over block `number`, when 0 to `extent` is split into blocks of `size`."""
    start = number * size
    with b.loop(start, start + 1 if size == 1 else dims.minimum(start + size, extent), extent) as position:
        yield position


def each(b: Builder, extent: Dim) -> Iterator[Dim]:
    """0 to `extent`; unrolled when that is short."""
    if isinstance(extent, int) and extent <= UNROLLED:
        yield from range(extent)
    else:
        with b.loop(0, extent) as position:
            yield position


def unrolled(b: Builder, extent: Dim, factor: int = UNROLLED) -> Iterator[Dim]:
    """0 to `extent`, `factor` at a time."""
    if (whole := extent // factor) != 0:
        with b.loop(0, whole) as group:
            yield from (b.alias(group * factor + part, extent) for part in range(factor))
    for rest in each(b, extent - whole * factor):
        yield b.alias(whole * factor + rest, extent)


def nest(b: Builder, shape: Shape, factor: int = UNROLLED) -> Iterator[tuple[int, list[Dim]]]:
    """Each index of `shape`, with the last axis unrolled. The number counts the copies of the body."""
    if len(shape) == 1:
        yield from enumerate([position] for position in unrolled(b, shape[0], factor))
    else:
        with b.loop(0, shape[0]) as position:
            yield from ((copy, [position, *rest]) for copy, rest in nest(b, shape[1:], factor))


def vectors(b: Builder, extent: Dim, first: Dim = 0, count: Dim | None = None) -> Iterator[tuple[Dim, Reg | None]]:
    """The index and mask of `count` vectors along an axis, from vector `first`."""
    whole = extent // b.lanes
    stop = whole if count is None else dims.minimum(first + count, whole)
    if whole != 0:
        with b.loop(first, stop, whole) as number:
            yield b.alias(number * b.lanes + b.lane, extent), None
    if (rest := extent - whole * b.lanes) != 0:
        mine = None if count is None else b.holds((whole + 1, first + count))
        with b.when(both(b.holds((1, rest)), mine)):
            yield b.alias(whole * b.lanes + b.lane, extent), b.holds((b.lane + 1, rest))


def reduce_axis(b: Builder, function: str, dtype: DType, extent: Dim, read: Callable[[Dim], Reg], lanes: int) -> Reg:
    """Reduce what `read` gives for each position, lane by lane."""
    return reduce_together(b, function, dtype, extent, [read], lanes)[0]


def reduce_together(
    b: Builder, function: str, dtype: DType, extent: Dim, reads: Sequence[Callable[[Dim], Reg]], lanes: int
) -> list[Reg]:
    """Several reductions in one pass over the positions."""
    start = b.constant(dtypes.identity_of(function, dtype), dtype, lanes)
    totals = [b.variable(start) for _ in reads]
    if function == "add" and dtypes.is_float(dtype) and not dims.at_most(extent, _MAX_CHAIN_LENGTH):
        with b.loop(0, dims.ceildiv(extent, _MAX_CHAIN_LENGTH)) as number:
            parts = [b.variable(start) for _ in reads]
            with block(b, number, _MAX_CHAIN_LENGTH, extent) as position:
                for part, read in zip(parts, reads):
                    part.set(part.get() + read(position))
            for total, part in zip(totals, parts):
                total.set(total.get() + part.get())
    elif b.unrolls_short_reductions and isinstance(extent, int) and 0 < extent <= UNROLLED:
        return [reduce(partial(functions.elementwise, function), map(read, range(extent)), start) for read in reads]
    else:
        with b.loop(0, extent) as position:
            for total, read in zip(totals, reads):
                total.set(functions.elementwise(function, total.get(), read(position)))
    return [total.get() for total in totals]


def reduce_row(b: Builder, function: str, dtype: DType, extent: Dim, read: Callable[[Dim, Reg | None], Reg]) -> Reg:
    """Reduce an axis to a scalar, a vector at a time."""
    identity = b.constant(dtypes.identity_of(function, dtype), dtype, b.lanes)
    width = UNROLLED if estimate(extent) >= 4 * UNROLLED * b.lanes else 1  # hides the latency of the sum
    groups = extent // (width * b.lanes)

    def read_group(number: Dim) -> Reg:
        starts = ((number * width + part) * b.lanes for part in range(width))
        return tree(function, [read(b.alias(start + b.lane, extent), None) for start in starts])

    total = b.variable(identity if groups == 0 else reduce_axis(b, function, dtype, groups, read_group, b.lanes))
    if (done := groups * width) * b.lanes != extent:
        with b.loop(done, dims.ceildiv(extent, b.lanes)) as number:
            mask = b.holds((number * b.lanes + b.lane + 1, extent))
            element = read(b.alias(number * b.lanes + b.lane, extent), mask)
            element = element if mask is None else mask.select(element, identity)
            total.set(functions.elementwise(function, total.get(), element))
    return functions.across_lanes(function, total.get())


def tree(function: str, parts: Sequence[Reg]) -> Reg:
    half = len(parts) // 2
    if not half:
        return parts[0]
    return functions.elementwise(function, tree(function, parts[:half]), tree(function, parts[half:]))
