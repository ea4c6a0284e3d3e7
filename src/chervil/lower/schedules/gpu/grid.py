"""How the GPU schedules divide work: among threads, into vectors, and over several launches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from chervil.ir import dims
from chervil.ir.dims import Dim, Shape
from chervil.ir.plan import ROUND
from chervil.ir.target.gpu import GpuTarget, Tuning
from chervil.lower.codegen import loops
from chervil.lower.codegen.builder import Reg, Var
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.context import ScheduleContext, Scheduled
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.size_estimates import estimate

_LOAD_LANES = 4  # of a GPU's widest load; a device with more lanes has vector arithmetic too


class GpuContext(ScheduleContext[GpuTarget]):
    def start(self, lanes: int, workgroup_size: int | None = None) -> tuple[Elements, GpuBuilder]:
        b = GpuBuilder(lanes, workgroup_size or self.target.tuning.workgroup_size, self.target)
        return Elements(self.group, self.in_memory, self.target, b), b


def only_if(condition: Dim, launch: Scheduled) -> Scheduled:
    """A launch that has no workgroups where `condition` is 0 rather than 1."""
    return replace(launch, tasks=condition * launch.tasks, flops=condition * launch.flops)


def dividing_lanes(tuning: Tuning, *lengths: Dim) -> int:
    """The widest vectors that fill these lengths exactly."""
    widths = (tuning.lanes >> halvings for halvings in range(3))
    return next((n for n in widths if n >= _LOAD_LANES and all(length % n == 0 for length in lengths)), 1)


def lanes_for(tuning: Tuning, length: Dim) -> int:
    """A masked last vector is worth its cost only on a device with vector arithmetic."""
    lanes = dividing_lanes(tuning, length)
    return tuning.lanes if lanes == 1 and _LOAD_LANES < tuning.lanes <= estimate(length) else lanes


def vector_at(b: GpuBuilder, start: Dim, extent: Dim) -> Iterator[tuple[Dim, Reg | None]]:
    """The index and mask of the vector at `start`, a multiple of the lanes: once whole, and once as a masked tail."""
    position = b.alias(start + b.along, extent)
    with b.when(b.holds((start + b.lanes, extent))):
        yield position, None
    if extent % b.lanes != 0:
        with b.when(b.holds((start + 1, extent), (extent + 1, start + b.lanes))):
            yield position, b.holds((start + b.lane + 1, extent))


def clamped(b: GpuBuilder, position: Dim, extent: Dim) -> Dim:
    """The position, or the last one: spare threads repeat a read where they cannot skip it."""
    if extent == 1 or dims.at_most(position + 1, extent):
        return b.alias(position, extent)
    return b.bind(b.index(dims.minimum(position, extent - 1)), extent)


def workgroups_for(b: GpuBuilder, shape: Shape) -> Dim:
    return dims.ceildiv(dims.product(shape), b.workgroup_size)


@contextmanager
def thread_index(b: GpuBuilder, shape: Shape) -> Iterator[list[Dim]]:
    """Gives each thread an index of `shape`. Neighbouring threads differ along its last axis."""
    count = dims.product(shape)
    with b.when(None if count % b.workgroup_size == 0 else b.holds((b.global_thread + 1, count))):
        yield b.unflatten(b.alias(b.global_thread, count), shape)


class Rounds:
    """A loop that takes several launches where it would pass `max_trip_count`, and spills its variables between."""

    def __init__(self, context: GpuContext, e: Elements, b: GpuBuilder, extent: Dim, inner_trips: Dim = 0) -> None:
        limit = context.target.max_trip_count * 3 // 4
        self._e, self._b, self._extent, self._size = e, b, extent, dims.maximum(limit // (inner_trips + 1), 1)
        fits = not limit or dims.at_most(extent, self._size)
        self.count = 1 if fits else dims.maximum(dims.ceildiv(extent, self._size), 1)

    @contextmanager
    def loop(self, variables: Sequence[Var], workgroups: Dim) -> Iterator[Dim]:
        e, b = self._e, self._b
        if self.count == 1:
            with b.loop(0, self._extent) as position:
                yield position
            return
        per_thread = len(variables) * b.lanes
        size = dims.less(1, self.count) * workgroups * b.workgroup_size * per_thread
        spills = [
            (x, e.scratch("kept", x.dtype, size), b.global_thread * per_thread + n * b.lanes + b.along)
            for n, x in enumerate(variables)
        ]
        with b.when(b.holds((1, ROUND))):
            for variable, memory, offset in spills:
                variable.set(b.load(memory, offset))
        with loops.block(b, ROUND, self._size, self._extent) as position:
            yield position
        with b.when(b.holds((ROUND + 2, self.count))):
            for variable, memory, offset in spills:
                b.store(memory, offset, variable.get())

    def is_last(self) -> Reg | None:
        return None if self.count == 1 else self._b.holds((self.count, ROUND + 1))
