"""chervil.onnxruntime and chervil.onnx_backend on GPUs. Without a card, the stand-in for CUDA's driver poses as two."""

import ctypes
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import gpus
import numpy as np
import onnx
import pytest
from compat.models import OBJECTS, SHIFT, SHIFTED, X, errors_of, model

import chervil
from chervil import onnx_backend
from chervil import onnxruntime as ort
from chervil.compat import providers
from chervil.compat.providers import CPU, CUDA, DML, ROCM, TENSORRT, WEBGPU
from chervil.devices import survey
from chervil.devices.gpu import discovery
from chervil.devices.gpu.driver import Adapter

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error")]
SOFTWARE, COREML = "CHERVIL_ORT_ALLOW_SOFTWARE", "CoreMLExecutionProvider"
NEGATE = model("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
value_of = ort.OrtValue.ortvalue_from_numpy


@pytest.fixture
def stand_in(monkeypatch):
    """The driver of a machine whose only GPUs are two of CUDA's."""
    gpus.need_cuda_stand_in()
    import cuda_stand_in

    api = cuda_stand_in.StandIn((86, 86))
    monkeypatch.setattr(discovery, "_drivers", {})
    monkeypatch.setattr(discovery, "adapters", lambda kind: cuda_stand_in.driver.adapters(api) * (kind == "cuda"))
    return api


@pytest.fixture
def card(request):
    if not gpus.has_cuda_gpu():
        request.getfixturevalue("stand_in")


@pytest.fixture(params=gpus.KINDS)
def provider(request, monkeypatch):
    """A provider that leads to each kind of GPU, with the name of its memory."""
    if (kind := request.param) == "cuda":
        request.getfixturevalue("card")
        return CUDA, "cuda"
    gpus.driver_for(kind)
    monkeypatch.setenv(SOFTWARE, "1")
    monkeypatch.setattr(discovery, "adapters", lambda asked: gpus.adapters(kind) * (asked == kind))
    return WEBGPU, "webgpu"


def pose(monkeypatch, platform="linux", **kinds):
    def adapters(kind):
        return [Adapter(x, "software" in x, None, *[too_old] * ("old" in x)) for x in kinds.get(kind, [])]

    def too_old():
        raise chervil.DeviceError("it is too old")

    monkeypatch.setattr(survey, "_may_have_card", lambda: True)
    monkeypatch.setattr(survey, "find_spec", lambda name: True)
    monkeypatch.setattr(survey, "_surveyed", lambda: None)
    monkeypatch.setattr(discovery, "adapters", adapters)
    monkeypatch.setattr(providers, "sys", type("sys", (), {"platform": platform}))


def device_of(session):
    return session._model.device.name


@contextmanager
def without_the_host(monkeypatch):
    driver = discovery.open_driver("cuda")
    with monkeypatch.context() as patch:
        for name in [name for name in dir(driver.api) if name.startswith(("cuMemcpyHtoD", "cuMemcpyDtoH"))]:
            patch.setattr(driver.api, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
        yield


# Providers


@pytest.mark.parametrize(
    ("machine", "available", "device"),
    [
        ({}, [], "CPU"),
        ({"webgpu": ["software"], "opencl": ["software on AMD EPYC"], "cuda": ["software"]}, [], "CPU"),
        ({"cuda": ["NVIDIA H100"]}, [TENSORRT, CUDA], "GPU"),
        ({"cuda": ["NVIDIA H100"], "webgpu": ["NVIDIA H100", "AMD Radeon Graphics"]}, [TENSORRT, CUDA, WEBGPU], "GPU"),
        ({"opencl": ["gfx1100, AMD Accelerated Parallel Processing"]}, [ROCM, WEBGPU], "GPU"),
        ({"cuda": ["old"], "webgpu": ["NVIDIA GeForce GTX 1080", "software"]}, [WEBGPU], "CPU-WEBGPU"),
        ({"platform": "win32", "webgpu": ["Intel Arc"]}, [DML, WEBGPU], "CPU-DML"),
        ({"platform": "darwin", "webgpu": ["Apple M3"]}, [COREML, WEBGPU], "CPU-WEBGPU"),
    ],
)
def test_what_a_machine_offers(machine, available, device, monkeypatch):
    pose(monkeypatch, **machine)
    assert (ort.get_available_providers(), ort.get_device()) == ([*available, CPU], device)
    assert onnx_backend.supports_device("CUDA") == (CUDA in available)
    assert set(available) < set(ort.get_all_providers())


def test_the_options_choose_a_card(stand_in):
    devices = [x for x in ort.get_ep_devices() if x.ep_name == CUDA]
    assert [(x.device.device_id, x.device.vendor_id) for x in devices] == [(0, 0x10DE), (1, 0x10DE)]
    assert [x.type.name for x in ort.capi._pybind_state.get_hardware_devices()] == ["CPU", "GPU", "GPU"]
    by_device, by_policy = ort.SessionOptions(), ort.SessionOptions()
    by_device.add_provider_for_devices(devices[1:], {})
    by_policy.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    first, second = (ort.InferenceSession(NEGATE, options) for options in (by_policy, by_device))
    assert [x._model.options.device for x in (first, second)] == [*providers.cards(CUDA).values()]
    assert device_of(ort.InferenceSession(NEGATE, by_device, [CPU])) == "cpu"
    [info] = second.get_input_memory_infos()
    assert (info.name, info.device_id, second.get_input_epdevices()) == ("Cuda", 1, devices[1:])
    assert ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32, memory_info=info).device_name() == "cuda"


def test_a_profile_times_the_kernels_of_a_card(provider, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(NEGATE, options, [provider[0]])
    assert session.run(None, {"x": X})[0].tolist() == (-X).tolist()
    with open(session.end_profiling()) as file:
        assert [x["args"]["provider"] for x in json.load(file) if x["cat"] == "Node"] == [provider[0]]


def test_device_id_counts_only_the_cards_of_the_provider(monkeypatch):
    pose(monkeypatch, webgpu=["Intel Arc", "AMD Radeon RX 7900", "software"])
    assert (providers.cards(ROCM), providers.cards(WEBGPU)) == ({0: "webgpu:1"}, {0: "webgpu", 1: "webgpu:1"})
    monkeypatch.setenv(SOFTWARE, "1")
    assert providers.cards(WEBGPU)[2] == "webgpu:2"
    pose(monkeypatch, cuda=["old", "NVIDIA H100"])
    assert (onnx_backend.supports_device("CUDA"), onnx_backend.supports_device("CUDA:1")) == (False, True)


def test_a_session_runs_on_its_provider(provider):
    name, _ = provider
    session = ort.InferenceSession(SHIFT, providers=[name, CPU])
    assert (session.get_providers(), device_of(session) != "cpu") == ([name, CPU], True)
    assert [x.tolist() for x in session.run(None, {"x": X})] == [SHIFTED, [3, 2]]
    session.set_providers([CPU, name])
    assert (session.get_providers(), device_of(session)) == ([CPU], "cpu")
    assert device_of(ort.InferenceSession(SHIFT)) == "cpu"


def test_another_card_serves_for_a_provider_that_is_missing(stand_in):
    with pytest.warns(UserWarning, match=f"provider '{DML}' is not in available provider names.* a GPU, with '{CUDA}'"):
        session = ort.InferenceSession(SHIFT, providers=[(DML, {"device_id": 1}), CPU])
    assert (session.get_providers(), device_of(session)) == ([CUDA, CPU], "cuda:1")
    with pytest.warns(UserWarning, match="runs on the CPU"):
        session.set_providers(["OpenVINOExecutionProvider"])
    assert device_of(session) == "cpu"


def test_options_in_each_form(stand_in):
    usual = {"arena_extend_strategy": "kNextPowerOfTwo", "cudnn_conv_algo_search": "DEFAULT", "enable_cuda_graph": True}
    for arguments in (([(CUDA, {"device_id": 1, **usual})],), ([CUDA, CPU], [{"device_id": "1", **usual}, {}])):
        session = ort.InferenceSession(NEGATE, None, *arguments)
        reported = {"device_id": "1", "use_tf32": "0", **{key: str(value) for key, value in usual.items()}}
        assert (device_of(session), session.get_provider_options()) == ("cuda:1", {CUDA: reported, CPU: {}})
    session.set_providers([CUDA], [{**reported, "gpu_mem_limit": str(2**64 - 1)}])
    assert (device_of(session), session._model.options.memory_budget) == ("cuda:1", None)
    session.set_providers([TENSORRT, (CUDA, {"device_id": 0})], [{"gpu_mem_limit": 2 << 30}, {}])
    assert (session.get_providers(), session._model.options.memory_budget) == ([TENSORRT, CUDA, CPU], 2 << 30)


@pytest.mark.parametrize(
    ("name", "key", "value", "wanted"),
    [
        (TENSORRT, "trt_fp16_enable", True, "fp16"),
        (TENSORRT, "trt_fp16_enable", "False", "exact"),
        (TENSORRT, "trt_bf16_enable", "1", "bf16"),
        (CUDA, "use_tf32", 1, "tf32"),
        (CUDA, "use_tf32", "0", "exact"),
    ],
)
def test_precision_is_what_was_asked_if_the_device_has_it(card, name, key, value, wanted):
    session = ort.InferenceSession(NEGATE, providers=[(name, {key: value})])
    expected = wanted if wanted in session._model.device.capabilities.precisions else "exact"
    assert (device_of(session), session._model.options.precision) == ("cuda", expected)
    assert session.get_provider_options()[name][key] == str(int(expected != "exact"))


# A program that ran on the CPU keeps running


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device_id": 7}, "device_id is 7"), ({"device_id": "first"}, "'first'"), ({"use_tf32": "maybe"}, "'maybe'")],
)
def test_a_provider_that_cannot_start(stand_in, options, cause, capsys):
    session = ort.InferenceSession(SHIFT, providers=[(CUDA, options)])
    printed = capsys.readouterr().out
    assert printed.startswith("EP Error") and cause in printed and f"Falling back to ['{CPU}']" in printed
    assert (session.get_providers(), session.run(["y"], {"x": X})[0].tolist()) == ([CPU], SHIFTED)
    with pytest.raises(RuntimeError, match=cause):
        ort.InferenceSession(SHIFT, providers=[(CUDA, options)], enable_fallback=0)


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_run_that_the_gpu_cannot_hold(card, is_bound, capsys):
    session, large = ort.InferenceSession(NEGATE, providers=[(CUDA, {"gpu_mem_limit": 4096})]), np.tile(X, (999, 1))

    def run(x):
        if not is_bound:
            return session.run(None, {"x": x})[0]
        (binding := session.io_binding()).bind_ortvalue_input("x", value_of(x, "cuda"))
        binding.bind_output("y", "cuda")
        session.run_with_iobinding(binding)
        assert binding.get_outputs()[0].device_name() == "cuda"
        return binding.copy_outputs_to_cpu()[0]

    assert (run(X).tolist(), session.get_providers()) == ((-X).tolist(), [CUDA, CPU])
    session.disable_fallback()
    with pytest.raises(RuntimeError if is_bound else errors_of(ort).EPFail, match="too small"):
        run(large)
    session.enable_fallback()
    assert (run(large).tolist(), session.get_providers()) == ((-large).tolist(), [CPU])
    assert capsys.readouterr().out.count("EP Error") == 1


def test_the_faults_of_a_caller_leave_the_session_on_the_gpu(card, capsys):
    session, stop = ort.InferenceSession(NEGATE, providers=[CUDA]), ort.RunOptions()
    stop.terminate = True
    with pytest.raises(errors_of(ort).InvalidArgument, match="float32"):
        session.run(None, {"x": value_of(X.astype(np.int32), "cuda")})
    with pytest.raises(errors_of(ort).Fail, match="stop"):
        session.run(None, {"x": X}, stop)
    with pytest.raises(errors_of(ort).NotImplemented, match="Nope"):
        ort.InferenceSession(model("(float x) => (float y) { y = mine.Nope(x) }"), providers=[CUDA])
    assert (session.get_providers(), capsys.readouterr().out) == ([CUDA, CPU], "")


def test_run_options_keep_launches_in_one_batch(card, monkeypatch):
    text = "(float[3, 2] x) => (float[3, 3] y) { s = Softmax(x) t = Transpose(s) y = MatMul(s, t) }"
    session, driver, batches = ort.InferenceSession(model(text), providers=[CUDA]), discovery.open_driver("cuda"), []
    expected, launch = session.run(None, {"x": X})[0], driver.launch_batch
    monkeypatch.setattr(driver, "launch_batch", lambda *arguments: batches.append(launch(*arguments)))
    assert (session.run(None, {"x": X}, ort.RunOptions())[0].tolist(), len(batches)) == (expected.tolist(), 1)


def test_terminate_ends_a_loop(card):
    endless = """(float[3, 2] x) => (float[3, 2] y) <bool on = {1}> {
        y = Loop("", on, x) <body = b (int64 i, bool c, float[3, 2] a) => (bool d, float[3, 2] e) {
            d = Identity(c) e = Neg(a)
        }>
    }"""
    session, options = ort.InferenceSession(model(endless), providers=[CUDA]), ort.RunOptions()
    threading.Timer(0.3, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors_of(ort).Fail, match="stop"):
        session.run(None, {"x": X}, options)
    assert session.get_providers() == [CUDA, CPU]


def test_the_cpu_can_be_forbidden(card):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort.InferenceSession(NEGATE, options, [CUDA])
    assert device_of(session) == "cuda"
    with pytest.raises(errors_of(ort).Fail, match="disable_cpu_ep_fallback"):
        session.set_providers([CPU])
    with pytest.raises(errors_of(ort).Fail, match="needs the CPU"):
        ort.InferenceSession(model("(string[1] x) => (float[1] y) { y = Cast <to = 1> (x) }"), options, [CUDA])


INHERITED = []


def in_worker(sent=None):
    session = sent or INHERITED[0]
    return session.run(None, {"x": X})[0].tolist(), session.get_providers()


def test_a_forked_worker_moves_to_the_cpu(card, monkeypatch):
    warnings.filterwarnings("ignore", ".*fork")  # JAX's, if another test has imported it
    session = ort.InferenceSession(NEGATE, providers=[CUDA])
    monkeypatch.setitem(globals(), "INHERITED", [session])
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(in_worker, [None, session, session], timeout=120)) == [((-X).tolist(), [CPU])] * 3
    assert in_worker() == ((-X).tolist(), [CUDA, CPU])


