"""ONNX Runtime's fused and quantised operators, compiled, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from formats.contrib_support import Free, agree, assert_agrees, model_of, normal, run
from formats.onnx_support import run_onnxruntime

import chervil
from chervil.ir import ops, partial
from chervil.ir.composites import Dequantize


def quantized(dtype, *shape):
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max, shape, endpoint=True).astype(dtype)


def tokens(width, dtype="f4", seed=0):
    return Free(normal(2, 5, width, dtype=dtype, seed=seed), "batch sequence")


@pytest.mark.parametrize(
    ("op", "has_bias", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 0.7}),
    ],
)
def test_activations(op, has_bias, attributes):
    agree(op, tokens(24), *[normal(24)] * has_bias, **attributes)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("skip", [(2, 5, 24), (1, 5, 24), (5, 24)])
def test_skip_normalizations(skip, dtype):
    x, skip = tokens(24, dtype), Free(normal(*skip, dtype=dtype, seed=1), "rows")
    gamma, beta, bias = (normal(24, dtype=dtype, seed=seed) for seed in range(3))
    agree("SkipLayerNormalization", x, skip, gamma, beta, bias, outputs=[0, 3], epsilon=0.1)
    agree("SkipLayerNormalization", x, skip, gamma)
    agree("SkipSimplifiedLayerNormalization", x, skip, gamma, bias, outputs=[0, 3], epsilon=0.1)


@pytest.mark.parametrize("axis", [-1, 1])
def test_normalizations_in_the_default_domain(axis):
    x, scale = Free(normal(2, 5, 8), "batch"), normal(*(2, 5, 8)[axis:])
    agree("SimplifiedLayerNormalization", x, scale, outputs=[0, 1], domain="", axis=axis, epsilon=0.1)
    agree("LayerNormalization", x, scale, scale, outputs=[0, 1, 2], domain="", opset=12, axis=axis)


@pytest.mark.parametrize("positions", [None, 1, 2])
@pytest.mark.parametrize("is_full", [False, True])
def test_embedding(is_full, positions):
    rng = np.random.default_rng(0)
    ids, segment_ids = (Free(rng.integers(0, n, (2, 5), "i4"), "batch sequence") for n in (11, 2))
    mask = Free(np.array([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]], "i4"), "batch sequence")
    segment_ids, segments, mask = (segment_ids, normal(2, 16), mask) if is_full else [None] * 3
    positions = positions and Free(rng.integers(0, 9, (positions, 5), "i4"), "rows sequence")
    operands = ids, segment_ids, normal(11, 16), normal(9, 16), segments, normal(16), normal(16, seed=1), mask
    agree("EmbedLayerNormalization", *operands, positions, outputs=[0, 1, 2], mask_index_type=1, epsilon=0.01)


@pytest.mark.parametrize(
    ("a", "b", "attributes"),
    [
        ((2, 3, 4), (4, 5), {"alpha": 0.3}),
        ((2, 4, 3), (2, 5, 4), {"transA": 1, "transB": 1}),
        ((3, 2, 6, 4), (4, 2, 6, 5), {"transBatchA": 1, "transBatchB": 1}),
        ((4, 2, 6, 3), (5, 2, 6, 4), {"transBatchA": 1, "transBatchB": 1, "transA": 1, "transB": 1}),
        ((4,), (5, 4), {"transA": 1, "transB": 1}),
    ],
)
def test_fused_matmul(a, b, attributes):
    agree("FusedMatMul", Free(normal(*a), "m"), Free(normal(*b), "n"), **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, []) for name in ("Relu", "Tanh", "Sigmoid", "HardSwish")),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 1.5]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(activation, parameters):
    attributes = {"activation": activation, **({"activation_params": parameters} if parameters else {})}
    x, addend = Free(normal(2, 4, 7, 6), "batch"), Free(normal(2, 6, 4, 6), "batch")
    agree("FusedConv", x, normal(6, 2, 3, 3), normal(6), addend, group=2, pads=[1] * 4, strides=[2, 1], **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, ()) for name in ("Relu", "Softplus", "Softsign")),
        *((name, ("alpha",)) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        ("HardSigmoid", ("alpha", "beta")),
        ("Selu", ("alpha", "gamma")),
    ],
)
def test_fused_gemm(activation, parameters):
    attributes = {f"activation_{name}": value for name, value in zip(parameters, (0.3, 0.6))}
    operands = Free(normal(3, 4), "m"), normal(5, 4), normal(5)
    agree("FusedGemm", *operands, activation=activation, transB=1, alpha=0.5, beta=2.0, **attributes)


def triple(dtype, *shape, scale=0.03):
    return Free(quantized(dtype, *shape), "batch"), np.float32(scale), quantized(dtype, 1)[0] // 2


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(
    ("op", "scale", "attributes"),
    [
        ("Sigmoid", 1 / 256, {}),
        ("LeakyRelu", 0.02, {"alpha": 0.3}),
        ("Softmax", 1 / 256, {"opset": 13, "axis": 1}),
        ("Softmax", 1 / 256, {"opset": 11, "axis": 2}),
        ("GlobalAveragePool", 0.0213, {}),
        ("GlobalAveragePool", 0.0213, {"channels_last": 1}),
        ("AveragePool", 0.0213, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1}),
        ("AveragePool", 0.0213, {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1}),
        ("AveragePool", 0.0213, {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}),
        ("AveragePool", 0.0213, {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_quantized_functions(op, scale, attributes, dtype):
    zero = np.array(np.iinfo(dtype).min + (0 if scale == 1 / 256 else 100), dtype)
    agree(f"QLinear{op}", *triple(dtype, 2, 6, 8, 5), np.float32(scale), zero, attributes=attributes)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_quantized_combinations(dtype):
    a, b, result = triple(dtype, 2, 3, 40), triple(dtype, 2, 1, 40, scale=0.0117), triple(dtype, 1, scale=0.047)[1:]
    for op in ("QLinearAdd", "QLinearMul"):
        agree(op, *a, *b, *result)
        agree(op, *a, *b, result[0])
    agree("QLinearConcat", *result, *a, *b, a[0], *result, axis=-2)
    agree("QLinearWhere", Free(normal(3, 40) > 0), *a, *b, *result)


@pytest.mark.parametrize("has_segments", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_quantized_embedding(dtype, has_segments):
    ids, segment_ids = (
        Free(quantized("u1", n, 10)[0].reshape(2, 5).astype("i4") % n, "batch sequence") for n in (11, 2)
    )
    tensors = [quantized(dtype, *shape) for shape in ((11, 16), (9, 16), (2, 16), (16,))]
    groups = [*tensors, tensors[3][::-1]], list(abs(normal(5)) / 50), list(quantized(dtype, 5))
    for group in () if has_segments else groups:
        group[2] = None
    operands = ids, segment_ids if has_segments else None, *groups[0], segment_ids, *groups[1], *groups[2]
    agree("QEmbedLayerNormalization", *operands, outputs=[0, 1], epsilon=0.01)


def test_channels_last_windows():
    x, weights = triple("u1", 2, 7, 6, 4), (quantized("i1", 5, 4, 3, 3) // 2, abs(normal(5)) / 99, np.int8(0))
    result = np.float32(0.3), np.uint8(100)
    agree("QLinearConv", *x, *weights, *result, quantized("i2", 5).astype("i4"), channels_last=1, pads=[1, 0, 1, 0])
    agree("NhwcMaxPool", x[0], kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0])


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("shape", [(), (6,)])
def test_quantize_and_dequantize(shape, dtype):
    parameters, attributes = (abs(normal(*shape)) / 50, quantized(dtype, *shape)), {"axis": 2} if shape else {}
    agree("QuantizeLinear", tokens(6), *parameters, **attributes)
    agree("DequantizeLinear", Free(quantized(dtype, 2, 5, 6), "batch"), *parameters, **attributes)


@pytest.mark.parametrize("shape", [(), (7,)])
def test_quantized_matmuls(shape):
    # Weights of 7 bits, since ONNX Runtime's sums saturate on processors without VNNI.
    b, b_scale, b_zero = quantized("i1", 20, 7) // 2, abs(normal(*shape)) / 50, quantized("i1", *shape) // 9
    a, a_scale, a_zero = triple("u1", 3, 20)
    gemm = a, a_scale, a_zero, b, b_scale, b_zero
    agree("QGemm", *gemm)
    agree("QGemm", *gemm, quantized("i2", 7).astype("i4"), np.float32(0.2), np.uint8(99), alpha=0.7)
    agree("QGemm", Free(a.array.T.copy()), a_scale, a_zero, b.T, b_scale, b_zero, transA=1, transB=1)
    agree("MatMulIntegerToFloat", a, b, a_scale, b_scale)
    agree("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, normal(7))
    agree("DynamicQuantizeMatMul", tokens(20), b, b_scale)
    agree("DynamicQuantizeMatMul", tokens(20), b, b_scale, b_zero, normal(7))


def blocks(bits, depth, columns=6, block=16, dtype="f4"):
    count = -(-depth // block)
    weights = quantized("u1", columns, count, block * bits // 8), normal(columns, count, dtype=dtype) / 2**bits
    zero_points = {"packed": quantized("u1", columns, -(-count * bits // 8)), "float": normal(columns, count, seed=1)}
    return weights, zero_points, {"K": depth, "N": columns, "bits": bits, "block_size": block}


@pytest.mark.parametrize("depth", [64, 40])
@pytest.mark.parametrize(("bits", "zero"), [*((n, x) for n in (2, 4, 8) for x in (None, "packed")), (4, "float")])
def test_matmul_n_bits(bits, zero, depth):
    weights, zero_points, attributes = blocks(bits, depth)
    agree("MatMulNBits", tokens(depth), *weights, zero_points.get(zero), None, normal(6), **attributes)


def test_matmul_n_bits_with_half_floats_and_flat_parameters():
    (weights, scales), zero_points, attributes = blocks(4, 96, block=32, dtype="f2")
    agree("MatMulNBits", tokens(96, "f2"), weights, scales.ravel(), zero_points["packed"].ravel(), **attributes)


def test_weights_stay_quantised():
    weights, zero_points, attributes = blocks(4, 256, columns=128, block=32)
    model, _ = model_of("MatMulNBits", [tokens(256), *weights, zero_points["packed"]], **attributes)
    graph = chervil.optimize(chervil.read(model))
    (table,) = (x for x in graph.nodes if isinstance(x.op, Dequantize))
    assert table.op == Dequantize(4, 32, 8) and np.array_equal(table.inputs[0].op.array, weights[0].reshape(128, 128))


@pytest.mark.parametrize("level", range(5))
def test_only_the_lowest_accuracy_level_allows_int8_activations(level):
    weights, _, attributes = blocks(4, 256, columns=32, block=32)
    model, feed = model_of("MatMulNBits", [tokens(256), *weights], **attributes, accuracy_level=level)
    (table,) = (x.op for x in chervil.read(model).nodes if isinstance(x.op, Dequantize))
    assert table.int8_activations == (level == 4)
    (exact,) = run_onnxruntime(*model_of("MatMulNBits", [tokens(256), *weights], **attributes))
    np.testing.assert_allclose(run(model, feed)[0], exact, 0, (2e-2 if level == 4 else 2e-5) * abs(exact).max())


@pytest.mark.parametrize("zero", [3.0, 3.5, -1.0])
def test_matmul_n_bits_with_one_zero_point(zero):
    weights, _, attributes = blocks(4, 64)
    agree("MatMulNBits", tokens(64), *weights, np.full((6, 4), zero, "f4"), **attributes)


def test_a_large_tied_table_is_read_where_it_lies(monkeypatch):
    monkeypatch.setattr(partial, "_MAX_FOLDED", 100)
    (codes, scales), _, _ = blocks(4, 64, columns=40, block=32)
    operands = [codes, Free(np.array([7, 39])), scales]
    model, feed = model_of("GatherBlockQuantized", operands, block_size=32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([40, 32]), "shape"))
    model.graph.node[0].input[0] = "table"
    model.graph.node.insert(0, onnx.helper.make_node("Reshape", ["x0", "shape"], ["table"]))
    (lookup,) = (x for x in chervil.optimize(chervil.read(model)).nodes if isinstance(x.op, ops.Gather))
    assert lookup.inputs[0].op == Dequantize(4, 32, 8) and not lookup.inputs[0].node.inputs[0].op.array.flags.owndata
    assert_agrees(run(model, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_of_packed_blocks(bits, has_zero):
    indices = Free(np.array([[0, 8, -1], [-9, 3, 3]]), "batch sequence")
    zero = quantized("u1", 9, -(-3 * bits // 8)) if has_zero else None
    agree("GatherBlockQuantized", quantized("u1", 9, 6 * bits), indices, normal(9, 3), zero, bits=bits, block_size=16)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gathered", "blocked"), [(0, 1), (1, 0), (0, 0), (-1, -1)])
@pytest.mark.parametrize("width", [40, 48])
def test_gather_of_four_bit_blocks(width, gathered, blocked, dtype):
    shape = (20, 3) if blocked else (2, width)
    indices = Free(np.array([[0, 19, -1], [-20, 17, 3]], "i4"), "batch sequence")
    attributes = {"gather_axis": gathered, "quantize_axis": blocked, "block_size": 16}
    for zero in (None, quantized(dtype, *shape)):
        agree("GatherBlockQuantized", quantized(dtype, 20, width), indices, normal(*shape), zero, **attributes)


def test_gather_of_blocks_gives_zeros_out_of_range():
    indices = Free(np.array([9, 2, -10]), "n")
    agree("GatherBlockQuantized", quantized("u1", 9, 16), indices, normal(9, 2), block_size=16)


def test_what_is_not_implemented_is_refused():
    weights, _, attributes = blocks(4, 32)
    x = tokens(32)
    for cause, op, operands, options in [
        ("weight_prepacked", "MatMulNBits", [x, *weights], {**attributes, "weight_prepacked": 1}),
        ("'novel'", "Gelu", [x], {"novel": 1}),
        ("input number 1", "QuickGelu", [x, x], {}),
        ("Mish", "FusedGemm", [Free(normal(2, 2)), normal(2, 2)], {"activation": "Mish"}),
        ("com.microsoft.QMoE", "QMoE", [x], {}),
    ]:
        with pytest.raises(chervil.UnsupportedError, match=cause):
            run(*model_of(op, operands, **options))


def test_a_damaged_node_is_named():
    (weights, scales), _, attributes = blocks(4, 32)
    x = tokens(32)
    for operands, options in [
        ([x, weights[:5], scales], attributes),
        ([x, weights, scales[:, :1]], attributes),
        ([x, None, scales], attributes),
        ([tokens(31), weights, scales], attributes),
        ([x, weights, scales], {**attributes, "bits": 3}),
        ([x, weights, scales], {**attributes, "block_size": 0}),
        ([x, weights, scales], {**attributes, "N": 6.0}),
        ([x, weights, scales], {}),
    ]:
        with pytest.raises(chervil.ModelError, match="MatMulNBits"):
            run(*model_of("MatMulNBits", operands, **options))
