"""The graph optimiser. docs/internals/rules.md lists its rules and what they promise."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeAlias

from chervil.errors import InputError
from chervil.ir.graph import Graph
from chervil.ir.rewrite import rebuild
from chervil.ir.target import Target
from chervil.passes import (
    algebra,
    attention,
    attention_structure,
    blocks,
    broadcasts,
    folding,
    gelu,
    normalization,
    quantized,
    reshapes,
    rows,
    slices,
    weights,
)
from chervil.passes.branches import inline_branches
from chervil.passes.checks import keep_checks
from chervil.passes.engine import Observer, Origin, Rule, rewrite
from chervil.passes.layout import channels_last, group_norms_by_channel
from chervil.passes.masks import mask_as_bias
from chervil.passes.narrowing import narrow_activations
from chervil.passes.parallel import merge_parallel_matmuls
from chervil.passes.widening import widen_arithmetic

__all__ = ["RULE_NAMES", "optimize"]

_SIMPLIFY = (*folding.RULES, *reshapes.RULES, *slices.RULES, *algebra.RULES, *broadcasts.RULES, *quantized.RULES)
_RECOGNISE = (
    *(*_SIMPLIFY, *folding.LATE_RULES),
    *(*gelu.RULES, *normalization.RULES, *attention.RULES, *rows.RULES, *blocks.RULES),
)
_FINISH = (
    *(*_SIMPLIFY, *folding.LATE_RULES, *folding.LAST_RULES),
    *(*attention.LATE_RULES, *attention_structure.RULES, *weights.RULES, *algebra.LATE_RULES),
)

# A pass is a rewrite that must see the whole graph. It is named, observed and skipped as a rule is.
_Pass: TypeAlias = Callable[[Graph, Callable[[Origin], None]], Graph]
# The phases that follow simplification and inlining. Each applies its rules to a fixed point, and then its passes in
# turn, with the rules again after each one that changes the graph.
_PHASES: Sequence[tuple[Sequence[Rule], Sequence[_Pass]]] = (
    (_RECOGNISE, [mask_as_bias]),
    (_FINISH, [merge_parallel_matmuls, group_norms_by_channel, channels_last]),
)
_PASSES = (inline_branches, *(each for _, passes in _PHASES for each in passes))
_MAX_INLININGS = 8  # one branch's result may decide the next

RULE_NAMES = (*dict.fromkeys(each.name for each in _RECOGNISE + _FINISH), *(each.__name__ for each in _PASSES))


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
        skip = {*skip, group_norms_by_channel.__name__, channels_last.__name__}
    graph = _optimize(widen_arithmetic(graph), observer or (lambda name, origin: None), skip)
    return narrow_activations(graph) if target and target.narrows_activations else graph


def _optimize(original: Graph, observer: Observer, skip: Collection[str]) -> Graph:
    def run_rules(graph: Graph, rules: Sequence[Rule]) -> Graph:
        return rewrite(graph, [each for each in rules if each.name not in skip], observer)

    def run_pass(graph: Graph, each: _Pass) -> Graph:
        return graph if each.__name__ in skip else each(graph, partial(observer, each.__name__))

    graph = run_rules(original, _SIMPLIFY)
    for _ in range(_MAX_INLININGS if graph.has_regions else 0):
        checked = keep_checks(original, graph)
        if (inlined := run_pass(checked, inline_branches)) is checked:
            break
        original, graph = inlined, run_rules(inlined, _SIMPLIFY)
    if graph.has_regions:
        graph = rebuild(graph, lambda node, inputs: None, regions=partial(_optimize, observer=observer, skip=skip))
    for rules, passes in _PHASES:
        graph = run_rules(graph, rules)
        for each in passes:
            if (changed := run_pass(graph, each)) is not graph:
                graph = run_rules(changed, rules)
    return keep_checks(original, graph)
