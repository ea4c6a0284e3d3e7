"""What holds for both ONNX and StableHLO: a written graph means what the evaluator says, on the peer that it is for."""

from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from formats.writing_support import graph_without, on_onnx_runtime, refined_on_xla, verified_stablehlo
from graph_text import graph_of
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from random_graphs import FOCUS, SIZES, assert_close, random_graph
from selection import seeds

import chervil
from chervil.formats.building import flow
from chervil.formats.building.region import Region
from chervil.formats.writing.loops import trip_count
from chervil.ir import build, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Check, Graph, Node

N = Symbol("n")
PEERS = pytest.mark.parametrize("peer", [on_onnx_runtime, refined_on_xla])


def graph_from(inputs, outputs, effects=()):
    return Graph(tuple(inputs), tuple(outputs), (), tuple(effects))


def has_nan_left_open(graph):
    """The operators for which the manual says that NaN is up to the runtime."""
    return any(node.op.label in ("pool", "round") for node in graph.nodes)


@pytest.mark.parametrize("focus", FOCUS)
@pytest.mark.parametrize("seed", seeds(10))
def test_random_graphs_on_onnx_runtime(focus, seed):
    case = graph_without(("float6_", "float4", "e8m0"), seed, focus)  # ONNX Runtime lacks these
    run = on_onnx_runtime(chervil.optimize(case.graph) if seed % 2 else case.graph)
    for number, sizes in enumerate(SIZES):
        inputs = case.inputs(sizes, special=number % 2 and not has_nan_left_open(case.graph))
        with suppress(*[InvalidArgument] * (0 in sizes.values())):  # it refuses to convolve an empty image
            assert_close(run(inputs), evaluate(case.graph, inputs))


@pytest.mark.parametrize("focus", FOCUS)
@pytest.mark.parametrize("seed", seeds(8))
def test_random_graphs_pass_the_verifier(focus, seed):
    assert "func.func public @main" in verified_stablehlo(graph_without(["e8m0"], seed, focus).graph)


@pytest.mark.parametrize("focus", ["all", "views", "images"])
@pytest.mark.parametrize("seed", seeds(3))
def test_random_graphs_with_dynamic_sizes_on_xla(focus, seed):
    case = random_graph(seed, regions=False, **FOCUS[focus])
    inputs = case.inputs(SIZES[0], special=seed % 2)
    assert_close(refined_on_xla(case.graph)(inputs), evaluate(case.graph, inputs))


@PEERS
def test_quotients_of_negative_sizes_round_down(peer):
    x = build.parameter("x", "float32", (n := Symbol("n", 0), m := Symbol("m", 0)))
    graph = graph_from([x], [build.sizes([(1 - n) // 2, (n - 3 * m) // 4, (n - 5) // (m + 1), (2 - n // 3) // 2])])
    for a, b in ((1, 4), (10, 1)):
        (got,) = peer(graph)([np.zeros((a, b), np.float32)])
        assert got.tolist() == [(1 - a) // 2, (a - 3 * b) // 4, (a - 5) // (b + 1), (2 - a // 3) // 2]
    assert "remainder" not in verified_stablehlo(graph)  # whose corrections a reader would fold into vast sizes


@pytest.mark.parametrize("focus", ["all", "views", "images", "casts"])
@pytest.mark.parametrize("seed", seeds(5))
def test_stablehlo_is_read_back(focus, seed):
    case = random_graph(seed, regions=seed % 2, symbolic=not seed % 2, **FOCUS[focus])
    back = chervil.read(verified_stablehlo(case.graph).encode())
    assert back.output_names == case.graph.output_names
    assert [x.op.name for x in back.inputs] == [x.op.name for x in case.graph.inputs]
    inputs = case.inputs(SIZES[0], special=seed % 3 == 0)
    assert_close(evaluate(back, inputs), evaluate(case.graph, inputs))


@PEERS
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-13)])
def test_float_functions_keep_their_accuracy(peer, dtype, tolerance):
    sizes = np.concatenate([np.geomspace(1e-12, 1e12, 97), np.linspace(0, 7, 400), [1, 89, np.inf, np.nan]])
    numbers, x = np.concatenate([sizes, -sizes]).astype(dtype), build.parameter("x", dtype, [N])
    graph = graph_from([x], [build.elementwise(name, x) for name in ops.FLOAT_FUNCTIONS])
    with np.errstate(all="ignore"):
        exact = [y.astype(dtype) for y in evaluate(graph, [numbers])]
    for name, got, expected in zip(ops.FLOAT_FUNCTIONS, peer(graph)([numbers]), exact):
        # These are differences of numbers near 1, or are the peer's own, with a bound that is not relative.
        floor = 4 * tolerance if name in ("gelu", "gelu_tanh", "sigmoid", "sin", "cos", "tan") else 1e-37
        kept = ~(np.abs(numbers) > 100) if name in ("sin", "cos", "tan") else slice(None)
        np.testing.assert_allclose(got[kept], expected[kept], tolerance, floor, err_msg=name)


@PEERS
def test_integers_at_their_edges(peer):
    inputs, arrays, outputs = [], [], []
    for dtype in ("int8", "uint16", "int32", "int64", "uint64"):
        info = np.iinfo(dtype)
        edges = np.array([x for x in (info.min, -7, -1, 0, 1, 3, info.bits, info.max) if x >= info.min], dtype)
        a, b = (build.parameter(f"{name}_{dtype}", dtype, [len(edges)] * 2) for name in "ab")
        inputs, arrays = [*inputs, a, b], [*arrays, *np.meshgrid(edges, edges)]
        outputs += [build.elementwise(name, a, b) for name in ("div", "rem", "shl", "shr", "min", "lt")]
        outputs += [build.elementwise(name, a) for name in ("neg", "abs")]
        odd = build.elementwise("or", a, 1)
        outputs += [build.reduce(name, odd, [1]) for name in ("add", "mul", "max")]
        outputs.append(build.reduce("max", build.slice_axis(a, 0, 0, 0), [0]))
    graph = graph_from(inputs, outputs)
    assert_close(peer(graph)(arrays), evaluate(graph, arrays))


@PEERS
def test_floats_saturate_as_integers(peer):
    numbers = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**31, 2.0**63, 2.0**64, 255.9, -128.9, -0.9, 300])
    inputs = [build.parameter(name, name, numbers.shape) for name in ("float32", "float64")]
    graph = graph_from(inputs, [build.cast(x, name) for x in inputs for name in dtypes.NAMES[:9]])
    arrays = [numbers.astype(x.dtype) for x in inputs]
    assert_close(peer(graph)(arrays), evaluate(graph, arrays))


