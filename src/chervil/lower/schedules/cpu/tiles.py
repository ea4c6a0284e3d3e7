"""The register tile: rows of one matrix times a panel of another. Every dense schedule is built on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import DType
from chervil.ir.target import CpuTarget
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Builder, Reg, both
from chervil.lower.schedules.cpu.context import lanes_of
from chervil.lower.schedules.size_estimates import estimate

_MAX_ROWS = 8  # each row needs an address register


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    block_bytes: int  # of the panels that stay in the core's cache while rows go by

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def choose_tile(target: CpuTarget, dtype: DType, columns: Dim) -> Tile:
    """The tile that fills the registers and wastes the fewest lanes on `columns`."""
    lanes, registers = lanes_of(target, dtype), target.vector_registers

    def cycles_per_row(tile: Tile) -> float:
        # Two FMA pipes with a latency of four cycles, and two loads a cycle.
        step = max(tile.rows * tile.vectors / 2, 4, (tile.rows + tile.vectors) / 2)
        return -(-estimate(columns) // tile.columns) * step / tile.rows

    widths: tuple[int, ...] = (2, 3, 1) if registers <= 16 else (4, 3, 2, 1)
    widths = (target.tile_vectors,) if target.tile_vectors else widths
    block = target.cache_bytes * (target.block_eighths or 2) // 8
    tiles = (Tile(min((registers - 1 - n) // n, _MAX_ROWS if n < 4 else 6), n, lanes, block) for n in widths)
    return min(tiles, key=cycles_per_row)


class RowTiles:
    """Cuts rows into tiles of two heights that differ by one, so that no short tile is left to run slowly."""

    def __init__(self, rows: Dim, most: int, may_be_one: bool = False) -> None:
        self.rows, self.count = rows, dims.ceildiv(rows, most)
        self.height = -(-rows // max(-(-rows // most), 1)) if isinstance(rows, int) else most
        self.tall = dims.maximum(rows - self.count * (self.height - 1), 0)
        # With only a few rows even the lower tiles overshoot. They then compute the last row again.
        self._exact = isinstance(rows, int) or dims.at_most((most - 1) ** 2, rows)
        smallest = dims.substitute(rows, dict.fromkeys(dims.symbols_of(rows), 1))
        self._single = may_be_one and not self._exact and smallest == 1  # as when decoding, which is worth a variant

    def each(self, b: Builder, first: Dim = 0, stop: Dim | None = None) -> Iterator[tuple[Dim, list[Dim]]]:
        """A tile's number and its rows, for the tiles from `first` to below `stop`."""
        stop = self.count if stop is None else stop
        if self.tall != 0:
            with b.loop(first, dims.minimum(stop, self.tall), self.tall) as number:
                yield number, [b.alias(number * self.height + row, self.rows) for row in range(self.height)]
        if self.tall != self.count:
            alone = b.index(self.rows).equals(1) if self._single else None
            with b.when(None if alone is None else ~alone):
                with b.loop(dims.maximum(first, self.tall), stop, self.count) as number:
                    rows = [number * (self.height - 1) + self.tall + row for row in range(self.height - 1)]
                    if not self._exact:
                        rows = [b.bind(b.index(dims.minimum(row, self.rows - 1)), self.rows) for row in rows]
                    yield number, [b.alias(row, self.rows) for row in rows]
            if alone is not None:
                with b.when(alone):
                    yield 0, [0]


def multiply(
    b: Builder,
    dtype: DType,
    size: tuple[int, int],
    depth: Shape,
    left: Callable[[int, Sequence[Dim]], Reg],
    right: Callable[[int, Sequence[Dim]], Reg],
    prefetch: Callable[[Sequence[Dim]], None] | None = None,
    function: str = "fma",
) -> list[list[Reg]]:
    """The sums over all `k` in `depth` of the scalar left(row, k) times the vector right(number, k)."""
    height, vectors = size
    zero = b.constant(0, dtypes.compute_type(dtype), b.lanes)
    chains = max(min(8 // (height * vectors), loops.UNROLLED), 1)  # a small tile has too few sums to hide their latency
    sums = [[[b.variable(zero) for _ in range(chains)] for _ in range(vectors)] for _ in range(height)]

    for part, k in loops.nest(b, depth):
        columns = [right(n, k) for n in range(vectors)]
        if prefetch and (part % 2 == 0 or height == 1 or vectors * b.lanes > 32):
            prefetch(k)
        for row, totals in enumerate(sums):
            scalar = left(row, k)
            for column, total in zip(columns, totals):
                total[part % chains].set(scalar.apply(function, column, total[part % chains].get()))

    return [[reduce(Reg.__add__, (chain.get() for chain in total)) for total in totals] for totals in sums]


def columns_of(b: Builder, start: Dim, vectors: int, extent: Dim) -> Iterator[list[tuple[Dim, Reg | None]]]:
    """For a panel from column `start`, a multiple of its width: each vector's columns and mask.

    Only the last panel can need masks, so it is a variant of its own.
    """
    width = vectors * b.lanes
    rest = extent % width
    if not dims.at_most(extent, width - 1):
        with b.when(None if rest == 0 else b.holds((start + width, extent))):
            yield [(b.alias(start + n * b.lanes + b.lane, extent), None) for n in range(vectors)]
    if rest == 0:
        return
    cases = [(extent - 1) % width // b.lanes + 1] if isinstance(extent, int) else range(1, vectors + 1)
    left = rest if isinstance(extent, int) else extent - start
    for count in cases:
        fits = b.holds(((count - 1) * b.lanes + 1, left), (left, count * b.lanes))
        with b.when(both(b.holds((extent + 1, start + width)), fits)):
            masks = [None] * (count - 1) + [b.holds(((count - 1) * b.lanes + b.lane + 1, left))]
            yield [(b.alias(start + n * b.lanes + b.lane, extent), mask) for n, mask in enumerate(masks)]
