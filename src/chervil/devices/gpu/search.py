"""Chooses a GPU's tuning by timing typical layers on it, changing one choice at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chervil.devices.device import Device, Progress
from chervil.devices.executable import RunContext, profile
from chervil.devices.gpu.driver import Driver
from chervil.errors import DeviceError
from chervil.ir import build, composites, ops
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Graph, Value
from chervil.ir.target.gpu import DISCRETE_GPU_TUNING, Tuning
from chervil.lower import lower

_IMAGE = (14, 14, 192)
_MIN_SECONDS = 0.02  # of a probe, so that launching is a small part of it
_BATCHES = (1, 4, 16, 64, 128)
_REPEATS = 3
_MARGIN = 0.95  # a smaller gain may be noise


def _convolved(x: Value, outputs: int, taps: int, groups: int = 1) -> Value:
    shape = outputs, _IMAGE[-1] // groups, taps, taps
    w = build.constant(np.random.default_rng(0).standard_normal(shape, FLOAT32))
    window = ops.Window((1, 1), (1, 1), ((taps // 2, taps // 2),) * 2)
    return build.maximum(build.apply(ops.Conv(window, groups, channels_last=True), x, w), 0)


def _matmuls(x: Value) -> Sequence[Value]:
    return _convolved(x, 384, 1), _convolved(x, 64, 3)


def _others(x: Value) -> Sequence[Value]:
    rows = build.apply(composites.Normalize(3, 1e-5), x)
    return _convolved(x, _IMAGE[-1], 3, _IMAGE[-1]), rows, build.exp(x)


def search(driver: Driver, device_with: Callable[[Tuning], Device], progress: Progress) -> Tuning:
    best = driver.target.tuning
    matmuls, others = _Probe(driver, device_with, _matmuls), _Probe(driver, device_with, _others)
    # Shared tiles pay only with a workgroup of the right shape, so the two change together.
    shared = [(DISCRETE_GPU_TUNING.threads_m, DISCRETE_GPU_TUNING.threads_n, 16), (16, 16, 16)]
    direct = [(1, 1, 0), (8, 1, 0), (32, 1, 0), (8, 8, 0), (4, 32, 0)]
    moves: list[tuple[_Probe, list[dict[str, Any]]]] = [
        (matmuls, [{"threads_m": m, "threads_n": n, "block_k": k} for m, n, k in shared + direct]),
        (matmuls, [{"lanes": x} for x in driver.vector_widths]),
        (matmuls, [{"tile_m": x} for x in (2, 4, 6, 8)]),
        (matmuls, [{"tile_n": x} for x in (1, 2, 3, 4)]),
        (matmuls, [{"block_k": x} for x in (0, 16, 32)]),
        (others, [{"threads_per_row": x} for x in (1, 32, 128)]),
        (others, [{"workgroup_size": x} for x in (32, 64, 128, 256)]),
        (others, [{"pixels_per_thread": x} for x in (2, 4, 7)]),
    ]
    for done, (probe, changes) in enumerate(moves):
        progress(done, len(moves))
        for candidate in [replace(best, **change).clamped(driver.target.max_workgroup_size) for change in changes]:
            if probe.seconds(candidate) < _MARGIN * probe.seconds(best):
                best = candidate
    return best


class _Probe:
    def __init__(
        self, driver: Driver, device_with: Callable[[Tuning], Device], layers: Callable[[Value], Sequence[Value]]
    ) -> None:
        x = build.parameter("x", FLOAT32, (Symbol("batch"), *_IMAGE))
        self._driver, self._device_with, self._graph = driver, device_with, Graph((x,), tuple(layers(x)))
        self._known: dict[Tuning, float] = {}
        for batch in _BATCHES:
            self._inputs = [np.random.default_rng(1).standard_normal((batch, *_IMAGE), FLOAT32)]
            seconds, self._expected = self._measure(driver.target.tuning)
            if seconds >= _MIN_SECONDS:
                break

    def seconds(self, tuning: Tuning) -> float:
        """Infinite for a tuning that the driver refuses or gets wrong."""
        if tuning not in self._known:
            try:
                seconds, results = self._measure(tuning)
                pairs = zip(results, self._expected)
                agrees = all(np.abs(got - wanted).max() <= 1e-4 * np.abs(wanted).max() for got, wanted in pairs)
                self._known[tuning] = seconds if agrees else math.inf
            except DeviceError:
                if self._driver.loss:
                    raise
                self._known[tuning] = math.inf
        return self._known[tuning]

    def _measure(self, tuning: Tuning) -> tuple[float, list[Array]]:
        gpu = self._device_with(tuning)
        lowered = lower(self._graph, replace(self._driver.target, tuning=tuning, tensor_cores=None))
        executable = gpu.load(lowered.plan, gpu.compile(lowered.kernels))
        results = executable.run(self._inputs, RunContext(1))
        return min(sum(x.seconds for x in profile(executable, self._inputs, 1)) for _ in range(_REPEATS)), results