@PEERS
def test_a_quotient_that_is_rounded_is_exact(peer):
    graph = graph_of("%x: f[3]", "floor(div(%x, #41))")
    assert peer(graph)([np.float32([41, 82, 40])])[0].tolist() == [1, 2, 0]


@PEERS
def test_the_last_update_to_a_place_stays(peer):
    graph = graph_of("%x: f[4, 2], %u: f[n, 2], %i: int8[n]", "scatter(%x, %u, %i, function=none)")
    arrays = [np.zeros((4, 2), "f"), np.arange(600, dtype="f").reshape(300, 2), np.tile(np.int8([1, -3, -1]), 100)]
    assert peer(graph)(arrays)[0].tolist() == [[0, 0], [596, 597], [0, 0], [598, 599]]


def running_sums():
    """A scan with a branch in it, over an axis of any length."""
    region, x = Region(), build.parameter("x", "float32", [N, 3])

    def step(inner, carried):
        row = build.gather(inner.capture(x), carried[:1])
        arms = [
            (arm := Region(inner), [join(arm.capture(carried[1]), arm.capture(row))]) for join in (build.add, build.sub)
        ]
        return flow.branch(inner, build.less(0, build.gather(row, [build.constant(0)])), arms) * 2

    return region.graph([x], flow.scan(region, N, [build.constant(np.ones(3, "f"))], step))


@PEERS
@pytest.mark.parametrize("length", [1, 5])
def test_a_scan_with_a_branch(peer, length):
    graph, arrays = running_sums(), [np.random.default_rng(0).standard_normal((length, 3), "f")]
    assert trip_count(graph.effects[0]) == N
    assert_close(peer(graph)(arrays), evaluate(graph, arrays))


@pytest.mark.parametrize(
    ("start", "step", "going", "count"), [(0, 1, True, 10), (3, 4, True, 2), (12, 1, True, 1), (0, 1, False, 0)]
)
def test_a_loop_is_counted(start, step, going, count):
    def body(inner, carried):
        return [build.less(following := build.add(carried[0], step), 10), following, following]

    _, stack = flow.loop(region := Region(), build.constant(going), [build.constant(start)], body)
    assert trip_count(region.effects[0]) == len(evaluate(region.graph([], [stack]), [])[0]) == count


@pytest.mark.parametrize(
    "peer", [on_onnx_runtime, lambda x: partial(evaluate, chervil.read(verified_stablehlo(x).encode()))]
)
def test_a_loop_that_data_ends_and_whose_sizes_grow(peer):
    region, x = Region(), build.parameter("x", "float32", [2])

    def body(inner, carried):
        doubled = build.concat(carried * 2, 0)
        total = build.reshape(build.reduce("add", doubled, [0]), ())
        return [build.less(total, 50), doubled, total]

    graph = region.graph([x], flow.loop(region, build.less(0, build.gather(x, [build.constant(0)])), [x], body))
    for first in (1, 40, -1):
        assert_close(peer(graph)([np.float32([first, 2])]), evaluate(graph, [np.float32([first, 2])]))


@PEERS
def test_an_assumption_of_the_reader_is_checked_in_the_file(peer):
    x = build.parameter("x", "float32", [N])
    run = peer(graph_from([x], [build.add(x, 1)], [Node(ops.Require(Check(N, "at_most", 2, assumed=True)), ())]))
    assert run([np.float32([1, 2])])[0].tolist() == [2, 3]
    with pytest.raises(Exception, match="converted only for the case where sizes: n must be at most 2"):
        run([np.float32([1, 2, 3])])
