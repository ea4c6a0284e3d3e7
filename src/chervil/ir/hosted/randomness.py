"""Random numbers."""

from typing import Any

import numpy as np

from chervil.ir.dtypes import Array

__all__ = ["random"]


def random(
    shape: Array, *, distribution: str, dtype: str, seed: float | None = None, state: dict[str, Any] | None = None
) -> list[Array]:
    """Standard "normal" numbers, or "uniform" ones in [0, 1). A seeded stream goes on from where `state` left it."""
    if seed is None:
        generator = np.random.default_rng()  # a new one each time, so that forked processes differ
    else:
        state = {} if state is None else state
        if "generator" not in state:
            state["generator"] = np.random.default_rng(int(np.float64(seed).view(np.uint64)))
        generator = state["generator"]
    draw: Any = generator.standard_normal if distribution == "normal" else generator.random
    return [np.asarray(draw(tuple(shape.tolist()), np.dtype(dtype)))]
