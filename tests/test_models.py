"""Whole models against ONNX Runtime, and on GPUs against the CPU."""

from functools import cache

import gpus
import numpy as np
import onnx
import pytest

import chervil
from benchmarks import cases, networks
from chervil.api.engine import compiled_model
from chervil.cli.subprocess_runner import open_onnxruntime

MODELS = {
    "resnet50": (networks.resnet50, [cases.images(1), cases.images(3)]),
    "mobilenetv2": (networks.mobilenetv2, [cases.images(1), cases.images(3)]),
    "vit": (lambda: networks.vit(layers=2), [cases.images(1), cases.images(3)]),
    "minilm": (None, [cases.sentences(1, 16), cases.sentences(3, 77), cases.sentences(2, 1)]),
    "decoder": (networks.decoder, [cases.next_token(0), cases.next_token(37)]),
}


@pytest.fixture(scope="session")
def minilm(lacking):
    try:
        return cases.download_minilm()
    except Exception as error:
        lacking(f"MiniLM cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the path of a network, which is built once."""

    @cache
    def save(build):
        onnx.save(build(), path := tmp_path_factory.mktemp("network") / "model.onnx")
        return path

    return save


@pytest.fixture
def path(name, saved, request):
    build, _ = MODELS[name]
    return saved(build) if build else request.getfixturevalue("minilm")


@cache
def oracle_outputs(name, path):
    """For each of the model's feeds."""
    return list(map(open_onnxruntime(str(path), threads=1), MODELS[name][1]))


def narrow_resnet50():
    """The same layers with a sixteenth of the weights, which StableHLO holds as text."""
    return networks.resnet50([(width // 4, blocks, stride) for width, blocks, stride in networks.RESNET50_STAGES])


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_onnxruntime(name, path):
    feeds, expected = MODELS[name][1], oracle_outputs(name, path)
    for threads in (1, 2):
        engine = chervil.compile(path, threads=threads)
        for feed, wanted in zip(feeds, expected):
            outputs = engine.run(feed)
            assert list(outputs) == list(wanted)
            for key, array in wanted.items():
                np.testing.assert_allclose(outputs[key], array, 0, 1e-4 * np.abs(array).max(), strict=True)
        assert engine.stats.compilations <= 1


@pytest.mark.parametrize("name", ["resnet50", "minilm"])
def test_leaves_as_onnx_and_runs_on_xla(name, saved, request, tmp_path):
    path = saved(narrow_resnet50) if name == "resnet50" else request.getfixturevalue("minilm")
    feed, graph = MODELS[name][1][name == "minilm"], chervil.optimize(chervil.read(path))
    chervil.write(graph, tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    expected, converted = (open_onnxruntime(str(x), threads=1)(feed) for x in (path, tmp_path / "out.onnx"))
    chervil.write(graph, tmp_path / "out.mlir")
    for outputs in (converted, chervil.compile(tmp_path / "out.mlir", "xla", strict=True).run(feed)):
        assert list(outputs) == list(expected)
        for key, array in expected.items():
            np.testing.assert_allclose(outputs[key], array, 0, 1e-5 * np.abs(array).max(), strict=True)


@gpus.rotate
@pytest.mark.parametrize("on", ["webgpu", "opencl"])
@pytest.mark.parametrize(
    ("name", "budget"), [("resnet50", 32e6), ("mobilenetv2", None), ("vit", None), ("minilm", 32e6)]
)
def test_runs_wholly_on_a_gpu(name, path, budget, on):
    gpus.driver_for(on)
    engine, feed = chervil.compile(path, on, strict=True, memory_budget=budget), MODELS[name][1][name == "minilm"]
    outputs = engine.run(feed)
    for key, array in chervil.compile(path).run(feed).items():
        np.testing.assert_allclose(outputs[key], array, 0, 1e-4 * np.abs(array).max(), strict=True)
    assert engine.stats.peak_device_bytes <= (budget or np.inf)
    assert not budget or compiled_model(engine).device.allocator.uploaded_bytes > 2 * budget


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "vit"])
def test_seeded_weights_let_the_input_through(name, path):
    """Otherwise a wrong early layer would pass the tests above."""
    first, second, _ = oracle_outputs(name, path)[1]["logits"]
    assert np.abs(first - second).max() > 0.01 * np.abs(first).max()
