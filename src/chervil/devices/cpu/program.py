"""Translates a plan into the instructions of machine.ll: an opcode, a target and two registers each."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce

import numpy as np

from chervil.errors import UnsupportedError
from chervil.frozen import frozen
from chervil.ir import dims, plan
from chervil.ir.dims import Call, Dim, Symbol
from chervil.ir.graph import Check
from chervil.ir.host import Host
from chervil.ir.plan import Plan, Step


class MachineOp(IntEnum):
    STOP = 0  # return to the host
    ADD = 1  # this and the next two stop on an overflow
    MULTIPLY = 2
    FLOORDIV = 3
    MIN = 4
    MAX = 5
    BROADCAST = 6
    READ_INT64 = 7
    READ_FLAG = 8
    JUMP_IF_AT_MOST = 9
    COPY = 10  # b bytes from address a
    LAUNCH = 11  # b tasks of kernel a, whose arguments start at the target


# Registers with a fixed place. A fault takes three: the site, the index and the axis's size.
CODE, MAILBOX, THREADS, STEPPING, FAULT, _, _, FAULT_ADDRESS, ARENA, PASSES, _ARGUMENTS = range(11)


@frozen
class CheckFailure:
    check: Check
    left: int  # registers
    right: int


@frozen
class BufferGrowth:
    buffer: int
    nbytes: int  # a register


@frozen
class IndexFault:
    launch: plan.Launch


@frozen
class Launched:
    launch: plan.Launch


@frozen
class HostCall:
    call: plan.CallHost
    shapes: list[list[int]]  # registers
    symbols: frozenset[Symbol]  # that the results' sizes are made of
    op: Host


@frozen
class Drawn:
    register: int
    seed: int | None


class Poll:
    """A loop has used up its `PASSES`, and lets the host check for a timeout or a signal."""


class End:
    pass


Event = CheckFailure | BufferGrowth | IndexFault | Launched | HostCall | Drawn | Poll | End


class MachineProgram:
    """Setup starts at instruction 0, and the run at `start`. `events` says why the machine stops where it does."""

    def __init__(self, source: Plan, kernel_address: Callable[[str], int]) -> None:
        self.events: dict[int, Event] = {}
        self.symbols: dict[Symbol, int] = {plan.THREADS: THREADS}
        max_arguments = max((len(x.buffers) + len(x.sizes) for x in source.launches), default=0)
        self._values = [0] * (_ARGUMENTS + 1 + max_arguments)
        self.kernels = {x: self._register(kernel_address(x)) for x in dict.fromkeys(x.kernel for x in source.launches)}
        self._literals: dict[int, int] = {}
        self._known: dict[Dim, int] = {}
        self._code: list[list[int]] = []
        self._given = {plan.THREADS, *dims.symbols_of(*(size for x in source.inputs for size in x.type.shape))}

        for symbol in self._given:
            self._size(symbol)
        for step in source.setup:
            self._given.update(step.symbols if isinstance(step, plan.Assign) else ())
            self._step(step)
        self.arena_bytes = self._size(source.arena_bytes)
        offsets = {n: self._size(x.place) for n, x in enumerate(source.buffers) if x.kind == "arena"}
        launched = (x for step in source.steps if isinstance(step, plan.Launch) for x in (step.tasks, *step.sizes))
        for dim in (*launched, *(size for x in source.outputs for size in x.type.shape)):
            if dims.symbols_of(dim) <= self._given:
                self._size(dim)
        self._stop(End())

        self.start = len(self._code)
        self.addresses = [self._register() for _ in source.buffers]
        self.capacities = {n: self._register() for n, x in enumerate(source.buffers) if x.kind == "heap"}
        self._move(_ARGUMENTS, FAULT_ADDRESS)
        for number, offset in offsets.items():
            self._emit(MachineOp.ADD, self.addresses[number], ARENA, offset)
        self._steps(source.steps)
        self.output_shapes = [[self._size(size) for size in port.type.shape] for port in source.outputs]
        self._stop(End())

        for number, buffer in enumerate(source.buffers):
            if buffer.kind == "constant" and isinstance(buffer.place, int):
                self._values[self.addresses[number]] = source.constants[buffer.place].ctypes.data
        self.code = np.array(self._code, np.int64)
        self._values[CODE] = self.code.ctypes.data
        self.registers = np.array(self._values, np.int64)
        del self._code, self._values, self._known, self._literals

    def _register(self, value: int = 0) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _emit(self, operation: MachineOp, target: int, a: int, b: int) -> int:
        self._code.append([operation, target, a, b])
        return target

    def _move(self, target: int, source: int) -> int:
        return self._emit(MachineOp.ADD, target, source, self._size(0))

    def _stop(self, event: Event) -> None:
        self.events[len(self._code)] = event
        self._emit(MachineOp.STOP, 0, 0, 0)

    def _jump(self, a: int = 0, b: int = 0) -> list[int]:
        """Jump if a <= b, so always by default. `_land` says where."""
        self._emit(MachineOp.JUMP_IF_AT_MOST, 0, a, b)
        return self._code[-1]

    def _land(self, jump: list[int]) -> None:
        jump[1] = len(self._code)

    def _stop_unless_at_most(self, a: int, b: int, event: Event) -> None:
        fine = self._jump(a, b)
        self._stop(event)
        self._land(fine)

    def _fold(self, operation: MachineOp, operands: Sequence[int]) -> int:
        return reduce(lambda a, b: self._emit(operation, self._register(), a, b), operands)

    def _size(self, dim: Dim) -> int:
        if isinstance(dim, int):
            if not -(2**63) <= dim < 2**63:
                raise UnsupportedError(f"the model computes the size {dim}, which does not fit 64 bits")
            if dim not in self._literals:
                self._literals[dim] = self._register(dim)
            return self._literals[dim]
        if isinstance(dim, Symbol):
            if dim not in self.symbols:
                self.symbols[dim] = self._register()
            return self.symbols[dim]
        if dim not in self._known:
            if isinstance(dim, Call):
                self._known[dim] = self._fold(MachineOp[dim.function.upper()], [self._size(x) for x in dim.args])
            else:
                terms: list[Sequence[Dim]] = [
                    atoms if c == 1 and atoms else (*atoms, c) for atoms, c in dim.terms.items()
                ]
                products = [self._fold(MachineOp.MULTIPLY, [self._size(x) for x in term]) for term in terms]
                self._known[dim] = self._fold(MachineOp.ADD, products)
        return self._known[dim]

    def _steps(self, steps: Sequence[Step]) -> None:
        # What a step computes may be skipped or out of date by the next, unlike what setup computed.
        settled = len(self._known)
        for step in steps:
            self._step(step)
            while len(self._known) > settled:
                self._known.popitem()

    def _step(self, step: Step) -> None:
        zero = self._size(0)
        match step:
            case plan.Launch():
                self._launch(step)
            case Check():
                self._check(step)
            case plan.Assign(symbols, values):
                copies = [self._move(self._register(), self._size(value)) for value in values]
                for symbol, copy in zip(symbols, copies):
                    self._move(self._size(symbol), copy)
            case plan.Read(symbol, buffer, itemsize):
                read = MachineOp.READ_FLAG if itemsize == 1 else MachineOp.READ_INT64
                self._emit(read, self._size(symbol), self.addresses[buffer], 0)
            case plan.Draw(symbol, seed):
                self._stop(Drawn(self._size(symbol), seed))
            case plan.Allocate(buffer, nbytes):
                growth = BufferGrowth(buffer, self._size(nbytes))
                self._stop_unless_at_most(growth.nbytes, self.capacities[buffer], growth)
            case plan.Point(view, buffer, offset):
                self._emit(MachineOp.ADD, self.addresses[view], self.addresses[buffer], self._size(offset))
            case plan.Copy(source, destination, offset, nbytes):
                address = self._fold(MachineOp.ADD, [self.addresses[destination], self._size(offset)])
                self._emit(MachineOp.COPY, address, self.addresses[source], self._size(nbytes))
            case plan.CallHost(inputs=inputs, outputs=outputs):
                needed = dims.symbols_of(*(size for port in outputs for size in port.type.shape))
                for symbol in needed:
                    self._size(symbol)
                op = Host(step.function, step.attributes, tuple(port.type for port in outputs), step.free)
                self._stop(HostCall(step, [[self._size(size) for size in x.type.shape] for x in inputs], needed, op))
            case plan.Branch(condition, then_steps, else_steps):
                otherwise = self._jump(self._size(condition), zero)
                self._steps(then_steps)
                end = self._jump()
                self._land(otherwise)
                self._steps(else_steps)
                self._land(end)
            case plan.While(condition, steps):
                top, end = len(self._code), self._jump(self._size(condition), zero)
                self._steps(steps)
                self._emit(MachineOp.ADD, PASSES, PASSES, self._size(-1))
                self._stop_unless_at_most(zero, PASSES, Poll())
                self._jump()[1] = top
                self._land(end)

    def _launch(self, launch: plan.Launch) -> None:
        arguments = [*(self.addresses[buffer] for buffer in launch.buffers), *map(self._size, launch.sizes)]
        for position, argument in enumerate(arguments, _ARGUMENTS + 1):
            self._move(position, argument)
        kernel, tasks = self.kernels[launch.kernel], self._size(launch.tasks)
        self.events[len(self._code)] = Launched(launch)
        self._emit(MachineOp.LAUNCH, _ARGUMENTS, kernel, tasks)
        if launch.faults:
            self._stop_unless_at_most(FAULT, self._size(0), IndexFault(launch))

    def _check(self, check: Check) -> None:
        left, right = self._size(check.left), self._size(check.right)
        failure = CheckFailure(check, left, right)
        if check.relation == "broadcasts_to":
            left = self._fold(MachineOp.BROADCAST, [left, right])
        self._stop_unless_at_most(left, right, failure)
        if check.relation != "at_most":
            self._stop_unless_at_most(right, left, failure)
