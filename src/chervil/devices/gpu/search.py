"""Chooses a GPU's tuning by timing typical layers on it, changing one choice at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from chervil.devices.gpu import Gpu
from chervil.devices.gpu.driver import CARD, Driver, fitted
from chervil.errors import DeviceError
from chervil.ir import build, composites, ops
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Graph, Value
from chervil.ir.target import Tuning
from chervil.lower import lower

_PICTURE = (14, 14, 192)
_MIN_SECONDS = 0.02  # of a probe, so that launching is a small part of it
_MAX_BATCH = 128
_REPEATS = 3
_MARGIN = 0.95  # a smaller gain may be noise

_Layers = Callable[[Value], Sequence[Value]]


def _convolved(x: Value, outputs: int, taps: int, groups: int = 1) -> Value:
    shape = outputs, _PICTURE[-1] // groups, taps, taps
    w = build.constant(np.random.default_rng(0).standard_normal(shape, FLOAT32))
    window = ops.Window((1, 1), (1, 1), ((taps // 2, taps // 2),) * 2)
    return build.maximum(build.apply(ops.Conv(window, groups, channels_last=True), x, w), 0)


def _products(x: Value) -> Sequence[Value]:
    return _convolved(x, 384, 1), _convolved(x, 64, 3)


def _others(x: Value) -> Sequence[Value]:
    rows = build.apply(composites.Normalize(3, 1e-5), x)
    return _convolved(x, _PICTURE[-1], 3, _PICTURE[-1]), rows, build.exp(x)


def search(driver: Driver, progress: Callable[[int, int], None]) -> Tuning:
    best = driver.target.tuning
    products, others = _Probe(driver, _products), _Probe(driver, _others)
    # Workgroup memory pays only with a workgroup of the right shape, so those change together.
    shapes = [{"down": down, "across": across, "staged": 16} for down, across in ((CARD.down, CARD.across), (16, 16))]
    shapes += [
        {"down": down, "across": across, "staged": 0} for down, across in ((1, 1), (8, 1), (32, 1), (8, 8), (4, 32))
    ]
    moves: list[tuple[_Probe, Sequence[dict[str, int]]]] = [
        (products, shapes),
        (products, _each("lanes", driver.vector_widths)),
        (products, _each("rows", (2, 4, 6, 8))),
        (products, _each("vectors", (1, 2, 3, 4))),
        (products, _each("staged", (0, 16, 32))),
        (others, _each("team", (1, 32, 128))),
        (others, _each("workgroup_size", (32, 64, 128, 256))),
        (others, _each("pixels", (2, 4, 7))),
    ]
    for done, (probe, changes) in enumerate(moves):
        progress(done, len(moves))
        for candidate in _changed(best, changes, driver):
            if probe.seconds(candidate) < _MARGIN * probe.seconds(best):
                best = candidate
    return best


def _each(name: str, values: Sequence[int]) -> list[dict[str, int]]:
    return [{name: value} for value in values]


def _changed(tuning: Tuning, changes: Sequence[dict[str, int]], driver: Driver) -> Iterator[Tuning]:
    return (fitted(replace(tuning, **change), driver.target.max_workgroup_size) for change in changes)


class _Probe:
    def __init__(self, driver: Driver, layers: _Layers) -> None:
        x = build.parameter("x", FLOAT32, (Symbol("batch"), *_PICTURE))
        self._driver, self._graph = driver, Graph((x,), tuple(layers(x)))
        self._known: dict[Tuning, float] = {}
        batch = 1
        while True:
            self._inputs = [np.random.default_rng(1).standard_normal((batch, *_PICTURE), FLOAT32)]
            seconds, self._expected = self._measure(driver.target.tuning)
            if seconds >= _MIN_SECONDS or batch >= _MAX_BATCH:
                break
            batch = min(batch * 4, _MAX_BATCH)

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
        gpu = Gpu(self._driver, tuning=tuning)
        lowered = lower(self._graph, gpu.target)
        executable = gpu.load(lowered.plan, gpu.compile(lowered.kernels))
        results = executable.run(self._inputs, 1)
        return min(sum(x.seconds for x in executable.profile(self._inputs, 1)) for _ in range(_REPEATS)), results
