"""3x3 convolution by Winograd's minimal filtering: 16 products for 2x2 outputs, or 36 for 4x4, not 36 or 144.

A task takes a block of patches through all three steps (transform, multiply, transform back) within its scratch.
A patch that `winograd_guard` finds unsafe keeps its pixels there instead, and is convolved directly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, FLOAT32, Array
from chervil.ir.graph import Op, TensorType, Value
from chervil.ir.plan import THREADS
from chervil.ir.target import CpuTarget
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, both, flatten
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.cpu import tiles, winograd_guard
from chervil.lower.schedules.cpu.context import Context
from chervil.lower.schedules.size_estimates import estimate
from chervil.lower.select import views

_Tap: TypeAlias = tuple[Dim, Reg | None]  # a row or column to read, and whether it is real and not padding

_MIN_CHANNELS = 16
_CHUNK_COLUMNS = 64  # output channels that are transformed back together
_SKEW = 16  # elements between planes, which keeps them out of each other's cache sets

# F(2x2) interpolates at 0, 1, -1 and infinity, and F(4x4) at 0, +-_NEAR, +-_FAR and infinity. These have less than
# half the error of +-1 and +-2, and their powers are exact in float32.
_NEAR, _FAR = 5 / 8, 3 / 2
_GAP = _FAR**2 - _NEAR**2

# Each row evaluates the filter at one point. Its divisor is Lagrange's, with the factor that `_back` leaves out.
_FILTER: dict[int, list[list[float]]] = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / (_NEAR * _FAR) ** 2, 0, 0],
        *([point**n / (-2 * _NEAR * _GAP) for n in range(3)] for point in (_NEAR, -_NEAR)),
        *([point**n / (2 * _GAP) for n in range(3)] for point in (_FAR, -_FAR)),
        [0, 0, 1],
    ],
}


def _forward(d: Sequence[Reg]) -> list[Reg]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    outer = [d[n].fma((_NEAR * _FAR) ** 2, d[n + 2].fma(-(_NEAR**2) - _FAR**2, d[n + 4])) for n in (0, 1)]
    inner = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = d[2].fma(-(other**2), d[4]), d[1].fma(-(other**2), d[3])
        inner += [odd.fma(point, even), odd.fma(-point, even)]
    return [outer[0], *inner, outer[1]]


def _back(m: Sequence[Reg]) -> list[Reg]:
    plus, minus = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + plus, minus - m[3]]
    # The near pair comes multiplied by _NEAR and the far pair by _FAR**2, which saves two multiplications.
    far_plus, far_minus = m[3] + m[4], m[3] - m[4]
    return [
        far_plus.fma(_FAR**-2, plus.fma(1 / _NEAR, m[0])),
        far_minus.fma(1 / _FAR, minus),
        plus.fma(_NEAR, far_plus),
        far_minus.fma(_FAR, minus.fma(_NEAR**2, m[5])),
    ]


@dataclass(frozen=True)
class Winograd(Op):
    """Convolves [batch, height, width, channels].

    Its other inputs are the transformed weights [chunks, points, panels, channels, tile columns], the plain ones
    [all panels, taps, channels, tile columns], and the guard's scale for each channel.
    """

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


def suits(conv: ops.Conv, x: Value, w: Value, target: CpuTarget) -> bool:
    if not target.numerics.winograd or target.patch == 1 or target.numerics.precision == "bf16":
        return False
    plain = conv.groups == 1 and conv.window.strides == conv.window.dilations == (1, 1) and w.shape[2:] == (3, 3)
    if not (plain and isinstance(w.op, ops.Constant) and w.dtype == FLOAT32):
        return False
    # The first pixel is read in place of padding. With so little padding, the window's own check says there is one.
    roomy = all(estimate(n) >= 6 and dims.at_most(sum(pair), 2) for n, pair in zip(x.shape[1:3], conv.window.pads))
    return roomy and min(w.op.array.shape[:2]) >= _MIN_CHANNELS and winograd_guard.accepts(w.op.array)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: CpuTarget) -> Value:
    assert isinstance(w.op, ops.Constant)
    outputs, channels = w.op.array.shape[:2]
    # The larger patch has 2.25 times the weights to fetch, which pays only when many patches share them.
    patches = dims.product(dims.ceildiv(size, 4) for size in x.shape[1:3])
    size = 4 if (estimate(patches) if isinstance(patches, int) else 49) * 2048 >= outputs * channels else 2
    size, tile = target.patch or size, tiles.choose_tile(target, FLOAT32, outputs)
    op = Winograd(size, conv.window.pads, outputs, tile)
    plain = _panels(w.op.array, tile.columns)
    arrays = _transformed(plain, size), plain, winograd_guard.channel_scales(w.op.array)
    return build.apply(op, views.with_even_steps(x, contiguous=True), *map(build.constant, arrays))


def _panels(w: Array, columns: int) -> Array:
    filled = np.pad(w.reshape(*w.shape[:2], 9), ((0, -len(w) % columns), (0, 0), (0, 0)))
    return np.ascontiguousarray(filled.reshape(-1, columns, w.shape[1], 9).transpose(0, 3, 2, 1))


def _transformed(plain: Array, size: int) -> Array:
    panels, _, channels, columns = plain.shape
    together = max(n for n in range(1, max(_CHUNK_COLUMNS // columns, 1) + 1) if panels % n == 0)
    transform = np.kron(_FILTER[size], _FILTER[size])
    result = np.empty((panels // together, len(transform), together, channels, columns), FLOAT32)
    for panel, taps in enumerate(plain):
        result[panel // together, :, panel % together] = np.tensordot(transform, taps, 1)
    return result


def schedule(context: Context) -> Iterator[Scheduled]:
    op, (x, w, plain, scales), result = context.anchor.op, context.anchor.inputs, context.anchor.output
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
    room = points * (in_plane + out_plane) + -(-most // _SKEW) * _SKEW
    scratch = e.scratch("patches", FLOAT32, room * THREADS)
    spectra, products = b.thread * room, b.thread * room + points * in_plane
    verdicts = products + points * out_plane  # 1 for each patch that is safe

    def corner(patch: Dim) -> tuple[Dim, Dim, Dim]:
        image, row, column = b.unflatten(b.alias(first + patch, patches), patch_grid)
        return image, row * op.size, column * op.size

    def tap(axis: int, position: Dim) -> _Tap:
        position, extent = position - op.pads[axis][0], x.shape[axis + 1]
        ok = b.holds((0, position), (position + 1, extent))
        return b.alias(position if ok is None else b.bind(ok.select(b.index(position), 0)), extent), ok

    def pixel(image: Dim, row: _Tap, column: _Tap, channel: Dim, mask: Reg | None) -> Reg:
        return functions.zero_unless(both(row[1], column[1]), e.at(x, [image, row[0], column[0], channel], mask))

    any_safe = b.variable(b.constant(False, BOOL))
    with b.loop(0, count) as patch:
        image, top, left = corner(patch)
        ys, xs = [tap(0, top + n) for n in range(span)], [tap(1, left + n) for n in range(span)]
        magnitudes = winograd_guard.Magnitudes(b, op.size)
        for channel, mask in loops.vectors(b, channels):
            scale, turned = e.at(scales, [channel], mask), []
            for j, column in enumerate(xs):
                pixels = [pixel(image, y, column, channel, mask) for y in ys]
                magnitudes.add(j, pixels, scale)
                turned.append(_forward(pixels))
            for i, row in enumerate(zip(*turned)):
                for j, element in enumerate(_forward(row)):
                    b.store(scratch, spectra + (i * span + j) * in_plane + patch * line + channel, element)
        halves = (b.holds((start + op.size // 2 + 1, extent)) for start, extent in zip((top, left), result.shape[1:3]))
        is_safe = magnitudes.are_safe(*halves)
        b.store(scratch, verdicts + patch, is_safe.cast(FLOAT32))
        any_safe.set(any_safe.get() | is_safe)
        with b.when(~is_safe), b.loop(0, span) as down, b.loop(0, span) as across:
            for channel, mask in loops.vectors(b, channels):
                element = pixel(image, tap(0, top + down), tap(1, left + across), channel, mask)
                b.store(scratch, spectra + (down * span + across) * in_plane + patch * line + channel, element)

    row_tiles = tiles.RowTiles(count, tile.rows)
    share = b.bind(b.index(dims.ceildiv(tile.columns, dims.maximum(row_tiles.count, 1))))

    def keep(plane: Dim, patch: Dim, panel: Dim, totals: Sequence[Reg]) -> None:
        place = products + plane * out_plane + patch * chunk_columns + panel * tile.columns + b.lane
        for n, total in enumerate(totals):
            b.store(scratch, place + n * b.lanes, total)

    def columns_of(chunk: Dim) -> Iterator[tuple[Dim, Dim, Reg | None]]:
        """Each vector of a chunk: its column there, its output channel and its mask."""
        remaining = dims.minimum(op.outputs - chunk * chunk_columns, chunk_columns)
        for column, mask in loops.vectors(b, chunk_columns if op.outputs % chunk_columns == 0 else remaining):
            yield column, b.alias(chunk * chunk_columns + column, op.outputs), mask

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
                keep(point, row, panel, totals)

    def transform_back(chunk: Dim, patch: Dim) -> None:
        image, top, left = corner(patch)
        for column, channel, mask in columns_of(chunk):
            place = products + patch * chunk_columns + column
            planes = [[place + (i * span + j) * out_plane for i in range(span)] for j in range(span)]
            turned = [_back([b.load(scratch, offset) for offset in offsets]) for offsets in planes]
            for i, row in enumerate(zip(*turned)):
                with b.when(b.holds((top + i + 1, result.shape[1]))):
                    for j, element in enumerate(_back(row)):
                        with b.when(b.holds((left + j + 1, result.shape[2]))):
                            at = b.alias(top + i, result.shape[1]), b.alias(left + j, result.shape[2])
                            e.finish([image, *at, channel], element, mask)

    def convolve_directly(chunk: Dim, patch: Dim) -> None:
        """Two by two outputs make the rows of a tile."""
        depth = 3, 3, channels
        with b.loop(0, panels) as panel, b.loop(0, op.size // 2) as down, b.loop(0, op.size // 2) as across:
            planes = [(2 * down + i) * span + 2 * across + j for i in range(2) for j in range(2)]
            origin = (chunk * panels + panel) * 9 * channels * tile.columns + b.lane
            sums = tiles.multiply(
                b,
                FLOAT32,
                (len(planes), tile.vectors),
                depth,
                lambda n, k: b.load(
                    scratch, spectra + (planes[n] + k[0] * span + k[1]) * in_plane + patch * line + k[2]
                ),
                lambda n, k: e.load(plain, origin + flatten(k, depth) * tile.columns + n * b.lanes),
            )
            for plane, totals in zip(planes, sums):
                keep(plane, patch, panel, totals)
        image, top, left = corner(patch)
        height, width = (dims.minimum(n - start, op.size) for start, n in zip((top, left), result.shape[1:3]))
        with b.loop(0, height) as i, b.loop(0, width) as j:
            at = b.alias(top + i, result.shape[1]), b.alias(left + j, result.shape[2])
            for column, channel, mask in columns_of(chunk):
                element = b.load(scratch, products + (i * span + j) * out_plane + patch * chunk_columns + column)
                e.finish([image, *at, channel], element, mask)

    with loops.block(b, strip, wide, chunks) as chunk:
        with b.when(any_safe.get()), b.loop(0, points) as point:
            for number, rows in row_tiles.each(b):
                multiply(point, (chunk * points + point) * slab, number, rows)
        with b.loop(0, count) as patch:
            is_safe = b.load(scratch, verdicts + patch) > 0
            with b.when(is_safe):
                transform_back(chunk, patch)
            with b.when(~is_safe):
                convolve_directly(chunk, patch)
    yield Scheduled(e, dims.product(grid), 18 * result.type.size * channels)
