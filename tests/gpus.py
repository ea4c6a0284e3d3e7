"""The GPUs that tests run on. Most machines have only software drivers, which also run a discrete GPU's tuning."""

import os
import shutil
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

from chervil.devices.gpu import Gpu, discovery
from chervil.devices.gpu.discovery import adapters, open_driver
from chervil.errors import DeviceError
from chervil.ir.target.gpu import DISCRETE_GPU_TUNING

KINDS = ("webgpu", "opencl", "cuda")
# Each kind with its own tuning. "browser" is WebGPU with a discrete GPU's tuning, a browser's limits
# and no optional feature.
MACHINES = ("webgpu", "webgpu-discrete", "browser", "opencl", "opencl-discrete", "cuda")
# For tests of code that the drivers share. Building shaders is slow, so each case runs on one GPU by default.
rotate = pytest.mark.rotate(*MACHINES)


def lacking(reason):
    """Ends a test that lacks a tool, driver or download. CI on Linux has them all, so there it fails."""
    if os.environ.get("CI", "").lower() == "true" and sys.platform == "linux":
        pytest.fail(f"CI must not skip this test: {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


@cache
def _browser():
    from chervil.devices.webgpu.driver import BROWSER_LIMITS

    opening = adapters("webgpu")[0].open
    return opening.func(opening.args[0], BROWSER_LIMITS, "webgpu")


def _running_test():
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]  # without its phase


@cache
def has_cuda_gpu():
    try:
        return bool(adapters("cuda"))
    except DeviceError:
        return False


def need_cuda_stand_in():
    if sys.platform != "linux":
        lacking("the stand-in for CUDA's driver needs Linux")
    has_nvrtc = find_spec("nvidia") and (find_spec("nvidia.cu13") or find_spec("nvidia.cuda_nvrtc"))
    if not (find_spec("cuda") and find_spec("cuda.bindings") and has_nvrtc):
        lacking("neither the extra 'cuda' nor 'cuda12' is installed")
    if not shutil.which("g++"):
        lacking("g++ is not installed")


def _show_cuda_stand_in():
    """Until the running test ends, "cuda" is the stand-in. It counts as software, so "auto" passes it over."""
    need_cuda_stand_in()
    import cuda_stand_in

    test = _running_test()
    discovery.adapters = lambda kind: (
        [cuda_stand_in.adapter()] if kind == "cuda" and _running_test() == test else adapters(kind)
    )


def driver_for(machine):
    if machine == "cuda" and not has_cuda_gpu():
        _show_cuda_stand_in()
    try:
        return _browser() if machine == "browser" else open_driver(machine.removesuffix("-discrete"))
    except DeviceError as error:
        lacking(str(error))


def gpu_for(machine, budget=None):
    driver = driver_for(machine)
    small = replace(DISCRETE_GPU_TUNING, min_workgroups=2)  # so that the tests' matmuls reach both kernels
    gpu = Gpu(driver, budget, None if machine in KINDS else small.clamped(driver.target.max_workgroup_size))
    if cores := gpu.target.tensor_cores:  # so that float32 tests the plain kernels on every real GPU
        single = tuple(x for x in cores.instructions if x.products == 1)
        gpu.target = replace(gpu.target, tensor_cores=replace(cores, instructions=single))
    return gpu


@contextmanager
def poisoned(driver):
    allocate = driver.allocate

    def filled(nbytes):
        block = allocate(nbytes)
        driver.write(block, np.full(block.nbytes, 0xFF, np.uint8))
        return block

    with mock.patch.object(driver, "allocate", filled):
        yield
