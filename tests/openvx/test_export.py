"""The exported C, compiled and run."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from openvx.support import conv, error_of, feed_for, given, graph_of, named, small_cnn, weights

import chervil
from chervil.api.engine import compiled_model
from chervil.deploy.export_model import ExportModel
from chervil.deploy.folder import write_folder
from chervil.deploy.openvx import export
from chervil.ir import build
from chervil.ir.dims import Symbol
from chervil.ir.graph import originating

STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")


@pytest.fixture
def program(tool, tmp_path, request):
    """Exports a graph and builds it against a driver. That gives a function that runs the program."""

    def build_program(graph, library, **options):
        write_folder(tmp_path, export(ExportModel(graph, name="net", **options)))
        is_real = "real" in request.node.name
        headers = request.getfixturevalue("khronos_headers") if is_real else Path(__file__).parent
        command = [tool("gcc"), *STRICT, "-isystem", headers, *tmp_path.glob("*.c")]
        if library is None:
            return subprocess.run([*command, "-fsyntax-only"], check=True)
        subprocess.run([*command, library, f"-Wl,-rpath,{library.parent}", "-lm", "-o", tmp_path / "net"], check=True)
        return lambda *arguments: subprocess.run(["./net", *arguments], cwd=tmp_path, capture_output=True, text=True)

    return build_program


def outputs_of(run, folder, graph, feed):
    for number, x in enumerate(feed.values()):
        x.tofile(folder / f"x{number}")
    result = run(*(f"x{n}" for n in range(len(feed))), *graph.output_names)
    assert result.returncode == 0, result.stderr
    return {
        name: np.fromfile(folder / name, "f").reshape(x.shape) for name, x in zip(graph.output_names, graph.outputs)
    }


def test_a_small_cnn_in_q78_gives_the_engines_answer(driver, program, tmp_path):
    graph = small_cnn()
    run, feed = program(graph, driver, precision="q7.8"), feed_for(graph)
    got = outputs_of(run, tmp_path, graph, feed)
    assert error_of(got, graph, feed) < 0.05 and run("--check").returncode == 0
    engine = chervil.compile(graph, "openvx", precision="q7.8")
    is_same_graph = "average pooling" in compiled_model(engine).device.target.distrusted
    np.testing.assert_allclose(got["y"], engine.run(feed)["y"], atol=0 if is_same_graph else 0.01)
    (feed["x"] * 1000).tofile(tmp_path / "x0")
    assert "node 'first': a value is out of range" in run("x0", "z").stderr and not (tmp_path / "z").exists()
    assert "exactly 1536 floats" in run("y", "z").stderr


def test_a_small_cnn_by_import_on_a_real_driver(real, program, tmp_path):
    run, feed = program(graph := small_cnn(), real), feed_for(graph)
    got = outputs_of(run, tmp_path, graph, feed)
    np.testing.assert_array_equal(got["y"], chervil.compile(graph, "openvx").run(feed)["y"])
    assert error_of(got, graph, feed) < 1e-5 and run("--check").returncode == 0
    assert "cannot import" in run("--folder", "nowhere", "--check").stderr


def test_the_importing_program_compiles(program, tmp_path):
    program(small_cnn(), None)
    assert "conv(" in (tmp_path / "graph.nnef").read_text()


def test_several_graphs_odd_names_and_hidden_faults(stand_in, program, tmp_path, monkeypatch):
    odd = '*/ "??/\n%s\\'
    with originating(odd):
        total = build.matmul(given(1, 3, name=odd), build.constant(np.ones((3, 4), "f")))
        shifted = build.add(build.reshape(total, (2, 2)), given(2, 2, name="range"))
    graph = graph_of(build.mul(shifted, weights(2, 2)), total)
    run, feed = program(graph, stand_in, precision="q7.8"), feed_for(graph)
    assert error_of(outputs_of(run, tmp_path, graph, feed), graph, feed) < 0.05
    monkeypatch.setenv("STAND_IN_FAULT", "narrow-sums wrong-add")
    np.float32([100, 100, -100]).tofile(tmp_path / "x0")
    assert f"node {odd!r}: a value is out of range" in run("x0", "x1", "y", "y1").stderr
    assert run("--check").returncode == 1


def test_what_a_board_cannot_run_is_refused_at_once():
    x = named("b", "exp", conv(named("a", "erf", given(1, 2, 4, 4)), 2))
    with pytest.raises(chervil.UnsupportedError, match=r"'a' \(vx_khr_nn has no erf\).*'b'.*'y1' \(int32"):
        export(ExportModel(graph_of(x, build.cast(x, np.int32)), precision="q7.8"))
    with pytest.raises(chervil.InputError, match=r"needs known sizes.*'x'"):
        export(ExportModel(graph_of(build.exp(given(Symbol("n"))))))
    with pytest.raises(chervil.UnsupportedError, match="fp16"):
        export(ExportModel(small_cnn(), precision="fp16"))
