"""How tensors cross between PyTorch and an engine: by DLPack, and without a copy where both use one memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from chervil.compat.torch.program import memory_order
from chervil.devices.device import Device
from chervil.devices.executable import Data
from chervil.formats.torch.capture import array_of, as_real


class Port:
    """A tensor as it was traced. Dynamo's guards hold each call to that type, device and layout."""

    def __init__(self, node: Node) -> None:
        value, self.name = node.meta["val"], node.name
        self._order, self._dtype = memory_order(value), value.dtype
        self._inverse_order = self._order and [self._order.index(axis) for axis in range(value.dim())]
        self._device = None if value.is_cpu else value.device
        self._is_plain = not (value.is_complex() or value.is_neg() or self._device)

    def to_engine(self, x: torch.Tensor, device: Device) -> Any:
        x = x.permute(self._order) if self._order else x
        if self._is_plain:
            return array_of(x)
        x = as_real(x)
        # The engine's DLPack request names its stream, which PyTorch makes wait for its own.
        is_shared = x.is_cuda and tuple(x.__dlpack_device__()) == device.dlpack_device
        return x.contiguous() if is_shared else array_of(x.cpu())

    def to_torch(self, result: Any) -> torch.Tensor:
        if not isinstance(result, np.ndarray):
            x = torch.from_dlpack(result)  # PyTorch's current stream then waits for the engine's
        elif not result.size:  # `out=` may resize it, which only PyTorch's own storage allows
            x = torch.empty(result.shape, dtype=self._dtype.to_real(), device="cpu")
        elif result.dtype.kind == "V" or result.dtype.itemsize == 1:  # a type that NumPy itself may lack
            x = torch.from_numpy(result.view(f"i{result.dtype.itemsize}")).view(self._dtype)
        else:
            x = torch.from_numpy(result)
        if not self._is_plain or x.is_cuda:
            x = (torch.view_as_complex(x) if self._dtype.is_complex else x).to(self._device or "cpu")
        return x.permute(self._inverse_order) if self._inverse_order else x


def device_wrapper(device: Device) -> Callable[[Data], Any] | None:
    """What keeps an engine's results on its device, if PyTorch can reach them there."""
    if device.dlpack_device is None:
        return None
    from chervil.eager.tensor import wrapper_for

    return wrapper_for(device)


def overlaps(tensors: Sequence[torch.Tensor], changed: Sequence[int]) -> bool:
    """Whether one of the changed tensors may share elements with another."""
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    pairs = ((i, j) for i in changed if storages.count(storages[i]) > 1 for j in range(len(tensors)) if i != j)
    spans = ((_span(tensors[i]), _span(tensors[j])) for i, j in pairs if storages[i] == storages[j])
    return any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in spans)


def _span(x: torch.Tensor) -> range:
    extent = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) + 1
    return range(x.data_ptr(), x.data_ptr() + extent * x.itemsize * bool(x.numel()))
