"""Maps, which are dicts in 0-d object arrays, and lookups of strings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chervil.ir.dtypes import Array
from chervil.ir.hosted.containers import holding

__all__ = ["cast_map", "map_values", "maps", "string_positions"]


def string_positions(x: Array, *, keys: Sequence[str]) -> list[Array]:
    """That of a string which is no key is their number."""
    places = dict(zip(keys, range(len(keys))))
    return [np.array([places.get(item, len(keys)) for item in x.flat], np.int32).reshape(x.shape)]


def maps(rows: Array, *, keys: Sequence[str | int]) -> list[Array]:
    return holding([dict(zip(keys, row)) for row in rows.tolist()])


def _entries(holder: Array, key_type: type) -> dict[Any, Any]:
    if not isinstance(entries := holder.item(), dict):
        raise ValueError(f"expected a map, not {type(entries).__name__}")
    for key in entries:
        if not isinstance(key, key_type):
            raise ValueError(f"the map's keys must be {key_type.__name__}, not {type(key).__name__}")
    return entries


def map_values(holder: Array, *, keys: Sequence[str | int], dtype: str) -> list[Array]:
    entries, is_text = _entries(holder, type(keys[0])), dtype == "object"
    values = [entries.get(key, "" if is_text else 0) for key in keys]
    if any(isinstance(x, str) != is_text for x in values):
        raise ValueError(f"the map's values must be {'strings' if is_text else 'numbers'}")
    return [np.array([values], dtype)]


def cast_map(holder: Array, *, length: int | None, dtype: str) -> list[Array]:
    """The values in the order of their keys or, with a length, at those positions."""
    entries = _entries(holder, int)
    if length and min(entries, default=0) < 0:
        raise ValueError("the map has a negative key")
    padding = "0.f" if dtype == "object" else 0  # as in ONNX Runtime
    values = [entries.get(key, padding) for key in (range(length) if length else sorted(entries))]
    if dtype == "object":
        values = [x if isinstance(x, str) else f"{x:f}" for x in values]
    return [np.array([values], dtype)]
