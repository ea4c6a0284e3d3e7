"""Opsets 1 to 6, the former experimental operators, and the onnx package's tests of whole models."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from formats.contrib_support import normal
from formats.onnx_support import assert_same, run, run_onnxruntime, single_node

import chervil
from chervil.errors import ModelError
from chervil.formats.onnx import operators, registry  # noqa: F401 (fills the registry)

X = normal(2, 3, 4, 4)


@pytest.fixture
def model_tests(tmp_path, lacking):
    """Each test's folder. They come from an older wheel, since later ones lack the tests from PyTorch."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=onnx", "onnx==1.20.1"]
    if (done := subprocess.run([*command, "--dest", tmp_path], capture_output=True, text=True)).returncode:
        lacking(f"onnx 1.20.1 cannot be downloaded: {done.stderr[-300:]}")
    kinds = tuple(f"onnx/backend/test/data/{kind}/" for kind in ("pytorch-converted", "pytorch-operator", "simple"))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path, [name for name in wheel.namelist() if name.startswith(kinds)])
    return sorted(path.parent for path in tmp_path.glob("**/model.onnx"))


def tensors(folder, kind):
    paths = sorted(folder.glob(f"test_data_set_0/{kind}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def test_the_model_tests_of_the_onnx_package(model_tests):
    refused, wrong = [], []
    for folder in model_tests:
        try:
            engine = chervil.compile(folder / "model.onnx", threads=1)
            outputs = engine.run(dict(zip((x.name for x in engine.inputs), tensors(folder, "input"))))
            assert_same(list(outputs.values()), tensors(folder, "output"), 1e-3, 1e-6)
        except chervil.UnsupportedError:
            refused.append(folder.name)
        except Exception as error:
            wrong.append(f"{folder.name}: {error!r:.300}")
    assert (len(model_tests), wrong, refused) == (140, [], ["test_gradient_of_add", "test_gradient_of_add_and_mul"])


def test_every_version_of_every_operator_is_read():
    schemas = onnx.defs.get_all_schemas_with_history()
    schemas = [x for x in schemas if not x.domain and x.since_version <= registry.NEWEST_OPSET]
    assert sum(x.since_version < 7 for x in schemas) > 100
    assert [x.name for x in schemas if isinstance(registry.find(x.name, x.since_version), str)] == []


def old(op, opset, *operands, outputs=1, **attributes):
    """The results with fixed sizes, which must be those with symbolic ones."""
    model, feed = single_node(op, opset, operands, outputs, attributes)
    assert_same(run(model, feed, symbolic=True), results := run(model, feed))
    return results


def current(op, opset, *operands, outputs=1, **attributes):
    return run_onnxruntime(*single_node(op, opset, operands, outputs, attributes))


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Pow", "Less", "Greater", "Equal", "And", "Or", "Xor"])
def test_broadcasting_from_an_axis(op):
    def operand(*shape):
        x = normal(*shape)
        return x > 0 if op in ("And", "Or", "Xor") else x.astype("i4") if op == "Equal" else abs(x)

    x = operand(4, 4, 4, 4)  # equal sizes, so that lining up the wrong axes would go unnoticed by shape
    for shape, axis, lined_up in [
        ((4,), {"axis": 0}, (4, 1, 1, 1)),
        ((4, 4), {"axis": 1}, (4, 4, 1)),
        ((4, 1), {"axis": 1}, (4, 1, 1)),
        ((4,), {"axis": -3}, (4, 1, 1)),
        ((4, 4), {}, (4, 4)),
        ((), {"axis": 2}, ()),
    ]:
        for opset in (1, 6):
            y = np.asarray(operand(*shape))
            assert_same(old(op, opset, x, y, broadcast=1, **axis), current(op, 13, x, y.reshape(lined_up)))


def test_an_operand_that_does_not_fit_from_its_axis():
    with pytest.raises(ModelError, match="from axis 3"):
        old("Add", 6, X, normal(4, 4), broadcast=1, axis=3)


IN_PLACE = "Abs Ceil Elu Exp Floor HardSigmoid LeakyRelu Log Max Mean Min Neg Reciprocal Relu Selu Sigmoid Sqrt Sum"


@pytest.mark.parametrize("op", IN_PLACE.split())
def test_consumed_inputs(op):
    x = abs(X) if op in ("Log", "Sqrt") else X
    assert_same(old(op, 1, x, consumed_inputs=[0]), current(op, 13, x))


def test_attributes_that_became_inputs_or_changed():
    assert_same(old("Reshape", 1, X, shape=[0, -1, 2]), [X.reshape(2, -1, 2)])
    assert_same(old("Cast", 1, X * 9, to="INT32"), [(X * 9).astype("i4")])
    assert_same(old("Concat", 1, X, -X), [np.concatenate([X, -X], 1)])
    assert_same(old("Clip", 1, X, min=0.5), [np.maximum(X, 0.5)])
    assert_same(old("Clip", 1, X, max=0.5), [np.minimum(X, 0.5)])
    assert_same(old("Tile", 1, X, [3.0], [1.0]), [np.tile(X, (1, 3, 1, 1))])
    assert_same(old("Split", 1, X, outputs=2), np.split(X, 2))
    assert_same(old("Split", 1, X, [1.0, 2.0], outputs=2, axis=1), np.split(X, [1], 1))
    assert_same(old("Split", 1, X, outputs=2, axis=2, split=[3, 1]), np.split(X, [3], 2))
    pads, pairs = [0, 0, 1, 2, 0, 1, 3, 0], [(0, 0), (0, 1), (1, 3), (2, 0)]
    assert_same(old("Pad", 1, X, paddings=pads, value=2.0), [np.pad(X, pairs, constant_values=2)])
    assert_same(old("Pad", 1, X, paddings=pads, mode="edge"), [np.pad(X, pairs, "edge")])
    for mode, now in [("nearest", "nearest"), ("bilinear", "linear")]:
        expected = current("Upsample", 7, X, scales=[1, 1, 2, 1.5], mode=now)
        assert_same(old("Upsample", 1, X, height_scale=2.0, width_scale=1.5, mode=mode), expected)
    lengths = (abs(X) ** 1.5).sum((2, 3), keepdims=True) ** (1 / 1.5)
    assert_same(old("GlobalLpPool", 1, X, p=1.5), [lengths])
    assert_same(old("LpPool", 1, X, p=1.5, kernel_shape=[4, 4]), [lengths])
    with pytest.raises(ModelError, match="'REAL', which is not an element type"):
        old("Cast", 1, X, to="REAL")


def test_layers():
    x, vectors = normal(2, 4, 4, 4), [abs(normal(4, seed=seed)) for seed in range(4)]
    assert_same(old("PRelu", 6, x, vectors[0]), current("PRelu", 16, x, vectors[0].reshape(4, 1, 1)))
    assert_same(old("PRelu", 1, x, [0.5]), current("PRelu", 16, x, [0.5]))
    expected = current("BatchNormalization", 15, x, *vectors)
    assert_same(old("BatchNormalization", 1, x, *vectors, is_test=1, consumed_inputs=[0, 0, 0, 1, 1]), expected)
    assert_same(old("BatchNormalization", 6, x, *vectors, is_test=1, spatial=0), expected)
    assert_same(old("BatchNormalization", 6, x, *vectors, outputs=3, is_test=1), [*expected, *vectors[2:]])
    maps = [abs(normal(4, 4, 4, seed=seed)) for seed in range(4)]
    expected = current("BatchNormalization", 7, x, *maps, spatial=0)
    assert_same(old("BatchNormalization", 6, x, *maps, is_test=1, spatial=0), expected)
    expected = current("InstanceNormalization", 7, x, *vectors[:2])
    assert_same(old("InstanceNormalization", 1, x, *vectors[:2], consumed_inputs=[0]), expected)
    assert_same(old("Dropout", 1, x, is_test=1, ratio=0.3), [x])
    a, b = normal(4, 3), normal(4, 3, seed=1)
    assert_same(old("Gemm", 6, a, b, vectors[0], broadcast=1, transB=1), [a @ b.T + vectors[0]])
    assert_same(
        old("AveragePool", 1, x, **(pool := {"kernel_shape": [3, 3], "pads": [1] * 4})),
        current("AveragePool", 7, x, **pool),
    )
    for op, opset, gates in [("RNN", 1, 1), ("GRU", 1, 3), ("GRU", 3, 3), ("LSTM", 1, 4)]:
        operands = normal(3, 2, 5), normal(1, gates * 2, 5), normal(1, gates * 2, 2)
        expected = current(op, 7, *operands, outputs=2, hidden_size=2)
        assert_same(old(op, opset, *operands, outputs=2, hidden_size=2, output_sequence=1), expected)


def test_a_file_from_before_opsets_and_attribute_kinds():
    model, feed = single_node("Reshape", 1, [X], attributes={"shape": [6, 16]})
    model.ir_version = 1
    model.ClearField("opset_import")
    model.graph.node[0].attribute[0].ClearField("type")
    assert_same(run(model, feed), [X.reshape(6, 16)])


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Affine", {"alpha": 2.0, "beta": -1.0}),
        ("Scale", {"scale": 0.3}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.3}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 70.0}),
        ("ThresholdedRelu", {}),
        ("Crop", {"border": [1, 0, 0, 2]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [1, 3]}),
        *[
            ("MeanVarianceNormalization", {"across_channels": a, "normalize_variance": b})
            for a in (0, 1)
            for b in (0, 1)
        ],
    ],
)
def test_experimental_operators(op, attributes):
    assert_same(old(op, 8, X, **attributes), current(op, 8, X, **attributes))


def test_dynamic_slice():
    for bounds in [([1, -3], [9, -1], [3, 1]), ([1], [2])]:
        operands = X, *map(np.array, bounds)
        assert_same(old("DynamicSlice", 9, *operands), current("DynamicSlice", 9, *operands))


@pytest.mark.parametrize(
    "attributes", [{"border": [3, 0, 3, 0]}, {"border": [2] * 4, "scale": [3, 3]}, {"border": [1]}]
)
def test_a_crop_outside_the_image(attributes):
    with pytest.raises(ModelError, match="Crop"):
        chervil.compile(single_node("Crop", 8, [X], attributes=attributes)[0])
