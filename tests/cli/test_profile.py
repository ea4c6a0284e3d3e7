"""The names, shapes and timeline of `bench`'s profile."""

import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest

import chervil
from chervil.api.engine import compiled_model
from chervil.cli.profile import text, trace
from chervil.cli.profile.measure import measure
from chervil.devices import timing
from chervil.devices.cpu import Cpu

TWINS = """(float[n, 8, 6, 5] x) => (float[n, 8, 6, 5] y) <float[8, 8, 3, 1] w = {%s}> {
    [first] a = Conv<pads = [1, 0, 1, 0]>(x, w)
    [gate] b = Relu(a)
    c = Conv<pads = [1, 0, 1, 0]>(b, w)
    y = Relu(c)
}"""
LOOP = """(float[2, 4] x, int64 trips, string[3] s) => (float[2, 4] y, string[3] t) <bool go = {1}> {
    y = Loop(trips, go, x) <body = b (int64 i, bool c, float[2, 4] h) => (bool d, float[2, 4] g) {
        d = Identity(c)
        [step] g = Softmax(h)
    }>
    [glue] t = StringConcat(s, s)
}"""


@pytest.fixture
def profiled(monkeypatch):
    """With peaks that take no time to measure."""
    for name in ("peak_flops", "peak_bandwidth", "cache_bandwidth"):
        monkeypatch.setattr(Cpu, name, lambda *_: 1e12)
    return lambda source, **feed: measure(compiled_model(chervil.compile(source, threads=1)), feed, 0)


def test_layers_have_the_models_names_and_shapes_at_this_runs_sizes(model, profiled):
    model(TWINS % ", ".join(map(str, range(192))))
    report = profiled("m.onnx", x=np.ones((3, 8, 6, 5), np.float32)).report
    layers = {x["name"]: x for x in report["layers"] if x["kind"] == "conv"}
    assert layers.keys() == {"first", "Conv:c"} and "gate" in layers["first"]["nodes"]
    for x in layers.values():
        assert (x["shape"], x["input_shapes"]) == ([3, 8, 6, 5], [[3, 8, 6, 5], [8, 8, 3, 1]])
        assert x["operations"] == 2 * (3 * 8 * 6 * 5) * (8 * 3)
    (conv,) = (x for x in report["kinds"] if x["name"] == "conv")
    assert (conv["layers"], conv["seconds"]) == (2, pytest.approx(sum(x["seconds"] for x in layers.values())))
    assert conv["of_peak"] == pytest.approx(2 * 34560 / 1e12 / conv["seconds"])


def test_merged_layers_are_one_row_that_takes_no_shape_from_their_weights(model, profiled):
    w, v = (", ".join(map(str, range(n, n + 64))) for n in (0, 1))
    model(f"""(float[4, 8] x) => (float[8, 8] y) <float[8, 8] w = {{{w}}}, float[8, 8] v = {{{v}}}> {{
        [left] a = Gemm<transB = 1>(x, w)
        [right] b = Gemm<transB = 1>(x, v)
        y = Concat<axis = 0>(a, b)
    }}""")
    layers = profiled("m.onnx", x=np.ones((4, 8), np.float32)).report["layers"]
    (merged,) = (x for x in layers if x["kind"] == "matmul")
    assert {"left", "right"} <= {*merged["nodes"]} and (merged["shape"], merged["input_shapes"]) == ([4, 16], [])


def test_a_layer_that_runs_in_bands_is_one_row_with_its_whole_shape(model, profiled):
    weights = ", ".join(["0.5"] * 8)
    model(f"""(float[1, 1, 512, 512] x) => (float[1, 8, 256, 256] y) <float[8, 1, 1, 1] w = {{{weights}}}> {{
        [widen] a = Conv(x, w)
        [shrink] b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        y = Softmax<axis = 1>(b)
    }}""")
    layers = {x["name"]: x for x in profiled("m.onnx", x=np.ones((1, 1, 512, 512), np.float32)).report["layers"]}
    assert (layers["widen"]["shape"], layers["widen"]["operations"]) == ([1, 8, 512, 512], 2 * 8 * 512 * 512)
    assert (layers["shrink"]["shape"], layers["shrink"]["kind"]) == ([1, 8, 256, 256], "pool")
    assert layers["widen"]["calls"] > 1


def test_a_trace_has_each_call_of_a_loop_when_it_happened(model, profiled, monkeypatch):
    model(LOOP, opset=20)
    source = onnx.load("m.onnx")
    source.graph.node[1].name = 'gl"ue\x1b'
    monkeypatch.setattr(timing, "MAX_SPANS", 4)
    feed = {"x": np.ones((2, 4), np.float32), "trips": np.array(5), "s": np.array(list("abc"), object)}
    profile = profiled(source.SerializeToString(), **feed)
    assert [x["calls"] for x in profile.report["layers"] if x["name"] == "step"] == [5]
    trace.write(profile, "m.onnx", "cpu", Path("t.json"))
    run, *calls = (x for x in json.loads(Path("t.json").read_text())["traceEvents"] if x["ph"] == "X")
    shown = [(x["name"], x["cat"], x["args"]["shape"]) for x in calls]
    assert shown.count(("step", "softmax", "2x4")) == 4 and (r'gl"ue\x1b', "host", "3") in shown
    assert run["args"]["calls_left_out"] == sum(x.calls == 5 for x in profile.typical.timings)
    assert all(a["ts"] + a["dur"] < b["ts"] for a, b in pairwise(calls))  # with gaps, as they are not laid end to end
    assert run["ts"] < calls[0]["ts"] and calls[-1]["ts"] + calls[-1]["dur"] < run["dur"]
    assert {(x["pid"], x["tid"]) for x in calls} == {(run["pid"], run["tid"])}


def test_a_row_is_one_line_of_a_narrow_terminal(capsys, monkeypatch):
    rates = {"seconds": 0.0123, "of_peak": 0.9, "gops": 1234.5, "gbytes_per_second": 100.0, "calls": 1}
    names = [f"/model/encoder/layer.{n}/attention/self/{x}/MatMul" for n in (1, 11) for x in ("query", "value")]
    names += ["[bold]\x1b[31m", "層" * 60 + "1"]
    layers = [{"name": x, "kind": "elementwise", "shape": [1, 1024, 14, 14]} | rates for x in names]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "unknown")
    text.show({"layers": layers, "kinds": []})
    *_, header, a, b, c, d, hostile, wide, _ = capsys.readouterr().out.splitlines()
    assert "Of peak" in header and all(x.endswith("90%") and len(x) <= 80 for x in (a, b, c, d, hostile, wide))
    assert len({x.split()[0] for x in (a, b, c, d)}) == 4 and hostile.startswith(r"[bold]\x1b[31m")
