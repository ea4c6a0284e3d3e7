"""What the engine promises whatever the rules: sharing, names, origins, checks, regions, an end."""

import gc
import weakref

import numpy as np
import pytest
from graph_text import TARGET, graph_of, labels, optimized

from chervil.errors import InputError
from chervil.ir import build, dtypes, ops, scalars
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import CheckFailed, Graph, originating
from chervil.ir.text import parse_graph
from chervil.passes import optimize
from chervil.passes.constants import every_value
from chervil.passes.engine import rewrite, rule
from chervil.passes.patterns import Function, names

x, y = names("x y")


def ones(*shape):
    return np.ones(shape, np.float32)


def test_equal_nodes_and_small_constants_merge():
    result, _ = optimized(graph_of("%x: f[n]", "sub(exp(add(%x, #2)), exp(add(%x, #2)))"))
    assert labels(result) == ["add", "exp", "sub"]


def test_constants_merge_only_when_their_bits_and_types_are_equal():
    result, _ = optimized(graph_of("", "#0, #-0.0, int32[]{0}, f[1]{0}, #0"))
    assert len(result.nodes) == 4


def test_inputs_and_output_names_survive():
    used, unused = build.parameter("a", "float32", [2]), build.parameter("a", "float32", [2])
    result = optimize(Graph((unused, used), (build.mul(used, 1), build.add(used, 0)), ("p", "q")), TARGET)
    assert (result.inputs, result.outputs, result.output_names) == ((unused, used), (used, used), ("p", "q"))


def test_new_nodes_carry_the_origins_of_those_that_they_replace():
    graph = graph_of(
        "%x: f[2, 3, 4]",
        """%a = exp(%x) from ("kept")
        %b = transpose(%a, perm=(1, 0, 2)) from ("first")
        %c = transpose(%b, perm=(0, 2, 1)) from ("second")
        %c""",
    )
    seen = []
    result = optimize(graph, observer=lambda *firing: seen.append(firing))
    assert [node.origin for node in result.nodes[1:]] == [("kept",), ("first", "second")]
    assert seen == [("merge_transposes", ("first", "second"))]


def test_the_check_of_a_vanished_node_is_required_once():
    graph = graph_of(
        "%x: f[n]",
        """%a = reshape(%x, shape=(6)) from ("six")
        %b = reshape(%x, shape=(2, 3))
        reshape(%a, shape=(n)), reshape(%b, shape=(n))""",
    )
    result = optimize(optimize(graph))
    assert set(labels(result)) == {"require"}
    assert len({node.op for node in result.effects}) == len(result.effects)
    assert len(evaluate(result, [ones(6)])) == 2
    with pytest.raises(CheckFailed) as failure:
        evaluate(result, [ones(5)])
    assert failure.value.check.origin == ("six",)


def test_a_check_comes_after_the_effect_that_binds_its_symbol():
    graph = graph_of(
        "%x: f[4], %count: int64[]",
        """readsize(%count, symbol=m)
        where(bool[]{true}, %x, reshape(reshape(%x, shape=(m, 2)), shape=(4)))""",
    )
    result = optimize(graph)
    assert labels(result)[0] == "readsize"
    assert result.outputs == result.inputs[:1]
    evaluate(result, [ones(4), np.array(2)])
    with pytest.raises(CheckFailed):
        evaluate(result, [ones(4), np.array(3)])


def test_regions_are_optimised_and_keep_their_checks_to_themselves():
    graph = graph_of(
        "%c: bool[], %x: f[n]",
        """%y = if(%c, %x, results=(f[n]),
            then_branch=graph(%a: f[n]) { return (reshape(reshape(%a, shape=(6)), shape=(n))) },
            else_branch=graph(%a: f[n]) { return (exp(mul(%a, #1))) })
        %y""",
    )
    result = optimize(graph)
    (branch,) = result.effects
    assert [set(labels(region)) for region in branch.op.regions] == [{"require"}, {"exp"}]
    evaluate(result, [np.array(False), ones(5)])
    with pytest.raises(CheckFailed):
        evaluate(result, [np.array(True), ones(5)])


def test_checks_that_contradict_each_other_are_left_for_the_run():
    result = optimize(graph_of("%x: f[6], %y: f[n]", "reshape(reshape(%x, shape=(n)), shape=(7))"))
    with pytest.raises(CheckFailed):
        evaluate(result, [ones(6), ones(6)])


@pytest.mark.parametrize("table", ["%x", "f[2]{1, 2}"])
@pytest.mark.parametrize("index", ["int64[]{2}", "int64[]{-3}", "int64[3]{0, 1, 2}"])
def test_an_index_out_of_range_is_left_for_the_run(table, index):
    result = optimize(graph_of("%x: f[2]", f"gather({table}, {index}, axis=0)"))
    with pytest.raises(InputError, match="out of range"):
        evaluate(result, [ones(2)])


def test_a_view_of_a_weight_is_not_a_copy():
    weight = np.arange(60000, dtype=np.float32).reshape(200, 300)
    view = build.slice_axis(build.transpose(build.constant(weight), [1, 0]), 0, 5, 100, 2)
    (folded,) = optimize(Graph((), (view,))).outputs
    assert np.shares_memory(folded.op.array, weight)
    np.testing.assert_array_equal(folded.op.array, weight.T[5:205:2])


