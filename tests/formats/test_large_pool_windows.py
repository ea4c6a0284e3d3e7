"""Pool windows that are larger than their input, against ONNX Runtime."""

import random

import numpy as np
import onnx
import pytest
from formats.contrib_support import Free, model_of, normal
from formats.onnx_support import assert_same, run, run_onnxruntime, single_node
from onnx.reference import ReferenceEvaluator

import chervil
from chervil.errors import InputError, ModelError
from chervil.ir import build, dims, ops
from chervil.ir.dims import Symbol
from chervil.lower.select import im2col

KINDS = [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {})]


def random_pool(rng):
    (op, attributes), opset, rank = rng.choice(KINDS), rng.choice([11, 19]), rng.choice([1, 2, 2, 3])
    taps = [rng.choice([2, 3, 4, 6, 9, 20]) for _ in range(rank)]
    attributes = {**attributes, "kernel_shape": taps, "strides": [rng.choice([1, 2, 3, n, n]) for n in taps]}
    if rng.random() < 0.5:
        attributes["pads"] = [rng.randrange(n) for n in taps * 2]
    if (opset == 19 or op == "MaxPool") and rng.random() < 0.4:
        attributes["dilations"] = [rng.choice([1, 2, 5]) for _ in taps]
    if opset == 19 or op != "LpPool":
        attributes["ceil_mode"] = rng.randrange(2)
    if attributes.get("count_include_pad") and "dilations" in attributes:
        attributes["ceil_mode"] = 0  # there the standard and ONNX Runtime differ; see the test below
    return single_node(op, opset, [normal(2, 2, *(rng.randint(1, 7) for _ in taps))], attributes=attributes)


def test_random_windows():
    rng, empty, filled = random.Random(0), 0, 0
    for turn in range(240):
        model, feed = random_pool(rng)
        try:
            expected = run_onnxruntime(model, feed)
        except Exception:  # a negative number of positions
            with pytest.raises((ModelError, InputError), match="window"):
                run(model, feed)
            continue
        assert_same(run(model, feed, symbolic=turn % 2), expected)
        empty, filled = empty + (not expected[0].size), filled + bool(expected[0].size)
    assert empty > 10 and filled > 100


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_dilated_window_counts_its_overhang_only_if_it_fits(symbolic):
    attributes = {"kernel_shape": [3], "strides": [2], "dilations": [2], "ceil_mode": 1, "count_include_pad": 1}
    model, feed = single_node("AveragePool", 19, [normal(1, 2, 8)], 1, attributes)
    assert_same(run(model, feed, symbolic), ReferenceEvaluator(model).run(None, feed))
    model, feed = single_node("AveragePool", 19, [normal(1, 2, 4)], 1, attributes)
    assert_same(run(model, feed, symbolic), run_onnxruntime(model, feed))


def assert_serves_all_sizes(device, op, attributes, is_dynamic=True):
    model, _ = single_node(op, 19, [normal(1, 3, 7, 5)], 1, attributes)
    for axis in (2, 3) if is_dynamic else ():
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    engine = chervil.compile(model, device)
    for sizes in [(7, 5), (40, 37), (1, 21)] if is_dynamic else [(7, 5)]:
        feed = {"x0": normal(1, 3, *sizes)}
        assert_same(list(engine.run(feed).values()), run_onnxruntime(model, feed))


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("op", "attributes"), KINDS)
def test_compiled(op, attributes, is_dynamic):
    assert_serves_all_sizes("cpu", op, {**attributes, "kernel_shape": [18, 20], "strides": [16, 20]}, is_dynamic)


def test_a_small_window_on_a_tiny_input():
    assert_serves_all_sizes("cpu", "MaxPool", {"kernel_shape": [2, 2], "strides": [2, 1]})
    assert_serves_all_sizes("cpu", "MaxPool", {"kernel_shape": [2, 2], "strides": [1, 2]})


def test_a_size_from_data():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 19]>
        g (float[1, 2, 9] x, bool[9] kept) => (float[1, 2, ?] y) {
            rest = Compress<axis = 2>(x, kept)
            y = AveragePool<kernel_shape = [5], strides = [3]>(rest)
        }""")
    engine = chervil.compile(model, threads=1)
    for count in (9, 3, 1):
        feed = {"x": normal(1, 2, 9), "kept": np.arange(9) < count}
        assert_same(list(engine.run(feed).values()), run_onnxruntime(model, feed))


@pytest.mark.parametrize("sizes", [[1, 3, 7, 7], ["n", 3, "h", "w"]])
@pytest.mark.parametrize(("op", "attributes"), KINDS[:3])
def test_converted(tmp_path, op, attributes, sizes):
    attributes = {**attributes, "kernel_shape": [40, 40], "strides": [40, 40], "ceil_mode": 1}
    model, feed = model_of(op, [Free(normal(1, 3, 7, 7))], domain="", attributes=attributes)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, sizes))
    chervil.write(chervil.optimize(chervil.read(model)), tmp_path / "m.onnx")
    assert_same(run_onnxruntime(onnx.load(tmp_path / "m.onnx"), feed), run_onnxruntime(model, feed))


def test_on_a_gpu(gpu):
    attributes = {"kernel_shape": [33, 20], "strides": [2, 20], "pads": [16, 0, 16, 0], "ceil_mode": 1}
    assert_serves_all_sizes(gpu, "AveragePool", attributes)


def test_indices():
    attributes = {"kernel_shape": [1280, 1280], "strides": [1280, 1280]}
    model, feed = single_node("MaxPool", 19, [normal(2, 3, 7, 5)], 2, attributes)
    assert_same(run(model, feed, symbolic=True), run_onnxruntime(model, feed))


@pytest.mark.parametrize("size", [7, Symbol("size", 1)])
def test_a_kernel_reads_no_more_taps_than_the_input_has(size):
    pool = ops.Pool("add", (1280,), ops.Window((1280,), (1,), ((0, 1279),)))
    x = build.parameter("x", "f4", [size])
    (reduced,) = im2col.pooled(pool, x, build.apply(pool, x).shape).node.inputs
    assert [dims.evaluate(n, {size: 7}) for n in reduced.node.inputs[0].shape] == [1, 7]
