"""The CUDA device without a GPU: the real NVRTC, renderer and launcher, over a stand-in for the driver."""

import base64
import ctypes
import dataclasses
import gc
import inspect
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import gpus
import ml_dtypes
import numpy as np
import pytest
from kernel_harness import assert_close, graph_of, inputs_for, noise

import chervil
from benchmarks import networks
from chervil.devices import resolve
from chervil.devices.executable import RunContext
from chervil.devices.gpu import Gpu, discovery
from chervil.devices.gpu.driver import Adapter, DeviceArray, OutOfMemory, Shader
from chervil.errors import DeviceError
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.lower import lower

pytestmark = pytest.mark.gpu
if sys.platform != "linux":
    gpus.need_cuda_stand_in()
try:
    import cuda_stand_in
    from cuda.bindings import driver as real
    from cuda_stand_in import VERSION, Misuse, StandIn, open_on

    from chervil.devices import dlpack
    from chervil.devices.cuda import compiler, versions
    from chervil.devices.cuda.driver import adapters
except ImportError:
    gpus.need_cuda_stand_in()
    raise

EXTRA, MIN_DRIVER = {12: ("cuda12", 525), 13: ("cuda", 580)}[versions.MAJOR]
DOUBLING = graph_of(lambda x: build.elementwise("add", x, x), (3, 8))


@pytest.fixture(autouse=True)
def _tools():
    gpus.need_cuda_stand_in()


@pytest.fixture
def driver():
    return open_on(StandIn())


@pytest.fixture
def no_gpu():
    if gpus.has_cuda_gpu():
        pytest.skip("this machine has a CUDA GPU")


def loaded(driver, graph=DOUBLING):
    gpu = Gpu(driver)
    lowered = lower(graph, gpu.target)
    return gpu.load(lowered.plan, gpu.compile(lowered.kernels))


def upload(driver, array):
    with driver:
        block = driver.allocate(array.nbytes)
        driver.write(block, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return DeviceArray(block, array.dtype, array.shape)


def queue_source(driver, body, block, workgroups=1, threads=1):
    source = f'extern "C" __global__ void __launch_bounds__({threads}) probe(int* m, int workgroups) {{\n{body}\n}}\n'
    code = base64.b64encode(compiler.compile_source(source, 86).image).decode()
    with driver:
        (program,) = driver._build([Shader("probe", code, threads, [True], 1)])
        driver.launch(program, [block], [workgroups])


def free_discarded(driver):
    with driver:
        driver.trim()


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


# What is missing


def test_no_driver_says_what_to_install(no_gpu):
    with pytest.raises(DeviceError, match=f"no CUDA driver was found.*install NVIDIA's driver, release {MIN_DRIVER}"):
        chervil.compile(DOUBLING, device="cuda")


def test_a_missing_extra_says_what_to_install():
    hidden = "cuda=None, wgpu=None"  # Mesa's Vulkan driver may write to stderr
    script = f"import sys, chervil.api.functions as api; sys.modules.update({hidden})"
    advice = python(f"{script}; print(api.discover_devices()[1]['cuda'])")
    assert "pip install 'chervil[cuda]'" in advice and "'cuda12'" in advice


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    monkeypatch.setattr(compiler.nvrtc, "nvrtcGetSupportedArchs", mock.Mock(side_effect=DynamicLibNotFoundError))
    with pytest.raises(DeviceError, match=rf"lacks its compiler, NVRTC.*pip install 'chervil\[{EXTRA}\]'"):
        compiler._capabilities.__wrapped__()


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"capabilities": ()}, "found no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"),
        ({"capabilities": (61, 70)}, r"sm_70.* is too old: .* needs sm_75 .*'opencl'"),
    ],
)
def test_an_unfit_machine_is_explained(machine, message):
    with pytest.raises(DeviceError, match=message):
        adapters(StandIn(**machine))


