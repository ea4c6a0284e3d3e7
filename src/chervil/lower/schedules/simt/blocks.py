"""Runs the phases of one block, on a GPU and on a CPU."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from chervil.ir import dims, kernel, simt
from chervil.ir.dtypes import BOOL, INT32, DType
from chervil.ir.graph import TensorType
from chervil.ir.kernel import Access, Memory
from chervil.ir.plan import ALIGNMENT, THREADS
from chervil.ir.simt import Local
from chervil.ir.target import Target
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen import narrow_types
from chervil.lower.codegen.builder import Builder, Reg, Var
from chervil.lower.codegen.elements import Scratch
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.simt.memory import Location
from chervil.lower.schedules.simt.needs import Allocation, Needs
from chervil.lower.schedules.simt.phases import BlockBarrier, CollectiveLoop, ParallelRegion, Phase, regions
from chervil.lower.schedules.simt.thread import ThreadWriter

_PROBING_STEPS = 3


class GpuBlock(ThreadWriter):
    b: GpuBuilder

    def __init__(self, needs: Needs, operands: Sequence[TensorType], target: GpuTarget) -> None:
        super().__init__(needs, operands, b := GpuBuilder(1, needs.workgroup_size, target), target)
        self.rank, self._max_trip_count = b.thread, target.max_trip_count
        self._arrays = {x: b.shared(x.unit, x.length) for x in needs.of_kind("shared")}
        self._arrays |= {x: b.private(x.unit, x.length) for x in needs.of_kind("private")}
        self._writes_buffers = bool(needs.op.written)
        if needs.loops:
            # For each loop, the last iteration in which a thread voted to continue.
            self._votes, self._iterations = b.shared(INT32, len(needs.loops)), b.variable(b.constant(0, INT32))
            with b.when(b.holds((b.thread, 0))):
                for number in range(len(needs.loops)):
                    b.store(self._votes, number, b.constant(0, INT32))
            b.barrier()

    def locate(self, allocation: Allocation) -> Location:
        return Location(self._arrays[allocation], 0, allocation.nbytes, allocation.kind == "shared")

    def run(self, phases: Sequence[Phase]) -> None:
        for x in phases:
            if isinstance(x, ParallelRegion):
                self.write(x.statements)
            elif isinstance(x, BlockBarrier):
                self.b.emit(kernel.Barrier(x.covers_buffers and self._writes_buffers))
            else:
                self.b.repeat(partial(self._iteration, x))

    def _iteration(self, loop: CollectiveLoop) -> Reg:
        """Between two votes on one loop lies another barrier, so no thread votes while another still reads."""
        b, number = self.b, next(n for n, x in enumerate(self.needs.loops) if x is loop)
        self.run(loop.head)
        self._iterations.set(iteration := self._iterations.get() + 1)
        self.variables[loop.continues].set(continues := self.get(loop.continues) & self.faults.are_none())
        with b.when(continues):
            b.store(self._votes, number, iteration)
            self.count_steps(self.steps, self.needs.workgroup_size, loop.place)
        b.emit(kernel.UniformLoad((vote := b.fresh(INT32)).register, Access(self._votes, b.index(number).register)))
        self.run(loop.body)  # the last time with no thread active, since PoCL mishandles barriers in a branch
        return vote.equals(iteration)

    def finish(self) -> None:
        b = self.b
        if self._max_trip_count:
            # Once this driver has cut a loop short, every later one takes a single step. This one needs three.
            state, goal = b.variable(b.index(b.workgroup)), b.index(b.workgroup)
            steps = b.variable(b.constant(0, INT32))

            def step() -> Reg:
                state.set(state.get() * 5 + 1)
                steps.set(steps.get() + 1)
                return ~state.get().equals(goal)

            for _ in range(_PROBING_STEPS):
                goal = goal * 5 + 1
            b.repeat(step)
            with b.when(steps.get() < _PROBING_STEPS):
                problem = f"a thread needs more loop steps than the {self._max_trip_count:,} that this driver allows"
                self.faults.report(self.faults.site(f"{problem}; use more threads or a newer driver"))
        super().finish()


class CpuBlock(ThreadWriter):
    """Each of the pool's threads has scratch memory for a block's arrays and the variables that outlive a phase."""

    def __init__(self, needs: Needs, operands: Sequence[TensorType], target: Target) -> None:
        super().__init__(needs, operands, Builder(1), target)
        self._used = {id(x): self._variables_in(x) for x in needs.regions}
        seen = Counter(y for used in self._used.values() for y in used)
        looping = (y for loop in needs.loops for x in regions(loop.head + loop.body) for y in self._used[id(x)])
        kept = dict.fromkeys([*(x for x, n in seen.items() if n > 1), *looping, *(x.continues for x in needs.loops)])
        self._copies = needs.workgroup_size if len(needs.regions) > 1 or needs.loops else 1
        lengths: dict[Allocation | Local, tuple[DType, int]] = {x: (x.unit, x.length) for x in needs.of_kind("shared")}
        lengths |= {x: (x.unit, x.length * self._copies) for x in needs.of_kind("private")}
        lengths |= {x: (narrow_types.stored_type(x.dtype), needs.workgroup_size) for x in kept}
        self._starts: dict[Allocation | Local, tuple[DType, int]] = {}
        self._totals = Counter[DType]()
        for key, (dtype, length) in lengths.items():
            self._starts[key] = dtype, self._totals[dtype]
            self._totals[dtype] += length + -length % ALIGNMENT
        self._block_steps = self.b.variable(self.b.constant(0, INT32))

    def _variables_in(self, region: ParallelRegion) -> list[Local]:
        read = (y for x in simt.walk(region.statements) for y in simt.reads(x) if isinstance(y, Local))
        return [x for x in dict.fromkeys([*read, *simt.assigned(region.statements)]) if x in self.variables]

    def _scratch(self, key: Allocation | Local) -> tuple[Memory, dims.Dim]:
        dtype, start = self._starts[key]
        total = self._totals[dtype]
        return self.b.buffer(Scratch("block", dtype, THREADS * total), dtype), self.b.thread * total + start

    def locate(self, allocation: Allocation) -> Location:
        memory, start = self._scratch(allocation)
        is_copied = allocation.kind == "private" and self._copies > 1
        return Location(memory, start + self.rank * allocation.length * is_copied, allocation.nbytes, False)

    def run(self, phases: Sequence[Phase]) -> None:
        for x in phases:
            if isinstance(x, ParallelRegion):
                self._for_each_thread(x)
            elif isinstance(x, CollectiveLoop):
                self.b.repeat(partial(self._iteration, x))

    def _for_each_thread(self, region: ParallelRegion) -> None:
        b, changed = self.b, set(simt.assigned(region.statements))
        kept = [(x, *self._scratch(x)) for x in self._used[id(region)] if x in self._starts]
        with b.loop(0, self.needs.workgroup_size) as self.rank:
            self.steps.set(self._block_steps.get())
            for x, memory, start in kept:
                self.variables[x].set(b.load(memory, start + self.rank))
            self.write(region.statements)
            for x, memory, start in kept:
                if x in changed:
                    b.store(memory, start + self.rank, self.variables[x].get())

    def _iteration(self, loop: CollectiveLoop) -> Reg:
        b, (memory, start) = self.b, self._scratch(loop.continues)
        self.run(loop.head)
        any_continues: Var = b.variable(b.constant(False, BOOL))
        with b.loop(0, self.needs.workgroup_size) as rank:
            any_continues.set(any_continues.get() | b.load(memory, start + rank))
        with b.when(continues := any_continues.get() & self.faults.are_none()):
            self.run(loop.body)
            self.count_steps(self._block_steps, self.needs.workgroup_size, loop.place)
        return continues
