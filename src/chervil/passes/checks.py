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
    checks: dict[Check, None] = dict.fromkeys(check for node in original.nodes for check in node.checks)
    for check in checks:
        if check in stated or check not in carried:
            place = max((bound_after.get(symbol, 0) for symbol in dims.symbols_of(check.left, check.right)), default=0)
            slots[place].append(Node(ops.Require(check), (), check.origin))
    return replace(graph, effects=tuple(node for slot in slots for node in slot))
