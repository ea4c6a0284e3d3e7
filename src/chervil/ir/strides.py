"""Index arithmetic for row-major tensors."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from chervil.ir import dims
from chervil.ir.dims import Dim, Shape

T = TypeVar("T")


@lru_cache(maxsize=1024)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, in elements."""
    return tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    return dims.dot(index, strides_of(tuple(shape[: len(index)])))


@lru_cache(maxsize=1024)
def strides_of(shape: Shape) -> Shape:
    """Unlike `row_major`, it takes symbols, and a size of 0 counts as 0."""
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Shape:
    """Where an operand of this shape is read for that element of the result."""
    return tuple(0 if size == 1 else position for size, position in zip(shape, index))


def unpermuted(items: Sequence[T], perm: Sequence[int]) -> tuple[T, ...]:
    """From an item for each axis of a transpose by `perm`, the item for each axis of its operand."""
    return tuple(items[perm.index(axis)] for axis in range(len(perm)))


def unflatten(flat: Dim, shape: Sequence[Dim]) -> list[Dim]:
    """The inverse of `flatten`, for a `flat` that is in range."""
    index: list[Dim] = []
    outer: Dim = 0
    for size, stride in zip(shape, strides_of(tuple(shape))):
        upto = outer if size == 1 else flat // stride
        index.append(upto - outer * size)
        outer = upto
    return index
