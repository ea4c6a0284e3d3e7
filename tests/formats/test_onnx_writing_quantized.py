"""Converted quantised models, as ONNX Runtime runs them with its default optimisations.

Its mixed-sign matmuls saturate only on x86 without VNNI, so the operands' types are checked as well as the results.
"""

import itertools

import numpy as np
import onnx
import onnx.parser
import pytest
from formats.writing_support import checked_onnx, session_for
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import chervil

PAIRS = list(itertools.product(["uint8", "int8"], repeat=2))
QUANTIZE = "q = QuantizeLinear(x, s, z)"
DEQUANTIZE = f"{QUANTIZE} d = DequantizeLinear(q, s, z)"
# The operator, the shapes of the input and the weights, and the weights' axis of output channels.
LAYERS = {
    "matmul": ("MatMul", (6, 32), (32, 8), 1),
    "large matmul": ("MatMul", (2, 512), (512, 160), 1),  # its zero point is not folded into the weights
    "conv": ("Conv", (1, 8, 5, 5), (8, 8, 3, 3), 0),
    "depthwise": ("Conv<group = 8>", (1, 8, 5, 5), (8, 1, 3, 3), 0),
}


def quantized(dtype, shape, seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def middle(dtype, offset=0):
    return np.asarray(128 * (dtype == "uint8") + offset).astype(dtype)


def model_of(shape, body, dtype, **weights):
    sizes = ", ".join(map(str, shape))
    text = f'<ir_version: 10, opset_import: ["": 21]> g(float[{sizes}] x) => (float[] y) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    weights |= {"s": np.float32(1 / 64), "t": np.float32(1 / 4), "z": middle(dtype, 5)}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def converted(model, shape, optimize=chervil.optimize):
    """After checking its result. Scales are powers of two, so there is no rounding to differ in."""
    feed = {"x": np.random.default_rng(1).integers(-120, 120, shape).astype(np.float32) / 64}
    written = checked_onnx(optimize(chervil.read(model)))
    (got,) = session_for(written.SerializeToString(), optimize=True).run(None, feed)
    np.testing.assert_allclose(got, ReferenceEvaluator(model).run(None, feed)[0], rtol=1e-5, atol=1e-4)
    return written


def operand_types(model, *operators):
    graph = onnx.shape_inference.infer_shapes(model).graph
    kinds = {x.name: x.type.tensor_type.elem_type for x in graph.value_info}
    kinds |= {x.name: x.data_type for x in graph.initializer}
    found = (x.input[:2] for x in graph.node if x.op_type in (operators or ("MatMulInteger", "ConvInteger")))
    return [tuple(onnx.helper.tensor_dtype_to_np_dtype(kinds[name]).name for name in names) for names in found]


@pytest.mark.parametrize(("activations", "weights"), PAIRS)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("zero", ["middle", "offset", "per channel"])
def test_a_qdq_layer_has_one_signedness(activations, weights, layer, zero):
    op, shape, weight_shape, axis = LAYERS[layer]
    count = weight_shape[axis]
    scale, point = np.float32(1 / 128), middle(weights, 3 * (zero == "offset"))
    if zero == "per channel":
        scale, point = 2 ** -(np.arange(count, dtype=np.float32) % 3 + 6), quantized(weights, count, 2)
    body = f"{DEQUANTIZE} v = DequantizeLinear<axis = {axis}>(w, ws, wz) y = {op}(d, v)"
    written = converted(
        model_of(shape, body, activations, w=quantized(weights, weight_shape), ws=scale, wz=point), shape
    )
    is_integer_operator = op == "MatMul" or zero != "per channel"  # ONNX Runtime's ConvInteger has one zero point
    assert operand_types(written) == [(activations, activations)] * is_integer_operator


@pytest.mark.parametrize(("activations", "weights"), PAIRS)
@pytest.mark.parametrize("layer", ["matmul", "conv"])
def test_a_qoperator_layer_has_one_signedness(activations, weights, layer):
    op, shape, weight_shape, _ = LAYERS[layer]
    body = f"{QUANTIZE} p = QLinear{op}(q, s, z, w, s, wz, t, zz) y = DequantizeLinear(p, t, zz)"
    given = {"w": quantized(weights, weight_shape), "wz": middle(weights), "zz": middle(activations)}
    written = converted(model_of(shape, body, activations, **given), shape)
    assert operand_types(written) == [(activations, activations)]


@pytest.mark.parametrize("weights", ["uint8", "int8"])
@pytest.mark.parametrize("layer", ["matmul", "conv"])
def test_dynamic_quantization_has_one_signedness(weights, layer):
    op, shape, weight_shape, _ = LAYERS[layer]
    body = f"q, a, b = DynamicQuantizeLinear(x) p = {op}Integer(q, w, b, wz) f = Cast<to = 1>(p) y = Mul(f, a)"
    written = converted(model_of(shape, body, "uint8", w=quantized(weights, weight_shape), wz=middle(weights)), shape)
    assert operand_types(written) == [("uint8", "uint8")]


@pytest.mark.parametrize(("largest", "expected"), [(64, "int8"), (65, "uint8")])
def test_reduced_range_weights_stay_signed(largest, expected):
    body = f"{DEQUANTIZE} v = DequantizeLinear(w, s) y = MatMul(d, v)"
    model = model_of(
        (6, 32), body, "uint8", w=np.where(quantized("int8", (32, 8)) < 0, -largest, largest).astype("int8")
    )
    assert operand_types(converted(model, (6, 32))) == [("uint8", expected)]


@pytest.mark.parametrize(("activations", "weights"), PAIRS)
def test_weights_may_come_first(activations, weights):
    body = f"{DEQUANTIZE} v = DequantizeLinear(w, s, wz) y = MatMul(v, d)"
    model = model_of((32, 6), body, activations, w=quantized(weights, (8, 32)), wz=middle(weights))
    assert operand_types(converted(model, (32, 6))) == [(activations, activations)]


@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize("depth", [32, "n"])
def test_a_matmul_of_two_activations(first, second, depth):
    body = f"{DEQUANTIZE} r = Transpose(x) p = QuantizeLinear(r, s, zz) e = DequantizeLinear(p, s, zz) y = MatMul(d, e)"
    written = converted(model_of((6, depth), body, first, zz=middle(second)), (6, 32))
    assert operand_types(written) == [(first, first)] * (depth == 32)


@pytest.mark.parametrize("weights", ["w = Identity(f)", "w = DequantizeLinear(i, ws)"])
def test_weights_of_more_than_8_bits_are_not_quantized_by_the_consumer(weights):
    _, shape, weight_shape, _ = LAYERS["conv"]
    body = f"{DEQUANTIZE} {weights} c = Conv(d, w) p = QuantizeLinear(c, t, z) y = DequantizeLinear(p, t, z)"
    whole = quantized("int16", weight_shape) // 32
    converted(model_of(shape, body, "uint8", f=whole / np.float32(1024), i=whole, ws=np.float32(1 / 1024)), shape)


@pytest.mark.parametrize("optimize", [chervil.optimize, lambda graph: graph], ids=["optimised", "as read"])
@pytest.mark.parametrize("product", ["MatMul(d, v)", "Gemm<transB = 1>(d, v)", "MatMul(v, d)"])
@pytest.mark.parametrize("axis", [0, 1])
def test_scales_along_either_axis_of_square_weights(optimize, product, axis):
    body = f"{DEQUANTIZE} v = DequantizeLinear<axis = {axis}>(w, ws, wz) y = {product}"
    given = {
        "w": quantized("uint8", (160, 160)),
        "ws": 2 ** -(np.arange(160, dtype="f") % 3 + 6),
        "wz": quantized("uint8", 160),
    }
    converted(model_of((160, 160), body, "uint8", **given), (160, 160), optimize)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_graph_as_it_was_read_keeps_its_pairs_per_channel(dtype):
    _, shape, weight_shape, _ = LAYERS["conv"]
    body = f"{DEQUANTIZE} v = DequantizeLinear<axis = 0>(w, ws, wz) y = Conv(d, v)"
    given = {
        "w": quantized(dtype, weight_shape),
        "ws": 2 ** -np.arange(6, 14, dtype=np.float32),
        "wz": quantized(dtype, 8),
    }
    written = converted(model_of(shape, body, dtype, **given), shape, lambda graph: graph)
    assert [x.op_type for x in written.graph.node] == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear", "Conv"]
    assert operand_types(written, "DequantizeLinear") == [(dtype, "float32")] * 2
