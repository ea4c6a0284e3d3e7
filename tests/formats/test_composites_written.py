"""Attention's structure and weights in blocks, through the rules, the writers, the text form and XLA."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from formats.contrib_support import assert_agrees, normal
from formats.writing_support import checked_onnx, on_onnx_runtime, refined_on_xla, session_for
from onnx.reference import ReferenceEvaluator
from quantized_blocks import linear, table

import chervil
from chervil.ir import build
from chervil.ir.composites import Attention, Dequantize
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph
from chervil.ir.packing import packed_codes, with_zero_points
from chervil.ir.text import format_graph, parse_graph

N, K = 160, 256


def in_order(graph):
    engine = chervil.compile(graph, "xla", strict=True)
    return lambda arrays: list(engine.run(dict(zip((x.name for x in engine.inputs), arrays))).values())


def through_text(graph):
    parsed = parse_graph(format_graph(graph, arrays := []), arrays)
    return lambda inputs: evaluate(parsed, inputs)


CONSUMERS = {"onnx": on_onnx_runtime, "stablehlo": refined_on_xla, "xla": in_order, "text": through_text}


def tables_of(graph):
    return [x for x in graph.nodes if isinstance(x.op, Dequantize)]


def limited_attention(has_lengths):
    arrays = [normal(2, 4, 3, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 8, seed=1), normal(1, 4, 3, 7)]
    arrays += [np.array([7, 4]).reshape(2, 1, 1, 1)] * has_lengths
    inputs = tuple(build.parameter(f"x{n}", x.dtype, x.shape) for n, x in enumerate(arrays))
    y = build.apply(Attention(0.3, groups=2, causal=True, window=3, has_lengths=has_lengths), *inputs)
    return Graph(inputs, (y,), ("y",)), arrays


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_attention_keeps_its_limits(consumer):
    graph, arrays = limited_attention(has_lengths=True)
    assert_agrees(CONSUMERS[consumer](chervil.optimize(graph))(arrays), evaluate(graph, arrays))


def tied(weights):
    x, ids = build.parameter("x", "f4", (3, K)), build.parameter("ids", "i8", (2, 2))
    outputs = build.add(linear(x, weights), build.constant(normal(N))), build.gather(weights, [ids])
    return Graph((x, ids), outputs, ("y", "rows")), [normal(3, K), np.array([[0, -1], [7, 7]])]


def expected_of(weights, x, ids):
    return [(x @ weights.T + normal(N)).astype("f4"), weights[ids].astype("f4")]


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize(("bits", "has_offsets"), [(4, False), (5, True)])
def test_weights_in_blocks(bits, has_offsets, consumer):
    value, weights = table(N, K, bits, 32, 3, has_offsets, int8_activations=False)
    graph, arrays = tied(value)
    assert_agrees(CONSUMERS[consumer](graph)(arrays), expected_of(weights, *arrays))


def test_nnef_holds_both(tmp_path):
    value, _ = table(N, K, 4, 32, 3, True, int8_activations=False)
    x = build.parameter("x", "f4", (3, K))
    cases = [limited_attention(has_lengths=False), (Graph((x,), (linear(x, value),), ("y",)), [normal(3, K)])]
    for number, (graph, arrays) in enumerate(cases):
        chervil.write(graph, path := tmp_path / f"{number}.nnef")
        assert_agrees(evaluate(chervil.read(path), arrays), evaluate(graph, arrays))


@pytest.mark.parametrize("bits", [2, 4])
def test_stablehlo_keeps_the_codes_packed(bits, tmp_path):
    value, weights = table(2 * N, K, bits, 32, 1)
    x = build.parameter("x", "f4", (3, K))
    chervil.write(Graph((x,), (linear(x, value),), ("y",)), path := tmp_path / "model.mlir")
    stored = sum(y.op.array.nbytes for y in value.node.inputs)
    assert path.stat().st_size < 2 * stored + 6000  # a byte takes two hexadecimal digits
    again = chervil.optimize(chervil.read(path))
    assert [node.op for node in tables_of(again)] == [Dequantize(bits, 32, 1)]
    assert_agrees(evaluate(again, [normal(3, K)]), [(normal(3, K) @ weights.T).astype("f4")])


@pytest.mark.parametrize("int8_activations", [False, True])
@pytest.mark.parametrize(("bits", "zeros"), [(4, "middle"), (4, "varying"), (2, "varying"), (8, "one"), (4, "real")])
def test_onnx_round_trips_blocks_at_their_size(bits, zeros, int8_activations):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 2**bits, (N, K), "u1"), normal(N, K // 32, dtype="f2")
    varying = rng.integers(0, 2**bits, scales.shape)
    points = {"middle": np.array(8), "one": np.array(1), "varying": varying, "real": varying + 0.25}[zeros]
    operands = build.constant(packed_codes(codes, bits)), build.constant(scales)
    value = with_zero_points(*operands, points, bits, 32, int8_activations)
    weights = ((codes.reshape(N, -1, 32) - points[..., None]) * scales[..., None].astype("f8")).reshape(N, K)
    graph, arrays = tied(value)
    model = checked_onnx(graph)
    assert model.ByteSize() < sum(x.op.array.nbytes for x in value.node.inputs) + 6000

    # ONNX Runtime has no fast kernel for a zero point that is no code, so the permission to round is dropped.
    may_round = int8_activations and zeros != "real"
    assert [x.domain for x in model.opset_import] == ["", "com.microsoft"][: 1 + may_round]
    again = chervil.optimize(chervil.read(model))
    assert {(x.op.bits, x.op.block, x.op.int8_activations) for x in tables_of(again)} == {(bits, 32, may_round)}
    assert_agrees(evaluate(again, arrays), expected := expected_of(weights, *arrays))
    got = session_for(model.SerializeToString(), optimize=True).run(None, dict(zip(("x", "ids"), arrays)))
    for ours, exact in zip(got, expected):
        np.testing.assert_allclose(ours, exact, 0, (2e-2 if may_round else 2e-5) * abs(exact).max())


def dequantize_linear(consumer, dtype, axis, block, has_zero, real="float"):
    shape, rng = ((N, K) if "Gather" in consumer or "transB" in consumer else (K, N)), np.random.default_rng(0)
    limits, blocks = ml_dtypes.iinfo(dtype), [-(-n // block) if i == axis else n for i, n in enumerate(shape)]
    codes, zeros = (rng.integers(limits.min, limits.max + 1, x).astype(dtype) for x in (shape, blocks))
    floats = {"float": "f4", "float16": "f2"}[real]
    model = onnx.parser.parse_model(f"""<ir_version: 11, opset_import: ["": 25]>
        g ({real}[3, {K}] x, int64[2] ids) => ({real}[] y) {{
            w = DequantizeLinear<axis = {axis}, block_size = {block}>(codes, scales{", zeros" * has_zero})
            y = {consumer}
        }}""")
    weights = {"codes": codes, "scales": (normal(*blocks) / 50).astype(floats), "zeros": zeros}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model, {"x": normal(3, K, dtype=floats), "ids": np.array([5, -1])}


@pytest.mark.parametrize(
    ("consumer", "dtype", "axis", "block", "has_zero", "real", "is_recognised"),
    [
        ("MatMul(x, w)", ml_dtypes.int4, 0, 32, False, "float", True),
        ("MatMul(x, w)", ml_dtypes.uint4, 0, 32, True, "float16", True),
        ("MatMul(x, w)", ml_dtypes.int2, 0, 16, True, "float", True),
        ("MatMul(x, w)", np.int8, 0, 64, True, "float", True),
        ("Gemm<transB = 1>(x, w)", np.uint8, 1, 32, True, "float", True),
        ("Gather(w, ids)", ml_dtypes.int4, 1, 32, True, "float", True),
        ("MatMul(x, w)", ml_dtypes.int4, 1, 32, True, "float", False),
        ("MatMul(x, w)", ml_dtypes.int4, 0, 48, True, "float", False),
        ("MatMul(x, w)", np.int8, 0, K, False, "float", False),
        ("Gather<axis = 1>(w, ids)", np.int8, 1, 32, False, "float", False),
    ],
)
def test_blocked_dequantize_linear(consumer, dtype, axis, block, has_zero, real, is_recognised):
    model, feed = dequantize_linear(consumer, dtype, axis, block, has_zero, real)
    found = [(x.op.block, x.op.int8_activations) for x in tables_of(chervil.optimize(chervil.read(model)))]
    assert found == [(block, False)] * is_recognised
    assert_agrees(list(chervil.compile(model).run(feed).values()), ReferenceEvaluator(model).run(None, feed))


def test_parallel_matmuls_merge_their_blocks():
    x, (values, weights) = build.parameter("x", "f4", (3, K)), zip(*(table(n, K, 4, 32, 8, True) for n in (48, 16)))
    other, its_weights = table(24, K, 4, 32, 7, True)
    graph = chervil.optimize(Graph((x,), tuple(linear(x, y) for y in (*values, other))))
    assert sorted(node.output.shape[0] for node in tables_of(graph)) == [24, 64]
    expected = [(normal(3, K) @ y.T).astype("f4") for y in (*weights, its_weights)]
    assert_agrees(evaluate(graph, [normal(3, K)]), expected)
