"""Matmuls on instructions that take several rows at once: Intel's AMX and Arm's i8mm.

Both need the rows of A side by side, which those of an im2col view are not. So a tile first copies them to scratch
memory, where the last axis of K is padded with zeros to whole steps, as it is in B.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from chervil.ir import build, dims, kernel, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import INT32
from chervil.ir.graph import Value
from chervil.ir.kernel import Access, Opcode
from chervil.ir.strides import flatten
from chervil.ir.target import CpuTarget
from chervil.ir.target.matrix import MMLA_INT8, MatrixInstruction
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Builder, Reg
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.cpu import tasks

Load = Callable[..., Reg]
VECTORS = 2  # of a panel: `TileMatMul` needs so many, and with more i8mm would spill


def unit_for(dot: MatrixInstruction, a: Value, b: Value, m: Dim, target: CpuTarget) -> MatrixInstruction | None:
    """For the words of a dot product, unless half of the unit's work would be padding."""
    words, lanes = a.shape[-1], target.lanes(INT32)
    if not isinstance(b.op, ops.Constant) or b.dtype != a.dtype or not isinstance(words, int) or 2 * words < lanes:
        return None
    fitting = (x for x in target.matrix_units if (x.a_type, x.b_type) == (dot.a_type, dot.b_type))
    return next((x for x in fitting if not dims.at_most(m, x.m - 1) and not dims.at_most(b.shape[-1], x.n - 1)), None)


def laid_out(b: Value, words: Dim, unit: MatrixInstruction, lanes: int) -> Value:
    """B [..., K, N], whose K is runs of so many words."""
    assert isinstance(b.op, ops.Constant) and isinstance(words, int)
    *batch, _, n = b.op.array.shape
    runs = b.op.array.reshape(*batch, -1, words, n)
    extra = -words % lanes, -n % 4 * (unit == MMLA_INT8)
    if any(extra):
        runs = np.pad(runs, [(0, 0)] * (runs.ndim - 2) + [(0, count) for count in extra])
    if unit == MMLA_INT8:  # in each block of 4 x 4, word (2q + s, 2p + h) moves to (2s + h, 2p + q): see `RowPairs`
        runs = runs.reshape(-1, 2, 2, runs.shape[-1] // 4, 2, 2).transpose(0, 2, 5, 3, 4, 1)
    return build.constant(runs.reshape(*batch, -1, n + extra[1]))


def steps_of(k_shape: Shape, lanes: int) -> Shape:
    """A step of K is one vector of words."""
    return (*k_shape[:-1], dims.ceildiv(k_shape[-1], lanes))


def _each_step(b: Builder, k_shape: Shape) -> Iterator[tuple[Dim, list[Dim], Reg | None]]:
    """Each step's number, its index along K and its mask."""
    with b.loop(0, dims.product(k_shape[:-1])) as run:
        outer = b.unflatten(run, k_shape[:-1])
        for word, mask in loops.vectors(b, k_shape[-1]):
            step = dims.substitute(b.resolve(word), {b.lane: 0}) // b.lanes
            yield flatten([*outer, step], steps_of(k_shape, b.lanes)), [*outer, word], mask


class AmxRows:
    """A block of rows of A, as the tiles that AMX loads."""

    def __init__(self, e: Elements, unit: MatrixInstruction, a: Value, k_shape: Shape) -> None:
        self._b, self._unit, self._k_shape, lanes = e.builder, unit, k_shape, e.builder.lanes
        self._steps, side = dims.product(steps_of(k_shape, lanes)), kernel.TileMatMul.SIDE
        shapes = (self._steps, side, lanes), (side, side)
        self._rows, self.sums = tasks.scratch_arrays(e, a.dtype, *shapes, name="tiles")

    def pack(self, row: Dim, load: Load) -> None:
        for step, k, mask in _each_step(self._b, self._k_shape):
            self._rows.store([step, row, self._b.lane], load(*k, mask=mask))

    def multiply(self, panel: Access) -> None:
        """Into `sums`. The rows that were not packed give sums that mean nothing."""
        steps = self._b.index(self._steps).register
        self._b.emit(kernel.TileMatMul(self._unit, self.sums.start, self._rows.start, panel, steps))


class RowPairs:
    """The rows of a register tile, for i8mm. A vector holds words 0 and 2, or 1 and 3, of a step of two rows.

    One of B holds them of columns 0 and 2, or 1 and 3. With those orders, interleaving is the only shuffle.
    """

    def __init__(self, e: Elements, a: Value, k_shape: Shape, max_rows: int) -> None:
        self._b, self._k_shape, self._steps = e.builder, k_shape, dims.product(steps_of(k_shape, e.builder.lanes))
        (self._pairs,) = tasks.scratch_arrays(e, a.dtype, (self._steps, -(-max_rows // 2), 2, 4), name="pairs")

    def pack(self, rows: Sequence[Load]) -> None:
        for step, k, mask in _each_step(self._b, self._k_shape):
            words = [load(*k, mask=mask).splat(4) for load in rows]
            for pair, first in enumerate(words[::2]):
                second = words[min(2 * pair + 1, len(words) - 1)]
                for half, vector in enumerate(_interleaved(*_interleaved(first, second))):
                    self._pairs.store([step, pair, half, self._b.lane], vector)

    def multiply(self, rows: int, columns: Sequence[Dim], load_b: Load) -> list[list[Reg]]:
        """Like `tiles.microkernel`. `load_b` takes a word of the padded K, and a column."""
        b, pairs, zero = self._b, range(-(-rows // 2)), self._b.constant(0, INT32, 4)
        sums = [[[b.variable(zero) for _ in range(2)] for _ in columns] for _ in pairs]
        with b.loop(0, self._steps) as step:
            for half in range(2):
                a_vectors = [self._pairs.load(step, pair, half, b.lane) for pair in pairs]
                for number, column in enumerate(columns):
                    for parity in range(2):
                        b_vector = load_b(4 * step + 2 * half + parity, column)
                        for a_vector, total in zip(a_vectors, (x[number][parity] for x in sums)):
                            total.set(a_vector.apply(Opcode.MMLA_INT8, b_vector, total.get()))
        by_pair = (zip(*(_interleaved(even.get(), odd.get()) for even, odd in totals)) for totals in sums)
        return [list(row) for both in by_pair for row in both][:rows]


def _interleaved(x: Reg, y: Reg) -> list[Reg]:
    b = x.builder
    return [b.pure(Opcode.INTERLEAVE, (x, y, b.constant(half, INT32)), x.dtype, x.lanes) for half in range(2)]
