"""The choice of what a default run leaves out."""

from pathlib import Path

import pytest

SUITE = """
import pytest
from selection import exhaustive, seeds

@pytest.mark.rotate("a", "b", "c")
@pytest.mark.parametrize("on", ["cpu", "a", "b", "c"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_rotated(size, on): ...

@pytest.mark.parametrize("seed", seeds(2))
def test_random(seed): ...

@pytest.mark.parametrize(("size", "on"), [(1, "cpu"), exhaustive(1, "a"), exhaustive(2, "a")])
def test_marked(size, on): ...

@pytest.mark.exhaustive
def test_alone(): ...
"""


@pytest.fixture
def chosen(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.syspathinsert(Path(__file__).parent)
    pytester.makepyfile(test_suite=SUITE)

    def collect(*arguments):
        run = pytester.inline_run("-p", "selection", "--collect-only", *arguments)
        return [item.name for item in run.getcall("pytest_collection_finish").session.items]

    return collect


def test_each_case_runs_on_one_device_of_a_rotation_and_each_device_gets_a_case(chosen):
    runs = [name[len("test_rotated[") : -1].split("-") for name in chosen() if "rotated" in name]
    assert sorted(size for size, on in runs if on == "cpu") == ["1", "2", "3"]
    sizes, devices = map(sorted, zip(*(run for run in runs if run[1] != "cpu")))
    assert (sizes, devices) == (["1", "2", "3"], ["a", "b", "c"])


def test_only_repetitions_are_left_out(chosen):
    others = [name for name in chosen() if "rotated" not in name]
    assert others == ["test_random[0]", "test_random[1]", "test_marked[1-cpu]", "test_marked[2-a]", "test_alone"]


def test_the_flag_runs_everything(chosen):
    assert len(chosen("--exhaustive")) == 12 + 4 + 3 + 1


def test_a_named_test_always_runs(chosen):
    assert len(chosen("test_suite.py::test_rotated")) == 12
    names = [f"test_rotated[1-{on}]" for on in "abc"] + ["test_random[0]", "test_random[3]"]
    assert chosen(*(f"test_suite.py::{name}" for name in names)) == names


def test_every_case_that_a_filter_leaves_runs(chosen):
    assert chosen("-k", "rotated and b]") == [f"test_rotated[{size}-b]" for size in (1, 2, 3)]
