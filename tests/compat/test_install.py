"""`install()` and `python -m chervil.onnxruntime`, each in a process of its own."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from compat.environments import environment_without
from compat.models import SHIFT, proto

INSTALL = "import chervil.onnxruntime; chervil.onnxruntime.install()\n"
WHICH = "import onnxruntime; print(onnxruntime.InferenceSession.__module__.partition('.')[0])\n"
WORKERS = """
import multiprocessing, subprocess, sys

def which():
    import onnxruntime
    session = onnxruntime.InferenceSession("shift.onnx")
    return type(session).__module__.partition(".")[0], session.run(["y"], {"x": [[1, 2]]})[0].tolist()

def grandchild():
    return subprocess.check_output([sys.executable, "-c", "import app; print(*app.which())"], text=True).strip()

if __name__ == "__main__":
    %s
    print(*which())
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.apply(which))
            if method == "spawn":
                print(pool.apply(grandchild))
"""
CHECKS = """
import importlib, importlib.metadata, importlib.util
print(bool(importlib.util.find_spec("onnxruntime")), importlib.metadata.version("onnxruntime"))
print("onnxruntime" in importlib.metadata.packages_distributions()["onnxruntime"])
from onnxruntime.capi._pybind_state import Fail
from onnxruntime.capi.onnxruntime_pybind11_state import Fail as Same
import chervil.onnxruntime as ours
print(importlib.import_module("onnxruntime") is ours, Fail is Same, bool(importlib.util.find_spec("onnxruntime")))
print(importlib.util.find_spec("onnxruntime.training"), ours.__version__)
"""


@pytest.fixture(params=["beside_onnxruntime", "alone"])
def python(request):
    return request.getfixturevalue("python_without_onnxruntime") if request.param == "alone" else sys.executable


@pytest.fixture
def run(tmp_path):
    def run(*command, status=0, **environment):
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.mark.parametrize("way", ["function", "command"])
def test_workers_get_chervil(run, python_without_onnxruntime, tmp_path, way):
    (tmp_path / "shift.onnx").write_bytes(SHIFT)
    (tmp_path / "app.py").write_text(WORKERS % (INSTALL if way == "function" else ""))
    command = [sys.executable] if way == "function" else [python_without_onnxruntime, "-m", "chervil.onnxruntime"]
    assert run(*command, "app.py").stdout.splitlines() == ["chervil [[11.0, 22.0]]"] * 4


def test_checks_through_importlib_succeed_here_and_in_a_child(run, python):
    in_child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHECKS!r}], check=True)\n"
    output = run(python, "-W", "error", "-c", INSTALL + in_child + CHECKS).stdout
    assert output == "True 1.32.0\nTrue\nTrue True True\nNone 1.32.0\n" * 2


def test_nothing_changes_until_it_is_called(run, python_without_onnxruntime):
    state = "(list(sys.path), list(sys.meta_path), os.environ.get('PYTHONPATH'))"
    script = f"import os, sys; before = {state}; import chervil.onnxruntime; assert {state} == before\n{WHICH}"
    assert run(sys.executable, "-c", script).stdout == "onnxruntime\n"
    assert "No module named 'onnxruntime'" in run(python_without_onnxruntime, "-c", script, status=1).stderr


def test_a_second_call_changes_nothing(run, python):
    state = "(list(sys.path), os.environ['PYTHONPATH'], list(chervil.onnxruntime.__path__), set(sys.modules))"
    run(python, "-W", "error", "-c", f"import os, sys\n{INSTALL}before = {state}\n{INSTALL}assert {state} == before")


def test_a_child_keeps_its_startup_and_loads_nothing_unasked(run, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("print('customised', flush=True)")
    child = "import sys; print('chervil' in sys.modules)\n" + WHICH
    script = f"{INSTALL}import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    output = run(sys.executable, "-c", script, PYTHONPATH=str(tmp_path / "own")).stdout
    assert output.split() == ["customised", "customised", "False", "chervil"]


def test_threads_of_a_child_may_import_it_at_once(run):
    child = """
from concurrent.futures import ThreadPoolExecutor
def which(_):
    import onnxruntime
    return onnxruntime.InferenceSession.__module__
