"""Graph copies: what they reuse, what they make anew, and how they treat regions and effects."""

import numpy as np
import pytest

from chervil.ir import build, control, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Check, Graph, Node, originating
from chervil.ir.rewrite import Rewriter, extract_subgraph, rebuild, rebuild_value

N = Symbol("n")
X = np.float32([1, 4])


def given(name="x"):
    return build.parameter(name, np.float32, (N,))


def sqrt_for_exp(node, inputs):
    return build.sqrt(*inputs) if node.op.label == "exp" else None


def test_only_what_follows_a_replacement_is_made_anew():
    x = given()
    with originating("layer"):
        y = build.exp(doubled := build.mul(x, 2))
    (result,) = rebuild(Graph((x,), (build.add(y, 1),)), sqrt_for_exp).outputs
    root = result.node.inputs[0].node
    assert (root.op.label, root.origin, root.inputs) == ("sqrt", ("layer",), (doubled,))


def test_a_replacement_must_keep_the_type():
    x = given()
    with pytest.raises(AssertionError, match="exp replaced float32"):
        rebuild(Graph((x,), (build.exp(x),)), lambda _, inputs: build.cast(*inputs, np.int32) if inputs else None)


def test_regions_are_entered_only_on_request():
    flag, x, inner = build.parameter("flag", bool, ()), given(), given()
    arm = Graph((inner,), (build.exp(inner),))
    node = Node(control.If(arm, arm, (x.type,)), (flag, x))
    graph = Graph((flag, x), node.outputs, effects=(node,))
    assert rebuild(graph, sqrt_for_exp).effects == (node,)
    entered = rebuild(graph, sqrt_for_exp, regions=lambda region: rebuild(region, sqrt_for_exp))
    assert entered.effects == (entered.outputs[0].node,)
    assert evaluate(entered, [np.array(True), X])[0].tolist() == [1, 2]


def test_one_value_is_rebuilt_only_back_to_the_skipped_nodes():
    first = build.exp(given())
    result = rebuild_value(build.exp(first), sqrt_for_exp, skip={first.node})
    assert (result.op.label, result.node.inputs) == ("sqrt", (first,))


def test_each_inlining_has_effects_of_its_own():
    x, inner = given(), given()
    region = Graph((inner,), (build.sqrt(inner),), effects=(Node(ops.Require(Check(N, "at_most", 2)), ()),))
    rewriter = Rewriter()
    outputs = rewriter.inline(region, rewriter.inline(region, [build.mul(x, x)]))
    graph = rewriter.finish(Graph((x,), outputs))
    assert len(set(graph.effects)) == 2 and evaluate(graph, [X])[0].tolist() == [1, 2]


def test_a_subgraph_has_the_values_that_cross_its_border_but_no_constants():
    x = given()
    before = build.sqrt(x)
    hidden = build.mul(before, 2)
    read_later = build.add(hidden, before)
    output = build.sub(read_later, x)
    graph = Graph((x,), (output, build.exp(read_later)))
    subgraph = extract_subgraph(graph, [y.node for y in (hidden, read_later, output)])
    assert (subgraph.inputs, subgraph.outputs) == ((before, x), (read_later, output))
    results = evaluate(subgraph.to_graph([given("a"), given("b")]), [X, X])
    assert [y.tolist() for y in results] == [[3, 12], [2, 8]]