def test_asking_and_cpu_sessions_load_no_driver():
    gpus.driver_for("webgpu")
    script = f"""
import sys, chervil.onnxruntime as ort, chervil.onnx_backend as backend
assert {WEBGPU!r} in ort.get_available_providers() and ort.get_device() != "CPU"
backend.supports_device("CUDA")
session = ort.InferenceSession({NEGATE!r}, providers=[{CPU!r}, {WEBGPU!r}])
session.io_binding().bind_output("y")
assert not [x for x in sys.modules if x.startswith(("wgpu", "pyopencl", "cuda", "chervil.devices.gpu"))]
"""
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", script], env=os.environ | {SOFTWARE: "1"}, check=True
    )


def test_a_driver_that_crashes_offers_nothing(monkeypatch):
    monkeypatch.setattr(survey, "_CHILD", "import os; os._exit(1)")
    assert survey._surveyed.__wrapped__() == {kind: [] for kind in gpus.KINDS}


# Values and bindings


def test_a_value_holds_device_memory(provider):
    _, memory = provider
    x = X.copy()
    value, zeros = value_of(x.T, memory, 0), ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, memory, 0)
    x.fill(0)
    assert (value.device_name(), value.shape(), value.data_type()) == (memory, [2, 3], "tensor(float)")
    assert (value.is_tensor(), value.tensor_size_in_bytes()) == (True, 24)
    assert (value.numpy().tolist(), zeros.numpy().any()) == (X.T.tolist(), False)
    address, on_host = zeros.data_ptr(), value_of(np.zeros(6, np.float32))
    for source in (-X.T, value, zeros, value_of(2 * X.T)):
        expected = np.array(source)
        zeros.update_inplace(source)
        on_host.update_inplace(zeros)
        assert (on_host.numpy().tolist(), zeros.data_ptr()) == (expected.ravel().tolist(), address)
    assert np.from_dlpack(value, device="cpu").tolist() == X.T.tolist()
    for other in (np.array(3, np.int8), np.zeros((0, 2), bool), np.arange(3, dtype=">i4")):
        assert value_of(other, memory).numpy().tolist() == other.tolist()
    for bad in (
        lambda: value.update_inplace(X[0]),
        lambda: value_of(X, memory, 9),
        lambda: value_of(np.array(["a"]), memory),
    ):
        with pytest.raises(RuntimeError):
            bad()


