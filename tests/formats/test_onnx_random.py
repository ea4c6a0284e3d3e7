"""Random models, each at several sizes, against ONNX Runtime."""

import numpy as np
import pytest
from formats.onnx_support import assert_same, run_onnxruntime
from formats.random_models import EXAMPLE, Maker
from selection import seeds

import chervil


@pytest.mark.parametrize("seed", seeds(15, first=1000))
def test_a_random_model(seed):
    maker = Maker(seed)
    model = maker.model(6)
    engine = chervil.compile(model, threads=1, buckets=None if seed % 3 else "pow2")
    for sizes in (EXAMPLE, {"n": 1, "m": 6}, {"n": 9, "m": 17}):
        feed = maker.feed(sizes)
        try:
            expected = run_onnxruntime(model, feed)
        except Exception:  # a model need only fit the sizes that it was grown on
            assert sizes != EXAMPLE
            continue
        try:
            outputs = engine.run(feed)
        except chervil.InputError as error:  # ONNX Runtime also pools an input that is smaller than the window
            assert sizes != EXAMPLE and "a window and its padded input" in str(error)
            continue
        for got, wanted in zip(outputs.values(), expected, strict=True):
            assert_same([got], [wanted], 1e-3, 2e-4 * np.abs(wanted).max(initial=1))
