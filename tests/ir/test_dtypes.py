import ml_dtypes
import numpy as np
import pytest

from chervil.ir import dtypes

NUMBERS = [name for name in (*dtypes.NAMES, *dtypes.NARROW_NAMES) if name != "bool"]


@pytest.mark.parametrize("name", NUMBERS)
def test_ranges_are_those_of_ml_dtypes(name):
    dtype = dtypes.from_name(name)
    info = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype)
    assert dtypes.finite_range(dtype) == (float(info.min), float(info.max))
    if "int" in name:
        assert dtypes.integer_range(dtype) == (info.min, info.max)


def test_bool_is_0_or_1():
    assert dtypes.integer_range(np.dtype(bool)) == (0, 1)
