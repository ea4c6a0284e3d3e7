"""Guesses at sizes that are unknown until the run. They affect only speed, never results."""

import math

from chervil.ir import dims
from chervil.ir.dims import Dim

_TYPICAL_SIZE = 32
_MAX_BUCKET = 1 << 24


def estimate(dim: Dim) -> int:
    """The value at each bucket's capacity, and at a typical size for other symbols."""
    if isinstance(dim, int):
        return dim
    guesses = {}
    for symbol in dims.symbols_of(dim):
        low, high = dims.bounds(symbol)
        guesses[symbol] = int(high if high <= _MAX_BUCKET else max(low, _TYPICAL_SIZE))
    return dims.evaluate(dim, guesses, {}, dims.symbols_of(dim))


def capacity(dim: Dim) -> Dim:
    """A fixed upper bound where every symbol has one, else `dim` itself."""
    highs = [dims.bounds(x)[1] for x in (dim, *dims.symbols_of(dim))]  # min(n, 2^62) has a bound, but no useful one
    return dim if any(map(math.isinf, highs)) else int(highs[0])
