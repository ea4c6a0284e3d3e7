"""One handler for each device and process, chosen by where the device keeps tensors."""

from collections.abc import Callable, Hashable
from functools import partial

from chervil.devices import device_class, resolve
from chervil.devices.device import Device, OpenOptions
from chervil.eager.handlers import GpuHandler, HostHandler
from chervil.eager.offloading import OffloadingHandler
from chervil.eager.protocol import Handler
from chervil.errors import InputError, UnsupportedError
from chervil.runtime.cache.disk import Cache, memoized

_HANDLERS: dict[str, Callable[[Device], Handler]] = {
    "host": HostHandler,
    "device": GpuHandler,
    "offloaded": OffloadingHandler,
}

_open: dict[Hashable, Handler] = {}


def open_handler(device: object) -> Handler:
    if not isinstance(device, str):
        raise InputError(f"device must be a name such as 'cpu', not {device!r:.80}")
    if handler := _open.get(device):  # its name is its connection
        return handler
    kind = device_class(name := resolve(device))
    if kind.capabilities.tensors is None:
        raise UnsupportedError(f"{name!r} runs whole models and holds no Tensors; use the CPU or a GPU's own device")
    if (handler := _open.get(connection := kind.connection(name))) is None:
        for lost in [key for key, x in list(_open.items()) if x.is_lost]:
            _open.pop(lost, None)
        opened = kind.open(name, OpenOptions(memoize=partial(memoized, Cache(None, 1))))
        handler = _open.setdefault(connection, _HANDLERS[kind.capabilities.tensors](opened))
    return handler
