"""export's flags and files. The exporters test what those do."""

import os
from pathlib import Path

import numpy as np
import pytest

EXPORT = ("export", "m.onnx", "--target", "aarch64-linux-gnu", "--output", "out")


def test_export(model, cli, report):
    model()
    sizes = {x["name"]: x["bytes"] for x in report(*EXPORT)["files"]}
    assert sizes == {x.name: x.stat().st_size for x in Path("out").glob("m.*")}
    assert "'x': float32[n, 4]" in Path("out/m.h").read_text()
    assert "m.obj" in cli(*EXPORT, "--target", "x86_64-pc-windows-msvc", "--shape", "n=3", "--tensor", "p").stdout
    assert "'p': float32[3, 2]" in Path("out/m.h").read_text()
    cli(*EXPORT, "--name", "other")
    assert [x for x in sorted(os.listdir("out")) if ".o" in x] == ["m.obj", "other.o"]


def test_the_flags_for_the_web(model, cli):
    model()
    Path("names.txt").write_text("cat\ndog\n")
    cli(*EXPORT, "--target", "web", "--labels", "names.txt", "--backends", "webgl,wasm")
    assert sorted(x.name for x in Path("out").glob("plan-*")) == ["plan-wasm.json", "plan-webgl.json"]
    assert '["cat", "dog"]' in Path("out/index.html").read_text()


def test_a_users_file_stays(model, cli):
    model()
    os.mkdir("out")
    Path("out/m.h").write_text("mine")
    assert "would overwrite 'm.h'" in cli(*EXPORT, status=1).stderr
    assert os.listdir("out") == ["m.h"] and Path("out/m.h").read_text() == "mine"


def test_a_compiled_file_brings_its_options(model, cli, report):
    model()
    np.save("x.npy", np.ones((3, 4), np.float32))
    cli("compile", "m.onnx", "-o", "m.chv", "--shape", "n=3", "--precision", "int8", "--calibration", "x.npy")
    assert report("export", "m.chv", *EXPORT[2:])["precision"] == "int8"
    assert "float32[3, 4]" in Path("out/m.h").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "sparc-sun-solaris"], "there is no target 'sparc-sun-solaris'"),
        (["--isa", "avx2"], "no instruction set 'avx2'; it has neoni8mm, neonbf16, neondot, neon"),
        (["--target", "web", "--isa", "avx2"], "--isa is for native targets"),
        (["--labels", "names.txt"], "--labels is for --target web"),
        (["--backends", "wasm"], "--backends is for --target web"),
        (["--mean", "0.5"], "--mean and --std scale the pictures of --target web"),
        (["--target", "web", "--backends", "wasm,cuda"], "no back end 'cuda'"),
        (["--target", "web", "--labels", "names.txt"], "names.txt"),
        (["--target", "web", "--std", "0.5"], "no input of the model is one"),
        (["--name", "../up"], "try 'up'"),
        (["--precision", "fp16"], "--precision fp16 is not for aarch64-linux-gnu"),
        (["--precision", "bf16"], "needs a CPU with"),
        (["--precision", "int8"], "--calibration"),
        (["--shape", "x=3x5"], "takes shape"),
        (["--output", "m.onnx"], "not a folder"),
    ],
)
def test_bad_flags(model, cli, flags, message):
    model()
    assert message in cli(*EXPORT, *flags, status=1).stderr
    assert os.listdir() == ["m.onnx"]


def test_all_that_the_target_lacks_is_named(model, cli):
    model("""(float[n] x, string[2] words) => (string[n] y, string[k] u, string[2] same) {
        [spelled] y = Cast<to = 8>(x)
        [distinct] u = Unique(words)
        same = Identity(words)
    }""")
    error = cli(*EXPORT, status=1).stderr
    assert all(name in error for name in ("'spelled'", "unique", "'distinct'", "'words'")) and not os.path.exists("out")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2, 3] x, int64[1] axes) => (float[] y) { y = Unsqueeze(x, axes) }", "contents of 'axes'"),
        ("(float[] x) => (float[] y) { y = Relu(x) }", "only for known sizes"),
    ],
)
def test_a_model_that_waits_for_a_request(model, cli, text, message):
    model(text)
    assert message in cli(*EXPORT, status=1).stderr