@pytest.mark.parametrize(
    ("bindings", "version", "message"),
    [
        (13, 12080, r"too old: it supports CUDA 12\.8, not 13; install .* 580 or newer, or .*'chervil\[cuda12\]'$"),
        (13, 11080, r"too old: it supports CUDA 11\.8, not 13; install .* 580 or newer$"),
        (12, 11080, r"too old: it supports CUDA 11\.8, not 12; install .* 525 or newer$"),
        (11, 13000, r"cuda-bindings are for CUDA 11, not 12 or 13; .*'chervil\[cuda\]'$"),
        (12, 12000, None),
        (12, 13020, None),
    ],
)
def test_the_bindings_decide_which_driver_is_needed(bindings, version, message, monkeypatch):
    monkeypatch.setattr(versions, "MAJOR", bindings)
    with pytest.raises(DeviceError, match=message) if message else nullcontext():
        assert len(adapters(StandIn(version=version))) == 1


@pytest.mark.parametrize(
    ("capabilities", "nvrtc", "chosen"),
    [
        ((86, 90), (versions.MAJOR, 8), "cuda"),
        ((70, 61, 90, 86), (versions.MAJOR, 8), "cuda:2"),
        ((70, 61), (versions.MAJOR, 8), "opencl"),
        ((86,), None, "opencl"),
        ((86,), (versions.MAJOR + 1, 0), "opencl"),
        ((86,), (12, 3), "opencl"),
    ],
)
def test_auto_passes_over_what_cannot_be_compiled_for(capabilities, nvrtc, chosen, monkeypatch):
    def found(kind):
        return adapters(StandIn(capabilities)) if kind == "cuda" else [Adapter(kind, kind == "webgpu", None)]

    monkeypatch.setattr(discovery, "adapters", found)
    monkeypatch.setattr(versions, "nvrtc_version", lambda: nvrtc)
    assert resolve("auto") == chosen


def test_nvrtc_has_one_version_with_or_without_its_wheel(monkeypatch):
    from_wheel = versions.nvrtc_version()
    monkeypatch.setattr(versions.metadata, "distributions", lambda name: [])
    assert versions.nvrtc_version.__wrapped__() == from_wheel[:2]


def test_a_driver_that_cannot_start_is_explained():
    api = StandIn()
    api.cuInit = lambda _: (real.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)
    with pytest.raises(DeviceError, match=r"could not start: cuInit gave CUDA_ERROR_SYSTEM_DRIVER_MISMATCH.*install"):
        adapters(api)


def test_an_old_gpu_keeps_its_number_beside_a_new_one():
    api = StandIn((70, 90))
    assert open_on(api, 1).dlpack_device == (2, 1)
    with pytest.raises(DeviceError, match="too old"):
        open_on(api, 0)


def test_the_stand_in_lasts_for_one_test(no_gpu, monkeypatch):
    gpus.driver_for("cuda")
    (x,) = inputs_for(DOUBLING)
    engine = chervil.compile(DOUBLING, device="cuda")
    assert engine.device == "cuda"
    assert_close(*engine.run({"x0": x}).values(), x + x)
    assert resolve("auto") != "cuda"
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "another (call)")
    assert "cuda" not in [x.name for x in chervil.devices()]
    with pytest.raises(DeviceError, match="no CUDA driver"):
        chervil.compile(DOUBLING, device="cuda")


# The compiler


@pytest.mark.parametrize("capability", [75, 90, 190])
def test_a_known_gpu_gets_a_cubin_and_a_newer_one_ptx(capability):
    driver, (x,) = open_on(StandIn([capability], version=VERSION + 990 * (capability == 190))), inputs_for(DOUBLING)
    (kernel,) = lower(DOUBLING, driver.target).kernels
    image = base64.b64decode(driver.compile(kernel))
    assert image.startswith(b"\x7fELF") == (capability < 190)
    assert f".target sm_{min(capability, max(compiler._capabilities()))}\n" in driver.assembly(kernel)
    assert_close(*loaded(driver).run([x], RunContext()), x + x)


def test_ptx_is_refused_for_a_driver_that_is_older_than_nvrtc(monkeypatch):
    monkeypatch.setattr(versions, "nvrtc_version", lambda: (versions.MAJOR, 7, 1))
    with pytest.raises(
        DeviceError, match=rf"only PTX .*sm_190.*install a driver that supports CUDA {versions.MAJOR}\.7$"
    ):
        loaded(open_on(StandIn([190])))


