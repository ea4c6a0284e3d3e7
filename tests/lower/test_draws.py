"""Generated random numbers and determinants."""

import json

import numpy as np
import pytest
from kernel_harness import Compiled, assert_close, compile_for, every_device, noise
from native_programs import Machine, exported
from scipy import stats

from chervil.ir import build, plan
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Node, TensorType
from chervil.ir.host import Host
from chervil.lower.select.draws import Uniform

N = Symbol("n")


def calling(function, x, operand, result, **attributes):
    node = Node(Host(function, json.dumps(attributes), (result,)), [operand])
    return Graph((x,), node.outputs, ("y",), (node,))


def random_like(dtype, distribution, seed=None):
    x, options = build.parameter("x", dtype, (2, N)), {"distribution": distribution, "seed": seed}
    return calling("random", x, build.sizes(x.shape), x.type, dtype=x.dtype.name, **options)


def has_host_step(compiled):
    return any(isinstance(step, plan.CallHost) for step in plan.walk(compiled.lowered.plan.steps))


@every_device
def test_the_generator_is_threefry(on):
    from jax.extend.random import threefry_2x32

    key, result = [build.parameter("", np.int32, ()) for _ in range(2)], TensorType(np.dtype("f"), (37,))
    graph = Graph(tuple(key), tuple(build.apply(Uniform(result, stream), *key) for stream in range(2)))
    words = np.array([0x13198A2E, 0x03707344], np.uint32)
    wanted = np.asarray(threefry_2x32(words, np.concatenate([np.arange(37), np.zeros(37)]).astype(np.uint32)))
    got = compile_for(graph, on).run([np.asarray(x, np.int32) for x in words])
    np.testing.assert_array_equal(np.concatenate(got), (wanted >> 8) / 2**24)


@every_device
@pytest.mark.parametrize("distribution", ["normal", "uniform"])
def test_each_run_draws_anew_from_the_distribution(on, distribution):
    compiled = compile_for(random_like(np.float32, distribution), on)
    first, second = (compiled.run([np.zeros((2, 20001), "f")])[0].ravel() for _ in range(2))
    assert not has_host_step(compiled)
    assert stats.kstest(first, distribution.replace("normal", "norm")).pvalue > 1e-9
    assert abs(np.corrcoef([first[1:], second[1:], first[:-1]])[0, 1:]).max() < 0.04  # eight standard deviations


def test_float64_draws_have_all_their_bits():
    (x,) = Compiled(random_like(np.float64, "uniform")).run([np.zeros((2, 5000))])
    assert stats.kstest(x.ravel(), "uniform").pvalue > 1e-9 and (x * 2**53 % 2).any()


def test_a_seed_keeps_the_stream_of_the_released_versions():
    (x,) = Compiled(random_like(np.float32, "normal", 3.0)).run([np.zeros((2, 3), "f")])
    stream = np.random.default_rng(int(np.float64(3).view(np.uint64)))
    np.testing.assert_array_equal(x, stream.standard_normal((2, 3), np.float32))


@pytest.mark.parametrize("seed", [None, 3.0])
def test_a_native_export_draws(seed, tmp_path, tool):
    machine, feeds = Machine("aarch64", tool, tmp_path), [[np.zeros((2, 2000), "f")]] * 2
    files = exported(random_like(np.float32, "normal", seed), machine.triple, "model", "neon")
    (first, second), (again, _) = ([y for (y,) in machine.run([(files, feeds)])[0]] for _ in range(2))
    assert stats.kstest(first.ravel(), "norm").pvalue > 1e-9
    assert not np.array_equal(first, second) and np.array_equal(first, again) == (seed is not None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("side", [1, 2, 4, 19, Symbol("side")])
def test_determinants(side, dtype):
    x = build.parameter("x", dtype, (N, side, side))
    compiled = Compiled(calling("determinant", x, x, TensorType(x.dtype, (N,))))
    assert not has_host_step(compiled)
    for size in [side] if isinstance(side, int) else [0, 3, 33]:
        matrices = noise((21, size, size), dtype)
        matrices[0], matrices[1, :, :1], matrices[2, -1:, :1] = np.eye(size)[::-1], 0, np.nan
        for fence in (0, 1):
            (got,) = compiled.run_fenced([matrices], fence, 2)
            assert_close(got[3:], evaluate(compiled.graph, [matrices])[0][3:], 1e-4)
            np.testing.assert_array_equal(got[:3], [(-1) ** (size // 2), 0, np.nan] if size else 1)
