"""Top-k and unique, in terms of one sort of integers.

An element's key is an integer with its order. A key of 32 bits and a position make one int64, so the sort moves
nothing else, and ties keep their order.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.build import elementwise, where
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Node, Op, TensorType, Value
from chervil.ir.ordering import ascending, descending

Key: TypeAlias = Callable[[Value], Value]

LAST = 2**63 - 1  # sorts after every element, and its position is -1
_MIN_FILTERED_LENGTH = 2048
_GROUP_SIZE = 32  # where the sizes are not known
_MAX_UNIQUE_WIDTH = 16  # each column takes a sort


@frozen
class Sort(Op):
    """The `count` smallest elements of each row of an int64 matrix, in ascending order."""

    count: Dim
    is_sparse: bool = False  # a hint that most are LAST

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(INT64, (inputs[0].shape[0], self.count))


def take(x: Value, positions: Value) -> Value:
    """`numpy.take_along_axis`, along the rows of a matrix."""
    return build.gather(x, [build.iota(x.shape[0], 0, 2), positions])


def argsort(keys: Sequence[Value], count: Dim, mask: Value | None = None) -> Value:
    """The int32 positions of each row's `count` first elements. The first key decides, and the next break its ties.

    Elements outside the mask come last, with the position -1.
    """
    order = None
    for number, (key, word) in enumerate(passes := _passes(keys), 1):
        words = word(key if order is None else take(key, order))
        found = _sorted(words, _positions(key.shape[1]), count if number == len(passes) else key.shape[1], mask)
        order = found if order is None else take(order, found)  # -1 takes the last, which is then -1 too
        mask = mask and build.at_most(0, order)
    assert order is not None
    return order


def _passes(keys: Sequence[Value]) -> list[tuple[Value, Key]]:
    """Each key with a function for 32 of its bits, the least significant first."""
    halves: list[Key] = [lambda x: ascending(build.cast(x, np.uint32)), lambda x: build.cast(_high(x), INT32)]
    return [(key, word) for key in keys[::-1] for word in (halves if key.dtype == INT64 else [ascending])]


def _high(x: Value) -> Value:
    return elementwise("shr", x, 32)


def _positions(length: Dim) -> Value:
    return build.iota(length, 1, 2)


def pack(words: Value, positions: Value) -> Value:
    return elementwise("or", elementwise("shl", build.cast(words, INT64), 32), build.cast(positions, INT64))


def _sorted(words: Value, positions: Value, count: Dim, mask: Value | None = None) -> Value:
    packed = pack(words, positions)
    found = build.apply(Sort(count, mask is not None), where(mask, packed, LAST) if mask else packed)
    return build.cast(found, INT32)


def top_k(x: Value, count: Dim, largest: bool) -> Value:
    """Like `hosted.top_k`.

    A long row is cut into groups. Its top k lie in the k groups with the best maxima, so only those are sorted.
    """
    key, (*leading, length) = descending if largest else ascending, x.shape
    x = build.reshape(x, (rows := dims.product(leading), length))
    size = _GROUP_SIZE
    if isinstance(length, int) and isinstance(count, int):
        size = 1 << max((length // max(count, 1)).bit_length() // 2, 2)  # about as many groups as candidates
    if dims.at_most(length, _MIN_FILTERED_LENGTH) or dims.at_most(length, 2 * size * count):
        return build.cast(build.reshape(argsort([key(x)], count), (*leading, count)), INT64)
    groups = length // size
    whole = build.reshape(build.slice_axis(x, 1, 0, groups * size), (rows, groups, size))
    best = build.reshape(build.reduce("min", key(whole), [2]), (rows, groups))
    chosen = argsort([best], taken := dims.minimum(count, groups))
    if best.dtype == INT64:  # two passes break ties by the order of their elements
        chosen = build.cast(build.apply(Sort(taken), build.cast(chosen, INT64)), INT32)
    # The elements after the last whole group are always candidates.
    chosen = build.reshape(build.pad(chosen, [(0, 0), (0, 1)], groups), (rows, taken + 1, 1))

    def for_each_candidate(y: Value) -> Value:
        flat = build.reshape(build.broadcast(y, (rows, taken + 1, size)), (rows, (taken + 1) * size))
        return build.slice_axis(flat, 1, 0, taken * size + length % size)

    group, offset = for_each_candidate(chosen), for_each_candidate(build.iota(size))
    places = build.add(build.mul(group, size), build.cast(offset, INT32))
    keys = key(take(x, places))
    found = take(places, argsort([keys], count)) if keys.dtype == INT64 else _sorted(keys, places, count)
    return build.cast(build.reshape(found, (*leading, count)), INT64)


def unique(rows: Value, count: Symbol, is_sorted: bool, effects: list[Node]) -> list[Value] | None:
    """Like `hosted.unique`. Sorting brings equal rows together."""
    length, width = rows.shape
    if not isinstance(width, int) or not 0 < width <= _MAX_UNIQUE_WIDTH:
        return None
    keys = ascending(rows)
    columns = [build.reshape(build.slice_axis(keys, 1, i, 1), (1, length)) for i in range(width)]
    order = build.reshape(argsort(columns, length), (length,))
    before = build.slice_axis(build.pad(order, [(1, 0)]), 0, 0, length)
    differs = build.logical_not(build.equal(build.gather(keys, [order]), build.gather(keys, [before])))
    is_new = build.both(build.reshape(build.reduce("max", differs, [1]), (length,)), build.less(0, build.iota(length)))
    numbers = build.apply(ops.Cumulative("add", 0), build.cast(is_new, INT32))
    last = build.slice_axis(build.pad(numbers, [(1, 0)], -1), 0, length, 1)
    effects.append(Node(ops.ReadSize(count), [build.reshape(build.cast(build.add(last, 1), INT64), ())]))
    ends = scattered(build.add(build.iota(length), 1), numbers, count)
    starts = build.slice_axis(build.pad(ends, [(1, 0)]), 0, 0, count)
    first, counts = build.gather(order, [starts]), build.sub(ends, starts)
    if not is_sorted:
        by_first = build.reshape(argsort([build.reshape(first, (1, count))], count), (count,))
        first, counts = (build.gather(x, [by_first]) for x in (first, counts))
        numbers = build.gather(scattered(build.iota(count), by_first, count), [numbers])
    return [build.cast(x, INT64) for x in (first, scattered(numbers, order, length), counts)]


def scattered(values: Value, places: Value, length: Dim) -> Value:
    """A vector of zeros with the values at their places. Of several at one place, the last stays."""
    return build.scatter(build.broadcast(build.constant(0, values.dtype), (length,)), values, [places])
