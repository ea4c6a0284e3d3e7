"""Runs an export in the page."""

import numpy as np
import onnx
import pytest

from benchmarks.browser import PageError
from chervil.deploy.export_model import ExportModel
from chervil.deploy.web import BACKENDS, bundle
from chervil.errors import UnsupportedError
from chervil.ir import dtypes
from chervil.passes import optimize

# What each back end is loaded with. WebAssembly has two builds.
OPTIONS = {**{name: {"backend": name} for name in BACKENDS}, "plain": {"backend": "wasm", "relaxedSimd": False}}
every_backend = pytest.mark.parametrize("backend", BACKENDS)

_RUN = """async (folder, options, feeds) => {
  const model = await (await import(folder + "model.js")).load(options);
  const answers = await Promise.all(feeds.map((feed) => model.run(feed).then(Object.entries, String)));
  await model.dispose();
  return answers;
}"""


def model_of(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    for node in model.graph.node:
        node.name = node.op_type
    return model


def files_of(graph, *backends):
    return bundle(optimize(graph, BACKENDS["wasm"].target), "model", "the model", backends)


def tensors(feed):
    wide = {name: np.asarray(x, dtypes.compute_type(x.dtype)) for name, x in feed.items()}
    return {name: {"data": x, "shape": x.shape} for name, x in wide.items()}


def run(page, files, backend, feeds):
    """For each feed of JavaScript's tensors, the outputs as arrays or the error as text."""
    folder = page.serve(files)
    try:
        answers = page.call(_RUN, folder, OPTIONS[backend], feeds)
    except PageError as error:
        pytest.fail(str(error), pytrace=False)
    finally:
        for name in files:
            del page.files[folder + name]
    return [x if isinstance(x, str) else {name: y["data"].reshape(y["shape"]) for name, y in x} for x in answers]


def results(page, graph, backend, inputs):
    """For each list of input arrays, the outputs in the graph's own types, or the error as text."""
    feeds = [tensors({x.op.name: array for x, array in zip(graph.inputs, arrays)}) for arrays in inputs]
    answers = run(page, files_of(graph, OPTIONS[backend]["backend"]), backend, feeds)
    return [
        x if isinstance(x, str) else [y.astype(z.dtype) for y, z in zip(x.values(), graph.outputs)] for x in answers
    ]


def run_onnx(page, backend, model, feed):
    """An ONNX model's outputs. An export cannot wait for the inputs that decide axes, so those become constants."""
    try:
        graph = ExportModel(model).optimized(BACKENDS[backend].target, cautious=True)
    except UnsupportedError as error:
        if not (names := [name for name in feed if repr(name) in str(error).partition("the contents of")[2]]):
            raise
        model = onnx.ModelProto.FromString(model.SerializeToString())
        model.graph.initializer.extend(onnx.numpy_helper.from_array(feed[name], name) for name in names)
        return run_onnx(page, backend, model, {name: x for name, x in feed.items() if name not in names})
    (answer,) = run(page, bundle(graph, "model", "the model", [backend]), backend, [tensors(feed)])
    assert not isinstance(answer, str), answer
    return [x.astype(value.dtype) for x, value in zip(answer.values(), graph.outputs, strict=True)]