def test_a_replacement_of_another_type_is_refused():
    @rule(Function("neg", x))
    def widen(x):
        return build.cast(x, np.float64)

    with pytest.raises(AssertionError, match="widen replaced float32"):
        rewrite(graph_of("%x: f[2]", "neg(%x)"), [widen], print)


def test_rules_that_never_settle_still_end_with_a_right_graph():
    @rule(x + y)
    def swap(x, y):
        return build.add(y, x)

    @rule(Function("abs", x))
    def grow(x):
        return build.elementwise("abs", build.elementwise("neg", x))

    for endless in (swap, grow):
        result = rewrite(graph_of("%x: f[2]", "abs(add(%x, #-3))"), [endless], lambda *firing: None)
        assert evaluate(result, [ones(2)])[0].tolist() == [2, 2]


def test_an_unknown_rule_cannot_be_skipped():
    with pytest.raises(InputError, match="no rule named 'fold_constant'"):
        optimize(graph_of("%x: f[2]", "%x"), skip=["fold_constant"])


def test_a_long_chain_collapses_with_few_firings_and_few_names():
    start = value = build.parameter("x", "float32", [Symbol("n"), 3, 3])
    for step in range(1501):
        with originating(f"step{step}"):
            value = build.transpose(build.mul(value, 1), [1, 2, 0])
    fired = []
    result = optimize(Graph((start,), (value,)), observer=lambda name, origin: fired.append(len(origin)))
    assert [node.op for node in result.nodes[1:]] == [ops.Transpose((1, 2, 0))]
    assert len(fired) < 3000
    assert max(fired) <= 32


def test_replaced_weights_are_freed_without_the_collector(no_gc):
    weights = [ones(200, 200), ones(200, 200)]
    watched = [weakref.ref(array) for array in weights]
    graph = graph_of("%x: f[n, 200]", "mul(matmul(%x, f[200, 200]@0), #3), matmul(%x, f[200, 200]@1)", weights)
    gc.collect()
    graph = optimize(graph, TARGET)
    del weights
    assert [reference() for reference in watched] == [None, None]
    assert labels(graph) == ["matmul", "slice", "slice"]


def test_equal_host_calls_stay_apart_and_unread_effects_stay():
    call = 'host(#1, function="draw", attributes="{}", results=(f[2]))'
    graph = graph_of("%x: f[2]", f"%a = {call}\n%b = {call}\n%unread = {call}\nkeep(exp(%x))\nsub(neg(%a), neg(%b))")
    assert labels(optimize(graph, TARGET)) == ["host_draw"] * 3 + ["exp", "keep", "neg", "neg", "sub"]


def test_objects_and_narrow_floats_are_only_moved():
    graph = graph_of(
        "%x: f[n]",
        """%some = lt(sizes(elements=(n), shape=(1)), int64[]{2})
        %words = where(%some, object[2]{"a", "a"}, reshape(object[1, 2]{"b", "c"}, shape=(2)))
        %words, where(bool[]{true}, object[]{"d"}, %words), where(%some, float8_e5m2[]{0.5}, float8_e5m2[]{-1.5})""",
    )
    result = optimize(graph, TARGET)
    assert [y.tolist() for y in evaluate(result, [ones(1)])] == [["a", "a"], ["d", "d"], [0.5]]
    assert [y.tolist() for y in evaluate(result, [ones(2)])] == [["b", "c"], ["d", "d"], [-1.5]]


@pytest.mark.parametrize("source", [*dtypes.NARROW_NAMES, "bool", "int8", "uint8", "int16", "float16"])
def test_two_casts_keep_their_result_for_every_value(source):
    dtype = dtypes.from_name(source)
    values = every_value(dtype) if dtype.itemsize == 1 else np.arange(0, 1 << 16, 61, np.uint16).view(dtype)
    start = build.parameter("x", dtype, values.shape)
    types = [dtypes.from_name(name) for name in dtypes.NAMES + dtypes.NARROW_NAMES]
    graph = Graph((start,), tuple(build.cast(build.cast(start, a), b) for a in types for b in types))
    for got, wanted in zip(evaluate(optimize(graph), [values]), evaluate(graph, [values])):
        np.testing.assert_array_equal(scalars.widened(got), scalars.widened(wanted))


def test_an_inlined_branch_keeps_its_effects_its_checks_and_its_sizes():
    text = """symbol n symbol m symbol k high=n
    graph(%x: float32[n], %count: int64[]) {
      %y = if(bool[]{true}, %x, %count, results=(float32[m]), free=(m),
        then_branch=graph(%a: float32[n], %c: int64[]) {
          readsize(%c, symbol=k)
          return (slice(reshape(reshape(%a, shape=(6)), shape=(n)), starts=(0), steps=(1), shape=(k)))
        },
        else_branch=graph(%a: float32[n], %c: int64[]) { return (%a) })
      return (%y, sizes(elements=(m), shape=()))
    }"""
    result = optimize(parse_graph(text))
    assert "if" not in labels(result)
    assert [y.tolist() for y in evaluate(result, [ones(6), np.array(2)])] == [[1, 1], 2]
    with pytest.raises(CheckFailed):
        evaluate(result, [ones(5), np.array(2)])