def test_bound_outputs_stay_on_the_device(provider):
    name, memory = provider
    session, x = ort.InferenceSession(SHIFT, providers=[name]), value_of(X, memory)
    binding, kept = session.io_binding(), []
    binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("y", memory)
    binding.bind_output("size")
    for scale in (1, 0, 0):
        x.update_inplace(scale * X)
        session.run_with_iobinding(binding)
        kept.append(binding.get_outputs())
    assert [value.device_name() for value in kept[0]] == [memory, "cpu"]
    assert [value.numpy().tolist() for value in kept[0]] == [SHIFTED, [3, 2]]
    binding.bind_ortvalue_output("y", x)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert x.numpy().tolist() == binding.copy_outputs_to_cpu()[0].tolist() == [[30, 60]] * 3
    [y] = session.run_with_ort_values(["y"], {"x": x})
    assert (y.device_name(), y.numpy().tolist()) == ("cpu", [[40, 80]] * 3)


def test_a_result_shares_no_memory(card):
    text = "(float[3, 2] x) => (float[3, 2] a, float[3, 2] b, float[2] c) <float[2] w = {1, 2}>"
    session = ort.InferenceSession(model(text + "{ a = Identity(x) b = Identity(x) c = Identity(w) }"), None, [CUDA])
    (binding := session.io_binding()).bind_ortvalue_input("x", value_of(X, "cuda"))
    for name in "abc":
        binding.bind_output(name, "cuda")
    for _ in range(2):
        session.run_with_iobinding(binding)
        for value, expected in zip(binding.get_outputs(), (X, X, np.float32([1, 2]))):
            assert value.numpy().tolist() == expected.tolist()
            value.update_inplace(0 * expected)


