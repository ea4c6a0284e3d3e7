"""Runs ONNX models through the front end and the NumPy evaluator, as the runtime would."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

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
        x.name: TensorType(
            x.dtype, tuple(n if isinstance(n, int) else Symbol(n or f"{x.name}.{i}") for i, n in enumerate(x.shape))
        )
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


def boxed(x, is_optional):
    if not is_optional and not isinstance(x, list):
        return x.astype(object) if x.dtype.kind == "U" else x
    holder = np.empty((), object)
    holder[()] = x
    return holder


def unboxed(x):
    return x.item() if x.dtype == object and not x.ndim and not isinstance(x.item(), str) else x


def run(model, feed, symbolic=False):
    """Sequences are lists, and an empty optional is None."""
    proto = onnx.parser.parse_model(model) if isinstance(model, str) else model
    optionals = {x.name for x in proto.graph.input if x.type.HasField("optional_type")}
    given, feed = feed, {name: boxed(x, name in optionals) for name, x in feed.items()}
    try:
        graph = build_graph(read(model), feed, symbolic)
        results = evaluate(graph, list(feed.values()))
    except CheckFailed as failure:
        if symbolic and failure.check.assumed:
            return run(model, given)
        raise
    for value, result in zip(graph.outputs, results):
        assert value.dtype == result.dtype and value.rank == result.ndim
        assert all(size == n for size, n in zip(value.shape, result.shape) if isinstance(size, int))
    return list(map(unboxed, results))


def run_onnxruntime(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = onnx.parser.parse_model(model) if isinstance(model, str) else model
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_same(got, expected, rtol=1e-4, atol=1e-5):
    for a, b in zip(got, expected, strict=True):
        if isinstance(b, list):
            assert_same(a, b, rtol, atol)
        elif b is None:
            assert a is None
        elif b.dtype.kind in "OU":
            assert a.tolist() == b.tolist()
        elif (a.dtype, a.shape) != (b.dtype, b.shape):
            raise AssertionError(f"got {a.dtype}{a.shape}, expected {b.dtype}{b.shape}")
        elif "float" in b.dtype.name:
            tolerance = {"bfloat16": 2**-6, "float16": 2**-8}.get(b.dtype.name, rtol)
            np.testing.assert_allclose(a.astype(float), b.astype(float), tolerance, atol)
        else:
            np.testing.assert_array_equal(a, b)


def single_node(op, opset, operands, outputs=1, attributes=None, constants=True):
    """A model and its inputs. Operands that are not arrays become initializers, if `constants`."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    given = {name: x for name, x in zip(names, operands) if name}
    arrays = {
        name: np.asarray(x, "f4" if isinstance(x, list) and isinstance(x[0], float) else None)
        for name, x in given.items()
    }
    feed = {name: arrays[name] for name, x in given.items() if isinstance(x, np.ndarray) or not constants}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes or {})],
        "test",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feed],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feed


def ml_node(op, opset, operands, outputs, attributes):
    """The same for an operator of ai.onnx.ml."""
    model, feed = single_node(op, 17, operands, outputs, attributes)
    model.graph.node[0].domain = "ai.onnx.ml"
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", opset))
    return model, feed
