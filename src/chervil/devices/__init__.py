"""Devices. Each is a target, a renderer, a compiler, an allocator and a launcher."""

from chervil.devices.device import Device
from chervil.errors import DeviceError


def open_device(name: str) -> Device:
    if name not in ("cpu", "cpu:0", "auto"):
        raise DeviceError(f"there is no device {name!r}; this release has 'cpu'")
    from chervil.devices.cpu import Cpu

    return Cpu()
