"""Keeps the checks of nodes that were optimised away, so that a run which failed before still fails."""

from dataclasses import replace

from chervil.ir import dims, ops
from chervil.ir.graph import Check, Graph, Node


def keep_checks(original: Graph, graph: Graph) -> Graph:
    """`graph` with one `Require` for each check of `original` that none of its other nodes carries."""
    effects = [node for node in graph.effects if not isinstance(node.op, ops.Require)]
    carried = {check for node in graph.nodes if not isinstance(node.op, ops.Require) for check in node.checks}
    stated = {check for node in original.effects if isinstance(node.op, ops.Require) for check in node.checks}
    bound_after = {symbol: position + 1 for position, node in enumerate(effects) for symbol in node.op.binds}
    # Each check goes at the first place where its symbols have values.
    slots: list[list[Node]] = [[], *([node] for node in effects)]
    for check, earliest in _earliest_places(original).items():
        if check in stated or check not in carried:
            place = max((bound_after.get(symbol, 0) for symbol in dims.symbols_of(check.left, check.right)), default=0)
            slots[max(place, min(earliest, len(effects)))].append(Node(ops.Require(check), (), check.origin))
    return replace(graph, effects=tuple(node for slot in slots for node in slot))


def _earliest_places(graph: Graph) -> dict[Check, int]:
    """For each check, how many effects must run before it: those up to the last speculation that it follows."""
    places: dict[Check, int] = {}
    passed = earliest = 0
    for node in graph.nodes:
        for check in node.checks:
            places.setdefault(check, passed if check.site or check.error else earliest)
        if node.op.is_effect:
            passed += not isinstance(node.op, ops.Require)
            earliest = passed if node.speculates else earliest
    return places