def test_objects_stay_on_the_host(card):
    with pytest.warns(RuntimeWarning, match="CPU"):
        session = ort.InferenceSession(OBJECTS, providers=[CUDA])
    binding = session.io_binding()
    for name, value in {
        "items": [X[0]],
        "maybe": value_of(np.arange(2), "cuda"),
        "words": np.array(["a", "b"]),
    }.items():
        binding.bind_cpu_input(name, value)
    for name in ("has", "words2"):
        binding.bind_output(name, "cuda")
    session.run_with_iobinding(binding)
    assert [(x.device_name(), x.numpy().tolist()) for x in binding.get_outputs()] == [
        ("cuda", True),
        ("cpu", ["a", "b"]),
    ]


@pytest.mark.parametrize("offset", [0, 1])  # PyTorch's slices need not be aligned
def test_raw_pointers_take_no_trip_through_the_host(stand_in, offset, monkeypatch):
    session, rows = ort.InferenceSession(NEGATE, providers=[CUDA]), np.arange(16, dtype=np.float32)
    memory, binding = value_of(rows, "cuda"), session.io_binding()
    with without_the_host(monkeypatch):
        binding.bind_input("x", "cuda", 0, np.float32, (3, 2), memory.data_ptr() + 4 * offset)
        binding.bind_output("y", "cuda", 0, onnx.TensorProto.FLOAT, (3, 2), memory.data_ptr() + 32 + 4 * offset)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
    rows[8 + offset : 14 + offset] = -rows[offset : 6 + offset]
    # The stand-in's memory is the host's, and holds only the work that was waited for.
    assert list((ctypes.c_float * 16).from_address(memory.data_ptr())) == rows.tolist()
    assert binding.get_outputs()[0].data_ptr() == memory.data_ptr() + 32 + 4 * offset


