import errno
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from systems import not_on_windows

TWO = "(float[2] x) => (float[2] a, float[2] b) { a = Neg(x) b = Abs(x) }"


def test_outputs_are_summarised_and_written(model, cli, report):
    model()
    np.save("x.npy", np.array([[1, 0, 0, 0], [0, 0, 0, 20]], np.float32))
    (y,) = report("run", "m.onnx", "--input", "x=x.npy", "--output", "out.npz")["outputs"]
    assert (y["name"], y["shape"], y["min"], y["max"], y["mean"]) == ("y", [2, 2], 0, 160.5, 50.75)
    assert np.load("out.npz")["y"].tolist() == [[0, 2.5], [40, 160.5]]
    assert "y: 0 2.5 40 160.5" in cli("run", "m.onnx", "-i", "x.npy").stdout


def test_filled_inputs_are_announced(model, cli, report):
    model()
    assert "seeded values" in cli("run", "m.onnx").stdout
    (x,) = report("run", "m.onnx", "--shape", "n=3")["inputs"]
    assert (x["shape"], x["filled"]) == ([3, 4], True)


def test_a_failure_points_at_filled_inputs(model, cli):
    model("(float[n] x) => (float[3] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }")
    assert "made up, and may not suit the model: 'x' [16]" in cli("run", "m.onnx", status=1).stderr


def test_an_inner_tensor(model, cli):
    model()
    cli("run", "m.onnx", "-i", "[[1,0,0,0]]", "--tensor", "s", "-o", "s.npy")
    assert np.load("s.npy").tolist() == [[-99, 2.5]]


def test_an_image_with_its_flags(model, report):
    model("(float[n, 3, h, w] x) => (float[n, 3, 1, 1] y) { y = GlobalAveragePool(x) }")
    Image.new("RGB", (9, 7), (255, 51, 0)).save("p.png")
    result = report("run", "m.onnx", "-i", "p.png", "--image-size", "4x6", "--mean", "0.2,0,0", "--std", "1/255")
    assert result["inputs"][0]["shape"] == [1, 3, 4, 6]
    assert result["outputs"][0]["first"] == pytest.approx([204, 51, 0])


def test_scores_are_ranked(model, report):
    model("(float[1, 9] x) => (float[1, 9] y) { y = Neg(x) }")
    (y,) = report("run", "m.onnx", "-i", "[[5,3,8,1,9,2,7,4,6]]")["outputs"]
    assert [each["index"] for each in y["top"]] == [3, 5, 1, 7, 0]


def test_json_stays_strict_without_finite_values(model, cli, report):
    model("(float[n] x) => (float[n] y) { y = Log(x) }")
    (y,) = report("run", "m.onnx", "-i", "[-1, 0]")["outputs"]
    assert (y["first"], y["nan"], y["infinite"], y["max"]) == (["NaN", "-Infinity"], 1, 1, None)
    assert "1 NaN and 1 infinite" in cli("run", "m.onnx", "-i", "[-1, 0]").stdout
    assert report("run", "m.onnx", "--shape", "n=0")["outputs"][0]["first"] == []


@pytest.mark.parametrize("name", ["file", "allow_pickle", "../up/a", "[/bold] :smile:", "a\x1b[2J\nb", "ausgabe ä.npy"])
def test_names_stay_text(model, cli, name):
    model(TWO, renamed={"a": name})
    text = cli("run", "m.onnx", "-i", "[1, -2]", "-o", "out.npz").stdout
    assert repr(name)[1:-1] in text
    assert "\x1b" not in text + cli("inspect", "m.onnx").stdout + cli("inspect", "m.onnx", "--show", "graph").stdout
    assert {key: x.tolist() for key, x in np.load("out.npz").items()} == {name: [-1, 2], "b": [1, 2]}
    assert sorted(os.listdir()) == ["m.onnx", "out.npz"]


def test_strings(model, cli, report):
    model("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }", opset=20)
    (y,) = report("run", "m.onnx", "-i", '["a", "ß "]', "-o", "y.npy")["outputs"]
    assert (y["dtype"], y["first"]) == ("string", ["aa", "ß ß "])
    assert "y: 'aaaa' 'ß ß ß ß '" in cli("run", "m.onnx", "-i", "y.npy").stdout
    assert report("inspect", "m.onnx")["host_steps"][0]["function"] in cli("inspect", "m.onnx").stdout
    assert report("verify", "m.onnx")["agrees"]
    assert report("bench", "m.onnx", "--seconds", "0.01")["kernels"][0]["operators"].startswith("host")


