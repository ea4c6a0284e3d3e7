"""Small graphs on each back end, against the evaluator."""

import random
import re

import numpy as np
import onnx
import pytest
from deploy.web.exported import every_backend, files_of, results, run, run_onnx, tensors
from formats.onnx_support import single_node
from gpu import samples
from kernel_harness import assert_close, graph_of, inputs_for, noise, weights
from lower.test_random import dealt_out, random_convolution
from random_graphs import DTYPES, SIZES, random_graph
from random_graphs import assert_close as assert_all_close
from selection import exhaustive

import chervil
from chervil.ir import build, control, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Node, originating

N = Symbol("n")


def check(page, graph, backend, inputs, tolerance=5e-5):
    for arrays, answer in zip(inputs, results(page, graph, backend, inputs), strict=True):
        assert not isinstance(answer, str), answer
        for got, wanted in zip(answer, evaluate(graph, arrays), strict=True):
            assert_close(got, wanted, tolerance)


@pytest.mark.parametrize(("seed", "backend"), dealt_out(("wasm", "webgl", "plain", "webgpu", "webgl"), 10))
def test_random_graphs(page, seed, backend):
    on_gpu = backend.startswith("web")
    case = random_graph(seed, symbolic=seed % 3 > 0, element_types=[x for x in DTYPES if x != "float64" or not on_gpu])
    inputs = [case.inputs(sizes, special=number == 4 and seed % 2 == 0) for number, sizes in enumerate(SIZES)]
    for arrays, answer in zip(inputs, results(page, case.graph, backend, inputs), strict=True):
        assert not isinstance(answer, str), answer
        assert_all_close(answer, evaluate(case.graph, arrays))


@pytest.mark.parametrize(("seed", "backend"), dealt_out(("wasm", "webgl"), 4))
def test_random_convolutions(page, seed, backend):
    convolve, shape, dtype, sizes = random_convolution(random.Random(seed), symbolic=seed % 3)
    graph = graph_of(convolve, shape, dtype=dtype)
    check(page, graph, backend, [inputs_for(graph, sizes)])


# WebGPU's kernels are those that the device "webgpu" is tested with, and SwiftShader is slow to compile them.
@pytest.mark.parametrize("backend", ["wasm", "webgl", exhaustive("plain"), exhaustive("webgpu")])
@pytest.mark.parametrize("name", samples.SAMPLES)
def test_every_schedule(page, name, backend):
    check(page, samples.SAMPLES[name][0], backend, samples.feeds(name))


@every_backend
@pytest.mark.parametrize(("mode", "saturate", "bits"), [("up", 1, [0, 1, 128]), ("nearest", 0, [255, 1, 127])])
def test_a_cast_of_zero_to_a_power_of_two(page, backend, mode, saturate, bits):
    """The type's smallest value is subnormal in float32, and SwiftShader's arithmetic takes such numbers for 0."""
    attributes = {"to": onnx.TensorProto.FLOAT8E8M0, "round_mode": mode, "saturate": saturate}
    (y,) = run_onnx(page, backend, *single_node("Cast", 24, [np.float32([0, 2.0**-126, 1.25])], 1, attributes))
    assert y.view("u1").tolist() == bits


@pytest.mark.parametrize("backend", ["wasm", "plain"])
def test_nan_survives_a_clamp(page, backend):
    graph = graph_of(lambda x: (build.elementwise("erf", x), build.minimum(build.maximum(x, 0), 6)), (8,))
    check(page, graph, backend, [[np.float32([np.nan, -np.inf, np.inf, 0.5] * 2)]])


