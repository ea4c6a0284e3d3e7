"""Chains of layers that run a band of rows at a time. A tiny cache makes small images count as large."""

from dataclasses import replace

import kernel_harness
import numpy as np
import pytest
from kernel_harness import Compiled, assert_close, check, cpu_for, graph_of, inputs_for, weights
from lower.test_schedules import N
from native_programs import Machine, exported
from selection import seeds

from chervil.devices.cpu import Cpu
from chervil.ir import build, ops, plan
from chervil.ir.evaluate import evaluate
from chervil.lower import lower


@pytest.fixture(params=["avx512", "avx2"])
def small_cache(request, monkeypatch):
    cpu = Cpu(replace(cpu_for(request.param).target, cache_bytes=24 << 10))
    monkeypatch.setattr(kernel_harness, "cpu_for", lambda isa: cpu)


def conv(x, outputs, taps=1, stride=1, dilation=1, pads=(0, 0), groups=1):
    op = ops.Conv(ops.Window((stride,) * 2, (dilation,) * 2, (pads,) * 2), groups, True)
    return build.apply(op, x, weights(outputs, x.shape[-1] // groups, taps, taps))


def relu(x):
    return build.maximum(build.add(x, weights(1, 1, 1, x.shape[-1])), 0)


def summed(x):
    """A chain never writes an output, which it would have to copy."""
    return build.reduce("add", x, [3])


def chains_in(compiled):
    loops = (step for step in compiled.lowered.plan.steps if isinstance(step, plan.While))
    return [[x.label.split()[0] for x in loop.steps if isinstance(x, plan.Launch)] for loop in loops]


@pytest.mark.parametrize(
    ("stride", "dilation", "pads"), [(1, 1, (1, 1)), (2, 1, (0, 1)), (2, 2, (2, 2)), (3, 1, (0, 0))]
)
def test_an_inverted_residual_block(small_cache, stride, dilation, pads):
    def block(x):
        y = conv(relu(conv(relu(conv(x, 20)), 20, 3, stride, dilation, pads, groups=20)), 3)
        return summed(build.add(x, y) if stride == 1 else y)

    compiled = check(block, (N, 131, 7, 3), sizes=[{N: n} for n in (0, 1, 3)])
    assert [chain[:2] for chain in chains_in(compiled)] == [["conv", "conv_depthwise"]]


@pytest.mark.parametrize("seed", seeds(6))
def test_random_windows(small_cache, seed):
    rng = np.random.default_rng(seed)

    def layers(x):
        y = conv(x, 16)
        for _ in range(2):
            taps, stride, dilation = (int(rng.integers(1, end)) for end in (5, 3, 3))
            pads = tuple(rng.integers(0, (taps - 1) * dilation + 1, 2).tolist()), (0, 0)
            op = ops.Conv(ops.Window((stride, 1), (dilation, 1), pads), 16, True)
            y = relu(build.apply(op, y, weights(16, 1, taps, 1)))
        return summed(y)

    assert chains_in(check(layers, (2, int(rng.integers(200, 260)), 4, 2)))


def test_threads_share_the_bands_of_an_image_that_outgrows_their_caches(small_cache):
    def block(x):
        return summed(conv(conv(relu(conv(x, 20)), 20, 3, pads=(1, 1), groups=20), 3))

    assert chains_in(check(block, (2, 601, 7, 3)))


def test_a_residual_that_starts_where_its_halo_does(small_cache):
    def block(x):
        return summed(build.add(x, conv(conv(x, 8), 8, 3, pads=(0, 2), groups=8)))

    assert chains_in(check(block, (1, 200, 4, 8)))


def test_a_stem_and_its_pool_read_the_planes_of_an_image(small_cache):
    def stem(x):
        window = ops.Window((1, 2, 2, 1), (1,) * 4, ((0, 0), (1, 1), (1, 1), (0, 0)))
        y = relu(conv(build.transpose(x, (0, 2, 3, 1)), 16, 3, 2, pads=(1, 1)))
        return summed(build.apply(ops.Pool("max", (1, 3, 3, 1), window), y))

    assert chains_in(check(stem, (2, 3, 150, 13))) == [["pad", "conv", "reduce"]]


def test_operands_for_each_image_and_for_each_row(small_cache):
    def gated(x, gate, ramp):
        return summed(conv(build.add(build.mul(conv(x, 24), gate), ramp), 5))

    compiled = check(gated, (N, 90, 5, 4), (N, 1, 1, 24), (1, 90, 1, 1), sizes=[{N: 2}])
    assert chains_in(compiled) == [["conv", "conv"]]


def test_a_padded_copy_is_made_band_by_band(small_cache):
    assert chains_in(check(lambda x: summed(conv(x, 9, 5, pads=(2, 2))), (1, 100, 8, 7))) == [["pad", "conv"]]


def test_a_map_with_another_reader_ends_a_chain(small_cache):
    def branched(x):
        y = conv(x, 24)
        return summed(conv(y, 5)), summed(y)

    assert chains_in(check(branched, (1, 90, 5, 4))) == []


def expanded(x):
    return summed(conv(conv(relu(conv(x, 96)), 96, 3, pads=(1, 1), groups=96), 8))


def test_the_number_of_threads_does_not_change_a_result():
    compiled = Compiled(graph_of(expanded, (1, 200, 56, 8)))
    results = [compiled.run(inputs_for(compiled.graph), threads)[0].tobytes() for threads in (1, 2, 64)]
    assert chains_in(compiled) and len(set(results)) == 1
    unchained = lower(compiled.graph, replace(compiled.cpu.target, allows_chains=False)).plan
    assert compiled.lowered.plan.arena_bytes < unchained.arena_bytes / 10


def test_in_a_native_export(tmp_path, tool):
    graph, machine = graph_of(expanded, (N, 60, 28, 8)), Machine("aarch64", tool, tmp_path)
    inputs = inputs_for(graph, {N: 2})
    (got,) = machine.run([(exported(graph, machine.triple, "model", "neon"), [inputs])])[0][0]
    assert_close(got, evaluate(graph, inputs)[0])
