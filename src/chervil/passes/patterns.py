"""Patterns: small trees that describe a part of a graph and name its parts.

A name that stands twice must match the same thing twice. Arithmetic operators build elementwise patterns, a number
matches a constant that is filled with it, `a | b` matches either, and `name @ pattern` names what matched.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeAlias

from chervil.frozen import frozen
from chervil.ir import composites, dtypes, ops
from chervil.ir.graph import Graph, Node, Op, Value
from chervil.passes.constants import as_given, is_implicit_upcast, is_small, number_in

_COMMUTATIVE = frozenset(("add", "mul", "min", "max", "and", "or", "xor", "eq"))

Kind: TypeAlias = str | type[Op]  # an elementwise function, or any other operator
Operand: TypeAlias = "Pattern | float"

CONSTANTS: tuple[Kind, ...] = (ops.Constant, ops.Cast)  # a 16-bit one stands under an implicit cast


class Readers(Counter[Value]):
    """How many nodes read each value. `refused` has each count that kept a pattern from matching."""

    def __init__(self, graph: Graph) -> None:
        """Being an output counts as one."""
        super().__init__([value for node in graph.nodes for value in set(node.inputs)])
        self.update(set(graph.outputs))
        self.refused: set[tuple[Value, int]] = set()

    def at_most(self, value: Value, limit: int) -> bool:
        if self[value] > limit:
            self.refused.add((value, limit))
        return self[value] <= limit


class Match(NamedTuple):
    readers: Readers
    names: Mapping[str, Any]
    nodes: tuple[Node, ...]  # those that the pattern looked into, each after its operands


def _binary(function: str) -> Callable[[Pattern, Operand], Pattern]:
    return lambda left, right: Function(function, left, right)


class Pattern:
    def match(self, subject: Any, found: Match) -> Iterator[Match]:
        """Every way to extend `found` so that this pattern describes `subject`, a value or an attribute."""
        raise NotImplementedError

    def kinds(self) -> set[Kind] | None:
        """The `kind_of` each operator that can match, or None for all."""
        return None

    def admits(self, kind: Kind, operands: tuple[Kind, ...]) -> bool:
        """False if no operator of this kind matches on operands of these. The engine remembers the answer."""
        return _may_be(self, kind)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __truediv__, __pow__ = _binary("sub"), _binary("div"), _binary("pow")

    def __rtruediv__(self, other: Operand) -> Pattern:
        return Function("div", other, self)

    def __or__(self, other: Pattern) -> Pattern:
        return Either(self, other)

    def __matmul__(self, other: Pattern) -> Pattern:
        return Both(other, self)


def kind_of(op: Op) -> Kind:
    return op.function if isinstance(op, ops.Elementwise) else type(op)


def _may_be(pattern: Pattern, kind: Kind) -> bool:
    return kind in (pattern.kinds() or (kind,))


@frozen
class Capture(Pattern):
    """Anything. The rule gets it as the argument of this name."""

    name: str

    def match(self, subject: Any, found: Match) -> Iterator[Match]:
        if self.name not in found.names:
            yield Match(found.readers, {**found.names, self.name: subject}, found.nodes)
        elif found.names[self.name] == subject:
            yield found


def names(text: str) -> list[Capture]:
    return [Capture(name) for name in text.split()]


@frozen
class Is(Pattern):
    """An attribute with this value."""

    attribute: object

    def match(self, subject: Any, found: Match) -> Iterator[Match]:
        if subject == self.attribute:
            yield found


@frozen
class Either(Pattern):
    first: Pattern
    second: Pattern

    def match(self, subject: Any, found: Match) -> Iterator[Match]:
        yield from self.first.match(subject, found)
        yield from self.second.match(subject, found)

    def kinds(self) -> set[Kind] | None:
        first, second = self.first.kinds(), self.second.kinds()
        return first | second if first and second else None

    def admits(self, kind: Kind, operands: tuple[Kind, ...]) -> bool:
        return self.first.admits(kind, operands) or self.second.admits(kind, operands)


@frozen
class Both(Pattern):
    first: Pattern
    second: Pattern

    def match(self, subject: Any, found: Match) -> Iterator[Match]:
        for partial in self.first.match(subject, found):
            yield from self.second.match(subject, partial)

    def kinds(self) -> set[Kind] | None:
        return self.first.kinds()

    def admits(self, kind: Kind, operands: tuple[Kind, ...]) -> bool:
        return self.first.admits(kind, operands)


@frozen
class Once(Pattern):
    """A value with no readers but those in the pattern, so that replacing them repeats no work and no weight.

    The count may lag behind the rewrites, so a rule must be right without it.
    """

    pattern: Pattern
    readers: int = 1

    def match(self, subject: Value, found: Match) -> Iterator[Match]:
        cheap = isinstance(subject.op, ops.Constant) and is_small(subject.type)
        if cheap or found.readers.at_most(subject, self.readers):
            yield from self.pattern.match(subject, found)

    def kinds(self) -> set[Kind] | None:
        return self.pattern.kinds()


@frozen
class Const(Pattern):
    """A constant, as a value."""

    pattern: Pattern

    def match(self, subject: Value, found: Match) -> Iterator[Match]:
        if isinstance(subject.op, ops.Constant):
            yield from self.pattern.match(subject, found)

    def kinds(self) -> set[Kind]:
        return {ops.Constant}


@frozen
class Upcast(Pattern):
    """The implicit cast to float32 of a 16-bit operand."""

    pattern: Pattern

    def match(self, subject: Value, found: Match) -> Iterator[Match]:
        if is_implicit_upcast(subject):
            for match in self.pattern.match(as_given(subject), found):
                yield Match(match.readers, match.names, (*match.nodes, subject.node))

    def kinds(self) -> set[Kind]:
        return {ops.Cast}


@frozen
class Splat(Pattern):
    """A constant that is filled with one number, as that number."""

    pattern: Pattern

    def match(self, subject: Value, found: Match) -> Iterator[Match]:
        if (number := number_in(subject)) is not None:
            yield from self.pattern.match(number, found)

    def kinds(self) -> set[Kind]:
        return set(CONSTANTS)


@frozen
class Literal(Pattern):
    """A constant that is filled with this number; when `rounded`, to within the precision of its type."""

    number: float
    rounded: bool = False

    def match(self, subject: Value, found: Match) -> Iterator[Match]:
        if (number := number_in(subject)) is None:
            return
        if number == self.number:
            yield found
        elif self.rounded and dtypes.is_float(subject.dtype):
            # Six digits are what people type for float32.
            slack = 1e-6 if subject.dtype == dtypes.FLOAT32 else 1e-15
            if number == float(as_given(subject).dtype.type(self.number)) or abs(number / self.number - 1) <= slack:
                yield found

    def kinds(self) -> set[Kind]:
        return set(CONSTANTS)


def Near(number: float) -> Pattern:
    return Literal(number, rounded=True)


@frozen
class Apply(Pattern):
    """An operator of one of these kinds. Operands beyond those that have a pattern may be anything."""

    accepted: tuple[Kind, ...]
    operands: tuple[Pattern, ...] = ()
    attributes: tuple[tuple[str, Pattern], ...] = ()
    # Hints for `admits`: some operand's kind is in `reading`, and every operand's is in `only`.
    reading: tuple[Kind, ...] = ()
    only: tuple[Kind, ...] = ()

    def match(self, subject: Value, found: Match) -> Iterator[Match]:
        node = subject.node
        kind = kind_of(node.op)
        if kind not in self.accepted or len(self.operands) > len(node.inputs):
            return
        if not self.operands and not self.attributes:
            yield Match(found.readers, found.names, (*found.nodes, node))
            return
        attributes = [(pattern, getattr(node.op, name)) for name, pattern in self.attributes]
        # Were x * x to match twice, each square in a pattern would double the time that a near miss takes.
        swaps = kind in _COMMUTATIVE and node.inputs[0] != node.inputs[1]
        for inputs in (node.inputs, node.inputs[::-1]) if swaps else (node.inputs,):
            for match in _match_all([*zip(self.operands, inputs), *attributes], found):
                yield Match(match.readers, match.names, (*match.nodes, node))

    def kinds(self) -> set[Kind]:
        return set(self.accepted)

    def admits(self, kind: Kind, operands: tuple[Kind, ...]) -> bool:
        if kind not in self.accepted or (self.reading and set(operands).isdisjoint(self.reading)):
            return False
        if self.only and not set(operands) <= set(self.only):
            return False
        orders = (operands, operands[::-1]) if kind in _COMMUTATIVE else (operands,)
        return any(all(map(_may_be, self.operands, order)) for order in orders)


def _match_all(pairs: list[tuple[Pattern, Any]], found: Match) -> Iterator[Match]:
    if not pairs:
        yield found
        return
    pattern, subject = pairs[0]
    for partial in pattern.match(subject, found):
        yield from _match_all(pairs[1:], partial)


def _patterns(operands: tuple[Operand, ...]) -> tuple[Pattern, ...]:
    return tuple(operand if isinstance(operand, Pattern) else Literal(operand) for operand in operands)


def Function(function: str, *operands: Operand) -> Pattern:
    return Apply((function,), _patterns(operands))


def AnyOf(*operators: type[Op], reading: tuple[Kind, ...] = (), only: tuple[Kind, ...] = ()) -> Pattern:
    """Any of these operators. A rule is tried where some operand's kind is in `reading`, and every one's in `only`."""
    functions = ops.SIGNATURES if ops.Elementwise in operators else ()
    return Apply((*operators, *functions), reading=reading, only=only)


def Rounded(of: Pattern) -> Pattern:
    """The model casts the value to 16 bits. The rule must be sure that it does not overflow there."""
    return Upcast(Cast(of))


def _operator(op: type[Op], operands: int) -> Callable[..., Pattern]:
    """A maker of patterns, which takes the operands and then any leading fields of the operator."""
    assert is_dataclass(op)
    attributes = [field.name for field in fields(op)]
    return lambda *parts: Apply((op,), _patterns(parts[:operands]), tuple(zip(attributes, parts[operands:])))


Attention = _operator(composites.Attention, 4)
Broadcast = _operator(ops.Broadcast, 1)
Cast = _operator(ops.Cast, 1)
Conv = _operator(ops.Conv, 2)
Gather = _operator(ops.Gather, 2)
MatMul = _operator(ops.MatMul, 2)
Normalize = _operator(composites.Normalize, 1)
Pad = _operator(ops.Pad, 2)
Reduce = _operator(ops.Reduce, 1)
Reshape = _operator(ops.Reshape, 1)
Slice = _operator(ops.Slice, 1)
Softmax = _operator(composites.Softmax, 1)
Transpose = _operator(ops.Transpose, 1)
