"""--precision and --calibration, and what verify says that they cost."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

X = np.random.default_rng(0).uniform(0, 20, (50, 4)).astype(np.float32)
INT8 = ("--precision", "int8", "--calibration", "data")


@pytest.fixture(autouse=True)
def _files(_scratch_folder, model):
    model()
    Path("data").mkdir()
    np.save("data/low.npy", X / 9)
    np.savez("data/high.npz", x=X)
    np.save("x.npy", X)


def test_verify_reports_the_cost(cli, report):
    cli("run", "m.onnx", "-i", "x.npy", "-o", "y.npy", *INT8)
    got, exact = np.load("y.npy"), np.maximum(X @ np.arange(1.0, 9).reshape(4, 2) + [-100, 0.5], 0)
    for against in ((), ("--against", "reference")):
        result = report("verify", "m.onnx", "-i", "x.npy", *INT8, *against)
        (y,) = result["outputs"]
        assert (result["precision"], result["against"]) == ("int8", "reference" if against else "exact")
        assert 1e-4 < y["error"] == pytest.approx(np.abs(got - exact).max() / exact.max(), rel=1e-3)
        cosine = np.vdot(got, exact) / np.linalg.norm(got.astype(float)) / np.linalg.norm(exact)
        assert 1 - y["cosine"] == pytest.approx(1 - cosine, rel=1e-2)
        assert y["top_agreement"] == 1
    assert "is outside" in cli("verify", "m.onnx", "-i", "x.npy", *INT8, "--tolerance", "1e-6", status=3).stdout


def test_several_files_follow_one_flag(report):
    flags = ("-i", "x.npy", "--precision", "int8", "--calibration", "data/low.npy")
    assert not report("verify", "m.onnx", *flags, status=3)["agrees"]
    assert report("verify", *flags, "data/high.npz", "m.onnx")["agrees"]


def test_a_saved_engine_keeps_its_ranges_when_another_option_changes(report):
    report("compile", "m.onnx", "-o", "m.chv", *INT8)
    assert report("verify", "m.chv", "-i", "x.npy")["outputs"][0]["error"] > 1e-4
    assert "matmul_int8" in str(report("inspect", "m.chv", "--shape", "n=3")["kernels"])
    assert "matmul_int8" not in str(report("inspect", "m.chv", "--precision", "exact")["kernels"])


def test_images_calibrate(model, report):
    model("(float[1, 3, 2, 2] x) => (float[1, 3, 2, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }")
    Image.fromarray((X[:3] * 12).astype(np.uint8).reshape(2, 2, 3)).save("p.png")
    result = report("verify", "m.onnx", "-i", "p.png", "--std", "0.1", "--precision", "int8", "--calibration", "p.png")
    assert 0 < result["outputs"][0]["error"] < 0.02


def test_bench_takes_the_precision_and_writes_a_page(report):
    page = mock.Mock()
    with mock.patch.dict(sys.modules, {"chervil.cli.page": page}):
        result = report("bench", "m.onnx", "--seconds", "0.01", "--report", "r.html", *INT8)
    assert "matmul_int8" in str(result["kernels"])
    written, path = page.write.call_args.args
    assert (written["threads"], path) == (result["threads"], Path("r.html"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (INT8[:2], "give typical inputs with --calibration"),
        (INT8[2:], "only for --precision int8"),
        ((*INT8, "absent"), "no file or folder 'absent'"),
        ((*INT8, "empty"), "holds no files"),
        (("--precision", "fp16"), "--precision fp16 is not for the CPU"),
    ],
)
def test_errors(cli, flags, message):
    Path("empty").mkdir()
    assert message in " ".join(cli("run", "m.onnx", *flags, status=1).stderr.split())
