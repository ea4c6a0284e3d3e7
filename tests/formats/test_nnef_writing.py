"""What Chervil writes as NNEF gives the same answers in Khronos's interpreter and in tract."""

import nnef
import numpy as np
import pytest
from formats.nnef_support import in_khronos, in_tract, operations, written
from graph_text import graph_of
from random_graphs import FOCUS, assert_close, random_graph, random_inputs
from selection import seeds

from chervil import UnsupportedError
from chervil.formats.nnef.writing import obstacle, write
from chervil.ir import build, ops
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph


def agrees(folder, graph, inputs=None, run=in_khronos, tolerance=2e-5):
    inputs = random_inputs(graph, {}) if inputs is None else inputs
    expected = evaluate(graph, inputs)
    actual = run(written(folder, graph), inputs)
    assert_close([got.astype(wanted.dtype) for got, wanted in zip(actual, expected, strict=True)], expected, tolerance)


def is_written(graph):
    try:
        return bool(write(graph))
    except UnsupportedError:
        return False


@pytest.mark.parametrize("focus", ["all", "views", "images", "quantized"])
@pytest.mark.parametrize("seed", seeds(1))
def test_random_graphs(tmp_path, focus, seed):
    checked = 0
    for number in range(15 * seed, 15 * seed + 15):
        types = ("float32", "float32", "float32", "int32", "int8", "uint8", "bool")
        case = random_graph(number, **FOCUS[focus], symbolic=False, regions=False, element_types=types)
        inputs = case.inputs({})
        nodes = tuple(node.output for node in case.graph.nodes if node.types)
        # NNEF's min and max do not pass a NaN on.
        arrays = evaluate(Graph(case.graph.inputs, nodes), inputs)
        if any(np.isnan(x).any() for x in arrays if x.dtype == np.float32):
            continue
        if outputs := tuple(x for x in case.graph.outputs if is_written(Graph(case.graph.inputs, (x,)))):
            agrees(tmp_path / str(number), Graph(case.graph.inputs, outputs), inputs, tolerance=2e-4)
            checked += len(outputs)
    assert checked > 15


@pytest.mark.parametrize("function", ["erf", "gelu", "gelu_tanh", "log1p", "round"])
def test_functions_that_nnef_lacks_or_defines_otherwise(tmp_path, function):
    x = np.concatenate([np.arange(-512, 512) / 64, [1e-6, -1e-20, 8388609, 0.49999997, np.inf, np.nan]]).astype("f")
    graph = graph_of(f"%x: f[{x.size}]", f"{function}(%x)")
    (actual,), (expected,) = in_khronos(written(tmp_path, graph), [x]), evaluate(graph, [x])
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=5e-7 * function.startswith("gelu"))


