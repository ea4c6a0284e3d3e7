"""ONNX Runtime's conventions for a feed that holds more than arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chervil.compat.errors import InvalidCall
from chervil.compat.values import OrtValue, content_of, wait_for
from chervil.formats.model import TensorInfo
from chervil.runtime.request.inputs import Inputs


def converted(feed: Mapping[str, Any], inputs: Inputs, unread: set[str]) -> dict[str, Any]:
    """None stands for an input that is not given, and a list is cast to the input's type whatever it holds."""
    given, declared = {}, inputs.declared
    for name, value in feed.items():
        if isinstance(value, OrtValue):
            value = content_of(value)
        elif isinstance(value, list) and name in declared and declared[name].kind == "tensor":
            try:
                value = np.array(value, declared[name].dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise InvalidCall(f"input {name!r} cannot be made from this list: {error}") from None
        if value is not None:
            given[name] = value
    for name in unread:
        if name in feed and name not in given and name in inputs.required_set:
            given[name] = _placeholder(inputs.accepted, name, given)
    wait_for(given.values())
    return given


def _placeholder(inputs: Mapping[str, TensorInfo], name: str, feed: Mapping[str, Any]) -> object:
    """For an input that no node reads. Its named sizes are those of the other inputs, so that the same plan serves."""
    if (info := inputs[name]).kind != "tensor":
        return {"sequence": [], "map": {}}.get(info.kind)
    given = ((inputs[key].shape or (), getattr(value, "shape", ())) for key, value in feed.items() if key in inputs)
    sizes = {label: size for labels, shape in given for label, size in zip(labels, shape)}
    shape = [size if isinstance(size, int) else sizes.get(size or "", 1) for size in info.shape or ()]
    return np.full(shape, "" if info.dtype.hasobject else 0, info.dtype)
