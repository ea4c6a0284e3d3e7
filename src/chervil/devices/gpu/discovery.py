"""Finds the GPUs of each kind, and opens each once for the process."""

import os
import threading
from importlib import import_module

from chervil.devices.gpu.driver import FORKED, Adapter, Driver
from chervil.errors import DeviceError
from chervil.installing import missing_extra

_lock = threading.RLock()
_adapters: dict[str, list[Adapter]] = {}
_drivers: dict[str, Driver] = {}
_loaded_in: dict[str, int] = {}


def adapters(kind: str) -> list[Adapter]:
    """At least one, real GPUs first. Otherwise a DeviceError says what to install."""
    if _loaded_in.get(kind, os.getpid()) != os.getpid():
        raise DeviceError(FORKED)
    with _lock:
        if kind not in _adapters:
            try:
                module = import_module(f"chervil.devices.{kind}.driver")
            except ImportError as error:
                advice = missing_extra(f"the device {kind!r}", kind, error)
                advice += " (for a driver or a PyTorch of CUDA 12, the extra is 'cuda12')" * (kind == "cuda")
                raise DeviceError(advice) from None
            _loaded_in[kind] = os.getpid()
            _adapters[kind] = sorted(module.adapters(), key=lambda adapter: adapter.is_software)
        return _adapters[kind]


def expect_usable(kind: str, number: int) -> None:
    """Raises DeviceError if no model could be compiled for this GPU. It does not open it."""
    adapters(kind)[number].check()


def open_driver(name: str) -> Driver:
    """For a resolved name. A device that was lost is opened anew."""
    kind, _, number = name.partition(":")
    found = adapters(kind)
    if int(number or 0) >= len(found):
        known = ", ".join(f"'{kind}:{position}' ({adapter.description})" for position, adapter in enumerate(found))
        raise DeviceError(f"there is no device {name!r}; this machine has {known}")
    with _lock:
        if name not in _drivers or _drivers[name].loss:
            _drivers[name] = found[int(number or 0)].open(name)
        return _drivers[name]
