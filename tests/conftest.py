"""Fixtures for the whole suite."""

import gc
import os
import shutil
from pathlib import Path

import gpus
import pytest

from chervil.ir.kernel import verify

pytest_plugins = ["selection", "pytester"]

SHARED = Path(__file__).resolve().parents[2] / "shared"

# ONNX Runtime reports its use over the network unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Every kernel is verified: those that tests build, in their subprocesses too, and those that collection builds.
os.environ[verify.SWITCH] = "1"


@pytest.hookimpl(tryfirst=True)  # before -m
def pytest_collection_modifyitems(items):
    for item in items:
        arguments = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(x, str) and x in gpus.MACHINES for x in arguments):
            item.add_marker("gpu")


def pytest_collection_finish():
    """The oracles' modules hold millions of objects, which every full collection of garbage would walk."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """Keeps tests, and the processes that they start, out of the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHERVIL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def no_gc():
    """A collection can start at any allocation, and it runs other tests' finalizers and JAX's callback."""
    gc.disable()
    yield
    gc.enable()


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


@pytest.fixture(scope="session")
def page(tool):
    """A page in Chromium. Its GPUs are SwiftShader, which is software."""
    from benchmarks.browser import open_page

    with open_page(tool("chromium")) as opened:
        yield opened
