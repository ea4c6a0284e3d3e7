"""Runs ONNX models through the front end and the NumPy evaluator, as the runtime would."""

import numpy as np
import onnx
import onnxruntime

from chervil.errors import ModelError
from chervil.formats.model import NeedsSizes, NeedsValues, Signature
from chervil.formats.onnx import read_model
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import CheckFailed, TensorType


def no_external(location):
    raise ModelError(f"no file {location!r}")


def read(model, open_external=no_external):
    if isinstance(model, str):
        model = onnx.parser.parse_model(model)
    return read_model(model if isinstance(model, bytes) else model.SerializeToString(), open_external, "m.onnx")


def declared_signature(model, **options):
    """Each named size is a symbol."""
    types = {
        x.name: TensorType(x.dtype, tuple(n if isinstance(n, int) else Symbol(n or f"{x.name}.{i}") for i, n in enumerate(x.shape)))
        for x in model.inputs
    }
    return Signature(types, **options)


def build_graph(model, feed, symbolic):
    """With `symbolic`, every size of every input is a symbol of its own, unless the front end asks otherwise."""
    values = {}
    while True:
        types = {
            name: TensorType(x.dtype, tuple(Symbol(f"{name}.{i}") if symbolic else n for i, n in enumerate(x.shape)))
            for name, x in feed.items()
        }
        try:
            return model.graph(Signature(types, values))
        except NeedsValues as need:
            assert not set(need.names) <= set(values)
            values |= {name: feed[name] for name in need.names}
        except NeedsSizes:
            assert symbolic
            symbolic = False


def run(model, feed, symbolic=False):
    try:
        graph = build_graph(read(model), feed, symbolic)
        results = evaluate(graph, list(feed.values()))
    except CheckFailed as failure:
        if symbolic and failure.check.assumed:
            return run(model, feed)
        raise
    for value, result in zip(graph.outputs, results):
        assert value.dtype == result.dtype and value.rank == result.ndim
        assert all(size == n for size, n in zip(value.shape, result.shape) if isinstance(size, int))
    return results


def run_onnxruntime(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = onnx.parser.parse_model(model) if isinstance(model, str) else model
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_same(got, expected, rtol=1e-4, atol=1e-5):
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in expected]
    for a, b in zip(got, expected):
        if "float" in b.dtype.name:
            tolerance = {"bfloat16": 2**-6, "float16": 2**-8}.get(b.dtype.name, rtol)
            np.testing.assert_allclose(a.astype(float), b.astype(float), tolerance, atol)
        else:
            np.testing.assert_array_equal(a, b)
