"""Drivers for the tests: a stand-in that gcc builds, and the real one that CHERVIL_OPENVX_LIBRARY names."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
REAL = os.environ.get("CHERVIL_OPENVX_LIBRARY")


@pytest.fixture(scope="session")
def build_stand_in(tool, tmp_path_factory):
    def build(*flags):
        path = tmp_path_factory.mktemp("driver") / "libopenvx.so"
        command = [tool("gcc"), "-shared", "-fPIC", *flags, f"-I{HERE}", HERE / "stand_in.c", "-o", path, "-lm"]
        subprocess.run(command, check=True)
        return path

    return build


@pytest.fixture(scope="session")
def _stand_in(build_stand_in):
    return build_stand_in()


@pytest.fixture
def stand_in(_stand_in, monkeypatch):
    monkeypatch.setenv("CHERVIL_OPENVX_LIBRARY", str(_stand_in))
    return _stand_in


@pytest.fixture
def faulty(_stand_in, monkeypatch, tmp_path):
    """`faulty(faults)` sets up a stand-in with these faults. It has a path of its own, so it is probed anew."""

    def install(faults):
        monkeypatch.setenv("STAND_IN_FAULT", faults)
        monkeypatch.setenv("CHERVIL_OPENVX_LIBRARY", path := str(shutil.copy(_stand_in, tmp_path)))
        return Path(path)

    return install


@pytest.fixture
def real():
    """No registry has one, so these tests skip in CI too."""
    if not REAL:
        pytest.skip("there is no OpenVX driver: CHERVIL_OPENVX_LIBRARY is not set")
    return Path(REAL)


@pytest.fixture(params=["stand_in", "real"])
def driver(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def khronos_headers():
    if not (folder := os.environ.get("CHERVIL_OPENVX_INCLUDE")):
        pytest.skip("CHERVIL_OPENVX_INCLUDE does not name the folder that holds Khronos's VX/vx.h")
    return Path(folder)
