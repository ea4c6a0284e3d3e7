"""The graph optimiser. docs/rules.md lists its rules and what they promise."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from chervil.errors import InputError
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.target import Target
from chervil.passes import algebra, broadcasts, folding, recognition, reshapes, slices, weights
from chervil.passes.checks import keep_checks
from chervil.passes.engine import Observer, Origin, Rule, rebuild, rewrite
from chervil.passes.layout import channels_last
from chervil.passes.parallel import merge_parallel_matmuls

__all__ = ["RULE_NAMES", "optimize"]

_SIMPLIFY = (*folding.RULES, *reshapes.RULES, *slices.RULES, *algebra.RULES, *broadcasts.RULES)
_RECOGNISE = (*_SIMPLIFY, *recognition.RULES)
_FINISH = (*_SIMPLIFY, *weights.RULES, *algebra.LATE_RULES)

# Rewrites that must see the whole graph. They are named, observed and skipped as rules are.
_WHOLE_GRAPH: Sequence[Callable[[Graph, Callable[[Origin], None]], Graph]] = (merge_parallel_matmuls, channels_last)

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
    return _optimize(graph, observer or (lambda name, origin: None), skip)


def _optimize(original: Graph, observer: Observer, skip: Collection[str]) -> Graph:
    def optimize_regions(node: Node, inputs: tuple[Value, ...]) -> Node | None:
        regions = [_optimize(region, observer, skip) for region in node.op.regions]
        return Node(node.op.with_regions(regions), inputs) if regions else None

    def run(graph: Graph, rules: Sequence[Rule]) -> Graph:
        return rewrite(graph, [each for each in rules if each.name not in skip], observer)

    graph = rebuild(original, optimize_regions) if any(node.op.regions for node in original.effects) else original
    for rules in (_SIMPLIFY, _RECOGNISE, _FINISH):
        graph = run(graph, rules)
    for step in _WHOLE_GRAPH:
        if step.__name__ not in skip and (changed := step(graph, partial(observer, step.__name__))) is not graph:
            graph = run(changed, _FINISH)
    return keep_checks(original, graph)
