"""The MR x NR register tile and its microkernel: MR rows of A times a panel of B. Every dense schedule uses them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TypeAlias

from chervil.frozen import frozen
from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import DType
from chervil.ir.kernel import Opcode
from chervil.ir.target import CpuTarget
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Builder, Reg, both
from chervil.lower.size_estimates import estimate

Columns: TypeAlias = Sequence[tuple[Dim, Reg | None]]  # each vector's index along N, and its mask

_MAX_MR = 8  # each row needs an address register
_MIN_OVERLAPPED_TILES = 32


@frozen
class RegisterTile:
    mr: int
    vectors: int
    lanes: int

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes


def choose_tile(target: CpuTarget, dtype: DType, n: Dim, vectors: int = 0) -> RegisterTile:
    """The tile that fills the registers and wastes the fewest lanes on `n` columns. Tuning may fix its `vectors`."""
    lanes, registers = target.lanes(dtype), target.vector_registers

    def cycles_per_row(tile: RegisterTile) -> float:
        # Two FMA pipes with a latency of four cycles, and two loads a cycle.
        step = max(tile.mr * tile.vectors / 2, 4, (tile.mr + tile.vectors) / 2)
        return -(-estimate(n) // tile.nr) * step / tile.mr

    widths = (vectors,) if vectors else (2, 3, 1) if registers <= 16 else (4, 3, 2, 1)
    tiles = (RegisterTile(min((registers - 1 - x) // x, _MAX_MR if x < 4 else 6), x, lanes) for x in widths)
    return min(tiles, key=cycles_per_row)


class RowTiles:
    """Cuts M into tiles of two heights that differ by one, so that there is no short, slow remainder tile.

    A large M has one height, which halves the code, and its last tile computes a few rows of the one before again.
    """

    def __init__(self, m: Dim, mr: int, with_gemv: bool = False) -> None:
        """`with_gemv` adds a variant for a dynamic M that turns out to be 1, as when decoding."""
        self._m, self.count = m, dims.ceildiv(m, mr)
        self.height = -(-m // max(-(-m // mr), 1)) if isinstance(m, int) else mr
        self._taller = dims.maximum(m - self.count * (self.height - 1), 0)
        # With a small M even the shorter tiles overshoot. They then compute the last row again.
        min_m = _least_positive(m)
        self._exact = isinstance(m, int) or min_m >= (mr - 1) ** 2
        self._overlaps = min_m >= _MIN_OVERLAPPED_TILES * mr
        self._with_gemv = with_gemv and not self._exact

    @property
    def may_be_one_row(self) -> bool:
        return not self._exact and dims.substitute(self._m, dict.fromkeys(dims.symbols_of(self._m), 1)) == 1

    def each(self, b: Builder, first: Dim = 0, stop: Dim | None = None) -> Iterator[tuple[Dim, list[Dim]]]:
        """A tile's number and its rows, for the tiles from `first` to below `stop`."""
        m, stop = self._m, self.count if stop is None else stop
        if self._overlaps:
            with b.loop(first, stop, self.count) as number:
                start = number * self.height
                if m % self.height != 0:
                    start = b.bind(b.index(dims.minimum(start, m - self.height)))
                yield number, [b.alias(start + row, m) for row in range(self.height)]
            return
        if self._taller != 0:
            with b.loop(first, dims.minimum(stop, self._taller), self._taller) as number:
                yield number, [b.alias(number * self.height + row, m) for row in range(self.height)]
        if self._taller != self.count:
            is_gemv = b.index(m).equals(1) if self._with_gemv else None
            with b.when(None if is_gemv is None else ~is_gemv):
                with b.loop(dims.maximum(first, self._taller), stop, self.count) as number:
                    rows = [number * (self.height - 1) + self._taller + row for row in range(self.height - 1)]
                    if not self._exact:
                        rows = [b.bind(b.index(dims.minimum(row, m - 1)), m) for row in rows]
                    yield number, [b.alias(row, m) for row in rows]
            if is_gemv is not None:
                with b.when(is_gemv):
                    yield 0, [0]


def _least_positive(size: Dim) -> float:
    """A lower bound for when it is not 0: a multiple of 49 is then at least 49."""
    if len(terms := dims.terms_of(size)) != 1:
        return max(dims.bounds(size)[0], math.gcd(*terms.values()))
    ((atoms, coefficient),) = terms.items()
    return abs(coefficient) * math.prod(max(dims.bounds(atom)[0], 1) for atom in atoms)


def lane_columns(b: Builder, vectors: int) -> list[Dim]:
    """Each vector's columns within a panel."""
    return [vector * b.lanes + b.lane for vector in range(vectors)]


def microkernel(
    b: Builder,
    dtype: DType,
    rows: Sequence[object],
    columns: Sequence[object],
    k_shape: Shape,
    load_a: Callable[..., Reg],
    load_b: Callable[..., Reg],
    prefetch: Callable[[Sequence[Dim]], None] | None = None,
    opcode: Opcode = Opcode.FMA,
    unroll: int = 1,
) -> list[list[Reg]]:
    """For each row and column, the sum over K of the scalar load_a(row, *k) times the vector load_b(*k, column)."""
    mr, vectors, zero = len(rows), len(columns), b.constant(0, dtypes.compute_type(dtype), b.lanes)
    chains = max(min(8 // (mr * vectors), loops.UNROLLED), 1)  # a small tile has too few sums to hide their latency
    accumulators = [[[b.variable(zero) for _ in range(chains)] for _ in range(vectors)] for _ in range(mr)]

    for copy, k in loops.nest(b, k_shape, loops.UNROLLED if chains > 1 else unroll):
        b_vectors = [load_b(*k, column) for column in columns]
        if prefetch and (copy % 2 == 0 or mr == 1 or vectors * b.lanes > 32):
            prefetch(k)
        for row, totals in zip(rows, accumulators):
            a_scalar = load_a(row, *k)
            for b_vector, total in zip(b_vectors, totals):
                total[copy % chains].set(a_scalar.apply(opcode, b_vector, total[copy % chains].get()))

    return [[reduce(Reg.__add__, (chain.get() for chain in total)) for total in totals] for totals in accumulators]


def panel_columns(b: Builder, panel: Dim, vectors: int, n: Dim) -> Iterator[Columns]:
    """Yields once for each variant of a panel. Only the last panel can need masks, so it has variants of its own."""
    nr = vectors * b.lanes
    start, rest = panel * nr, n % nr
    if not dims.at_most(n, nr - 1):
        with b.when(None if rest == 0 else b.holds((start + nr, n))):
            yield [(b.alias(start + column, n), None) for column in lane_columns(b, vectors)]
    if rest == 0:
        return
    cases = [(n - 1) % nr // b.lanes + 1] if isinstance(n, int) else range(1, vectors + 1)
    remaining = rest if isinstance(n, int) else n - start
    for count in cases:
        fits = b.holds(((count - 1) * b.lanes + 1, remaining), (remaining, count * b.lanes))
        with b.when(both(b.holds((n + 1, start + nr)), fits)):
            masks = [None] * (count - 1) + [b.holds(((count - 1) * b.lanes + b.lane + 1, remaining))]
            yield [(b.alias(start + column, n), mask) for column, mask in zip(lane_columns(b, count), masks)]
