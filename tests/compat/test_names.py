"""The real package's interface, name by name. Tests that take `ort` hold for ONNX Runtime too."""

import inspect
import subprocess
import sys
from enum import IntEnum

import numpy as np
import onnxruntime
import pytest
from compat.models import SHIFT, SHIFTED, X, errors_of

import chervil
from chervil import onnxruntime as ours
from chervil.compat import unsupported
from chervil.onnxruntime.transformers.io_binding_helper import TypeHelper

# What docs/reference/onnxruntime.md lists as absent. ONNX Runtime's own builds may lack the first two families.
ABSENT_FAMILIES = ("ModelPackage", "OrtEpContextData")
ABSENT_MEMBERS = {
    "InferenceSession": {"get_provider_graph_assignment_info", "run_with_ortvaluevector"},
    "OrtEpDevice": {"create_sync_stream"},
    "OrtValue": {"as_sparse_tensor", "ort_value_from_sparse_tensor"},
    "SessionOptions": {"clear_ep_context_data_read_func", "set_ep_context_data_read_func"},
}


def public(thing):
    return {name for name in dir(thing) if name[0] != "_" and not inspect.ismodule(getattr(thing, name, None))}


def test_every_name_of_the_package_is_there():
    missing = public(onnxruntime) - {"import_capi_exception", *ours.__all__}
    assert [name for name in missing if not name.startswith(ABSENT_FAMILIES)] == []
    assert set(ours.__all__) - public(onnxruntime) == {"__version__", "capi", "install"}
    theirs = errors_of(onnxruntime)
    exceptions = {name for name, x in vars(theirs).items() if isinstance(x, type) and issubclass(x, Exception)}
    assert len(exceptions) > 10 and exceptions <= public(errors_of(ours)) & public(ours.capi._pybind_state)


def test_every_member_of_a_class_is_there():
    session = ours.InferenceSession(SHIFT)
    [device] = ours.get_ep_devices()
    examples = [session.get_inputs()[0], session.get_modelmeta(), session.get_input_memory_infos()[0], device]
    examples = {type(x).__name__: x for x in (*examples, device.device, ours.OrtArenaCfg({}))}
    for name in set(ours.__all__) - set(vars(unsupported)):
        if isinstance(mine := getattr(ours, name), type) and not issubclass(mine, IntEnum):
            missing = public(getattr(onnxruntime, name)) - public(examples.get(name, mine))
            assert missing == ABSENT_MEMBERS.get(name, set()), name


def test_enums():
    enums = {name: x for name, x in vars(ours).items() if isinstance(x, type) and issubclass(x, IntEnum)}
    assert len(enums) > 10
    for name, mine in enums.items():
        assert mine.__members__ == {key: int(x) for key, x in getattr(onnxruntime, name).__members__.items()}


@pytest.mark.parametrize("use", ["SparseTensor.sparse_coo_from_numpy", "LoraAdapter", "ModelCompiler"])
def test_what_is_lacking_fails_when_it_is_used(use):
    with pytest.raises(chervil.UnsupportedError, match=use.partition(".")[0]):
        eval(f"ours.{use}()")


def test_the_private_names_that_clients_read(ort):
    session = ort.InferenceSession(SHIFT, providers=["CPUExecutionProvider"])
    assert (session._providers, session._provider_options) == (["CPUExecutionProvider"], {"CPUExecutionProvider": {}})
    assert (session._model_path, session._model_bytes, session._enable_fallback) == (None, SHIFT, True)
    ports = session._inputs_meta, session._outputs_meta, session._overridable_initializers
    assert [[port.name for port in group] for group in ports] == [["x"], ["y", "size"], ["w"]]
    assert (session._model_meta.graph_name, session._sess_options.intra_op_num_threads) == ("g", 0)
    session._model_bytes = None  # to save memory
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding._iobinding.get_outputs()[0].numpy().tolist() == SHIFTED
    assert binding.get_outputs()[0]._ortvalue.shape() == [3, 2]
    assert "CPUExecutionProvider" in ort.capi._pybind_state.get_available_providers()
    assert ort.capi.build_and_package_info.package_name == ort.package_name == "onnxruntime"