def test_a_run_waits_for_the_streams_of_other_libraries(stand_in):
    session, x, source = ort.InferenceSession(NEGATE, providers=[CUDA]), value_of(0 * X, "cuda"), value_of(X, "cuda")
    addresses = x.data_ptr(), source.data_ptr()
    with discovery.open_driver("cuda"):
        _, stream = stand_in.cuStreamCreate(1)
        stand_in.cuMemcpyDtoDAsync(*addresses, X.nbytes, stream)
    assert session.run(None, {"x": x})[0].tolist() == (-X).tolist()


def test_dlpack_shares_device_memory(card):
    value = value_of(X, "cuda")
    twin, tensor = ort.OrtValue.from_dlpack(value), chervil.tensor(value, "cuda")
    assert (twin.device_name(), twin.data_ptr(), twin.__dlpack_device__()) == ("cuda", value.data_ptr(), (2, 0))
    del value
    twin.update_inplace(-X)
    ort.OrtValue.from_dlpack(tensor).update_inplace(0 * X)  # a Tensor is immutable, so it gives a copy
    assert (twin.numpy().tolist(), tensor.numpy().tolist()) == ((-X).tolist(), X.tolist())


def test_values_reach_a_session_on_another_device(stand_in):
    x, y = value_of(X, "cuda", 1), value_of(0 * X, "cuda", 1)
    for name in (CUDA, CPU):
        session = ort.InferenceSession(NEGATE, providers=[name])
        (binding := session.io_binding()).bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
        y.update_inplace(0 * X)
        session.run_with_iobinding(binding)
        assert y.numpy().tolist() == (-X).tolist()


