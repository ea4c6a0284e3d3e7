"""inspect, compile, bench and devices."""

import json
import os
import re
import sys

import numpy as np
import pytest

import chervil
from chervil.cli.baselines import Runner, RuntimeFailed

TURNED = """(float[n, 4] x) => (float[n, 4] y) {
    [turn] a = Transpose(x)
    [back] b = Transpose(a)
    [power] y = Exp(b)
}"""


def test_devices(cli, report):
    assert report("devices")["devices"][0]["name"] == "cpu"
    assert chervil.devices()[0].description in cli("devices").stdout
    assert chervil.__version__ in cli("--version").stdout


def test_inspect(model, cli, report):
    model(TURNED)
    result = report("inspect", "m.onnx")
    assert result["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 4]}]
    assert result["operators"] == {"before": {"transpose": 2, "exp": 1}, "after": {"exp": 1}}
    assert set(result["rules"][0]["nodes"]) == {"turn", "back"}
    (kernel,) = result["kernels"]
    assert "power" in kernel["launches"][0]["nodes"]
    assert all(
        word in cli("inspect", "m.onnx").stdout for word in (result["rules"][0]["name"], kernel["name"][:8], "power")
    )
    views = {x: cli("inspect", "m.onnx", "--show", x).stdout for x in ("graph", "optimized", "code", "assembly")}
    assert "transpose" in views["graph"].lower() and "transpose" not in views["optimized"].lower()
    assert "define " in views["code"] and f"{kernel['name']}:" in views["assembly"]
    assert report("inspect", "m.onnx", "--shape", "n=5")["outputs"][0]["shape"] == [5, 4]


def test_inspect_a_model_that_waits_for_a_request(model, report):
    model("(float[2, 3] x, int64[1] axes) => (float[] y) { y = Unsqueeze(x, axes) }")
    assert [x["name"] for x in report("inspect", "m.onnx")["request"]] == ["x", "axes"]


@pytest.mark.parametrize("flags", [[], ["--shape", "n=3"], ["--bucket", "n=2,8"]])
def test_a_compiled_file_runs_without_the_model_or_a_compiler(model, cli, report, flags):
    model(save_as_external_data=True, location="weights", size_threshold=0)
    cli("compile", "m.onnx", "-o", "m.chv", *flags)
    os.remove("m.onnx")
    os.remove("weights")
    assert chervil.load("m.chv", compile=False).run({"x": np.ones((3, 4), np.float32)})["y"].tolist() == [[0, 20.5]] * 3
    assert report("run", "m.chv", "--shape", "x=3x4")["outputs"][0]["shape"] == [3, 2]
    assert report("inspect", "m.chv")["inputs"][0]["shape"] == [3 if "--shape" in flags else "n", 4]
    assert "give the file that it was made from" in cli("verify", "m.chv", status=1).stderr


def test_buckets_of_powers_of_two(model, cli, report):
    model()
    cli("compile", "m.onnx", "-o", "m.chv", "--bucket", "n=pow2")
    assert report("run", "m.chv", "--shape", "n=5")["outputs"][0]["shape"] == [5, 2]


def test_bench(model, cli, report):
    model()
    flags = ["--seconds", "0.02", "--threads", "1", "--shape", "n=64"]
    result = report("bench", "m.onnx", "--against", "onnxruntime,openvino", *flags)
    assert [x["name"] for x in result["runtimes"]] == ["chervil", "onnxruntime", "openvino"]
    assert all(0 < x["median_seconds"] <= x["p99_seconds"] and x["runs"] >= 3 for x in result["runtimes"])
    assert all(x["error"] < 1e-6 for x in result["runtimes"][1:])  # which bfloat16 would not reach
    (kernel,) = result["kernels"]
    assert "product" in kernel["nodes"]
    assert kernel["gflops"] * 1e9 * kernel["seconds"] == pytest.approx(2 * 64 * 4 * 2, rel=0.3)
    assert kernel["share_of_peak"] == pytest.approx(kernel["gflops"] / result["peak_gflops"])
    (layer,) = result["layers"]
    assert layer["of_peak"] == pytest.approx(layer["gops"] / result["instruction_peak_gops"]["float32"])
    cli("compile", "m.onnx", "-o", "m.chv")
    assert re.search(r"\nproduct +matmul +64x2 ", cli("bench", "m.chv", *flags, "--trace", "t.json").stdout)
    with open("t.json") as file:
        assert [x["name"] for x in json.load(file)["traceEvents"] if x["ph"] == "X"] == ["run", "product"]


@pytest.mark.parametrize(("path", "reason"), [("absent/t.json", "No such file"), (".", "not a regular file")])
@pytest.mark.parametrize("flag", ["--trace", "--report"])
def test_an_unwritable_file_fails_before_the_model_is_opened(cli, flag, path, reason):
    message = cli("bench", "absent.onnx", flag, path, status=1).stderr
    assert "cannot write" in message and reason in message and not os.listdir()


def test_a_missing_peer_says_what_to_install(model, cli, monkeypatch):
    model()
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "pip install openvino" in cli("bench", "m.onnx", "--against", "openvino", status=1).stderr


def test_a_peer_that_refuses_or_dies(model):
    model()
    with pytest.raises(RuntimeFailed, match=r"onnxruntime could not run the model: .*x"):
        Runner("onnxruntime", "m.onnx", [{"z": np.zeros(1)}])
    with Runner("onnxruntime", "m.onnx", [{"x": np.zeros((1, 4), np.float32)}]) as runner:
        runner._process.kill()
        with pytest.raises(RuntimeFailed, match=r"ended with status (-9|1)$"):
            runner.outputs()
