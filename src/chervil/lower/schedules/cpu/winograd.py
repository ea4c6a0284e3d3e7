"""3x3 convolution by Winograd's minimal filtering: 16 multiplications for 2x2 outputs, not 36; for 4x4, 36, not 144.

A task takes a block of patches through the input transform, the matmuls and the output transform in scratch memory.
A patch that `winograd_guard` finds unsafe keeps its pixels there instead, and is convolved directly.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar, TypeAlias

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import BOOL, FLOAT32, Array
from chervil.ir.graph import Op, TensorType, Value
from chervil.ir.kernel import Opcode
from chervil.ir.plan import THREADS
from chervil.ir.target import CpuTarget
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, both
from chervil.lower.schedules.context import CpuContext, Scheduled
from chervil.lower.schedules.cpu import tasks, tiles, winograd_guard
from chervil.lower.schedules.cpu.choices import Choice
from chervil.lower.schedules.cpu.winograd_transforms import (
    FILTER,
    input_transform,
    output_transform,
    panels_of,
    transformed,
)
from chervil.lower.select import views
from chervil.lower.size_estimates import estimate

Tap: TypeAlias = tuple[Dim, Reg | None]  # a row or column to read, and whether it is real and not padding

_MIN_CHANNELS = 16
_SKEW = 16  # elements between planes, which keeps them out of each other's cache sets


@frozen
class Winograd(Op):
    """Convolves [batch, height, width, channels].

    Its other inputs are the transformed weights [chunks, points, panels, channels, NR], the plain ones
    [all panels, taps, channels, NR], and the guard's scale for each channel.
    """

    size: int
    pads: ops.Pads
    outputs: Dim
    tile: tiles.RegisterTile
    max_block_m: int  # the patches of one task
    has_whole_chunks: bool
    shape_fields: ClassVar[tuple[str, ...]] = ("outputs",)

    def infer(self, *inputs: TensorType) -> TensorType:
        x = inputs[0]
        space = (size + before + after - 2 for size, (before, after) in zip(x.shape[1:3], self.pads))
        return TensorType(x.dtype, (x.shape[0], *space, self.outputs))

    @property
    def label(self) -> str:
        return f"conv_winograd{self.size}"


def is_enabled(conv: ops.Conv, target: CpuTarget) -> bool:
    return target.numerics.winograd and target.allows_winograd and conv.groups == 1 and {*conv.window.strides} == {1}


def has_patches(conv: ops.Conv, x: Value, w: Value) -> bool:
    """The first pixel is read in place of padding. With so little padding, the window's own check says there is one."""
    axes = zip(x.shape[1:3], conv.window.pads)
    is_large = all(not dims.at_most(n, 5) and dims.at_most(sum(pair), 2) for n, pair in axes)
    return is_large and conv.window.dilations == (1, 1) and w.shape[2:] == (3, 3)


def is_allowed(conv: ops.Conv, w: Value, target: CpuTarget) -> bool:
    """For floats."""
    is_plain = is_enabled(conv, target) and target.numerics.precision != "bf16" and w.dtype == FLOAT32
    return is_plain and isinstance(w.op, ops.Constant) and min(w.op.array.shape[:2]) >= _MIN_CHANNELS


def suits(conv: ops.Conv, x: Value, w: Value, target: CpuTarget) -> bool:
    fits = is_allowed(conv, w, target) and has_patches(conv, x, w)
    return fits and isinstance(w.op, ops.Constant) and winograd_guard.accepts(w.op.array)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: CpuTarget, choice: Choice) -> Value:
    assert isinstance(w.op, ops.Constant)
    outputs, channels = w.op.array.shape[:2]
    # The larger patch has 2.25 times the weights to fetch, which pays only when many patches share them.
    patches = dims.product(dims.ceildiv(size, 4) for size in x.shape[1:3])
    size = 4 if (estimate(patches) if isinstance(patches, int) else 49) * 2048 >= outputs * channels else 2
    tile = tiles.choose_tile(target, FLOAT32, outputs, choice.vectors)
    size, plain = choice.patch or size, panels_of(w.op.array, tile.nr)
    arrays = transformed(plain, np.kron(FILTER[size], FILTER[size])), plain, winograd_guard.channel_scales(w.op.array)
    max_block_m = patches_per_task(tile, arrays[0], target)
    op = Winograd(size, conv.window.pads, outputs, tile, max_block_m, outputs % tile.nr == 0)
    return build.apply(op, views.with_even_steps(x, contiguous=True), *map(build.constant, arrays))


