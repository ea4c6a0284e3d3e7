"""Fixtures for the whole suite."""

import os
import re
import shutil
from pathlib import Path

import gpus
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# ONNX Runtime reports its use over the network unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


# Building shaders is most of the suite's time, so machines that share a printer take turns at a test's cases.
TURNS = (("webgpu", "browser"), ("opencl", "cuda", "opencl-card", "cuda", None))


def _spare_builds(items):
    tests = {}
    for item in items:
        arguments = getattr(getattr(item, "callspec", None), "params", {})
        for family in (x for x in TURNS if arguments.get("on") and arguments["on"] in x):
            case = repr([value for name, value in arguments.items() if name != "on"])
            tests.setdefault((item.function, family), {}).setdefault(case, {})[arguments["on"]] = item
    # Older lavapipe takes most of a minute over these two.
    spare = [x for x in items if x.name.startswith("test_runs_wholly") and re.search("(resnet50|vit).*webgpu", x.name)]
    for (_, family), cases in tests.items():
        for number, own in enumerate(cases.values() if len(cases) > 2 else ()):
            turns = [x for x in family if x is None or x in own]
            spare += [item for on, item in own.items() if len(own) > 1 and on != turns[number % len(turns)]]
    return spare


def pytest_collection_modifyitems(config, items):
    if gpus.THOROUGHNESS == 1:
        config.hook.pytest_deselected(items=(spare := _spare_builds(items)))
        items[:] = sorted(set(items) - set(spare), key={item: n for n, item in enumerate(items)}.get)
    for item in items:
        arguments = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(x, str) and x in gpus.MACHINES for x in arguments):
            item.add_marker("gpu")


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """Keeps tests, and the processes that they start, out of the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHERVIL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def lacking():
    return gpus.lacking


@pytest.fixture(params=gpus.KINDS)
def gpu(request):
    """The name of each kind of GPU that has a driver, as `chervil.compile` takes it."""
    gpus.driver_for(request.param)
    return request.param


@pytest.fixture(scope="session")
def tool(lacking):
    """`tool(name)` is the path of a program that the test needs."""
    return lambda name: shutil.which(name) or lacking(f"{name} is not installed")


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test data beside the checkout. It is optional, even in CI."""
    if not SHARED.is_dir():
        pytest.skip("there is no ../shared folder")
    return SHARED
