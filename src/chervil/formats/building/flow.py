"""Builds branches and loops from functions that fill their regions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.contents import Contents
from chervil.formats.building.region import Region
from chervil.formats.building.unranked import Shapes, Unranked, elements_of, joined_shapes, packed, shapes_of
from chervil.ir import build, control, dims, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import TensorType, Value

# Each maps the inner region and the carried values to results. A loop's are (condition, *carried, *stacked).
Body: TypeAlias = Callable[[Region, list[Value]], Sequence[Value]]


Arms: TypeAlias = Sequence[tuple[Region, Sequence[Value]]]

# A loop that goes on adding axes is built for this many more than runs have needed.
_SPARE_AXES = 2


def truth(condition: Dim) -> Value:
    return build.cast(build.sizes([condition], ()), BOOL)


def branch(region: Region, condition: Value, arms: Arms) -> list[Value]:
    """Where the results of the two arms differ in rank, the result is unranked."""
    arms = [(inner, list(map(inner.stored, results))) for inner, results in arms]
    bound = {symbol for inner, _ in arms for node in inner.effects for symbol in node.op.binds}
    unranked: dict[int, Shapes] = {}
    for i, pair in enumerate(zip(arms[0][1], arms[1][1])):
        a, b = map(elements_of, pair)
        ops.expect(a.dtype == b.dtype, f"the branches give {a.type} and {b.type}")
        if len(shapes := joined_shapes(map(shapes_of, pair))) > 1:
            unranked[i] = _without(shapes, lambda size: bool(dims.symbols_of(size) & bound))
    results = _branch(region, condition, [(inner, _packed(values, unranked)) for inner, values in arms])
    return _unpacked(results, unranked)


def probe(region: Region, condition: Value, inner: Region) -> None:
    """Keep what was built of a region that failed, if a speculation in it may be the cause. A run then checks that."""
    if inner.has_speculated:
        _branch(region, condition, [(inner, []), (Region(region), [])])


def _without(shapes: Shapes, is_hidden: Callable[[Dim], bool]) -> Shapes:
    return {rank: tuple(None if n is None or is_hidden(n) else n for n in shape) for rank, shape in shapes.items()}


def _packed(values: Sequence[Value], unranked: Mapping[int, Shapes]) -> list[Value]:
    """The values, with those at these positions padded, and then what tells the rank of each of those."""
    pairs = {i: packed(values[i], max(shapes)) for i, shapes in unranked.items()}
    return [*(pairs[i][0] if i in pairs else x for i, x in enumerate(values)), *(rank for _, rank in pairs.values())]


def _unpacked(values: Sequence[Value], unranked: Mapping[int, Shapes]) -> list[Value]:
    count = len(values) - len(unranked)
    ranks = {i: x.shape[0] for i, x in zip(unranked, values[count:])}
    return [Unranked(x, ranks[i], unranked[i]) if i in ranks else x for i, x in enumerate(values[:count])]


def _branch(region: Region, condition: Value, arms: Arms) -> list[Value]:
    free: list[Symbol] = []

    def joined(a: Dim, b: Dim) -> Dim:
        if a == b:
            return a
        free.append(region.fresh("size"))
        region.sources.read[free[-1]] = condition
        if (ours := region.possible(a)) and (theirs := region.possible(b)):
            region.sources.values[free[-1]] = ours | theirs
        return free[-1]

    results = tuple(TensorType(a.dtype, tuple(map(joined, a.shape, b.shape))) for a, b in zip(arms[0][1], arms[1][1]))
    outer = list(dict.fromkeys(x for inner, _ in arms for x in inner.captured))
    then_graph, else_graph = (
        inner.graph([inner.captured.get(x) or build.parameter("unused", x.dtype, x.shape) for x in outer], values)
        for inner, values in arms
    )
    outputs = region.effect(control.If(then_graph, else_graph, results, tuple(free)), condition, *outer)
    contents = region.sources.contents.get
    return [region.holding(x, _joined(contents(a), contents(b))) for x, a, b in zip(outputs, arms[0][1], arms[1][1])]


def _joined(a: Contents | None, b: Contents | None) -> Contents | None:
    if a is None or b is None:
        ops.expect(a is b, f"a tensor stands in place of {a or b}")
        return None
    return a.joined(b)


class _Widened(Exception):
    """A carried value has a shape that the body was not built for."""


def loop(region: Region, condition: Value, initial: Sequence[Value], body: Body) -> list[Value]:
    """The last carried values, then the stacked ones. A carried value whose rank changes is unranked."""
    count = len(initial)
    known = [_without(shapes_of(x), region.is_from_data) for x in initial]
    carried: dict[int, Shapes] = {}
    stacked: dict[int, Shapes] = {}
    growths = [0] * count

    def packed_body(inner: Region, parameters: list[Value]) -> list[Value]:
        going, *results = body(inner, _unpacked(parameters, carried))
        for i, x in enumerate(results[:count]):
            shapes = _without(shapes_of(x), region.is_from_data)
            if isinstance(x, Unranked) and max(shapes) > max(known[i]) and growths[i] >= _SPARE_AXES:
                shapes = _bounded(inner, x.actual_rank, shapes, max(known[i]))
            if i in carried or shapes.keys() != known[i].keys():
                growths[i] += max(shapes) > max(known[i])
                known[i] = joined_shapes([known[i], shapes])
        if carried != {i: shapes for i, shapes in enumerate(known) if len(shapes) > 1}:
            raise _Widened
        stacked.clear()
        stacked.update({i: x.shapes for i, x in enumerate(results[count:]) if isinstance(x, Unranked)})
        return [going, *_packed(results[:count], carried), *_packed(results[count:], stacked)]

    while True:
        carried = {i: shapes for i, shapes in enumerate(known) if len(shapes) > 1}
        with suppress(_Widened):
            outputs = _loop(region, condition, _packed(initial, carried), packed_body)
            break
    last, stacks = outputs[: count + len(carried)], outputs[count + len(carried) :]
    ranks = dict(zip(stacked, stacks[len(stacks) - len(stacked) :]))
    for i, shapes in stacked.items():
        taller = {rank + 1: (None, *shape) for rank, shape in _without(shapes, region.is_from_data).items()}
        stacks[i] = Unranked(stacks[i], dims.maximum(ranks[i].shape[1], min(shapes)) + 1, taller)
    return [*_unpacked(last, carried), *stacks[: len(stacks) - len(stacked)]]


def _bounded(region: Region, rank: Dim, shapes: Shapes, highest: int) -> Shapes:
    """The shapes up to a rank that runs have come near to, for a carried value that gains axes without end."""
    what = "the rank of a carried value"
    bound = max(highest, min(shapes), *(min(x + _SPARE_AXES, limits.MAX_AXES) for x in region.observations(what)))
    if max(shapes) > bound:
        region.verify(rank, "at_most", bound, what)
    return {own: shape for own, shape in shapes.items() if own <= bound}


def _loop(region: Region, condition: Value, initial: Sequence[Value], body: Body) -> list[Value]:
    """Carried sizes stay as they are until the body changes them."""
    shapes, free = [list(x.shape) for x in initial], list[Symbol]()
    contents = [region.sources.contents.get(x) for x in initial]
    while True:
        inner, known = Region(region), len(free)
        carried = [build.parameter(f"carried{i}", x.dtype, shapes[i]) for i, x in enumerate(initial)]
        try:
            going, *results = body(inner, list(map(region.holding, carried, contents)))
        except (ModelError, UnsupportedError):
            if inner.has_speculated:  # as in `probe`, for one iteration
                graph = inner.graph([*carried, *inner.captured.values()], [build.constant(False), *carried])
                once = control.Loop(graph, len(carried), region.fresh("trips"), tuple(free))
                region.effect(once, condition, *initial, *inner.captured)
            raise
        before, contents = contents, [_joined(old, region.sources.contents.get(x)) for old, x in zip(contents, results)]
        for shape, old, new in zip(shapes, carried, results):
            ops.expect(old.dtype == new.dtype, f"a carried value changes from {old.type} to {new.type}")
            for axis, size in enumerate(shape):
                if size != new.shape[axis] and size not in free:
                    free.append(region.fresh("size"))
                    shape[axis] = free[-1]
        if len(free) == known and contents == before:
            break

    # Where only the body knows the sizes of a stacked value, the stack is carried and grows by concatenation.
    pairs = control.bindings(control.types_of(carried), control.types_of(initial))
    first = {size: start for size, start in pairs if isinstance(size, Symbol) and size in free}
    bound = {symbol for node in inner.effects for symbol in node.op.binds}
    count, starts, hidden = len(initial), list(initial), bound | set(free)
    grown = [i for i in range(count, len(results)) if dims.symbols_of(*results[i].shape) & hidden]
    for i in grown:
        sizes, height = results[i].shape, region.fresh("size")
        shape = [region.fresh("size") if dims.symbols_of(n) & hidden else n for n in sizes]
        free += [height, *(n for n in shape if isinstance(n, Symbol) and n not in sizes)]
        empty = [0 if dims.symbols_of(n) & bound else dims.substitute(n, first) for n in sizes]
        starts.append(build.broadcast(build.constant(0, results[i].dtype), [0, *empty]))
        carried.append(build.parameter(f"stack{i}", results[i].dtype, [height, *shape]))
        for earlier, size in zip(shape, sizes):
            inner.require(earlier * height, "equals", size * height, "the sizes of a loop's stacked values")
        rows = [build.reshape(carried[-1], (height, *sizes)), build.reshape(results[i], (1, *sizes))]
        results[i] = build.concat(rows, 0)
    order = sorted(range(len(results)), key=lambda i: i >= count and i not in grown)
    graph = inner.graph([*carried, *inner.captured.values()], [going, *(results[i] for i in order)])
    op = control.Loop(graph, len(carried), region.fresh("trips"), tuple(free))
    outputs = region.effect(op, condition, *starts, *inner.captured)
    stacks = [outputs[order.index(i)] for i in range(count, len(results))]
    return [*map(region.holding, outputs, contents), *stacks]


def scan(region: Region, length: Dim, initial: Sequence[Value], body: Body) -> list[Value]:
    """Runs `length` iterations. The body gets (iteration, *carried) and gives (*carried, *stacked)."""

    def counted(inner: Region, carried: list[Value]) -> list[Value]:
        following = build.add(carried[0], 1)
        return [build.less(following, length), following, *body(inner, carried)]

    going = build.less(0, build.sizes([length], ()))
    results = loop(region, going, [build.constant(0, INT64), *initial], counted)[1:]
    stacks = results[len(initial) :]
    stacks = [x if isinstance(x, Unranked) else build.reshape(x, (length, *x.shape[1:])) for x in stacks]
    return results[: len(initial)] + stacks
