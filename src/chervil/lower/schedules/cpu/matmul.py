"""Matrix products and dense convolutions: one schedule, whose left operand is any strided view."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from chervil.ir import dims
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32
from chervil.ir.graph import Op, TensorType
from chervil.ir.kernel import Memory
from chervil.ir.plan import THREADS
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Reg, flatten
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.cpu import tasks, tiles
from chervil.lower.schedules.cpu.context import Context
from chervil.lower.schedules.cpu.tiles import Tile
from chervil.lower.schedules.size_estimates import estimate
from chervil.lower.select import im2col

_TASK_PRODUCTS = 1 << 17  # the fewest multiply-adds that are worth a task


@dataclass(frozen=True)
class Product(Op):
    """[*batch, *rows, *depth] times the packed [*batch, panels, depth, tile columns] is [*batch, *rows, columns].

    Packed bytes may come with scales and offsets, each with one row for all the depth or for each step of its first
    axis. With half the depth's rows, a byte holds two codes.
    """

    kind: str
    depth_rank: int
    columns: Dim
    tile: Tile
    step: str = "fma"

    def infer(self, *inputs: TensorType) -> TensorType:
        return im2col.product_type(inputs[0], inputs[1], self.depth_rank, self.columns)

    @property
    def label(self) -> str:
        return self.kind


def schedule(context: Context) -> Iterator[Scheduled]:
    op, (left, right, *decoding), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, Product)
    per_word = {"fma": 1, "dot_int16": 2, "dot_bfloat16": 2}.get(op.step, 4)
    flops = 2 * result.type.size * dims.product(left.shape[-op.depth_rank :]) * per_word
    # For many rows, quantised weights are better decoded once for each task than for each tile.
    many = dims.less(3 * op.tile.rows, dims.product(result.shape[right.rank - 3 : -1])) if decoding else 0
    for ahead, chosen in ((False, 1 - many), (True, many)):
        if chosen != 0:
            e = context.elements(op.tile.lanes)
            yield Scheduled(e, chosen * _multiply(context, e, decodes_ahead=ahead), chosen * flops)


def _multiply(context: Context, e: Elements, decodes_ahead: bool) -> Dim:
    op, (left, right, *decoding), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, Product)
    b, tile, cache = e.builder, op.tile, context.target.cache_bytes
    batch, row_shape = result.shape[: right.rank - 3], result.shape[right.rank - 3 : -1]
    depth = left.shape[-op.depth_rank :]
    rows = tiles.RowTiles(dims.product(row_shape), tile.rows, may_be_one=not decodes_ahead)
    panels, panel_size = right.shape[-3], right.shape[-2] * tile.columns
    decoded_size = dims.product(depth) * tile.columns
    codes_per_byte = 2 if decoding and decoded_size != panel_size else 1
    in_use = (decoded_size, left.dtype.itemsize) if decodes_ahead else (panel_size, right.dtype.itemsize)
    tall, wide = _block(tile.block_bytes, rows, panels, dims.product(batch), *in_use)

    grid = (*batch, dims.ceildiv(rows.count, tall), dims.ceildiv(panels, wide))
    *matrix, band, strip = b.task(*grid)
    in_left, in_right = ([0 if n == 1 else i for i, n in zip(matrix, x.shape)] for x in (left, right))
    base = flatten(in_right, right.shape) * panels * panel_size

    def read_right(panel: Dim, n: int, k: Sequence[Dim]) -> Reg:
        column, line = n * b.lanes + b.lane, b.resolve(flatten(k, depth))
        element = e.load(right, base + panel * panel_size + line // codes_per_byte * tile.columns + column)
        if op.step == "dot_int16" and element.dtype.itemsize == 2:
            return b.compute("widen_bytes", element, dtype=INT32)
        if not decoding:
            return element
        code = element.cast(INT32)
        if codes_per_byte == 2:  # loops are unrolled far enough to know which half this is
            code = code.apply("shr", 4) if line % 2 == 1 else code & 15
        scale, offset = (e.at(x, [*in_right, panel, 0 if x.shape[-2] == 1 else k[0], column]) for x in decoding)
        return code.cast(left.dtype).fma(scale, offset)

    def in_scratch(panel: Dim, n: int, k: Sequence[Dim]) -> tuple[Memory, Dim]:
        start = (b.thread * wide + panel - strip * wide) * decoded_size
        place = start + flatten(k, depth) * tile.columns + n * b.lanes + b.lane
        return e.scratch("panels", left.dtype, wide * decoded_size * THREADS), place

    # While a block of weights is in use, the tiles share out the fetching of the next.
    share = b.bind(b.index(dims.ceildiv(tile.columns // codes_per_byte, tall)))
    weights_stream = estimate(right.type.size) * right.dtype.itemsize > cache // 4
    rows_stream = all(n == 1 for n in depth[:-1]) and estimate(left.type.size) * left.dtype.itemsize > cache

    def one_tile(number: Dim, places: Sequence[Sequence[Dim]], panel: Dim) -> None:
        turn = (number - band * tall) * wide + panel - strip * wide
        ahead = b.bind(b.index(base + (strip + 1) * wide * panel_size + turn * (panel_size // tall)))

        def prefetch(k: Sequence[Dim]) -> None:
            if weights_stream:
                b.prefetch(e.memory(right), ahead + flatten(k, depth) * share)
            elif rows_stream:
                last_row = [*in_left, *places[-1], *[0] * len(k)]
                e.prefetch(left, last_row, dims.product(depth) + flatten(k, depth) * tile.rows)

        sums = tiles.multiply(
            b,
            left.dtype,
            (len(places), tile.vectors),
            depth,
            lambda row, k: e.at(left, [*in_left, *places[row], *k]),
            lambda n, k: b.load(*in_scratch(panel, n, k)) if decodes_ahead else read_right(panel, n, k),
            prefetch,
            op.step,
        )
        for columns in tiles.columns_of(b, panel * tile.columns, tile.vectors, op.columns):
            e.finish_all(
                ([*matrix, *place, column], total, mask)
                for place, totals in zip(places, sums)
                for (column, mask), total in zip(columns, totals)
            )

    if decodes_ahead:
        with loops.block(b, strip, wide, panels) as panel:
            for _, k in loops.nest(b, depth):
                for n in range(tile.vectors):
                    b.store(*in_scratch(panel, n, k), read_right(panel, n, k))
    for number, tile_rows in rows.each(b, band * tall, dims.minimum((band + 1) * tall, rows.count)):
        places = [b.unflatten(row, row_shape) for row in tile_rows]
        with loops.block(b, strip, wide, panels) as panel:
            one_tile(number, places, panel)
    return dims.product(grid)


def _block(room: int, rows: tiles.RowTiles, panels: Dim, batch: Dim, panel_size: Dim, itemsize: int) -> tuple[Dim, Dim]:
    """The row tiles and the panels of one task. Its panels stay in the core's cache while its rows go by."""
    size = max(estimate(panel_size), 1)
    count = max(estimate(panels), 1)
    strips = -(-count // max(room // (size * itemsize), 1))
    wide = -(-count // strips)
    bands = dims.maximum(dims.ceildiv(tasks.WANTED_TASKS, dims.maximum(batch * dims.ceildiv(panels, wide), 1)), 1)
    least = -(-_TASK_PRODUCTS // (size * wide * rows.height))
    if strips > 1:  # the rows are read once for each strip, so they must stay in the shared cache
        least = max(least, 8)
        bands = dims.maximum(bands, dims.ceildiv(rows.count, 64))
    bands = dims.maximum(dims.minimum(bands, rows.count // least), 1)
    return dims.maximum(dims.ceildiv(rows.count, bands), 1), wide
