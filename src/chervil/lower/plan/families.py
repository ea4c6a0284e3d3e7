"""Groups that differ only in sizes and scalars, as pointwise convolutions do, are a family and share one kernel.

It is scheduled for a generic group, which has a symbol wherever the members' sizes differ. A schedule relies only on
the bounds and the divisibility of sizes, and each symbol's hold for all members.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Node, Op, TensorType, TypeMismatch, Value, sorted_nodes
from chervil.lower.fusion import Group


class Member(NamedTuple):
    group: Group
    values: list[Value]  # in an order that follows from the group's structure
    parts: list[Op | TensorType | None]  # each value's operator, its type if it is in memory, or None for a literal


class Generic(NamedTuple):
    group: Group
    values: list[Value]
    in_memory: set[Value]
    sizes: list[dict[Symbol, Dim]]  # each member's


def family_key(member: Member) -> Hashable:
    """Sizes of 0 and 1 stay, since they decide what is broadcast."""
    numbers = {value: number for number, value in enumerate(member.values)}
    key: list[Hashable] = []
    for value, part in zip(member.values, member.parts):
        blank = _with_sizes(part or value.type, lambda size, is_shape: size if is_shape and size in (0, 1) else -1)
        key.append((blank, part is None, *(numbers[x] for x in (value.node.inputs if isinstance(part, Op) else ()))))
    return tuple(key)


def generalise(members: Sequence[Member]) -> Generic | None:
    """None if the generic group would lose a relation between sizes that keeps its indices simple."""
    symbols: dict[tuple[Dim, ...], Symbol] = {}
    lengths = {column for values in zip(*(x.values for x in members)) for column in zip(*(x.shape for x in values))}

    def generic(column: tuple[Dim, ...]) -> Dim:
        if len(set(column)) == 1:
            return column[0]
        factor = math.gcd(*(c for size in column for c in dims.terms_of(size).values()))
        reduced = tuple(size // factor for size in column)
        if reduced not in symbols:
            lows, highs = zip(*map(dims.bounds, reduced))
            low = max(min(lows), 0) if column in lengths else min(lows)
            ends = (None if math.isinf(end) else int(end) for end in (low, max(highs)))
            symbols[reduced] = Symbol(f"$$size{len(symbols)}", *ends)
        return factor * symbols[reduced]

    first, columns = members[0], zip(*map(_sizes_of, members))
    parts = [x and _with_sizes(x, lambda size, is_shape: generic(next(columns))) for x in first.parts]
    new: dict[Value, Value] = {}
    for part, (old, *others) in zip(parts, zip(*(x.values for x in members))):
        if part is None:  # a literal that differs, such as a quantised layer's scale, is read from memory
            is_common = len({x.op.array.tobytes() for x in (old, *others) if isinstance(x.op, ops.Constant)}) == 1
            new[old] = old if is_common else build.parameter("", old.dtype, old.shape)
    new |= {
        old: build.parameter("", x.dtype, x.shape) for old, x in zip(first.values, parts) if isinstance(x, TensorType)
    }
    in_memory, operators = set(new.values()), {x.node: op for x, op in zip(first.values, parts) if isinstance(op, Op)}
    for node in sorted_nodes([first.group.root.node], skip={x.node for x in new}):
        try:
            made = Node(operators[node], [new[x] for x in node.inputs], node.origin)
        except TypeMismatch:
            return None
        if isinstance(node.op, ops.Reshape) and made.output.type.size != made.inputs[0].type.size:
            return None
        new[node.output] = made.output
    root, anchor = new[first.group.root], first.group.anchor and new[first.group.anchor.output].node
    group = Group(root, anchor, [new[node.output].node for node in first.group.epilogue])
    sizes = [{symbol: column[n] for column, symbol in symbols.items()} for n in range(len(members))]
    return Generic(group, [new[x] for x in first.values], {*in_memory, root}, sizes)


def _sizes_of(member: Member) -> list[Dim]:
    found: list[Dim] = []

    def note(size: Dim, is_shape: bool) -> Dim:
        found.append(size)
        return size

    for part in filter(None, member.parts):
        _with_sizes(part, note)
    return found


def _with_sizes(part: Op | TensorType, new: Callable[[Dim, bool], Dim]) -> Op | TensorType:
    def mapped(item: Any, is_shape: bool) -> Any:
        return tuple([mapped(x, is_shape) for x in item]) if isinstance(item, tuple) else new(item, is_shape)

    if isinstance(part, TensorType):
        return TensorType(part.dtype, mapped(part.shape, True))
    names = (*part.shape_fields, *part.number_fields)
    changes = {name: mapped(getattr(part, name), name in part.shape_fields) for name in names}
    return replace(part, **changes) if changes else part  # type: ignore[type-var]
