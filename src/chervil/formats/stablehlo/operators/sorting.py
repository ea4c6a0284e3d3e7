"""Sorting by any comparator, and the largest elements."""

from chervil.formats.building import flow
from chervil.formats.building.common import widen
from chervil.formats.building.indexing import take_along, top_k_of
from chervil.formats.building.region import Region
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.formats.stablehlo.operators.bits import is_real, ordinal
from chervil.ir import build
from chervil.ir.build import at_most, both, elementwise, equal, less, where
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Value


@operator("sort")
def sort(call: HloCall, *operands: Value) -> list[Value]:
    """A bitonic network in a loop, so that any comparator runs on the device. It sorts positions, and is stable.

    Runs of `2 * run` elements are merged by comparing each place with its mirror image, and then with the places at
    half that distance, a quarter and so on. Every exchange puts the lesser first, so a missing partner is no matter.
    """
    axis = call.get("dimension", -1) % operands[0].rank
    tables = [build.move_axis(x, axis, -1) for x in call.alike(operands)]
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
    order, *_ = flow.loop(call.region, less(one, length), [start, one, one], exchange)
    return [build.move_axis(take_along(x, order, last), -1, axis) for x in tables]


@operator("chlo.top_k", "mhlo.topk", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def top_k(call: HloCall, x: Value, count: Value | None = None) -> list[Value]:
    options = {"k": None, **call.operation.attributes, **call.get("mhlo.attributes", {})}
    k = int(options["k"]) if count is None else call.region.size(count, "k")
    keys = ordinal(x) if is_real(x.dtype) else widen(x)
    _, indices = top_k_of(call.region, keys, x.rank - 1, k, options.get("largest", True))
    return [take_along(x, indices, x.rank - 1), build.cast(indices, call.operation.results[1].dtype)]
