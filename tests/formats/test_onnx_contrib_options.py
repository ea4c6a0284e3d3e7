"""The optional inputs, outputs and attributes of ONNX Runtime's operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from formats.contrib_support import Free, assert_agrees, model_of, normal, run
from formats.onnx_support import run as evaluate
from formats.onnx_support import run_onnxruntime
from formats.test_onnx_contrib import blocks, quantized, triple
from formats.test_onnx_contrib_attention import DEPTH, GROUPED, HEADS, grouped, scores, tables, tokens
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import chervil
from chervil.formats.onnx import operators, registry  # noqa: F401 (fills the registry)
from chervil.ir.composites import Dequantize

GQA = "GroupQueryAttention"
SLIDING = {**GROUPED, "sliding_window_cache": 1, "local_window_size": 3}


def both(op, *operands, answer=evaluate, **options):
    """Our results and ONNX Runtime's. The evaluator is the default, as it compiles nothing."""
    model, feed = model_of(op, operands, **options)
    for output in model.graph.output:
        if output.name == "y3" and op.endswith("Attention"):  # ONNX Runtime cannot infer its type
            output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return answer(model, feed), run_onnxruntime(model, feed)


def agree(op, *operands, **options):
    assert_agrees(*both(op, *operands, **options))


def test_every_port_and_attribute_of_the_schemas_is_declared():
    theirs = {(x.domain, x.name): x for x in get_all_operator_schema() if x.since_version == 1}
    ours = {key: version for key, version in registry.EXTENSIONS.items() if key[0] in ("", "com.microsoft")}
    assert len(ours) > 40
    for key, version in ours.items():
        assert set(theirs[key].attributes) == set(version.kinds), key
        assert theirs[key].max_input <= version.schema.max_input, key
        assert theirs[key].max_output == version.schema.max_output, key


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_statistics_of_a_skip_normalization(op, dtype):
    operands = tokens(8, dtype=dtype), Free(normal(5, 8, dtype=dtype), "sequence"), *[normal(8, dtype=dtype)] * 2
    agree(op, *operands, outputs=[0, 1, 2, 3], epsilon=0.1, answer=run)


@pytest.mark.parametrize("activation", ["Celu", "ScaledTanh", "ParametricSoftplus"])
def test_fused_gemm(activation):
    agree(
        "FusedGemm", Free(normal(3, 4)), normal(4, 5), activation=activation, activation_alpha=0.3, activation_beta=2.0
    )


def test_a_quantized_matmul_without_a_zero_point_gives_floats():
    agree(
        "QGemm", *triple("u1", 3, 20), quantized("i1", 20, 7) // 2, np.float32(0.02), np.int8(0), None, np.float32(0.2)
    )


def test_quantized_pools():
    x, result = triple("u1", 2, 3, 6, 5), (np.float32(0.0213), np.uint8(100))
    for ceil_mode in (0, 1):
        window = {"kernel_shape": [9, 9], "strides": [9, 9], "pads": [1] * 4, "ceil_mode": ceil_mode}
        agree("QLinearAveragePool", *x, *result, **window, count_include_pad=1)
        agree("QLinearAveragePool", *x, *result, **window)
        agree("NhwcMaxPool", x[0], **window)
    agree("NhwcMaxPool", x[0], kernel_shape=[2, 2], strides=[2, 2], dilations=[2, 1], ceil_mode=1)


