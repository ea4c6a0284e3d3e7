"""Matrix products and dense convolutions: a register tile for each worker, over packed panels.

A convolution is an implicit product: its left operand is a view of sliding windows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32, DType
from chervil.ir.graph import TensorType, Value
from chervil.ir.target import GpuTarget, Tuning
from chervil.lower.codegen.builder import Reg, Var, both, flatten, unflatten
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu import grid
from chervil.lower.schedules.gpu.grid import Context, Rounds
from chervil.lower.schedules.size_estimates import estimate
from chervil.lower.select import im2col, views, weights

_UNROLLED = 4
_SLICED_WORKERS = 256
_MIN_SLICES = 4


@dataclass(frozen=True)
class TiledProduct(views.ReadsPadding):
    """[*batch, *rows, *depth] times the packed [*batch, panels, depth, panel width] is [*batch, *rows, columns].

    Packed bytes may come with scales and offsets, which have a row for each `block` steps of the depth.
    """

    kind: str
    depth_rank: int
    columns: Dim
    tile: Tuning
    dtype: DType  # of the result, which may be wider than the operands
    block: int = 0

    def infer(self, *inputs: TensorType) -> TensorType:
        return replace(im2col.product_type(inputs[0], inputs[1], self.depth_rank, self.columns), dtype=self.dtype)

    @property
    def label(self) -> str:
        return self.kind


def from_matmul(a: Value, b: Value, target: GpuTarget) -> Value:
    a, b = im2col.matrices(views.before_upcast(a), b)
    # A piece of a split weight needs memory of its own, or the whole would go to the device.
    is_weight = isinstance(ops.under_views(a)[0].op, ops.Constant) and weights.is_constant(a)
    return _product("matmul", views.stored(a) if is_weight else views.with_even_steps(a), 1, b, target)


def from_conv(conv: ops.Conv, x: Value, w: Value, target: GpuTarget) -> Value:
    form = im2col.ConvAsProduct(conv, x.type, w.type)
    x = views.before_upcast(x)
    padded = build.pad(x, form.pads)
    # Staging tests each element for padding once. Without it the test would be in the innermost loop.
    if padded is not x and not target.tuning.staged:
        padded = views.stored(padded)
    return form.result(_product("conv", form.left(padded), form.depth_rank, form.right(w), target))


def _product(kind: str, a: Value, depth_rank: int, b: Value, target: GpuTarget) -> Value:
    tile = _tile(target, a.dtype, dims.product(a.shape[b.rank - 2 : -depth_rank]), b.shape[-1])
    op, matrices = TiledProduct(kind, depth_rank, b.shape[-1], tile, b.dtype), [weights.min_bytes(b)]
    if blocks := weights.quantized(b):
        op = replace(op, kind=f"{kind}_dequantizing", block=blocks.length)
        matrices = [build.constant(x) for x in (blocks.codes, blocks.scales, blocks.offsets)]
    return build.apply(op, a, *(views.stored(im2col.packed(x, _width(tile))) for x in matrices))


def _width(tile: Tuning) -> int:
    return tile.across * tile.vectors * tile.lanes


def _tile(target: GpuTarget, dtype: DType, rows: Dim, columns: Dim) -> Tuning:
    """The target's tile, cut down for a product that would leave much of it empty."""
    tile = target.tuning
    lanes = grid.lanes_for(tile, columns)
    tile = replace(tile, lanes=lanes, vectors=tile.vectors * min(tile.lanes // lanes, 4 if tile.lanes <= 4 else 1))
    if (most := dims.bounds(columns)[1]) < 1 << 24:
        while tile.across > 1 and _width(tile) >= 2 * most:
            tile = replace(tile, across=tile.across // 2, down=tile.down * 2)
        panels = -(-int(most) // _width(tile))
        tile = replace(tile, vectors=-(-int(most) // (panels * tile.across * lanes)))
    while tile.rows * tile.down >= 2 * dims.bounds(rows)[1] and tile.rows * tile.down > 1:
        tile = replace(tile, rows=tile.rows // 2) if tile.rows > 1 else replace(tile, down=tile.down // 2)
    room = target.shared_bytes // max(dtypes.compute_type(dtype).itemsize, 4)
    while tile.staged and tile.down * tile.rows * (tile.staged + lanes) + tile.staged * _width(tile) > room:
        tile = replace(tile, staged=tile.staged // 2 if tile.staged > lanes else 0)
    return replace(tile, staged=0) if tile.down == 1 else tile  # no other worker would read what one staged


def schedule(context: Context) -> Iterator[Scheduled]:
    """Where the sizes decide which kernel is better, both are launched, and one has no tasks."""
    op, target = context.anchor.op, context.target
    assert isinstance(op, TiledProduct)
    shape = _Shape(context)
    blocks = dims.product(shape.places(op.tile.down * op.tile.rows))
    least = dims.evaluate(blocks, {x: max(x.low or 1, 1) for x in dims.symbols_of(blocks)})
    tile = _sliced_tile(op.tile, shape, target) if least < op.tile.groups else None
    is_sliced = dims.less(blocks, op.tile.groups) if tile else 0
    if tile and is_sliced != 0:
        launch = _SlicedProduct(context, tile).write()
        yield replace(launch, tasks=is_sliced * launch.tasks, flops=is_sliced * shape.flops)
    if is_sliced != 1:
        launch = _BlockProduct(context).write()
        yield replace(launch, tasks=(1 - is_sliced) * launch.tasks, flops=(1 - is_sliced) * launch.flops)


class _Shape:
    def __init__(self, context: Context) -> None:
        op, (self.left, self.right, *self.decoding) = context.anchor.op, context.anchor.inputs
        assert isinstance(op, TiledProduct)
        self.context, self.op, result = context, op, context.anchor.output
        self.batch, self.row_shape = result.shape[: self.right.rank - 3], result.shape[self.right.rank - 3 : -1]
        self.rows, self.depth = dims.product(self.row_shape), self.left.shape[-op.depth_rank :]
        self.dtype = dtypes.compute_type(self.left.dtype)
        self.flops = 2 * result.type.size * dims.product(self.depth)

    def places(self, height: int) -> tuple[Dim, ...]:
        """The matrices, bands of so many rows, and panels."""
        return *self.batch, dims.ceildiv(self.rows, height), self.right.shape[-3]

    @property
    def step(self) -> int:
        """How much of the depth is unrolled, without workgroup memory."""
        inner = self.depth[-1]
        few = isinstance(inner, int) and 0 < inner < 2 * _UNROLLED
        return estimate(inner) if few else _UNROLLED if inner % _UNROLLED == 0 else 1

    @property
    def steps(self) -> tuple[Dim, ...]:
        return *self.depth[:-1], self.depth[-1] // self.step


def _sliced_tile(tile: Tuning, shape: _Shape, target: GpuTarget) -> Tuning | None:
    """The workgroup of a `_SlicedProduct`, where `down` counts the slices. None if the depth is too short for one."""
    steps = dims.product(shape.steps)
    if tile.vectors != 1 or (target.max_trip_count and not dims.at_most(steps, target.max_trip_count)):
        return None
    workgroup_size, across = min(_SLICED_WORKERS, target.max_workgroup_size), tile.across
    fitting = target.shared_bytes // (workgroup_size * tile.lanes * max(shape.dtype.itemsize, 4))
    rows = int(max(min(target.tuning.rows, dims.bounds(shape.rows)[1], fitting), 1))
    blocks = estimate(dims.product(shape.places(rows)))
    while across % 8 == 0 and blocks * tile.across // across < tile.groups:
        across //= 2
    slices = min(workgroup_size // across, 1 << max(estimate(steps).bit_length() - 2, 0))
    return replace(tile, rows=rows, down=slices, across=across) if slices >= _MIN_SLICES else None


class _Product(_Shape):
    """What both kernels do. Each sets `matrix`, `panel`, `top`, and its worker's rows and columns."""

    matrix: list[Dim]
    panel: Dim
    top: Dim
    own_rows: Sequence[Dim]
    own_columns: Sequence[Dim]

    def __init__(self, context: Context, tile: Tuning) -> None:
        super().__init__(context)
        self.tile = tile
        self.e, self.b = context.start(tile.lanes, tile.down * tile.across)
        zero = self.b.constant(0, self.dtype, tile.lanes)
        self.sums = [[self.b.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def _multiply(self, places: Sequence[Sequence[Dim]], index: Sequence[Dim]) -> None:
        """One of the `steps`, with operands from the buffers."""
        b, (*taps, first) = self.b, (*index[:-1], index[-1] * self.step)
        whole_vectors = self.step == b.lanes and views.strides_of(self.left)[-1] == 1
        loaded = [self._left(place, [*taps, first + b.along]) for place in places] if whole_vectors else []
        for n in range(self.step):
            k = [*taps, first + n]
            columns = [self._right(flatten(k, self.depth), start) for start in self.own_columns]
            for row, place in enumerate(places):
                _accumulate(self.sums[row], loaded[row].extract(n) if loaded else self._left(place, k), columns)

    def _finish(self, row: Sequence[Dim], start: Dim, total: Var) -> None:
        for column, mask in grid.vector_at(self.b, self.panel * _width(self.op.tile) + start, self.op.columns):
            self.e.finish([*self.matrix, *row, column], total.get(), mask)

    def _row(self, own: Dim) -> list[Dim]:
        return unflatten(grid.clamped(self.b, self.top + own, self.rows), self.row_shape)

    def _left(self, row: Sequence[Dim], k: Sequence[Dim]) -> Reg:
        return self.e.lined_up(self.left, [*self.matrix, *row, *k])

    def _right(self, k: Dim, start: Dim) -> Reg:
        def read(x: Value, line: Dim) -> Reg:
            return self.e.lined_up(x, [*self.matrix, self.panel, line, start + self.b.along])

        if not self.decoding:
            return read(self.right, k).cast(self.dtype)
        scale, offset = (read(x, k // self.op.block) for x in self.decoding)
        return read(self.right, k).cast(INT32).cast(self.dtype).fma(scale, offset)


class _SlicedProduct(_Product):
    """For few rows and columns. Workers take slices of the depth, and add their sums up in a fixed order."""

    def write(self) -> Scheduled:
        b, tile = self.b, self.tile
        places = (*self.places(tile.rows), self.op.tile.across // tile.across)
        *self.matrix, band, self.panel, part = b.task(*places)
        self.top = band * tile.rows
        own_slice, x = b.unflatten(b.thread, (tile.down, tile.across))
        self.own_columns = [(part * tile.across + x) * tile.lanes]
        rows, count = [self._row(own) for own in range(tile.rows)], dims.product(self.steps)
        with b.loop(0, dims.ceildiv(count, tile.down)) as number:
            position = number * tile.down + own_slice
            with b.when(None if count % tile.down == 0 else b.holds((position + 1, count))):
                self._multiply(rows, b.unflatten(b.alias(position, count), self.steps))
        board = b.shared(self.dtype, tile.rows * b.workgroup_size * tile.lanes)
        for row, (total,) in enumerate(self.sums):
            b.store(board, (row * b.workgroup_size + b.thread) * tile.lanes + b.along, total.get())
        b.barrier()
        with b.loop(0, -(-tile.rows // tile.down)) as number:
            own = number * tile.down + own_slice
            with b.when(b.holds((own + 1, tile.rows), (self.top + own + 1, self.rows))):
                total = b.variable(b.constant(0, self.dtype, tile.lanes))
                with b.loop(0, tile.down) as other:
                    place = own * b.workgroup_size + other * tile.across + x
                    total.set(total.get() + b.load(board, place * tile.lanes + b.along))
                index = b.unflatten(b.alias(self.top + own, self.rows), self.row_shape)
                self._finish(index, self.own_columns[0], total)
        return Scheduled(self.e, dims.product(places))


class _BlockProduct(_Product):
    """A workgroup takes a block of the result, and each worker the whole depth of its tile."""

    def __init__(self, context: Context) -> None:
        assert isinstance(context.anchor.op, TiledProduct)
        super().__init__(context, context.anchor.op.tile)
        b, tile = self.b, self.tile
        places = self.places(tile.down * tile.rows)
        self.tasks = dims.product(places)
        *self.matrix, band, self.panel = b.task(*places)
        self.top = band * tile.down * tile.rows
        y, x = b.unflatten(b.thread, (tile.down, tile.across))
        # Within the workgroup's block. Neighbouring workers have neighbouring vectors.
        self.own_rows = [y * tile.rows + row for row in range(tile.rows)]
        self.own_columns = [(n * tile.across + x) * tile.lanes for n in range(tile.vectors)]
        self.has_rows = b.holds((self.top + self.own_rows[0] + 1, self.rows))

    def write(self) -> Scheduled:
        e, b = self.e, self.b
        rounds = self._staged() if self.tile.staged else self._direct()
        for own, sums in zip(self.own_rows, self.sums):
            with b.when(both(rounds.is_last(b), b.holds((self.top + own + 1, self.rows)))):
                row = b.unflatten(b.alias(self.top + own, self.rows), self.row_shape)
                for start, total in zip(self.own_columns, sums):
                    self._finish(row, start, total)
        return Scheduled(e, self.tasks, self.flops // rounds.count, rounds.count)

    def _direct(self) -> Rounds:
        """Each worker reads its operands from the buffers."""
        b, steps, outer = self.b, self.steps, self.depth[:-1]
        rounds = Rounds(self.context, dims.product(steps))
        places = [self._row(own) for own in self.own_rows]
        with b.when(self.has_rows):
            if rounds.count == 1 and dims.at_most(8, steps[-1]):
                with b.loop(0, dims.product(outer)) as tap, b.loop(0, steps[-1]) as number:
                    self._multiply(places, [*b.unflatten(tap, outer), number])
            else:
                with rounds.loop(self.e, b, [x for sums in self.sums for x in sums], self.tasks) as position:
                    self._multiply(places, b.unflatten(position, steps))
        return rounds

    def _staged(self) -> Rounds:
        """The workgroup copies a block of each operand to shared memory, from which each element is read many times."""
        e, b, tile = self.e, self.b, self.tile
        depth, height, width = dims.product(self.depth), tile.down * tile.rows, _width(tile)
        line = tile.staged + tile.lanes  # so that the rows start in different banks
        near_left, near_right = b.shared(self.dtype, height * line), b.shared(self.dtype, tile.staged * width)
        chunks = dims.ceildiv(depth, tile.staged)
        rounds = Rounds(self.context, chunks, tile.staged // tile.lanes + 1)
        run = tile.lanes if self.depth[-1] % tile.lanes == 0 and views.strides_of(self.left)[-1] == 1 else 1
        along = b.along if run > 1 else 0
        zero = b.constant(0, self.dtype)

        with rounds.loop(e, b, [x for sums in self.sums for x in sums], self.tasks) as chunk:

            def exists(k: Dim) -> Reg | None:
                return None if depth % tile.staged == 0 else b.holds((chunk * tile.staged + k + 1, depth))

            for row, number in self._shares(height, tile.staged // run):
                *taps, last = b.unflatten(
                    b.alias(chunk * (tile.staged // run) + number, depth // run),
                    (*self.depth[:-1], self.depth[-1] // run),
                )
                element = b.variable(zero, run)
                with b.when(exists(number * run)):
                    element.set(self._left(self._row(row), [*taps, last * run + along]))
                b.store(near_left, row * line + number * run + along, element.get())
            for k, number in self._shares(tile.staged, width // tile.lanes):
                element = b.variable(zero, tile.lanes)
                with b.when(exists(k)):
                    element.set(self._right(b.alias(chunk * tile.staged + k, depth), number * tile.lanes))
                b.store(near_right, k * width + number * tile.lanes + b.along, element.get())
            b.barrier()
            with b.when(self.has_rows), b.loop(0, tile.staged // tile.lanes) as step:
                loaded = [b.load(near_left, row * line + step * tile.lanes + b.along) for row in self.own_rows]
                for n in range(tile.lanes):
                    start = (step * tile.lanes + n) * width + b.along
                    columns = [b.load(near_right, start + column) for column in self.own_columns]
                    for sums, vector in zip(self.sums, loaded):
                        _accumulate(sums, vector.extract(n), columns)
            b.barrier()
        return rounds

    def _shares(self, height: int, width: int) -> Iterator[list[Dim]]:
        """The places of a block that this worker fills."""
        b = self.b
        for start in range(0, height * width, b.workgroup_size):
            with b.when(b.holds((start + b.thread + 1, height * width))):
                yield b.unflatten(b.alias(start + b.thread, height * width), (height, width))


def _accumulate(sums: Sequence[Var], scalar: Reg, columns: Sequence[Reg]) -> None:
    for total, column in zip(sums, columns):
        total.set(scalar.fma(column, total.get()))
