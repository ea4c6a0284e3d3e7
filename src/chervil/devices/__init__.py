"""Devices. Each is a folder with a `Device` subclass, and one entry in `KINDS`."""

import re
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from chervil.devices.device import Capabilities, Device, Hardware, OpenOptions
from chervil.errors import DeviceError, UnsupportedError


class Kind(NamedTuple):
    device_class: str  # "module:Class", imported on first use
    is_numbered: bool = False  # a machine may have several, as "cuda:1"
    auto_rank: int = 0  # "auto" takes the real device of the highest rank, and none of rank 0
    auto_needs: str = ""  # a distribution without which "auto" tries it last


KINDS = {
    "cpu": Kind("chervil.devices.cpu:Cpu"),
    "webgpu": Kind("chervil.devices.gpu:Gpu", is_numbered=True, auto_rank=2),
    "opencl": Kind("chervil.devices.gpu:Gpu", is_numbered=True, auto_rank=1),
    # Another package may have brought CUDA's bindings without its compiler.
    "cuda": Kind("chervil.devices.gpu:Gpu", is_numbered=True, auto_rank=3, auto_needs="nvidia-cuda-nvrtc"),
    "openvx": Kind("chervil.devices.openvx.device:OpenVx"),
    "xla": Kind("chervil.devices.xla.device:Xla", is_numbered=True),
}


def resolve(name: str) -> str:
    """The canonical name of a device: its kind, with its number unless that is 0."""
    if name == "auto":
        for kind in _fastest_first():
            with suppress(DeviceError):
                if not discover(kind)[0].is_software:  # which the CPU's own kernels always beat
                    return kind
        return "cpu"
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,9}))?", name)
    if not match or match[1] not in KINDS or not (KINDS[match[1]].is_numbered or match[2] in (None, "0")):
        raise DeviceError(f"there is no device {name!r}; this release has {', '.join(map(repr, KINDS))} and 'auto'")
    return f"{match[1]}:{number}" if (number := int(match[2] or 0)) else match[1]


def device_class(name: str) -> type[Device]:
    """For a canonical name."""
    module, _, attribute = KINDS[name.partition(":")[0]].device_class.partition(":")
    found: type[Device] = getattr(import_module(module), attribute)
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


def _fastest_first() -> list[str]:
    from importlib.metadata import distributions

    def rank(kind: Kind) -> int:
        return kind.auto_rank if not kind.auto_needs or any(distributions(name=kind.auto_needs)) else 0

    return sorted((name for name, kind in KINDS.items() if kind.auto_rank), key=lambda name: -rank(KINDS[name]))
