"""Index arithmetic for row-major tensors."""

import math
from collections.abc import Sequence
from functools import lru_cache

from chervil.ir import dims
from chervil.ir.dims import Dim


@lru_cache(maxsize=1024)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, in elements."""
    return tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for position, size in zip(index, shape):
        flat = flat * size + position
    return flat


def unflatten(flat: Dim, shape: Sequence[Dim]) -> list[Dim]:
    """The inverse of `flatten`, for a `flat` that is in range."""
    index: list[Dim] = []
    outer: Dim = 0
    for axis, size in enumerate(shape):
        upto = outer if size == 1 else flat // dims.product(shape[axis + 1 :])
        index.append(upto - outer * size)
        outer = upto
    return index
