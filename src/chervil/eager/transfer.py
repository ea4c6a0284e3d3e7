"""Makes a caller's data into a tensor's storage, which shares no memory with it."""

from typing import Any

import numpy as np

from chervil.devices.executable import OnDevice
from chervil.eager import operators
from chervil.eager.promotion import checked_dtype
from chervil.eager.protocol import Handler, View
from chervil.errors import InputError
from chervil.ir import dtypes, scalars
from chervil.ir.dtypes import FLOAT32, FLOAT64, Array, DType
from chervil.runtime.request import dlpack


def to_handler(x: View, handler: Handler) -> View:
    if x.handler is handler:
        return x
    host = x.handler.host_view(x)
    return handler.upload(x.handler.download(x) if host is None else host)


def from_data(data: Any, handler: Handler, dtype: DType | None = None) -> View:
    is_foreign = not isinstance(data, np.ndarray) and hasattr(data, "__dlpack__")
    found = dlpack.borrow(data, handler.device) if is_foreign else data
    if not isinstance(found, OnDevice):
        return handler.upload(_array(found, dtype))
    view = handler.adopt(found)
    if not view.size:
        return operators.empty(handler, dtype or view.dtype, view.shape)
    own = handler.copy(view) if dtype is None or dtype == view.dtype else operators.cast(view, dtype)
    handler.device.synchronize()  # the owner may change its memory once this returns
    return own


def _array(data: Any, dtype: DType | None) -> Array:
    is_untyped = isinstance(data, int | float | list | tuple | range) and not isinstance(data, np.generic)
    try:
        array = np.asarray(data)
        if is_untyped and dtype is not None and dtypes.is_integer(dtype) and array.dtype.kind in "iufO":
            array = np.array(np.asarray(data, object).tolist(), dtype).reshape(array.shape)  # exact, or an error
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"a tensor cannot be made from this {type(data).__name__}: {error}") from None
    if array.dtype.kind in "OSU" and not isinstance(data, np.ndarray):
        raise InputError(f"a tensor is made from an array, or from numbers of at most 64 bits, not {data!r:.80}")
    array = np.asarray(array, checked_dtype(array.dtype))
    if dtype is None and is_untyped and array.dtype == FLOAT64:
        dtype = FLOAT32
    if dtype is None or dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        return np.asarray(scalars.cast(array, dtype))
