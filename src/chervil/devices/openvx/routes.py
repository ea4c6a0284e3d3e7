"""The two ways onto a driver. Each says which operators it takes, and makes networks of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from chervil.devices.openvx import imports, nodes
from chervil.devices.openvx.builder import Builder, Declined, expect, is_constant
from chervil.devices.openvx.network import Piece
from chervil.formats.nnef.writing import obstacle
from chervil.ir.dtypes import FLOAT32, name_of
from chervil.ir.graph import Node, Value
from chervil.passes.patterns import Match

# The least that a known driver takes: Khronos's sample.
MAX_NODES, MAX_PARAMETERS = 256, 15


class Tile(NamedTuple):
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
    def tile(self, node: Node, readers: Mapping[Value, int]) -> Tile:
        """For a pure node with known sizes. Raises Declined."""

    @abstractmethod
    def fits(self, piece: Piece) -> bool: ...

    @abstractmethod
    def piece(self, tiles: Sequence[Tile], outputs: Sequence[Value]) -> tuple[Piece, list[Value]]:
        """For tiles in order: a network, and the value for each of its inputs."""

    def _expect_trusted(self, rule: str) -> None:
        expect(rule not in self.faults, f"{rule}: {self.faults.get(rule)}")


class Import(Route):
    rules = tuple(imports.RULES)

    def tile(self, node: Node, readers: Mapping[Value, int]) -> Tile:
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
        return Tile(rules[-1], (node,))

    def fits(self, piece: Piece) -> bool:
        return len(piece.network.tensors) <= MAX_PARAMETERS

    def piece(self, tiles: Sequence[Tile], outputs: Sequence[Value]) -> tuple[Piece, list[Value]]:
        return imports.imported([tile.nodes[0] for tile in tiles], outputs, *_summary(tiles))


class Nodes(Route):
    rules = tuple(rule.name for rule in nodes.RULES)

    def __init__(self, faults: Mapping[str, str], is_fixed: bool, magnitudes: Mapping[str, float]) -> None:
        super().__init__(faults)
        self.is_fixed, self._magnitudes = is_fixed, magnitudes

    def tile(self, node: Node, readers: Mapping[Value, int]) -> Tile:
        for x in (*node.inputs, node.output):
            expect(x.dtype == FLOAT32 or is_constant(x), f"vx_khr_nn stands in for float32, not for {name_of(x.dtype)}")
        reason = f"vx_khr_nn has no {node.op.label}"
        for rule in nodes.RULES:
            for match in rule.pattern.match(node.output, Match(readers, {"root": node.output}, ())):
                try:
                    rule.apply(Builder(self.is_fixed, self._magnitudes), match.names)
                    self._expect_trusted(rule.name)
                    return Tile(rule.name, match.nodes, match.names)
                except Declined as declined:
                    reason = str(declined)
        raise Declined(reason)

    def fits(self, piece: Piece) -> bool:
        return len(piece.network.calls) <= MAX_NODES

    def piece(self, tiles: Sequence[Tile], outputs: Sequence[Value]) -> tuple[Piece, list[Value]]:
        b, rules = Builder(self.is_fixed, self._magnitudes), {rule.name: rule for rule in nodes.RULES}
        for tile in tiles:
            b.origin = _summary([tile])[0]
            rules[tile.rule].apply(b, tile.names)
        return b.finish(outputs, *_summary(tiles)), b.operands


def route_of(name: str, faults: Mapping[str, str], magnitudes: Mapping[str, float] | None = None) -> Route:
    """The name is "nnef", or for nodes "float32" or "q7.8"."""
    return Import(faults) if name == "nnef" else Nodes(faults, name == "q7.8", magnitudes or {})


def _summary(tiles: Sequence[Tile]) -> tuple[list[str], list[str]]:
    origin = {name: None for tile in tiles for node in tile.nodes for name in node.origin}
    return list(origin), [tile.rule for tile in tiles]
