"""device="xla"."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from formats.writing_support import graph_without
from graph_text import graph_of
from random_graphs import FOCUS, SIZES, assert_close
from runtime.models import dense, model, node, pair, random
from selection import seeds
from typer.testing import CliRunner

import chervil
from chervil.api.engine import compiled_model
from chervil.cli.app import app
from chervil.devices.xla.backend import XlaBackend
from chervil.ir.evaluate import evaluate

COUNTING = """(float[4] x, int64[3] places, bool negate) => (float y) <int64 three = {3}, float zero = {0}> {
    y = Loop(three, "", zero) <body = pass (int64 i, bool going, float total) => (bool again, float more) {
        again = Identity(going)
        place = Gather(places, i)
        term = If(negate) <
            then_branch = a () => (float t) { t = Neg(total) },
            else_branch = b () => (float e) { [pick] e = Gather(x, place) }>
        more = Add(total, term)
    }>
}"""


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {text}')


def answers(engine, *arrays, **options):
    return list(engine.run({x.name: array for x, array in zip(engine.inputs, arrays)}, **options).values())


@pytest.fixture
def calls(monkeypatch):
    """The first argument of each call of these methods of the back end."""
    seen = {"compile": [], "upload": []}
    for name, arguments in seen.items():

        def noted(self, first, original=getattr(XlaBackend, name), arguments=arguments):  # noqa: B008
            arguments.append(first)
            return original(self, first)

        monkeypatch.setattr(XlaBackend, name, noted)
    return seen


@pytest.mark.filterwarnings("ignore:.*the type float6")
@pytest.mark.parametrize("focus", FOCUS)
@pytest.mark.parametrize("seed", seeds(3))
def test_random_graphs(focus, seed):
    case = graph_without(["e8m0"], seed, focus)
    inputs = case.inputs(SIZES[seed // 2 % len(SIZES)], special=seed % 2)
    assert_close(answers(chervil.compile(case.graph, "xla"), *inputs), evaluate(case.graph, inputs))


def test_each_shape_is_compiled_once_and_the_weights_go_up_once(calls, tmp_path):
    engine, on_cpu = chervil.compile(dense(), "xla", strict=True, cache_dir=tmp_path), chervil.compile(dense())
    assert (engine.device, engine.outputs[0].shape, engine.stats.compilations) == ("xla", ("n", 128), 0)
    for rows in (2, 3, 2, 3):
        (y,) = answers(engine, x := random(rows, 128))
        assert_close([y], answers(on_cpu, x), 1e-5)
        assert y.flags.writeable
    assert engine.stats.compilations == len(calls["compile"]) == 2
    assert [x.shape for x in calls["upload"]].count((128, 128)) == 1
    assert all("precision HIGHEST" in text and "?" not in text for text in calls["compile"])
    assert engine.stats.peak_device_bytes > 4 * 128 * 128

    again = chervil.compile(dense(), "xla", strict=True, cache_dir=tmp_path)
    assert np.array_equal(answers(again, x)[0], y)
    assert (again.stats.cache_hits, len(calls["compile"])) == (1, 2)


def test_a_saved_engine_runs_without_compiling(calls, tmp_path):
    engine, x = chervil.compile(dense(2), "xla"), random(2, 128)
    engine.warmup({"x": x.shape})
    engine.save(tmp_path / "m.chv")
    calls["compile"].clear()
    loaded = chervil.load(tmp_path / "m.chv", compile=False)
    assert np.array_equal(answers(loaded, x), answers(engine, x)) and not calls["compile"]
    with pytest.raises(chervil.UnsupportedError, match="holds no plan"):
        answers(loaded, random(5, 128))
    assert_close(answers(chervil.load(tmp_path / "m.chv", "cpu"), x), answers(engine, x), 1e-5)
    with pytest.raises(chervil.DeviceError, match="was compiled for XLA on"):
        chervil.load(tmp_path / "m.chv", "cpu", compile=False)


def test_wide_types_stay_wide():
    engine = chervil.compile(graph_of("%a: int64[1], %b: float64[1]", "add(%a, %a), add(%b, %b)"), "xla")
    assert [y.item() for y in answers(engine, [2**60 + 1], [1 + 2.0**-50])] == [2**61 + 2, 2 + 2.0**-49]


def test_a_quotient_that_is_rounded_is_exact():
    engine = chervil.compile(graph_of("%x: f[3]", "floor(div(%x, #41))"), "xla")
    assert answers(engine, [41, 82, 40])[0].tolist() == [1, 2, 0]


def test_an_index_out_of_range_is_found_inside_loops_and_branches(calls):
    engine, x = chervil.compile(parsed(COUNTING), "xla", strict=True), np.float32([1, 2, 4, 8])
    assert answers(engine, x, [0, -1, -4], False) == [10]
    assert answers(engine, x, [0, 9, 0], True) == [0]  # the branch with the index is not taken
    for index in (4, -5, 2**40):
        with pytest.raises(chervil.InputError, match=f"'pick': index {index} is out of range for an axis of size 4"):
            answers(engine, x, [0, index, 0], False)
    (text,) = calls["compile"]
    assert "stablehlo.while" in text and "stablehlo.if" in text


def test_a_scatter_checks_its_indices_and_sizes_are_checked():
    engine = chervil.compile(graph_of("%x: f[2], %i: int32[2]", 'scatter(%x, %x, %i, function="add")'), "xla")
    with pytest.raises(chervil.InputError, match="index 2 is out of range"):
        answers(engine, [1, 2], [0, 2])
    with pytest.raises(chervil.InputError, match="meeting"):
        answers(chervil.compile(pair(a=("n", 3), b=("m", 3)), "xla"), random(2, 3), random(3, 3))


def test_sizes_from_data_stay_on_xla():
    engine = chervil.compile(
        model([node("NonZero", ["x"], ["y"])], {"x": [3]}, {"y": (np.int64, None)}), "xla", strict=True
    )
    assert [answers(engine, x)[0].tolist() for x in ([1, 0, 2], [0, 0, 0])] == [[[0, 2]], [[]]]


def test_top_k_keeps_ties_in_order_and_nan_first():
    text = "(float[5] x) => (float[3] v, int64[3] i) <int64[1] k = {3}> { v, i = TopK(x, k) }"
    assert answers(chervil.compile(parsed(text), "xla", strict=True), [2, 1, np.nan, 2, 2])[1].tolist() == [2, 0, 3]


def test_what_numpy_computes_is_reported_or_refused():
    proto = parsed("(float[2, 2] x) => (float y) { twice = Add(x, x) \n [det] d = Det(twice) \n y = Neg(d) }")
    with pytest.raises(chervil.UnsupportedError, match=r"cannot run wholly on xla.*'det' \(the host function determ"):
        chervil.compile(proto, "xla", strict=True)
    with pytest.warns(RuntimeWarning, match="The CPU runs node 'det'"):
        assert answers(chervil.compile(proto, "xla"), [[1, 0], [0, 2]]) == [-8]


def test_an_endless_loop_meets_its_timeout():
    text = """(float x) => (float y) <bool yes = {1}> { y = Loop("", yes, x) <body = b (int64 i, bool c, float a)
        => (bool again, float more) { more = Add(a, a) \n again = Equal(more, more) }> }"""
    with pytest.raises(chervil.DeviceError, match="timeout"):
        answers(chervil.compile(parsed(text), "xla"), 1, timeout=0.05)


def test_a_state_is_fed_back():
    text = """(float[1] x, float[n] past) => (float[m] now, float[1] y) {
        now = Concat<axis=0>(past, x) \n y = ReduceSum(now) }"""
    engine = chervil.compile(parsed(text), "xla")
    state = engine.state({"now": "past"})
    assert [engine.run({"x": [x]}, state=state)["y"].item() for x in (1, 2, 4)] == [1, 3, 7]
    assert state["past"].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    "options",
    [{"precision": "fp16"}, {"precision": "bf16"}, {"tune": True}, {"buckets": "pow2"}, {"memory_budget": 1 << 30}],
)
def test_options_that_it_lacks_are_refused(options):
    with pytest.raises(chervil.UnsupportedError, match=f"(?i){next(iter(options))}.*xla"):
        chervil.compile(dense(), "xla", **options)


def test_a_thread_count_that_it_cannot_keep_is_reported():
    with pytest.warns(RuntimeWarning, match="threads=999 does not reach XLA"):
        chervil.compile(dense(), "xla", threads=999)


def test_tensors_are_inputs_but_do_not_live_there():
    engine, x = chervil.compile(dense(), "xla"), random(2, 128)
    assert np.array_equal(answers(engine, chervil.tensor(x)), answers(engine, x))
    for attempt in (lambda: chervil.tensor(x, "xla"), lambda: answers(engine, x, as_tensors=True)):
        with pytest.raises(chervil.UnsupportedError, match="holds no Tensors"):
            attempt()


def test_the_commands(tmp_path):
    onnx.save(dense(), path := str(tmp_path / "m.onnx"))

    def report(command, *more):
        result = CliRunner().invoke(app, [command, path, "--device", "xla", "--json", *more], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert report("run")["device"]["description"].startswith("XLA on")
    shown = report("inspect", "--show", "code")
    assert "stablehlo.dot_general" in shown["text"] and [x["device"] for x in shown["kernels"]] == ["xla"]
    assert "HloModule" in report("inspect", "--show", "assembly")["text"]
    (timing,) = compiled_model(chervil.compile(path, "xla")).profile({"x": random(1, 128)})
    assert timing.seconds > 0 and timing.flops >= 2 * 128 * 128


def test_a_second_device_and_a_missing_one():
    script = """
import sys, chervil, numpy as np
from chervil.ir import build
x = build.parameter("x", "float32", [2])
graph = chervil.Graph((x,), (build.mul(x, x),))
def failure(name):
    try:
        chervil.compile(graph, name)
    except chervil.DeviceError as error:
        return error
sys.modules["jax"] = None
print(failure("xla"))
del sys.modules["jax"]
print(failure("xla:2"))
print(chervil.compile(graph, "xla:1").run({"x": [2, 3]})["output_0"])
"""
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    missing, third, second = result.stdout.splitlines()
    assert "pip install 'chervil[xla]'" in missing and "this machine has 'xla:0'" in third
    assert (second, result.stderr) == ("[4. 9.]", "")
