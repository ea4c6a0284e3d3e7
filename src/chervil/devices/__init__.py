"""Devices. Each is a folder with a `Device` subclass, and one entry in `KINDS`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from chervil.devices.device import Capabilities, Device, Hardware, OpenOptions
from chervil.errors import DeviceError, UnsupportedError


class Kind(NamedTuple):
    device_class: str  # "module:Class", imported on first use
    is_numbered: bool = False  # a machine may have several, as "cuda:1"
    auto_rank: int = 0  # "auto" takes the real device of the highest rank, and none of rank 0
    auto_check: str = ""  # "module:function" of a kind and a number, which raises DeviceError for an unfit device


_GPU = Kind("chervil.devices.gpu:Gpu", is_numbered=True, auto_check="chervil.devices.gpu.discovery:expect_usable")
KINDS = {
    "cpu": Kind("chervil.devices.cpu:Cpu"),
    "webgpu": _GPU._replace(auto_rank=2),
    "opencl": _GPU._replace(auto_rank=1),
    "cuda": _GPU._replace(auto_rank=3),
    "openvx": Kind("chervil.devices.openvx.device:OpenVx"),
    "xla": Kind("chervil.devices.xla.device:Xla", is_numbered=True),
}


def resolve(name: str) -> str:
    """The canonical name of a device: its kind, with its number unless that is 0."""
    if name == "auto":
        kinds = sorted((kind for kind in KINDS if KINDS[kind].auto_rank), key=lambda kind: -KINDS[kind].auto_rank)
        return next((found for kind in kinds for found in usable(kind)), "cpu")
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,9}))?", name)
    if not match or match[1] not in KINDS or not (KINDS[match[1]].is_numbered or match[2] in (None, "0")):
        raise DeviceError(f"there is no device {name!r}; this release has {', '.join(map(repr, KINDS))} and 'auto'")
    return f"{match[1]}:{number}" if (number := int(match[2] or 0)) else match[1]


def usable(kind: str) -> Iterator[str]:
    """The canonical names of the devices of a kind that "auto" may take.

    It passes over software drivers, which the CPU's own kernels always beat, and GPUs that cannot be compiled for.
    """
    try:
        found = discover(kind)
    except DeviceError:
        return
    for number in (number for number, hardware in enumerate(found) if not hardware.is_software):
        with suppress(DeviceError):
            if check := KINDS[kind].auto_check:
                _imported(check)(kind, number)
            yield resolve(f"{kind}:{number}")


def device_class(name: str) -> type[Device]:
    """For a canonical name."""
    found: type[Device] = _imported(KINDS[name.partition(":")[0]].device_class)
    return found


def capabilities_of(name: str) -> Capabilities:
    """Those of the kind, without opening a device."""
    return device_class(resolve(name)).capabilities


def discover(kind: str) -> list[Hardware]:
    return device_class(kind).discover(kind)


def accepts_budget(name: str) -> bool:
    """The name "auto" does, and ignores it where it leads to a device that takes none."""
    return name == "auto" or capabilities_of(name).has_memory_budget


def open_device(name: str, options: OpenOptions | None = None) -> Device:
    options, found = options or OpenOptions(), device_class(canonical := resolve(name))
    if options.memory_budget is not None and not accepts_budget(name):
        raise UnsupportedError(f"memory_budget is not supported on {found.title}; it bounds the memory of a GPU")
    return found.open(canonical, options)


def _imported(path: str) -> Any:
    module, _, attribute = path.partition(":")
    return getattr(import_module(module), attribute)
