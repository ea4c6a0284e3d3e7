"""What a GPU leaves to the CPU: the answer is the same, the pieces are few, and the user is told."""

import dataclasses
import warnings

import gpus
import numpy as np
import onnx
import pytest
from kernel_harness import OnGpu, check, graph_of, noise, weights

import chervil
from chervil.errors import UnsupportedError
from chervil.ir import build, plan
from chervil.ir.dims import Symbol

M, N = Symbol("m"), Symbol("n")
pytestmark = pytest.mark.gpu

AREAS = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    areas (float[n, 2, 2] x) => (float[n] y) {
        grown = Exp(x)
        [area] signed = Det(grown)
        y = Abs(signed)
    }""")


def precisely(x):
    wide = build.cast(x, np.float64)
    return build.cast(build.sub(build.add(wide, 1e9), 1e9), np.float32)  # float32 would lose x


def dense(x):
    return build.matmul(x, weights(6, 6))


def turns(compiled):
    """The order in which the two devices work."""
    letters = {plan.Launch: "g", plan.CallCpu: "c", plan.CallHost: "c"}
    steps = [letters[type(x)] for x in plan.walk(compiled.lowered.plan.steps) if type(x) in letters]
    return "".join(x for x, before in zip(steps, ["", *steps]) if x != before)


def test_branches_that_need_the_cpu_share_one_detour():
    def branches(x):
        return build.concat([dense(precisely(dense(build.add(x, n)))) for n in range(4)], 0)

    compiled = check(branches, (N, 6), on="webgpu", sizes=[{N: 3}, {N: 0}, {N: 50}])
    assert turns(compiled) == "gcg" and len(compiled.lowered.plan.fallbacks) == 1


def test_light_work_between_two_pieces_joins_them_but_a_product_does_not():
    light = check(lambda x: dense(precisely(build.exp(precisely(dense(build.mul(x, 0.1)))))), (3, 6), on="webgpu")
    heavy = check(lambda x: dense(precisely(dense(precisely(dense(x))))), (3, 6), on="webgpu")
    assert (turns(light), turns(heavy)) == ("gcg", "gcgcg")
    assert [x.reasons for x in heavy.lowered.plan.fallbacks] == [("the device has no float64",)] * 2


def test_a_piece_sees_sizes_that_are_expressions():
    def results(x, y):
        longer = build.cast(build.concat([x, y, x], 0), np.float64)
        return build.mean(build.matmul(longer, weights(6, 3, dtype=np.float64)), [0])

    check(results, (M, 6), (N, 6), on="webgpu", sizes=[{M: 2, N: 5}, {M: 0, N: 1}])


@pytest.mark.parametrize("on", ["webgpu", "opencl"])
def test_a_device_without_float64_still_moves_it(on, monkeypatch):
    driver = gpus.driver_for(on)
    monkeypatch.setattr(driver, "target", dataclasses.replace(driver.target, has_float64=False))
    graph = graph_of(lambda x: build.pad(build.transpose(x, (1, 0)), [(1, 0), (0, 2)], 0.1), (4, 5), dtype=np.float64)
    compiled = OnGpu(graph, on)
    compiled.check([noise((4, 5), np.float64)], tolerance=0)
    assert turns(compiled) == "g"


def test_a_lookup_with_more_indices_than_a_browser_binds():
    def lookup(*indices):
        return build.gather(weights(*[2] * len(indices)), [build.elementwise("and", x, 1) for x in indices])

    assert [turns(check(lookup, *[(9,)] * count, dtype=np.int32, on="browser"))[-2:] for count in (5, 7)] == ["g", "cg"]


@gpus.rotate
def test_a_warning_names_the_node_also_from_the_cache(gpu):
    x = noise((3, 2, 2))
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=rf"not run wholly on {gpu}. The CPU runs node 'area' \(no kernel does"):
            engine = chervil.compile(AREAS, gpu)
        np.testing.assert_allclose(engine.run({"x": x})["y"], abs(np.linalg.det(np.exp(x))), atol=1e-5)
    assert engine.stats.compilations == 0


@gpus.rotate
def test_strict_refuses_instead(gpu):
    with pytest.raises(UnsupportedError, match=f"cannot run wholly on {gpu}, as strict=True asks.*node 'area'"):
        chervil.compile(AREAS, gpu, strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        chervil.compile(AREAS, strict=True)
        chervil.compile(graph_of(dense, (3, 6)), gpu, strict=True)


def test_a_saved_engine_keeps_its_cpu_pieces(tmp_path):
    gpus.driver_for("webgpu")
    feed = {"x0": noise((3, 6))}
    with pytest.warns(RuntimeWarning, match="no float64"):
        engine = chervil.compile(graph_of(lambda x: dense(precisely(x)), (N, 6)), "webgpu")
        engine.save(tmp_path / "model.chv")
        loaded = chervil.load(tmp_path / "model.chv", compile=False)
    assert loaded.run(feed)["output_0"].tobytes() == engine.run(feed)["output_0"].tobytes()
