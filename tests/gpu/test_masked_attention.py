"""Attention with groups, causality, a window and lengths, in the kernel for one query and in that for many."""

import gpus
import numpy as np
import pytest
from kernel_harness import assert_close, check, compile_for, graph_of, noise, on_each

from chervil.deploy.web import BACKENDS
from chervil.ir import build, dims
from chervil.ir.composites import Attention
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.lower import lower

M, N, CAPACITY = Symbol("m"), Symbol("n"), Symbol("capacity")
SIZES = [{M: m, N: n} for m, n in ((1, 1), (1, 203), (5, 5), (70, 131), (9, 4), (3, 0), (1, 0))]


@on_each()
@pytest.mark.parametrize(
    "options",
    [
        {"groups": 3},
        {"causal": True},
        {"groups": 2, "causal": True, "window": 7},
        {"groups": 6, "window": 66},
        {"causal": True, "window": 2**40, "nan_to_zero": True},
    ],
    ids=str,
)
def test_visible_keys(on, options):
    op = Attention(0.3, **options)
    shapes = (2, 6, M, 8), (2, 6 // op.groups, N, 8), (2, 6 // op.groups, N, 4), (1, 6, M, N)
    assert set(check(lambda *x: build.apply(op, *x), *shapes, on=on, sizes=SIZES).labels) == {"attention"}


@on_each()
@pytest.mark.parametrize(
    ("shape", "options"),
    [((4, 1, 1, 1), {"causal": True, "groups": 2}), ((1, 4, 1, 1), {"window": 9}), ((), {"groups": 4})],
    ids=str,
)
def test_lengths_are_clamped(on, shape, options):
    lengths, op = build.parameter("lengths", np.int64, shape), Attention(0.3, has_lengths=True, **options)
    q, k = build.parameter("q", np.float32, (4, 4, M, 8)), build.parameter("k", np.float32, (4, 4 // op.groups, 70, 8))
    compiled = compile_for(Graph((q, k, lengths), (build.apply(op, q, k, k, lengths),)), on)
    for queries in (1, 37):
        for given in ([0, 1, 69, 20], [2**32 + 3, -5, 71, -(2**40)]):
            compiled.check([noise((4, 4, queries, 8)), noise(k.shape), np.resize(np.array(given), shape)])


def cached(head_size):
    q = build.parameter("q", np.float32, (1, 4, M, head_size))
    caches = [build.parameter(name, np.float16, (1, 2, CAPACITY, head_size)) for name in "kv"]
    n = build.parameter("positions", np.int64, (N,))
    k, v = (build.cast(build.slice_axis(x, 2, 0, N), np.float32) for x in caches)
    return Graph((q, n, *caches), (build.apply(Attention(head_size**-0.5, groups=2, causal=True), q, k, v),))


@on_each()
@pytest.mark.parametrize(("head_size", "keys"), [(6, 45), (16, 9000), (256, 45)])
def test_a_float16_cache_is_read_in_place(on, head_size, keys):
    """Its spare capacity holds NaN. Thousands of keys stay within lavapipe's limit on loops."""
    compiled = compile_for(cached(head_size), on)
    assert set(compiled.labels) == {"attention"}
    k, v = (noise((1, 2, keys + 3, head_size), np.float16, seed) for seed in (1, 2))
    k[:, :, keys:] = v[:, :, keys:] = np.nan
    for queries in (1, 6):
        compiled.check([noise((1, 4, queries, head_size)), np.arange(keys), k, v], 1e-4)


@on_each()
@pytest.mark.parametrize("queries", [1, 3])
def test_keys_outside_the_window_and_the_length_are_not_read(on, queries):
    q, k = build.parameter("q", np.float32, (2, M, 8)), build.parameter("k", np.float32, (1, 300, 8))
    op = Attention(0.3, groups=2, causal=True, window=20, has_lengths=True)
    graph = Graph((q, k), (build.apply(op, q, k, k, build.constant(150)),))
    clean, poisoned = noise((1, 300, 8)), np.full((1, 300, 8), np.nan, np.float32)
    poisoned[:, 131 - queries : 150] = clean[:, 131 - queries : 150]
    (got,) = compile_for(graph, on).run([noise((2, queries, 8)), poisoned])
    assert_close(got, evaluate(graph, [noise((2, queries, 8)), clean])[0])


@on_each()
@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_a_bias_that_masks_all_visible_keys(on, nan_to_zero):
    op = Attention(0.3, nan_to_zero, masks=True, causal=True)
    compiled = compile_for(graph_of(lambda q, k, bias: build.apply(op, q, k, k, bias), (M, 4), (N, 4), (M, N)), on)
    for queries, keys in ((6, 6), (1, 3)):
        bias = np.zeros((queries, keys), np.float32)
        bias[:, :3] = -np.inf
        compiled.check([noise((queries, 4)), noise((keys, 4)), bias])


@gpus.rotate
@pytest.mark.parametrize("on", ["browser", "opencl-discrete", "cuda"])
@pytest.mark.parametrize("options", [{"causal": True, "window": 600}, {"nan_to_zero": True}, {"masks": True}], ids=str)
def test_one_query_splits_a_long_context_among_workgroups(on, options):
    op = Attention(0.3, groups=2, **options)
    shapes = (2, 1, 8), (1, N, 8), (1, N, 12), (2, 1, N)
    compiled = compile_for(graph_of(lambda *operands: build.apply(op, *operands), *shapes), on)
    for keys, is_split in ((256, False), (257, True), (1100, True)):
        bias = np.zeros((2, 1, keys), np.float32)
        bias[0, :, :100], bias[1] = -np.inf, -np.inf
        compiled.check([noise((2, 1, 8)), noise((1, keys, 8)), noise((1, keys, 12)), bias])
        assert [dims.evaluate(x.tasks, {N: keys}) > 0 for x in compiled.lowered.plan.launches] == [True, is_split]


def test_a_discrete_gpu_never_repacks_a_cache():
    """Even where the scores are known to be small, and would otherwise go through memory."""
    queries, keys = Symbol("queries", 1, 64), Symbol("keys", 1, 256)
    op = Attention(0.2, groups=2, causal=True)
    graph = graph_of(lambda q, k: build.apply(op, q, k, k), (4, queries, 16), (2, keys, 16))
    assert {x.label for x in lower(graph, BACKENDS["webgpu"].target).plan.launches} == {"attention"}
