"""The test programs of openxla/stablehlo."""

from importlib.util import find_spec

import numpy as np
import pytest
from formats.stablehlo_corpus import LEFT_OUT, fault_of, programs, verdict

import chervil

PARTS = 16


@pytest.fixture(scope="module")
def corpus(shared, lacking):
    if not find_spec("jaxlib"):
        lacking("jaxlib is not installed")
    return programs(shared / "data" / "stablehlo" / "testdata.tar.xz")


@pytest.mark.parametrize("part", range(PARTS))
def test_programs_are_right_unless_they_are_left_out(corpus, part):
    names = list(corpus)[part::PARTS]
    verdicts = {name: verdict(corpus[name]) for name in names}
    expected = {name: "refused" if LEFT_OUT.search(corpus[name]) else "right" for name in names}
    assert names
    assert {name: found for name, found in verdicts.items() if found[0] != expected[name]} == {}


def test_a_wrong_answer_would_be_seen(corpus):
    assert verdict(corpus["abs_float32_20_20"].replace("stablehlo.abs", "stablehlo.negate"))[0] == "wrong"
    assert fault_of(np.float32([1, 2]), np.float32([1, 2.001]), "close")


def test_a_program_runs_as_it_is(corpus):
    (result,) = chervil.compile(corpus["abs_float32_20_20"].encode()).run({}).values()
    assert result.shape == (20, 20) and result.min() > 0
