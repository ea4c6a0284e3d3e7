"""Generated code under other people's checkers: oclgrind for races and stray accesses, Chromium for WGSL's rules."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gpus
import pytest
from gpu.samples import SAMPLES

from benchmarks.browser import open_page
from chervil.devices.webgpu import driver as webgpu
from chervil.devices.webgpu.render import render
from chervil.lower import lower

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent


def oclgrind_log(tool, folder, machine, fault=""):
    log = folder / "log"
    command = [tool("oclgrind"), "--data-races", "--uniform-writes", "--check-api", "--log", log]
    command += [sys.executable, HERE / "under_oclgrind.py", machine, fault]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(HERE.parent)}, capture_output=True, text=True)
    assert result.stdout == "checked\n", result.stderr
    return log.read_text()  # it exits with 0 whatever it finds


@pytest.mark.parametrize("machine", ["opencl", "opencl-discrete"])
def test_oclgrind_finds_nothing(tool, tmp_path, machine):
    assert oclgrind_log(tool, tmp_path, machine)[:3000] == ""


@pytest.mark.parametrize(("fault", "finding"), [("race", "data race"), ("stray", "Invalid read")])
def test_oclgrind_finds_a_planted_fault(tool, tmp_path, fault, finding):
    assert finding in oclgrind_log(tool, tmp_path, "opencl-discrete", fault)


ERRORS = """async (shaders) => {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice({requiredFeatures: ["subgroups"]});
  return Promise.all(shaders.map(async (code) => {
    const {messages} = await device.createShaderModule({code}).getCompilationInfo();
    return messages.filter(x => x.type == "error").map(x => `${x.message}: ${code.split("\\n")[x.lineNum - 1]}`).join();
  }));
}"""


def test_chromium_accepts_the_shaders(tool):
    """It is stricter than wgpu about constants and barriers."""
    own, browser = (gpus.gpu_for(machine).target for machine in ("webgpu", "browser"))
    # SwiftShader lacks shader-f16. wgpu takes no directive for subgroups.
    targets = replace(own, packs_float16=False), browser, replace(browser, subgroup_size=4)
    kernels = (x for target in targets for graph, _ in SAMPLES.values() for x in lower(graph, target).kernels)
    shaders = ["enable subgroups;" * ("subgroup" in x) + x for x in dict.fromkeys(map(render, kernels))]
    planted = "@compute @workgroup_size(1) fn main() { let x = bitcast<f32>(0x7f800000u); }"
    with open_page(tool("chromium")) as page:
        *errors, last = page.call(ERRORS, [*shaders, webgpu._COPY, planted])
    assert errors == [""] * (len(shaders) + 1) and "inf" in last
