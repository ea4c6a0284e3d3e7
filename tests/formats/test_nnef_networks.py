"""Whole networks go from ONNX to NNEF and back."""

import numpy as np
import onnx
import pytest
from formats.nnef_support import in_tract

import chervil
from benchmarks import cases, networks
from chervil.cli.subprocess_runner import open_onnxruntime


@pytest.mark.parametrize("network", [networks.resnet50, networks.mobilenetv2])
def test_a_round_trip_keeps_the_answer(tmp_path, network):
    source, middle, back = (tmp_path / name for name in ("source.onnx", "model.nnef", "back.onnx"))
    feed = cases.images(1)
    onnx.save(network(), source)
    chervil.write(chervil.optimize(chervil.read(source, {name: x.shape for name, x in feed.items()})), middle)
    chervil.write(chervil.optimize(chervil.read(middle)), back)
    expected, returned = (open_onnxruntime(str(path), threads=1)(feed)["logits"] for path in (source, back))
    for logits in (returned, in_tract(middle, feed.values())[0], chervil.compile(middle).run(feed)["logits"]):
        np.testing.assert_allclose(logits, expected, 0, 1e-4 * np.abs(expected).max(), strict=True)
