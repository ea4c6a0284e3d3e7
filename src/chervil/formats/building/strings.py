"""Operators on strings, which run on the host."""

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building.region import Region
from chervil.ir import build
from chervil.ir.dtypes import OBJECT, DType
from chervil.ir.graph import Value
from chervil.ir.hosted import regex
from chervil.ir.ops import expect


def expect_strings(*operands: Value) -> None:
    for x in operands:
        expect(x.dtype == OBJECT, f"expected strings, not {x.type}")


def pairwise(region: Region, function: str, dtype: DType, a: Value, b: Value) -> Value:
    """A host function of two strings, with broadcasting."""
    expect_strings(a, b)
    return region.host(function, build.line_up(a, b), [(dtype, build.broadcast_shape(a.shape, b.shape))])[0]


def checked_pattern(region: Region, pattern: str) -> Value:
    """A regular expression as a scalar string. If RE2 rejects it, that is an error now and not in the first run."""
    try:
        regex.compiled(pattern)
    except ValueError as error:
        raise ModelError(str(error)) from None
    return region.tensor(np.array(pattern, object))
