"""Optional features: float16 conversions, subgroup shuffles and 8-bit dot products, and the tests that guard them."""

import base64
import json
import re
import subprocess
import warnings
import zlib
from dataclasses import replace

import gpus
import numpy as np
import pytest
from gpu.samples import SAMPLES, conv, feeds
from kernel_harness import OnGpu, assert_close, check, graph_of, on_each, weights

import chervil
from chervil.deploy.web import BACKENDS
from chervil.devices.gpu import discovery
from chervil.devices.opencl import features as opencl
from chervil.devices.webgpu import features as webgpu
from chervil.errors import DeviceError
from chervil.ir import build, composites, kernel
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.ir.target.matrix import DOT_INT8
from chervil.lower import lower

pytestmark = pytest.mark.gpu
M = Symbol("m")
DISCRETE = ("webgpu-discrete", "browser", "opencl-discrete", "cuda")
on_discrete = pytest.mark.parametrize("on", DISCRETE)
OPTIONAL_WGSL = re.compile(r"enable |subgroup|dot4|2x16float\(")
# As the specification of cl_khr_integer_dot_product defines it.
DOT_PRODUCT = """
int sum_of(int4 x) { return x.s0 + x.s1 + x.s2 + x.s3; }
#define dot_4x8packed_ss_int(a, b) sum_of(convert_int4(as_char4(a)) * convert_int4(as_char4(b)))
"""


def count(kind, lowered):
    return sum(isinstance(x, kind) for each in lowered.kernels for x in kernel.walk(each.body))


def reopened(kind, monkeypatch):
    gpus.driver_for(kind)
    monkeypatch.setattr(discovery, "_drivers", {})
    return discovery.open_driver(kind)


