"""FlashAttention against the evaluator. Operands are exact, so only the rounding of the weights remains."""

import numpy as np
import pytest
from kernel_harness import assert_close
from tensor_cores.support import HOPPER, TURING, OnTensorCores, exact, graph_in, stand_in, wide

from chervil.ir import build
from chervil.ir.composites import Attention
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph

pytestmark = pytest.mark.gpu
Q, K = Symbol("queries", 2), Symbol("keys")
TOLERANCES = {"float16": 5e-4, "float32": 5e-4, "bfloat16": 4e-3}


def flash(graph, *arguments, **options):
    compiled = OnTensorCores(graph, *arguments, **options)
    assert compiled.labels[-1].startswith("attention_mma"), compiled.labels
    return compiled


def check(compiled, inputs, tolerance=5e-4):
    (result,) = compiled.run_fenced(inputs, 0, 1)
    assert_close(result, evaluate(compiled.graph, inputs)[0], tolerance)
    return result


@pytest.mark.parametrize(
    ("capability", "dtype", "head", "width"),
    [
        (HOPPER, "float16", 72, 24),
        (HOPPER, "bfloat16", 32, 96),
        (HOPPER, "float32", 64, 40),
        (TURING, "float16", 80, 8),
        (HOPPER, "float16", 256, 160),
    ],
)
def test_each_instruction_with_ragged_lengths(capability, dtype, head, width):
    graph = graph_in(
        dtype, lambda *x: build.apply(Attention(head**-0.5), *x), (2, Q, head), (2, K, head), (2, K, width)
    )
    sizes = [{Q: q, K: k} for q, k in ((2, 9), (2, 0), (3, 1), (64, 64), (70, 131))]
    flash(graph, capability).check_sizes(sizes, TOLERANCES[dtype])


@pytest.mark.parametrize(("causal", "window"), [(True, 0), (True, 70), (False, 5)])
def test_head_groups_and_lengths_in_a_kv_cache_whose_unused_part_is_nan(causal, window):
    op = Attention(0.2, groups=3, causal=causal, window=window, has_lengths=True)
    q, lengths = (
        build.parameter("q", np.float32, (2, 6, Symbol("tokens"), 16)),
        build.parameter("lengths", np.int64, (2, 1, 1, 1)),
    )
    k, v = (build.parameter(name, np.float16, (2, 2, 200, 16)) for name in "kv")
    compiled = flash(Graph((q, k, v, lengths), (build.apply(op, q, wide(k), wide(v), lengths),)))
    for queries, counts in ((1, (150, 1)), (67, (200, 67)), (130, (135, 0)), (20, (7, 129))):
        cache = [exact((2, 2, 200, 16), "float16", seed) for seed in (1, 2)]
        inputs = [exact((2, 6, queries, 16)), *cache, np.reshape(counts, (2, 1, 1, 1))]
        (wanted,) = evaluate(compiled.graph, inputs)
        for x in cache:
            x[0, :, counts[0] :] = x[1, :, counts[1] :] = np.nan
        assert_close(compiled.run(inputs)[0], wanted, 5e-4)


@pytest.mark.parametrize(("nan_to_zero", "masks"), [(False, False), (True, False), (False, True)])
def test_a_bias_that_masks_keys_and_whole_rows(nan_to_zero, masks):
    op, lowest = Attention(0.25, nan_to_zero, masks), np.finfo(np.float32).min
    compiled = flash(
        graph_in("float32", lambda *x: build.apply(op, *x), (2, 9, 16), (2, 75, 16), (2, 75, 8), (1, 9, 75))
    )
    bias = exact((1, 9, 75))
    bias[0, 1], bias[0, 2], bias[0, 3, :70], bias[0, 4, 3:], bias[0, 5], bias[0, 6, 66] = (
        -np.inf,
        lowest,
        -np.inf,
        lowest,
        0,
        np.nan,
    )
    result = check(compiled, [exact((2, 9, 16)), exact((2, 75, 16), seed=1), exact((2, 75, 8)), bias])
    assert np.isnan(result[0, :, 0]).tolist() == [n in (1, 6) and not nan_to_zero for n in range(9)]


