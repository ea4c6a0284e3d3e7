"""WebGPU's optional features: how WGSL spells them, and which of them a device gets right."""

from collections.abc import Container
from dataclasses import replace

from chervil.devices.gpu import feature_tests
from chervil.devices.gpu.driver import Driver, Shader
from chervil.ir.target.gpu import GpuTarget
from chervil.ir.target.matrix import DOT_INT8

WANTED = ("shader-f16", "subgroup")

# pack2x16float alone rounds toward zero on some GPUs.
PACK_FLOAT16 = "i32(pack2x16float(vec2f(vec2h(vec2f({}, {})))))"
WIDEN_FLOAT16 = "unpack2x16float({}).x"
DOT = "dot4I8Packed(u32({}), u32({})) + {}"
SHUFFLE = "subgroupShuffleXor({}, {}u)"


def tested_target(driver: Driver, features: Container[str], vendor: int) -> GpuTarget:
    target = driver.target
    # WGSL allows either direction of rounding, and the loss of subnormals, infinities and NaN. So this never warns.
    if "shader-f16" in features and feature_tests.converts_float16(driver, _float16_test()):
        target = replace(target, packs_float16=True)
    dot = DOT.format("given[i]", "given[i ^ 1u]", "i32(i)")
    if feature_tests.multiplies_bytes(driver, _test("dots", ["i32"], f"out0[i] = {dot};")):
        target = replace(target, dot_instructions=(DOT_INT8,))
    size = feature_tests.min_subgroup_size(vendor)
    if "subgroup" in features and feature_tests.shuffles(driver, _shuffle_test(size, target), size):
        target = replace(target, subgroup_size=size)
    return target


def _float16_test() -> Shader:
    x, y = (f"bitcast<f32>(given[{i}])" for i in ("i", "i ^ 1u"))
    results = f"f16({x})", PACK_FLOAT16.format(x, y), WIDEN_FLOAT16.format("given[i] & 0xffffu")
    test = _test("float16", ["f16", "i32", "f32"], "".join(f"out{n}[i] = {x};" for n, x in enumerate(results)))
    return replace(test, code=f"enable f16;\n{test.code}")


def _shuffle_test(size: int, target: GpuTarget) -> Shader:
    steps = "".join(f"x = {2 * d + 1}u * x + {SHUFFLE.format('x', d)};" for d in feature_tests.distances(size))
    return _test("shuffles", ["u32"], f"var x = given[i]; {steps} out0[i] = x;", target.tuning.workgroup_size)


def _test(name: str, outputs: list[str], body: str, threads: int = 64) -> Shader:
    buffers = ["read> given: array<u32>", *(f"read_write> out{n}: array<{x}>" for n, x in enumerate(outputs))]
    code = "".join(f"@group(0) @binding({n + 1}) var<storage, {x};\n" for n, x in enumerate(buffers))
    code += f"""@compute @workgroup_size({threads})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {{
  let i = group.x * {threads}u + thread;
  {body}
}}"""
    return Shader(name, code, threads, [False] + [True] * len(outputs), 2)
