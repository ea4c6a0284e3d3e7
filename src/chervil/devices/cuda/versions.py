"""Which release of CUDA is installed, and what it needs.

The bindings load the NVRTC of their own major version. Its cubins run on any driver of that major version or a later
one, but its PTX needs a driver that is at least as new as it is.
"""

from functools import cache
from importlib import metadata
from typing import NamedTuple

from cuda.bindings import driver as bindings

from chervil.errors import DeviceError
from chervil.installing import extra_command


class Release(NamedTuple):
    extra: str
    nvrtc_distribution: str
    min_driver: int  # in NVIDIA's numbering of drivers


RELEASES = {12: Release("cuda12", "nvidia-cuda-nvrtc-cu12", 525), 13: Release("cuda", "nvidia-cuda-nvrtc", 580)}
MAJOR: int = bindings.CUDA_VERSION // 1000
_MIN_NVRTC = (12, 4)  # for --minimal


def install_extra(major: int) -> str:
    extra = RELEASES.get(major, RELEASES[13]).extra
    return f"install the extra {extra!r} with: {extra_command(extra)}"


def install_driver() -> str:
    return f"install NVIDIA's driver, release {RELEASES[MAJOR].min_driver} or newer"


def expect_bindings() -> None:
    if MAJOR not in RELEASES:
        raise DeviceError(f"the installed cuda-bindings are for CUDA {MAJOR}, not 12 or 13; {install_extra(MAJOR)}")


def expect_driver(version: tuple[int, int]) -> None:
    if version[0] < MAJOR:
        problem = f"NVIDIA's driver is too old: it supports CUDA {show(version)}, not {MAJOR}"
        alternative = f", or {install_extra(version[0])}" if version[0] in RELEASES else ""
        raise DeviceError(f"{problem}; {install_driver()}{alternative}")


def expect_nvrtc() -> None:
    if (version := nvrtc_version()) is None:
        raise missing_nvrtc()
    if version[0] != MAJOR or version < _MIN_NVRTC:
        problem = f"NVRTC {show(version)} does not suit the device 'cuda' with the bindings of CUDA {MAJOR}"
        raise DeviceError(f"{problem}; {install_extra(MAJOR)}")


def missing_nvrtc() -> DeviceError:
    return DeviceError(f"the device 'cuda' lacks its compiler, NVRTC {MAJOR}; {install_extra(MAJOR)}")


@cache
def nvrtc_version() -> tuple[int, ...] | None:
    """A wheel tells it without the library being loaded, which a warm start must not wait for."""
    for wheel in metadata.distributions(name=RELEASES[MAJOR].nvrtc_distribution):
        return tuple(int(x) for x in wheel.version.split(".") if x.isdigit())
    from cuda.bindings import nvrtc

    try:
        status, *version = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):  # the first call loads the library
        return None
    return None if status else tuple(version)


def show(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
