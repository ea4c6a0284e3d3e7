"""Kernels give NumPy's or a C++ compiler's answers, on every device."""

import ctypes
import functools
import re
from dataclasses import replace

import gpus
import numpy as np
import pytest
from cuda_kernels.cases import LANGUAGE, TOGETHER, TWELVE, file_of, graph_of, kernel_named
from gpu.samples import SAMPLES, feeds
from gpu.test_checkers import ERRORS
from kernel_harness import Compiled, assert_close

import chervil
from benchmarks.browser import open_page
from chervil.devices.gpu.printer import has_faults
from chervil.ir import dims, plan
from chervil.ir.evaluate import evaluate
from chervil.lower import lower

NAMES = [*TWELVE, *TOGETHER, *LANGUAGE]
pytestmark = pytest.mark.filterwarnings("error:.*does not run wholly")


@pytest.mark.parametrize("name", NAMES)
def test_on_the_cpu(case_named, name):
    case_named(name).check(kernel_named(name), "cpu")


@pytest.mark.parametrize("name", ["transpose", "old_reduction"])
def test_blocks_keep_to_their_scratch_memory(case_named, name):
    graph, arrays = graph_of(name)
    (wanted,), compiled = case_named(name).expected.values(), Compiled(graph)
    for side in (0, 1):
        (got,) = compiled.run_fenced(arrays, side, threads=3)
        assert_close(got, np.asarray(wanted).astype(got.dtype))


@gpus.rotate
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(case_named, gpu, name):
    case_named(name).check(kernel_named(name), gpu)


def test_chromium_accepts_the_shaders(tool):
    gpu = gpus.gpu_for("browser")
    lowered = [lower(graph_of(name)[0], gpu.target) for name in NAMES]
    assert not any(x.plan.fallbacks for x in lowered)
    shaders = [gpu.render(kernel) for x in lowered for kernel in x.kernels if has_faults(kernel)]
    planted = next(x for x in shaders if "UniformLoad" in x).replace("workgroupUniformLoad(&", "(")
    with open_page(tool("chromium")) as page:
        *errors, last = page.call(ERRORS, [*shaders, planted])
    assert errors == [""] * len(NAMES) and "uniform control flow" in last


