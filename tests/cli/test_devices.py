"""The commands on GPUs, and the flags that place a model on one."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import gpus
import numpy as np
import pytest

from chervil.cli import bench
from chervil.cli.placement import parse_bytes
from chervil.devices.gpu import discovery
from chervil.devices.gpu.driver import Adapter
from chervil.formats.source import Source

# No GPU has a kernel for Det, and WebGPU has no float64.
WITH_FALLBACK = """(float[n, 4] x) => (float[k] y) {
    [power] a = Exp(x)
    [widen] b = Cast<to = 11>(a)
    [round] c = Floor(b)
    [narrow] d = Cast<to = 1>(c)
    shape = Constant<value_ints = [-1, 2, 2]>()
    e = Reshape(d, shape)
    [area] y = Det(e)
}"""


def command(*arguments):
    return [sys.executable, "-m", "chervil", *arguments]


def test_devices_marks_software_drivers(cli, report, monkeypatch):
    real = []
    monkeypatch.setattr(discovery, "adapters", lambda kind: [Adapter(f"a {kind}", kind not in real, None)])
    assert [x["software"] for x in report("devices")["devices"][:4]] == [False, True, True, True]
    assert "auto chooses cpu" in (text := cli("devices").stdout) and "software driver  " in text
    real.append("opencl")
    assert report("devices")["auto"] == "opencl"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux finds its drivers through these variables")
def test_without_drivers_it_says_what_to_install(model, lacking):
    for package in ("wgpu", "pyopencl"):
        if not find_spec(package):
            lacking(f"{package} is not installed")
    model()
    os.mkdir("vendors")
    nowhere = {"OCL_ICD_VENDORS": "vendors", "VK_ICD_FILENAMES": "none.json", "VK_DRIVER_FILES": "none.json"}
    options = {"env": os.environ | nowhere | {"OCL_ICD_FILENAMES": ""}, "capture_output": True, "text": True}
    missing = json.loads(subprocess.run(command("devices", "--json"), check=True, **options).stdout)["missing"]
    advice = {x["name"]: x["advice"] for x in missing}
    assert "mesa-vulkan-drivers" in advice["webgpu"] and "pocl-opencl-icd" in advice["opencl"]
    result = subprocess.run(command("run", "m.onnx", "--device", "opencl"), **options)
    assert (result.returncode, result.stdout, result.stderr) == (1, "", f"error: {advice['opencl']}\n")


def test_run_names_its_device(gpu, model, cli, report):
    model()
    result = report("run", "m.onnx", "-i", "[[1, 1, 1, 1]]", "--device", gpu, "--strict", "--memory-budget", "1MB")
    assert (result["device"]["name"], result["outputs"][0]["first"]) == (gpu, [0, 20.5])
    assert f"Device: {gpu} (" in cli("run", "m.onnx", "--device", gpu).stdout
    assert report("run", "m.onnx", "--device", "auto")["device"]["name"] == report("devices")["auto"]


@pytest.mark.parametrize("name", ["run", "bench", "verify", "compile"])
def test_strict_refuses_a_detour(gpu, model, cli, name):
    model(WITH_FALLBACK)
    flags = ["-o", "m.chv"] if name == "compile" else []
    message = cli(name, "m.onnx", "--device", gpu, "--strict", *flags, status=1).stderr
    assert "as --strict asks" in message and "'determinant'" in message


def test_inspect_shows_cpu_fallbacks_and_both_kinds_of_kernel(gpu, model, cli, report):
    model(WITH_FALLBACK)
    result = report("inspect", "m.onnx", "--device", gpu)
    (fallback,) = result["detours"]
    assert "area" in fallback["nodes"] and "power" not in fallback["nodes"]
    assert any("determinant" in reason for reason in fallback["reasons"])
    assert all(x["launches"] for x in result["kernels"])
    places = {node: x["device"] for x in result["kernels"] for launch in x["launches"] for node in launch["nodes"]}
    assert places["power"] == gpu
    text = cli("inspect", "m.onnx", "--device", gpu).stdout
    assert fallback["reasons"][0] in text and "CPU fallbacks: 1." in text
    code = cli("inspect", "m.onnx", "--device", gpu, "--show", "code").stdout
    assert {"webgpu": "@compute", "opencl": "__kernel", "cuda": "__global__"}[gpu] in code
    if gpu == "webgpu":
        assert places["round"] == "cpu" and "Kernel on the CPU" in text and "define " in code


@pytest.mark.parametrize(
    ("text", "count"),
    [("500000", 500_000), ("32MB", 32_000_000), ("32e6", 32_000_000), ("1.5 GiB", 3 << 29), ("64k", 64_000), ("7B", 7)],
)
def test_sizes(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["", "0", "-1", "0.5", "MB", "3iB", "1PB", "nan", "9e99", "1,000"])
def test_a_budget_that_is_no_size(model, cli, text):
    model()
    assert "32MB" in cli("run", "m.onnx", f"--memory-budget={text}", status=2).stderr


def test_a_budget_that_is_too_small_names_one_that_works(gpu, model, cli):
    model()
    flags = ["run", "m.onnx", "--shape", "n=5000", "--device", gpu, "--memory-budget"]
    _, enough = cli(*flags, "1kB", status=1).stderr.split("try --memory-budget ")
    cli(*flags, enough.strip())
    assert "--memory-budget is not supported on the CPU" in cli("run", "m.onnx", "--memory-budget=1GB", status=1).stderr


def test_flags_change_only_their_own_option_of_a_saved_file(gpu, model, cli, report):
    model()
    cli("compile", "m.onnx", "-o", "m.chv", "--device", gpu, "--shape", "n=5000", "--memory-budget", "1MB")
    for flags, device in (
        ([], gpu),
        (["--strict"], gpu),
        (["--tensor", "y"], gpu),
        (["--strict", "--device=cpu"], "cpu"),
    ):
        result = report("run", "m.chv", *flags)
        assert (result["device"]["name"], result["outputs"][0]["shape"]) == (device, [5000, 2])
    assert "too small" in cli("run", "m.chv", "--memory-budget", "1kB", status=1).stderr
    model(WITH_FALLBACK)
    assert "warning: " in cli("compile", "m.onnx", "-o", "m.chv", "--device", gpu).stderr
    assert "--strict" in cli("run", "m.chv", "--strict", status=1).stderr


def test_tune_is_saved(gpu, model, cli, report, monkeypatch):
    from chervil.devices.gpu import Gpu

    tuned = []
    monkeypatch.setattr(Gpu, "tuned", lambda device, *_: tuned.append(device.name) or device)
    model()
    cli("compile", "m.onnx", "-o", "m.chv", "--device", gpu)
    assert tuned == []
    cli("compile", "m.chv", "-o", "tuned.chv", "--tune")
    cli("run", "tuned.chv")
    cli("inspect", "m.onnx", "--device", gpu, "--tune")
    assert tuned == [gpu] * 3


def test_verify_allows_a_gpu_more(gpu, model, report, monkeypatch, tmp_path):
    from chervil.formats import onnx

    def misread(source, read=None):
        data = bytes(source.main.read()).replace(np.float32(3).tobytes(), np.float32(3.001).tobytes())
        return onnx.read_model(data, lambda location: b"", source.label)

    model("(float[4] x) => (float[4] y) <float three = {3}> { [scale] y = Mul(x, three) }")
    monkeypatch.setenv("CHERVIL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Source, "model", misread)
    result = report("verify", "m.onnx", "--device", gpu)
    assert (result["device"]["name"], result["outputs"][0]["tolerance"]) == (gpu, 1e-3)
    assert result["outputs"][0]["error"] > 1e-4
    assert report("verify", "m.onnx", "--device", gpu, "--tolerance", "1e-4", status=3)["node"]["name"] == "scale"


@pytest.mark.parametrize("driver", ["opencl"])
def test_bench_says_that_its_baselines_ran_on_the_cpu(driver, model, report, capfd):
    gpus.driver_for(driver)
    model(WITH_FALLBACK)
    result = report("bench", "m.onnx", "--device", driver, "--against=onnxruntime", "--seconds=0.02", "--shape=n=1000")
    assert [(x["name"], x["device"]) for x in result["runtimes"]] == [("chervil", driver), ("onnxruntime", "cpu")]
    assert result["peak_device_bytes"] >= 2 * 1000 * 4 * 4
    assert "host_determinant" in [x["name"] for x in result["kernels"]]
    bench.show(result)
    text, from_workers = capfd.readouterr()
    assert "Warning" not in from_workers
    assert "a baseline on the CPU" in text and "Peak device memory: " in text