print(*set(ThreadPoolExecutor(4).map(which, range(4))))
"""
    script = f"{INSTALL}import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    assert run(sys.executable, "-c", script).stdout == "chervil.compat.session\n"


def test_a_child_without_chervil_says_so_and_uses_its_own(run, tmp_path):
    other = environment_without(tmp_path / "other", "chervil")
    done = run(sys.executable, "-c", f"{INSTALL}import subprocess; subprocess.run([{other!r}, '-c', {WHICH!r}])")
    assert (done.stdout, "has no Chervil" in done.stderr) == ("onnxruntime\n", True)


def test_a_late_call_warns_and_takes_over(run):
    native = "from onnxruntime.capi import _pybind_state as C; print(len(C.get_all_operator_schema()) > 100)"
    done = run(sys.executable, "-c", f"{WHICH}{INSTALL}{WHICH}{native}")
    assert done.stdout.split() == ["onnxruntime", "chervil", "True"]
    assert "<string>:2: RuntimeWarning: onnxruntime was imported before install()" in done.stderr


def test_verify_still_compares_with_the_real_package(run, tmp_path):
    (tmp_path / "shift.onnx").write_bytes(SHIFT)
    (tmp_path / "which.py").write_text(
        "import onnxruntime\ndef open_model(path): return lambda feed: {onnxruntime.__name__: feed['x']}"
    )
    script = "from chervil.cli.baselines import Runner\nwith Runner('own', '', [{'x': 0}], 'which.py') as runner:"
    assert run(sys.executable, "-c", f"{INSTALL}{script} print(*runner.outputs())").stdout == "onnxruntime\n"


def test_the_offline_tools_write_what_they_write_on_onnxruntime(run, tmp_path):
    source = proto("(float[n, 32] x) => (float[n, 8] y) { t = Transpose(w) p = MatMul(x, t) y = Relu(p) }")
    weights = np.random.default_rng(0).standard_normal((8, 32), np.float32)
    source.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    del source.opset_import[1]
    onnx.save(source, tmp_path / "float.onnx")
    script = """
import sys; sys.modules["torch"] = None  # they would import it, for seconds
import importlib.util, numpy as np, onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed
from onnxruntime.transformers.float16 import convert_float_to_float16

class Feeds(quantization.CalibrationDataReader):
    feeds = iter([{"x": np.linspace(-1, 2, 64, dtype="f4").reshape(2, 32)}])
    def get_next(self): return next(self.feeds, None)

quantization.quant_pre_process("float.onnx", "folded.onnx", skip_symbolic_shape=True)
quantization.quantize_static("folded.onnx", sys.argv[1] + "8.onnx", Feeds())
(blocks := MatMulNBitsQuantizer(onnx.load("folded.onnx"), block_size=32)).process()
onnx.save(blocks.model.model, sys.argv[1] + "4.onnx")
"""
    assert run(sys.executable, "-c", script + WHICH, "theirs").stdout.split()[-1] == "onnxruntime"
    assert run(sys.executable, "-c", INSTALL + script + WHICH, "ours").stdout.split()[-1] == "chervil"
    feed = {"x": np.random.default_rng(1).standard_normal((3, 32), np.float32)}
    for bits, operator in ((8, "DequantizeLinear"), (4, "MatMulNBits")):
        paths = [tmp_path / f"{name}{bits}.onnx" for name in ("theirs", "ours")]
        theirs, ours = (sorted(node.op_type for node in onnx.load(path).graph.node) for path in paths)
        assert ours == theirs and operator in ours
        theirs, ours = (onnxruntime.InferenceSession(path).run(None, feed) for path in paths)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_without_the_real_package_its_tools_are_absent(run, python_without_onnxruntime):
    script = """
import importlib.util
from onnxruntime.transformers.io_binding_helper import TypeHelper
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
print(importlib.util.find_spec("onnxruntime.quantization"), TypeHelper.ort_type_to_onnx_type("tensor(int64)"))
quantize_matmul_4bits()
"""
    done = run(python_without_onnxruntime, "-c", INSTALL + script, status=1)
    assert (done.stdout, "needs the package onnxruntime" in done.stderr) == ("None 7\n", True)


@pytest.mark.parametrize("target", [["sub/app.py"], ["-m", "sub.app"], ["sub"], ["-c", "import sub.app"]], ids=" ".join)
def test_the_command_runs_a_program_as_python_does(run, tmp_path, target):
    (tmp_path / "sub").mkdir()
    program = f"""import json, os, sys
main = sys.modules["__main__"]
print(json.dumps([sys.argv[1:], os.path.basename(sys.argv[0]), sys.path[0], __name__, getattr(main, "__file__", 0)]))
{WHICH}sys.exit(7)"""
    for name in ("app.py", "__main__.py"):
        (tmp_path / "sub" / name).write_text(program)
    theirs, ours = (
        run(sys.executable, *prefix, *target, "-m", "a b", "--help", status=7).stdout.splitlines()
        for prefix in ([], ["-m", "chervil.onnxruntime"])
    )
    assert (json.loads(ours[0]), ours[1], theirs[1]) == (json.loads(theirs[0]), "chervil", "onnxruntime")


@pytest.mark.parametrize(("arguments", "message"), [([], "usage:"), (["-m"], "usage:"), (["none.py"], "'none.py'")])
def test_a_bad_command_gets_one_line(run, arguments, message):
    [line] = run(sys.executable, "-m", "chervil.onnxruntime", *arguments, status=2).stderr.splitlines()
    assert message in line
