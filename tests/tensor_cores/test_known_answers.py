"""A GPU whose tensor cores differ from what the kernels assume must not give a wrong answer."""

import warnings
from dataclasses import replace
from unittest import mock

import gpus
import numpy as np
import onnx
import pytest
from tensor_cores.support import HOPPER, TURING, exact, pose_as_cuda, stand_in

import chervil
from chervil.devices.gpu import Gpu, known_answers
from chervil.errors import DeviceError
from chervil.ir.target.matrix import Path

gpus.need_cuda_stand_in()
import cuda_host  # noqa: E402

TYPES = ("float16", "bfloat16", "float32", "int8", "uint8")
PATHS = [*(Path("matmul", x) for x in TYPES), *(Path("attention", x) for x in TYPES[:3])]
PATHS.append(Path("dequantizing matmul", "float32"))
PATHS += [Path(x, "float32", 3) for x in ("matmul", "attention")]


def fault_of(driver, path):
    return known_answers.find_fault(Gpu(driver), driver.target, path)


ALL = [*((HOPPER, x) for x in PATHS), *((TURING, x) for x in PATHS if x.a_type not in ("bfloat16", "float32"))]


@pytest.mark.parametrize(
    "on", [x if x == (HOPPER, PATHS[5]) else pytest.param(x, marks=pytest.mark.exhaustive) for x in ALL], ids=str
)
def test_each_path_passes_and_fails_with_each_faulty_instruction(on):
    """The tests of whole networks pass through the other paths."""
    capability, path = on
    driver = stand_in(capability)
    assert fault_of(driver, path) == ""
    for instruction in ("mma", "ldmatrix"):
        with cuda_host.faulty(instruction):
            assert "results differ from the plain kernel's" in fault_of(driver, path)


@pytest.mark.gpu
def test_a_real_gpu_passes():
    if not gpus.has_cuda_gpu():
        pytest.skip("there is no real GPU")
    driver = gpus.driver_for("cuda")
    if not driver.target.tensor_cores:
        pytest.skip("this GPU has no tensor cores")
    known = {(x.a_type, x.products) for x in driver.target.tensor_cores.instructions}
    faults = {x: fault_of(driver, x) for x in PATHS if x[1:] in known}
    assert faults and not any(faults.values())


def matmul_model(rows):
    ports = f"(float16[{rows}, 32] a, float16[32, 8] b) => (float16[{rows}, 8] y)"
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {ports} {{ y = MatMul(a, b) }}')


def run_matmul(rows, cache):
    """The number of mma instructions that the run took."""
    a, b = exact((rows, 32), "float16"), exact((32, 8), "float16")
    engine, before = chervil.compile(matmul_model(rows), "cuda", cache_dir=cache), cuda_host.counters()
    np.testing.assert_array_equal(engine.run({"a": a, "b": b})["y"], (a.astype(np.float32) @ b).astype(np.float16))
    return (cuda_host.counters() - before)["mma"]


def test_a_planted_fault_gives_a_warning_and_the_right_answer_and_is_remembered(tmp_path, monkeypatch):
    pose_as_cuda(driver := stand_in(), monkeypatch)
    monkeypatch.setattr(known_answers, "find_fault", test := mock.Mock(wraps=known_answers.find_fault))
    warning = r"matmul on float16 does not use the tensor cores of Stand-in, sm_90.*known-answer test: [\d,]+ of"
    with cuda_host.faulty("mma"):
        for rows in (5, 5, 6):  # cold, from the cache, and another model
            with pytest.warns(RuntimeWarning, match=warning), pytest.warns(RuntimeWarning, match="on float32"):
                assert run_matmul(rows, tmp_path) == 0
    assert test.call_count == 2  # the next choice, TF32, fails too
    monkeypatch.setattr(driver, "target", replace(driver.target, description="another GPU or driver"))
    with warnings.catch_warnings(action="error"):
        assert run_matmul(5, tmp_path) > 0
    assert test.call_count == 3


def test_a_kernel_that_the_driver_refuses_is_a_fault(monkeypatch):
    driver = stand_in()
    compile_kernel = driver.compile

    def refusing(kernel):
        if "mma" in kernel.name:
            raise DeviceError("no such instruction")
        return compile_kernel(kernel)

    monkeypatch.setattr(driver, "compile", refusing)
    assert fault_of(driver, PATHS[0]) == "no such instruction"
