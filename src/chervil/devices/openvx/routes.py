"""The two ways onto a driver. Each says which operators it takes, and makes networks of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from chervil.devices.openvx import imports, nodes
from chervil.devices.openvx.builder import Declined, VxBuilder, expect, is_constant
from chervil.devices.openvx.network import Piece
from chervil.formats.nnef.writing import obstacle
from chervil.ir import dims
from chervil.ir.composites import Attention
from chervil.ir.dtypes import FLOAT32, name_of
from chervil.ir.graph import Graph, Node, Value, origin_of
from chervil.ir.rewrite import rebuild
from chervil.passes.patterns import Match, Readers

# The lowest limits of any known driver, which is Khronos's sample.
MAX_NODES, MAX_PARAMETERS = 256, 15


class RuleMatch(NamedTuple):
    """Nodes that one rule covers. The last has the only result that others read."""

    rule: str
    nodes: tuple[Node, ...]
    names: Mapping[str, Any] = {}


class Route(ABC):
    """`faults` says, of each rule that may not be used, what the driver did with it."""

    rules: Sequence[str]
    is_fixed = False

    def __init__(self, faults: Mapping[str, str]) -> None:
        self.faults = faults

    @abstractmethod
    def match(self, node: Node, readers: Readers) -> RuleMatch:
        """For a pure node with known sizes. Raises Declined."""

    @abstractmethod
    def fits(self, subgraph: Piece) -> bool: ...

    @abstractmethod
    def subgraph(self, matches: Sequence[RuleMatch], outputs: Sequence[Value]) -> tuple[Piece, list[Value]]:
        """For matches in order: a network, and the value for each of its inputs."""

    def restated(self, graph: Graph) -> Graph:
        """In the operators that the route's rules were probed with."""
        return graph

    def _expect_trusted(self, rule: str) -> None:
        expect(rule not in self.faults, f"{rule}: {self.faults.get(rule)}")


class Import(Route):
    rules = tuple(imports.RULES)

    def restated(self, graph: Graph) -> Graph:
        """An attention that hides keys by their positions does so with `where`, which a driver may get wrong."""

        def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
            if not isinstance(node.op, Attention) or not node.op.limits_keys:
                return None
            return None if dims.symbols_of(*(n for x in inputs for n in x.shape)) else node.op.decompose(*inputs)

        return rebuild(graph, visit)

    def match(self, node: Node, readers: Readers) -> RuleMatch:
        for x in (*node.inputs, node.output):
            expect(imports.takes(x), f"OpenVX computes in float32, not in {name_of(x.dtype)}")
        rules = [name for name, describes in imports.RULES.items() if describes(node)]
        expect(rules, f"NNEF has no {node.op.label}")
        for rule in rules:
            self._expect_trusted(rule)
        variables = {x for x in node.inputs if not is_constant(x)}
        expect(len(variables) < MAX_PARAMETERS, f"an imported kernel has at most {MAX_PARAMETERS} parameters")
        if lacking := obstacle(node):
            raise Declined(f"NNEF cannot express {lacking}")
        return RuleMatch(rules[-1], (node,))

    def fits(self, subgraph: Piece) -> bool:
        return len(subgraph.network.tensors) <= MAX_PARAMETERS

    def subgraph(self, matches: Sequence[RuleMatch], outputs: Sequence[Value]) -> tuple[Piece, list[Value]]:
        return imports.imported([match.nodes[0] for match in matches], outputs, *_summary(matches))


class Nodes(Route):
    rules = tuple(rule.name for rule in nodes.RULES)

    def __init__(self, faults: Mapping[str, str], is_fixed: bool, magnitudes: Mapping[str, float]) -> None:
        super().__init__(faults)
        self.is_fixed, self._magnitudes = is_fixed, magnitudes

    def match(self, node: Node, readers: Readers) -> RuleMatch:
        for x in (*node.inputs, node.output):
            expect(x.dtype == FLOAT32 or is_constant(x), f"vx_khr_nn stands in for float32, not for {name_of(x.dtype)}")
        reason = f"vx_khr_nn has no {node.op.label}"
        for rule in nodes.RULES:
            for found in rule.pattern.match(node.output, Match(readers, {"root": node.output}, ())):
                try:
                    rule.apply(VxBuilder(self.is_fixed, self._magnitudes), found.names)
                    self._expect_trusted(rule.name)
                    return RuleMatch(rule.name, found.nodes, found.names)
                except Declined as declined:
                    reason = str(declined)
        raise Declined(reason)

    def fits(self, subgraph: Piece) -> bool:
        return len(subgraph.network.calls) <= MAX_NODES

    def subgraph(self, matches: Sequence[RuleMatch], outputs: Sequence[Value]) -> tuple[Piece, list[Value]]:
        b, rules = VxBuilder(self.is_fixed, self._magnitudes), {rule.name: rule for rule in nodes.RULES}
        for match in matches:
            b.origin = _summary([match])[0]
            rules[match.rule].apply(b, match.names)
        return b.finish(outputs, *_summary(matches)), b.operands


def route_of(name: str, faults: Mapping[str, str], magnitudes: Mapping[str, float] | None = None) -> Route:
    """The name is "nnef", or for nodes "float32" or "q7.8"."""
    return Import(faults) if name == "nnef" else Nodes(faults, name == "q7.8", magnitudes or {})


def _summary(matches: Sequence[RuleMatch]) -> tuple[list[str], list[str]]:
    return list(origin_of(node for match in matches for node in match.nodes)), [match.rule for match in matches]
