"""Attention with head groups, causality, a window and lengths, against a loop over the queries."""

import numpy as np
import pytest
from kernel_harness import Compiled, assert_close, noise

from chervil.ir import build
from chervil.ir.composites import Attention
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph

QUERIES, KEYS = Symbol("queries"), Symbol("keys")


def attend(op, q, k, v, bias, lengths):
    result = np.zeros((*q.shape[:-1], v.shape[-1]))
    for row, head, query in np.ndindex(q.shape[:-1]):
        length = k.shape[2] if lengths is None else np.clip(lengths[row].item(), 0, k.shape[2])
        distances = max(length - q.shape[2], 0) + query - np.arange(length)
        (seen,) = np.nonzero(((distances >= 0) | (not op.causal)) & ((distances < op.window) | (not op.window)))
        if len(seen):
            keys, values = (x[row, head // op.groups, seen].astype(np.float64) for x in (k, v))
            scores = keys @ q[row, head, query] * op.scale + (0 if bias is None else bias[0, head, query, seen])
            weights = np.exp(scores - scores.max())
            result[row, head, query] = weights @ values / weights.sum()
    return result.astype(np.float32)


def attention(op, head_dim=16, value_dim=16, cache=np.float32, has_bias=False):
    heads = 2 * op.groups
    inputs = [build.parameter("q", np.float32, (2, heads, QUERIES, head_dim))]
    inputs += [build.parameter(name, cache, (2, 2, KEYS, size)) for name, size in (("k", head_dim), ("v", value_dim))]
    inputs += [build.parameter("bias", np.float32, (1, heads, QUERIES, KEYS))] * has_bias
    inputs += [build.parameter("lengths", np.int64, (2, 1, 1, 1))] * op.has_lengths
    return Graph(tuple(inputs), (build.apply(op, *inputs),))


def feed(graph, queries, keys, lengths=None):
    sizes = {QUERIES: queries, KEYS: keys}
    arrays = [noise([sizes.get(n, n) for n in x.shape], x.dtype, seed) for seed, x in enumerate(graph.inputs)]
    return arrays if lengths is None else [*arrays[:-1], np.reshape(lengths, (2, 1, 1, 1))]


@pytest.mark.parametrize(
    ("isa", "op", "options"),
    [
        ("avx2", Attention(0.3, groups=3, causal=True), {"head_dim": 64, "value_dim": 64, "cache": np.float16}),
        ("avx512", Attention(0.3, groups=8, causal=True, window=20), {"head_dim": 21, "value_dim": 70}),
        ("sse2", Attention(0.3, groups=7, causal=True, has_lengths=True), {"head_dim": 6, "cache": np.float16}),
        ("avx2", Attention(0.3, groups=4, causal=True, window=5, has_lengths=True), {"has_bias": True}),
        ("avx2", Attention(0.3, True, window=270), {"value_dim": 3}),
        ("neondot", Attention(0.3, groups=2, has_lengths=True), {"has_bias": True}),
    ],
)
def test_structured_attention(isa, op, options):
    graph = attention(op, **options)
    compiled = Compiled(graph, isa)
    assert {"attention"} <= set(compiled.labels) <= {"attention", "transpose"}
    for queries, keys in [(1, 1), (1, 0), (1, 37), (1, 600), (3, 0), (2, 300), (40, 40), (35, 9), (0, 5)]:
        for lengths in [(keys + 9, keys // 2), (-3, min(keys, 2))] if op.has_lengths else [None]:
            inputs = feed(graph, queries, keys, lengths)
            wanted = attend(op, *op.operands(inputs))
            results = compiled.run_fenced(inputs, 1, 1), compiled.run_fenced(inputs, 0, 3), evaluate(graph, inputs)
            for (got,) in results:
                assert_close(got, wanted)
            assert results[0][0].tobytes() == results[1][0].tobytes()


@pytest.mark.parametrize("queries", [1, 40])
def test_keys_outside_the_window_and_the_length_are_not_read(queries):
    op = Attention(0.3, groups=2, causal=True, window=30, has_lengths=True)
    inputs = feed(graph := attention(op), queries, 700, (400, 400))
    wanted = attend(op, *op.operands(inputs))
    for x in inputs[1:3]:
        x[:, :, : 400 - queries - 29] = x[:, :, 400:] = np.nan
    assert_close(Compiled(graph).run(inputs)[0], wanted)


@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_chunks_of_keys_that_a_bias_masks_or_makes_nan(nan_to_zero):
    inputs = feed(graph := attention(Attention(0.3, nan_to_zero, groups=3), has_bias=True), 1, 600)
    bias = inputs[3][0, :, 0]
    bias[0, :450] = bias[1] = -np.inf
    bias[2, 7], bias[3, 599], bias[4] = np.nan, np.inf, np.finfo(np.float32).min
    Compiled(graph).check(inputs)


@pytest.mark.parametrize("masks", [False, True])
def test_a_causal_bias_skips_later_keys_unless_padding_masks_a_whole_row(masks):
    graph = attention(Attention(0.3, masks=masks, groups=2, causal_bias=True), has_bias=True)
    compiled, lowest = Compiled(graph), np.finfo(np.float32).min
    for queries, keys in [(70, 70), (50, 61), (1, 9), (3, 3)]:
        inputs = feed(graph, queries, keys)
        paddings = np.array([0, 2, 20, keys]).reshape(1, 4, 1, 1)  # on the left, for each head
        is_seen = np.tri(queries, keys, keys - queries, bool) & (np.arange(keys) >= paddings)
        inputs[3] = np.where(is_seen, np.float32(0), lowest)
        compiled.check(inputs)
    inputs = feed(graph, 130, 130)
    inputs[3][:] = np.where(np.tri(130, dtype=bool), 0, lowest)
    inputs[2][:, :, -1] = np.nan
    assert np.isfinite(compiled.run(inputs)[0][:, :, :128]).all()
