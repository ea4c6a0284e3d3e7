"""Lists a machine's GPUs without loading their drivers into this process, which could then no longer fork safely."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from glob import glob
from importlib.util import find_spec
from typing import NamedTuple

from chervil.devices import discover, usable
from chervil.errors import DeviceError

_PACKAGES = {"cuda": "cuda", "webgpu": "wgpu", "opencl": "pyopencl"}
# On Linux, every GPU's driver opens one of these.
_DEVICE_FILES = ("nv[ihg]*", "dri/*", "kfd", "dxg", "mali*", "kgsl*", "galcore")
_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from chervil.devices import survey; survey.report()"
_TIMEOUT_SECONDS = 60


class ListedGpu(NamedTuple):
    name: str  # canonical
    description: str
    is_software: bool
    is_usable: bool  # not a card that is too old, or that lacks its compiler


def gpus(kind: str, with_software: bool, may_load: bool) -> list[ListedGpu]:
    """In the order of their numbers. `may_load` is for a caller that will open one."""
    if f"chervil.devices.{kind}.driver" in sys.modules:
        found = _discovered(kind)
    elif not find_spec(_PACKAGES[kind]) or not (with_software or _may_have_card()):
        found = []
    elif may_load or (surveyed := _surveyed()) is None:
        found = _discovered(kind)
    else:
        found = surveyed[kind]
    return [gpu for gpu in found if with_software or not gpu.is_software]


def report() -> None:
    print(f"\n{json.dumps({kind: _discovered(kind) for kind in _PACKAGES})}")


def _discovered(kind: str) -> list[ListedGpu]:
    try:
        found = {f"{kind}:{number}".removesuffix(":0"): gpu for number, gpu in enumerate(discover(kind))}
    except DeviceError:
        return []
    fit = set(usable(kind))
    return [ListedGpu(name, x.description, x.is_software, x.is_software or name in fit) for name, x in found.items()]


@cache
def _may_have_card() -> bool:
    return sys.platform != "linux" or any(glob(f"/dev/{pattern}") for pattern in _DEVICE_FILES)


@cache
def _surveyed() -> dict[str, list[ListedGpu]] | None:
    """What a child process finds: nothing, if a driver crashes or hangs. None if no Python can be started."""
    import subprocess

    if getattr(sys, "frozen", False) or not os.path.basename(sys.executable or "").lower().startswith("python"):
        return None
    with suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        command = [sys.executable, "-c", _CHILD, *map(str, sys.path)]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
        found = json.loads(child.stdout.splitlines()[-1])
        return {kind: [ListedGpu(*fields) for fields in found[kind]] for kind in _PACKAGES}
    return {kind: [] for kind in _PACKAGES}