def test_sequences_and_optionals(model, cli, report):
    model("""(seq(float[]) s, float[2] x, optional(float[2]) o) => (seq(float[]) t, optional(float[2]) p) {
        t = SequenceInsert(s, x)  p = Identity(o)
    }""")
    np.savez("s.npz", np.ones(1, np.float32), np.zeros(3, np.float32))
    text = cli("run", "m.onnx", "-i", "s=s.npz", "-i", "x=[5, 6]", "-o", "out.npz").stdout
    assert {name: x.tolist() for name, x in np.load("out.npz").items()} == {
        "t[0]": [1],
        "t[1]": [0] * 3,
        "t[2]": [5, 6],
    }
    assert ["p", "empty"] in [line.split()[:2] for line in text.splitlines()]
    assert [x["dtype"] for x in report("inspect", "m.onnx")["inputs"]] == ["sequence", "float32", "optional"]
    assert report("verify", "m.onnx", "-i", "s=s.npz")["agrees"]
    assert "a .npz file of its elements" in cli("run", "m.onnx", "-i", "s=[1]", status=1).stderr


@pytest.mark.parametrize("element", ["bfloat16", "float8e4m3fn", "int4"])
def test_types_that_numpy_s_files_lack(model, cli, element):
    model(f"({element}[3] x) => ({element}[3] y) {{ y = Identity(x) }}", opset=21)
    cli("run", "m.onnx")
    cli("run", "m.onnx", "-i", "[1, -2, 3]", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [1, -2, 3]


def test_a_failed_write_keeps_the_earlier_file(model, cli, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    model()
    Path("out.npz").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in cli("run", "m.onnx", "-o", "out.npz", status=1).stderr
    assert Path("out.npz").read_text() == "earlier"
    assert sorted(os.listdir()) == ["m.onnx", "out.npz"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "gone.onnx"], 1, "cannot read 'gone.onnx'"),
        (["inspect", "text.onnx"], 1, "text.onnx"),
        (["run", "hf:owner"], 1, "hf:OWNER/REPO/FILE"),
        (["run", "m.onnx", "-o", "m.onnx"], 1, "must end in .npz"),
        (["run", "m.onnx", "-o", "gone/out.npz"], 1, f"cannot write {os.path.join('gone', 'out.npz')!r}"),
        (["run", "m.onnx", "-o", "out.npy"], 1, "cannot hold 2 outputs"),
        (["run", "m.onnx", "--device", "abacus"], 1, "abacus"),
        (["run", "m.onnx", "--tensor", "absent"], 1, "absent"),
        (["run", "m.onnx", "--std", "0"], 2, "--std"),
        (["run", "m.onnx", "--mean", "nan"], 2, "--mean"),
        (["run", "m.onnx", "--image-size", "big"], 2, "--image-size"),
        (["run", "m.onnx", "--threads", "0"], 2, "--threads"),
        (["inspect", "m.onnx", "--kernel", "absent"], 1, "no kernel 'absent'"),
        (["bench", "m.onnx", "--against", "abacus"], 1, "onnxruntime or openvino"),
        (["bench", "m.onnx", "--seconds", "nan"], 1, "--seconds"),
        (["verify", "m.onnx", "--tolerance", "nan"], 1, "--tolerance"),
        (["compile", "m.onnx", "-o", "m.onnx"], 1, "must end in .chv"),
        (["compile", "m.onnx", "-o", "m.chv", "--bucket", "8"], 1, "NAME=SIZES"),
    ],
)
def test_errors_go_to_stderr(model, cli, arguments, status, message):
    model(TWO)
    Path("text.onnx").write_text("not a model")
    result = cli(*arguments, "--json", status=status)
    assert result.stdout == ""
    assert message in result.stderr
    assert "fault in Chervil" not in result.stderr


def test_a_warning_is_one_line_on_stderr(model, cli, monkeypatch):
    model()
    monkeypatch.setenv("CHERVIL_CACHE_DIR", "m.onnx/cache")
    result = cli("run", "m.onnx", "--json")
    assert json.loads(result.stdout)["outputs"]
    (line,) = result.stderr.splitlines()
    assert line.startswith("warning: ") and repr(os.path.join("m.onnx", "cache"))[1:-1] in line


def test_a_fault_of_our_own_has_no_traceback(cli, monkeypatch):
    monkeypatch.setattr("chervil.cli.devices.discover_devices", lambda: 1 / 0)
    assert cli("devices", status=1).stderr.startswith("error: a fault in Chervil: ZeroDivisionError")


def test_as_a_module_on_an_ascii_terminal(model):
    model(TWO, renamed={"a": "größe"})
    command, environment = (
        [sys.executable, "-m", "chervil", "run", "m.onnx"],
        os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert r"gr\xf6\xdfe" in result.stdout


@not_on_windows("pseudo-terminal of this kind")
def test_progress_goes_to_a_terminal_on_stderr(model):
    model()
    script = "from chervil.cli import main, terminal; terminal._QUIET_SECONDS = -1; main()"
    command = [sys.executable, "-c", script, "run", "m.onnx", "--json"]
    environment = os.environ | {"TERM": "xterm", "CHERVIL_CACHE_LIMIT": "0"}
    screen, device = os.openpty()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=device) as process:
        os.close(device)
        shown = b""
        with suppress(OSError), open(screen, "rb", buffering=0) as reader:  # Linux ends a terminal with an error
            while chunk := reader.read(4096):
                shown += chunk
        assert json.load(process.stdout)["outputs"][0]["name"] == "y"
    assert b"Generating code" in shown
