"""The graph optimiser. docs/rules.md lists its rules and what they promise."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeAlias

from chervil.errors import InputError
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild
from chervil.ir.target import Target
from chervil.passes import algebra, broadcasts, folding, fuse_patterns, quantized, reshapes, rows, slices, weights
from chervil.passes.branches import inline_branches
from chervil.passes.checks import keep_checks
from chervil.passes.engine import Observer, Origin, Rule, rewrite
from chervil.passes.layout import channels_last
from chervil.passes.masks import mask_as_bias
from chervil.passes.narrowing import narrow_activations
from chervil.passes.parallel import merge_parallel_matmuls
from chervil.passes.widening import widen_arithmetic

__all__ = ["RULE_NAMES", "optimize"]

_SIMPLIFY = (*folding.RULES, *reshapes.RULES, *slices.RULES, *algebra.RULES, *broadcasts.RULES, *quantized.RULES)
_RECOGNISE = (*_SIMPLIFY, *folding.LATE_RULES, *fuse_patterns.RULES, *rows.RULES)
_FINISH = (
    *(*_SIMPLIFY, *folding.LATE_RULES, *folding.LAST_RULES),
    *(*fuse_patterns.LATE_RULES, *weights.RULES, *algebra.LATE_RULES),
)

# Rewrites that must see the whole graph. They are named, observed and skipped as rules are.
_Step: TypeAlias = Callable[[Graph, Callable[[Origin], None]], Graph]
_WHOLE_GRAPH: Sequence[_Step] = (inline_branches, mask_as_bias, merge_parallel_matmuls, channels_last)
_MAX_INLININGS = 8  # one branch's result may decide the next

RULE_NAMES = (*dict.fromkeys(each.name for each in _RECOGNISE + _FINISH), *(each.__name__ for each in _WHOLE_GRAPH))


def optimize(
    graph: Graph, target: Target | None = None, *, observer: Observer | None = None, skip: Collection[str] = ()
) -> Graph:
    """A graph with the same inputs, outputs and checks that does less work.

    With a target, activations also take its layout. `observer(name, origin)` is called each time that a rule fires,
    and the rules named in `skip` never do.
    """
    if unknown := sorted(set(skip) - set(RULE_NAMES)):
        raise InputError(f"there is no rule named {', '.join(map(repr, unknown))}")
    if target is None or not target.channels_last:
        skip = {*skip, channels_last.__name__}
    graph = _optimize(widen_arithmetic(graph), observer or (lambda name, origin: None), skip)
    # The CPU's products take their left operand in float32.
    return narrow_activations(graph) if target and target.narrows_activations else graph


def _optimize(original: Graph, observer: Observer, skip: Collection[str]) -> Graph:
    def optimize_regions(node: Node, inputs: tuple[Value, ...]) -> Node | None:
        regions = [_optimize(region, observer, skip) for region in node.op.regions]
        return Node(node.op.with_regions(regions), inputs) if regions else None

    def run(graph: Graph, rules: Sequence[Rule]) -> Graph:
        return rewrite(graph, [each for each in rules if each.name not in skip], observer)

    def take(step: _Step, graph: Graph) -> Graph:
        return graph if step.__name__ in skip else step(graph, partial(observer, step.__name__))

    graph = run(original, _SIMPLIFY)
    for _ in range(_MAX_INLININGS if any(node.op.regions for node in graph.effects) else 0):
        checked = keep_checks(original, graph)
        if (inlined := take(inline_branches, checked)) is checked:
            break
        original, graph = inlined, run(inlined, _SIMPLIFY)
    if any(node.op.regions for node in graph.effects):
        graph = rebuild(graph, optimize_regions)
    graph = run(graph, _RECOGNISE)
    if (changed := take(mask_as_bias, graph)) is not graph:
        graph = run(changed, _RECOGNISE)
    graph = run(graph, _FINISH)
    for step in (merge_parallel_matmuls, channels_last):
        if (changed := take(step, graph)) is not graph:
            graph = run(changed, _FINISH)
    return keep_checks(original, graph)
