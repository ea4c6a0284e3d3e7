"""Strings, sequences, maps and optionals, which a plan takes and gives as arrays of objects."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from chervil.devices.executable import Data
from chervil.errors import InputError, listed
from chervil.formats.model import TensorInfo
from chervil.ir import dtypes
from chervil.ir.dtypes import Array


def object_array(info: TensorInfo, value: Any, from_dlpack: Callable[[Any], Data]) -> Array:
    """A caller's value as a plan's input. Anything but a tensor of strings is boxed in an array of no axes."""
    if info.kind == "tensor":
        return _strings(info, value)

    def tensor(item: Any) -> Array:
        if not isinstance(item, np.ndarray) and hasattr(item, "__dlpack__"):
            item = from_dlpack(item)
        if not isinstance(item, np.ndarray | np.generic):
            expected = "a list of arrays" if info.kind == "sequence" else "an array, a list of arrays or None"
            raise InputError(f"input {info.name!r} must be {expected}, but holds {type(item).__name__}")
        if item.dtype.kind in "OSUT":
            return _strings(info, item)
        return np.asarray(item, item.dtype if item.dtype.isnative else item.dtype.newbyteorder("="))

    box = np.empty((), object)
    if info.kind == "map":
        box[()] = _entries(info, value)
    elif isinstance(value, list | tuple):
        box[()] = items = [tensor(item) for item in value]
        if len(types := sorted({item.dtype.name for item in items})) > 1:
            raise InputError(f"the arrays of input {info.name!r} must have one type, not {listed(types)}")
    elif info.kind == "sequence":
        raise InputError(f"input {info.name!r} must be a list of arrays, not {type(value).__name__}")
    elif value is not None:
        box[()] = tensor(value)
    return box


def unboxed(array: Data) -> Any:
    """An output as the caller gets it: a sequence is a list, and an optional is its content or None."""
    is_box = isinstance(array, np.ndarray) and array.dtype == dtypes.OBJECT and not array.ndim
    if not is_box or isinstance(content := np.asarray(array)[()], str):
        return array
    # Kernels only move objects, so these may be the caller's own arrays, or the same array twice.
    if isinstance(content, list):
        return [item.copy() if isinstance(item, dict) else np.array(item) for item in content]
    return deepcopy(content)


def _entries(info: TensorInfo, value: Any) -> dict[Any, Any]:
    """ONNX Runtime also takes a list of one dict, as scikit-learn's DictVectorizer does."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(value, Mapping):
        raise InputError(f"input {info.name!r} must be a dict, not {type(value).__name__}")
    items = [x.item() if isinstance(x, np.generic) else x for pair in value.items() for x in pair]
    if others := [x for x in items if not isinstance(x, str | int | float)]:
        raise InputError(f"input {info.name!r} must hold strings and numbers, not {type(others[0]).__name__}")
    return dict(zip(items[::2], items[1::2]))


def _strings(info: TensorInfo, value: Any) -> Array:
    try:
        given = np.asarray(value, object)
        items = [item.decode() if isinstance(item, bytes) else item for item in given.flat]
    except ValueError as error:
        raise InputError(f"input {info.name!r} must hold str or UTF-8 bytes: {error}") from None
    if others := [item for item in items if not isinstance(item, str)]:
        raise InputError(f"input {info.name!r} must hold strings, not {type(others[0]).__name__}")
    return np.array([str(item) for item in items], object).reshape(given.shape)
