"""Each benchmark still runs. Small stand-ins take the place of the models."""

import numpy as np
import onnx
import pytest

from benchmarks import cases, networks
from benchmarks.__main__ import main
from benchmarks.measures import MEASURES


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


@pytest.mark.parametrize("measure", [measure.__name__ for measure in MEASURES])
def test_prints_a_table(measure, folder, capsys):
    flags = ["--threads=1", "--seconds=0.01", "--requests=3", "--past=40", "--nodes=20", "--against=onnxruntime"]
    main([measure, "decoder" if measure == "decoding" else "minilm", "--folder", str(folder), *flags])
    text = capsys.readouterr().out
    header, rule, *rows = (line for line in text.splitlines() if line.startswith("|"))
    assert {row.count("|") for row in rows} == {header.count("|")} == {rule.count("|")}
    assert "failed" not in text and "DISAGREES" not in text
