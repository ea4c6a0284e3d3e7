"""NVRTC compiles the kernels for each generation of GPU, without spills and within its shared memory."""

import re

import gpus
import pytest
from gpu.samples import SAMPLES
from selection import exhaustive
from tensor_cores.support import constant, exact, graph_in

from chervil.ir import build, ops
from chervil.ir.composites import Attention, Dequantize
from chervil.ir.dims import Symbol
from chervil.ir.target import Numerics
from chervil.lower import lower

gpus.need_cuda_stand_in()
from cuda_stand_in import SHARED_KIB  # noqa: E402

from chervil.devices.cuda import versions  # noqa: E402
from chervil.devices.cuda.compiler import compile_source  # noqa: E402
from chervil.devices.cuda.render import render  # noqa: E402
from chervil.devices.cuda.target import target_for  # noqa: E402

CAPABILITIES = (75, 80, 89, 90, 120)
BATCH = Symbol("batch")


def convolution(dtype, channels, size=14):
    def layer(x, residual):
        conv = ops.Conv(ops.Window((1, 1), (1, 1), ((1, 1), (1, 1))), 1, channels_last=True)
        y = build.apply(conv, build.sub(x, 3) if "int" in dtype else x, constant(channels, channels, 3, 3, dtype=dtype))
        return build.cast(
            build.maximum(build.add(y, residual), 0), residual.node.inputs[0].dtype if residual.node.inputs else y.dtype
        )

    return graph_in(dtype, layer, *[(BATCH, size, size, channels)] * 2)


def matmul(dtype, weights):
    return graph_in(
        dtype, lambda x: build.elementwise("gelu", build.matmul(x, constant(1024, 2048, dtype=weights))), (8200, 1024)
    )


def attention(dtype, head, width, bias=()):
    op, length = Attention(0.1, groups=2, causal=True), Symbol("length", 2)
    shapes = [(4, length, head), (2, length, head), (2, length, width), *bias]
    return graph_in(dtype, lambda *x: build.apply(op, *x), *shapes)


def dequantizing():
    blocks = build.constant(exact((2048, 512), "uint8")), *[build.constant(exact((2048, 32), "float16"))] * 2
    weights = build.transpose(build.apply(Dequantize(4, 32), *blocks), (1, 0))
    return graph_in("float32", lambda x: build.matmul(x, weights), (BATCH, 1024))


LAYERS = {
    "float16 convolution": lambda: convolution("float16", 256),
    "float16 matmul": lambda: matmul("float16", "float16"),
    "int8 convolution": lambda: convolution("uint8", 256),
    "float16 attention": lambda: attention("float16", 128, 128),
    "float16 attention with a bias": lambda: attention(
        "float16", 64, 64, [(1, Symbol("length", 2), Symbol("length", 2))]
    ),
    "narrow convolution": lambda: convolution("float16", 24, 56),
    "widest attention": lambda: attention("float16", 256, 160),
    "bfloat16 convolution": lambda: convolution("bfloat16", 136),
    "bfloat16 attention": lambda: attention("bfloat16", 80, 80),
    "TF32 convolution": lambda: convolution("float32", 256),
    "TF32 matmul of float16 weights": lambda: matmul("float32", "float16"),
    "TF32 matmul of 4-bit weights": dequantizing,
    "TF32 convolution of three products": lambda: convolution("float32", 256),
    "TF32 attention of three products": lambda: attention("float32", 64, 64),
    "TF32 attention": lambda: attention("float32", 128, 128),
}


def assert_fits(kernel, capability):
    """Gives its PTX."""
    uncached = ["--no-cache"] * (versions.nvrtc_version() >= (12, 9))  # from NVRTC's own cache there is no report
    result = compile_source(render(kernel), capability, ("--ptxas-options=-v", *uncached))
    registers, spilled = (int(re.search(x, result.log)[1]) for x in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    assert not result.is_ptx and kernel.shared_bytes <= SHARED_KIB[capability] << 10
    assert (spilled, registers * kernel.workgroup_size <= 1 << 16) == (0, True), kernel.name
    return result.ptx


def cases():
    """By default each layer is compiled for one generation, in turn."""
    for row, name in enumerate(LAYERS):
        fitting = (80, 90) if "three" in name else CAPABILITIES[name.startswith(("TF32", "bfloat16")) :]
        yield from ((name, x) if x == fitting[row % len(fitting)] else exhaustive(name, x) for x in fitting)


@pytest.mark.parametrize(("layer", "on"), list(cases()))
def test_kernels_fit_the_registers_and_the_shared_memory(layer, on):
    target = target_for("", on, 108, SHARED_KIB[on] << 10)
    lowered = lower(LAYERS[layer](), target.with_numerics(Numerics("exact" if "three" in layer else "tf32")))
    assert "mma.sync" in "".join(assert_fits(kernel, on) for kernel in lowered.kernels)


@pytest.mark.rotate(*CAPABILITIES)
@pytest.mark.parametrize("on", CAPABILITIES)
@pytest.mark.parametrize("sample", SAMPLES)
def test_the_plain_kernels_compile_too(sample, on):
    kernels = lower(SAMPLES[sample][0], target_for("", on, 108, SHARED_KIB[on] << 10)).kernels
    assert kernels
    for kernel in kernels:
        assert_fits(kernel, on)


def test_turing_chips_without_tensor_cores_take_the_plain_kernels():
    names = ["Tesla T4", "GeForce RTX 2060", "Quadro RTX 4000", "GeForce GTX 1660 Ti", "Quadro T1000", "GeForce MX450"]
    assert [bool(target_for(f"{x}, sm_75", 75, 40, 1 << 16).tensor_cores) for x in names] == [True] * 3 + [False] * 3
