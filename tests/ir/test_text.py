import random
from dataclasses import dataclass

import numpy as np
import pytest
from random_graphs import SIZES, random_graph

from chervil.errors import ModelError
from chervil.formats.files import Blob
from chervil.formats.graph import read_graph, write_graph
from chervil.formats.model import Signature
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Check, Graph, Node, Op, TensorType, originating
from chervil.ir.host import Host
from chervil.ir.text import format_graph, parse_graph

EXAMPLE = """\
symbol n low=1 high=8
graph(%x: float32[n, 3]) {
  require(check=check(left=2, relation="at_most", right=n, what="rows"))
  %0 = constant(array=float32[]{0.1}) : float32[]
  %1 = mul(%x, %0) : float32[n, 3] from ("scale")
  %2 = reshape(%1, shape=(3*n)) : float32[3*n]
  return (%2) as ("y")
}
"""


def round_trip(graph):
    arrays = []
    text = format_graph(graph, arrays)
    assert text.isascii()
    assert text.replace("\n", "").isprintable()
    copy = parse_graph(text, arrays)
    assert format_graph(copy) == text
    assert copy.output_names == graph.output_names
    assert [(n.types, n.origin, n.checks) for n in copy.nodes] == [(n.types, n.origin, n.checks) for n in graph.nodes]
    return copy