def test_the_cache_keeps_each_nvrtcs_code_apart_but_a_saved_engine_needs_none(monkeypatch, tmp_path):
    def with_nvrtc(version):
        monkeypatch.setattr(versions, "nvrtc_version", lambda: version)
        monkeypatch.setattr(discovery, "open_driver", lambda name: open_on(StandIn()))

    compilations, (x,) = [], inputs_for(DOUBLING)
    for minor in (8, 8, 9):
        with_nvrtc((versions.MAJOR, minor))
        engine = chervil.compile(DOUBLING, "cuda", cache_dir=tmp_path / "cache")
        compilations.append(engine.stats.compilations)
    assert compilations == [1, 0, 1]
    engine.save(tmp_path / "saved.chv")
    with_nvrtc(None)
    assert_close(*chervil.load(tmp_path / "saved.chv", compile=False).run({"x0": x}).values(), x + x)


def test_code_is_not_shared_between_architectures_or_drivers():
    machines = [StandIn([86]), StandIn([86]), StandIn([89]), StandIn([86], version=VERSION + 10)]
    first, *others = (Gpu(open_on(api)) for api in machines)
    assert [first.target.can_run(other.target.to_json()) for other in others] == [True, False, False]


def test_arithmetic_is_exact_and_vectors_are_whole(driver):
    def formula(x, y):
        total = build.elementwise("add", build.elementwise("mul", x, y), x)
        return build.elementwise("div", build.elementwise("sqrt", total), y)

    (kernel,) = lower(graph_of(formula, (1024,), (1024,)), driver.target).kernels
    ptx = driver.assembly(kernel)
    # An instruction that names its rounding is never fused with another.
    assert set(re.findall(r"\b(?:mul|add|fma|div|sqrt)\.[a-z.]*f32", ptx)) == {
        f"{name}.rn.f32" for name in ("mul", "add", "div", "sqrt")
    }
    assert re.search(r"ld\.global\.nc\.v4", ptx) and re.search(r"st\.global\.v4", ptx)


def test_a_kernel_that_does_not_compile_shows_the_log():
    with pytest.raises(DeviceError, match=r"(?s)NVRTC could not compile.*nonsense"):
        compiler.compile_source("__global__ void f() { nonsense; }", 86)


def test_a_warm_start_leaves_nvrtc_alone(tmp_path):
    script = """if True:
        import sys, numpy as np, chervil
        from chervil.ir import build
        from chervil.ir.graph import Graph
        from chervil.devices.cuda import driver
        from chervil.devices.gpu import discovery
        answers = {"cuDriverGetVersion": 13000, "cuDeviceGetName": b"GPU", "cuDeviceGetAttribute": 8}
        class Api:
            def __getattr__(self, name):
                return lambda *_: (0, answers.get(name, 2**32 if name == "cuDeviceTotalMem" else 1))
        discovery._adapters["cuda"] = driver.adapters(Api())
        x = build.parameter("x", np.float32, (8,))
        engine = chervil.compile(Graph((x,), (build.elementwise("neg", x),)), device="cuda", cache_dir=sys.argv[1])
        loads = discovery.open_driver("cuda").shaders_built
        print(engine.stats.compilations, loads, "cuda.bindings.nvrtc" in sys.modules)
    """
    assert [python(script, tmp_path) for _ in range(2)] == ["1 1 True\n", "0 1 False\n"]


@pytest.mark.rotate("sm75", "sm90")
@pytest.mark.parametrize("on", ["sm75", "sm90"])
@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "vit", "decoder"])
def test_the_benchmark_networks_compile_and_their_matmuls_fit_in_registers(name, on, driver):
    from chervil.passes import optimize

    model = networks.vit(layers=2) if name == "vit" else getattr(networks, name)()  # its layers share their kernels
    kernels = lower(optimize(chervil.read(model), driver.target), driver.target).kernels

    def local_bytes(source):
        # From NVRTC's own cache there would be no report.
        options = ("--ptxas-options=-v", *["--no-cache"] * (versions.nvrtc_version() >= (12, 9)))
        log = compiler.compile_source(source, int(on.removeprefix("sm")), options).log
        return int(re.search(r"(\d+) bytes stack frame", log)[1])

    def check(kernel):
        assert local_bytes(driver.render(kernel)) == 0 or kernel not in matmuls, kernel.name

    matmuls = [kernel for kernel in kernels if kernel.name.startswith(("matmul", "conv"))]
    assert matmuls
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, kernels))


