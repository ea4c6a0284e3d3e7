"""The rewrite engine: it rebuilds a graph from its inputs up, and applies rules until none fires."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias, cast

from chervil.frozen import frozen
from chervil.ir import ops
from chervil.ir.graph import Graph, Node, TypeMismatch, Value, origin_of, originating
from chervil.ir.rewrite import same_type, with_inputs
from chervil.passes.constants import is_small
from chervil.passes.patterns import Kind, Match, Pattern, Readers, kind_of

Origin: TypeAlias = tuple[str, ...]
Observer: TypeAlias = Callable[[str, Origin], None]

# These limits end the rewriting even if two rules undo each other. The graph is right wherever it stops.
_MAX_SWEEPS = 8
_MAX_FIRINGS_PER_NODE = 32
# Without a limit, merging a long chain node by node would copy its names a quadratic number of times.
_MAX_ORIGINS = 32

# Gives the rules that may match an operator of one kind on operands of others.
_Index: TypeAlias = Callable[[Kind, tuple[Kind, ...]], Sequence["Rule"]]


@frozen(eq=False)
class Rule:
    name: str
    pattern: Pattern
    replacement: Callable[..., Value | None]
    parameters: frozenset[str]

    def apply(self, root: Value, readers: Readers) -> tuple[Value, Origin] | None:
        for match in self.pattern.match(root, Match(readers, {"root": root}, ())):
            origin = joined_origin(match.nodes) if len(match.nodes) > 1 else root.node.origin
            try:
                with originating(*origin):
                    result = self.replaced({**match.names, "matched": match.nodes})
            except TypeMismatch:
                continue  # The rewrite showed that a check can never hold. It may lie in a branch that never runs.
            if result is not None:
                return same_type(self.name, root, result), origin
        return None

    def replaced(self, parts: Mapping[str, object]) -> Value | None:
        return self.replacement(**{k: parts.get(k, parts) for k in self.parameters if k in parts or k == "parts"})


def rule(pattern: Pattern) -> Callable[[Callable[..., Value | None]], Rule]:
    """Make a rule of a function that takes names of the pattern, `root` for the whole match, `matched` for its nodes.

    `parts` is all of those by name. The function returns the replacement, or None when its guards do not hold.
    """
    assert pattern.kinds(), "the outermost pattern must name an operator"

    def make(function: Callable[..., Value | None]) -> Rule:
        code = function.__code__
        return Rule(function.__name__, pattern, function, frozenset(code.co_varnames[: code.co_argcount]))

    return make


def joined_origin(nodes: Iterable[Node]) -> Origin:
    origin = origin_of(nodes)
    half = _MAX_ORIGINS // 2
    return origin if len(origin) <= _MAX_ORIGINS else origin[:half] + origin[-half:]


def rewrite(graph: Graph, rules: Sequence[Rule], observer: Observer) -> Graph:
    """Apply rules, the earlier first, to a fixed point. Equal nodes merge and dead ones go. Regions are left alone."""
    fuel = _MAX_FIRINGS_PER_NODE * len(graph.nodes)
    readers = Readers(graph)
    for _ in range(_MAX_SWEEPS):
        sweep = _Sweep(readers, _index(tuple(rules)), observer, fuel)
        result = sweep.run(graph)
        if (result.outputs, result.effects) == (graph.outputs, graph.effects):
            break
        graph, fuel, readers = result, sweep.fuel, Readers(result)
        # Every rule was tried on every node, so another sweep can differ only by its counts of readers.
        if not any(0 < readers[value] <= limit for value, limit in sweep.readers.refused):
            break
    return graph


@lru_cache(maxsize=16)
def _index(rules: tuple[Rule, ...]) -> _Index:
    by_kind: dict[Kind, list[Rule]] = {}
    for each in rules:
        for kind in each.pattern.kinds() or ():
            by_kind.setdefault(kind, []).append(each)

    def candidates(kind: Kind, operands: tuple[Kind, ...]) -> Sequence[Rule]:
        return [each for each in by_kind.get(kind, ()) if each.pattern.admits(kind, operands)]

    return cast(_Index, lru_cache(4096)(candidates))


class _Sweep:
    """One pass over a graph. A node is settled once no rule fires on it, and rules see only settled operands."""

    def __init__(self, readers: Readers, rules: _Index, observer: Observer, fuel: int) -> None:
        self.rules, self.observer, self.fuel = rules, observer, fuel
        self.readers = readers
        self.settled: dict[Node, Node | Value] = {}
        self.known: dict[Hashable, Node] = {}
        self.replacements: dict[Node, Value] = {}

    def run(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            stack = [node]
            while stack:
                waits_for = [] if stack[-1] in self.settled else self._advance(stack[-1])
                if waits_for:
                    stack += waits_for
                else:
                    stack.pop()
        effects = tuple(new for effect in graph.effects if isinstance(new := self.settled[effect], Node))
        return replace(graph, outputs=tuple(map(self._new, graph.outputs)), effects=effects)

    def _new(self, value: Value) -> Value:
        result = self.settled[value.node]
        if isinstance(result, Value):
            return result
        return value if result is value.node else result.result(value.index)

    def _advance(self, node: Node) -> list[Node]:
        """Settle a node, or return the nodes that must be settled before it."""
        if (replacement := self.replacements.get(node)) is not None:
            if replacement.node not in self.settled:
                self.readers[replacement] += self.readers[node.output]
                return [replacement.node]
            self.settled[node] = self._new(replacement)
            return []
        if waits_for := [x.node for x in node.inputs if x.node not in self.settled]:
            return waits_for
        current = with_inputs(node, tuple(map(self._new, node.inputs)))
        if node.op.is_effect or len(node.types) != 1:
            self.settled[node] = self.settled[current] = current
            return []
        equal = self.known.setdefault(_identity(current), current)
        if equal is not current and equal in self.settled:
            self._settle(node, self._new(equal.output))
        elif current is not node:
            self.replacements[node] = current.output
            return self._advance(node)
        elif (replacement := self._fire(node.output)) is None:
            self.settled[node] = node
        elif replacement.node in self.settled:
            self._settle(node, self._new(replacement))
        else:
            self.replacements[node] = replacement
            return self._advance(node)
        return []

    def _settle(self, node: Node, value: Value) -> None:
        self.settled[node] = value
        self.readers[value] += self.readers[node.output]

    def _fire(self, value: Value) -> Value | None:
        operands = tuple([kind_of(x.op) for x in value.node.inputs])
        for each in self.rules(kind_of(value.op), operands) if self.fuel > 0 else ():
            if fired := each.apply(value, self.readers):
                self.fuel -= 1
                self.observer(each.name, fired[1])
                return fired[0]
        return None


def _identity(node: Node) -> Hashable:
    """Equal for nodes that are sure to give the same result. Large constants are equal only as views of one memory."""
    if not isinstance(node.op, ops.Constant):
        return node.op, node.inputs
    array = node.op.array
    return node.types, array.tobytes() if is_small(node.types[0]) else (array.ctypes.data, array.strides)
