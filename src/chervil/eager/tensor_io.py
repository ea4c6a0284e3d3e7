"""Tensors and DLPack objects as an engine's inputs, and its outputs as tensors. No driver means the CPU."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from chervil.devices.gpu.driver import DeviceArray, Driver
from chervil.eager import dlpack, intake
from chervil.eager.handlers import handler_of, open_handler
from chervil.eager.tensor import Tensor
from chervil.eager.views import View
from chervil.ir.dtypes import Array


def as_input(value: Any, driver: Driver | None) -> Array | DeviceArray:
    """What is on the driver's device stays there."""
    handler = handler_of(driver)
    found = value._view if isinstance(value, Tensor) else dlpack.borrow(value, handler)
    if not isinstance(found, View):
        return found
    dense: Array | DeviceArray = handler.dense(found) if found.handler is handler else np.asarray(value)
    return dense


def as_tensors(
    outputs: Mapping[str, Any], objects: Iterable[str], device: str, driver: Driver | None
) -> dict[str, Any]:
    """The outputs that are named in `objects` stay as they are."""
    handler, kept = handler_of(driver) if driver else open_handler(device), set(objects)
    return {name: value if name in kept else Tensor(handler.adopt(value)) for name, value in outputs.items()}


def give_back(feed: Mapping[str, Any], driver: Driver) -> None:
    """After a run that did not wait for the device, which may have yet to read another library's memory."""
    if any(hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray | Tensor) for x in feed.values()):
        intake.wait_for(handler_of(driver))