def test_the_module_can_still_be_swapped_by_hand():
    script = """
import sys, chervil.onnxruntime
sys.modules["onnxruntime"] = chervil.onnxruntime
from onnxruntime.capi import _pybind_state
from onnxruntime.transformers.io_binding_helper import TypeHelper
print(_pybind_state.SessionOptions.__module__, TypeHelper.__module__)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["chervil.compat.options", "chervil.compat.type_helper"]


def test_devices_and_allocators(ort):
    devices = [ort.OrtDevice.make(name, 1) for name in ("cpu", "cuda", "dml", "npu")]
    expected = [(0, 0, 1), (1, 0x10DE, 1), (1, 0x1414, 1), (3, 0, 1)]
    assert [(x.device_type(), x.device_vendor_id(), x.device_id()) for x in devices] == expected
    info = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    arena = ort.OrtArenaCfg({"max_mem": 1 << 30})
    assert (arena.max_mem, arena.arena_extend_strategy) == (1 << 30, -1)
    ort.create_and_register_allocator(info, arena)
    session = ort.InferenceSession(SHIFT)
    assert [x.name for x in (*session.get_input_memory_infos(), *session.get_output_memory_infos())] == ["Cpu"] * 3
    target = ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, memory_info=info)
    assert (target.device_name(), target.shape()) == ("cpu", [3, 2])


def test_copy_tensors():
    target = ours.InferenceSession(SHIFT).create_ortvalue_from_shape_and_type([3, 2], np.float32, "cpu")
    ours.copy_tensors([ours.OrtValue.ortvalue_from_numpy(X)], [target])
    assert target.numpy().tolist() == X.tolist()


@pytest.mark.parametrize("way", ["devices", "policy", "delegate"])
def test_the_options_may_choose_the_provider(ort, way):
    options, offers = ort.SessionOptions(), []
    [cpu] = [device for device in ort.get_ep_devices() if device.ep_name == "CPUExecutionProvider"]
    assert (cpu.device.type, options.has_providers()) == (ort.OrtHardwareDeviceType.CPU, False)
    if way == "devices":
        options.add_provider_for_devices([cpu], {})
    elif way == "policy":
        options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    else:
        options.set_provider_selection_policy_delegate(lambda devices, *_: offers.extend(devices) or devices[-1:])
    session = ort.InferenceSession(SHIFT, options)
    assert (options.has_providers(), bool(offers)) == (True, way == "delegate")
    assert (session.get_providers(), session.run(["y"], {"x": X})[0].tolist()) == (["CPUExecutionProvider"], SHIFTED)


def test_type_helper(lacking):
    try:
        from onnxruntime.transformers.io_binding_helper import TypeHelper as Theirs
    except ImportError as error:
        lacking(str(error))
    for name in ("float", "float16", "double", "bool", "int8", "uint8", "int16", "int32", "int64", "uint64"):
        for target in ("numpy", "torch", "onnx"):
            convert = f"ort_type_to_{target}_type"
            assert getattr(TypeHelper, convert)(f"tensor({name})") == getattr(Theirs, convert)(f"tensor({name})")
        numpy, torch = (f(f"tensor({name})") for f in (Theirs.ort_type_to_numpy_type, Theirs.ort_type_to_torch_type))
        assert (TypeHelper.numpy_type_to_torch_type(numpy), TypeHelper.torch_type_to_numpy_type(torch)) == (
            torch,
            numpy,
        )
    for name in ("tensor(bfloat16)", "tensor(float8e4m3fn)"):
        assert TypeHelper.ort_type_to_torch_type(name) == Theirs.ort_type_to_torch_type(name)
    session = ours.InferenceSession(SHIFT)
    for method in ("get_io_numpy_type_map", "get_io_torch_type_map", "get_io_onnx_type_map"):
        assert getattr(TypeHelper, method)(session) == getattr(Theirs, method)(session)
    assert public(TypeHelper) == public(Theirs)
    for helper in (TypeHelper, Theirs):
        assert helper.get_output_type(session, "size") == "tensor(int64)"
        for name in ("tensor(bfloat16)", "tensor(string)", "seq(tensor(float))"):
            with pytest.raises(ValueError):
                helper.ort_type_to_numpy_type(name)
