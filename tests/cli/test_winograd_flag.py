"""--no-winograd."""

from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _convolution(model):
    weights = ", ".join(map(str, np.random.default_rng(0).standard_normal(16 * 16 * 9)))
    model(f"""(float[1, 16, 8, 8] x) => (float[1, 16, 6, 6] y) <float[16, 16, 3, 3] w = {{{weights}}}>
        {{ y = Conv(x, w) }}""")


def test_a_compiled_file_keeps_the_flag_until_another_replaces_it(cli):
    def uses_winograd(*arguments):
        return "conv_winograd" in cli("inspect", *arguments, "--json").stdout

    assert uses_winograd("m.onnx") and not uses_winograd("m.onnx", "--no-winograd")
    cli("compile", "m.onnx", "-o", "m.chv", "--no-winograd")
    assert not uses_winograd("m.chv") and uses_winograd("m.chv", "--winograd")
    cli("verify", "m.onnx", "--no-winograd", "--against", "evaluator")


def test_an_export_obeys_the_flag_or_the_file(cli):
    def weights(*arguments):
        cli("export", *arguments, "--target", "aarch64-linux-gnu", "--output", "out")
        return Path("out/m.weights").stat().st_size

    cli("compile", "m.onnx", "-o", "m.chv", "--no-winograd")
    assert weights("m.chv") == weights("m.onnx", "--no-winograd") < weights("m.onnx") / 3
