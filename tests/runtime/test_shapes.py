import numpy as np
import pytest
from runtime.models import agrees, assert_same, counts, dense, model, node, pair, random, size_sensitive, summing

import chervil
from chervil import InputError
from chervil.api.engine import compiled_model
from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Check, Graph, Node


def test_one_plan_serves_every_size():
    proto = size_sensitive()
    engine = chervil.compile(proto)
    assert counts(engine) == (1, 0)
    for shape in [(1, 1), (2, 7), (0, 3), (3, 0), (5, 100), (1, 1)]:
        agrees(engine, proto, x=random(*shape))
    assert counts(engine) == (1, 0)


@pytest.mark.parametrize("names", [("n", "n"), ("n", "m"), (None, None), ("a.shape[0]", None)])
def test_a_broken_relation_names_the_node_and_both_inputs(names):
    proto = pair("Add", (names[0], 3), (names[1], 3))
    engine = chervil.compile(proto)
    with pytest.raises(InputError) as caught:
        engine.run({"a": random(2, 3), "b": random(5, 3)})
    for part in ("node 'meeting'", "axis 0 of input 'a' [2, 3]", "axis 0 of input 'b' [5, 3]"):
        assert part in str(caught.value)
    for rows in [(4, 4), (1, 4), (4, 1), (0, 1)]:
        agrees(engine, proto, a=random(rows[0], 3), b=random(rows[1], 3, seed=1))


def test_a_shared_name_is_only_a_hint():
    proto = pair("Concat", axis=0)
    engine = chervil.compile(proto)
    for rows in [(2, 2), (2, 5), (7, 1), (3, 3)]:
        agrees(engine, proto, a=random(rows[0], 3), b=random(rows[1], 3, seed=1))
    assert counts(engine) == (2, 0)


def test_names_that_can_never_be_equal_are_kept_apart():
    nodes = [node("Pad", ["a", "pads"], ["longer"]), node("MatMul", ["longer", "b"], ["y"])]
    proto = model(nodes, {"a": [2, "n"], "b": ["n", 2]}, {"y": None}, pads=[0, 0, 0, 1])
    agrees(chervil.compile(proto), proto, a=random(2, 3), b=random(4, 2))
    agrees(chervil.compile(chervil.read(proto)), proto, a=random(2, 3), b=random(4, 2))


def test_shapes_fix_inputs():
    proto = pair()
    engine = chervil.compile(proto, shapes={"a": (4, None)})
    assert [x.shape for x in engine.inputs] == [(4, 3), ("n", 3)]
    agrees(engine, proto, a=random(4, 3), b=random(4, 3))
    assert counts(engine) == (1, 0)
    agrees(engine, proto, a=random(4, 3), b=random(1, 3))
    with pytest.raises(InputError, match=r"'a' must have the shape \[4, 3\], not \[5, 3\]"):
        engine.run({"a": random(5, 3), "b": random(5, 3)})


def test_sizes_that_cannot_fit_are_the_fault_of_whoever_gave_them():
    free, misfit = pair("MatMul", (2, "k"), ("j", 2)), {"a": (2, 3), "b": (4, 2)}
    with pytest.raises(InputError, match=r"'a' \[2, 3\], 'b' \[4, 2\].*'meeting'"):
        chervil.compile(free, shapes=misfit)
    with pytest.raises(InputError, match="'meeting'"):
        chervil.read(free, shapes=misfit)
    with pytest.raises(InputError, match="'meeting'"):
        chervil.compile(free).warmup(misfit)
    broken = pair("MatMul", ("n", 3), (4, 2))
    for open_model in (chervil.compile, chervil.read):
        for shapes in (None, {"a": (2, 3)}):
            with pytest.raises(chervil.ModelError, match="'meeting'"):
                open_model(broken, shapes=shapes)


