"""Seeded random graphs: compiled, fenced and on several threads, against the evaluator."""

import random

import gpus
import numpy as np
import pytest
from kernel_harness import check, compile_for, weights
from random_graphs import SIZES, assert_close, random_graph
from selection import exhaustive

from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate


def dealt_out(machines, count):
    """Seeds, each with one of the machines."""
    pairs = [(seed, machines[seed % len(machines)]) for seed in range(2 * count)]
    return pairs[:count] + [exhaustive(*pair) for pair in pairs[count:]]


@pytest.mark.parametrize(("seed", "on"), dealt_out(("avx512", "avx2", "sse2", None), 20) + dealt_out(gpus.MACHINES, 10))
def test_compiled_graph_agrees_with_the_evaluator(seed, on):
    case = random_graph(seed, symbolic=seed % 3 > 0)
    compiled = compile_for(case.graph, on)
    for number, sizes in enumerate(SIZES):
        inputs = case.inputs(sizes, special=number == 4 and seed % 2 == 0)
        expected = evaluate(case.graph, inputs)
        assert_close(compiled.run_fenced(inputs, number % 2, 2), expected)
        assert_close(compiled.run(inputs), expected)


def random_convolution(rng, symbolic):
    """Sizes and channels that reach each schedule's main loops and its edges, which small graphs do not."""
    kind = rng.choice(["dense", "winograd", "depthwise", "grouped", "bytes"])
    channels, outputs = rng.randint(16, 70), rng.randint(16, 70)
    groups = {"depthwise": channels, "grouped": rng.randint(2, 3)}.get(kind, 1)
    channels, outputs = (channels, channels) if kind == "depthwise" else (channels * groups, outputs * groups)

    def pair(low, high, plain):
        return (plain, plain) if kind == "winograd" else (rng.randint(low, high), rng.randint(low, high))

    taps, strides, dilations = pair(1, 4, 3), pair(1, 3, 1), pair(1, 2, 1)
    pads = tuple((rng.randint(0, 1), rng.randint(0, 1)) if kind == "winograd" else pair(0, 5, 0) for _ in taps)
    op = ops.Conv(ops.Window(strides, dilations, pads), groups, channels_last=True)
    shape = (rng.randint(1, 3), rng.randint(7, 30), rng.randint(7, 40))
    symbols = [Symbol(name, 0, rng.choice([None, 40])) for name in "bhw"]
    declared = [symbol if symbolic and rng.random() < 0.7 else size for symbol, size in zip(symbols, shape)]

    def convolve(x):
        w = weights(outputs, channels // groups, *taps, dtype=x.dtype)
        if kind == "bytes":
            return build.apply(op, build.sub(build.cast(x, np.int32), 3), build.cast(w, np.int32))
        return build.maximum(build.add(build.apply(op, x, w), weights(outputs)), 0)

    return convolve, (*declared, channels), np.int8 if kind == "bytes" else np.float32, dict(zip(symbols, shape))


@pytest.mark.parametrize(("seed", "on"), dealt_out(("avx512vnni", "avx2", "sse2"), 12) + dealt_out(gpus.MACHINES, 10))
def test_random_convolutions(seed, on):
    rng = random.Random(seed)
    convolve, shape, dtype, sizes = random_convolution(rng, symbolic=seed % 2)
    check(convolve, shape, dtype=dtype, on=on, sizes=[sizes], tolerance=5e-5)
