"""Whole networks through `chervil.compile`, in each precision, against ONNX Runtime in float32."""

import re
import warnings

import gpus
import numpy as np
import onnx
import pytest
from formats.onnx_support import assert_same, run_onnxruntime
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from selection import exhaustive
from tensor_cores.support import TURING, pose_as_cuda, stand_in

import chervil
from benchmarks.networks import Builder
from chervil.lower.schedules.gpu.tensor_cores import select_matmul

pytestmark = pytest.mark.gpu


def residual_cnn(gain=2.0):
    net = Builder()
    x = net.Relu(net.conv(net.input("x", ("batch", 3, 11, 9)), 3, 24, 3, 2, gain=gain))
    x = net.Relu(net.Add(net.conv(net.Relu(net.conv(x, 24, 20, 3)), 20, 24), x))
    net.output(
        "y", net.linear(net.Flatten(net.GlobalAveragePool(net.Div(x, (gain / 2) ** 0.5))), 24, 10), ("batch", 10)
    )
    return net.model()


def encoder():
    """It normalises after each sum, as BERT does."""
    net, width = Builder(), 48

    def norm(x):
        return net.LayerNormalization(x, net.normal(width, spread=0.1, mean=1), net.normal(width, spread=0.05))

    def heads(x, perm):
        return net.Transpose(net.Reshape(net.linear(x, width, width), [0, 0, 2, width // 2]), perm=perm)

    x = norm(net.input("x", ("batch", 19, width)))
    weights = net.Softmax(net.Div(net.MatMul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1])), 24**0.5), axis=-1)
    y = net.Transpose(net.MatMul(weights, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = norm(net.Add(net.linear(net.Reshape(y, [0, 0, width]), width, width), x))
    net.output("y", net.Add(net.linear(net.Relu(net.linear(x, width, 72)), 72, width), x), ("batch", 19, width))
    return net.model()


def retyped(model, dtype):
    """With every float in that type."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in (x for x in model.graph.initializer if x.data_type != TensorProto.INT64):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model


def feed_for(model):
    shape = [x.dim_value or 3 for x in model.graph.input[0].type.tensor_type.shape.dim]
    return {"x": np.random.default_rng(0).standard_normal(shape).astype(np.float16).astype(np.float32)}


def layers_and_error(model, dtype=np.float32, reference=None, **options):
    """What each matmul, convolution and attention ran as, and the largest error as a share of the largest result."""
    feed = feed_for(model)
    engine = chervil.compile(retyped(model, dtype), "cuda", strict=True, shapes={"x": feed["x"].shape}, **options)
    got, (wanted,) = engine.run({"x": feed["x"].astype(dtype)})["y"], run_onnxruntime(reference or model, feed)
    names = (x.label.split()[0] for x in engine._model.explain().lowered.plan.launches)
    layers = [x for x in names if x.startswith(("matmul", "conv", "attention"))]
    return layers, np.abs(got.astype(np.float32) - wanted).max() / np.abs(wanted).max()


@pytest.fixture
def ampere():
    if "float32" not in gpus.driver_for("cuda").target.tensor_core_types:
        pytest.skip("this GPU has no TF32")


def attention_and_matmuls(name):
    return [f"matmul_mma_{name}", "attention_mma", *[f"matmul_mma_{name}"] * 3]


@pytest.mark.usefixtures("ampere")
@pytest.mark.parametrize(
    ("network", "precision", "layers", "bound"),
    [
        (encoder, "tf32", attention_and_matmuls("tf32"), 1e-3),
        (encoder, "bf16", attention_and_matmuls("bfloat16"), 1e-2),
        (encoder, "fp16", attention_and_matmuls("float16"), 2e-3),
        (residual_cnn, "fp16", ["conv_mma_tf32", "conv_mma_float16", "conv_mma_float16", "matmul_mma_float16"], 2e-3),
    ],
)
def test_a_precision_chooses_the_instructions(network, precision, layers, bound):
    found, error = layers_and_error(network(), precision=precision)
    assert found == layers and 1e-6 < error < bound


def test_a_float32_model_keeps_its_accuracy():
    gpus.driver_for("cuda")
    layers, error = layers_and_error(encoder())
    assert layers and not any(x.endswith(("tf32", "float16")) for x in layers) and error < 2e-6


def test_a_float16_model_multiplies_in_float16_what_is_proven_to_fit():
    gpus.driver_for("cuda")
    layers, error = layers_and_error(encoder(), np.float16, retyped(retyped(encoder(), np.float16), np.float32))
    assert layers == attention_and_matmuls("float16") and error < 2e-3


@pytest.mark.usefixtures("ampere")
def test_a_float16_model_whose_activations_would_overflow_takes_tf32_unless_told():
    model = retyped(retyped(residual_cnn(gain=4e9), np.float16), np.float32)
    assert np.isfinite([numpy_helper.to_array(x).max() for x in model.graph.initializer]).all()
    layers, error = layers_and_error(model, np.float16)
    assert layers == ["conv_mma_float16", "conv_mma_tf32", "conv_mma_tf32", "matmul_mma_tf32"] and error < 2e-3
    layers, error = layers_and_error(model, np.float16, precision="fp16")
    assert all(x.endswith("mma_float16") for x in layers) and not error < 1


@pytest.mark.usefixtures("ampere")
def test_the_partial_sums_of_a_split_weight_do_not_overflow_float16():
    net = Builder()
    x = net.Relu(net.linear(net.input("x", (4, 32)), 32, 4096))
    w = np.repeat(np.float32([1024, -1024]), 2048)[:, None] * np.ones(16, np.float32)
    net.output("y", net.Div(net.MatMul(x, w), 64.0), (4, 16))
    model = retyped(retyped(net.model(), np.float16), np.float32)
    layers, error = layers_and_error(model, np.float16, precision="fp16", memory_budget=500_000)
    assert len(layers) > 4 and error < 2e-2


def test_int8_multiplies_bytes():
    gpus.driver_for("cuda")
    model = residual_cnn()
    layers, error = layers_and_error(model, precision="int8", calibration=[feed_for(model)])
    assert layers[1:] == ["conv_mma_int8", "conv_mma_int8", "matmul_mma_int8"] and error < 0.03


def test_turing_has_no_tf32_or_bfloat16(monkeypatch):
    pose_as_cuda(stand_in(TURING), monkeypatch)
    for precision in ("tf32", "bf16"):
        with pytest.raises(chervil.UnsupportedError, match=rf"'{precision}' is not for a GPU .*sm_75.* 8\.0 or more"):
            chervil.compile(encoder(), "cuda", precision=precision)


@pytest.mark.usefixtures("ampere")
@pytest.mark.parametrize("seed", [22, *(exhaustive(n) for n in range(32) if n != 22)])
def test_the_standards_node_tests_of_layers_in_tf32(seed, monkeypatch):
    """Their sizes are tiny, so the smallest layer takes tensor cores here. The seed picks a 32nd of them."""
    monkeypatch.setattr(select_matmul, "_MIN_K", 1)
    monkeypatch.setattr(select_matmul, "_MIN_N", 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    wanted = re.compile("matmul|gemm|_conv|qlinearconv|einsum|lstm|gru|rnn|attention(?!.*expanded)")
    on_tensor_cores = 0
    for case in [x for x in cases if wanted.search(x.name)][seed::32]:
        engine = chervil.compile(case.model, "cuda", precision="tf32")
        for inputs, outputs in case.data_sets:
            feed = {x.name: _array(value) for x, value in zip(case.model.graph.input, inputs)}
            for got, result in zip(engine.run(feed).values(), map(_array, outputs), strict=True):
                scale = np.abs(np.nan_to_num(result.astype(np.float64), posinf=0, neginf=0)).max(initial=0)
                share = {"bfloat16": 2e-2}.get(result.dtype.name, 3e-3) * (result.dtype.kind not in "iu")
                assert_same([got], [result], share, share * scale)
            on_tensor_cores += any("mma" in x.label for x in engine._model.explain(feed).lowered.plan.launches)
    assert on_tensor_cores


def _array(x):
    return numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)
