"""OrtValue and IO binding. Tests that take `ort` hold for ONNX Runtime too."""

import numpy as np
import onnx
import pytest
from compat.models import SHIFT, SHIFTED, X, model

from chervil import onnxruntime as ours


def test_a_value_shares_its_array(ort):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x, "cpu", 0)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 2], "tensor(float)", 1)
    assert (value.data_ptr(), value.tensor_size_in_bytes(), value.device_name()) == (x.ctypes.data, 24, "cpu")
    assert (value.is_tensor(), value.has_value(), value.is_tensor_sequence()) == (True, True, False)
    value.update_inplace(-X)
    assert x.tolist() == value.numpy().tolist() == np.asarray(value).tolist() == (-X).tolist()
    with pytest.raises(RuntimeError):
        value.update_inplace(X[0])
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0)


def test_other_ways_to_make_a_value(ort):
    for element_type in (np.int32, onnx.TensorProto.INT32):
        value = ort.OrtValue.ortvalue_from_shape_and_type([2, 0, 3], element_type)
        assert (value.shape(), value.data_type()) == ([2, 0, 3], "tensor(int32)")
    assert ort.OrtValue.ortvalue_from_numpy(np.array(3)).shape() == []
    assert ort.OrtValue.ortvalue_from_numpy(X.T).numpy().tolist() == X.T.tolist()
    x = X.copy()
    assert np.from_dlpack(ort.OrtValue.from_dlpack(x)).ctypes.data == x.ctypes.data
    assert ort.OrtValue.from_dlpack(x.__dlpack__()).data_ptr() == x.ctypes.data


def test_bits_as_a_type_that_numpy_lacks(ort):
    session = ort.InferenceSession(model("(bfloat16[2] x) => (float[2] y) { y = Cast <to = 1> (x) }"))
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3F80, 0xC000]), onnx.TensorProto.BFLOAT16)
    assert session.run(None, {"x": value})[0].tolist() == [1, -2]


def test_run_with_ort_values(ort):
    y, size = ort.InferenceSession(SHIFT).run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert (y.numpy().tolist(), size.data_type()) == (SHIFTED, "tensor(int64)")


def test_a_sequence_as_a_value(ort):
    pack = ort.InferenceSession(model("(float[3, 2] x) => (seq(float[3, 2]) y) { y = SequenceConstruct(x, x) }"))
    count = ort.InferenceSession(model("(seq(float[3, 2]) y) => (int64 n) { n = SequenceLength(y) }"))
    [y] = pack.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert (y.is_tensor(), y.is_tensor_sequence(), y.data_type()) == (False, True, "seq(tensor(float))")
    assert count.run_with_ort_values(None, {"y": y})[0].numpy() == 2


def test_outputs_come_in_the_order_of_binding(ort):
    session = ort.InferenceSession(SHIFT)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("size")
    binding.bind_output("y", "cpu")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    binding.copy_outputs_to_cpu()[1].fill(0)
    assert [value.numpy().tolist() for value in binding.get_outputs()] == [[3, 2], SHIFTED]
    binding.clear_binding_outputs()
    assert binding.get_outputs() == []


@pytest.mark.parametrize("by_address", [False, True])
def test_bound_memory_is_read_and_written_by_each_run(ort, by_address):
    session, x, y = ort.InferenceSession(SHIFT), X.copy(), np.zeros_like(X)
    binding = ort.IOBinding(session)
    if by_address:
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    else:
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    assert y.tolist() == SHIFTED
    x.fill(0)
    session.run_with_iobinding(binding)
    assert y.tolist() == [[10, 20]] * 3
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data


def test_one_value_as_input_and_output(ort):
    session, value = ort.InferenceSession(SHIFT), ort.OrtValue.ortvalue_from_numpy(np.zeros((1, 2), np.float32))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert value.numpy().tolist() == [[30, 60]]


def test_bad_bindings(ort):
    session = ort.InferenceSession(SHIFT)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="q"):
        binding.bind_cpu_input("q", X)
    with pytest.raises(ValueError, match="shape"):
        binding.bind_output("y", buffer_ptr=X.ctypes.data)
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    for place in (np.zeros((5, 2), np.float32), np.zeros((3, 2), np.int32)):
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(place))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
        assert not place.any()
    binding.bind_output("y")
    binding.clear_binding_inputs()
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_memory_that_cannot_be_used_is_refused():
    binding = ours.InferenceSession(SHIFT).io_binding()
    for device, element_type, address in (("cuda", 1, X.ctypes.data), ("cpu", 1, 0), ("cpu", object, X.ctypes.data)):
        with pytest.raises(RuntimeError):
            binding.bind_input("x", device, 0, element_type, X.shape, address)
    with pytest.raises(RuntimeError, match="int32"):
        ours.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X.astype(np.int32))
