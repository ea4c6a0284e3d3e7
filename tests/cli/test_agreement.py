from math import inf, nan

import ml_dtypes
import numpy as np
import pytest

from chervil.cli.agreement import compare


@pytest.mark.parametrize(
    ("got", "expected", "error", "agrees"),
    [
        ([1.0, 100.001], [1.0, 100.0], 1e-5, True),
        ([2.0, 100.0], [1.0, 100.0], 1e-2, False),
        ([nan, inf, -inf], [nan, inf, -inf], 0, True),
        ([inf, 2.0], [inf, 1.0], 1, False),
        ([nan], [1.0], inf, False),
        ([1.0], [nan], inf, False),
        ([-inf], [inf], inf, False),
        ([0.5], [0.0], 0.5, False),
        ([2**60 + 1], [2**60], 2**-60, False),
        ([-3], [2], 2.5, False),
        ([True], [False], 1, False),
        ([1], [1.0], inf, False),
        ([[1.0]], [1.0], inf, False),
        ([], [], 0, True),
        (["a", "b"], np.array(["a", "b"], object), 0, True),
        (["a", "b"], ["a", "c"], inf, False),
        (np.array([-8], ml_dtypes.int4), np.array([4], ml_dtypes.int4), 3, False),
        (3.0, 2.0, 0.5, False),
        (np.array([129], ml_dtypes.bfloat16), np.array([128], ml_dtypes.bfloat16), 1 / 128, True),
    ],
)
def test_errors(got, expected, error, agrees):
    (difference,) = compare({"y": np.array(got)}, {"y": np.array(expected)})
    assert (difference.error, difference.agrees) == (pytest.approx(error, rel=1e-6, abs=0), agrees)


def test_a_missing_output_disagrees_at_any_tolerance():
    assert not compare({}, {"y": np.zeros(1)}, inf)[0].agrees


def test_sequences_and_optionals():
    one, two = np.ones(1), np.full(1, 2.0)
    values = [one, two, [one], [one, one], [one, two], None]
    for i, got in enumerate(values):
        assert [compare({"y": got}, {"y": x})[0].agrees for x in values] == [i == j for j in range(len(values))]