def test_float32_queries_beyond_float16s_range_beside_a_float16_cache():
    q, (k, v) = build.parameter("q", np.float32, (4, 16)), (build.parameter(x, np.float16, (30, 16)) for x in "kv")
    for exponent in (40, -40):
        compiled = flash(Graph((q, k, v), (build.apply(Attention(2.0 ** (-2 - exponent)), q, wide(k), wide(v)),)))
        assert compiled.lowered.graph.outputs[0].op.instruction.a_type == "float16"
        queries = exact((4, 16)) * np.float32([[1], [0], [2**-3], [4]]) * np.float32(2.0**exponent)
        check(compiled, [queries, exact((30, 16), "float16", 1), exact((30, 16), "float16", 2)])


def test_a_16_bit_kv_cache_is_never_widened_for_three_products():
    q, k = build.parameter("q", np.float32, (Symbol("tokens"), 16)), build.parameter("k", np.float16, (K, 16))
    graph = Graph((q, k), (build.apply(Attention(0.1, causal=True), q, wide(k), wide(k)),))
    assert set(OnTensorCores(graph, precision="exact").labels) == {"attention"}


def test_heads_are_read_where_one_projection_left_them():
    def layer(x):
        heads = build.transpose(build.reshape(x, (2, 21, 3, 4, 16)), (2, 0, 3, 1, 4))
        q, k, v = (build.reshape(build.slice_axis(heads, 0, n, 1), (2, 4, 21, 16)) for n in range(3))
        merged = build.transpose(build.apply(Attention(0.25), q, k, v), (0, 2, 1, 3))
        return build.cast(build.reshape(merged, (2, 21, 64)), np.float16)

    assert len(flash(graph_in("float16", layer, (2, 21, 192))).check_sizes().labels) == 1


def test_causal_blocks_are_skipped_and_tiles_have_no_bank_conflicts():
    import cuda_host

    def counts(**options):
        graph = graph_in("float16", lambda *x: build.apply(Attention(0.1, **options), *x), *[(256, 48)] * 3)
        compiled, before = flash(graph, driver=stand_in()), cuda_host.counters()
        compiled.check_sizes(tolerance=5e-4)
        return cuda_host.counters() - before

    whole, causal = counts(), counts(causal=True)
    assert (whole["mma"], causal["mma"]) == (2 * 256 * 256 * 48 // 2048, whole["mma"] * 10 // 16)
    assert whole["ldmatrix"] and not whole["ldmatrix bank conflicts"]


@pytest.mark.parametrize("masks", [False, True])
def test_a_causal_mask_with_padding_skips_later_keys_unless_a_query_sees_none(masks):
    import cuda_host

    op, lowest = Attention(0.1, masks=masks, causal_bias=True), np.finfo(np.float32).min
    shapes = (130, 16), (192, 16), (192, 8), (130, 192)
    compiled = flash(graph_in("float32", lambda *x: build.apply(op, *x), *shapes), driver=stand_in())
    counts, key, position = [], np.arange(192), np.arange(62, 192)[:, None]
    for padding in (0, 64, 192):
        bias, before = np.where((key <= position) & (key >= padding), np.float32(0), lowest), cuda_host.counters()
        check(compiled, [*(exact(shape, seed=n) for n, shape in enumerate(shapes[:3])), bias])
        counts.append((cuda_host.counters() - before)["mma"])
    per_tile = 64 * (16 + 8) // (8 * 8)
    assert counts == [32 * per_tile, 33 * per_tile, 36 * per_tile]


@pytest.mark.parametrize(("precision", "head"), [("exact", 72), ("tf32", 12)])
def test_what_stays_on_the_plain_kernels(precision, head):
    graph = graph_in("float32", lambda *x: build.apply(Attention(0.1), *x), *[(9, head)] * 3)
    compiled = OnTensorCores(graph, precision=precision).check_sizes()
    assert not any("mma" in x for x in compiled.labels)
