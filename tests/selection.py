"""Chooses the devices that each case runs on. No case is ever left out.

A case is a test with its arguments, apart from the device and the random seed. Two markers let a default run skip
repetitions of a case, and `--exhaustive` or naming a test on the command line runs them all.
"""

import zlib
from collections import defaultdict

import pytest

# The arguments that tell the repetitions of one case apart.
DEVICE_ARGUMENTS = ("on", "gpu", "isa", "backend", "device")
SEED_ARGUMENT = "seed"


def seeds(count, first=0):
    """Values for a `seed` argument: `count` of them, and as many again for an exhaustive run."""
    return [*range(first, first + count), *map(exhaustive, range(first + count, first + 2 * count))]


def exhaustive(*values):
    """A parameter set that only repeats a case on another device or with another seed."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case on every device, with more seeds")


def pytest_configure(config):
    config.addinivalue_line("markers", "rotate(*devices): by default, each case runs on one of these devices")
    config.addinivalue_line("markers", "exhaustive: a repetition that is skipped by default, if its case runs anyway")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that every case that they leave runs
def pytest_collection_modifyitems(config, items):
    if config.option.exhaustive:
        return
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        tests[item.nodeid.partition("[")[0]][_case(item)].append(item)
    dropped = set()
    for test, cases in tests.items():
        for turn, repetitions in enumerate(cases.values(), zlib.crc32(test.encode())):
            dropped.update(set(repetitions) - _kept(repetitions, turn))
    dropped -= _named(config, dropped)
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


def _arguments(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _case(item):
    """Values are told apart by identity, since pytest hands the same objects to every repetition."""
    return tuple(id(x) for name, x in _arguments(item).items() if name not in (*DEVICE_ARGUMENTS, SEED_ARGUMENT))


def _device(item):
    return next((x for name, x in _arguments(item).items() if name in DEVICE_ARGUMENTS), None)


def _kept(repetitions, turn):
    kept = [item for item in repetitions if not item.get_closest_marker("exhaustive")] or repetitions
    for marker in kept[0].iter_markers("rotate"):
        by_seed = defaultdict(list)
        for item in kept:
            if _device(item) in marker.args:
                by_seed[_arguments(item).get(SEED_ARGUMENT)].append(item)
        for number, rivals in enumerate(by_seed.values(), turn):
            kept = [item for item in kept if item not in rivals or item is rivals[number % len(rivals)]]
    return set(kept)


def _named(config, items):
    """The items that an argument such as `file.py::test` or `file.py::test[case]` names."""
    arguments = [argument.partition("::") for argument in config.args]
    names = {((config.invocation_params.dir / path).resolve(), name) for path, _, name in arguments if name}
    return {x for x in items if not names.isdisjoint({(x.path.resolve(), x.name), (x.path.resolve(), x.originalname)})}
