"""Walks a plan on the host, and queues its launches. It waits for the device only when it needs a value."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from threading import get_ident
from time import perf_counter
from typing import Any, cast

import numpy as np

from chervil.devices.executable import Executable, InputTypes, RunContext, drawn_bits
from chervil.devices.gpu.driver import Batch, DeviceArray, Shader
from chervil.devices.gpu.memory import Allocator
from chervil.devices.gpu.workspace import LaunchGroup, Prototype, Replay, ShapeCache, Workspace
from chervil.devices.timing import Span, host_launch, symbols_in
from chervil.errors import DeviceError, InputError
from chervil.ir import dims, plan
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT64, OBJECT, Array
from chervil.ir.graph import Check, CheckFailed, TensorType, describe_origin
from chervil.ir.host import Host
from chervil.ir.plan import Launch, Plan, Port, Step

_INT32_END = 2**31
_LAUNCHES_PER_CHECK = 8  # a cancellable run waits for the device after so many


class GpuExecutable:
    """The plan with its shaders built. The tables are keyed by the identity of a step."""

    peak_bytes = 0

    def __init__(
        self,
        source: Plan,
        shaders: Mapping[str, Shader],
        allocator: Allocator,
        load_on_cpu: Callable[[Plan], Executable],
    ) -> None:
        self.plan, self.shaders, self.allocator, self.driver = source, shaders, allocator, allocator.driver
        self._workspaces, self.types = [Workspace(source, allocator)], InputTypes.of(source.inputs)
        self.first_sites: dict[int, int] = {}
        self.prototypes: dict[int, Prototype] = {}
        self.host_calls: dict[int, Host] = {}
        self.fallbacks: dict[int, Executable] = {}
        self.fault_sites: list[tuple[Launch, int]] = []
        self._groups: dict[int, list[Step | LaunchGroup]] = {}
        alike: dict[Hashable, Prototype] = {}
        for step in plan.walk(source.steps):
            if isinstance(step, Launch):
                self.first_sites[id(step)] = first = len(self.fault_sites)
                key = step.kernel, step.tasks, step.sizes, step.index_ranges, step.trip_count, step.faults and first
                if key not in alike:
                    symbols = dims.symbols_of(step.tasks, step.trip_count, *step.index_ranges, *step.sizes)
                    alike[key] = Prototype(step, frozenset(symbols))
                self.prototypes[id(step)] = alike[key]
                self.fault_sites += [(step, site + 1) for site in range(len(step.faults))]
            elif isinstance(step, plan.CallHost):
                results = tuple(port.type for port in step.outputs)
                self.host_calls[id(step)] = Host(step.function, step.attributes, results, step.free)
            elif isinstance(step, plan.CallCpu):
                self.fallbacks[id(step)] = load_on_cpu(replace(step.plan, constants=source.constants))
        if not dims.symbols_of(*(size for port in source.inputs for size in port.type.shape)):
            _Run(self, self._workspaces[0], RunContext()).reserve()  # a budget that is too small shows at once
        with self.driver:
            self.programs = self.driver.programs(list(shaders.values()))

    def run(self, inputs: Sequence[Array | DeviceArray], context: RunContext) -> list[Any]:
        context.check()
        return self.allocator.in_turn(lambda turn: self._run(turn, inputs, context), context.check)

    def release(self) -> None:
        self.drop_working_memory()
        with self.driver:  # frees it
            self.driver.trim()

    def drop_working_memory(self) -> None:
        """That of no run. Unlike `release`, this does not wait for the device."""
        with self.driver:
            for workspace in self._idle():
                workspace.drop_working_memory()

    def grouped(self, steps: Sequence[Step]) -> list[Step | LaunchGroup]:
        """One of the plan's lists of steps, with consecutive launches as one."""
        if (found := self._groups.get(id(steps))) is None:
            found = []
            for are_launches, (*alike,) in groupby(steps, lambda step: isinstance(step, Launch)):
                if are_launches and len(alike) > 1:
                    found.append(LaunchGroup(cast(list[Launch], alike), [self.prototypes[id(x)] for x in alike]))
                else:
                    found += alike
            self._groups[id(steps)] = found
        return found

    def _run(self, turn: int, inputs: Sequence[Array | DeviceArray], context: RunContext) -> list[Any]:
        with self.driver:
            workspace = self.allocator.running[turn] = self._free_workspace()
        try:
            if workspace.is_lent:  # an interrupt came while the last run was ending
                workspace.end_run()
            workspace.is_lent, workspace.busy_for = True, get_ident() if any(context.keep_on_device) else None
            return _Run(self, workspace, context).outputs(inputs)
        except MemoryError as error:
            raise DeviceError(f"the run needs more memory than there is: {error}") from None
        except BaseException:
            workspace.faults = None  # it may hold a fault
            raise
        finally:
            workspace.end_run()

    def _idle(self) -> list[Workspace]:
        lent = list(self.allocator.running.values())
        return [workspace for workspace in self._workspaces if workspace not in lent]

    def _free_workspace(self) -> Workspace:
        """If possible, one for which the run need not queue behind another thread's work."""
        idle = self._idle()
        for thread in (get_ident(), None):
            for workspace in idle:
                if workspace.busy_for == thread:
                    return workspace
        if idle and len(self._workspaces) >= self.allocator.concurrency:
            return idle[0]
        self._workspaces.append(Workspace(self.plan, self.allocator))
        return self._workspaces[-1]


