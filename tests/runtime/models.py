"""Small models, and the means to check an engine against ONNX Runtime."""

import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

node = helper.make_node


def model(nodes, inputs, outputs, **weights):
    """A port is a shape of float32, or a pair of an element type and a shape."""

    def port(name, spec):
        dtype, shape = spec if isinstance(spec, tuple) else (np.float32, spec)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    ports = [[port(*item) for item in group.items()] for group in (inputs, outputs)]
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", *ports, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(seed=0, width=128):
    """Its weights are large enough to be a blob of their own."""
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Add", ["product", "b"], ["sum"]),
        node("Relu", ["sum"], ["y"]),
    ]
    weights = {"w": random(width, width, seed=seed), "b": random(width, seed=seed + 1)}
    return model(nodes, {"x": ["n", width]}, {"y": ["n", width]}, **weights)


def pair(operator="Add", a=("n", 3), b=("n", 3), **attributes):
    nodes = [node(operator, ["a", "b"], ["y"], "meeting", **attributes)]
    return model(nodes, {"a": list(a), "b": list(b)}, {"y": None})


def size_sensitive():
    """Each output would change if padding were seen."""
    nodes = [
        node("Softmax", ["x"], ["softmax"], axis=1),
        node("ReduceSum", ["exp", "one"], ["total"]),
        node("Shape", ["x"], ["shape"]),
        node("Concat", ["x", "softmax"], ["twice"], axis=1),
    ]
    outputs = {"softmax": None, "total": None, "shape": (np.int64, None), "twice": None}
    return model([node("Exp", ["x"], ["exp"]), *nodes], {"x": ["batch", "length"]}, outputs, one=[1])


def summing(count=1):
    """The contents of `axes` decide the result's rank and axes."""
    nodes = [node("ReduceSum", ["x", "axes"], ["y"], "sum", keepdims=0)]
    return model(nodes, {"x": ["n", 3, 4], "axes": (np.int64, [count])}, {"y": None})


def save_external(proto, path, **options):
    copy = onnx.load_from_string(proto.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location="weights.bin", size_threshold=0, **options)
    return path


def written(proto, path):
    path.write_bytes(proto.SerializeToString())
    return path


def expected(proto, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return dict(zip([x.name for x in proto.graph.output], session.run(None, dict(feed))))


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for name, array in wanted.items():
        np.testing.assert_allclose(got[name], array, rtol=1e-4, atol=1e-4, strict=True, err_msg=name)


def agrees(engine, proto, **feed):
    assert_same(engine.run(feed), expected(proto, feed))


def counts(engine):
    return engine.stats.compilations, engine.stats.cache_hits


def start_python(code, *arguments):
    program = "import os, sys, numpy as np, chervil\n" + textwrap.dedent(code)
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output.strip()


def python(code, *arguments, status=0):
    return finish(start_python(code, *arguments), status)
