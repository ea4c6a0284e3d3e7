"""chervil.onnx_backend, under the standard's own runner and called directly."""

import unittest

import numpy as np
import onnx
import onnx.backend.test
import pytest
from compat.models import SHIFT, SHIFTED, X, proto

import chervil
from chervil import onnx_backend

SAMPLE = [
    *("add_bcast", "gemm_all_attributes", "reshape_negative_dim", "constant", "if", "top_k", "clip_default_min"),
    *("cast_FLOAT_to_BFLOAT16", "identity_sequence", "identity_opt", "string_concat"),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the runner computes its cases, overflows included
@pytest.mark.parametrize("backend", [onnx_backend, onnx_backend.Backend], ids=["module", "class"])
def test_the_standard_runner(backend):
    cases = onnx.backend.test.BackendTest(backend, __name__).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite(cases(f"test_{name}_{device}") for name in SAMPLE for device in ("cpu", "cuda")).run(result)
    assert result.errors + result.failures == []
    assert [test._testMethodName for test, _ in result.skipped] == [f"test_{name}_cuda" for name in SAMPLE]


def test_inputs_and_outputs_by_position_and_by_name():
    prepared = onnx_backend.prepare(onnx.load_from_string(SHIFT), threads=1, rtol=0.1)
    for inputs in ([X], (X,), X, {"x": X}):
        outputs = prepared.run(inputs)
        assert outputs[0].tolist() == outputs["y"].tolist() == outputs.y.tolist() == SHIFTED
    with pytest.raises(chervil.InputError, match=r"expected 1 inputs \('x'\), but got 2"):
        prepared.run([X, X])
    assert onnx_backend.run_model(onnx.load_from_string(SHIFT), [X], outputs=["size"])[0].tolist() == [3, 2]


def test_run_node():
    make_node = onnx.helper.make_node
    [y] = onnx_backend.run_node(make_node("Clip", ["x", "", "high"], ["y"]), [X, np.float32(3)])
    np.testing.assert_array_equal(y, np.minimum(X, 3), strict=True)
    [y] = onnx_backend.run_node(make_node("Mul", ["x", "x"], ["y"]), [X, X])
    np.testing.assert_array_equal(y, X * X, strict=True)
    # Before opset 13, Softmax takes all the axes from `axis` on as one.
    softmax, zeros = make_node("Softmax", ["x"], ["y"], axis=1), np.zeros((1, 2, 4), np.float32)
    np.testing.assert_allclose(onnx_backend.run_node(softmax, [zeros], opset_version=11).y, 1 / 8)
    np.testing.assert_allclose(onnx_backend.run_node(softmax, [zeros]).y, 1 / 2)


def test_what_cannot_run():
    good, custom = onnx.load_from_string(SHIFT), proto("(float x) => (float y) { y = mine.Nope(x) }")
    assert onnx_backend.is_compatible(good)
    assert not onnx_backend.is_compatible(good, "CUDA")
    assert not onnx_backend.is_compatible(custom)
    with pytest.raises(chervil.UnsupportedError, match="Nope"):
        onnx_backend.prepare(custom)
    with pytest.raises(chervil.DeviceError, match="CUDA"):
        onnx_backend.prepare(good, "CUDA")
