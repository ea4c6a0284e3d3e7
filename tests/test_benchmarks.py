"""Each benchmark still runs. Small stand-ins take the place of the models."""

import re
import runpy
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import chervil
from benchmarks import cases, networks, operators, results, suite
from benchmarks import gpu as measure
from benchmarks.__main__ import main
from benchmarks.measures import MEASURES
from benchmarks.models import __main__ as models
from benchmarks.publish import __main__ as publish
from chervil.cli.agreement import max_error
from chervil.cli.subprocess_runner import open_onnxruntime


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    net = networks.Builder()
    tokens, mask, _ = (net.input(name, ("batch", "length"), onnx.TensorProto.INT64) for name in cases.sentences(1, 1))
    net.output("y", net.Gather(net.normal(30000, 4, spread=1), net.Mul(tokens, mask)), ("batch", "length", 4))
    square = {"x": np.ones((64, 64), np.float32)}
    for name, model, feed in (("minilm", net.model(), cases.sentences(1, 5)), ("matmul", networks.matmul(64), square)):
        (folder / name).mkdir()
        onnx.save(model, folder / name / "model.onnx")
        np.savez(folder / name / "case.npz", **feed)
    return folder


@pytest.mark.parametrize("name", [x.__name__ for x in MEASURES])
def test_prints_a_table(name, folder, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.measures._group_with_quota", nullcontext)  # a test leaves the system alone
    flags = ["--threads=1", "--seconds=0.01", "--requests=3", "--past=40", "--nodes=20", "--against=onnxruntime"]
    main([name, "decoder" if name == "decoding" else "minilm", "--folder", str(folder), *flags])
    text = capsys.readouterr().out
    header, rule, *rows = (line for line in text.splitlines() if line.startswith("|"))
    assert {row.count("|") for row in rows} == {header.count("|")} == {rule.count("|")}
    assert "failed" not in text and "DISAGREES" not in text


def test_the_page_and_the_chart_are_what_the_results_give():
    for path, text in publish.documents().items():
        assert path.read_text("utf-8") == text, "run `python -m benchmarks.publish`"


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """The tables, whose file is now a copy."""
    tables = results.load()
    monkeypatch.setattr(results, "PATH", tmp_path / "results.json")
    results.save(tables)
    return tables


def test_a_made_model_is_measured_recorded_and_published(recorded, tmp_path):
    models.main([str(tmp_path), "detector"])
    flags = ["--threads=1", "--seconds=0.01", "--against=onnxruntime", "--record=cpu"]
    main(["speed", "--folder", str(tmp_path / "other"), *flags])
    tables = results.load()
    (row,) = tables.pop("cpu")["rows"]
    assert tables == {name: table for name, table in recorded.items() if name != "cpu"}
    assert row["agrees"]
    ratio = f"{row['seconds']['onnxruntime'] / row['seconds']['chervil']:.2f}"
    page, chart = publish.documents().values()
    assert re.search(rf"\| Detector head with NMS, batch 1 \| [\d. /]+ \| \*\*{ratio}\*\*", page)
    assert f"ONNX float32, mean of 1: {ratio}" in chart


def test_a_wrong_answer_is_published_as_a_failure(recorded):
    recorded["cpu"]["rows"] = [
        results.timing(name, "", 1, {"chervil": 1, "peer": 9}, **results.agreement(difference, 1e-4))
        for name, difference in (("right", 0), ("wrong", 0.5))
    ]
    results.save(recorded)
    page, chart = publish.documents().values()
    assert "| Geometric mean |  | **failed** |" in page and "| [CPU](#cpu) | 1 of 2 | wrong (1 thread) |" in page
    assert chart.count(">failed<") == 2


def test_the_suite_says_how_to_make_a_missing_model(tmp_path, capsys):
    with pytest.raises(SystemExit):
        suite.main([str(tmp_path), "cpu"])
    assert f"python -m benchmarks.models {tmp_path}" in capsys.readouterr().err


def test_the_operator_benchmark_compares_answers_and_times(capsys):
    operators.main(["Compress", "--seconds=0.003"])
    assert re.search(r"\| Compress .* \| \d+\.\d\d \|\n\n1 cases", capsys.readouterr().out)


# A peer that computes the "matmul" model's product, and then does what its option says.
PEER = """
import time
import onnx

def open_model(path, way):
    weights, calls = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]), []

    def run(feed):
        calls.append(time.sleep(0.02 if way == "slow" else 0))
        if way == "refuses" or (way == "dies" and len(calls) > 2):
            raise RuntimeError(f"it {way}")
        return {"y": feed["x"] @ weights + (way == "wrong")}

    return run
"""


def gpu_rows(folder, capsys, *flags):
    main(["gpu", "matmul", "--folder", str(folder), "--seconds=0.01", *flags])
    header, _, *rows = (line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line[:1] == "|")
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture
def opencl(lacking):
    return next((x for x in chervil.devices() if x.name == "opencl"), None) or lacking("there is no OpenCL driver")


def test_gpu_counts_only_peers_that_are_right(opencl, folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "peer.py").write_text(PEER)
    ways = ("slow", "wrong", "refuses", "dies")
    peers = [(way, {"numpy": "numpy"}, "peer", {"way": way}) for way in ways] + [("absent", {"no_such": "it"}, "", {})]
    monkeypatch.setattr(measure, "BASELINES", (*ways, "absent"))
    monkeypatch.setattr(measure, "_SCRIPTS", tmp_path)
    monkeypatch.setattr(measure, "_peers", lambda device, case: peers)
    ours, slow, wrong, *others = gpu_rows(folder, capsys, "--device=opencl")
    assert float(ours["Speed-up"]) == pytest.approx(float(slow["Median, ms"]) / float(ours["Median, ms"]), rel=0.3)
    assert "DISAGREES" in wrong["Difference"] and "DISAGREES" not in slow["Difference"]
    assert [x["Median, ms"] for x in others] == ["failed", "failed", "needs it"]


def test_gpu_fails_when_chervil_is_wrong(opencl, folder, monkeypatch, capsys):
    monkeypatch.setattr(measure, "max_error", lambda got, expected: 1.0)
    with pytest.raises(SystemExit, match="wrong answer"):
        gpu_rows(folder, capsys, "--device=opencl", "--against=onnxruntime")


def test_gpu_takes_no_peer_from_another_device(opencl, folder):
    def peers(name, is_software):
        device = replace(opencl, name=name, is_software=is_software)
        return [peer for peer, *_ in measure._peers(device, cases.read(folder, "matmul")[0])]

    assert peers("opencl", True) == ["tinygrad"]
    assert peers("webgpu", False) == ["tinygrad", "onnxruntime", "pytorch"]
    assert peers("webgpu:1", True) == []
    with pytest.raises(chervil.InputError, match="for GPUs"):
        main(["gpu", "--device=cpu"])
    with pytest.raises(chervil.DeviceError, match="no device 'opencl:99'"):
        main(["gpu", "--device=opencl:99"])


def test_tinygrad_reads_each_new_input(opencl, folder, lacking):
    if not find_spec("tinygrad"):
        lacking("the peer tinygrad is not installed")
    (case,) = cases.read(folder, "matmul")
    feeds, script = [case.feed, {"x": -case.feed["x"]}], str(measure._SCRIPTS / "tinygrad_jit.py")
    with measure.Runner("tinygrad", case.model, feeds, script, back_end="CL", description=opencl.description) as runner:
        for index, feed in enumerate(feeds):
            assert max_error(runner.outputs(index), open_onnxruntime(str(case.model))(feed)) < 1e-5


@pytest.mark.parametrize("network", [networks.mobilenetv2, networks.resnet50, lambda: networks.vit(layers=1)])
def test_pytorch_runs_the_same_network(network, tmp_path, lacking):
    if not find_spec("torch"):
        lacking("the peer PyTorch is not installed")
    onnx.save(network(), path := str(tmp_path / "model.onnx"))
    run = runpy.run_path(str(measure._SCRIPTS / "pytorch_eager.py"))["open_model"](path, None)
    for sign in (1, -1):
        feed = {"pixel_values": sign * cases.images(1)["pixel_values"]}
        assert max_error(run(feed), open_onnxruntime(path)(feed)) < 1e-4
