"""OpenCL's extensions: how OpenCL C spells them, and which of them a device gets right."""

from collections.abc import Container
from dataclasses import replace

from chervil.devices.gpu import feature_tests
from chervil.devices.gpu.driver import Driver, Shader
from chervil.ir.target.gpu import GpuTarget
from chervil.ir.target.matrix import DOT_INT8

SHUFFLE = "sub_group_shuffle_xor({value}, {distance}u)"
DOT = "as_int(as_uint(dot_4x8packed_ss_int(as_uint({}), as_uint({}))) + as_uint({}))"


def shuffles(code: str) -> bool:
    return "sub_group_shuffle_xor(" in code


def uses_extensions(code: str) -> bool:
    return shuffles(code) or "dot_4x8packed_" in code


def tested_target(driver: Driver, extensions: Container[str], vendor: int) -> GpuTarget:
    target, size = driver.target, feature_tests.min_subgroup_size(vendor)
    threads = target.tuning.workgroup_size
    test = _test("dots", f"x = {DOT.format('x', 'given[i ^ 1]', 'i')};", threads)
    if "cl_khr_integer_dot_product" in extensions and feature_tests.multiplies_bytes(driver, test):
        target = replace(target, dot_instructions=(DOT_INT8,))
    steps = (f"x = {2 * d + 1} * x + {SHUFFLE.format(value='x', distance=d)};" for d in feature_tests.distances(size))
    test = _test("shuffles", "".join(steps), threads)
    if "cl_khr_subgroup_shuffle" in extensions and size <= threads and feature_tests.shuffles(driver, test, size):
        target = replace(target, subgroup_size=size)
    return target


def _test(name: str, body: str, threads: int) -> Shader:
    code = f"""__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))
void {name}(__global const uint* given, __global uint* out, int tasks, int first_site) {{
  const uint i = get_global_id(0);
  uint x = given[i];
  {body}
  out[i] = x;
}}"""
    return Shader(name, code, threads, (False, True), 2)
