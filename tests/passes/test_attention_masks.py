"""Masks and repeated heads as exporters write them, against attention in NumPy on the mask that the graph computes."""

import itertools
import re

import numpy as np
import onnx
import pytest
from formats.onnx_support import run_onnxruntime

import chervil
from chervil.ir import build, dims
from chervil.ir.composites import Attention
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.passes import optimize

LOWEST = float(np.finfo("f4").min)
NEW, PAST = Symbol("new"), Symbol("past")


def is_later(query, key):
    return build.less(query, key)


def band(size, low, high):
    return build.constant(np.triu(np.tril(np.ones((size, size), bool), high), low))


def corner(matrix, queries, keys):
    return build.slice_axis(build.slice_axis(matrix, 0, keys - queries, queries), 1, 0, keys)


def same_segment(query, key, segments):
    return build.equal(*(build.gather(segments, [x]) for x in (query, key)))


def ones_where(condition):
    return build.where(condition, build.constant(1, "f4"), 0)


# What a query sees, from the positions, their counts and a vector of data; then `causal`, `window` and whether a bias
# stays, under a finite fill and under -inf.
NONE, CAUSAL, MIXED = (False, 0, True), (True, 0, False), (True, 0, True)
MASKS = {
    "causal": (lambda i, j, **_: build.at_most(j, i), CAUSAL, CAUSAL),
    "negated": (lambda i, j, **_: build.logical_not(is_later(i, j)), CAUSAL, CAUSAL),
    "int32": (lambda i, j, **_: build.less(*(build.cast(x, "i4") for x in (j, build.add(i, 1)))), CAUSAL, CAUSAL),
    "trilu": (lambda i, j, **_: build.equal(ones_where(build.at_most(1, build.sub(j, i))), 0), CAUSAL, CAUSAL),
    "buffer": (lambda counts, **_: corner(band(300, -300, 0), *counts), CAUSAL, CAUSAL),
    "banded buffer": (lambda counts, **_: corner(band(300, -2, 0), *counts), *[(True, 3, False)] * 2),
    "window": (
        lambda i, j, **_: build.logical_not(build.elementwise("or", is_later(i, j), build.at_most(j, build.sub(i, 2)))),
        *[(True, 2, False)] * 2,
    ),
    "only a window": (lambda i, j, **_: build.less(build.sub(i, j), 2), *[(False, 2, False)] * 2),
    "segments": (lambda i, j, data, **_: build.both(build.at_most(j, i), same_segment(i, j, data)), MIXED, MIXED),
    "padding": (lambda i, j, data, **_: build.both(build.at_most(j, i), build.cast(data, bool)), NONE, MIXED),
    "strict": (lambda i, j, **_: build.less(j, i), NONE, NONE),
    "one ahead": (lambda i, j, **_: build.at_most(j, build.add(i, 1)), NONE, NONE),
    "top left": (lambda counts, j, **_: build.at_most(j, build.iota(counts[0], 0, 2)), NONE, NONE),
    "reversed": (lambda i, j, **_: build.at_most(i, j), (False, 1, False), (False, 1, False)),
    "prefix": (lambda i, j, **_: build.elementwise("or", build.at_most(j, i), build.less(j, 5)), NONE, NONE),
    "doubled": (lambda i, j, **_: build.at_most(build.add(j, j), i), NONE, NONE),
}


def attended(q, k, v, bias):
    scores = q @ k.swapaxes(-1, -2) * np.float32(0.5) + bias
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def only_attention(graph):
    (node,) = (x for x in graph.nodes if isinstance(x.op, Attention))
    return node


