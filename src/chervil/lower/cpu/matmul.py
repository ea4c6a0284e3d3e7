"""Matrix products and dense convolutions: one schedule, whose left operand is any strided view."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Op, TensorType, Value
from chervil.ir.plan import THREADS
from chervil.ir.target import Target
from chervil.lower import views
from chervil.lower.builder import flatten
from chervil.lower.cpu import loops, tiles
from chervil.lower.cpu.schedule import Context, Scheduled
from chervil.lower.cpu.tiles import Tile
from chervil.lower.sizing import estimate

_TASK_PRODUCTS = 1 << 17  # the fewest multiply-adds that are worth a task
_TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class Product(Op):
    """[*batch, *rows, *depth] times the packed [*batch, panels, depth, tile columns] is [*batch, *rows, columns]."""

    kind: str
    depth_rank: int
    columns: Dim
    tile: Tile

    def infer(self, *inputs: TensorType) -> TensorType:
        a, b = inputs
        batch = ops.lined_up(a.shape[: b.rank - 3], b.shape[:-3])
        return TensorType(a.dtype, (*batch, *a.shape[b.rank - 3 : -self.depth_rank], self.columns))

    @property
    def label(self) -> str:
        return self.kind


def from_matmul(a: Value, b: Value, target: Target) -> Value:
    # The axes over which `b` does not change are rows.
    batch = max((axis + 1 for axis, size in enumerate(b.shape[:-2]) if size != 1), default=0)
    a, b = build.with_rank(a, b.rank) if a.rank < b.rank else a, build.reshape(b, b.shape[:batch] + b.shape[-2:])
    return _product("matmul", views.with_even_steps(a), 1, b, target)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: Target) -> Value:
    """For channels last. The windows are a view, so nothing is copied but a padded input."""
    window, (outputs, channels, *taps) = conv.window, w.shape
    space = window.positions(conv.space(x.shape), tuple(taps))
    x = _padded(x, ((0, 0), *window.pads, (0, 0)))
    steps = ((1, *steps, 1) for steps in (window.strides, window.dilations))
    windows = views.Windows((x.shape[0], *space, 1), (1, *taps, x.shape[-1]), *steps)
    rows = (x.shape[0], *space)
    a = build.reshape(build.apply(windows, x), (*rows, *taps, conv.groups, channels))
    b = build.reshape(build.move_axis(w, 1, -1), (conv.groups, outputs // conv.groups, dims.product(w.shape[1:])))
    result = _product("conv", build.move_axis(a, -2, 0), len(taps) + 1, build.move_axis(b, -1, -2), target)
    return build.reshape(build.move_axis(result, 0, -2), (*rows, outputs))


def _padded(x: Value, pads: ops.Pads) -> Value:
    few_channels = dims.at_most(x.shape[-1], 4)
    if isinstance(x.op, ops.Transpose) and few_channels:  # a picture is read in the layout that it has
        perm = x.op.perm
        return build.transpose(build.pad(x.node.inputs[0], [pads[perm.index(i)] for i in range(x.rank)]), perm)
    if any(pair != (0, 0) for pair in pads):
        return build.pad(x, pads)
    return views.with_even_steps(x, contiguous=not few_channels)


def _product(kind: str, a: Value, depth_rank: int, b: Value, target: Target) -> Value:
    tile = tiles.choose_tile(target, a.dtype, b.shape[-1])
    return build.apply(Product(kind, depth_rank, b.shape[-1], tile), a, views.stored(tiles.packed(b, tile.columns)))


def schedule(context: Context) -> Iterator[Scheduled]:
    op, (left, right), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, Product)
    tile, e = op.tile, context.elements(op.tile.lanes)
    b = e.builder
    batch, row_shape = result.shape[: right.rank - 3], result.shape[right.rank - 3 : -1]
    depth = left.shape[-op.depth_rank :]
    rows = tiles.RowTiles(dims.product(row_shape), tile.rows)
    panels, panel_size = right.shape[-3], dims.product(depth) * tile.columns
    tall, wide = _block(context.target, rows, panels, panel_size, dims.product(batch), left.dtype.itemsize)

    grid = (*batch, dims.ceildiv(rows.count, tall), dims.ceildiv(panels, wide))
    *matrix, band, strip = b.task(*grid)
    in_left, in_right = ([0 if n == 1 else i for i, n in zip(matrix, x.shape)] for x in (left, right))
    base = flatten(in_right, right.shape) * panels * panel_size
    # While a block of weights is in use, the tiles share out the fetching of the next.
    share = b.bind(b.index(dims.ceildiv(tile.columns, dims.maximum(tall, 1))))
    streams = estimate(right.type.size) * right.dtype.itemsize > context.target.cache_bytes // 4

    def one_tile(number: Dim, places: Sequence[Sequence[Dim]], panel: Dim) -> None:
        turn = (number - band * tall) * wide + panel - strip * wide
        ahead = b.bind(b.index(base + (strip + 1) * wide * panel_size + turn * (panel_size // tall)))
        start = base + panel * panel_size + b.lane
        sums = tiles.multiply(
            b,
            left.dtype,
            len(places),
            tile.vectors,
            depth,
            lambda row, k: e.at(left, [*in_left, *places[row], *k]),
            lambda n, k: e.load(right, start + flatten(k, depth) * tile.columns + n * b.lanes),
            (lambda k: b.prefetch(e.memory(right), ahead + flatten(k, depth) * share)) if streams else None,
        )
        for columns in tiles.columns_of(b, panel * tile.columns, tile.vectors, op.columns):
            for place, totals in zip(places, sums):
                for (column, mask), total in zip(columns, totals):
                    e.finish([*matrix, *place, column], total, mask)

    for number, tile_rows in rows.each(b, band * tall, dims.minimum((band + 1) * tall, rows.count)):
        places = [b.unflatten(row, row_shape) for row in tile_rows]
        with loops.block(b, strip, wide, panels) as panel:
            one_tile(number, places, panel)
    yield Scheduled(e, dims.product(grid), 2 * result.type.size * dims.product(depth))


def _block(
    target: Target, rows: tiles.RowTiles, panels: Dim, panel_size: Dim, batch: Dim, itemsize: int
) -> tuple[Dim, Dim]:
    """The row tiles and the panels of one task. Its panels stay in the core's cache while its rows go by."""
    size = max(estimate(panel_size), 1)
    count = max(estimate(panels), 1)
    strips = -(-count // max(target.cache_bytes // 4 // (size * itemsize), 1))
    wide = -(-count // strips)
    wanted = dims.minimum(THREADS - 1, 1) * THREADS * _TASKS_PER_THREAD
    bands = dims.maximum(dims.ceildiv(wanted, dims.maximum(batch * dims.ceildiv(panels, wide), 1)), 1)
    least = -(-_TASK_PRODUCTS // (size * wide * rows.height))
    if strips > 1:  # the rows are read once for each strip, so they must stay in the shared cache
        least = max(least, 8)
        bands = dims.maximum(bands, dims.ceildiv(rows.count, 64))
    bands = dims.maximum(dims.minimum(bands, rows.count // least), 1)
    return dims.maximum(dims.ceildiv(rows.count, bands), 1), wide