def test_the_form_is_as_documented():
    n = Symbol("n", 1, 8)
    x = build.parameter("x", np.float32, (n, 3))
    with originating("scale"):
        scaled = build.mul(x, Node(ops.Constant(np.array(0.1, np.float32)), (), ()).output)
    effect = Node(ops.Require(Check(2, "at_most", n, "rows")), ())
    assert format_graph(Graph((x,), (build.reshape(scaled, [3 * n]),), ("y",), (effect,))) == EXAMPLE
    assert format_graph(parse_graph(EXAMPLE)) == EXAMPLE


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_come_back_with_the_same_results(seed):
    case = random_graph(seed)
    inputs = case.inputs(SIZES[0], special=True)
    for got, wanted in zip(evaluate(round_trip(case.graph), inputs), evaluate(case.graph, inputs), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("name", dtypes.NAMES + dtypes.NARROW_NAMES)
def test_constants_keep_every_bit(name):
    dtype, generator = dtypes.from_name(name), np.random.default_rng(0)
    raw = generator.integers(0, 2 if name == "bool" else 256, (300, 4 * dtype.itemsize), np.uint8)
    arrays = [*raw.view(dtype), raw.view(dtype)[::-2].T, np.zeros((0, 3), dtype), np.ones((), dtype)]
    if dtypes.is_float(dtype):
        arrays += [np.array([-0.0, np.inf, -np.inf, np.nan]).astype(dtype), np.array([-np.nan]).astype(dtype)]
    copy = round_trip(Graph((), tuple(map(build.constant, arrays))))
    assert [x.op.array.tobytes() for x in copy.outputs] == [array.tobytes() for array in arrays]


def test_objects_are_written_out():
    words = np.array([["", 'a "b"\n'], ["é\ud800", "1"]] * 9, object)
    nested = np.fromiter([None, (np.float32([1, 2]), np.arange(40))], object)
    graph = Graph((), tuple(map(build.constant, (words, nested, np.array("alone", object), words[:0]))))
    data, arrays = write_graph(graph)
    copy = read_graph(memoryview(data), lambda name: Blob.of_arrays(arrays).read()).graph(Signature({}))
    assert [x.type for x in copy.outputs] == [x.type for x in graph.outputs]
    np.testing.assert_equal([x.op.array.tolist() for x in copy.outputs], [x.op.array.tolist() for x in graph.outputs])


def test_host_calls_appends_and_keeps_come_back():
    n, found = Symbol("n"), Symbol("found", 0, 9)
    cache, new = (build.parameter(name, dtypes.from_name("int4"), [size]) for name, size in (("store", 64), ("new", n)))
    call = Node(Host("any", '{"text": "\\n"}', (TensorType(dtypes.OBJECT, (found,)), new.type), (found,)), [new])
    keep = Node(ops.Keep(), [build.apply(ops.Append(0, n + 1), cache, call.outputs[1])])
    graph = Graph((cache, new), call.outputs, (), (call, keep))
    copy = round_trip(graph)
    assert [node.op for node in copy.nodes[2:]] == [node.op for node in graph.nodes[2:]]
    assert [node.op for node in copy.effects] == [call.op, keep.op]


def test_a_large_array_is_listed_once_and_not_copied():
    weight, arrays = np.zeros((5, 5), np.float32), []
    text = format_graph(Graph((), (build.constant(weight), build.constant(weight))), arrays)
    assert len(arrays) == 1
    assert all(x.op.array is weight for x in parse_graph(text, arrays).outputs)
    with pytest.raises(ModelError, match="array 0 is missing"):
        parse_graph(text)
    with pytest.raises(ModelError, match=r"not float32\[5, 5\]"):
        parse_graph(text, [weight[1:]])


@pytest.mark.parametrize(
    "name",
    [
        "",
        "0",
        "a b",
        'q"\\',
        "line\nbreak",
        "\x1b[31m",
        "é\ud800",
        "min",
        "inf",
        "int4",
        "object",
        "in1",
        "s0",
        "window",
        "from",
    ],
)
def test_any_name_stays_text(name):
    first, second = Symbol(name), Symbol(name, None, Symbol(name) + 1)
    with originating(name):
        inputs = (build.parameter(name, np.int8, [first]), build.parameter(name, np.int8, [second]))
        y = build.reshape(inputs[0], [first, 1])
    copy = round_trip(Graph(inputs, (y, inputs[1]), (name, name)))
    assert [x.op.name for x in copy.inputs] == [name, name]


def test_sizes_that_share_parts_stay_short():
    size = n = Symbol("n")
    for step in range(12):
        size = dims.maximum(size // 2, n - step) + dims.minimum(size // 3, 7)
    graph = Graph((), (build.sizes([size]),))
    assert len(format_graph(graph)) < 3000
    assert round_trip(graph).outputs[0].op == graph.outputs[0].op


@dataclass(frozen=True)
class Homemade(Op):
    gain: float
    notes: object = None

    def infer(self, *inputs):
        return inputs[0], inputs[0]


def test_an_operator_from_elsewhere_needs_no_support():
    x = build.parameter("x", np.float32, [2])
    op = Homemade(-1e-30, (("a", None), -3, x.type, x.dtype, ops.Elementwise("add")))
    assert round_trip(Graph((x,), Node(op, [x]).outputs)).outputs[1].op == op
    text = format_graph(Graph((x,), Node(Homemade(1.0, {1}), [x]).outputs))
    assert 'notes=<"{1}">' in text
    with pytest.raises(ModelError):
        parse_graph(text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mul(", "exec(", "line 5 .* unknown operator 'exec'"),
        ("%x, %0", "%x, %9", "line 5 .* %9 is not defined"),
        (": float32[3*n]", ": float32[n]", r"line 6 .* results are float32\[3\*n\]"),
        ("%2 =", "%1 =", "'%1' is not a new name"),
        ("shape=(3*n)", "shape=(3*k)", "'k' is not a size"),
        ("shape=(3*n)", "shape=" + "(" * 5000, "line 6"),
        ('("y")\n}', '("y")', "ends too early"),
    ],
    ids=range(7),
)
def test_a_fault_is_named_with_its_line(old, new, message):
    with pytest.raises(ModelError, match=message):
        parse_graph(EXAMPLE.replace(old, new))


def test_damaged_text_is_a_graph_or_a_model_error():
    source, refused = random.Random(0), 0
    for seed in range(20):
        arrays = []
        text = format_graph(random_graph(seed, 4).graph, arrays)
        for _ in range(20):
            start, other = source.randrange(len(text)), source.randrange(len(text))
            try:
                parse_graph(text[:start] + text[other : other + 3] + text[start + source.randrange(6) :], arrays)
            except ModelError:
                refused += 1
    assert refused > 200
