"""Walks a plan on the host, and queues its launches. It waits for the device only when it needs a value."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from time import perf_counter
from typing import cast

import numpy as np

from chervil.devices.device import Executable, Timing, sizes_of, watcher
from chervil.devices.gpu.buffers import Buffers
from chervil.devices.gpu.driver import Batch, Block, DeviceArray, Shader, rounded
from chervil.devices.gpu.memory import Allocator
from chervil.errors import DeviceError, InputError
from chervil.ir import dims, plan
from chervil.ir.dims import Call, Dim, Symbol
from chervil.ir.dtypes import BOOL, INT64, OBJECT, Array
from chervil.ir.graph import Check, CheckFailed, TensorType, describe_origin
from chervil.ir.host import Host
from chervil.ir.plan import Launch, Plan, Port, Step

_FAULT_BYTES = 32
_INT32_END = 2**31
_WATCHED_LAUNCHES = 8  # a run with a timeout waits for the device after so many
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


@dataclass(frozen=True)
class _Repeated:
    """Launches in a row, as one. The batch's blocks are those of the buffers, and then the fault words."""

    batch: Batch
    buffers: list[int]
    starts_written: list[bool]
    written: list[int]
    checks_indices: bool


class GpuExecutable:
    peak_bytes = 0

    def __init__(
        self,
        source: Plan,
        shaders: Mapping[str, Shader],
        allocator: Allocator,
        load_piece: Callable[[Plan], Executable],
    ) -> None:
        self._plan, self._shaders, self._allocator, self._driver = source, shaders, allocator, allocator.driver
        self._buffers = Buffers(source, allocator)
        self._first_sites: dict[int, int] = {}  # like the next two, by the identity of a step
        self._hosted: dict[int, Host] = {}
        self._pieces: dict[int, Executable] = {}
        self._sites: list[tuple[Launch, int]] = []
        for step in plan.walk(source.steps):
            if isinstance(step, Launch):
                self._first_sites[id(step)] = len(self._sites)
                self._sites += [(step, site + 1) for site in range(len(step.faults))]
            elif isinstance(step, plan.CallHost):
                results = tuple(port.type for port in step.outputs)
                self._hosted[id(step)] = Host(step.function, step.attributes, results, step.free)
            elif isinstance(step, plan.CallCpu):
                self._pieces[id(step)] = load_piece(replace(step.plan, constants=source.constants))
        self._shapes: list[tuple[int, ...]] | None = None
        self._sizes: dict[Symbol, int] = {}
        self._given: frozenset[Symbol] = frozenset()
        # What the inputs' shapes alone decide.
        self._settled: dict[Dim, int] = {}
        self._words: dict[int, list[int]] = {}
        self._repeated: dict[int, _Repeated] = {}
        self._faults: Block | None = None
        self._may_have_faulted = False
        self._watch: Callable[[], None] | None = None
        self._timings: dict[int, Timing] | None = None
        self._threads = self._queued = 0
        allocator.holders.add(self)
        if not dims.symbols_of(*(size for port in source.inputs for size in port.type.shape)):
            self._set_up([self._shape(port.type) for port in source.inputs], checks=False)
        with self._driver:
            self._programs = self._driver.programs(list(shaders.values()))

    def run(
        self,
        inputs: Sequence[Array | DeviceArray],
        threads: int,
        timeout: float | None = None,
        stop: Callable[[], bool] | None = None,
    ) -> list[Array]:
        with self._running(inputs, threads, timeout, stop):
            return self._fetch(self._plan.outputs)

    def run_on_device(
        self,
        inputs: Sequence[Array | DeviceArray],
        threads: int,
        timeout: float | None,
        staying: Sequence[bool],
    ) -> list[Array | DeviceArray]:
        """Like `run`, but the outputs that are marked as `staying` are left on the device, unless they hold objects."""
        ports = self._plan.outputs
        stays = [flag and port.type.dtype != OBJECT for flag, port in zip(staying, ports)]
        with self._running(inputs, threads, timeout, None):
            fetched = iter(self._fetch([port for port, flag in zip(ports, stays) if not flag]))
            with self._driver:
                results = [
                    self._buffers.give_away(x.buffer, x.type.dtype, self._shape(x.type)) if flag else next(fetched)
                    for x, flag in zip(ports, stays)
                ]
                self._driver.submit()
            return results

    def profile(self, inputs: Sequence[Array | DeviceArray], threads: int) -> list[Timing]:
        timings: dict[int, Timing] = {}
        with self._running(inputs, threads, None, None, timings):
            return list(timings.values())

    def release(self) -> None:
        if self._allocator.lock.acquire(blocking=False):
            try:
                self.drop_working_memory()
                with self._driver:  # frees it
                    self._driver.finish()
            finally:
                self._allocator.lock.release()

    def drop_working_memory(self) -> None:
        self._buffers.drop()
        self._faults = None

    @contextmanager
    def _running(
        self,
        inputs: Sequence[Array | DeviceArray],
        threads: int,
        timeout: float | None,
        stop: Callable[[], bool] | None,
        timings: dict[int, Timing] | None = None,
    ) -> Iterator[None]:
        watch = None if timeout is None and stop is None else watcher(timeout, stop)
        with self._driver:  # after a fork it raises, where the lock may never come free
            pass
        while not self._allocator.lock.acquire(timeout=0.02):
            if watch:
                watch()
        try:
            self._allocator.running, self._watch, self._timings, self._threads = self, watch, timings, threads
            if (shapes := [x.shape for x in inputs]) != self._shapes:
                self._set_up(shapes, checks=True)
            for port, array in zip(self._plan.inputs, inputs):
                self._buffers.put(port.buffer, array)
            self._steps(self._plan.steps)
            yield
        except MemoryError as error:
            raise DeviceError(f"the run needs more memory than there is: {error}") from None
        except BaseException:
            self._faults = None  # the words may be set
            raise
        finally:
            self._buffers.end_run()
            self._allocator.running, self._may_have_faulted = None, False
            self._allocator.lock.release()

    def _set_up(self, shapes: list[tuple[int, ...]], checks: bool) -> None:
        source, self._shapes, self._settled, self._words, self._repeated = self._plan, None, {}, {}, {}
        self._sizes = sizes_of(source.inputs, shapes)
        self._given = frozenset(self._sizes)
        self._steps([step for step in source.setup if checks and isinstance(step, Check)])
        sizes = {n: self._value(x.nbytes) for n, x in enumerate(source.buffers) if x.kind == "arena"}
        placed = [port for port in source.outputs if source.buffers[port.buffer].kind == "output"]
        sizes |= {port.buffer: self._value(port.type.size) * port.type.dtype.itemsize for port in placed}
        for buffer, nbytes in sizes.items():
            self._buffers.size(buffer, nbytes)
        if self._allocator.budget is not None:
            self.drop_working_memory()  # it may be larger than these sizes need
            weights = self._buffers.weights
            reads = ([weights[n].data.size for n in x.buffers if n in weights] for x in source.launches)
            fed = [self._value(port.type.size) * port.type.dtype.itemsize for port in source.inputs]
            at_once = [*sizes.values(), *fed, _FAULT_BYTES, *max(reads, key=sum, default=[])]
            self._allocator.expect_room(sum(map(rounded, at_once)))
        self._shapes = shapes if checks else None

    def _value(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if isinstance(dim, Symbol):
            return self._sizes[dim]
        if (value := self._settled.get(dim)) is None:
            if isinstance(dim, Call):
                value = _FUNCTIONS[dim.function](*map(self._value, dim.args))
            else:
                value = sum(c * math.prod(map(self._value, atoms)) for atoms, c in dim.terms.items())
            if dim.symbols <= self._given:
                self._settled[dim] = value
        return value

    def _shape(self, tensor: TensorType) -> tuple[int, ...]:
        return tuple(map(self._value, tensor.shape))

    def _steps(self, steps: Sequence[Step]) -> None:
        for are_launches, run in groupby(steps, lambda step: isinstance(step, Launch)):
            alike = list(run)
            if not (are_launches and self._launch_together(cast(list[Launch], alike))):
                for step in alike:
                    self._step(step)

    def _step(self, step: Step) -> None:
        match step:
            case Launch():
                self._launch(step)
            case Check():
                left, right = self._value(step.left), self._value(step.right)
                if not replace(step, left=left, right=right).decided():
                    self._fetch([])  # an index that was out of range may be the cause
                    raise CheckFailed(step, left, right)
            case plan.Assign(symbols, values):
                self._sizes.update(zip(symbols, [self._value(value) for value in values]))
            case plan.Read(symbol, buffer, itemsize):
                (scalar,) = self._fetch([Port("", TensorType(BOOL if itemsize == 1 else INT64, ()), buffer)])
                self._sizes[symbol] = int(scalar)
            case plan.Allocate(buffer, nbytes):
                self._buffers.size(buffer, self._value(nbytes))
            case plan.Copy(source, destination, offset, nbytes):
                with self._driver:
                    self._buffers.copy(source, destination, self._value(offset), self._value(nbytes))
            case plan.CallHost() | plan.CallCpu():
                self._run_on_host(step)
            case plan.Branch(condition, then_steps, else_steps):
                self._steps(then_steps if self._sizes[condition] > 0 else else_steps)
            case plan.While(condition, body):
                while self._sizes[condition] > 0:
                    self._steps(body)
                    if self._watch:
                        self._watch()

    def _launch_together(self, launches: Sequence[Launch]) -> bool:
        """Launches that have run at these sizes, and whose buffers are all in place, cost the host far less as one."""
        if len(launches) == 1 or self._watch or self._timings is not None:
            return False
        if (repeated := self._repeated.get(id(launches[0]))) is None:
            if not all(id(launch) in self._words for launch in launches):
                return False
            repeated = self._repeated[id(launches[0])] = self._joined(launches)
        if not self._buffers.are_in_place(repeated.buffers) or (repeated.checks_indices and not self._faults):
            return False
        with self._driver:
            blocks = self._buffers.blocks(repeated.buffers, repeated.starts_written)
            self._buffers.note_written(repeated.written)
            self._may_have_faulted |= repeated.checks_indices
            self._driver.launch_batch(repeated.batch, [*blocks, self._faults] if self._faults else blocks)
        return True

    def _joined(self, launches: Sequence[Launch]) -> _Repeated:
        launches = [x for x in launches if self._words[id(x)][0] > 0]
        uses = [use for x in launches for use in zip(x.buffers, self._shaders[x.kernel].writes)]
        first = dict(reversed(uses))
        positions = {buffer: position for position, buffer in enumerate(first)}
        calls = [
            (
                self._programs[x.kernel],
                [*map(positions.__getitem__, x.buffers), *[-1] * bool(x.faults)],
                self._words[id(x)],
            )
            for x in launches
        ]
        written = list({buffer for buffer, is_written in uses if is_written})
        return _Repeated(Batch(calls), list(first), list(first.values()), written, any(x.faults for x in launches))

    def _launch(self, launch: Launch) -> None:
        words = self._words.get(id(launch)) or self._words_of(launch)
        if words[0] <= 0:
            return
        shader, driver = self._shaders[launch.kernel], self._driver
        with driver:
            blocks = self._buffers.blocks(launch.buffers, shader.writes)
            if launch.faults:
                blocks.append(self._faults or self._cleared_faults(launch))
                self._may_have_faulted = True
            if self._timings is not None:
                driver.finish()
            began = perf_counter()
            driver.launch(self._programs[launch.kernel], blocks, words)
            self._queued += 1
            if self._timings is not None or (self._watch and self._queued % _WATCHED_LAUNCHES == 0):
                driver.finish()
        self._note(id(launch), launch, began)

    def _words_of(self, launch: Launch) -> list[int]:
        words = [self._value(launch.tasks)]
        if words[0] > 0:
            words += [self._first_sites[id(launch)], *map(self._value, launch.sizes)]
            target, threads = self._driver.target, words[0] * self._shaders[launch.kernel].workgroup_size
            where = f"{describe_origin(launch.origin)} cannot run on {target.description}"
            if (
                most := max(threads, *map(self._value, launch.index_ranges), *(max(x, ~x) for x in words))
            ) >= _INT32_END:
                raise DeviceError(f"{where}: it has a size of {most:,}, and a GPU's indices have 32 bits")
            if (trips := self._value(launch.trip_count)) > target.max_trip_count:
                problem = f"it needs {trips:,} loop iterations, and this driver stops after {target.max_trip_count:,}"
                raise DeviceError(f"{where}: {problem}; use a newer driver")
        if dims.symbols_of(launch.tasks, launch.trip_count, *launch.index_ranges, *launch.sizes) <= self._given:
            self._words[id(launch)] = words
        return words

    def _cleared_faults(self, launch: Launch) -> Block:
        weights = self._buffers.weights
        block = self._allocator.take(_FAULT_BYTES, [weights[n] for n in launch.buffers if n in weights])
        self._driver.write(block, np.zeros(_FAULT_BYTES, np.uint8))
        self._faults = block
        return block

    def _run_on_host(self, step: plan.CallHost | plan.CallCpu) -> None:
        operands, began = self._fetch(step.inputs), perf_counter()
        if isinstance(step, plan.CallHost):
            results = self._hosted[id(step)].call(operands, self._sizes, step.origin)
            label, origin = f"host_{step.function}", step.origin
        else:
            sizes = [np.array(self._sizes[symbol], INT64) for symbol in step.symbols]
            results = self._pieces[id(step)].run([*sizes, *operands], self._threads)
            label, origin = "cpu", tuple(name for launch in step.plan.launches for name in launch.origin)
        for port, array in zip(step.outputs, results):
            self._buffers.put(port.buffer, array)
        self._note(id(step), Launch("", (), (), 1, label, origin, 0, 0), began)

    def _note(self, key: int, launch: Launch, began: float) -> None:
        if self._watch:
            self._watch()
        if self._timings is not None:
            seconds, old = perf_counter() - began, self._timings.get(key, Timing(launch, 0, 0, 0))
            flops, traffic = old.flops + self._value(launch.flops), old.traffic + self._value(launch.traffic)
            self._timings[key] = Timing(launch, old.seconds + seconds, flops, traffic)

    def _fetch(self, ports: Sequence[Port]) -> list[Array]:
        wanted = [(port.buffer, port.type.dtype, self._shape(port.type)) for port in ports]
        with self._driver:
            arrays, faults = self._buffers.fetch(wanted, self._faults if self._may_have_faulted else None)
        self._may_have_faulted = False
        if faults is not None and faults[:4].any():
            site, size = faults.view(np.int32)[[1, 4]].tolist()
            launch, own_site = self._sites[site - 1]
            raise InputError(launch.describe_fault(own_site, int(faults[8:16].view(INT64)[0]), size))
        return arrays
