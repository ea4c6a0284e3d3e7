"""The standard's node tests, and the page that lists the operators."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from formats.onnx_support import assert_same, read, run
from onnx.backend.test.loader import load_model_tests

from chervil.errors import UnsupportedError
from chervil.formats.onnx import manual

# Their stored answers are one generator's draws.
RANDOM = re.compile("bernoulli|training_dropout(?!_zero)")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def arrays(x):
    if isinstance(x, list):
        return list(map(arrays, x))
    return x if x is None else onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


@pytest.mark.parametrize(("symbolic", "floor"), [(False, 2180), (True, 1500)])
def test_each_node_test_is_right_or_refused(cases, symbolic, floor):
    right, wrong = 0, []
    for case in cases:
        if RANDOM.search(case.name) or (symbolic and "expanded" in case.name):
            continue
        # The zeros of a Fourier transform are sums of large terms.
        atol = 1e-3 if re.search("dft|stft", case.name) else max(case.atol, 1e-6)
        try:
            read(case.model).check()
            for inputs, outputs in case.data_sets:
                feed = dict(zip((x.name for x in case.model.graph.input), map(arrays, inputs)))
                assert_same(run(case.model, feed, symbolic), list(map(arrays, outputs)), 1e-3, atol)
            right += 1
        except UnsupportedError:
            pass
        except Exception as error:
            wrong.append(f"{case.name}: {error!r:.300}")
    assert not wrong
    assert right >= floor


def test_the_page_of_operators_is_current():
    assert (Path(__file__).parents[2] / "docs" / "operators.md").read_text("utf-8") == manual.page()
