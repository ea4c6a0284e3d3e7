"""Sequences and optionals: 0-d object arrays that hold a list of arrays, an array, or None."""

from typing import Any

import numpy as np

from chervil.ir.dtypes import Array

__all__ = [
    "member_rank",
    "optional",
    "optional_get",
    "optional_has",
    "sequence",
    "sequence_at",
    "sequence_concat",
    "sequence_erase",
    "sequence_insert",
    "sequence_length",
    "sequence_split",
]


def holding(content: Any) -> list[Array]:
    holder = np.empty((), object)
    holder[()] = content
    return [holder]


def _items(holder: Array) -> list[Array]:
    if not isinstance(items := holder.item(), list):
        raise ValueError(f"expected a sequence, not {type(items).__name__}")
    return items


def _place(position: Array, length: int, last: int) -> int:
    if not -length <= (index := int(position)) <= last:
        raise ValueError(f"position {index} is out of range for a sequence of length {length}")
    return index + length if index < 0 else index


def sequence(*items: Array) -> list[Array]:
    return holding([item.copy() for item in items])


def sequence_length(holder: Array) -> list[Array]:
    return [np.array(len(_items(holder)), np.int64)]


def sequence_at(holder: Array, position: Array) -> list[Array]:
    items = _items(holder)
    return [items[_place(position, len(items), len(items) - 1)]]


def sequence_insert(holder: Array, item: Array, position: Array | None = None) -> list[Array]:
    items = list(_items(holder))
    items.insert(len(items) if position is None else _place(position, len(items), len(items)), item.copy())
    return holding(items)


def sequence_erase(holder: Array, position: Array) -> list[Array]:
    items = list(_items(holder))
    del items[_place(position, len(items), len(items) - 1)]
    return holding(items)


def sequence_concat(holder: Array, *, axis: int, stack: bool) -> list[Array]:
    return [(np.stack if stack else np.concatenate)(_items(holder), axis)]


def sequence_split(x: Array, lengths: Array, *, axis: int, squeeze: bool) -> list[Array]:
    """`lengths` is those of all the parts, or a scalar for parts of one length and a last one that may be shorter."""
    size = x.shape[axis]
    if (lengths < 0).any() or (lengths.sum() != size if lengths.ndim else lengths == 0):
        raise ValueError(f"an axis of size {size} cannot be split into {lengths.tolist()}")
    ends = np.cumsum(lengths) if lengths.ndim else np.arange(0, size, int(lengths)) + lengths
    parts = np.split(x, ends, axis)[:-1]
    return sequence(*(part.squeeze(axis) if squeeze else part for part in parts))


def member_rank(holder: Array, position: Array) -> list[Array]:
    """Of a tensor in a sequence, or of the one in an optional."""
    (member,) = sequence_at(holder, position) if isinstance(holder.item(), list) else optional_get(holder)
    return [np.array(member.ndim, np.int64)]


def optional(x: Array | None = None) -> list[Array]:
    return holding(None if x is None else x.copy())


def optional_has(holder: Array) -> list[Array]:
    return [np.array(holder.item() is not None)]


def optional_get(holder: Array) -> list[Array]:
    if (content := holder.item()) is None:
        raise ValueError("the optional is empty")
    return holding(content) if isinstance(content, list) else [content]