@pytest.mark.parametrize("zero", [None, "packed", "float"])
@pytest.mark.parametrize("kind", ["shuffled", "uneven", "input", "short"])
def test_matmul_n_bits_with_group_indices(kind, zero):
    depth, rng = 40 if kind == "short" else 64, np.random.default_rng(0)
    weights, zero_points, attributes = blocks(4, depth)
    groups = rng.integers(0, 4, depth, "i4") if kind == "uneven" else rng.permutation(depth).astype("i4") // 16
    groups = Free(groups) if kind == "input" else groups
    ours = theirs = zero_points.get(zero)
    if zero == "packed":  # beside g_idx, ONNX Runtime's CPU kernel honours only zero points that are floats
        theirs = np.stack([ours & 15, ours >> 4], -1).reshape(6, -1)[:, : -(-depth // 16)].astype("f4")
    ours, theirs = (
        model_of("MatMulNBits", [tokens(depth), *weights, x, groups, normal(6)], **attributes) for x in (ours, theirs)
    )
    assert_agrees(evaluate(*ours), run_onnxruntime(*theirs))


def test_shuffled_groups_stay_quantised():
    weights, _, attributes = blocks(4, 256, columns=128, block=32)
    groups = np.random.default_rng(0).permutation(256).astype("i4") // 32
    model, feed = model_of("MatMulNBits", [tokens(256), *weights, None, groups], **attributes)
    graph = chervil.optimize(chervil.read(model))
    assert [x.op for x in graph.nodes if isinstance(x.op, Dequantize)] == [Dequantize(4, 32, 8)]
    assert_agrees(run(model, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_weights_that_are_inputs(bits):
    weights, zero_points, attributes = blocks(bits, 48)
    agree("MatMulNBits", tokens(48), *map(Free, (*weights, zero_points["packed"])), **attributes, answer=run)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn])
def test_gather_of_float_blocks(dtype):
    data, indices = normal(9, 40).astype(dtype), Free(np.array([[0, 8, -1], [-9, 3, 12]]))
    for scales, block in [((9, 3), 16), ((1, 3), 16), ((9, 1), 0), ((1, 1), 0)]:
        agree("GatherBlockQuantized", data, indices, normal(*scales), block_size=block)
    agree("GatherBlockQuantized", data, indices, normal(9, 1, dtype="f2"), block_size=0, gather_axis=1, answer=run)


def test_attributes_that_change_nothing():
    projected = tokens(12), normal(12, 96) / 3, normal(96)
    agree("Attention", *projected, num_heads=HEADS, past_present_share_buffer=1)
    agree("Attention", *projected, Free(np.int32([[0], [1]])), num_heads=HEADS)
    past = Free(normal(2, 2, HEADS, 3, 8))
    agree("Attention", *projected, None, past, None, np.int32([2]), outputs=[0, 1], num_heads=HEADS)
    agree("RotaryEmbedding", tokens(64), np.array([3]), *tables(8), scale=2.0, is_packed_batching=1)


def test_rotary_tables_as_wide_as_a_head():
    agree("RotaryEmbedding", tokens(64), np.array([3]), *tables(8), num_heads=HEADS, rotary_embedding_dim=8)


@pytest.mark.parametrize("has_beams", [False, True])
def test_multi_head_attention_in_a_shared_buffer(has_beams):
    engine, rng = None, np.random.default_rng(0)
    for length, past in [(3, 0), (1, 3), (1, 8), *[(3, 4)] * (not has_beams)]:
        qkv = [tokens(32, length, seed=seed, batch=4) for seed in range(3)]
        buffers = [Free(normal(4, HEADS, 9, 8, seed=seed), "batch") for seed in range(2)]
        mask = Free(np.maximum(rng.integers(0, 2, (4, past + length), "i4"), np.arange(past + length) == 0), "batch t")
        beams = Free(rng.integers(0, 2, (2, 2, 9), "i4")) if has_beams else None
        operands = *qkv, normal(96), mask, None, *buffers, Free(np.int32([past])), beams
        options = {"outputs": [0, 1, 2, 3], "num_heads": HEADS, "unidirectional": 1, "mask_filter_value": -9.0}
        engine = engine or chervil.compile(model_of("MultiHeadAttention", operands, **options)[0], threads=1)
        got, expected = both("MultiHeadAttention", *operands, **options, answer=lambda _, feed, e=engine: e.run(feed))
        got = list(got.values())
        assert_agrees(got[:3], expected[:3])
        np.testing.assert_allclose(got[3], expected[3], 1e-5, 1e-5)
    feed = model_of("MultiHeadAttention", [*operands[:8], Free(np.int32([9])), beams], **options)[1]
    with pytest.raises(chervil.InputError, match="past_sequence_length"):
        engine.run(feed)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("step", [(3, 0, [3, 3]), (2, 8, [5]), (1, 6, [7, 4])])
def test_the_scores_of_grouped_attention(step, stage):
    more = None, None, None, scores(1, HEADS, step[0], max(step[2])), normal(HEADS)
    options = {**GROUPED, "outputs": [0, 1, 2, 3], "local_window_size": 3, "softcap": 2.0}
    agree(GQA, *grouped(*step), *more, **options, qk_output=stage)


@pytest.mark.parametrize("step", [(2, 6, [6]), (2, 8, [5]), (2, 2, [2])])
def test_a_cache_that_another_layer_filled(step):
    operands = grouped(*step)
    operands[1] = operands[2] = tokens(2 * DEPTH, 0, "new", batch=1)
    agree(GQA, *operands, *tables(8), **GROUPED, do_rotary=1)


@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(("bits", "dtype"), [(8, "i1"), (4, "u1")])
def test_a_quantized_cache(bits, dtype, kind):
    scale = (np.float32([1]) if kind == "PER_TENSOR" else abs(normal(1, 2, 1, DEPTH)) + 0.5) * 3 / 2**bits
    options = {**GROUPED, "k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    for step, answer in [((2, 3, [5]), run), ((1, 8, [5]), evaluate), ((3, 0, [3]), evaluate)]:
        operands = grouped(*step)
        operands[3] = operands[4] = Free(quantized(dtype, 1, 2, step[1], DEPTH * bits // 8), "batch _ past")
        agree(GQA, *operands, *[None] * 5, scale, scale * 2, **options, answer=answer)


def assert_agrees_where_specified(got, expected, queries, rows):
    for row, (count, resident) in enumerate(zip(queries, rows)):
        got_row, expected_row = (
            [y[row, :count], k[row, :, :resident], v[row, :, :resident]] for y, k, v in (got, expected)
        )
        assert_agrees(got_row[not count :], expected_row[not count :])


def resident(length, room=5, window=3):
    while length > room:
        length -= room - window + 1
    return length


def test_a_sliding_cache():
    engine = None
    for length, lengths in [(2, [2]), (7, [7]), (1, [6, 3]), (1, [11, 9]), (4, [13])]:
        operands = *grouped(length, 5, lengths), *tables(8), None, scores(1, HEADS, length, max(lengths))
        model, feed = model_of(GQA, operands, **SLIDING, do_rotary=1)
        engine = engine or chervil.compile(model, threads=1)
        got = list(engine.run(feed).values())
        assert_agrees_where_specified(got, run_onnxruntime(model, feed), [length] * 2, map(resident, lengths))


@pytest.mark.parametrize("has_positions", [False, True])
@pytest.mark.parametrize(
    ("options", "step"),
    [(GROUPED, (3, 10, [5, 4, 6], 10)), (GROUPED, (3, 4, [7, 5, 2], 7)), (SLIDING, (3, 5, [9, 4, 12], 15))],
)
def test_padded_chunks(options, step, has_positions):
    counts, positions = np.int32([3, 1, 0]), Free(np.arange(9).reshape(3, 3)) if has_positions else None
    operands = *grouped(*step), *tables(8), positions, *[None] * 6, Free(counts)
    got, expected = both(GQA, *operands, **options, do_rotary=1, answer=evaluate if has_positions else run)
    assert_agrees_where_specified(got, expected, counts, map(resident, step[2]) if options is SLIDING else step[2])


def test_normalized_queries_and_keys():
    """ONNX Runtime's CPU provider lacks these inputs, so it gets queries and keys that are normalised already."""
    operands, weights = [*grouped(2, 3, [5]), *tables(8)], [normal(DEPTH, seed=seed) for seed in range(2)]
    options = {**GROUPED, "do_rotary": 1}
    got = run(*model_of(GQA, operands + [None] * 5 + weights, **options, qk_norm_epsilon=0.5, k_norm_epsilon=2.0))
    for position, epsilon in enumerate((0.5, 2)):
        x = operands[position].array.reshape(1, 2, -1, DEPTH)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weights[position]
        operands[position] = Free(x.reshape(1, 2, -1))
    assert_agrees(got, run_onnxruntime(*model_of(GQA, operands, **options)))
