"""DynamicQuantizeLSTM and MatMulBnb4 as ONNX Runtime's quantisers write them, and DequantizePacked."""

import numpy as np
import onnx
import pytest
from formats.contrib_support import Free, assert_agrees, model_of, normal, run
from formats.onnx_support import assert_same, run_onnxruntime
from formats.onnx_support import run as evaluate
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import chervil
from chervil.ir import ops
from chervil.ir.hosted import gguf


def typed(model):
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def quantized_lstm(folder, direction, is_full, outputs=(0, 1, 2), attributes=None, **options):
    sides = 2 if direction == "bidirectional" else 1
    operands = [Free(normal(6, 3, 10), "time batch"), normal(sides, 32, 10) / 2, normal(sides, 32, 8) / 2]
    if is_full:
        states = (Free(normal(sides, 3, 8, seed=seed), "_ batch") for seed in range(2))
        operands += [normal(sides, 64), Free(np.int32([5, 2, 4]), "batch"), *states, normal(sides, 24)]
        operands[0].array[5] *= 9  # a step that no sequence reaches
    model, feed = model_of("LSTM", operands, outputs, "", 17, attributes, hidden_size=8, direction=direction)
    # Weights of 7 bits, since ONNX Runtime's sums saturate on processors without VNNI.
    quantize_dynamic(typed(model), folder / "m.onnx", reduce_range=True, **options)
    model = onnx.load(folder / "m.onnx")
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    return model, feed


@pytest.mark.parametrize(
    ("direction", "is_full", "options"),
    [
        ("forward", False, {}),
        ("reverse", True, {"weight_type": QuantType.QUInt8}),
        ("bidirectional", True, {"per_channel": True}),
        ("forward", True, {"outputs": (1, 2)}),
        (
            "forward",
            False,
            {"attributes": {"clip": 0.7, "input_forget": 1, "activations": ["Sigmoid", "Relu", "Tanh"]}},
        ),
    ],
)
def test_dynamic_quantize_lstm(tmp_path, direction, is_full, options):
    model, feed = quantized_lstm(tmp_path, direction, is_full, **options)
    assert_agrees(run(model, feed), run_onnxruntime(model, feed))


def bnb4(kind, depth, columns, block):
    model, feed = model_of("MatMul", [Free(normal(2, 3, depth), "batch"), normal(depth, columns)], domain="")
    quantizer = MatMulBnb4Quantizer(typed(model), kind, block)
    quantizer.process()
    assert [node.op_type for node in quantizer.model.model.graph.node] == ["MatMulBnb4"]
    return quantizer.model.model, feed


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
@pytest.mark.parametrize("shape", [(64, 6, 16), (37, 5, 32), (24, 7, 64)])
def test_matmul_bnb4(shape, kind):
    model, feed = bnb4(kind, *shape)
    assert_agrees(run(model, feed), run_onnxruntime(model, feed))


def test_matmul_bnb4_untransposed_with_weights_as_inputs():
    """ONNX Runtime's CPU kernel transposes regardless, so it only dequantises the weights here."""
    weights, x = (Free(np.random.default_rng(0).integers(0, 256, 60, "u1")), Free(normal(8))), normal(3, 5)
    attributes = {"K": 24, "N": 5, "block_size": 16, "quant_type": 1, "training_mode": 1}
    (matrix,) = run_onnxruntime(*model_of("MatMulBnb4", [Free(np.eye(24, dtype="f4")), *weights], **attributes))
    assert_agrees(run(*model_of("MatMulBnb4", [Free(x), *weights], **attributes, transB=0)), [x @ matrix.T])


def test_large_bnb4_weights_stay_compact():
    model, feed = bnb4(MatMulBnb4Quantizer.NF4, 256, 128, 64)
    graph = chervil.optimize(chervil.read(model))
    assert sum(x.op.array.nbytes for x in graph.nodes if isinstance(x.op, ops.Constant)) < 1.1 * 256 * 128
    assert_agrees(run(model, feed), run_onnxruntime(model, feed))


def test_matmul_bnb4_on_a_gpu(gpu):
    model, feed = bnb4(MatMulBnb4Quantizer.NF4, 256, 128, 64)
    assert_agrees(list(chervil.compile(model, gpu).run(feed).values()), run_onnxruntime(model, feed))


def packed(kind, data, shape):
    attributes = {"format": f"gguf:{kind}", "shape": shape, "output_dtype": onnx.TensorProto.FLOAT}
    return model_of("DequantizePacked", [data], domain="", opset=29, attributes=attributes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes make NaN scales
@pytest.mark.parametrize("kind", gguf.FORMATS)
def test_dequantize_packed(kind):
    elements, size, _ = gguf.FORMATS[kind]
    for rows in (0, 128):
        data = np.random.default_rng(0).integers(0, 256, rows * 2 * size, "u1")
        for operand in (data, Free(data)):
            model, feed = packed(kind, operand, [rows, 2 * elements])
            assert_same(evaluate(model, feed), ReferenceEvaluator(model).run(None, feed), 0, 0)


def test_packed_bytes_that_do_not_fit():
    data = np.zeros(36, "u1")
    for kind, shape, cause in [
        ("q4_0", [32], "packed bytes"),
        ("q4_0", [4, 16], "whole blocks"),
        ("iq1_s", [256], "iq1_s"),
    ]:
        with pytest.raises((chervil.ModelError, chervil.UnsupportedError), match=cause):
            chervil.compile(packed(kind, data, shape)[0])
