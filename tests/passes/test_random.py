"""Random graphs give the same results before and after optimisation."""

from dataclasses import is_dataclass

import pytest
from graph_text import TARGET
from random_graphs import FOCUS, SIZES, assert_close, random_graph
from selection import seeds

from chervil.ir import composites, control, ops
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Op
from chervil.ir.text import format_graph
from chervil.passes import optimize


@pytest.mark.parametrize("seed", seeds(25))
@pytest.mark.parametrize("focus", FOCUS)
def test_results_are_kept(focus, seed):
    case = random_graph(seed, symbolic=seed % 4 > 0, **FOCUS[focus])
    result = optimize(case.graph, TARGET)
    for sizes, special in [(SIZES[0], True), *((sizes, False) for sizes in SIZES)]:
        inputs = case.inputs(sizes, special)
        assert_close(evaluate(result, inputs), evaluate(case.graph, inputs))


@pytest.mark.parametrize("seed", range(30))
def test_rewriting_reaches_a_fixed_point(seed):
    once = optimize(random_graph(seed, **FOCUS["views"]).graph)
    assert format_graph(optimize(once)) == format_graph(once)


def test_the_generator_makes_every_operator():
    made = {type(node.op) for seed in range(60) for node in random_graph(seed).graph.nodes}
    classes = [each for module in (ops, composites, control) for each in vars(module).values()]
    operators = {each for each in classes if isinstance(each, type) and is_dataclass(each) and issubclass(each, Op)}
    # The bits of a result would show every difference in rounding.
    assert made == operators - {composites.AlongAxis, ops.Require, ops.Keep, ops.Append, ops.Bitcast}
