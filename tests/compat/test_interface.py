"""What a session says of its model, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from compat.models import OBJECTS, SHIFT, X, described, errors_of, model, proto

import chervil.onnxruntime
from chervil.compat import elements

BRANCH = "(bool c, float[?, 3] x) => (float[?, 3] y) { y = If <then_branch = %s, else_branch = %s> (c) }"
MODELS = {
    "initializer": SHIFT,
    "objects": OBJECTS,
    "old_initializer": model("(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }", 3),
    "undeclared": model("(float[n, ?] x) => (float[] y) { y = Neg(x) }"),
    "renamed": model("(float[n, 3] x) => (float[a, b] y) { y = Neg(x) }"),
    "unnamed": model("(float[n, 3] x) => (float[?, ?] y) { y = Neg(x) }"),
    "wrong_size": model("(float[n, 3] x) => (float[n, 4] y) { y = Neg(x) }"),
    "too_narrow": model("(float[n, 3] x) => (float[5, 3] y) { y = Neg(x) }"),
    "wrong_rank": model("(float[n, 3] x) => (float[n] y) { y = Neg(x) }"),
    "no_rank": model("(float[] x) => (float[] y) { y = Neg(x) }"),
    "negative": model("(float[-1, 3] x) => (float[-1, 3] y) { y = Neg(x) }"),
    "expression": model("(float[n, 3] x) => (float[] y) { y = Concat <axis = 0> (x, x) }"),
    "from_data": model("(float[n, 3] x) => (int64[] y) { y = NonZero(x) }"),
    "branches": model(BRANCH % ("a () => (float[b, 3] p) { p = Neg(x) }", "b () => (float[b, 3] q) { q = Abs(x) }")),
    **{
        name: model(f"({name}[2] x) => ({name}[2] y) {{ y = Identity(x) }}")
        for name in ("double", "float16", "bfloat16", "bool", "uint8", "int16", "uint64", "float8e4m3fn")
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_ports_are_those_of_onnxruntime(name):
    expected = described(onnxruntime.InferenceSession(MODELS[name]))
    for _ in ("cold", "warm"):
        assert described(chervil.onnxruntime.InferenceSession(MODELS[name])) == expected


def test_element_types_have_the_standard_numbers_and_names():
    for name, number in onnx.TensorProto.DataType.items()[1:]:
        assert elements.tensor_type(number) == f"tensor({name.lower()})"
        assert elements.number_of(onnx.helper.tensor_dtype_to_np_dtype(number)) == number


def test_a_shape_may_be_filled_in_by_its_reader(ort):
    session = ort.InferenceSession(SHIFT)
    session.get_inputs()[0].shape[0] = 1
    assert session.get_inputs()[0].shape == ["n", 2]


def test_metadata(ort):
    source = proto("(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert ort.InferenceSession(source.SerializeToString()).get_modelmeta().version == 2**63 - 1
    source.producer_name, source.domain, source.model_version = "maker", "org.example", 7
    source.doc_string, source.graph.doc_string = "model", "graph"
    onnx.helper.set_model_props(source, {"names": "{0: 'é'}"})
    meta = ort.InferenceSession(source.SerializeToString()).get_modelmeta()
    assert (meta.producer_name, meta.domain, meta.version) == ("maker", "org.example", 7)
    assert (meta.description, meta.graph_description, meta.graph_name) == ("model", "graph", "g")
    assert meta.custom_metadata_map == {"names": "{0: 'é'}"}


@pytest.mark.parametrize(("way", "key"), [("name", "n"), ("denotation", "data_batch")])
def test_free_dimension_overrides(ort, way, key):
    source = proto("(float[n, m] x) => (float[n, m] y) { y = Neg(x) }")
    source.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options = ort.SessionOptions()
    override = getattr(options, f"add_free_dimension_override_by_{way}")
    override(key, np.int64(3))
    override("unused", 9)
    session = ort.InferenceSession(source.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [3, "m"]
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], -X)
    with pytest.raises(errors_of(ort).InvalidArgument):
        session.run(None, {"x": X[:2]})
    assert ort.InferenceSession(source.SerializeToString()).get_inputs()[0].shape == ["n", "m"]


def test_an_override_must_not_contradict_the_model(ort):
    source = proto("(float[2] x) => (float[2] y) { y = Neg(x) }")
    source.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 3)
    with pytest.raises(errors_of(ort).InvalidArgument):
        ort.InferenceSession(source.SerializeToString(), options)


def test_a_warm_session_does_not_import_onnx(tmp_path):
    (tmp_path / "model.onnx").write_bytes(SHIFT)
    script = """
import sys, chervil.onnxruntime as ort
session = ort.InferenceSession("model.onnx")
[y] = session.run(["y"], {"x": [[1, 2]]})
print(y.tolist(), session.get_outputs()[0].shape, session.get_modelmeta().graph_name, "onnx" in sys.modules)
"""
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[[11.0, 22.0]] ['n', 2] g False\n"
