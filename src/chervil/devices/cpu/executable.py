"""Runs a plan: gives it memory, starts the native interpreter, and answers when that stops for the host."""

import math
import time
from collections.abc import Sequence

import numpy as np

from chervil.devices.cpu import llvm, program
from chervil.devices.cpu.pool import MOST_THREADS, Pool
from chervil.devices.cpu.program import Program
from chervil.devices.device import Timing
from chervil.errors import DeviceError, InputError
from chervil.ir import dims
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import Array
from chervil.ir.graph import CheckFailed
from chervil.ir.plan import ALIGNMENT, Plan

_POLL_SECONDS = 0.02


class _Frame:
    """The registers and working memory of one run at a time."""

    def __init__(self, code: Program, pool: Pool) -> None:
        array = code.registers.copy()
        self.address = array.ctypes.data
        self.registers = array.data  # a memoryview reads and writes ints faster
        self.registers[program.BOARD] = pool.board
        self.registers[program.FAULT_ADDRESS] = self.address + 8 * program.FAULT
        self.arena = _allocate(0)
        self.heap: dict[int, Array] = {}
        self.set_up_for: object = None

    @property
    def nbytes(self) -> int:
        return self.arena.size + sum(block.size for block in self.heap.values())


class CpuExecutable:
    def __init__(self, plan: Plan, library: llvm.Library, pool: Pool) -> None:
        self.peak_bytes = 0
        self._plan, self._library, self._pool = plan, library, pool
        self._program = Program(plan, library.address)
        self._inputs = [self._program.addresses[port.buffer] for port in plan.inputs]
        self._outputs = [
            (port, plan.buffers[port.buffer].kind == "output", self._program.addresses[port.buffer], shape)
            for port, shape in zip(plan.outputs, self._program.output_shapes)
        ]
        self._idle: list[_Frame] = []

    def run(self, inputs: Sequence[Array], threads: int, timeout: float | None = None) -> list[Array]:
        return self._run(inputs, threads, timeout, None)

    def profile(self, inputs: Sequence[Array], threads: int) -> list[Timing]:
        timings: dict[int, Timing] = {}
        self._run(inputs, threads, None, timings)
        return list(timings.values())

    def release(self) -> None:
        self._idle.clear()

    def _run(
        self, inputs: Sequence[Array], threads: int, timeout: float | None, timings: dict[int, Timing] | None
    ) -> list[Array]:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self._program, self._pool)
        try:
            if threads > 1:
                self._pool.wake(threads := min(threads, MOST_THREADS))
            registers, request = frame.registers, (threads, [x.shape for x in inputs])
            if request != frame.set_up_for:
                frame.set_up_for = None
                self._set_up(frame, inputs, threads)
                frame.set_up_for = request
            for register, array in zip(self._inputs, inputs):
                registers[register] = _address(array)
            outputs = []
            for port, known, register, shape in self._outputs:
                outputs.append(np.empty([registers[size] for size in shape] if known else 0, port.type.dtype))
                if known:
                    registers[register] = _address(outputs[-1])
            registers[program.STEPPING] = timeout is not None or timings is not None
            self._execute(frame, self._program.start, timeout, timings)
            for position, (port, known, _, shape) in enumerate(self._outputs):
                if not known:
                    sizes = [registers[size] for size in shape]
                    block = frame.heap.get(port.buffer, frame.arena)[: math.prod(sizes) * port.type.dtype.itemsize]
                    outputs[position] = block.view(port.type.dtype).reshape(sizes).copy()
            return outputs
        except (MemoryError, ValueError) as error:  # NumPy refuses an array past the address space by ValueError
            raise DeviceError(f"the run needs more memory than there is: {error}") from None
        finally:
            self._idle.append(frame)

    def _set_up(self, frame: _Frame, inputs: Sequence[Array], threads: int) -> None:
        registers = frame.registers
        sizes: dict[dims.Dim, int] = {}
        for port, array in zip(self._plan.inputs, inputs, strict=True):
            # The kernels' safety rests on this, so it is not left to the caller alone.
            fits = array.ndim == port.type.rank
            for size, given in zip(port.type.shape, array.shape):
                low, high = dims.bounds(size)
                fits = fits and sizes.setdefault(size, given) == given and low <= given <= high
                if isinstance(size, Symbol):
                    registers[self._program.symbols[size]] = given
            if not fits:
                raise InputError(f"input {port.name!r} must be {port.type}, not {list(array.shape)}")
        registers[program.THREADS] = threads
        self._execute(frame, 0, None, None)
        if (needed := registers[self._program.arena_bytes]) > frame.arena.size:
            frame.arena = _allocate(0)  # the old one goes first
            frame.arena = _allocate(needed)
            self.peak_bytes = max(self.peak_bytes, frame.nbytes)
        registers[program.ARENA] = _address(frame.arena)

    def _execute(self, frame: _Frame, position: int, timeout: float | None, timings: dict[int, Timing] | None) -> None:
        registers, events = frame.registers, self._program.events
        began = polled = resumed = time.perf_counter()
        registers[program.FAULT] = registers[program.PASSES] = passes = 0
        while not isinstance(event := events.get(position := self._pool.execute(frame.address, position)), program.End):
            now = time.perf_counter()
            if timeout is not None and now - began > timeout:
                raise DeviceError(f"the run passed its timeout of {timeout} s")
            match event:
                case program.Failure(check, left, right):
                    raise CheckFailed(check, registers[left], registers[right])
                case program.Faulted(launch):
                    from chervil.ir.ops import index_fault

                    site, index, size = registers[program.FAULT : program.FAULT + 3]
                    raise InputError(index_fault(launch.faults[site - 1], index, size))
                case program.Growth():
                    self._grow(frame, event)
                case program.Poll():
                    passes = 2 * passes + 1 if now - polled < _POLL_SECONDS else passes // 2
                    registers[program.PASSES], polled = passes, now
                case program.Launched(launch) if timings is not None:
                    sizes = {symbol: registers[number] for symbol, number in self._program.symbols.items()}
                    old = timings.get(position, Timing(launch, 0, 0, 0))
                    flops, traffic = dims.evaluate(launch.flops, sizes), dims.evaluate(launch.traffic, sizes)
                    timings[position] = Timing(
                        launch, old.seconds + now - resumed, old.flops + flops, old.traffic + traffic
                    )
                case None:
                    raise InputError("the inputs lead to a size that does not fit 64 bits")
            self._pool.wake(registers[program.THREADS])
            position, resumed = position + 1, time.perf_counter()

    def _grow(self, frame: _Frame, growth: program.Growth) -> None:
        old = frame.heap.get(growth.buffer, frame.arena[:0])
        block = _allocate(max(frame.registers[growth.nbytes], old.size * 3 // 2))
        block[: old.size] = old
        frame.heap[growth.buffer] = block
        frame.registers[self._program.addresses[growth.buffer]] = _address(block)
        frame.registers[growth.capacity] = block.size
        self.peak_bytes = max(self.peak_bytes, frame.nbytes)


def _address(array: Array) -> int:
    return array.ctypes.data


def _allocate(nbytes: int) -> Array:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    return block[-_address(block) % ALIGNMENT :][:nbytes]
