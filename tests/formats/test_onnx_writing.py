"""The form of the ONNX that is written: its operators, its names and its files."""

import numpy as np
import onnx
import pytest
from formats.writing_support import checked_onnx, on_onnx_runtime, session_for
from graph_text import graph_of
from random_graphs import assert_close, random_inputs
from runtime.models import dense, model, node, random

import chervil
from chervil.formats.onnx.writing import model as writer
from chervil.ir import build
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph

IMAGE = ["n", 4, 6, 6]
CODES = np.random.default_rng(0).integers(-128, 128, (256, 512)).astype(np.int8)


def chain(*steps):
    """Each step is an operator, its further inputs and its attributes."""
    names = ["x", *(f"t{i}" for i in range(len(steps) - 1)), "y"]
    return [node(op, [a, *more], [b], **given) for (op, more, given), a, b in zip(steps, names, names[1:])]


IDIOMS = {
    "Conv Relu MaxPool AveragePool": (
        chain(
            ("Conv", ["w", "b"], {"pads": [1, 0, 1, 2]}),
            ("BatchNormalization", ["b", "b", "b", "v"], {}),
            ("Relu", [], {}),
            ("MaxPool", [], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
            ("AveragePool", [], {"kernel_shape": [3, 3], "strides": [2, 2]}),
        ),
        IMAGE,
        {"w": random(5, 4, 3, 3), "b": random(5), "v": np.ones(5, "f")},
    ),
    "Clip ReduceMean Reshape Gemm Softmax": (
        chain(
            ("Clip", ["low", "high"], {}),
            ("GlobalAveragePool", [], {}),
            ("Flatten", [], {}),
            ("Gemm", ["w", "b"], {"transB": 1}),
            ("Softmax", [], {}),
        ),
        IMAGE,
        {"low": np.float32(0), "high": np.float32(1), "w": random(5, 4), "b": random(5)},
    ),
    "LayerNormalization": (
        chain(("LayerNormalization", ["g", "b"], {})),
        IMAGE,
        {"g": random(6), "b": random(6, seed=1)},
    ),
    "DequantizeLinear MatMul": (
        [node("DequantizeLinear", ["w", "s", "z"], ["real"]), node("MatMul", ["x", "real"], ["y"])],
        ["n", 256],
        {"w": CODES, "s": np.abs(random(512)), "z": CODES[0]},
    ),
    "QuantizeLinear MatMulInteger Cast": (
        [
            *chain(("QuantizeLinear", ["s", "z"], {}), ("MatMulInteger", ["w", "z"], {}), ("Cast", [], {"to": 1})),
        ],
        ["n", 256],
        {"w": CODES, "s": np.float32(0.3), "z": np.int8(3)},
    ),
}


@pytest.mark.parametrize("expected", IDIOMS)
def test_usual_layers_are_their_usual_operators(expected):
    nodes, shape, weights = IDIOMS[expected]
    original = model(nodes, {"x": shape}, {"y": None}, **weights)
    written = checked_onnx(chervil.optimize(chervil.read(original)))
    assert " ".join(x.op_type for x in written.graph.node) == expected
    assert [(x.domain, x.version) for x in written.opset_import] == [("", 18)]
    assert written.ByteSize() < original.ByteSize() + 1000
    feed = {"x": random(3, *shape[1:])}
    assert_close(*(session_for(x.SerializeToString()).run(None, feed) for x in (written, original)), 1e-5)


def test_channels_last_layers_are_transposed_only_at_the_ends():
    window = "window=window(strides=(1, 1), dilations=(1, 1), pads=((1, 1), (1, 1))), channels_last=true"
    body = f"""%a = max(add(conv(%x, f[3, 3, 3, 3]@0, {window}), f[1, 1, 1, 3]{{1, 2, 3}}), #0)
        conv(%a, f[3, 3, 3, 3]@0, {window})"""
    graph = graph_of("%x: f[n, 5, 4, 3]", body, [random(3, 3, 3, 3)])
    assert [x.op_type for x in checked_onnx(graph).graph.node] == ["Transpose", "Conv", "Relu", "Conv", "Transpose"]
    inputs = random_inputs(graph, {"n": 2})
    assert_close(on_onnx_runtime(graph)(inputs), evaluate(graph, inputs))


def test_ports_keep_their_names_and_sizes():
    written = checked_onnx(
        chervil.read(model(chain(("Concat", ["x"], {"axis": 0})), {"x": ["rows é", 3]}, {"y": None}))
    )
    ports = [*written.graph.input, *written.graph.output]
    sizes = [[size.dim_param or size.dim_value for size in x.type.tensor_type.shape.dim] for x in ports]
    assert dict(zip((x.name for x in ports), sizes)) == {"x": ["rows é", 3], "y": ["2*rows é", 3]}


def test_outputs_may_be_inputs_constants_or_each_other():
    x = build.parameter("constant", "float32", [2])
    y = build.add(x, 1)
    graph = Graph((x,), (y, y, x, x, build.constant([7]), y), ("Add", "again", "constant", "same", "seven", "Add"))
    assert [port.name for port in checked_onnx(graph).graph.output] == list(graph.output_names)
    assert_close(on_onnx_runtime(graph)([np.float32([1, 2])]), evaluate(graph, [np.float32([1, 2])]))
    with pytest.warns(UserWarning, match="the output 'constant' is 'constant_1' in ONNX"):
        assert on_onnx_runtime(Graph((x,), (y,), ("constant",)))([np.float32([1, 2])])[0].tolist() == [2, 3]


def test_weights_that_protobuf_cannot_hold_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_FILE", 50_000)
    feed = {"x": random(2, 128)}
    for seed in (0, 1):
        chervil.write(chervil.read(dense(seed)), tmp_path / f"{seed}.onnx")
    assert sorted(x.suffix for x in tmp_path.iterdir()) == [".data", ".data", ".onnx", ".onnx"]
    for seed in (0, 1):
        path, expected = tmp_path / f"{seed}.onnx", session_for(dense(seed).SerializeToString()).run(None, feed)
        onnx.checker.check_model(path, full_check=True)
        assert path.stat().st_size < 2000
        assert_close(session_for(path).run(None, feed), expected)
        assert_close(list(chervil.compile(path).run(feed).values()), expected)


def test_two_random_draws_stay_two():
    nodes = [*(node("RandomUniformLike", ["x"], [name]) for name in "ab"), node("Sub", ["a", "b"], ["y"])]
    (y,) = on_onnx_runtime(chervil.read(model(nodes, {"x": ["n"]}, {"y": None})))([random(200)])
    assert np.abs(y).max() <= 1 and y.std() > 0.2