@pytest.mark.parametrize("sizes", [(NEW, PAST), (4, 3)], ids=["symbolic", "static"])
@pytest.mark.parametrize("fill", [-1e4, LOWEST, -np.inf])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, fill, sizes):
    (mask, *expected), (queries, past) = MASKS[name], sizes
    keys = queries + past
    q, k, v = (build.parameter(x, "f4", (2, n, 4)) for x, n in zip("qkv", (queries, keys, keys)))
    data = build.parameter("data", "i8", (keys,))
    i, j = build.add(build.iota(queries, 0, 2), past), build.iota(keys, 1, 2)
    bias = build.where(mask(i=i, j=j, counts=(queries, keys), data=data), build.constant(0, "f4"), fill)
    y = build.apply(Attention(0.5), q, k, v, build.with_rank(bias, 3))
    graph = optimize(Graph((q, k, v, data), (y,)))
    node = only_attention(graph)
    if fill == -1e4 or sizes[0] is NEW or name not in ("segments", "padding"):  # their positions fold into constants
        wanted = NONE if fill == -1e4 else expected[fill == -np.inf]
        assert (node.op.causal, node.op.window, len(node.inputs) == 4) == wanted
        assert node.op.causal_bias == (fill == LOWEST and expected[1][0] and not node.op.causal)
    for counts in [(4, 3), (1, 6), (5, 0)] if sizes[0] is NEW else [sizes]:
        rng, total = np.random.default_rng(0), sum(counts)
        arrays = [rng.standard_normal((2, n, 4), "f4") for n in (counts[0], total, total)]
        arrays.append(np.arange(total) // 4)  # as padding, it leaves the first queries no key
        # Only `past` makes the number of keys, so it comes with an input of its own.
        more, values = (build.parameter("past", bool, (past, 0)),), [np.zeros((counts[1], 0), bool)]
        (numbers,) = evaluate(Graph((*more, q, k, v, data), (bias,)), values + arrays)
        (got,) = evaluate(Graph((*more, *graph.inputs), graph.outputs), values + arrays)
        np.testing.assert_allclose(got, attended(*arrays[:3], numbers), 1e-5, 1e-5)


def test_every_small_constant_mask():
    rng, limited = np.random.default_rng(0), set()
    for shape in [(1, 3), (2, 2), (2, 3), (3, 2)]:
        arrays = [rng.standard_normal((n, 4), "f4") for n in (shape[0], shape[1], shape[1])]
        inputs = tuple(build.parameter(name, "f4", x.shape) for name, x in zip("qkv", arrays))
        for bits, fill in itertools.product(itertools.product([0, 1], repeat=dims.product(shape)), [LOWEST, -np.inf]):
            bias = np.where(np.reshape(bits, shape), np.float32(0), np.float32(fill))
            graph = optimize(Graph(inputs, (build.apply(Attention(0.5), *inputs, build.constant(bias)),)))
            limited.add((only_attention(graph).op.causal, only_attention(graph).op.window))
            np.testing.assert_allclose(evaluate(graph, arrays)[0], attended(*arrays, bias), 1e-5, 1e-5)
    assert limited == {(False, 0), (False, 1), (False, 2), (True, 0), (True, 1), (True, 2)}


REPEATS = {
    "expand": ("a = Unsqueeze(%, two) b = Expand(a, expanded) r% = Reshape(b, heads)", 3),
    "tile": ("a = Unsqueeze(%, two) b = Tile(a, inner) r% = Reshape(b, heads)", 3),
    "gather": ("r% = Gather<axis = 1>(%, neighbours)", 3),
    "tokens first": (
        "t = Transpose<perm = [0, 2, 1, 3]>(%) a = Unsqueeze(t, three) b = Tile(a, later) c = Reshape(b, tokens) "
        "r% = Transpose<perm = [0, 2, 1, 3]>(c)",
        3,
    ),
    "whole copies": ("r% = Tile(%, outer)", 1),
    "whole copies by gather": ("r% = Gather<axis = 1>(%, alternating)", 1),
}


@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads(name):
    steps, groups = REPEATS[name]
    lines = [re.sub(r"\b[abct]\b", rf"{x}\g<0>", steps).replace("%", x) for x in "kv"]
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[2, 6, n, 4] q, float[2, 2, m, 4] k, float[2, 2, m, 4] v) => (float[2, 6, n, 4] y) <
            int64[1] two = {{2}}, int64[1] three = {{3}}, int64[5] expanded = {{2, 2, 3, 1, 4}},
            int64[4] heads = {{2, 6, -1, 4}}, int64[4] tokens = {{2, -1, 6, 4}}, int64[4] outer = {{1, 3, 1, 1}},
            int64[5] inner = {{1, 1, 3, 1, 1}}, int64[5] later = {{1, 1, 1, 3, 1}},
            int64[6] neighbours = {{0, 0, 0, 1, 1, 1}}, int64[6] alternating = {{0, 1, 0, 1, 0, 1}}> {{
            {lines[0]} {lines[1]}
            keys = Transpose<perm = [0, 1, 3, 2]>(rk) dots = MatMul(q, keys) p = Softmax(dots) y = MatMul(p, rv)
        }}""")
    assert only_attention(optimize(chervil.read(model))).op.groups == groups
    rng = np.random.default_rng(0)
    feed = {x: rng.standard_normal((2, heads, n, 4), "f4") for x, heads, n in zip("qkv", (6, 2, 2), (3, 5, 5))}
    np.testing.assert_allclose(chervil.compile(model).run(feed)["y"], run_onnxruntime(model, feed)[0], 1e-5, 1e-5)
