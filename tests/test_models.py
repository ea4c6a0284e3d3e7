"""Whole models against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import chervil
from benchmarks import cases, networks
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