def channels_last_network():
    generator = np.random.default_rng(0)

    def weights(*shape):
        return build.constant(generator.standard_normal(shape) / 3, np.float32)

    def layer(x, outputs, taps, groups=1):
        window = ops.Window((1, 1), (1, 1), ((taps // 2,) * 2,) * 2)
        y = build.apply(ops.Conv(window, groups, True), x, weights(outputs, x.shape[-1] // groups, taps, taps))
        return build.minimum(build.maximum(build.add(y, weights(outputs)), 0), 6)

    image = build.parameter("image", np.float32, (2, 9, 7, 3))
    x = layer(image, 4, 3)
    x = build.add(x, layer(build.pad(build.slice_axis(x, 1, 1, 8), [(0, 0), (1, 0), (0, 0), (0, 0)]), 4, 3, groups=4))
    x = build.apply(
        ops.Pool("max", (1, 2, 2, 1), ops.Window((1, 2, 2, 1), (1,) * 4, ((0, 0), (0, 1)) + ((0, 0),) * 2)), x
    )
    x = build.mul(x, layer(build.mean(x, [1, 2]), 4, 1))
    x = build.mean(layer(build.concat([x, build.exp(x)], 3), 5, 1), [1, 2])
    return Graph((image,), (build.matmul(build.reshape(x, (2, 5)), weights(5, 3)),))


@pytest.mark.parametrize("run", [in_khronos, in_tract])
def test_a_channels_last_network_is_transposed_once(tmp_path, run):
    agrees(tmp_path, channels_last_network(), run=run)
    assert operations(tmp_path).count("transpose") == 1
    assert operations(tmp_path).count("add") == 1  # the biases are the convolutions' own


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("%x: f[2, 3, 2, 4, 2, 3]", "transpose(%x, perm=(3, 0, 5, 1, 4, 2))"),
        ("%x: f[2, 3, 1, 4, 2, 3]", "broadcast(%x, shape=(2, 3, 2, 4, 2, 3))"),
        (
            "%x: f[2, 3, 1, 4, 2, 3]",
            "slice(%x, starts=(1, 0, 0, 3, 0, 0), steps=(1, 2, 1, -1, 1, 1), shape=(1, 2, 1, 4, 2, 3))",
        ),
        ("%x: f[2, 3]", "pad(%x, #-inf, pads=((1, 0), (2, 1)))"),
        ("%a: f[1, 2, 3, 4], %b: f[5, 1, 4, 2]", "matmul(%a, %b)"),
        ("%a: f[3, 4], %b: f[5, 4, 2]", "matmul(%a, %b)"),
        ("%c: bool[1, 2], %x: f[6, 2]", "where(%c, #1.5, %x)"),
        ("%x: f[3, 7]", 'cumulative(%x, function="add", axis=1), reduce(%x, function="mul", axes=(0, 1))'),
        ("%x: int32[3]", "%x, %x"),
    ],
)
def test_what_the_interpreter_would_refuse_or_misread(tmp_path, parameters, body):
    agrees(tmp_path, graph_of(parameters, body))


def test_negative_indices_count_from_the_end(tmp_path):
    graph = graph_of("%x: f[3, 4, 2], %i: int64[2], %j: int64[2]", "gather(%x, %i, %j, axis=0)")
    agrees(tmp_path, graph, [np.arange(24, dtype="f").reshape(3, 4, 2), np.array([-1, 1]), np.array([3, -4])])


def test_names_become_distinct_identifiers(tmp_path):
    inputs = tuple(build.parameter(name, np.float32, (2,)) for name in ("a:0", "a/0", "graph", "'); 1"))
    graph = Graph(inputs, (build.sub(*inputs[:2]), build.div(*inputs[2:])), ("9 lives", "a_0"))
    agrees(tmp_path, graph)
    parsed = nnef.load_graph(str(tmp_path))
    assert (parsed.inputs, parsed.outputs) == (["a_0", "a_0_1", "graph_1", "____1"], ["_9_lives", "a_0_2"])


def test_all_that_is_lacking_is_listed():
    body = """
        %sum = add(%i, %i) from ("counter")
        %rest = rem(%x, %x) from ("wrap")
        %put = scatter(%rest, %x, %sum, function="add") from ("update")
        %put, exp(%wide), exp(%free)"""
    graph = graph_of("%x: f[3], %i: int64[3], %wide: float64[1], %free: f[n]", body)
    with pytest.raises(UnsupportedError) as caught:
        write(graph)
    for part in ("add of int64", "'counter'", "remainder", "'wrap'", "scatter", "'update'", "float64", "not fixed"):
        assert part in str(caught.value)


def test_obstacle_judges_a_node_as_write_does():
    for body, expressible in (("erf(%x)", True), ("rem(%x, %x)", False), ("mul(%i, %i)", False), ("lt(%b, %b)", True)):
        graph = graph_of("%x: f[3], %i: int32[3], %b: int8[3]", body)
        assert (obstacle(graph.outputs[0].node) is None) == is_written(graph) == expressible