# The launcher


def test_a_lost_device_stays_lost_and_says_to_restart(driver):
    executable, (x,) = loaded(driver), inputs_for(DOUBLING)
    queue_source(driver, "m[4] = 1;", upload(driver, np.zeros(4, np.int32)).block)
    for attempt in (
        lambda: executable.run([x], RunContext()),
        lambda: executable.run([x], RunContext()),
        lambda: open_on(driver.api),
    ):
        with pytest.raises(DeviceError, match=r"was lost: \w+ gave CUDA_ERROR_LAUNCH_FAILED.*restart the process$"):
            attempt()
        assert driver.api.current is None


def test_an_error_that_is_not_sticky_leaves_the_device_usable(driver):
    with pytest.raises(DeviceError, match="failed: cuModuleLoadData gave CUDA_ERROR_INVALID_IMAGE"), driver:
        driver.programs([Shader("damaged", "AAAA", 1, [], 2)])
    (x,) = inputs_for(DOUBLING)
    assert_close(*loaded(driver).run([x], RunContext()), x + x)


def test_running_out_of_memory_is_survived(driver):
    executable, (x,) = loaded(driver), inputs_for(DOUBLING)
    driver.api.free_memory = 100
    with pytest.raises(OutOfMemory), driver:
        driver.allocate(101)
    with pytest.raises(DeviceError, match="out of memory: the run needs at least 192 bytes"):
        executable.run([x], RunContext())
    driver.api.free_memory += 100
    assert_close(*executable.run([x], RunContext()), x + x)


@pytest.mark.parametrize("has_pools", [True, False])
def test_memory_and_modules_are_freed_after_the_work_that_uses_them(has_pools):
    driver = open_on(api := StandIn(has_pools=has_pools))
    queue_source(driver, "m[0] = 7;", upload(driver, np.zeros(4, np.int32)).block)
    with driver:  # which takes up what was discarded, but waits for nothing
        (module,) = api.contexts[0].modules.values()
        assert module.users == 1 and api.free_memory < api.total_memory
    free_discarded(driver)
    assert not api.contexts[0].modules and api.free_memory == api.total_memory


def test_the_caller_may_change_what_it_wrote(driver):
    for data in (np.arange(40, dtype=np.uint8), np.array([9], np.uint8)):
        wanted, array = data.copy(), upload(driver, data)
        data[:] = 0
        assert_close(np.asarray(array), wanted)


def test_threads_share_two_gpus_and_keep_their_own_context():
    api = StandIn((86, 86, 86))
    executables = [loaded(open_on(api, ordinal)) for ordinal in (0, 1)]

    def work(seed):
        api.cuCtxPushCurrent(api.cuDevicePrimaryCtxRetain(2)[1])  # as another library would
        for executable in executables * 3:
            x = noise((3, 8), seed=seed)
            assert_close(*executable.run([x], RunContext()), x + x)
            assert api.current is api.contexts[2]
        api.cuCtxPopCurrent()
        assert api.current is None

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(16)))


# DLPack. NumPy is the other side: the stand-in's memory is the host's, so only the device in a capsule must change.


def relabelled(capsule, device_type):
    dlpack.contents(capsule).tensor.device_type = device_type
    return capsule


class Producer:
    """Offers a NumPy array that lies in the stand-in's memory."""

    def __init__(self, array, versioned=True, change=lambda managed: None):
        self.array, self.versioned, self.change = array, versioned, change

    def __dlpack__(self, stream, **options):
        if options and not self.versioned:
            raise TypeError("unexpected keyword")
        self.stream, capsule = stream, relabelled(self.array.__dlpack__(**options), 2)
        self.change(dlpack.contents(capsule))
        return capsule


def foreign(driver, values):
    with driver:
        address = int(driver.api.cuMemAlloc(values.nbytes)[1])
    array = np.frombuffer((ctypes.c_char * values.nbytes).from_address(address), values.dtype).reshape(values.shape)
    array[...] = values
    return array


