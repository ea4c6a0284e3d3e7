"""Exports tensors by the array API standard's DLPack protocol. NumPy makes the capsules of host memory."""

from typing import Any

from chervil.devices.dlpack import HOST, TYPE_CODES, contents
from chervil.eager.protocol import Handler, View
from chervil.ir import dtypes
from chervil.ir.dtypes import name_of
from chervil.runtime.request.dlpack import NUMPY_HAS_VERSIONS


def device_of(handler: Handler) -> tuple[int, int]:
    """A device that shares its memory only through the host passes for the host."""
    return handler.device.dlpack_device or HOST


def export(
    x: View, stream: Any, max_version: tuple[int, int] | None, dl_device: tuple[int, int] | None, copy: bool | None
) -> Any:
    """A tensor's own memory goes only into a versioned capsule, which can say that it is read-only."""
    own, is_versioned = device_of(x.handler), max_version is not None and max_version[0] >= 1
    wanted = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if wanted not in (own, HOST):
        raise BufferError(f"a tensor on {x.handler.name!r} cannot be exported to the DLPack device {wanted}")
    if wanted != HOST:
        shares = is_versioned and not copy and x.offset == 0 and x.is_row_major
        _expect_sharing(x, copy, shares or not x.size)
        array = x.handler.dense(x if shares or not x.size else x.handler.copy(x))
        return array.block.driver.to_dlpack(array, stream, is_versioned)
    if stream is not None and own == HOST:
        raise BufferError(f"a tensor on {x.handler.name!r} is exported from the host, so stream must be None")
    name, is_versioned = name_of(x.dtype), is_versioned and NUMPY_HAS_VERSIONS
    if dtypes.is_narrow(x.dtype) and name not in TYPE_CODES:
        raise BufferError(f"{name} takes a byte for each element here, unlike in DLPack; convert it with astype")
    # Some consumers abort the process on a negative stride.
    may_share = is_versioned and (copy is False or min(x.strides, default=0) >= 0)
    shared = x.handler.host_view(x) if may_share else None
    _expect_sharing(x, copy, shared is not None)
    host = x.handler.download(x) if shared is None else shared
    host = host.view(f"uint{8 * host.itemsize}") if name in TYPE_CODES else host
    capsule = host.__dlpack__(max_version=max_version, copy=copy) if is_versioned else host.__dlpack__()
    if name in TYPE_CODES:
        contents(capsule).tensor.code = TYPE_CODES[name]
    return capsule


def _expect_sharing(x: View, copy: bool | None, shares: bool) -> None:
    if copy is False and not shares:
        raise BufferError(f"this tensor on {x.handler.name!r} can be exported only as a copy, and copy is False")