def patches_per_task(tile: tiles.RegisterTile, weights: Array, target: CpuTarget) -> int:
    """Weights that come from memory must be shared by more patches."""
    return tile.mr * (4 if weights.nbytes < 6 * target.cache_bytes else 9)


def schedule(context: CpuContext) -> Iterator[Scheduled]:
    kernel = ImageKernel(context)
    yield kernel.scheduled(18 * context.anchor.output.type.size * kernel.channels)


class PatchKernel(ABC):
    """A task takes `count` patches from number `first`, and `block_n` chunks of output channels.

    Each interpolation point has a matmul of its own, with the patches as M and the input channels as K. Its operand
    and its result are each a plane of scratch memory.
    """

    opcode, per_word, is_guarded = Opcode.FMA, 1, True

    def __init__(self, context: CpuContext) -> None:
        self.op, self.operands = context.anchor_op(Winograd), context.anchor.inputs
        (self.x, w), (self.plain, self.scales), self.dtype = (
            self.operands[:2],
            self.operands[-2:],
            self.operands[1].dtype,
        )
        self.tile, self.e, self.span = self.op.tile, context.elements(self.op.tile.lanes), self.op.size + 2
        self.b, self.weights, self.out_size = self.e.builder, self.e.memory(w), context.anchor.output.shape[1:-1]
        self.chunks, self.points, self.panels, self.channels, _ = w.shape
        self.chunk_n, self.lanes = self.panels * self.tile.nr, tiles.lane_columns(self.b, self.tile.vectors)
        self.unroll = context.target.unroll
        self.patch_grid = self.patch_grid_of()

        b, patches = self.b, dims.product(self.patch_grid)
        max_block_m = self.op.max_block_m
        block_m, self.block_n = _blocking(patches, max_block_m, self.chunks)
        self.grid = dims.ceildiv(patches, block_m), dims.ceildiv(self.chunks, dims.maximum(self.block_n, 1))
        m_block, self.n_block = b.task(*self.grid)
        self.first = b.bind(b.index(m_block * block_m))
        self.count = b.bind(b.index(dims.minimum(patches - self.first, block_m)), max_block_m + 1)

        planes = ((self.points, max_block_m, n) for n in (dims.ceildiv(self.channels, b.lanes) * b.lanes, self.chunk_n))
        arrays = tasks.scratch_arrays(self.e, self.dtype, *planes, (-(-max_block_m // _SKEW) * _SKEW,), skew=_SKEW)
        self.inputs, self.outputs, self.safe_flags = arrays

    def scheduled(self, flops: Dim) -> Scheduled:
        """Only the matmuls count as its operations, not the transforms."""
        products = dims.product(self.patch_grid) * self.points * self.channels * self.per_word * self.op.outputs
        return Scheduled(self.e, self.write(), flops, operations=2 * products, unread=(self.plain,) * self.is_guarded)

    def write(self) -> Dim:
        """The loops over a task's block. Returns the number of tasks."""
        b = self.b
        any_safe = b.variable(b.constant(not self.is_guarded, BOOL))
        with b.loop(0, self.count) as patch:
            if is_safe := self.transform_input(patch):
                self.safe_flags.store([patch], is_safe.cast(self.dtype))
                any_safe.set(any_safe.get() | is_safe)
        row_tiles = tiles.RowTiles(self.count, self.tile.mr)
        self.tile_count = dims.maximum(row_tiles.count, 1)
        self.prefetch_stride = b.bind(b.index(dims.ceildiv(self.tile.nr, self.tile_count)))
        with loops.block(b, self.n_block, self.block_n, self.chunks) as chunk:
            with b.when(any_safe.get()), b.loop(0, self.points) as point:
                for number, rows in row_tiles.each(b):
                    self._multiply(chunk, point, number, rows)
            with b.loop(0, self.count) as patch:
                is_safe = self.safe_flags.load(patch) > 0 if self.is_guarded else None
                with b.when(is_safe):
                    self.transform_output(chunk, patch)
                if is_safe:
                    with b.when(~is_safe):
                        self.convolve_directly(chunk, patch)
        return dims.product(self.grid)

    def tap(self, axis: int, position: Dim) -> Tap:
        b, position, extent = self.b, position - self.op.pads[axis][0], self.x.shape[axis + 1]
        ok = b.holds((0, position), (position + 1, extent))
        return b.alias(position if ok is None else b.bind(ok.select(b.index(position), 0)), extent), ok

    def _multiply(self, chunk: Dim, point: Dim, row_tile: Dim, patches: Sequence[Dim]) -> None:
        def load_b(k: Dim, lane: Dim) -> Reg:
            return b.load(self.weights, (first + panel) * panel_size + k * self.tile.nr + lane)

        def prefetch(k: Sequence[Dim]) -> None:
            b.prefetch(self.weights, ahead + k[0] * self.prefetch_stride)

        b, first, panel_size = self.b, (chunk * self.points + point) * self.panels, self.channels * self.tile.nr
        with b.loop(0, self.panels) as panel:
            # Each tile prefetches an equal part of the next point's weights.
            part = (row_tile * self.panels + panel) * (panel_size // self.tile_count)
            ahead, load_a = b.bind(b.index((first + self.panels) * panel_size + part)), partial(self.inputs.load, point)
            k_shape, options = (self.channels,), (prefetch, self.opcode, self.unroll)
            sums = tiles.microkernel(b, self.dtype, patches, self.lanes, k_shape, load_a, load_b, *options)
            for patch, totals in zip(patches, sums):
                self.store_sums(point, patch, panel, totals)

    def store_sums(self, point: Dim, patch: Dim, panel: Dim, totals: Sequence[Reg]) -> None:
        for lane, total in zip(self.lanes, totals):
            self.outputs.store([point, patch, panel * self.tile.nr + lane], total)

    def columns(self, chunk: Dim) -> Iterator[tuple[Dim, Dim, Reg | None]]:
        """Each vector of a chunk: its column there, its output channel and its mask."""
        n, size, first = self.op.outputs, self.chunk_n, chunk * self.chunk_n
        for column, mask in loops.vectors(self.b, size if self.op.has_whole_chunks else dims.minimum(n - first, size)):
            yield column, self.b.alias(first + column, n), mask

    def place_of(self, patch: Dim) -> list[Dim]:
        return self.b.unflatten(self.b.alias(self.first + patch, dims.product(self.patch_grid)), self.patch_grid)

    @abstractmethod
    def patch_grid_of(self) -> Shape: ...

    @abstractmethod
    def transform_input(self, patch: Dim) -> Reg | None:
        """Returns whether the guard finds the patch safe, if there is a guard."""

    @abstractmethod
    def transform_output(self, chunk: Dim, patch: Dim) -> None: ...

    @abstractmethod
    def convolve_directly(self, chunk: Dim, patch: Dim) -> None:
        """Instead of that, for a patch that is not safe."""


class ImageKernel(PatchKernel):
    def patch_grid_of(self) -> Shape:
        return self.x.shape[0], *(dims.ceildiv(size, self.op.size) for size in self.out_size)

    def corner(self, patch: Dim) -> tuple[Dim, Dim, Dim]:
        image, row, column = self.place_of(patch)
        return image, row * self.op.size, column * self.op.size

    def _pixel(self, image: Dim, y: Tap, x: Tap, channel: Dim, mask: Reg | None) -> Reg:
        return functions.zero_unless(both(y[1], x[1]), self.e.at(self.x, [image, y[0], x[0], channel], mask))

    def transform_input(self, patch: Dim) -> Reg | None:
        """Down each column, and then along each row in place."""
        image, top, left = self.corner(patch)
        b, span, ys = self.b, self.span, [self.tap(0, top + n) for n in range(self.span)]
        magnitudes = winograd_guard.Magnitudes(b, self.op.size)
        with b.loop(0, span) as j, magnitudes.column(j) as measure:
            x = self.tap(1, left + j)
            for channel, mask in loops.vectors(b, self.channels):
                pixels = [self._pixel(image, y, x, channel, mask) for y in ys]
                measure(pixels, self.e.at(self.scales, [channel], mask))
                for i, element in enumerate(input_transform(pixels)):
                    self.inputs.store([i * span + j, patch, channel], element)
        with b.loop(0, span) as row, b.loop(0, dims.ceildiv(self.channels, b.lanes)) as vector:
            places = [[row * span + n, patch, vector * b.lanes + b.lane] for n in range(span)]
            for place, element in zip(places, input_transform([self.inputs.load(*place) for place in places])):
                self.inputs.store(place, element)
        halves = (self.b.holds((start + self.op.size // 2 + 1, n)) for start, n in zip((top, left), self.out_size))
        is_safe = magnitudes.are_safe(*halves)
        with b.when(~is_safe):
            self._copy_input(patch, image, top, left)
        return is_safe

    def transform_output(self, chunk: Dim, patch: Dim) -> None:
        b, span, (height, width), (image, top, left) = self.b, self.span, self.out_size, self.corner(patch)
        with b.loop(0, span) as j:
            for column, _, _ in self.columns(chunk):
                places = [[i * span + j, patch, column] for i in range(span)]
                for place, element in zip(places, output_transform([self.outputs.load(*place) for place in places])):
                    self.outputs.store(place, element)
        with b.loop(0, dims.minimum(height - top, self.op.size), self.op.size) as row:
            for column, channel, mask in self.columns(chunk):
                sums = [self.outputs.load(row * span + n, patch, column) for n in range(span)]
                for n, element in enumerate(output_transform(sums)):
                    with b.when(b.holds((left + n + 1, width))):
                        at = b.alias(top + row, height), b.alias(left + n, width)
                        self.e.finish([image, *at, channel], self.result_of(element), mask)

    def result_of(self, total: Reg) -> Reg:
        return total

    # For a patch that is not safe, the planes hold pixels instead.

    def _copy_input(self, patch: Dim, image: Dim, top: Dim, left: Dim) -> None:
        with self.b.loop(0, self.span) as i, self.b.loop(0, self.span) as j:
            for channel, mask in loops.vectors(self.b, self.channels):
                element = self._pixel(image, self.tap(0, top + i), self.tap(1, left + j), channel, mask)
                self.inputs.store([i * self.span + j, patch, channel], element)

    def convolve_directly(self, chunk: Dim, patch: Dim) -> None:
        """Two by two outputs make the rows of a tile."""

        def load_a(pixel: Dim, ky: Dim, kx: Dim, channel: Dim) -> Reg:
            return self.inputs.load(pixel + ky * self.span + kx, patch, channel)

        def load_b(ky: Dim, kx: Dim, channel: Dim, lane: Dim) -> Reg:
            return self.e.at(self.plain, [chunk * self.panels + panel, ky * 3 + kx, channel, lane])

        b, lanes, k_shape = self.b, self.lanes, (3, 3, self.channels)
        with b.loop(0, self.panels) as panel, b.loop(0, self.op.size // 2) as y, b.loop(0, self.op.size // 2) as x:
            pixels = [(2 * y + i) * self.span + 2 * x + j for i in range(2) for j in range(2)]
            for pixel, totals in zip(pixels, tiles.microkernel(b, FLOAT32, pixels, lanes, k_shape, load_a, load_b)):
                self.store_sums(pixel, patch, panel, totals)
        self._copy_output(chunk, patch)

    def _copy_output(self, chunk: Dim, patch: Dim) -> None:
        b, size, (height, width), (image, top, left) = self.b, self.op.size, self.out_size, self.corner(patch)
        with b.loop(0, dims.minimum(height - top, size)) as i, b.loop(0, dims.minimum(width - left, size)) as j:
            at = b.alias(top + i, height), b.alias(left + j, width)
            for column, channel, mask in self.columns(chunk):
                self.e.finish([image, *at, channel], self.outputs.load(i * self.span + j, patch, column), mask)


def _blocking(patches: Dim, max_block_m: int, chunks: Dim) -> tuple[Dim, Dim]:
    """block_m and block_n: the patches and the chunks of one task."""
    m_blocks = dims.ceildiv(patches, max_block_m)
    few = dims.less(m_blocks, 2 * THREADS)  # then threads split the output channels, and each transforms the input
    m_blocks = dims.select(few, m_blocks, dims.ceildiv(m_blocks, THREADS) * THREADS)
    block_m = dims.maximum(dims.ceildiv(patches, dims.maximum(m_blocks, 1)), 1)
    return block_m, dims.ceildiv(chunks, dims.maximum(few * THREADS, 1))
