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
from chervil.formats.onnx.operators import OPERATORS


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


@pytest.mark.parametrize(("symbolic", "floor"), [(False, 1890), (True, 1295)])
def test_each_node_test_is_right_or_refused(cases, symbolic, floor):
    right, wrong, tried = 0, [], set()
    for case in cases:
        if symbolic and "expanded" in case.name:
            continue
        # The zeros of a Fourier transform are sums of large terms.
        atol = 1e-3 if re.search("dft|stft", case.name) else max(case.atol, 1e-6)
        try:
            read(case.model).check()
            for inputs, outputs in case.data_sets:
                feed = dict(zip((x.name for x in case.model.graph.input), arrays(inputs)))
                assert_same(run(case.model, feed, symbolic), arrays(outputs), 1e-3, atol)
            right += 1
            tried.update(node.op_type for node in case.model.graph.node)
        except UnsupportedError:
            pass
        except Exception as error:
            wrong.append(f"{case.name}: {error!r:.300}")
    assert not wrong
    assert right >= floor
    assert set(OPERATORS) - tried <= {"GlobalLpPool"}


def test_the_page_of_operators_is_current():
    assert (Path(__file__).parents[2] / "docs" / "operators.md").read_text("utf-8") == manual.page()