def consumed(capsule):
    tensor = dlpack.contents(capsule).tensor
    assert (tensor.device_type, tensor.device_id) == (2, 0)
    capsules = [relabelled(capsule, 1)]
    return np.from_dlpack(type("Offer", (), {"__dlpack__": lambda *_, **__: capsules.pop()})())


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("shape", [(), (2, 3, 5), (2, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint8, bool])
def test_an_export_shares_memory_until_its_consumer_is_done(driver, versioned, shape, dtype):
    array = upload(driver, values := noise(shape, dtype))
    address, capsule = array.block.handle.address, driver.to_dlpack(array, None, versioned)
    assert ('"dltensor_versioned"' if versioned else '"dltensor"') in repr(capsule)
    assert dlpack.contents(capsule).tensor.data == (address if values.size else None)
    view = consumed(capsule)
    del array, capsule
    free_discarded(driver)
    assert_close(view, values)
    if values.size:
        assert address in driver.api.contexts[0].memory and not view.flags.writeable
    del view
    free_discarded(driver)
    assert not driver.api.contexts[0].memory


def test_an_unused_capsule_lets_go_even_while_an_exception_is_raised(driver):
    with pytest.raises(ZeroDivisionError):
        print(driver.to_dlpack(upload(driver, noise((4,))), None, True), 1 / 0)
    free_discarded(driver)
    assert not driver.api.contexts[0].memory


@pytest.mark.parametrize("stream", [None, 1, 2, "own", -1])
def test_the_consumers_stream_waits_for_the_result(driver, stream):
    with driver:
        stream = int(driver.api.cuStreamCreate(1)[1]) if stream == "own" else stream
    (x,) = inputs_for(DOUBLING)
    executable = loaded(driver)
    (result,) = executable.run([x], RunContext(keep_on_device=[True]))
    view = consumed(driver.to_dlpack(result, stream, True))
    assert np.isnan(view).all()  # nothing has waited yet
    with driver:
        driver.api.cuStreamSynchronize(1 if stream in (None, -1) else stream)
    assert np.array_equal(view, x + x) == (stream != -1)


def test_lent_memory_outlasts_the_consumers_queued_work(driver):
    array, copy = upload(driver, values := noise((4,))), np.zeros(4, np.float32)
    view = consumed(driver.to_dlpack(array, 1, True))
    with driver:
        driver.api.cuMemcpyDtoHAsync(copy.ctypes.data, view.ctypes.data, 16, 1)
    del array, view
    free_discarded(driver)
    assert_close(copy, values)


@pytest.mark.parametrize("versioned", [False, True])
def test_an_import_is_borrowed_until_the_work_on_it_is_done(driver, versioned):
    producer, executable = Producer(foreign(driver, x := noise((3, 8))), versioned), loaded(driver)
    array, alive = driver.from_dlpack(producer), weakref.ref(producer.array)
    assert array.block.handle.address == producer.array.ctypes.data
    assert producer.stream == int(driver._stream.handle)
    memory, pending = driver.api.contexts[0].memory[array.block.handle.address], []
    weakref.finalize(producer.array, lambda: pending.append(memory.users))
    del producer
    (result,) = executable.run([array], RunContext(keep_on_device=[True]))
    assert alive() is not None and memory.users == 1
    del array
    assert_close(np.asarray(result), x + x)
    assert pending == [0]


@pytest.mark.parametrize(
    ("pick", "is_shared"),
    [
        (lambda x: x[2:], True),
        (lambda x: x[2:3:5], True),
        (lambda x: x[0, 0, ...], True),
        (lambda x: x[1:], False),
        (lambda x: x.T, False),
        (lambda x: x[::-2, 1::2], False),
        (lambda x: np.lib.stride_tricks.as_strided(x, (4, 6), (0, 4)), False),
        (lambda x: x[:0], False),
    ],
)
def test_an_import_is_copied_unless_it_is_contiguous_and_aligned(driver, pick, is_shared):
    view = pick(foreign(driver, noise((4, 6))))
    wanted, array = view.copy(), driver.from_dlpack(Producer(view))
    view[...] = 5
    assert_close(np.asarray(array), view if is_shared else wanted)
    assert array.block.handle.address % 16 == 0


def test_an_import_follows_its_byte_offset(driver):
    def shift(managed):
        managed.tensor.data, managed.tensor.byte_offset = managed.tensor.data - 64, 64

    assert_close(np.asarray(driver.from_dlpack(Producer(foreign(driver, x := noise((8,))), change=shift))), x)


@pytest.mark.parametrize(("dtype", "code"), [(ml_dtypes.bfloat16, 4), (ml_dtypes.float8_e5m2, 12)])
def test_types_that_numpy_lacks_go_there_and_back(driver, dtype, code):
    array = upload(driver, noise((5,)).astype(dtype))
    capsule = driver.to_dlpack(array, None, True)
    assert dlpack.contents(capsule).tensor.code == code
    back = driver.from_dlpack(mock.Mock(__dlpack__=lambda **_: capsule))
    assert (back.dtype, back.block.handle.address) == (array.dtype, array.block.handle.address)
    with pytest.raises(BufferError, match="unused DLPack capsule"):
        driver.from_dlpack(mock.Mock(__dlpack__=lambda **_: capsule))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: setattr(x, "major", 2), "version 2 of DLPack"),
        (lambda x: setattr(x.tensor, "device_id", 1), r"on the DLPack device \(2, 1\)"),
        (lambda x: setattr(x.tensor, "code", 5), "no element type"),
        (lambda x: setattr(x.tensor, "lanes", 2), "no element type"),
    ],
)
def test_a_refused_import_is_given_back(driver, change, message):
    producer = Producer(foreign(driver, noise((8,))), change=change)
    alive = weakref.ref(producer.array)
    with pytest.raises(BufferError, match=message):
        driver.from_dlpack(producer)
    del producer
    gc.collect()
    assert alive() is None