def compiled_by_nvrtc(file, names, capability):
    """A cubin, and the kernels' names in it."""
    from cuda.bindings import nvrtc

    program = nvrtc.nvrtcCreateProgram(file.read_bytes(), file.name.encode(), 0, [], [])[1]
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    options = [b"--std=c++17", b"--device-as-default-execution-space", f"--gpu-architecture=sm_{capability}".encode()]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    assert not status, log.decode()
    nvrtc.nvrtcGetCUBIN(program, image := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
    return bytes(image), [bytes(nvrtc.nvrtcGetLoweredName(program, name.encode())[1]) for name in names]


@pytest.mark.parametrize("names", [TWELVE, TOGETHER, LANGUAGE], ids=["twelve", "together", "language"])
def test_nvrtc_accepts_the_source(names):
    gpus.need_cuda_stand_in()
    image, symbols = compiled_by_nvrtc(file_of(next(iter(names))), names, 90)
    assert len(set(symbols)) == len(names) and all(b".text." + symbol in image for symbol in symbols)


@pytest.mark.gpu
@pytest.mark.parametrize("names", [TWELVE, TOGETHER, LANGUAGE], ids=["twelve", "together", "language"])
def test_a_gpu_gives_the_same_for_the_original(case_named, names):
    if not gpus.has_cuda_gpu():
        pytest.skip("there is no CUDA GPU")
    driver = gpus.driver_for("cuda")
    image, symbols = compiled_by_nvrtc(file_of(next(iter(names))), names, driver._gpu.capability)
    for name, symbol in zip(names, symbols):
        case = case_named(name)
        ((position, _),) = case.expected.items()
        given = [chervil.tensor(x, "cuda") if isinstance(x, np.ndarray) else x for x in case.arguments]
        values = [x._view.storage.block.handle.address if isinstance(x, chervil.Tensor) else x for x in given]
        types = [{int: ctypes.c_int, float: ctypes.c_float}.get(type(x), ctypes.c_void_p) for x in given]
        grid, block = ((*sizes, 1, 1)[:3] for sizes in (case.grid, case.block))
        with driver:
            module = driver._call("cuModuleLoadData", image)
            function, arguments = driver._call("cuModuleGetFunction", module, symbol), (tuple(values), tuple(types))
            stream = driver._stream.handle
            driver._call("cuLaunchKernel", function, *grid, *block, case.shared_bytes, stream, arguments, 0)
            driver._call("cuStreamSynchronize", stream)
            driver._call("cuModuleUnload", module)
        for device in ("cuda", "cpu"):
            own = [x.copy() if isinstance(x, np.ndarray) else x for x in case.arguments]
            kernel_named(name).launch(case.grid, case.block, *own, shared_bytes=case.shared_bytes, device=device)
            assert_close(own[position], given[position].numpy())


# In place of the renderer's functions of inline PTX, which the reader refuses.
WITH_PTX = re.compile(r"^__device__ .*\n(  .*\n)*?  asm.*\n(  .*\n)*}\n", re.MULTILINE)
WITHOUT_PTX = """#include <cuda_fp16.h>
__device__ float widen_float16(unsigned short x) { return __half2float(__ushort_as_half(x)); }
__device__ unsigned short narrow_float16(float x) { return __half_as_ushort(__float2half_rn(x)); }
__device__ int dot_uint8(int a, int b, int c) {
    for (int n = 0; n < 32; n += 8) c += (a >> n & 255) * (signed char)(b >> n);
    return c;
}
"""


parsed = functools.cache(chervil.cuda_kernel)


def run_plan_from_source(graph, inputs):
    """Lowers a graph for a CUDA GPU, and launches the CUDA that it prints on the CPU."""
    gpu = gpus.gpu_for("cuda")
    lowered = lower(graph, replace(gpu.target, tensor_cores=None))
    table, kernels = lowered.plan, {x.name: x for x in lowered.kernels}
    sizes = {n: size for port, x in zip(table.inputs, inputs) for n, size in zip(port.type.shape, x.shape)}
    memory = {n: table.constants[x.place] for n, x in enumerate(table.buffers) if x.kind == "constant"}
    memory |= {port.buffer: x for port, x in zip(table.inputs, inputs)}
    nbytes = {n: x.nbytes for n, x in enumerate(table.buffers) if x.kind == "arena"}
    nbytes |= {port.buffer: port.type.size * port.type.dtype.itemsize for port in table.outputs}
    memory = {n: x.reshape(-1).view(np.uint8) for n, x in memory.items()}
    memory |= {n: np.full(-(-dims.evaluate(size, sizes) // 8) * 8, 0xFF, np.uint8) for n, size in nbytes.items()}
    for step in table.steps:
        assert isinstance(step, plan.Launch)
        kernel, tasks = kernels[step.kernel], dims.evaluate(step.tasks, sizes)
        given = [memory[n].view(x.dtype) for n, x in zip(step.buffers, kernel.buffers)]
        given += [np.zeros(8, np.int32)] * has_faults(kernel)
        words = [tasks, 0, *(dims.evaluate(size, sizes) for size in step.sizes)]
        source = WITHOUT_PTX + WITH_PTX.sub("", gpu.render(kernel))
        parsed(source, kernel.name).launch(tasks, kernel.workgroup_size, *given, *words)
    shapes = ([dims.evaluate(size, sizes) for size in port.type.shape] for port in table.outputs)
    return [np.ndarray(shape, port.type.dtype, memory[port.buffer]) for port, shape in zip(table.outputs, shapes)]


@pytest.mark.parametrize("name", SAMPLES)
def test_our_own_cuda_reads_back(name):
    graph = SAMPLES[name][0]
    for inputs in feeds(name):
        for got, wanted in zip(run_plan_from_source(graph, inputs), evaluate(graph, inputs), strict=True):
            assert_close(got, wanted, 1e-4)


def test_a_translation_reads_back():
    graph, arrays = graph_of("softmax")
    assert_close(run_plan_from_source(graph, arrays)[0], TWELVE["softmax"].expected[1])
