"""Inputs and outputs of every kind, in the plain forms that reports and files take."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from chervil.formats.model import TensorInfo
from chervil.ir.dtypes import OBJECT, Array, DType


def flattened(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Array | None]]:
    """Element i of a sequence is named NAME[i]. An empty sequence or optional is None. Strings are objects.

    Maps, one for each row, give a column NAME[key] for each key.
    """
    for name, value in outputs.items():
        rows = [value] if isinstance(value, dict) else value
        if isinstance(rows, list) and rows and isinstance(rows[0], dict):
            yield from flattened({f"{name}[{key}]": np.array([row[key] for row in rows]) for key in rows[0]})
        elif isinstance(value, list) and value:
            yield from flattened({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif value is None or isinstance(value, list):
            yield name, None
        else:
            array = np.asarray(value)
            yield name, array.astype(object) if array.dtype.kind == "U" else array


def type_name(dtype: DType) -> str:
    return "string" if dtype == OBJECT else dtype.name


def describe(info: TensorInfo) -> dict[str, Any]:
    if info.kind != "tensor":
        return {"name": info.name, "dtype": info.kind, "shape": None}
    return {"name": info.name, "dtype": type_name(info.dtype), "shape": info.shape}
