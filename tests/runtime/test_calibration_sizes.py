"""Calibration feeds may have the sizes with which `shapes` overrides a TFLite file's own."""

import numpy as np
import pytest
from formats.tflite_steps import File, litert_steps, reals, seeded  # noqa: F401
from typer.testing import CliRunner

import chervil
from chervil.cli.app import app


@pytest.fixture
def file():
    file = File()
    operands = [file.input(reals(1, 6, 6, 8)), file.constant(reals(4, 3, 3, 8)), file.constant(reals(4))]
    file.apply("CONV_2D", operands, [file.tensor(np.float32, (1, 3, 3, 4))], "Conv2D", strideW=2, strideH=2)
    return file


def test_int8_is_calibrated_at_an_overridden_shape(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((exact,),) = litert_steps(file, [[x := reals(2, 5, 8, 8)]])
    engine = chervil.compile(bytes(file), shapes={"t0": x.shape}, precision="int8", calibration=[{"t0": x}])
    (got,) = engine.run({"t0": x}).values()
    assert 1e-4 < np.abs(got - exact).max() / np.abs(exact).max() < 0.04

    (tmp_path / "m.tflite").write_bytes(bytes(file))
    np.save("x.npy", x)
    flags = "run m.tflite -i x.npy --shape t0=2x5x8x8 -o y.npy --precision int8 --calibration x.npy"
    result = CliRunner().invoke(app, flags.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    np.testing.assert_array_equal(np.load("y.npy"), got)


def test_a_feed_that_fits_no_layer_is_refused(file):
    with pytest.raises(chervil.InputError, match=r"calibration feed 0: .* do not fit the model"):
        chervil.compile(bytes(file), precision="int8", calibration=[{"t0": reals(1, 8, 6, 5)}])
