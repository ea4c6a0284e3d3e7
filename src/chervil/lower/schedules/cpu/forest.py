"""Tree ensembles, with no branch that depends on a row. A task takes a block of rows through all the trees."""

from collections.abc import Iterator, Sequence
from functools import reduce

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.forest import COLUMN, LEFT, RIGHT, THRESHOLD, TREES_AT_ONCE, Forest
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.size_estimates import estimate

_VECTORS = 4  # of rows, which hide each other's latency
_MAX_BRANCHES_PER_LANE = 6  # of a tree on average. With more, following one path is less work than testing them all.
_WALKED_ROWS = 256  # that share the trees' top levels in the cache


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    op, (keys, _, trees, _) = context.anchor_op(Forest), context.anchor.inputs
    lanes, (groups, width, rows) = context.target.lanes(keys.dtype), context.anchor.output.shape
    sweeps = op.branches <= _MAX_BRANCHES_PER_LANE * lanes * estimate(dims.product(trees.shape[:2]))
    size = _VECTORS * lanes if sweeps else _WALKED_ROWS
    block = _Block(context, lanes, size)
    e, b = block.e, block.e.builder
    with b.loop(0, groups) as group:
        with b.loop(0, width * size // lanes) as n:
            identity = b.constant(dtypes.identity_of(op.function, block.totals.dtype), block.totals.dtype)
            b.store(block.totals, block.start + n * lanes + b.lane, identity)
        if sweeps:
            with b.when(b.holds((block.first + size, rows))):
                block.sweep(group)
        with b.when(b.holds((rows + 1, block.first + size)) if sweeps else None):
            block.walk(group)
        with b.loop(0, width) as column, loops.block(b, block.number, size, rows) as row:
            e.finish([group, column, row], b.load(block.totals, block.total(column, row)))
    yield Scheduled(e, dims.ceildiv(rows, size))


class _Block:
    def __init__(self, context: CpuContext, lanes: int, size: int) -> None:
        self.e, self._size, self._function = context.elements(lanes), size, context.anchor_op(Forest).function
        self._b, (self._keys, self._nodes, self._trees, self._leaves) = self.e.builder, context.anchor.inputs
        self._width, self._rows = context.anchor.output.shape[1:]
        (self.number,) = self._b.task(blocks := dims.ceildiv(self._rows, size))
        self.first, self.start = self.number * size, self.number * size * self._width
        self.totals = self.e.scratch("totals", self._leaves.dtype, blocks * size * self._width)

    def total(self, column: Dim, row: Dim) -> Dim:
        return self.start + column * self._size + row - self.first

    def sweep(self, group: Dim) -> None:
        """With a row in each lane, visits every branch of a tree, and moves the rows that are at it. No gathers."""
        e, b = self.e, self._b
        rows = [b.alias(self.first + n * b.lanes + b.lane, self._rows) for n in range(_VECTORS)]
        with b.loop(0, self._trees.shape[1]) as tree:
            root, end = (e.at(self._trees, [group, tree, n]) for n in (0, 1))
            places = [b.variable(root, b.lanes) for _ in rows]
            with b.loop(self._index(root), self._index(end), self._nodes.shape[0]) as node:
                column, threshold, left, right = (
                    e.at(self._nodes, [node, x]) for x in (COLUMN, THRESHOLD, LEFT, RIGHT)
                )
                for row, place in zip(rows, places):
                    goes_right = e.at(self._keys, [self._index(column), row]) > threshold
                    child, at = goes_right.select(right, left), place.get()
                    place.set(at.equals(b.index(node).cast(at.dtype)).select(child, at))
            self._add([(row, [place.get()]) for row, place in zip(rows, places)])

    def walk(self, group: Dim) -> None:
        """Follows one row down several trees at once, so that their loads overlap."""
        e, b = self.e, self._b
        with b.loop(0, self._trees.shape[1] // TREES_AT_ONCE) as step:
            trees = [[group, step * TREES_AT_ONCE + n] for n in range(TREES_AT_ONCE)]
            with loops.block(b, self.number, self._size, self._rows) as row:
                places = [b.variable(e.at(self._trees, [*tree, 0]).cast(b.index_type)) for tree in trees]

                def descend() -> Reg:
                    for place in places:
                        node = b.bind(place.get())
                        key = e.at(self._keys, [self._index(e.at(self._nodes, [node, COLUMN])), row])
                        side = self._index(key > e.at(self._nodes, [node, THRESHOLD]))
                        place.set(e.at(self._nodes, [node, LEFT + side]).cast(b.index_type))
                    return reduce(Reg.at_most, (x.get() for x in places)) < b.index(self._first_leaf)

                b.repeat(descend)
                self._add([(row, [place.get() for place in places])])

    @property
    def _first_leaf(self) -> Dim:
        return self._nodes.shape[0] - self._leaves.shape[0]

    def _add(self, reached: Sequence[tuple[Dim, Sequence[Reg]]]) -> None:
        """In the trees' order, so that a row's result does not depend on its place in a batch."""
        b = self._b
        with b.loop(0, self._width) as column:
            for row, places in reached:
                total = b.load(self.totals, self.total(column, row))
                for place in places:
                    leaf = self.e.at(self._leaves, [self._index(place) - self._first_leaf, column])
                    total = functions.elementwise(self._function, total, leaf)
                b.store(self.totals, self.total(column, row), total)

    def _index(self, x: Reg) -> Dim:
        return self._b.bind(x.cast(self._b.index_type))
