"""Runs a plan: gives it memory, starts the native interpreter, and answers when that stops for the host."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from time import perf_counter

import numpy as np

from chervil.devices.cpu import llvm, program
from chervil.devices.cpu.frame import RunFrame, address
from chervil.devices.cpu.pool import LAUNCH_COUNT_SLOT, MAX_THREADS, ThreadPool
from chervil.devices.cpu.program import MachineProgram
from chervil.devices.executable import InputTypes, RunContext, drawn_bits
from chervil.devices.timing import Span, host_launch, symbols_in
from chervil.errors import DeviceError, InputError
from chervil.ir import dims
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import INT64, OBJECT, Array
from chervil.ir.graph import CheckFailed
from chervil.ir.plan import CallHost, Plan, Port, allocate

_POLL_SECONDS = 0.02
_BRIEF_SECONDS = 0.001
_MAX_HEAP_BLOCK = 31 << 20
_shape = attrgetter("shape")

# The host steps that another device takes, each as a function of its operands.
Calls = Mapping[CallHost, Callable[[Sequence[Array], RunContext], Sequence[Array]]]


class CpuExecutable:
    def __init__(self, plan: Plan, library: llvm.JitLibrary, pool: ThreadPool, calls: Calls | None = None) -> None:
        self.peak_bytes = self._output_bytes = 0
        self._plan, self._library, self._pool, self._calls = plan, library, pool, calls or {}
        self._program = code = MachineProgram(plan, library.address)
        self._inputs = [code.addresses[port.buffer] for port in plan.inputs]
        self._types = InputTypes.of(plan.inputs)
        self._takes_objects = any(port.type.dtype == OBJECT for port in plan.inputs)
        # Kernels write outputs in place. If one's size or objects are found by the run, all are copied after it.
        ports = zip(plan.outputs, code.output_shapes)
        placed = {port: shape for port, shape in ports if plan.buffers[port.buffer].kind == "output"}
        self._placed = [(INT64 if x.type.dtype == OBJECT else x.type.dtype, code.addresses[x.buffer]) for x in placed]
        self._placed_shapes = list(placed.values())
        self._all_placed = len(placed) == len(plan.outputs) and all(port.type.dtype != OBJECT for port in placed)
        self._ends = {position for position, event in code.events.items() if isinstance(event, program.End)}
        self._brief_for: object = None
        self._idle: list[RunFrame] = []

    def run(self, inputs: Sequence[Array], context: RunContext) -> list[Array]:
        if not context.is_cancellable:
            return self._run(inputs, context, stepping=context.timings is not None)
        context.check()
        # Stopping after each launch would double the time of a tiny run, which is over too soon to need it.
        began, shapes = perf_counter(), [x.shape for x in inputs]
        outputs = self._run(inputs, context, stepping=shapes != self._brief_for or context.timings is not None)
        self._brief_for = shapes if perf_counter() - began < _BRIEF_SECONDS else None
        return outputs

    def release(self) -> None:
        self._idle.clear()

    def _run(self, inputs: Sequence[Array], context: RunContext, stepping: bool) -> list[Array]:
        """When `stepping`, the interpreter returns after each launch."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = RunFrame(self._program, self._pool.mailbox)
        try:
            registers, request = frame.registers, (context.threads, *map(_shape, inputs))
            if request != frame.set_up_for:
                frame.set_up_for, frame.is_parallel = None, True
                self._set_up(frame, [x.shape for x in inputs], min(context.threads, MAX_THREADS))
                frame.set_up_for = request
            if frame.is_parallel:
                self._pool.wake(registers[program.THREADS])
            posted = self._pool.slots[LAUNCH_COUNT_SLOT]
            if self._takes_objects:
                inputs = [frame.objects.handles(x) if x.dtype == OBJECT else x for x in inputs]
            for register, array in zip(self._inputs, inputs):
                registers[register] = address(array)
            outputs = []
            for shape, dtype, register in frame.outputs:
                outputs.append(array := np.empty(shape, dtype))
                registers[register] = address(array)
            registers[program.STEPPING] = stepping
            self._execute(frame, self._program.start, context)
            frame.is_parallel = self._pool.slots[LAUNCH_COUNT_SLOT] != posted
            if self._all_placed:
                return outputs
            ports = zip(self._plan.outputs, self._program.output_shapes)
            return [frame.take(port.buffer, port.type.dtype, shape) for port, shape in ports]
        except (MemoryError, ValueError) as error:  # NumPy refuses an array past the address space by ValueError
            raise DeviceError(f"the run needs more memory than there is: {error}") from None
        finally:
            frame.objects.clear()
            self._idle.append(frame)

    def _set_up(self, frame: RunFrame, shapes: list[tuple[int, ...]], threads: int) -> None:
        registers = frame.registers
        for symbol, size in self._types.sizes(shapes).items():
            registers[self._program.symbols[symbol]] = size
        registers[program.THREADS] = threads
        self._execute(frame, 0, RunContext())
        placed = zip(self._placed_shapes, self._placed)
        frame.outputs = [(tuple(registers[size] for size in shape), *place) for shape, place in placed]
        nbytes = sum(dtype.itemsize * math.prod(shape) for shape, dtype, _ in frame.outputs)
        if self._output_bytes < min(nbytes, _MAX_HEAP_BLOCK):
            # glibc keeps twice the largest block that was freed. With less, many outputs would fault in at each run.
            self._output_bytes = allocate(min(nbytes, _MAX_HEAP_BLOCK)).size
        frame.grow_arena(registers[self._program.arena_bytes])
        self.peak_bytes = max(self.peak_bytes, frame.nbytes)

    def _execute(self, frame: RunFrame, position: int, context: RunContext) -> None:
        registers, ends = frame.registers, self._ends
        registers[program.FAULT] = registers[program.PASSES] = passes = 0
        polled = resumed = perf_counter()
        while (position := self._pool.execute(frame.address, position)) not in ends:
            match event := self._program.events.get(position):
                case program.Launched():
                    pass
                case program.CheckFailure(check, left, right):
                    raise CheckFailed(check, registers[left], registers[right])
                case program.IndexFault(launch):
                    raise InputError(launch.describe_fault(*registers[program.FAULT : program.FAULT + 3]))
                case program.BufferGrowth(buffer, nbytes):
                    frame.grow(buffer, registers[nbytes])
                    self.peak_bytes = max(self.peak_bytes, frame.nbytes)
                case program.HostCall():
                    self._call_host(frame, event, context)
                case program.Drawn(register):
                    registers[register] = drawn_bits()
                case program.Poll():
                    passes = 2 * passes + 1 if perf_counter() - polled < _POLL_SECONDS else passes // 2
                    registers[program.PASSES], polled = passes, perf_counter()
                case None:
                    raise InputError("the inputs lead to a size that does not fit 64 bits")
            if context.timings is not None:
                self._record(frame, position, resumed, context)
            context.check()
            self._pool.wake(registers[program.THREADS])
            position, resumed = position + 1, perf_counter()

    def _call_host(self, frame: RunFrame, event: program.HostCall, context: RunContext) -> None:
        call, sizes = event.call, self._sizes(frame, event.symbols)
        operands = [frame.read(port.buffer, port.type.dtype, shape) for port, shape in zip(call.inputs, event.shapes)]
        elsewhere = self._calls.get(call) if self._calls else None
        results = elsewhere(operands, context) if elsewhere else event.op.call(operands, sizes, call.origin)
        for port, array in zip(call.outputs, results):
            frame.write(port.buffer, array)
        for symbol in call.free:
            frame.registers[self._program.symbols[symbol]] = sizes[symbol]
        self.peak_bytes = max(self.peak_bytes, frame.nbytes)

    def _record(self, frame: RunFrame, position: int, began: float, context: RunContext) -> None:
        seconds = perf_counter() - began
        match self._program.events[position]:
            case program.Launched(launch):
                pass
            case program.HostCall(call):
                launch = host_launch(f"host_{call.function}", call.origin, call.outputs)
            case _:
                return

        def read(port: Port) -> Array:
            return frame.copy(port.buffer, port.type.dtype, [dims.evaluate(size, {}) for size in port.type.shape])

        sizes = self._sizes(frame, symbols_in(launch) | dims.symbols_of(launch.tasks))
        if dims.evaluate(launch.tasks, sizes):
            context.record(position, launch, Span(began, seconds, sizes), read)

    def _sizes(self, frame: RunFrame, symbols: frozenset[Symbol]) -> dict[Symbol, int]:
        return {symbol: frame.registers[self._program.symbols[symbol]] for symbol in symbols}