def test_an_export_refuses_what_it_cannot_describe(driver):
    array = upload(driver, np.zeros(4, np.uint8))
    with pytest.raises(BufferError, match="int4 cannot be shared"):
        driver.to_dlpack(dataclasses.replace(array, dtype=np.dtype(ml_dtypes.int4)), None, True)
    with pytest.raises(ValueError, match="stream must be"):
        driver.to_dlpack(array, -2, True)


# The stand-in itself


def test_the_stand_in_has_the_launchers_functions_with_the_real_signatures():
    sources = "".join(path.read_text() for path in Path(inspect.getfile(adapters)).parent.glob("*.py"))
    functions = {name: x for name, x in vars(StandIn).items() if name.startswith("cu") and callable(x)}
    assert set(functions) == set(re.findall(r"\bcu[A-Z][a-z]\w+", sources))
    for name, function in functions.items():
        binding = getattr(real, name)
        assert list(inspect.signature(function).parameters)[1:] == list(inspect.signature(binding).parameters)
        returns = re.search(r"(?s)Returns\n\s*-+\n(.*?)\n\n", binding.__doc__ + "\n\n")[1]
        assert function.results == len(re.findall(r"(?m)^\s*\w+ : ", returns)), name


def test_the_real_bindings_take_the_launchers_arguments(no_gpu):
    """They convert their arguments before they look for the driver's library."""
    api = mock.Mock(wraps=StandIn())
    driver, (x,) = open_on(api), inputs_for(DOUBLING)
    (result,) = loaded(driver).run([x], RunContext(keep_on_device=[True]))
    driver.to_dlpack(result, None, True)
    with driver:
        driver.copy(result.block, driver.allocate(64), 4, 8)
    np.asarray(result)
    both = loaded(driver, graph_of(lambda x, y: (build.add(x, x), build.mul(y, y)), x.shape, (Symbol("n"),)))
    for length in (9, 9, 9, 8):
        both.run([x, np.ones(length, np.float32)], RunContext())
    upload(driver, np.zeros(2 << 20, np.uint8))  # outgrows the pinned buffer
    code = driver.compile(kernel := lower(DOUBLING, driver.target).kernels[0])
    driver._programs.clear()
    with driver:
        driver.programs([dataclasses.replace(Shader.of(kernel, code), shared_bytes=64 << 10)])
        driver._pool._handle, pool = None, driver._pool._handle
        driver.allocate(16)
        driver._pool._handle = pool
    del result, both
    gc.collect()
    free_discarded(driver)
    with pytest.raises(DeviceError), driver:
        driver.programs([Shader("damaged", "AAAA", 1, [], 2)])
    calls = {name: arguments for name, arguments, _ in api.mock_calls}
    assert set(calls) == {name for name in vars(StandIn) if re.match("cu[A-Z]", name)}
    for name, arguments in calls.items():
        with pytest.raises(RuntimeError, match=r"libcuda\.so|driver library"):
            getattr(real, name)(*arguments)
    with pytest.raises(TypeError):
        real.cuLaunchKernel(*calls["cuLaunchKernel"][:-2], (("text",), (ctypes.c_void_p,)), 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("m[0] = 2147483647 + workgroups;", "undefined behaviour"),
        ("struct alignas(8) Pair { int x[2]; }; const Pair a = *(Pair*)(m + 1); m[0] = a.x[0];", "undefined behaviour"),
        ("if (threadIdx.x) __syncthreads();", "only some threads came to a barrier"),
        ("m[3 + threadIdx.x] = 0;", "out of bounds"),
    ],
)
def test_the_stand_in_stops_a_faulty_kernel(driver, body, message):
    queue_source(driver, body, upload(driver, np.zeros(4, np.int32)).block, threads=2)
    with pytest.raises(DeviceError, match=message):
        free_discarded(driver)


