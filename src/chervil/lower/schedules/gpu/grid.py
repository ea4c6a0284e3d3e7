"""How the GPU schedules share work out: among workers, in vectors, within teams, and over several launches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim, Shape
from chervil.ir.dtypes import DType
from chervil.ir.plan import ROUND
from chervil.ir.target import GpuTarget, Tuning
from chervil.lower.codegen import functions, loops
from chervil.lower.codegen.builder import Reg, Var
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.context import Work
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.size_estimates import estimate

_WIDEST_LOAD = 4  # lanes; a device with more has vector arithmetic too


@dataclass(frozen=True)
class Context(Work):
    target: GpuTarget

    def start(self, lanes: int, workgroup_size: int | None = None) -> tuple[Elements, GpuBuilder]:
        b = GpuBuilder(lanes, workgroup_size or self.target.tuning.workgroup_size, self.target)
        return Elements(self.group, self.in_memory, self.target, b), b


def dividing_lanes(tuning: Tuning, *lengths: Dim) -> int:
    """The widest vectors that fill these lengths exactly."""
    widths = (tuning.lanes >> halvings for halvings in range(3))
    return next((n for n in widths if n >= _WIDEST_LOAD and all(length % n == 0 for length in lengths)), 1)


def lanes_for(tuning: Tuning, length: Dim) -> int:
    """Only vector arithmetic repays a last vector that needs masks."""
    lanes = dividing_lanes(tuning, length)
    return tuning.lanes if lanes == 1 and _WIDEST_LOAD < tuning.lanes <= estimate(length) else lanes


def vector_at(b: GpuBuilder, start: Dim, extent: Dim) -> Iterator[tuple[Dim, Reg | None]]:
    """The index and mask of the vector from `start`, a multiple of the lanes, in each variant that it can need."""
    position = b.alias(start + b.along, extent)
    with b.when(b.holds((start + b.lanes, extent))):
        yield position, None
    if extent % b.lanes != 0:
        with b.when(b.holds((start + 1, extent), (extent + 1, start + b.lanes))):
            yield position, b.holds((start + b.lane + 1, extent))


def clamped(b: GpuBuilder, position: Dim, extent: Dim) -> Dim:
    """The position, or the last one: spare workers repeat a read where they cannot skip it."""
    if extent == 1 or dims.at_most(position + 1, extent):
        return b.alias(position, extent)
    return b.bind(b.index(dims.minimum(position, extent - 1)), extent)


def groups_for(b: GpuBuilder, shape: Shape) -> Dim:
    return dims.ceildiv(dims.product(shape), b.workgroup_size)


@contextmanager
def one_each(b: GpuBuilder, shape: Shape) -> Iterator[list[Dim]]:
    """Gives each worker an index of `shape`. Neighbouring workers differ along its last axis."""
    count = dims.product(shape)
    with b.when(None if count % b.workgroup_size == 0 else b.holds((b.global_thread + 1, count))):
        yield b.unflatten(b.alias(b.global_thread, count), shape)


def team_size(tuning: Tuning, length: Dim, lanes: int) -> int:
    """A power of two that leaves each member a few vectors of the row."""
    return min(tuning.team, 1 << max((estimate(length) // lanes).bit_length() - 2, 0))


class Team:
    """Workers that share a row. All of them reach every barrier, so spare teams redo the last row but write nothing."""

    def __init__(self, b: GpuBuilder, size: int, rows: Shape) -> None:
        self._b, self._size = b, size
        count, teams = dims.product(rows), b.workgroup_size // size
        number = b.workgroup * teams + b.thread // size
        self.member = b.alias(b.thread % size, size)
        self.row = b.unflatten(clamped(b, number, count), rows)
        self.is_needed = b.holds((number + 1, count))
        self.tasks = dims.ceildiv(count, teams)

    def vectors(self, extent: Dim) -> Iterator[tuple[Dim, Reg | None]]:
        """This member's part of a row."""
        b = self._b
        with b.loop(0, self._steps(extent)) as step:
            yield from vector_at(b, (step * self._size + self.member) * b.lanes, extent)

    def reduce(
        self,
        function: str,
        dtype: DType,
        extent: Dim,
        read: Callable[[Dim, Reg | None], Reg],
        part: tuple[Dim, Dim] | None = None,
    ) -> Reg:
        """The reduction of a row, or of the `part` that has this start and length, for every member."""
        b, (first, length) = self._b, part or (0, extent)
        identity = b.constant(dtypes.identity_of(function, dtype), dtype, b.lanes)

        def element(step: Dim) -> Reg:
            result = b.variable(identity)
            for position, mask in vector_at(b, first + (step * self._size + self.member) * b.lanes, extent):
                result.set(read(position, mask) if mask is None else mask.select(read(position, mask), identity))
            return result.get()

        own = loops.reduce_axis(b, function, dtype, self._steps(length), element, b.lanes)
        return self.combine(function, functions.across_lanes(function, own))

    def combine(self, function: str, own: Reg) -> Reg:
        """A tree of a fixed shape, so the same inputs give the same bits."""
        b, half = self._b, self._size // 2
        if not half:
            return own
        board = b.shared(own.dtype, b.workgroup_size)
        b.store(board, b.thread, own)
        while half:
            b.barrier()
            with b.when(b.holds((self.member + 1, half))):
                b.store(
                    board,
                    b.thread,
                    functions.elementwise(function, b.load(board, b.thread), b.load(board, b.thread + half)),
                )
            half //= 2
        b.barrier()
        return b.load(board, b.thread - self.member)

    def _steps(self, length: Dim) -> Dim:
        return dims.ceildiv(length, self._size * self._b.lanes)


class Rounds:
    """A loop that takes several launches where the driver would cut it short. Its variables wait in scratch memory."""

    def __init__(self, context: Context, extent: Dim, trips_inside: Dim = 0) -> None:
        limit = context.target.max_trip_count * 3 // 4
        self._extent, self._size = extent, dims.maximum(limit // (trips_inside + 1), 1)
        self.count = dims.maximum(dims.ceildiv(extent, self._size), 1) if limit else 1
        if dims.at_most(extent, self._size):
            self.count = 1

    @contextmanager
    def loop(self, e: Elements, b: GpuBuilder, variables: Sequence[Var], tasks: Dim) -> Iterator[Dim]:
        if self.count == 1:
            with b.loop(0, self._extent) as position:
                yield position
            return
        room = len(variables) * b.lanes
        size = dims.less(1, self.count) * tasks * b.workgroup_size * room
        kept = [
            (x, e.scratch("kept", x.dtype, size), b.global_thread * room + n * b.lanes + b.along)
            for n, x in enumerate(variables)
        ]
        with b.when(b.holds((1, ROUND))):
            for variable, memory, place in kept:
                variable.set(b.load(memory, place))
        with loops.block(b, ROUND, self._size, self._extent) as position:
            yield position
        with b.when(b.holds((ROUND + 2, self.count))):
            for variable, memory, place in kept:
                b.store(memory, place, variable.get())

    def is_last(self, b: GpuBuilder) -> Reg | None:
        return None if self.count == 1 else b.holds((self.count, ROUND + 1))
