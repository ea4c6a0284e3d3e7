"""`shapes` overrides the sizes that a TFLite file declares, as LiteRT's `resize_tensor_input` does."""

import json
import pickle

import numpy as np
import pytest
from formats.tflite_steps import File, litert_steps, reals, seeded  # noqa: F401
from typer.testing import CliRunner

import chervil
from chervil.cli.app import app

DECLARED, OTHER = (1, 6, 6, 3), (2, 5, 8, 3)


@pytest.fixture
def file():
    file = File()
    operands = [file.input(reals(*DECLARED)), file.constant(reals(4, 3, 3, 3)), file.constant(reals(4))]
    file.apply("CONV_2D", operands, [file.tensor(np.float32, (1, 3, 3, 4))], "Conv2D", strideW=2, strideH=2)
    return file


def assert_runs(engine, file, shape):
    ((expected,),) = litert_steps(file, [[x := reals(*shape)]])
    np.testing.assert_allclose(*engine.run({"t0": x}).values(), expected, atol=1e-5, strict=True)


def test_shapes_override_the_declared_sizes(file, tmp_path):
    engine = chervil.compile(bytes(file), shapes={"t0": (2, 5, 8, None)})
    assert (engine.inputs[0].shape, engine.outputs[0].shape) == (OTHER, (2, 3, 4, 4))
    engine.save(tmp_path / "conv.chv")
    chervil.write(chervil.read(bytes(file), {"t0": OTHER}), tmp_path / "conv.onnx")
    cached = chervil.compile(bytes(file), shapes={"t0": OTHER})
    for each in (
        engine,
        cached,
        chervil.load(tmp_path / "conv.chv", compile=False),
        chervil.compile(tmp_path / "conv.onnx"),
    ):
        assert_runs(each, file, OTHER)
    assert cached.stats.compilations == 0
    assert_runs(chervil.compile(bytes(file)), file, DECLARED)


def test_the_rank_may_change():
    file = File()
    file.apply("TANH", [file.input(reals(1, 3))])
    assert_runs(chervil.compile(bytes(file), shapes={"t0": (2, 2, 2)}), file, (2, 2, 2))


@pytest.mark.parametrize("buckets", [None, "pow2"])
def test_warming_up_adds_a_size(file, tmp_path, buckets):
    engine = chervil.compile(bytes(file), buckets=buckets)
    engine.warmup([{"t0": OTHER}, {"t0": DECLARED}])
    engine.save(tmp_path / "conv.chv")
    for each in (engine, chervil.load(tmp_path / "conv.chv", compile=False), pickle.loads(pickle.dumps(engine))):
        assert_runs(each, file, OTHER)
        assert_runs(each, file, DECLARED)
        with pytest.raises(chervil.InputError, match=r"axis 0 is 3 instead of 1; .*shapes=\{'t0': \(3, 6, 6, 3\)\}"):
            each.run({"t0": reals(3, 6, 6, 3)})


def test_sizes_that_the_operators_cannot_take_are_the_callers_error(file):
    file.apply("RESHAPE", [file.graph.outputs[0]], None, "Reshape", newShape=[1, 36])
    with pytest.raises(chervil.InputError, match=r"the shapes 't0' \[2, 5, 8, 3\] do not fit the model: .*RESHAPE"):
        chervil.compile(bytes(file), shapes={"t0": OTHER})


def test_the_commands_take_other_sizes(file, tmp_path):
    def report(command, *flags):
        result = CliRunner().invoke(app, [command, str(tmp_path / "conv.tflite"), *map(str, flags), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    (tmp_path / "conv.tflite").write_bytes(bytes(file))
    np.save(tmp_path / "x.npy", reals(*OTHER))
    refusal = CliRunner().invoke(app, ["run", str(tmp_path / "conv.tflite"), "--input", str(tmp_path / "x.npy")])
    assert "--shape t0=2x5x8x3" in " ".join(refusal.output.split())
    assert report("run", "--input", tmp_path / "x.npy", "--shape", "t0=2x5x8x3")["outputs"][0]["shape"] == [2, 3, 4, 4]
    assert report("verify", "--shape", "t0=2x5x8x3")["agrees"]
    report("compile", "--shape", "t0=2x5x8x3", "--output", tmp_path / "conv.chv")
    assert_runs(chervil.load(tmp_path / "conv.chv"), file, OTHER)
