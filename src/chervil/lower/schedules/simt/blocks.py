"""Runs the phases of one block, on a GPU and on a CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from chervil.ir import dims, kernel, simt
from chervil.ir.dtypes import BOOL, INT32, DType
from chervil.ir.graph import TensorType
from chervil.ir.kernel import Access, Memory
from chervil.ir.plan import ALIGNMENT, THREADS
from chervil.ir.simt import Local
from chervil.ir.target import CpuTarget, GpuTarget
from chervil.lower.codegen import narrow_types
from chervil.lower.codegen.builder import Builder, Reg, Var
from chervil.lower.codegen.elements import Scratch
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.simt.memory import Located
from chervil.lower.schedules.simt.needs import Area, Needs
from chervil.lower.schedules.simt.phases import Alone, Barrier, Phase, Together, stretches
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
            # For each loop, the last turn in which a thread wanted to go on.
            self._votes, self._turn = b.shared(INT32, len(needs.loops)), b.variable(b.constant(0, INT32))
            with b.when(b.holds((b.thread, 0))):
                for number in range(len(needs.loops)):
                    b.store(self._votes, number, b.constant(0, INT32))
            b.barrier()

    def locate(self, area: Area) -> Located:
        if area.operand is None:
            return Located(self._arrays[area], 0, area.nbytes, area.kind == "shared")
        return Located(self.b.buffer(area.operand, area.unit), 0, self.nbytes[area.operand], True)

    def run(self, phases: Sequence[Phase]) -> None:
        for x in phases:
            if isinstance(x, Alone):
                self.write(x.statements)
            elif isinstance(x, Barrier):
                self.b.emit(kernel.Barrier(x.covers_buffers and self._writes_buffers))
            else:
                self.b.repeat(partial(self._turn_of, x))

    def _turn_of(self, loop: Together) -> Reg:
        """Between two votes on one loop lies another barrier, so no thread votes while another still reads."""
        b, number = self.b, next(n for n, x in enumerate(self.needs.loops) if x is loop)
        self.run(loop.head)
        self._turn.set(turn := self._turn.get() + 1)
        self.variables[loop.going].set(going := self.get(loop.going) & self.faults.are_none())
        with b.when(going):
            b.store(self._votes, number, turn)
            self.count_steps(self.steps, self.needs.workgroup_size, loop.place)
        b.emit(kernel.UniformLoad((vote := b.fresh(INT32)).register, Access(self._votes, b.index(number).register)))
        self.run(loop.body)  # the last time with no thread in it, since PoCL mishandles barriers in a branch
        return vote.equals(turn)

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
        self.faults.report()


class CpuBlock(ThreadWriter):
    """Each of the pool's threads has scratch memory for a block's arrays and the variables that outlive a phase."""

    def __init__(self, needs: Needs, operands: Sequence[TensorType], target: CpuTarget) -> None:
        super().__init__(needs, operands, Builder(1), target)
        self._used = {id(x): self._variables_in(x) for x in needs.stretches}
        seen = Counter(y for used in self._used.values() for y in used)
        looping = (y for loop in needs.loops for x in stretches(loop.head + loop.body) for y in self._used[id(x)])
        kept = dict.fromkeys([*(x for x, n in seen.items() if n > 1), *looping, *(x.going for x in needs.loops)])
        self._copies = needs.workgroup_size if len(needs.stretches) > 1 or needs.loops else 1
        lengths: dict[Area | Local, tuple[DType, int]] = {x: (x.unit, x.length) for x in needs.of_kind("shared")}
        lengths |= {x: (x.unit, x.length * self._copies) for x in needs.of_kind("private")}
        lengths |= {x: (narrow_types.stored_type(x.dtype), needs.workgroup_size) for x in kept}
        self._starts: dict[Area | Local, tuple[DType, int]] = {}
        self._totals = Counter[DType]()
        for key, (dtype, length) in lengths.items():
            self._starts[key] = dtype, self._totals[dtype]
            self._totals[dtype] += length + -length % ALIGNMENT
        self._block_steps = self.b.variable(self.b.constant(0, INT32))

    def _variables_in(self, stretch: Alone) -> list[Local]:
        read = (y for x in simt.walk(stretch.statements) for y in simt.reads(x) if isinstance(y, Local))
        return [x for x in dict.fromkeys([*read, *simt.assigned(stretch.statements)]) if x in self.variables]

    def _scratch(self, key: Area | Local) -> tuple[Memory, dims.Dim]:
        dtype, start = self._starts[key]
        total = self._totals[dtype]
        return self.b.buffer(Scratch("block", dtype, THREADS * total), dtype), self.b.thread * total + start

    def locate(self, area: Area) -> Located:
        if area.operand is not None:
            return Located(self.b.buffer(area.operand, area.unit), 0, self.nbytes[area.operand], True)
        memory, start = self._scratch(area)
        is_copied = area.kind == "private" and self._copies > 1
        return Located(memory, start + self.rank * area.length * is_copied, area.nbytes, False)

    def run(self, phases: Sequence[Phase]) -> None:
        for x in phases:
            if isinstance(x, Alone):
                self._for_each_thread(x)
            elif isinstance(x, Together):
                self.b.repeat(partial(self._turn_of, x))

    def _for_each_thread(self, stretch: Alone) -> None:
        b, changed = self.b, set(simt.assigned(stretch.statements))
        kept = [(x, *self._scratch(x)) for x in self._used[id(stretch)] if x in self._starts]
        with b.loop(0, self.needs.workgroup_size) as self.rank:
            self.steps.set(self._block_steps.get())
            for x, memory, start in kept:
                self.variables[x].set(b.load(memory, start + self.rank))
            self.write(stretch.statements)
            for x, memory, start in kept:
                if x in changed:
                    b.store(memory, start + self.rank, self.variables[x].get())

    def _turn_of(self, loop: Together) -> Reg:
        b, (memory, start) = self.b, self._scratch(loop.going)
        self.run(loop.head)
        any_going: Var = b.variable(b.constant(False, BOOL))
        with b.loop(0, self.needs.workgroup_size) as rank:
            any_going.set(any_going.get() | b.load(memory, start + rank))
        with b.when(going := any_going.get() & self.faults.are_none()):
            self.run(loop.body)
            self.count_steps(self._block_steps, self.needs.workgroup_size, loop.place)
        return going

    def finish(self) -> None:
        self.faults.report()
