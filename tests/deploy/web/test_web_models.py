"""Whole networks in the browser, against the CPU."""

import os

import numpy as np
import onnx
import pytest
from deploy.web.exported import every_backend, files_of, results, run, run_onnx, tensors
from kernel_harness import assert_close, noise
from selection import exhaustive
from test_models import minilm  # noqa: F401

import chervil
from benchmarks import cases, networks
from benchmarks.web import gzipped_code
from chervil.deploy import web
from chervil.deploy.export_model import ExportModel
from chervil.ir import build
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Node, TensorType
from chervil.ir.host import Host


def exported(path):
    files = web.export(ExportModel(path, name="model"))
    assert gzipped_code(files) < 380_000
    assert sum(len(data) for name, data in files.items() if name.endswith(".bin")) < 1.01 * os.path.getsize(path)
    return files


@pytest.fixture(scope="module")
def mobilenet(tmp_path_factory):
    onnx.save(networks.mobilenetv2(), path := tmp_path_factory.mktemp("web") / "model.onnx")
    return path, exported(path)


@pytest.fixture(scope="module")
def minilm_files(minilm):  # noqa: F811
    return exported(minilm)


def assert_agrees(page, files, backend, model, feeds):
    expected = list(map(chervil.compile(model).run, feeds))
    for outputs, wanted in zip(run(page, files, backend, list(map(tensors, feeds))), expected, strict=True):
        assert list(outputs) == list(wanted), outputs
        for key, array in wanted.items():
            np.testing.assert_allclose(outputs[key], array, 0, 1e-4 * np.abs(array).max(), strict=True)


@pytest.mark.parametrize("backend", ["wasm", "plain", "webgl", exhaustive("webgpu")])
def test_mobilenet(page, mobilenet, backend):
    path, files = mobilenet
    assert_agrees(page, files, backend, path, [cases.images(1)])


def test_mobilenet_on_webgpu(page):
    """With small images, since SwiftShader takes a second to compile each large kernel that has a barrier."""
    model, shape = networks.mobilenetv2(), (1, 3, 32, 32)
    for size, fixed in zip(model.graph.input[0].type.tensor_type.shape.dim, shape):
        size.dim_value = fixed
    feed = {"pixel_values": np.random.default_rng(0).standard_normal(shape, np.float32)}
    assert_agrees(page, files_of(chervil.read(model), "webgpu"), "webgpu", model, [feed])


@pytest.mark.parametrize("backend", ["wasm", "plain", exhaustive("webgpu"), exhaustive("webgl")])
def test_minilm(page, minilm, minilm_files, backend):  # noqa: F811
    assert_agrees(page, minilm_files, backend, minilm, [cases.sentences(2, 5), cases.sentences(1, 1)])


@every_backend
def test_a_detector_with_its_suppression(page, backend):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, feed = networks.detector(width=8, side=12, classes=3), {"features": noise((1, 8, 12, 12))}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert 5 < len(expected[0]) < 100
    for got, wanted in zip(run_onnx(page, backend, model, feed), expected, strict=True):
        assert_close(got, wanted)


def test_the_best_boxes_of_all_classes_in_javascript(page):
    """As after TFLite's and TensorFlow's detectors. The other back ends have kernels for it."""
    rows, scores = np.array([[n % 6, 0, n] for n in (0, 1, 2, 6, 7, 8, 4)]), noise((2, 9, 3))
    operands = build.constant(rows), build.parameter("scores", np.float32, scores.shape), build.constant(4)
    call = Node(Host("best_kept", "{}", (TensorType(INT64, (2, 2, 4)), TensorType(INT32, (2,)))), operands)
    graph = Graph(operands[1:2], tuple(call.outputs), effects=(call,))
    np.testing.assert_equal(*results(page, graph, "webgl", [[scores]]), evaluate(graph, [scores]))


def test_sizes_that_the_plan_names(page, tmp_path):
    onnx.save(networks.crops(120), path := tmp_path / "model.onnx")
    feeds = [{"x": np.linspace(-2, 2, rows * 32, dtype="f").reshape(rows, 32)} for rows in (2, 90)]
    assert_agrees(page, web.export(ExportModel(path, name="model")), "wasm", path, feeds)
