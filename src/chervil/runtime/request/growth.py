"""The KV caches that a plan appends to in place, in terms of its signature."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from chervil.ir.dims import Dim, Symbol, symbols_of
from chervil.ir.graph import TensorType
from chervil.runtime.request.signatures import Variant

# The name of each input that grows in place, and the axis along which it does.
CacheAxes: TypeAlias = frozenset[tuple[str, int]]


class InPlaceGrowth(NamedTuple):
    """Inputs that a plan appends to in place, and that have the same length."""

    length: Dim  # after the run
    axes: CacheAxes
    first: tuple[int, int]  # the position of one of them, and its axis
    symbols: Sequence[tuple[Symbol, int, int]]  # the input's position and axis that give each symbol of `length`


def growth_of(variant: Variant, length: Dim, caches: Sequence[tuple[int, int]]) -> InPlaceGrowth:
    """`caches` has the position and the axis of each input of one group."""
    names, types = list(variant.signature.types), variant.signature.types.values()
    places = {size: (position, axis) for position, x in enumerate(types) for axis, size in enumerate(x.shape)}
    axes = frozenset((names[position], axis) for position, axis in caches)
    return InPlaceGrowth(length, axes, caches[0], [(symbol, *places[symbol]) for symbol in symbols_of(length)])


def grown_outputs(variant: Variant, growths: Sequence[InPlaceGrowth]) -> dict[str, TensorType]:
    """The types of the outputs that a plan leaves in its caches."""
    outputs, types = {x: y for y, x in variant.state}, {}
    for growth in growths:
        for name, axis in growth.axes:
            x = variant.signature.types[name]
            types[outputs[name]] = TensorType(x.dtype, (*x.shape[:axis], growth.length, *x.shape[axis + 1 :]))
    return types