class _Run:
    def __init__(self, executable: GpuExecutable, workspace: Workspace, context: RunContext) -> None:
        self._executable, self._plan, self._driver = executable, executable.plan, executable.driver
        self._workspace, self._buffers, self._context = workspace, workspace.buffers, context
        self._cache, self._sizes = workspace.cache, dict(workspace.cache.sizes)
        self._may_have_faulted = False
        self._queued = 0

    def outputs(self, inputs: Sequence[Array | DeviceArray]) -> list[Any]:
        if (shapes := [x.shape for x in inputs]) != self._cache.shapes:
            sizes = self._executable.types.sizes(shapes)
            for step in (step for step in self._plan.setup if isinstance(step, plan.Assign)):
                sizes.update(zip(step.symbols, [dims.evaluate(value, sizes) for value in step.values]))
            self._cache = self._workspace.cache = ShapeCache(sizes)
            self._sizes = dict(self._cache.sizes)
            for check in (step for step in self._plan.setup if isinstance(step, Check)):
                self._step(check)
            self.reserve()
            self._cache.shapes = shapes
        for port, array in zip(self._plan.inputs, inputs):
            self._buffers.put(port.buffer, array)
        self._steps(self._plan.steps)
        if not self._context.keep_on_device:
            return self._fetch(self._plan.outputs)
        ports = self._plan.outputs
        stays = [flag and port.type.dtype != OBJECT for flag, port in zip(self._context.keep_on_device, ports)]
        fetched = iter(self._fetch([port for port, flag in zip(ports, stays) if not flag]))
        with self._driver:
            results = [
                self._buffers.give_away(x.buffer, x.type.dtype, self._shape(x.type)) if flag else next(fetched)
                for x, flag in zip(ports, stays)
            ]
            self._driver.submit()
        return results

    def reserve(self) -> None:
        buffers = self._plan.buffers
        sizes = {n: self._value(x.nbytes) for n, x in enumerate(buffers) if x.kind == "arena"}
        sizes |= {x.buffer: self._nbytes(x) for x in self._plan.outputs if buffers[x.buffer].kind == "output"}
        self._workspace.reserve(sizes, map(self._nbytes, self._plan.inputs))

    def _value(self, dim: Dim) -> int:
        return dims.evaluate(dim, self._sizes, self._cache.values, self._cache.symbols)

    def _shape(self, tensor: TensorType) -> tuple[int, ...]:
        return tuple(map(self._value, tensor.shape))

    def _nbytes(self, port: Port) -> int:
        return self._value(port.type.size) * port.type.dtype.itemsize

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in self._executable.grouped(steps):
            if not isinstance(step, LaunchGroup):
                self._step(step)
            elif not self._replay(step):
                for launch in step.launches:
                    self._launch(launch)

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
            case plan.Draw(symbol):
                self._sizes[symbol] = drawn_bits()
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
                    self._context.check()

    def _replay(self, group: LaunchGroup) -> bool:
        """Launches whose weights are all on the device cost the host far less as one batch."""
        cache, faults = self._cache, self._workspace.faults
        if self._context.is_cancellable or self._context.timings is not None:
            return False
        if (found := cache.batches.get(group)) is None:
            distinct = list(map(self._arguments, group.prototypes))
            active, replay = [x[0] > 0 for x in distinct], self._workspace.replays.get(group)
            if replay is None or replay.active != active:
                replay = self._workspace.replays[group] = self._batched(group, active)
            found = replay, list(map(distinct.__getitem__, replay.prototype_numbers))
            if group.symbols <= cache.symbols:
                cache.batches[group] = found
        replay, arguments = found
        if replay.checks_indices and not faults:
            return False
        with self._driver:
            if (blocks := self._buffers.batch_blocks(replay.batch, replay.operands)) is None:
                return False
            if faults and replay.checks_indices:
                blocks.append(faults)
                self._may_have_faulted = True
            self._driver.launch_batch(replay.batch, blocks, arguments)
        return True

    def _batched(self, group: LaunchGroup, active: list[bool]) -> Replay:
        launches = [launch for launch, number in zip(group.launches, group.prototype_numbers) if active[number]]
        numbers = [number for number in group.prototype_numbers if active[number]]
        uses = [use for x in launches for use in zip(x.buffers, self._executable.shaders[x.kernel].writes)]
        operands, programs = self._buffers.batch_operands(uses), self._executable.programs
        calls = [
            (programs[x.kernel], [*map(operands.positions.__getitem__, x.buffers), *[-1] * bool(x.faults)])
            for x in launches
        ]
        return Replay(Batch(calls), active, numbers, operands, any(x.faults for x in launches))

    def _launch(self, launch: Launch) -> None:
        arguments = self._arguments(self._executable.prototypes[id(launch)])
        if arguments[0] <= 0:
            return
        driver, is_profiled = self._driver, self._context.timings is not None
        with driver:
            blocks = self._buffers.blocks(launch.buffers, self._executable.shaders[launch.kernel].writes)
            if launch.faults:
                blocks.append(self._workspace.fault_record(launch))
                self._may_have_faulted = True
            if is_profiled:
                driver.finish_own()
            began = perf_counter()
            driver.launch(self._executable.programs[launch.kernel], blocks, arguments)
            self._queued += 1
            if is_profiled or (self._context.is_cancellable and self._queued % _LAUNCHES_PER_CHECK == 0):
                driver.finish_own()
        self._finished(id(launch), launch, began)

    def _arguments(self, prototype: Prototype) -> list[int]:
        """The number of workgroups, then the first fault site and the sizes."""
        launch, values = prototype.launch, list(map(self._sizes.get, prototype.symbols))
        if (known := self._workspace.arguments.get(prototype)) and known[0] == values:
            return known[1]
        arguments = [workgroups := self._value(launch.tasks)]
        if workgroups > 0:
            arguments += [self._executable.first_sites[id(launch)], *map(self._value, launch.sizes)]
            target, threads = self._driver.target, workgroups * self._executable.shaders[launch.kernel].workgroup_size
            where = f"{describe_origin(launch.origin)} cannot run on {target.description}"
            largest = max(threads, *map(self._value, launch.index_ranges), *(max(x, ~x) for x in arguments))
            if largest >= _INT32_END:
                raise DeviceError(f"{where}: it has a size of {largest:,}, and a GPU's indices have 32 bits")
            if (trips := self._value(launch.trip_count)) > target.max_trip_count:
                problem = f"it needs {trips:,} loop iterations, and this driver stops after {target.max_trip_count:,}"
                raise DeviceError(f"{where}: {problem}; use a newer driver")
        self._workspace.arguments[prototype] = values, arguments
        return arguments

    def _run_on_host(self, step: plan.CallHost | plan.CallCpu) -> None:
        operands, began = self._fetch(step.inputs), perf_counter()
        if isinstance(step, plan.CallHost):
            results = self._executable.host_calls[id(step)].call(operands, self._sizes, step.origin)
            launch = host_launch(f"host_{step.function}", step.origin, step.outputs)
        else:
            sizes = [np.array(self._sizes[symbol], INT64) for symbol in step.symbols]
            results = self._executable.fallbacks[id(step)].run([*sizes, *operands], RunContext(self._context.threads))
            origin = tuple(dict.fromkeys(name for x in step.plan.launches for name in x.origin))
            launch = host_launch("cpu", origin, step.outputs, "fallback")
        for port, array in zip(step.outputs, results):
            self._buffers.put(port.buffer, array)
        self._finished(id(step), launch, began)

    def _finished(self, key: int, launch: Launch, began: float) -> None:
        self._context.check()
        if self._context.timings is not None:
            span = Span(began, perf_counter() - began, {x: self._sizes[x] for x in symbols_in(launch)})
            self._context.record(key, launch, span, lambda port: self._fetch([port])[0])

    def _fetch(self, ports: Sequence[Port]) -> list[Array]:
        wanted = [(port.buffer, port.type.dtype, self._shape(port.type)) for port in ports]
        with self._driver:
            arrays, faults = self._buffers.fetch(wanted, self._workspace.faults if self._may_have_faulted else None)
        self._may_have_faulted = False
        if faults is not None and any(faults[:4].tobytes()):
            site, size = faults.view(np.int32)[[1, 4]].tolist()
            launch, own_site = self._executable.fault_sites[site - 1]
            raise InputError(launch.describe_fault(own_site, int(faults[8:16].view(INT64)[0]), size))
        return arrays
