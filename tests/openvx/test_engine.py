"""Engines, tensors and commands on the stand-in, and on a real driver where there is one."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from openvx.support import conv, error_of, feed_for, given, graph_of, named, noise, small_cnn, weights
from random_graphs import FOCUS, assert_close, random_graph
from selection import seeds
from typer.testing import CliRunner

import chervil
from chervil.api import functions
from chervil.api.engine import compiled_model
from chervil.cli.app import app
from chervil.devices.openvx.partition import whole
from chervil.devices.openvx.process import find_library
from chervil.devices.openvx.routes import route_of
from chervil.devices.openvx.session import Session
from chervil.devices.xla import backend
from chervil.ir import build, composites, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import originating

LOOP = """<ir_version: 10, opset_import: ["" : 18]> g (float[2] x, int64 n) => (float[2] y) {
    [loop] y = Loop(n, , x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
        d = Identity(c)
        [squash] t = Tanh(s)
    }>
}"""


def with_a_cpu_fallback():
    x = conv(given(1, 2, 5, 5), 3, name="before")
    with originating("scatter"):
        x = build.scatter(x, weights(1, 3, 5, 5), [build.constant([0])], "add")
    return graph_of(conv(x, 2, name="after"))


def session_of(engine):
    return compiled_model(engine).default.executable.session


@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), ("q7.8", 0.05)])
def test_a_small_cnn_runs_whole_and_is_verified_once(driver, precision, tolerance):
    graph = small_cnn(softmax=precision == "exact")
    engine = chervil.compile(graph, "openvx", precision=precision, strict=True)
    feeds = [feed_for(graph, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        assert all(error_of(y, graph, x) < tolerance for x, y in zip(feeds, pool.map(engine.run, feeds)))
    assert (engine.device, session_of(engine).verifications) == ("openvx", 1)
    engine.release()
    assert error_of(pickle.loads(pickle.dumps(engine)).run(feeds[0]), graph, feeds[0]) < tolerance
    assert engine.run(feeds[0], as_tensors=True)["y"].device == "openvx"


def test_a_cpu_fallback_is_a_warning_or_with_strict_an_error(driver):
    with pytest.warns(RuntimeWarning, match=r"not run wholly on openvx. The CPU runs node 'scatter' \(.* no scatter\)"):
        engine = chervil.compile(graph := with_a_cpu_fallback(), "openvx")
    assert error_of(engine.run(feed := feed_for(graph)), graph, feed) < 1e-5
    with pytest.raises(chervil.UnsupportedError, match=r"strict=True.*'scatter'"):
        chervil.compile(graph, "openvx", strict=True)


def test_dynamic_sizes_get_a_plan_each_and_a_loops_body_goes_to_the_driver(driver):
    engine = chervil.compile(graph_of(build.maximum(given(Symbol("n"), 2), 0)), "openvx", strict=True)
    for x in (noise(3, 2), noise(1, 2)):
        np.testing.assert_array_equal(engine.run({"x": x})["y"], np.maximum(x, 0))
    with pytest.warns(RuntimeWarning, match="no branch and no loop") as warned:
        engine = chervil.compile(onnx.parser.parse_model(LOOP), "openvx")
    assert "squash" not in str(warned[0].message)
    np.testing.assert_allclose(engine.run({"x": noise(2), "n": np.int64(2)})["y"], np.tanh(np.tanh(noise(2))), 1e-5)


@pytest.mark.parametrize("seed", seeds(2))
def test_random_windows_in_q78(driver, seed):
    """With numbers whose products Q7.8 holds, any error is a fault of the padding or the stride."""
    generator, opened = np.random.default_rng(seed), Session(find_library())
    for _ in range(8):
        count, groups = generator.integers(1, 3, 2).tolist()
        taps, strides, steps, *pads = generator.integers([1, 1, 1, 0, 0], [4, 5, 3, 3, 3], (count, 5)).T.tolist()
        x, w = np.round(noise(2, 4, *[9, 6][:count]) * 8) / 8, np.round(noise(2, 4 // groups, *taps) * 8) / 8
        op = ops.Conv(ops.Window(tuple(strides), tuple(steps), tuple(zip(*pads))), groups)
        graph = graph_of(build.apply(op, given(*x.shape), build.constant(w)))
        (got,) = opened.run(whole(graph, route_of("q7.8", {}))[0], [x], lambda: None)
        np.testing.assert_array_equal(got, evaluate(graph, [x])[0], str(op))


@pytest.mark.filterwarnings("ignore:.*does not run wholly")
@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("focus", FOCUS)
def test_random_graphs_on_a_real_driver(real, focus, seed):
    case = random_graph(seed, symbolic=False, **FOCUS[focus])
    inputs = case.inputs({})
    got = chervil.compile(case.graph, "openvx").run({x.op.name: y for x, y in zip(case.graph.inputs, inputs)})
    assert_close(list(got.values()), evaluate(case.graph, inputs))


@pytest.mark.parametrize(
    ("output", "x", "problem"),
    [
        (lambda x: named("n", "max", x, 0), [200, 0, 0], "an operand of 200 is out of range"),
        (lambda x: named("n", "max", x, 0), [np.nan, 0, 0], "an operand holds NaN"),
        (lambda x: named("n", "tanh", named("n", "add", x, 100)), [50, 0, 0], "a value is out of range"),
        (lambda x: named("n", "mul", x, x), [1, 12, 0], "a value is out of range"),
        (lambda x: build.apply(composites.Softmax(1), x), [100, 0, 0], "a value is out of range"),
        (lambda x: build.matmul(x, build.constant(np.ones((3, 1), "f"))), [60, 60, 60], "a value is out of range"),
    ],
)
def test_saturation_is_an_error(driver, output, x, problem):
    with originating("n"):
        subgraph, _ = whole(graph_of(output(given(1, 3))), route_of("q7.8", {}))
    with pytest.raises(chervil.InputError, match=f"node 'n': {problem}"):
        Session(find_library()).run(subgraph, [np.float32([x])], lambda: None)


@pytest.mark.parametrize("fault", ["", "narrow-sums"])
def test_a_partial_sum_that_saturates_is_found_though_the_result_is_in_range(faulty, fault):
    faulty(fault)
    subgraph, _ = whole(graph_of(build.matmul(given(1, 3), build.constant(np.ones((3, 1), "f")))), route_of("q7.8", {}))
    opened = Session(find_library())
    assert opened.run(subgraph, [np.float32([[100, -100, 100]])], lambda: None) == [100]
    with pytest.raises(chervil.InputError, match="out of range") if fault else nullcontext():
        assert opened.run(subgraph, [np.float32([[100, 100, -100]])], lambda: None) == [100]


@pytest.mark.parametrize("size", [2000, 0.01])
def test_calibration_scales_small_and_large_values_and_is_saved(driver, size, tmp_path):
    x = named("relu", "max", conv(named("scale", "mul", given(1, 3, 6, 6), 1 / size), 4), 0)
    graph = graph_of(named("sum", "add", x, conv(x, 4, name="second")))
    feed, plain = feed_for(graph, size), chervil.compile(graph, "openvx", precision="q7.8")
    with pytest.raises(chervil.InputError, match="calibration data") if size > 1 else nullcontext():
        assert error_of(plain.run(feed), graph, feed) > 0.05
    engine = chervil.compile(graph, "openvx", precision="q7.8", calibration=[feed_for(graph, size, seed=1)])
    outputs = engine.run(feed)
    assert error_of(outputs, graph, feed) < 0.005
    engine.save(tmp_path / "m.chv")
    for loaded in (chervil.load(tmp_path / "m.chv", compile=False), chervil.load(tmp_path / "m.chv")):
        np.testing.assert_array_equal(loaded.run(feed)["y"], outputs["y"])
        assert (loaded.device, loaded.stats.compilations) == ("openvx", 0)


def test_a_saved_engine_moves_between_the_cpu_and_openvx(driver, tmp_path):
    graph = graph_of(conv(given(1, 2, 4, 4), 2))
    for first, second in (("openvx", "cpu"), ("cpu", "openvx")):
        chervil.compile(graph, first).save(tmp_path / "m.chv")
        assert error_of(chervil.load(tmp_path / "m.chv", second).run(feed := feed_for(graph)), graph, feed) < 1e-5
        with pytest.raises(chervil.DeviceError, match="compile=True"):
            chervil.load(tmp_path / "m.chv", second, compile=False)


def test_a_timeout_ends_a_driver_that_hangs(stand_in, monkeypatch):
    engine = chervil.compile(graph_of(build.maximum(given(1), 0)), "openvx")
    monkeypatch.setenv("STAND_IN_FAULT", "77-hangs")
    engine.release()
    with pytest.raises(chervil.DeviceError, match="timeout"):
        engine.run({"x": np.float32([77])}, timeout=0.2)
    assert engine.run({"x": np.float32([3])})["y"] == 3


@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"precision": "bf16"}, {"tune": True}, {"memory_budget": 9}]
)
def test_options_of_other_devices_are_refused(stand_in, options):
    with pytest.raises(chervil.UnsupportedError, match=r"(?i)openvx"):
        chervil.compile(small_cnn(), "openvx", **options)


def test_eager_operators_call_the_driver(driver, recwarn):
    a, b = noise(3, 4), noise(1, 4)
    x, y = chervil.tensor(a, device="openvx"), chervil.tensor(b, device="openvx")
    opened = x._view.handler.accelerator.session
    for _ in range(2):
        before = opened.verifications
        z = ((x + y) * 2 - x[::-1]).tanh()
        np.testing.assert_allclose(z.numpy(), np.tanh((a + b) * 2 - a[::-1]), atol=1e-6)
    assert (z.device, opened.verifications, len(recwarn)) == ("openvx", before, 0) and before >= 4
    with pytest.warns(RuntimeWarning, match="'add' runs on the CPU, not on openvx: .*int32"):
        assert (chervil.tensor([1, 2], "openvx", np.int32) + 1).numpy().tolist() == [2, 3]


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: x @ x.T, lambda x: x[0] @ x.T, lambda x: x.sum(0), lambda x: x.mean(), lambda x: x.T.max(1)),
        *(
            lambda x: abs(x) ** 0.5 / (x - 3),
            lambda x: (x < x[:1]) & (x != 0),
            lambda x: x[1, 2] * 3,
            lambda x: -x[::2],
        ),
    ],
)
def test_eager_operators_by_import(real, function, recwarn):
    np.testing.assert_allclose(function(chervil.tensor(noise(3, 4), "openvx")).numpy(), function(noise(3, 4)), 1e-5)
    assert not recwarn


def test_commands_show_the_device_and_the_split(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(functions, "KINDS", ["cpu", "openvx"])  # the others take seconds to start
    monkeypatch.setattr(backend, "backends", list)

    def invoke(*arguments):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "stand-in, OpenVX 1.3 with vx_khr_nn" in [x.description for x in chervil.devices() if x.name == "openvx"]
    chervil.compile(with_a_cpu_fallback()).save(path := str(tmp_path / "m.chv"))
    flags = "inspect", path, "--device", "openvx", "--precision", "q7.8"
    report = json.loads(invoke(*flags, "--json"))
    assert [(x["nodes"], x["rules"]) for x in report["openvx_graphs"]] == [
        (["before"], {"convolution": 1}),
        (["after"], {"convolution": 1}),
    ]
    assert (report["host_steps"], report["detours"][0]["nodes"]) == ([], ["scatter"])
    assert report["device"]["name"] == "openvx" and {x["device"] for x in report["kernels"]} == {"cpu"}
    assert "OpenVX graph" in invoke(*flags)
