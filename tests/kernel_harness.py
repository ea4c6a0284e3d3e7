"""Runs graphs as compiled kernels, with every buffer against a page that faults, and compares with the evaluator."""

import dataclasses
import functools
import mmap
from unittest import mock

import gpus
import numpy as np
import pytest
from systems import forbid_page

from chervil.devices.cpu import Cpu, executable, frame, host
from chervil.devices.executable import RunContext
from chervil.ir import build, dims, dtypes
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.lower import lower
from chervil.lower.plan.planner import Planner
from chervil.lower.plan.scheduler import Scheduler


def fenced(nbytes, side):
    """Bytes that start right after (side 0) or end right before (side 1) a page that faults. They read as NaN."""
    room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    block[:] = 0xFF
    for offset in (0, mmap.PAGESIZE + room):
        forbid_page(block.ctypes.data + offset)
    start = mmap.PAGESIZE + side * (room - nbytes)
    return block[start : start + nbytes]


def fenced_copy(array, side):
    copy = fenced(array.nbytes, side).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def cpu_for(isa=None):
    """A target that the host cannot run keeps its tiles and lanes, in the instructions that the host has."""
    native = host.host_target()
    if isa is None:
        return Cpu(native)
    target = host.target_for(isa, native.triple, native.cpu)
    target = dataclasses.replace(target, unroll={32: 2, 64: 1}.get(target.vector_bytes, target.unroll))  # each is used
    return Cpu(
        target
        if isa in host.instruction_sets()
        else dataclasses.replace(target, features=native.features, isa=native.isa)
    )


def on_each(*isas):
    """Runs a test with each of these instruction sets, and on the GPUs in rotation, as its argument `on`."""
    return lambda test: gpus.rotate(pytest.mark.parametrize("on", [*isas, *gpus.MACHINES])(test))


def on_each_kind(*isas):
    """For what a GPU's tuning and limits do not change."""
    return lambda test: gpus.rotate(pytest.mark.parametrize("on", [*isas, *gpus.KINDS])(test))


every_device, every_isa_and_gpu = on_each(None), on_each("avx512", "avx2", "sse2")


def compile_for(graph, machine=None):
    """A machine is an instruction set of the CPU, None for the host's, or one of `gpus.MACHINES`."""
    return OnGpu(graph, machine) if machine in gpus.MACHINES else Compiled(graph, machine)


class Compiled:
    def __init__(self, graph, isa=None):
        self.graph, self.cpu, self._calls = graph, cpu_for(isa), None
        schedule = Scheduler.schedule

        def recording(scheduler, fusions):
            self._calls = schedule(scheduler, fusions)
            return self._calls

        with mock.patch.object(Scheduler, "schedule", recording):
            self.lowered = lower(graph, self.cpu.target)
        self._code = self.cpu.compile(self.lowered.kernels)
        self.executable = self.cpu.load(self.lowered.plan, self._code)

    @functools.cached_property
    def _plan_with_separate_buffers(self):
        """Only memory is planned again."""
        with mock.patch.object(Scheduler, "schedule", lambda scheduler, fusions: self._calls):
            return Planner(self.lowered.graph, self.cpu.target, lambda kernel: None, separate_buffers=True).run()

    @property
    def labels(self):
        return [launch.label for launch in self.lowered.plan.launches]

    def run(self, inputs, threads=1):
        return self.executable.run(inputs, RunContext(threads))

    def run_fenced(self, inputs, side, threads):
        plan = self._plan_with_separate_buffers
        plan = dataclasses.replace(plan, constants=tuple(fenced_copy(x, side) for x in plan.constants))

        def empty(shape, dtype):
            return fenced(int(np.prod(shape)) * dtype.itemsize, side).view(dtype).reshape(shape)

        with (
            mock.patch.object(frame, "allocate", lambda nbytes: fenced(nbytes, side)),
            mock.patch.object(executable, "np", mock.Mock(empty=empty)),
        ):
            return self.cpu.load(plan, self._code).run([fenced_copy(x, side) for x in inputs], RunContext(threads))

    def check(self, inputs, tolerance=2e-5):
        expected = evaluate(self.graph, inputs)
        for results in (self.run_fenced(inputs, 1, 1), self.run_fenced(inputs, 0, 3), self.run(inputs, 2)):
            assert len(results) == len(expected)
            for got, wanted in zip(results, expected):
                assert_close(got, wanted, tolerance)


class OnGpu(Compiled):
    """A GPU has no pages to fence with. Its fresh buffers read as NaN, and oclgrind looks for stray accesses."""

    def __init__(self, graph, machine, **options):
        self.graph, self.gpu = graph, gpus.gpu_for(machine, **options)
        self.lowered = lower(graph, self.gpu.target)
        self.executable = self.gpu.load(self.lowered.plan, self.gpu.compile(self.lowered.kernels))

    def run_fenced(self, inputs, side, threads):
        self.executable.release()
        with gpus.poisoned(self.gpu.driver):
            return self.run(inputs, threads)

    def check(self, inputs, tolerance=2e-5):
        first, second = self.run_fenced(inputs, 0, 1), self.run(inputs)
        for got, again, wanted in zip(first, second, evaluate(self.graph, inputs), strict=True):
            assert_close(got, wanted, tolerance)
            assert got.tobytes() == again.tobytes()


def assert_close(got, wanted, tolerance=2e-5):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if not dtypes.is_float(wanted.dtype):
        np.testing.assert_array_equal(got, wanted)
        return
    tolerance = max(tolerance, {"float16": 4e-3, "bfloat16": 3e-2}.get(wanted.dtype.name, 0))
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)


def noise(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtypes.is_float(np.dtype(dtype)):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    low, stop = 0 if np.dtype(dtype).kind in "ub" else -5, 2 if dtype is bool else 6
    return np.asarray(rng.integers(low, stop, shape)).astype(dtype)


def weights(*shape, dtype=np.float32):
    return build.constant(noise(shape, dtype, seed=99))


def graph_of(function, *shapes, dtype=np.float32):
    inputs = tuple(build.parameter(f"x{n}", dtype, shape) for n, shape in enumerate(shapes))
    outputs = function(*inputs)
    return Graph(inputs, outputs if isinstance(outputs, tuple) else (outputs,))


def inputs_for(graph, sizes=None):
    shapes = ([dims.evaluate(size, sizes or {}) for size in x.shape] for x in graph.inputs)
    return [noise(shape, x.dtype, seed) for seed, (x, shape) in enumerate(zip(graph.inputs, shapes))]


def check(function, *shapes, dtype=np.float32, on=None, sizes=({},), tolerance=2e-5):
    compiled = compile_for(graph_of(function, *shapes, dtype=dtype), on)
    for each in sizes:
        compiled.check(inputs_for(compiled.graph, each), tolerance)
    return compiled
