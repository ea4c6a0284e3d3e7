"""Autotunes one layer's register tile, cache blocking and algorithm on this processor, one choice at a time."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import RunContext, profile
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph, Node, TypeMismatch
from chervil.ir.target import CpuTarget
from chervil.lower import lower
from chervil.lower.schedules.cpu import winograd
from chervil.lower.schedules.cpu.choices import Choice, Chosen
from chervil.lower.select import im2col, weights

_TYPICAL_SIZE = 64  # a size that is not known; a batch is taken as 1
_MAX_INPUT_SIZE = 1 << 24
_MIN_MULTIPLY_ADDS = 1 << 20  # a smaller layer is over before it can be timed
_ROUNDS = 7
_MARGIN = 0.96  # a smaller gain may be noise
_EVICTING_BYTES = 64 << 20


def sizes_to_time(node: Node) -> tuple[int, ...] | None:
    """The shape of the input at which a layer is timed, or None if it has nothing to choose."""
    if not isinstance(node.op, ops.MatMul | ops.Conv) or not dtypes.is_float(node.output.dtype):
        return None
    x, w = node.inputs
    if not weights.is_constant(w):
        return None
    if isinstance(node.op, ops.Conv):
        pads = (size for pair in node.op.window.pads for size in pair)
        if not node.op.channels_last or im2col.is_depthwise(node.op, w) or dims.symbols_of(*pads):
            return None
    guesses = (1 if axis == 0 and x.rank > 2 else _TYPICAL_SIZE for axis in range(x.rank))
    highs = (dims.bounds(n)[1] for n in x.shape)
    shape = tuple(int(high) if high < _MAX_INPUT_SIZE else guess for high, guess in zip(highs, guesses))
    try:
        Node(node.op, (build.parameter("", x.dtype, shape), w))
    except TypeMismatch:
        return None
    multiply_adds = math.prod(shape[:-1]) * dims.evaluate(w.type.size, {})
    return shape if math.prod(shape) <= _MAX_INPUT_SIZE and multiply_adds >= _MIN_MULTIPLY_ADDS else None


def search(cpu: Device, node: Node, shape: Sequence[int], threads: int) -> Choice:
    assert isinstance(cpu.target, CpuTarget)
    moves: list[tuple[str, Sequence[int]]] = [
        ("vectors", (2, 3) if cpu.target.vector_registers <= 16 else (2, 3, 4)),
        ("block_eighths", (1, 4)),
    ]
    if isinstance(node.op, ops.Conv) and winograd.suits(node.op, node.inputs[0], node.inputs[1], cpu.target):
        moves.insert(0, ("patch", (1, 2, 4)))
    timer, best = _Timer(cpu, node, shape, threads), Choice()
    for name, values in moves:
        for candidate in [replace(best, **{name: value}) for value in values]:
            if timer.ratio(candidate, best) < _MARGIN:
                best = candidate
    return best


class _Timer:
    def __init__(self, cpu: Device, node: Node, shape: Sequence[int], threads: int) -> None:
        self._cpu, self._node, self._threads = cpu, node, threads
        self._input = np.random.default_rng(0).standard_normal(shape).astype(node.inputs[0].dtype)
        self._other_data = np.ones(_EVICTING_BYTES, np.uint8)
        self._kernels: dict[Choice, tuple[str, ...]] = {}
        self._runs: dict[tuple[str, ...], Callable[[], float]] = {}

    def ratio(self, candidate: Choice, best: Choice) -> float:
        """The candidate's time over the best's, from alternating runs."""
        new, old = self._run(candidate), self._run(best)
        return 1 if new is old else statistics.median([new() / old() for _ in range(_ROUNDS)])

    def _run(self, choice: Choice) -> Callable[[], float]:
        if choice in self._kernels:
            return self._runs[self._kernels[choice]]
        layer, (x, w) = self._node.op, self._node.inputs
        assert isinstance(layer, ops.MatMul | ops.Conv)
        shape = [n if isinstance(n, int) else Symbol(str(i)) for i, n in enumerate(x.shape)]
        given = build.parameter("x", x.dtype, shape)
        lowered = lower(Graph((given,), (build.apply(Chosen(layer, choice), given, w),)), self._cpu.target)
        self._kernels[choice] = names = tuple(kernel.name for kernel in lowered.kernels)
        if names not in self._runs:
            executable = self._cpu.load(lowered.plan, self._cpu.compile(lowered.kernels))
            executable.run([self._input], RunContext(self._threads))

            def seconds() -> float:
                # In a model, a layer finds its input in the cache and its weights out of it.
                self._other_data[::64].max()
                return sum(timing.seconds for timing in profile(executable, [self._input.copy()], self._threads))

            self._runs[names] = seconds
        return self._runs[names]