@gpus.rotate
@pytest.mark.parametrize("on", ["webgpu", "browser", "opencl", "cuda"])
@pytest.mark.parametrize("width", [16, 3])
def test_every_float16_and_every_tie(on, width):
    """In whole vectors and one by one: as a store, as a load, and in registers."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = np.append((exact[1:] + exact[:-1]) / 2, np.float32([65520, -65520, 1e-45, 1e38]))
        floats = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        floats, halves = (np.resize(x, (len(x) // width + 1, width + 1)) for x in (floats, halves))
        floats[:, 1:], halves[:, 1:] = (np.resize(x.ravel(), (len(x), width)) for x in (floats, halves))
        rounded = floats[:, 1:].astype(np.float16)
    x, y = (build.parameter("", array.dtype, array.shape) for array in (floats, halves))
    a, b, c = (build.slice_axis(value, 1, 1, width) for value in (x, x, y))
    results = build.cast(a, np.float16), build.cast(build.cast(b, np.float16), np.float32), build.cast(c, np.float32)
    got = OnGpu(Graph((x, y), results), on).run([floats, halves])
    for result, wanted in zip(got, (rounded, rounded, halves[:, 1:])):
        np.testing.assert_array_equal(result, wanted)
        np.testing.assert_array_equal(np.signbit(result)[wanted == 0], np.signbit(wanted)[wanted == 0])


def test_with_shader_f16_a_single_store_needs_no_atomics():
    gpu = gpus.gpu_for("webgpu")
    if not gpu.target.packs_float16:
        gpus.lacking("the device does not convert float16 as IEEE 754 says")
    (narrowing,) = lower(graph_of(lambda x: build.cast(x, np.float16), (7,)), gpu.target).kernels
    assert "array<f16>" in gpu.render(narrowing) and "atomic" not in gpu.render(narrowing)


@gpus.rotate
@on_discrete
@pytest.mark.parametrize("length", [197, 768, 4100, Symbol("n", 0, 300)])
def test_rows_in_registers_and_beyond(on, length):
    def results(x):
        rows = composites.Normalize(1, 1e-5), composites.Softmax(1)
        return *(build.apply(op, x) for op in rows), build.reduce("max", x, [1])

    sizes = [{}] if isinstance(length, int) else [{length: n} for n in (0, 1, 130, 300)]
    check(results, (5, length), on=on, sizes=sizes)


@pytest.mark.parametrize(("subgroup", "length", "barriers"), [(32, 768, 0), (32, 4096, 2), (8, 768, 2), (0, 768, 4)])
def test_a_norm_reads_its_row_once_and_shuffles_save_barriers(subgroup, length, barriers):
    target = replace(BACKENDS["webgpu"].target, subgroup_size=subgroup)
    lowered = lower(graph_of(lambda x: build.apply(composites.Normalize(1, 1e-5), x), (8, length)), target)
    (norm,) = lowered.kernels
    loads = [x for x in kernel.walk(norm.body) if isinstance(x, kernel.Load) and x.access.memory in norm.buffers]
    threads = lowered.plan.launches[0].tasks * norm.workgroup_size
    assert sum(x.result.lanes for x in loads) * threads == 8 * length and not count(kernel.For, lowered)
    assert count(kernel.Barrier, lowered) == barriers


@gpus.rotate
@on_discrete
@pytest.mark.parametrize(
    ("k", "n", "dtype"),
    [(1024, 136, np.float32), (528, 64, np.float16), (75, 7, np.float32), (2, 1, np.float16), (96, 20, np.int64)],
)
def test_one_row_times_dense_weights(on, k, n, dtype):
    w = weights(k, n, dtype=dtype)
    compiled = check(lambda x, y: build.add(build.matmul(x, w), y), (1, k), (1, n), dtype=dtype, on=on)
    (launch,) = compiled.lowered.kernels
    assert k < 500 or launch.workgroup_size >= 128  # K is split


def extremes(shape, dtype, seed):
    info = np.iinfo(dtype)
    wide = np.random.default_rng(seed).integers(2 * info.min - info.max, 2 * info.max - info.min, shape)
    return wide.clip(info.min, info.max).astype(dtype)


def integer_layers(dtype):
    """With a zero point that arrives at run time, and channels that fill no word. Also its inputs."""
    x, zero = build.parameter("x", dtype, (1, M, 5, 14)), build.parameter("zero", dtype, ())
    a = build.sub(build.cast(x, np.int32), build.cast(zero, np.int32))
    shapes = (14, 36), (70, 8), (12, 7, 3, 3)
    w, tall, filters = (build.cast(build.constant(extremes(shape, np.int8, 1)), np.int32) for shape in shapes)
    results = build.matmul(a, w), build.matmul(build.reshape(a, (M, 70)), tall), conv(a, filters, 1, 2)
    inputs = [[extremes((1, m, 5, 14), dtype, m), np.array(z).astype(dtype)] for m, z in ((1, 131), (40, 7))]
    return Graph((x, zero), results), inputs


@on_each()
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_dot_products_are_exact(on, dtype):
    graph, inputs = integer_layers(dtype)
    compiled = OnGpu(graph, on)
    for each in inputs:
        compiled.check(each)
    labels = {label.split()[0] for label in compiled.labels}
    assert ({"matmul_int8", "conv_int8"} <= labels) == bool(compiled.gpu.target.dot_instructions)


def opencl_with(definitions, extension, monkeypatch):
    """A driver whose compiler gets these definitions in place of an extension."""
    driver = reopened("opencl", monkeypatch)
    build_programs = driver._build
    driver._build = lambda shaders: build_programs(
        [replace(shaders[0], code=definitions + shaders[0].code), *shaders[1:]]
    )
    driver.target = replace(driver.target, dot_instructions=(), subgroup_size=0)
    driver._programs.clear()
    driver.target = opencl.tested_target(driver, [extension], 0)
    return driver


def test_opencl_s_dot_product_by_its_definition(monkeypatch):
    driver = opencl_with(DOT_PRODUCT, "cl_khr_integer_dot_product", monkeypatch)
    compiled = OnGpu(SAMPLES["narrow layers"][0], "opencl")
    compiled.check(feeds("narrow layers")[0])
    assert sum("dot_4x8packed" in driver.render(x) for x in compiled.lowered.kernels) == 2


@pytest.mark.parametrize(
    ("definitions", "extension"),
    [
        (DOT_PRODUCT.replace("as_char4", "as_uchar4"), "cl_khr_integer_dot_product"),
        ("#error\n", "cl_khr_integer_dot_product"),
        ("#define sub_group_shuffle_xor(x, distance) (x)\n", "cl_khr_subgroup_shuffle"),
    ],
)
def test_a_faulty_opencl_extension_is_left_unused(definitions, extension, monkeypatch):
    with pytest.warns(RuntimeWarning, match="failed a known-answer test"):
        target = opencl_with(definitions, extension, monkeypatch).target
    assert not target.dot_instructions and not target.subgroup_size


def test_clang_accepts_opencl_s_extensions(tool):
    gpu = gpus.gpu_for("opencl-discrete")
    target = replace(gpu.target, subgroup_size=8, dot_instructions=(DOT_INT8,))
    graphs = SAMPLES["narrow layers"][0], SAMPLES["whole rows"][0]
    code = "\n".join(gpu.render(x) for graph in graphs for x in lower(graph, target).kernels)
    assert all(name in code for name in ("sub_group_shuffle_xor", "dot_4x8packed", "vstore_half"))
    command = [tool("clang-15"), "-fsyntax-only", "-xcl", "-cl-std=CL3.0", "-target", "spir64", "-"]
    result = subprocess.run(command, input=code, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:2000]


@pytest.mark.parametrize(
    ("name", "fault", "field", "warns"),
    [
        ("SHUFFLE", "subgroupShuffleXor({}, {}u ^ 3u)", "subgroup_size", True),
        ("DOT", "i32(dot4U8Packed(u32({}), u32({}))) + {}", "dot_instructions", True),
        ("DOT", "missing({}, {}, {})", "dot_instructions", True),
        # Rounding toward zero, and the loss of subnormal numbers, which WGSL allows.
        (
            "PACK_FLOAT16",
            "i32(pack2x16float(bitcast<vec2f>(bitcast<vec2u>(vec2f({}, {})) & vec2u(0xffffe000u))))",
            "packs_float16",
            False,
        ),
        ("WIDEN_FLOAT16", "select(unpack2x16float({0}).x, 0.0, (({0}) & 0x7c00u) == 0u)", "packs_float16", False),
    ],
)
def test_a_faulty_webgpu_feature_is_left_unused(name, fault, field, warns, monkeypatch):
    if not getattr(gpus.driver_for("webgpu").target, field):
        gpus.lacking(f"the device has no {field}")
    monkeypatch.setattr(webgpu, name, fault)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not getattr(reopened("webgpu", monkeypatch).target, field)
    assert ["failed a known-answer test" in str(x.message) for x in caught] == [True] * warns
    sample = "whole rows" if name == "SHUFFLE" else "narrow layers"
    OnGpu(SAMPLES[sample][0], "webgpu-discrete").check(feeds(sample)[0])


def test_neither_a_saved_engine_nor_the_cache_serves_a_device_with_fewer_features(tmp_path, monkeypatch):
    driver, graph, x = gpus.driver_for("webgpu"), SAMPLES["narrow layers"][0], feeds("narrow layers")[0]
    chervil.compile(graph, "webgpu", cache_dir=tmp_path / "cache").save(path := tmp_path / "model.chv")
    monkeypatch.setattr(driver, "target", replace(driver.target, packs_float16=False, dot_instructions=()))
    with pytest.raises(DeviceError, match="was compiled for"):
        chervil.load(path, compile=False)
    loaded, programs = [], driver.programs
    monkeypatch.setattr(driver, "programs", lambda shaders: loaded.extend(shaders) or programs(shaders))
    for engine in (chervil.load(path), chervil.compile(graph, "webgpu", cache_dir=tmp_path / "cache")):
        for got, wanted in zip(engine.run({"x0": x[0]}).values(), evaluate(graph, x)):
            assert_close(got, wanted)
    assert loaded and not any(OPTIONAL_WGSL.search(shader.code) for shader in loaded)


def test_a_web_export_needs_no_optional_feature():
    backend, graphs = BACKENDS["webgpu"], [SAMPLES[name][0] for name in ("narrow layers", "whole rows", "quantized")]
    table = backend.compile([x for graph in graphs for x in lower(graph, backend.target).kernels]).table
    shaders = json.loads(zlib.decompress(base64.b64decode(table)))
    assert shaders and not any(OPTIONAL_WGSL.search(x["code"]) for x in shaders)