def test_the_stand_in_refuses_a_faulty_launcher(driver):
    api, array = driver.api, upload(driver, np.zeros(4, np.int32))
    assert api.cuMemAlloc(16) == (real.CUresult.CUDA_ERROR_INVALID_CONTEXT, None)
    queue_source(driver, "m[0] = 1;", array.block)
    api.cuCtxPushCurrent(driver._context)
    with pytest.raises(Misuse, match="before the work that uses it"):
        api.cuMemFree(array.block.handle.address)
    with pytest.raises(Misuse, match="not in one allocation"):
        api.cuMemcpyDtoHAsync(1, array.block.handle.address, 17, cuda_stand_in.LEGACY_STREAM)


@pytest.mark.parametrize("order", [None, "event", "host"])
@pytest.mark.parametrize(
    ("first", "second"),
    [(None, "read"), ("write", "read"), ("write", "write"), ("read", "write"), ("read", "free"), ("read", "read")],
)
def test_the_stand_in_finds_races_between_streams(driver, first, second, order):
    api, host = driver.api, np.zeros(16, np.uint8)
    accesses = {
        "read": lambda stream: api.cuMemcpyDtoHAsync(host.ctypes.data, address, 16, stream),
        "write": lambda stream: api.cuMemcpyHtoDAsync(address, host.ctypes.data, 16, stream),
        "free": lambda stream: api.cuMemFreeAsync(address, stream),
    }
    api.cuCtxPushCurrent(driver._context)
    (_, a), (_, b), (_, event) = api.cuStreamCreate(1), api.cuStreamCreate(1), api.cuEventCreate(0)
    _, address = api.cuMemAllocFromPoolAsync(16, driver._pool._handle, a)
    if first:
        api.cuStreamSynchronize(a)
        accesses[first](a)
    if order == "event":
        api.cuEventRecord(event, a)
        api.cuStreamWaitEvent(b, event, 0)
    elif order == "host":
        api.cuStreamSynchronize(a)
    with nullcontext() if order or first == second == "read" else pytest.raises(Misuse, match="a race"):
        assert accesses[second](b) == (real.CUresult.CUDA_SUCCESS,)


def test_the_stand_in_refuses_pinned_memory_that_is_reused_too_early(driver):
    api, stream = driver.api, cuda_stand_in.LEGACY_STREAM
    api.cuCtxPushCurrent(driver._context)
    (_, pinned), (_, address) = api.cuMemHostAlloc(16, 0), api.cuMemAlloc(16)
    api.cuMemcpyHtoDAsync(address, pinned, 16, stream)
    with pytest.raises(Misuse, match="freed before its copy ran"):
        api.cuMemFreeHost(pinned)
    ctypes.memset(pinned, 0, 1)
    with pytest.raises(Misuse, match="changed before its copy ran"):
        api.cuStreamSynchronize(stream)
