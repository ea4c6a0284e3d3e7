"""The positions at which a store runs, as a box of axes, and its elements as a block of a tensor."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, permutations

from chervil.formats.cuda.lifting.ranges import IndexRanges, NotLifted, axes_of, extent_of, quotients
from chervil.frozen import frozen
from chervil.ir import dims
from chervil.ir.dims import Dim, Expr, Shape, Symbol

_MAX_CHANGES = 32


class Box:
    """`substitution` gives each axis of the threads and the loops in terms of the box's own."""

    def __init__(self, positions: Sequence[Dim], ranges: IndexRanges) -> None:
        self.axes = axes_of(*positions)
        self.substitution: dict[Symbol, Dim] = {x: x for x in self.axes}
        self.is_empty = False
        self._ranges = ranges

    def __call__(self, index: Dim) -> Dim:
        return dims.substitute(index, self.substitution)

    def fit(self, slacks: Sequence[Dim], indices: Sequence[Dim], merges: bool) -> None:
        """Shrink to the bounds (slack >= 0), as far as a box can, and split the axes that the indices divide."""
        for _ in range(_MAX_CHANGES):
            open_slacks = [slack for slack in map(self, slacks) if not dims.at_most(0, slack)]
            self.is_empty |= any(dims.at_most(slack, -1) for slack in open_slacks)
            if self.is_empty or not (
                (merges and any(map(self._merge, open_slacks)))
                or any(map(self._narrow, open_slacks))
                or any(self._split(*call.args) for index in indices for call in quotients(self(index)))
            ):
                return

    def order(self, index: Dim) -> None:
        """Turn and sort the axes so that the index rises through the box in row-major order."""
        for axis in list(self.axes):
            if (stride := dims.stride_of(self(index), axis)) is None or axes_of(stride):
                raise NotLifted("it stores at an index that is not affine")
            if self._ranges.sample(stride) < 0:
                self._change({axis: extent_of(axis) - 1 - axis})
        strides = {axis: dims.stride_of(self(index), axis) or 0 for axis in self.axes}
        self.axes.sort(key=lambda axis: -self._ranges.sample(strides[axis]))
        span: Dim = 0
        for axis in reversed(self.axes):
            if not self._ranges.at_most(span + 1, strides[axis]):
                raise NotLifted("several threads or steps store to one element")
            span += strides[axis] * (extent_of(axis) - 1)

    def _change(self, new: Mapping[Symbol, Dim]) -> None:
        self.substitution = {axis: dims.substitute(index, new) for axis, index in self.substitution.items()}
        self.axes = list(dict.fromkeys(y for x in self.axes for y in axes_of(new.get(x, x))))

    def _merge(self, slack: Dim) -> bool:
        """Makes one axis of two such as a thread's and its block's, so that a bound on both is a bound on one."""
        for inner, outer in permutations(axes_of(slack), 2):
            stride, size = dims.stride_of(slack, inner), extent_of(inner)
            if stride is not None and dims.stride_of(slack, outer) == stride * size:
                merged = self._ranges.axis(size * extent_of(outer))
                self._change({inner: merged % size, outer: merged // size})
                return True
        return False

    def _narrow(self, slack: Dim) -> bool:
        if len(axes := axes_of(slack)) != 1 or not isinstance(stride := dims.stride_of(slack, axes[0]), int):
            return False
        rest, extent = slack - stride * axes[0], extent_of(axes[0])
        start = -(rest // stride) if stride > 0 else 0
        stop = extent if stride > 0 else rest // -stride + 1
        if (start, stop) == (0, extent) or not (self._ranges.at_most(0, start) and self._ranges.at_most(stop, extent)):
            return False
        if not self._ranges.at_most(start + 1, stop):
            return False
        self._change({axes[0]: start + self._ranges.axis(stop - start)})
        return True

    def _split(self, index: Dim, divisor: Dim) -> bool:
        if not isinstance(index, Symbol) or index not in self.axes or axes_of(divisor):
            return False
        if (count := extent_of(index) // divisor) * divisor != extent_of(index):
            return False
        self._change({index: self._ranges.axis(count) * divisor + self._ranges.axis(divisor)})
        return True


@frozen
class SubTensor:
    """The part of a tensor, reshaped to `whole`, that begins at `starts`. It may have a last axis of size 1."""

    axes: tuple[Symbol, ...]
    whole: Shape
    starts: Shape

    @property
    def shape(self) -> Shape:
        return (*map(extent_of, self.axes), 1)[: len(self.whole)]


def block_of(index: Dim, size: Dim, ranges: IndexRanges) -> SubTensor | None:
    """The elements at an index, if they are a block that lies inside a tensor of this size."""
    found = {axis: dims.stride_of(index, axis) for axis in axes_of(index)}
    strides = {axis: x for axis, x in found.items() if x is not None and not axes_of(x) and ranges.at_most(1, x)}
    if len(set(strides.values())) < len(found):
        return None
    axes = sorted(strides, key=lambda axis: -ranges.sample(strides[axis]))
    steps = list(dict.fromkeys([*(strides[axis] for axis in axes), 1]))
    whole = tuple(outer // inner for outer, inner in pairwise([size, *steps]))
    if any(count * inner != outer for count, (outer, inner) in zip(whole, pairwise([size, *steps]))):
        return None
    rest, starts = dims.substitute(index, dict.fromkeys(axes, 0)), []
    for step in steps:
        start = rest // step
        if isinstance(step, Expr) and quotients(start):  # as in (width + 1) // width, which is 1 but for the narrowest
            start = ranges.sample(start)
        starts.append(start)
        rest -= start * step
    block = SubTensor(tuple(axes), whole, tuple(starts))
    fits = (ranges.at_most(0, at) and ranges.at_most(at + n, size) for at, n, size in zip(starts, block.shape, whole))
    return block if all(fits) else None
