"""A device is its own code and one entry in the registry: `toy_device.py` gets the runtime and the commands so."""

import json

import numpy as np
import onnx
import pytest
import toy_device
from runtime.models import dense, pair, random
from typer.testing import CliRunner

import chervil
from chervil.api.engine import compiled_model
from chervil.cli.app import app
from chervil.devices import KINDS, Kind, resolve

X = random(3, 128, seed=5)
EXPECTED = np.maximum(X @ random(128, 128, seed=0) + random(128, seed=1), 0)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for other in KINDS.keys() - {"cpu"}:  # they take seconds to start
        monkeypatch.delitem(KINDS, other)
    monkeypatch.setitem(KINDS, "toy", Kind("toy_device:Toy"))
    toy_device.executed.clear()


def test_it_runs_a_model_and_its_plans_are_cached_and_saved(tmp_path):
    engine = chervil.compile(dense(), "toy", cache_dir=tmp_path)
    np.testing.assert_allclose(engine.run({"x": X})["y"], EXPECTED, 1e-5, 1e-5)
    assert (engine.device, toy_device.executed) == ("toy", ["matmul", "add", "max"])
    assert engine.run({"x": X[:2]})["y"].shape == (2, 128)
    assert engine.stats.compilations == 2  # one for each shape
    assert [x.launch.label for x in compiled_model(engine).profile({"x": X})] == ["matmul", "add", "max"]

    engine.save(tmp_path / "toy.chv")
    cached, loaded = (
        chervil.compile(dense(), "toy", cache_dir=tmp_path),
        chervil.load(tmp_path / "toy.chv", compile=False),
    )
    for again in (cached, loaded):
        np.testing.assert_allclose(again.run({"x": X})["y"], EXPECTED, 1e-5, 1e-5)
        assert (again.device, again.stats.compilations) == ("toy", 0)
    with pytest.raises(chervil.DeviceError, match="was compiled for an abacus"):
        chervil.load(tmp_path / "toy.chv", "cpu", compile=False)


def test_it_carries_a_state_and_can_be_cancelled():
    engine, ones = chervil.compile(pair(a=(2, 3), b=(2, 3)), "toy"), np.ones((2, 3), np.float32)
    state = engine.state({"y": "a"})
    for _ in range(3):
        engine.run({"b": ones}, state=state)
    np.testing.assert_array_equal(state["a"], 3 * ones)
    with pytest.raises(chervil.DeviceError, match="told to stop"):
        compiled_model(engine).run({"a": ones, "b": ones}, stop=lambda: True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, r"is not for the toy \(an abacus\), which takes 'exact'"),
        ({"buckets": "pow2"}, "buckets are not supported on the toy"),
        ({"memory_budget": 10**6}, "memory_budget is not supported on the toy"),
        ({"tune": True}, "tune is not supported on 'toy'"),
    ],
)
def test_its_capabilities_decide_what_is_refused(options, message):
    with pytest.raises(chervil.UnsupportedError, match=message):
        chervil.compile(dense(), "toy", **options)


def test_it_holds_no_tensors():
    with pytest.raises(chervil.UnsupportedError, match="as_tensors is not supported on the toy"):
        chervil.compile(dense(), "toy").run({"x": X}, as_tensors=True)
    with pytest.raises(chervil.UnsupportedError, match="holds no Tensors"):
        chervil.tensor(X, "toy")


def test_it_is_listed_and_auto_takes_it_only_with_a_rank(monkeypatch):
    assert [(x.name, x.description) for x in chervil.devices()][1:] == [("toy", "an abacus")]
    assert resolve("auto") == "cpu"
    monkeypatch.setitem(KINDS, "toy", Kind("toy_device:Toy", auto_rank=1))
    assert chervil.compile(dense(), "auto").device == "toy"


@pytest.mark.parametrize("command", [["run"], ["inspect"], ["verify", "--against", "evaluator"]], ids=lambda x: x[0])
def test_the_commands_take_it(command, tmp_path):
    onnx.save(dense(), path := tmp_path / "dense.onnx")
    result = CliRunner().invoke(app, [*command, str(path), "--device", "toy", "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["device"] == {"name": "toy", "description": "an abacus", "software": False}
