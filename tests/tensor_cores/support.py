"""Runs graphs on tensor cores: a real GPU's, or else those that the stand-in models for Turing and for Hopper."""

from dataclasses import replace
from functools import cache

import gpus
import numpy as np
import pytest
from kernel_harness import OnGpu, assert_close

from chervil.devices.cuda.target import target_for
from chervil.devices.gpu import Gpu, discovery
from chervil.devices.gpu.driver import Adapter
from chervil.ir import build, dims, dtypes
from chervil.ir.dtypes import FLOAT32
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.ir.target import Numerics
from chervil.lower import lower

TURING, ADA, HOPPER = 75, 89, 90


@cache
def _stand_in(capability):
    from cuda_stand_in import StandIn, open_on

    return open_on(StandIn((capability,)))


def stand_in(capability=HOPPER):
    gpus.need_cuda_stand_in()
    if _stand_in(capability).loss:
        _stand_in.cache_clear()
    return _stand_in(capability)


class OnTensorCores(OnGpu):
    """A real GPU also runs the kernels for Turing, whose instructions every later one has."""

    def __init__(self, graph, capability=HOPPER, precision="tf32", multiprocessors=2, driver=None):
        driver = driver or (gpus.driver_for("cuda") if gpus.has_cuda_gpu() else stand_in(capability))
        cores = driver.target.tensor_cores
        if not cores or (capability > TURING and not cores.has_async_copies):
            pytest.skip("this GPU is older than the one that the test is for")
        cores = target_for("", capability, 1, 64 << 10 if capability == TURING else cores.shared_bytes).tensor_cores
        self.graph, self.gpu = graph, Gpu(driver)
        target = replace(self.gpu.target, tensor_cores=replace(cores, multiprocessors=multiprocessors))
        self.lowered = lower(graph, target.with_numerics(Numerics(precision)))
        self.executable = self.gpu.load(self.lowered.plan, self.gpu.compile(self.lowered.kernels))

    def launches_at(self, sizes):
        """Those that have workgroups."""
        return [x for x in self.lowered.plan.launches if dims.evaluate(x.tasks, sizes)]

    def check_sizes(self, sizes=({},), tolerance=2e-5):
        for each in sizes:
            inputs = exact_inputs(self.graph, each)
            for got, wanted in zip(self.run_fenced(inputs, 0, 1), evaluate(self.graph, inputs), strict=True):
                assert_close(got, wanted, tolerance)
        return self


def exact(shape, dtype=np.float32, seed=0):
    """Multiples of 1/16 up to 2, which every float type holds; or integers of the type's whole range."""
    rng, dtype = (
        np.random.default_rng([seed, *shape]),
        dtypes.from_name(dtype) if isinstance(dtype, str) else np.dtype(dtype),
    )
    if dtypes.is_float(dtype):
        return (rng.integers(-32, 33, shape) / 16).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def exact_inputs(graph, sizes):
    return [exact([dims.evaluate(n, sizes) for n in x.shape], x.dtype, seed) for seed, x in enumerate(graph.inputs)]


def wide(x):
    return build.cast(x, FLOAT32 if dtypes.is_float(x.dtype) else np.int32)


def constant(*shape, dtype):
    return wide(build.constant(exact(shape, "int8" if dtype == "uint8" else dtype, seed=99)))


def graph_in(dtype, function, *shapes):
    """The function gets its inputs widened, as from a model of that type."""
    inputs = tuple(build.parameter(f"x{n}", dtypes.from_name(dtype), shape) for n, shape in enumerate(shapes))
    outputs = function(*map(wide, inputs))
    return Graph(inputs, outputs if isinstance(outputs, tuple) else (outputs,))


def pose_as_cuda(driver, monkeypatch):
    """Makes it the device "cuda"."""
    monkeypatch.setattr(discovery, "adapters", lambda kind: [Adapter(driver.target.description, True, None)])
    monkeypatch.setitem(discovery._drivers, "cuda", driver)
