"""Limits far above any real model, so that a damaged one is refused before it takes memory or time."""

import math
from collections.abc import Sequence

from chervil.errors import UnsupportedError
from chervil.ir.dims import Dim

MAX_AXES = 24
MAX_ELEMENTS = 1 << 36
MAX_NESTING = 24
MAX_NODES = 1_000_000


def check_shape(shape: Sequence[Dim]) -> None:
    if len(shape) > MAX_AXES:
        raise UnsupportedError(f"a tensor has {len(shape)} axes, and the limit is {MAX_AXES}")
    if math.prod(size for size in shape if isinstance(size, int) and size > 0) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {list(shape)} is over the limit of {MAX_ELEMENTS:,} elements")


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise UnsupportedError(f"with its functions and loops expanded, the model has over {MAX_NODES:,} nodes")


def check_nesting(depth: int, what: str, limit: int = MAX_NESTING) -> None:
    if depth > limit:
        raise UnsupportedError(f"{what} are nested more than {limit} deep")