@pytest.mark.parametrize("backend", ["wasm", "webgl"])
def test_random_numbers(page, backend):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[n] x) => (float[n] a, float[n] b) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(x)  b = RandomUniformLike(x) }""")
    files, feed = files_of(chervil.read(model), backend), tensors({"x": np.zeros(20_000, np.float32)})
    (first, second), (again,) = run(page, files, backend, [feed, feed]), run(page, files, backend, [feed])
    a, b = first["a"], first["b"]
    np.testing.assert_allclose([a.mean(), a.std(), np.mean(abs(a - 3) < 2)], [3, 2, 0.683], 0.02)
    np.testing.assert_allclose([b.mean(), b.std()], [0.5, 12**-0.5], 0.05)
    assert 0 <= b.min() <= b.max() < 1 and abs(np.corrcoef(a, second["a"])[0, 1]) < 0.03
    assert (again["a"] == a).all() and (again["b"] != b).any()


def test_float64_has_the_c_library(page):
    def functions(x, y):
        unary = (build.elementwise(name, x) for name in ops.FLOAT_FUNCTIONS)
        return *unary, build.elementwise("pow", x, y), build.elementwise("rem", x, y)

    x = np.array([0, 1, -1, 1, 0.3, -0.7, 2.5, -4.2, 5.9, 30, np.inf, np.nan])
    y = np.array([0, np.nan, np.inf, 3, -2, 2, 0.5, 3, -1, 7, -1, 0])
    graph = graph_of(functions, (N,), (N,), dtype=np.float64)
    with np.errstate(all="ignore"):
        for got, wanted in zip(*results(page, graph, "wasm", [[x, y]]), evaluate(graph, [x, y]), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-13, atol=1e-14)


@every_backend
def test_an_index_out_of_range_fails_only_its_run(page, backend):
    def look_up(i):
        with originating("first"):
            found = build.gather(build.constant([3, 0, 9, 1]), [i])
        with originating("second"):
            return build.gather(weights(5, 4), [found])

    graph = graph_of(look_up, (N,), dtype=np.int64)
    indices = [[0, 1, -(2**40)], [0] * 9000 + [4], [-1, 2], [-1, 0]]
    *errors, (last,) = results(page, graph, backend, [[np.array(x)] for x in indices])
    assert errors == [
        f"InputError: node '{node}': index {index} is out of range for an axis of size {size}"
        for node, index, size in (("first", -(2**40), 4), ("first", 4, 4), ("second", 9, 5))
    ]
    np.testing.assert_array_equal(last, evaluate(graph, [np.array(indices[-1])])[0])


def counting(width, dtype):
    """Adds 1 to `x` so many times as `trips` says, and stacks the sums."""
    x, trips = build.parameter("x", dtype, (width,)), build.parameter("trips", np.int64, ())
    carried, left = build.parameter("", dtype, (width,)), build.parameter("", np.int64, ())
    outputs = (
        build.less(build.constant(1), left),
        build.add(carried, 1),
        build.sub(left, 1),
        build.add(carried, carried),
    )
    op = control.Loop(Graph((carried, left), outputs), 2, Symbol("trips"))
    loop = Node(op, [build.less(build.constant(0), trips), x, trips])
    return Graph((x, trips), (loop.outputs[0], loop.outputs[2]), effects=(loop,))


@every_backend
@pytest.mark.parametrize(("width", "dtype"), [(3, np.int8), (9001, np.float32)])
def test_a_loop_stacks_rows_across_words_and_texture_rows(page, backend, width, dtype):
    check(page, counting(width, dtype), backend, [[noise((width,), dtype), np.array(trips)] for trips in (7, 0, 2)])


@every_backend
def test_a_signal_ends_a_loop(page, backend):
    script = """async (folder, backend) => {
      const model = await (await import(folder + "model.js")).load({ backend });
      const run = (trips, options) => model.run({ x: { data: [0] }, trips: { data: [trips] } }, options);
      const ended = await run(1e12, { signal: AbortSignal.timeout(100) }).catch((error) => error.name);
      const { output0 } = await run(3);
      await model.dispose();
      return [ended, output0.data[0]];
    }"""
    assert page.call(script, page.serve(files_of(counting(1, np.float32), backend)), backend) == ["TimeoutError", 3]


def test_a_failed_check_names_the_node_and_the_inputs(page):
    def matmul(x, y):
        with originating("matmul"):
            return build.matmul(x, y)

    files = files_of(graph_of(matmul, (2, N), (Symbol("m"), 4)), "wasm")
    (error,) = run(page, files, "wasm", [tensors({"x0": noise((2, 3)), "x1": noise((5, 4))})])
    assert re.fullmatch(
        r"InputError: node 'matmul': the inner sizes .* 3 and 5 \(.*'x0' \[2, 3\], 'x1' \[5, 4\]\)", error
    )
