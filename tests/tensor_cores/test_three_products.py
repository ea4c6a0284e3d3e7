"""float32 on tensor cores, as three TF32 products. The stand-in truncates its sums, as a GPU does."""

import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from kernel_harness import noise
from tensor_cores.support import OnTensorCores, graph_in, stand_in

from chervil.devices.executable import profile
from chervil.devices.gpu import Gpu, known_answers
from chervil.ir import build
from chervil.ir.composites import Attention
from chervil.ir.graph import Graph
from chervil.ir.target.matrix import Path
from chervil.lower.schedules.gpu.tensor_cores import fragments

pytestmark = pytest.mark.gpu


def compiled(function, *shapes):
    result = OnTensorCores(graph_in("float32", function, *shapes), precision="exact")
    assert "mma" in result.labels[-1]
    return result


def relative_error(got, exact):
    return np.abs(got - exact).max() / np.abs(exact).max()


@pytest.mark.parametrize("weights_type", [np.float32, np.float16])
def test_a_long_matmul_is_as_accurate_as_float32(weights_type):
    w = np.abs(noise((1500, 21), weights_type))
    matmul = compiled(lambda x: build.matmul(x, build.cast(build.constant(w), np.float32)), (19, 1500))
    for x in (noise((19, 1500)), np.abs(noise((19, 1500)))):  # with one sign, a bias in the sums would add up
        assert relative_error(matmul.run([x])[0], x.astype(np.float64) @ w) < 6e-7


def test_a_profile_counts_all_three_products():
    x = build.parameter("x", np.float32, (40, 64))
    compiled = OnTensorCores(Graph((x,), (build.matmul(x, build.constant(noise((64, 24)))),)), precision="exact")
    timing = max(profile(compiled.executable, [noise((40, 64))], 1), key=lambda x: x.operations)
    assert (timing.flops, timing.operations) == (2 * 40 * 64 * 24, 3 * 2 * 40 * 64 * 24)
    assert ".tf32." in timing.launch.work.instruction


def test_infinities_nan_and_the_largest_numbers_behave_as_in_float32():
    a, b, largest = noise((8, 16)), noise((16, 8)), np.finfo(np.float32).max
    a[0, 0], a[1, 1], a[2, 2], a[3], b[0, :3], b[2], b[5, 7] = (
        np.inf,
        np.nan,
        -largest,
        1,
        (1, 0, -1.0001),
        0.5,
        -np.inf,
    )
    with np.errstate(invalid="ignore"):
        wanted = (a.astype(np.float64)[:, :, None] * b).sum(1)
    np.testing.assert_allclose(compiled(build.matmul, (8, 16), (16, 8)).run([a, b])[0], wanted, rtol=1e-6, atol=2e-6)


def test_attention_is_as_accurate_as_float32():
    q, k, v = (noise((n, 24), seed=seed) for seed, n in enumerate((21, 75, 75)))
    weights = np.exp(0.2 * q.astype(np.float64) @ k.T)
    (got,) = compiled(lambda *x: build.apply(Attention(0.2), *x), q.shape, k.shape, v.shape).run([q, k, v])
    assert relative_error(got, weights / weights.sum(1, keepdims=True) @ v) < 1e-6


@pytest.mark.parametrize(
    ("seconds", "is_accurate", "is_used"), [(0.5, True, True), (0.95, True, False), (0.5, False, False)]
)
def test_they_serve_only_a_gpu_that_shows_them_as_accurate_and_faster(seconds, is_accurate, is_used, monkeypatch):
    timed = known_answers._seconds

    def pretended(device, executable, feed):
        assert timed(device, executable, feed) > 0
        return seconds if "mma" in executable.plan.launches[-1].label else 1

    monkeypatch.setattr(known_answers, "_seconds", pretended)
    monkeypatch.setattr(known_answers, "_RUNS", 1)
    monkeypatch.setattr(known_answers, "find_fault", mock.Mock(return_value=""))
    monkeypatch.setitem(known_answers._TYPICAL, "matmul", [(16, 768), (768, 32)])
    if not is_accurate:
        monkeypatch.setattr(
            fragments,
            "_split_for_3xtf32",
            lambda x: [y.bitcast(np.dtype(np.int32)) for y in (*x, *x, *(0.0 * y for y in x))],
        )
    driver = stand_in()
    without_split_k = replace(driver.target.tuning, min_workgroups=0)  # as at the real size
    monkeypatch.setattr(driver, "target", replace(driver.target, tuning=without_split_k))
    gpu = Gpu(driver)
    with warnings.catch_warnings(action="error"):
        plan = gpu.lower(graph_in("float32", build.matmul, (32, 32), (32, 32)), gpu.target, lambda kernel: None).plan
    assert ("matmul_mma_tf32x3" in [x.label for x in plan.launches], plan.warnings) == (is_used, ())
    assert list(gpu._verdicts) == [Path("matmul", "float32", 3)]
