"""Whole models against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import chervil
from benchmarks import cases, networks
from benchmarks.__main__ import main as benchmark
from chervil.cli.worker import open_onnxruntime

MODELS = {
    "resnet50": (networks.resnet50, [cases.images(1), cases.images(3)]),
    "mobilenetv2": (networks.mobilenetv2, [cases.images(1), cases.images(3)]),
    "vit": (lambda: networks.vit(layers=2), [cases.images(1), cases.images(3)]),
    "minilm": (None, [cases.sentences(1, 16), cases.sentences(3, 77), cases.sentences(2, 1)]),
    "decoder": (networks.decoder, [cases.next_token(0), cases.next_token(37)]),
}


@pytest.fixture
def minilm(lacking):
    try:
        return cases.download_minilm()
    except Exception as error:
        lacking(f"MiniLM cannot be downloaded: {error}")


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_onnxruntime(name, tmp_path, request):
    build, feeds = MODELS[name]
    path = tmp_path / "model.onnx" if build else request.getfixturevalue("minilm")
    if build:
        onnx.save(build(), path)
    oracle = open_onnxruntime(str(path), threads=1)
    expected = [oracle(feed) for feed in feeds]
    for threads in (1, 2):
        engine = chervil.compile(path, threads=threads)
        for feed, wanted in zip(feeds, expected):
            outputs = engine.run(feed)
            assert list(outputs) == list(wanted)
            for key, array in wanted.items():
                np.testing.assert_allclose(outputs[key], array, 0, 1e-4 * np.abs(array).max(), strict=True)
        assert engine.stats.compilations <= 1


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "vit"])
def test_seeded_weights_let_the_input_through(name, tmp_path):
    """Otherwise a wrong early layer would pass the test above."""
    onnx.save(MODELS[name][0](), tmp_path / "model.onnx")
    first, second = open_onnxruntime(str(tmp_path / "model.onnx"), threads=1)(cases.images(2))["logits"]
    assert np.abs(first - second).max() > 0.01 * np.abs(first).max()


def test_every_benchmark_prints_a_table(tmp_path, capsys):
    """On stand-ins, in a folder of the user's."""
    net = networks.Builder()
    tokens, mask, _ = (net.input(name, ("batch", "length"), onnx.TensorProto.INT64) for name in cases.sentences(1, 1))
    net.output("y", net.Gather(net.normal(30000, 4, spread=1), net.Mul(tokens, mask)), ("batch", "length", 4))
    square = {"x": np.ones((64, 64), np.float32)}
    for name, model, feed in (("minilm", net.model(), cases.sentences(1, 5)), ("matmul", networks.matmul(64), square)):
        (tmp_path / name).mkdir()
        onnx.save(model, tmp_path / name / "model.onnx")
        np.savez(tmp_path / name / "case.npz", **feed)
    flags = ["--threads", "1", "--seconds", "0.01", "--requests", "3", "--against", "onnxruntime"]
    benchmark(["all", "minilm", "--folder", str(tmp_path), *flags])
    text = capsys.readouterr().out
    assert sum(line.startswith("| ") for line in text.splitlines()) == 2 * 7
    assert "failed" not in text
