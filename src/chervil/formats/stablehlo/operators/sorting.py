"""Sorting by any comparator, and the largest elements."""

from dataclasses import replace

import numpy as np

from chervil.formats.building import flow
from chervil.formats.building.common import widen
from chervil.formats.building.indexing import take_along, top_k_of
from chervil.formats.building.region import Region
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.formats.stablehlo.operators.bits import is_real, total_order_key
from chervil.formats.stablehlo.program import HloBlock, HloOperation, SsaValue
from chervil.ir import build
from chervil.ir.build import at_most, both, elementwise, equal, less, where
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Value


@operator("sort")
def sort(call: HloCall, *operands: Value) -> list[Value]:
    """It is always stable."""
    axis, last = call.get("dimension", -1) % operands[0].rank, operands[0].rank - 1
    tables = [build.move_axis(x, axis, -1) for x in call.alike(operands)]
    order = _order_by_keys(call, tables) or _order_by_network(call, tables)
    return [build.move_axis(take_along(x, order, last), -1, axis) for x in tables]


def _order_by_keys(call: HloCall, tables: list[Value]) -> Value | None:
    block, order, last = call.operation.regions[0], None, tables[0].rank - 1
    if not (comparisons := _lexicographic(block, block.results[0])):
        return None
    keys = call.lifted(replace(block, results=[x.operands[0] for x in comparisons]), [x for x in tables for _ in "ab"])
    for comparison, key in reversed(list(zip(comparisons, keys))):
        is_total = comparison.attributes.get("compare_type") == "TOTALORDER" and is_real(key.dtype)
        key = total_order_key(key) if is_total else widen(key)
        key = key if order is None else take_along(key, order, last)
        _, found = top_k_of(
            call.region, key, last, key.shape[-1], comparison.attributes["comparison_direction"] == "GT"
        )
        order = found if order is None else take_along(order, found, last)
    return order


def _lexicographic(block: HloBlock, result: SsaValue) -> list[HloOperation]:
    """If the result is `f(a) < f(b)`, or `f(a) < f(b) or (f(a) == f(b) and ...)`, its strict comparisons."""

    def made_by(name: SsaValue, op: str) -> HloOperation | None:
        return operation if (operation := block.producer(name)) and operation.op == op else None

    either = made_by(result, "or")
    strict = made_by(either.operands[0] if either else result, "compare")
    if (
        not strict
        or strict.attributes["comparison_direction"] not in ("LT", "GT")
        or not _mirrors(block, *strict.operands)
    ):
        return []
    if not either:
        return [strict]
    tied = made_by(either.operands[1], "and")
    same = tied and made_by(tied.operands[0], "compare")
    if not tied or not same or list(same.operands) != list(strict.operands):
        return []
    is_equality = same.attributes == {**strict.attributes, "comparison_direction": "EQ"}
    return [strict, *rest] if is_equality and (rest := _lexicographic(block, tied.operands[1])) else []


def _mirrors(block: HloBlock, left: SsaValue, right: SsaValue) -> bool:
    """Whether they are one function of the comparator's first element and of its second."""
    pairs, seen = [(left, right)], set(zip(block.arguments[::2], block.arguments[1::2]))
    for pair in (pair for pair in pairs if pair not in seen):
        seen.add(pair)
        a, b = map(block.producer, pair)
        if a is None or b is None:
            if pair[0] is not pair[1] or pair[0] in block.arguments:
                return False
        elif a.regions or len(a.results) > 1 or _described(a) != _described(b):
            return False
        else:
            pairs += zip(a.operands, b.operands)
    return True


def _described(operation: HloOperation) -> object:
    attributes = {name: x.tobytes() if isinstance(x, np.ndarray) else x for name, x in operation.attributes.items()}
    return operation.op, len(operation.operands), operation.results[0].dtype, repr(attributes)


def _order_by_network(call: HloCall, tables: list[Value]) -> Value:
    """A bitonic network in a loop, which takes any comparator.

    Runs of `2 * run` elements are merged by comparing each place with its mirror image, and then with the places at
    half that distance, a quarter and so on. Every exchange puts the lesser first, so a missing partner is no matter.
    """
    shape, last = tables[0].shape, tables[0].rank - 1
    length = shape[-1]

    def exchange(inner: Region, carried: list[Value]) -> list[Value]:
        order, run, distance = carried
        places = build.iota(length, last, last + 1)
        partners = elementwise("xor", places, where(equal(distance, run), build.sub(build.add(run, run), 1), distance))
        partners = where(less(partners, length), partners, places)
        others, is_first = take_along(order, build.broadcast(partners, shape), last), less(places, partners)
        a, b = where(is_first, order, others), where(is_first, others, order)
        pairs = [[take_along(inner.capture(x), y, last) for y in (a, b)] for x in tables]
        (ahead,), (behind,) = (
            call.inside(inner).lifted(call.operation.regions[0], [y for pair in pairs for y in pair[::step]])
            for step in (1, -1)
        )
        order = where(elementwise("or", behind, both(build.logical_not(ahead), less(b, a))), others, order)
        is_merged = at_most(distance, 1)
        run = where(is_merged, build.add(run, run), run)
        return [less(run, length), order, run, where(is_merged, run, elementwise("shr", distance, 1))]

    one, start = build.constant(1, INT64), build.broadcast(build.cast(build.iota(length), INT32), shape)
    return flow.loop(call.region, less(one, length), [start, one, one], exchange)[0]


@operator("chlo.top_k", "mhlo.topk", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def top_k(call: HloCall, x: Value, count: Value | None = None) -> list[Value]:
    options = {"k": None, **call.operation.attributes, **call.get("mhlo.attributes", {})}
    k = int(options["k"]) if count is None else call.region.size(count, "k")
    keys = total_order_key(x) if is_real(x.dtype) else widen(x)
    _, indices = top_k_of(call.region, keys, x.rank - 1, k, options.get("largest", True))
    return [take_along(x, indices, x.rank - 1), build.cast(indices, call.operation.results[1].dtype)]