def test_an_input_of_unknown_rank_gets_a_plan_for_each_rank():
    proto = model([node("Softmax", ["x"], ["y"])], {"x": None}, {"y": None})
    engine = chervil.compile(proto)
    assert (engine.inputs[0].shape, counts(engine)) == (None, (0, 0))
    for shape in [(3,), (2, 5), (4, 4), (7,)]:
        agrees(engine, proto, x=random(*shape))
    assert counts(engine) == (2, 0)
    with pytest.raises(InputError, match="give shapes for 'x'"):
        chervil.read(proto)
    assert chervil.read(proto, shapes={"x": (2, None)}).outputs[0].shape[0] == 2


def test_contents_that_decide_an_axis_join_the_key():
    proto, axes = summing(), np.array([0])
    for wanted in [(2, 0), (0, 2)]:
        engine = chervil.compile(proto)
        for rows, axes[0] in [(2, 1), (2, 2), (5, 1), (2, 1)]:  # one array, changed in place
            agrees(engine, proto, x=random(rows, 3, 4), axes=axes)
        assert counts(engine) == wanted
    any_count = chervil.compile(summing("count"))
    for axes in ([0, 2], [1], [1, 2]):
        agrees(any_count, summing("count"), x=random(2, 3, 4), axes=np.array(axes))
    with pytest.raises(InputError, match=r"'axes' is \[9\].*'sum'"):
        engine.run({"x": random(2, 3, 4), "axes": np.array([9])})
    with pytest.raises(InputError, match="contents of 'axes'"):
        engine.warmup({"x": (2, 3, 4), "axes": (1,)})
    with pytest.raises(InputError, match="until its inputs are given"):
        chervil.compile(proto, buckets={"n": [4]}).warmup()
    with pytest.raises(chervil.UnsupportedError, match="contents of 'axes'"):
        chervil.read(proto)


def test_a_rank_that_depends_on_sizes_is_right_for_each():
    proto = model([node("Squeeze", ["x"], ["y"])], {"x": ["n", 1, "m"]}, {"y": None})
    engine = chervil.compile(proto)
    for shape in [(2, 1, 3), (1, 1, 3), (1, 1, 1), (4, 1, 5), (1, 1, 3)]:
        agrees(engine, proto, x=random(*shape))


def test_an_assumption_that_exact_sizes_do_not_cure_is_refused():
    count, x = Symbol("count"), build.parameter("x", np.int64, ())
    assumption = Check(count, "at_most", 4, "a count", assumed=True)
    effects = Node(ops.ReadSize(count), [x]), Node(ops.Require(assumption), [], ("counter",))
    engine = chervil.compile(Graph((x,), (build.iota(count),), ("y",), effects))
    assert_same(engine.run({"x": 3}), {"y": np.arange(3)})
    with pytest.raises(chervil.UnsupportedError, match=r"'counter'.*at most 4"):
        engine.run({"x": 5})


def test_warmup_builds_static_plans_and_runs_build_nothing():
    proto = pair()
    engine = chervil.compile(proto)
    agrees(engine, proto, a=random(2, 3), b=random(2, 3))
    engine.warmup([{"a": (2, 3), "b": (2, 3)}, {"a": (5, 3)}])
    engine.warmup({"b": (5, 3)})
    for rows, shape in [(2, "[2, 3]"), (5, "[5, 3]"), (3, "[n, 3]")]:
        feed = {"a": random(rows, 3), "b": random(rows, 3, seed=1)}
        agrees(engine, proto, **feed)
        assert str(compiled_model(engine).explain(feed).source.inputs[1].type) == f"float32{shape}"
    assert counts(engine) == (3, 0)
    for bad, message in [({}, "how large input 'a'"), ({"a": (2,)}, "rank 1"), (3, "must map"), ([(2, 3)], "must map")]:
        with pytest.raises(InputError, match=message):
            engine.warmup(bad)


def test_each_bucket_is_compiled_once_and_only_when_needed():
    proto = size_sensitive()
    engine = chervil.compile(proto, buckets={"length": [32, 1, 8]})
    assert (counts(engine), engine.outputs[3].shape) == ((0, 0), ("batch", "2*length"))
    for length, plans in [(5, 1), (8, 1), (2, 1), (0, 1), (9, 2), (32, 2), (1, 3), (33, 4), (200, 4)]:
        agrees(engine, proto, x=random(3, length))
        assert counts(engine) == (plans, 0)