def test_an_empty_input_is_not_read(card):
    """optimum binds the address of a tensor on the host for it."""
    session = ort.InferenceSession(NEGATE, providers=[CUDA])
    (binding := session.io_binding()).bind_input("x", "cuda", 0, np.float32, (0, 2), X.ctypes.data)
    binding.bind_output("y", "cuda", 0, np.float32, (0, 2), 0)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].shape == (0, 2)


@pytest.mark.parametrize("provider", ["opencl"], indirect=True)
def test_only_cuda_takes_foreign_addresses(provider):
    binding, value = ort.InferenceSession(NEGATE).io_binding(), value_of(X, "webgpu")
    for shape, address in ((X.shape, X.ctypes.data), ((30, 2), value.data_ptr())):
        with pytest.raises(RuntimeError, match="not the handle"):
            binding.bind_input("x", "webgpu", 0, np.float32, shape, address)


def test_pytorch_tensors():
    if not (gpus.has_cuda_gpu() and (torch := pytest.importorskip("torch")).cuda.is_available()):
        pytest.skip("PyTorch has no CUDA GPU")
    session, x = ort.InferenceSession(NEGATE, providers=[CUDA]), torch.from_numpy(X).cuda() * 2
    binding, y = session.io_binding(), torch.empty_like(x)
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    session.run_with_iobinding(binding)
    assert y.tolist() == (-2 * X).tolist()
    assert torch.from_dlpack(ort.OrtValue.from_dlpack(y)).data_ptr() == y.data_ptr()


def test_the_onnx_backend(stand_in):
    negate = onnx.load_from_string(NEGATE)
    assert [onnx_backend.supports_device(x) for x in ("CUDA", "CUDA:1", "CUDA:2", "CPU:1")] == [
        True,
        True,
        False,
        False,
    ]
    prepared = onnx_backend.prepare(negate, "CUDA:1")
    assert (prepared._engine.device, prepared.run([X]).y.tolist()) == ("cuda:1", (-X).tolist())
    assert onnx_backend.run_node(negate.graph.node[0], [X], "CUDA").y.tolist() == (-X).tolist()
    with pytest.raises(chervil.DeviceError, match="'CPU', 'CUDA:0', 'CUDA:1'"):
        onnx_backend.prepare(negate, "CUDA:2")
