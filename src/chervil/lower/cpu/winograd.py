"""3x3 convolution by Winograd's minimal filtering: 16 products for 2x2 outputs, or 36 for 4x4, not 36 or 144.

A task takes a block of patches through all three steps (transform, multiply, transform back) within its scratch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Op, TensorType, Value
from chervil.ir.plan import THREADS
from chervil.ir.target import Target
from chervil.lower import functions, loops, views
from chervil.lower.builder import Reg, both
from chervil.lower.cpu import tiles
from chervil.lower.cpu.schedule import Context
from chervil.lower.schedule import Scheduled
from chervil.lower.sizing import estimate

_LEAST_CHANNELS = 16
_CHUNK_COLUMNS = 64  # output channels that are transformed back together
_SKEW = 16  # elements between planes, which keeps them out of each other's cache sets

# Each row evaluates the filter at one point: 0, 1, -1, infinity; and 0, 1, -1, 2, -2, infinity.
_FILTER: dict[int, list[list[float]]] = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
}


def _forward(d: Sequence[Reg]) -> list[Reg]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd = d[2].fma(-4.0, d[4]), d[1].fma(-4.0, d[3])
    wide_even, wide_odd = d[4] - d[2], d[3] - d[1]
    outer = [d[n].fma(4.0, d[n + 2].fma(-5.0, d[n + 4])) for n in (0, 1)]
    return [outer[0], even + odd, even - odd, wide_odd.fma(2.0, wide_even), wide_odd.fma(-2.0, wide_even), outer[1]]


def _back(m: Sequence[Reg]) -> list[Reg]:
    plus, minus = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + plus, minus - m[3]]
    wide_plus, wide_minus = m[3] + m[4], m[3] - m[4]
    return [
        m[0] + plus + wide_plus,
        wide_minus.fma(2.0, minus),
        wide_plus.fma(4.0, plus),
        wide_minus.fma(8.0, minus) + m[5],
    ]


@dataclass(frozen=True)
class Winograd(Op):
    """[batch, height, width, channels] with the weights [chunks, points, panels, channels, tile columns]."""

    size: int
    pads: ops.Pads
    outputs: int
    tile: tiles.Tile

    def infer(self, *inputs: TensorType) -> TensorType:
        x = inputs[0]
        space = (size + before + after - 2 for size, (before, after) in zip(x.shape[1:3], self.pads))
        return TensorType(x.dtype, (x.shape[0], *space, self.outputs))

    @property
    def label(self) -> str:
        return f"conv_winograd{self.size}"


def suits(conv: ops.Conv, x: Value, w: Value, target: Target) -> bool:
    if not target.allows_winograd or target.patch == 1 or target.multiplies_bfloat16:
        return False
    plain = conv.groups == 1 and conv.window.strides == conv.window.dilations == (1, 1) and w.shape[2:] == (3, 3)
    if not (plain and isinstance(w.op, ops.Constant) and w.dtype == FLOAT32):
        return False
    # The first pixel is read in place of padding. With so little padding, the window's own check says there is one.
    roomy = all(estimate(n) >= 6 and dims.at_most(sum(pair), 2) for n, pair in zip(x.shape[1:3], conv.window.pads))
    return roomy and min(w.op.array.shape[:2]) >= _LEAST_CHANNELS and bool(np.isfinite(w.op.array).all())


def from_conv(conv: ops.Conv, x: Value, w: Value, target: Target) -> Value:
    assert isinstance(w.op, ops.Constant)
    outputs, channels = w.op.array.shape[:2]
    # The larger patch has 2.25 times the weights to fetch, which pays only when many patches share them.
    patches = dims.product(dims.ceildiv(size, 4) for size in x.shape[1:3])
    size = 4 if (estimate(patches) if isinstance(patches, int) else 49) * 2048 >= outputs * channels else 2
    size, tile = target.patch or size, tiles.choose_tile(target, FLOAT32, outputs)
    weights = build.constant(_transformed(w.op.array, size, tile.columns))
    op = Winograd(size, conv.window.pads, outputs, tile)
    return build.apply(op, views.with_even_steps(x, contiguous=True), weights)


def _transformed(w: Array, size: int, columns: int) -> Array:
    outputs, channels = w.shape[:2]
    panels = -(-outputs // columns)
    together = max(n for n in range(1, max(_CHUNK_COLUMNS // columns, 1) + 1) if panels % n == 0)
    transform = np.kron(_FILTER[size], _FILTER[size])
    result = np.zeros((panels // together, len(transform), together, channels, columns), FLOAT32)
    for panel in range(panels):
        part = w[panel * columns : (panel + 1) * columns].reshape(-1, channels, 9)
        result[panel // together, :, panel % together, :, : len(part)] = np.tensordot(transform, part.T, 1)
    return result


def schedule(context: Context) -> Iterator[Scheduled]:
    op, (x, w), result = context.anchor.op, context.anchor.inputs, context.anchor.output
    assert isinstance(op, Winograd) and isinstance(w.op, ops.Constant)
    tile, e = op.tile, context.elements(op.tile.lanes)
    b, weights = e.builder, e.memory(w)
    chunks, points, panels, channels, _ = w.op.array.shape
    span, chunk_columns, slab = op.size + 2, panels * tile.columns, panels * channels * tile.columns
    patch_grid = (x.shape[0], *(dims.ceildiv(size, op.size) for size in result.shape[1:3]))
    patches = dims.product(patch_grid)

    most = tile.rows * (4 if w.op.array.nbytes < 6 * context.target.cache_bytes else 9)  # patches that share a fetch
    bands = dims.ceildiv(patches, most)
    few = dims.less(bands, 2 * THREADS)  # then threads split the output channels, and each transforms the input
    bands = dims.select(few, bands, dims.ceildiv(bands, THREADS) * THREADS)
    tall = dims.maximum(dims.ceildiv(patches, dims.maximum(bands, 1)), 1)
    wide = dims.ceildiv(chunks, dims.maximum(few * THREADS, 1))
    grid = dims.ceildiv(patches, tall), dims.ceildiv(chunks, dims.maximum(wide, 1))
    band, strip = b.task(*grid)
    first = b.bind(b.index(band * tall))
    count = b.bind(b.index(dims.minimum(patches - first, tall)), most + 1)

    line = -(-channels // b.lanes) * b.lanes
    in_plane, out_plane = most * line + _SKEW, most * chunk_columns + _SKEW
    room = points * (in_plane + out_plane)
    scratch = e.scratch("patches", FLOAT32, room * THREADS)
    spectra, products = b.worker * room, b.worker * room + points * in_plane

    def corner(patch: Dim) -> tuple[Dim, Dim, Dim]:
        image, row, column = b.unflatten(b.alias(first + patch, patches), patch_grid)
        return image, row * op.size, column * op.size

    def taps(start: Dim, extent: Dim) -> list[tuple[Dim, Reg | None]]:
        valid = [b.holds((0, start + n), (start + n + 1, extent)) for n in range(span)]
        safe = [start + n if ok is None else b.bind(ok.select(b.index(start + n), 0)) for n, ok in enumerate(valid)]
        return [(b.alias(position, extent), ok) for position, ok in zip(safe, valid)]

    with b.loop(0, count) as patch:
        image, top, left = corner(patch)
        ys, xs = taps(top - op.pads[0][0], x.shape[1]), taps(left - op.pads[1][0], x.shape[2])
        for channel, mask in loops.vectors(b, channels):
            turned = [
                _forward(
                    [functions.zero_unless(both(y_ok, x_ok), e.at(x, [image, y, at, channel], mask)) for y, y_ok in ys]
                )
                for at, x_ok in xs
            ]
            for i, row in enumerate(zip(*turned)):
                for j, element in enumerate(_forward(row)):
                    b.store(scratch, spectra + (i * span + j) * in_plane + patch * line + channel, element)

    row_tiles = tiles.RowTiles(count, tile.rows)
    share = b.bind(b.index(dims.ceildiv(tile.columns, dims.maximum(row_tiles.count, 1))))

    def multiply(point: Dim, start: Dim, number: Dim, rows: Sequence[Dim]) -> None:
        with b.loop(0, panels) as panel:
            portion = channels * tile.columns // dims.maximum(row_tiles.count, 1)
            ahead = b.bind(b.index(start + slab + (number * panels + panel) * portion))
            origin = start + panel * channels * tile.columns + b.lane
            sums = tiles.multiply(
                b,
                FLOAT32,
                (len(rows), tile.vectors),
                (channels,),
                lambda row, k: b.load(scratch, spectra + point * in_plane + rows[row] * line + k[0]),
                lambda n, k: b.load(weights, origin + k[0] * tile.columns + n * b.lanes),
                lambda k: b.prefetch(weights, ahead + k[0] * share),
            )
            for row, totals in zip(rows, sums):
                place = products + point * out_plane + row * chunk_columns + panel * tile.columns + b.lane
                for n, total in enumerate(totals):
                    b.store(scratch, place + n * b.lanes, total)

    def transform_back(chunk: Dim, patch: Dim) -> None:
        image, top, left = corner(patch)
        remaining = dims.minimum(op.outputs - chunk * chunk_columns, chunk_columns)
        for column, mask in loops.vectors(b, chunk_columns if op.outputs % chunk_columns == 0 else remaining):
            place = products + patch * chunk_columns + column
            planes = [[place + (i * span + j) * out_plane for i in range(span)] for j in range(span)]
            turned = [_back([b.load(scratch, offset) for offset in offsets]) for offsets in planes]
            channel = b.alias(chunk * chunk_columns + column, op.outputs)
            for i, row in enumerate(zip(*turned)):
                with b.when(b.holds((top + i + 1, result.shape[1]))):
                    for j, element in enumerate(_back(row)):
                        with b.when(b.holds((left + j + 1, result.shape[2]))):
                            pixel = b.alias(top + i, result.shape[1]), b.alias(left + j, result.shape[2])
                            e.finish([image, *pixel, channel], element, mask)

    with loops.block(b, strip, wide, chunks) as chunk:
        with b.loop(0, points) as point:
            for number, rows in row_tiles.each(b):
                multiply(point, (chunk * points + point) * slab, number, rows)
        with b.loop(0, count) as patch:
            transform_back(chunk, patch)
    yield Scheduled(e, dims.product(grid), 18 * result.type.size * channels)