def test_pow2_buckets_cover_every_dynamic_axis():
    proto = size_sensitive()
    engine = chervil.compile(proto, buckets="pow2")
    for shape, plans in [((3, 5), 1), ((4, 8), 1), ((4, 9), 2), ((2, 9), 3), ((0, 16), 3)]:
        agrees(engine, proto, x=random(*shape))
        assert counts(engine) == (plans, 0)
    with pytest.raises(InputError, match="needs shapes"):
        engine.warmup()


def test_warmup_builds_buckets():
    proto = dense()
    engine = chervil.compile(proto, buckets={"n": [1, 4, 16]})
    engine.warmup({"x": (3, 128)})
    agrees(engine, proto, x=random(4, 128))
    assert counts(engine) == (1, 0)
    engine.warmup()
    assert counts(engine) == (3, 0)
    for rows in (1, 2, 16):
        agrees(engine, proto, x=random(rows, 128))
    assert counts(engine) == (3, 0)


def test_pooling_and_dynamic_quantisation_see_the_true_size():
    nodes = [
        node("AveragePool", ["x"], ["pooled"], kernel_shape=[3], pads=[1, 1], strides=[2]),
        node("GlobalAveragePool", ["x"], ["mean"]),
        node("ReduceMax", ["x"], ["largest"]),
        node("DynamicQuantizeLinear", ["x"], ["quantised", "scale", "zero"]),
    ]
    proto = model(nodes, {"x": [1, 2, "length"]}, dict.fromkeys(["pooled", "mean", "largest", "scale"]))
    engine = chervil.compile(proto, buckets={"length": [16]})
    agrees(engine, proto, x=random(1, 2, 16) * 100)  # leaves large values where padding would be
    agrees(engine, proto, x=-1 - abs(random(1, 2, 5)))


@pytest.mark.parametrize("through_disk", [False, True])
@pytest.mark.parametrize("lengths", [(1, 5, 0, 1), (5, 1, 0, 5), (0, 1, 5)])
@pytest.mark.parametrize(
    "options", [{"buckets": {"length": [1, 8]}}, {"buckets": {"length": [1]}}, {"specialize_singletons": True}]
)
def test_the_plan_for_one_never_serves_another_size(options, lengths, through_disk):
    proto = size_sensitive()
    engine = chervil.compile(proto, **options)
    built = engine.stats.compilations
    for length in lengths:
        if through_disk:
            engine = chervil.compile(proto, **options)
        before = engine.stats.compilations
        agrees(engine, proto, x=random(2, length))
        built += engine.stats.compilations - before
    assert built == 2


def test_a_singleton_is_built_on_inputs_that_carry_shapes_and_on_no_others():
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("Reshape", ["rows", "shape"], ["y"])]
    proto = model(nodes, {"ids": (np.int64, ["n"]), "shape": (np.int64, [2])}, {"y": None}, table=random(5, 6))
    engine = chervil.compile(proto, specialize_singletons=True)
    for ids, shape, plans in [([0], [2, 3], 2), ([4], [2, 3], 2), ([4], [3, 2], 3), ([1, 2], [4, 3], 3)]:
        agrees(engine, proto, ids=np.array(ids), shape=np.array(shape))
        assert counts(engine) == (plans, 0)
    assert compiled_model(engine).explain({"ids": [0], "shape": [3, 2]}).optimized.outputs[0].shape == (3, 2)


def test_a_graph_keeps_its_own_relations_and_bounds():
    n = Symbol("n", low=2, high=6)
    a, b = build.parameter("a", np.float32, [n]), build.parameter("b", np.float32, [2 * n])
    graph = Graph((a, b), (build.add(build.concat([a, a], 0), b),))
    for options in ({}, {"buckets": "pow2"}, {"specialize_singletons": True}):
        engine = chervil.compile(graph, **options)
        assert_same(engine.run({"a": random(3), "b": random(6)}), {"output_0": np.tile(random(3), 2) + random(6)})
        for sizes in [(3, 5), (1, 2), (7, 14)]:
            with pytest.raises(InputError, match="of input"):
                engine.run({"a": random(sizes[0]), "b": random(sizes[1])})
