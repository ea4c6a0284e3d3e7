"""Sizes, control flow and functions: one graph must serve every request that it claims to."""

import numpy as np
import onnx
import pytest
from formats.onnx_support import assert_same, declared_signature, read, run, run_onnxruntime

import chervil
from chervil.errors import InputError, UnsupportedError
from chervil.formats.model import NeedsSizes, NeedsValues, Signature
from chervil.ir import control, ops
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import CheckFailed, TensorType, TypeMismatch

HEAD = '<ir_version: 10, opset_import: ["": 18, "local": 1]> '


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape) - 2


def graph_of(text, **options):
    model = read(HEAD + text)
    return model.graph(declared_signature(model, **options))


def serves(text, *requests):
    graph = graph_of(text)
    for request in requests:
        feed = {x.op.name: np.asarray(array, x.dtype) for x, array in zip(graph.inputs, request, strict=True)}
        assert_same(evaluate(graph, list(feed.values())), run_onnxruntime(HEAD + text, feed))
    return graph


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(0, 2**63 - 1, "n"), (0, 2**31 - 1, "n"), (-1, 2**63 - 1, "1"), (1, 2**63 - 1, "n-1"), (0, -1, "n-1")],
)
def test_slices_have_simple_sizes(start, end, expected):
    text = f"g (float[n] x) => (float[?] y) <int64[1] a = {{{start}}}, int64[1] b = {{{end}}}> {{ y = Slice(x, a, b) }}"
    assert str(serves(text, [ramp(1)], [ramp(6)]).outputs[0].type) == f"float32[{expected}]"
    empty = {"x": ramp(0)}
    assert_same(run(HEAD + text, empty, symbolic=True), run_onnxruntime(HEAD + text, empty))


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("m = Mul(s, two)", "2*n"),
        ("a = Cast<to=6>(s) b = Add(a, a) m = Cast<to=7>(b)", "2*n"),
        ("a = Cast<to=1>(s) b = Mul(a, half) c = Floor(b) m = Cast<to=7>(c)", "n//2"),
        ("m = Mod(s, two)", "n-2*(n//2)"),
        ("a = Cast<to=1>(s) b = Sqrt(a) m = Cast<to=7>(b)", "?"),
    ],
)
def test_shape_arithmetic(size, expected):
    text = f"""g (float[n] x) => (float[?] y) <int64 two = {{2}}, float half = {{0.5}}>
        {{ s = Shape(x) {size} y = ConstantOfShape(m) }}"""
    assert str(serves(text, [ramp(0)], [ramp(9)], [ramp(16)]).outputs[0].type) == f"float32[{expected}]"


def test_sizes_from_data_need_one_graph():
    x = ramp(2, 6)
    head = "g (float[n,6] x, int64[2] s) => (float[?,?] y)"
    serves(head + "{ y = Reshape(x, s) }", (x, [3, 4]), (x, [-1, 2]), (x, [0, -1]), (ramp(1, 6), [6, 1]))
    serves(head + "{ y = Tile(x, s) }", (x, [1, 2]), (x, [3, 0]))
    serves(head + "{ y = Expand(x, s) }", (x, [1, 1]), (ramp(1, 6), [3, 6]))
    serves(head + "{ p = Concat<axis=0>(s, s) y = Pad(x, p) }", (x, [1, 2]), (x, [0, -2]))
    serves(
        head + "<int64[2] e = {9, -1}> { y = Slice(x, s, e) }", (x, [1, 2]), (x, [-(2**63), -3]), (x, [2**63 - 1, 0])
    )
    with pytest.raises(CheckFailed):
        evaluate(graph_of(head + "{ y = Reshape(x, s) }"), [x, np.array([5, -1])])


def test_a_size_of_0_in_a_reshape_copies():
    text = """g (float[2,3] x, float[n] z) => (float[?,?] y) <int64[1] k = {-1}>
        { s = Shape(z) t = Concat<axis=0>(s, k) y = Reshape(x, t) }"""
    assert run(HEAD + text, {"x": ramp(2, 3), "z": ramp(0)}, symbolic=True)[0].shape == (2, 3)
    assert run(HEAD + text, {"x": ramp(2, 3), "z": ramp(6)}, symbolic=True)[0].shape == (6, 1)


def test_fresh_symbols_avoid_those_of_the_signature():
    graph = serves('g (float["$size1"] x) => (int64[1,?] y) { y = NonZero(x) }', [ramp(4)])
    assert graph.outputs[0].shape[1].name == "$size2"


def test_what_must_be_constant_is_asked_for():
    text = "g (float[2,3] x, int64[1] a, int64[1] b) => (float[?,?] y) { c = Neg(a) y = ReduceSum(x, c) }"
    with pytest.raises(NeedsValues) as need:
        graph_of(text)
    assert need.value.names == ("a",)
    graph = graph_of(text, values={"a": np.array([1])})
    assert len(graph.inputs) == 3 and graph.outputs[0].shape == (2, 1)
    with pytest.raises(NeedsSizes):
        graph_of("g (float[2,3] x, float[n] a) => (float[?,?] y) { c = Shape(a) y = ReduceSum(x, c) }")
    with pytest.raises(UnsupportedError, match="axes must be known before a run"):
        graph_of("g (float[2,3] x, float[999] a) => (float[?,?] y) { c = ArgMax(a) y = ReduceSum(x, c) }")


def test_any_tensor_can_be_an_output_and_only_what_it_reaches_counts():
    text = "g (float[2] x) => (float[2] y) { y = Mystery(b) [second] b = Neg(a) a = Relu(x) }"
    graph = graph_of(text, outputs=["b", "x"])
    assert graph.output_names == ("b", "x")
    assert [x.tolist() for x in evaluate(graph, [np.array([-1, 2], "f4")])] == [[0, -2], [-1, 2]]
    assert {node.origin for node in graph.nodes[1:]} == {("second",), ("Relu:a",)}
    with pytest.raises(InputError, match="no tensor is named 'bb'; there is 'b'"):
        graph_of(text, outputs=["bb"])


def test_an_initializer_that_is_an_input_can_be_overridden():
    model = read(HEAD + "g (float[n,?] x, float w) => (float[7,7] y) <float w = {2}> { y = Mul(x, w) }")
    assert [(x.name, x.shape) for x in (*model.inputs, *model.optional_inputs)] == [("x", ("n", None)), ("w", ())]
    types = declared_signature(model).types
    assert evaluate(model.graph(Signature(types)), [ramp(1, 1)])[0] == -4
    graph = model.graph(Signature({**types, "w": TensorType(np.dtype("f4"), ())}))
    assert evaluate(graph, [ramp(1, 1), np.float32(3)])[0] == -6


def branches(then, otherwise):
    return f"If<then_branch = t () => (float[] a) {{ {then} }}, else_branch = e () => (float[] b) {{ {otherwise} }}>(c)"


def test_branches_capture_values_and_differ_in_size():
    choice = branches("a = Concat<axis=0>(x, w)", "v = Expand(one, s) b = Add(v, x)")
    text = f"""g (bool[1] c, float[n] x) => (float[?] y) <float[2] u = {{1, 2}}, float one = {{1}}>
        {{ s = Shape(x) w = Neg(u) z = {choice} y = Neg(z) }}"""
    graph = serves(text, ([True], ramp(3)), ([False], ramp(3)), ([True], ramp(0)))
    (node,) = graph.effects
    assert len(node.inputs) == 2, "constants and sizes are not captured"
    assert not set(node.op.then_branch.nodes) & set(graph.nodes)


def test_a_known_condition_inlines_its_branch():
    text = f"""g (float[n,2] x) => (float[] y) <int64 two = {{2}}> {{ s = Shape<start=1>(x) c = Equal(s, two)
        y = {branches("a = Neg(x)", "b = Abs(x)")} }}"""
    assert not any(isinstance(node.op, control.If) for node in serves(text, [ramp(3, 2)]).nodes)


def test_branches_that_cannot_be_joined_ask_for_the_condition():
    for otherwise in ("b = Flatten(x)", "b = MatMul(x, three)"):
        text = f"g (bool c, float[2] x, float[3] three) => (float[] y) {{ y = {branches('a = Neg(x)', otherwise)} }}"
        with pytest.raises(NeedsValues, match="c"):
            graph_of(text, observed={})
        assert graph_of(text, values={"c": np.array(True)}).outputs[0].shape == (2,)
    with pytest.raises(TypeMismatch, match="MatMul:b"):
        graph_of(text, values={"c": np.array(False)})


def test_a_loop_grows_a_value_and_stacks_slices():
    text = """g (int64 trips, float[n] x) => (float[?] y, float[?,?] parts) <int64[1] one = {1}, int64[1] zero = {0}> {
        y, parts = Loop<body = b (int64 i, bool c, float[?] old) => (bool d, float[?] new, float[?] part) {
            d = Identity(c) start = Unsqueeze(i, zero) end = Add(start, one)
            part = Slice(x, start, end) new = Concat<axis=0>(old, part)
        }>(trips, "", x) }"""
    serves(text, (1, ramp(3)), (3, ramp(3)), (4, ramp(5)))
    with pytest.raises(CheckFailed, match="stacked"):
        evaluate(graph_of(text), [np.array(3), ramp(2)])


def test_loops_nest_and_stop_on_their_condition():
    text = """g (float[2] x, float limit) => (float[2] y, float[?] sums) <int64 two = {2}, bool go = {1}> {
        y, sums = Loop<body = outer (int64 i, bool c, float[2] a) => (bool d, float[2] b, float sum) {
            b = Loop<body = inner (int64 j, bool e, float[2] p) => (bool f, float[2] q) {
                f = Identity(e) q = Add(p, x)
            }>(two, go, a)
            sum = ReduceSum<keepdims=0>(b) d = Less(sum, limit)
        }>("", go, x) }"""
    serves(text, ([1, 2], 0), ([1, 2], 30))


def test_scan_follows_its_axes_and_directions():
    text = """g (float[2] s, float[2,n] x) => (float[2] last, float[2,?] y) {
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] a, float[2] v) => (float[2] c, float[2] d) { c = Add(a, v) d = Mul(a, v) }>(s, x) }"""
    assert str(serves(text, (ramp(2), ramp(2, 1)), (ramp(2), ramp(2, 5))).outputs[1].type) == "float32[2, n]"


def test_local_functions_take_attributes_defaults_and_missing_inputs():
    text = """g (float[n] x) => (float[n] y) <float top = {0.5}>
        { a = local.Outer<slope = 0.5>(x) y = local.Inner(a, top) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope> (p) => (q) { q = local.Inner<gain: float = @slope>(p) }
        <domain: "local", opset_import: ["": 18]>
        Inner <gain: float = 0.25> (p, high) => (q) { r = LeakyRelu<alpha: float = @gain>(p) q = Clip(r, "", high) }"""
    graph = graph_of(text)
    assert evaluate(graph, [ramp(4)])[0].tolist() == [-0.25, -0.125, 0, 0.5]
    assert ("Outer:a/Inner:q/LeakyRelu:r",) in {node.origin for node in graph.nodes}


def test_a_long_chain_needs_no_recursion():
    steps = " ".join(f"s{i + 1} = Add(s{i}, one)" for i in reversed(range(3000)))
    graph = graph_of(
        f"g (float[n] x) => (float[?] y) <int64 one = {{1}}> {{ y = ConstantOfShape(s3000) {steps} s0 = Shape(x) }}"
    )
    assert str(graph.outputs[0].type) == "float32[n+3000]"
    assert not any(isinstance(node.op, ops.ReadSize) for node in graph.nodes)


def test_a_sequence_with_known_members_needs_no_host_step():
    text = """g (float[3,n] x) => (float[?,?] y) <int64 first = {0}, int64 last = {-1}> {
        s = SplitToSequence<keepdims = 0>(x) a = SequenceAt(s, last) b = Neg(a) t = SequenceInsert(s, b, first)
        u = SequenceErase(t) y = ConcatFromSequence<axis = -1, new_axis = 1>(u) }"""
    assert not serves(text, [ramp(3, 1)], [ramp(3, 4)]).effects


def test_sequences_pass_through_loops_and_branches():
    choice = branches("a = SequenceErase(s)", "b = SequenceInsert(s, x)").replace("float[]", "seq(float[])")
    text = f"""g (int64 trips, bool c, float[n,2] x) => (float[?,2] y, float[?,2] z, int64 count) <int64 two = {{2}}> {{
        e = SequenceEmpty()
        s = Loop<body = b (int64 i, bool go, seq(float[]) old) => (bool d, seq(float[]) new) {{
            d = Identity(go) parts = SplitToSequence(x, two) part = SequenceAt(parts, i) new = SequenceInsert(old, part)
        }}>(trips, "", e)
        t = {choice} y = ConcatFromSequence<axis = 0>(t) count = SequenceLength(t)
        last = Constant<value_int = -1>() z = SequenceAt(t, last) }}"""
    graph = serves(text, (3, True, ramp(5, 2)), (3, False, ramp(5, 2)), (0, False, ramp(1, 2)))
    assert graph.outputs[0].shape[1] == 2
    with pytest.raises(InputError, match="position 1 is out of range for a sequence of length 1"):
        evaluate(graph, [np.array(2), np.array(True), ramp(2, 2)])


def test_a_sequence_is_not_a_tensor():
    with pytest.raises(TypeMismatch, match="must be a tensor"):
        graph_of("g (float[2] x) => (int64[0] y) { s = SequenceConstruct(x) y = Shape(s) }")
    with pytest.raises(TypeMismatch, match="expected a sequence"):
        graph_of("g (float[2] x) => (int64 y) { y = SequenceLength(x) }")
    with pytest.raises(InputError, match="float32"):
        text = "g (seq(float[n]) s, int64 i) => (float[?] y) { y = SequenceAt(s, i) }"
        run(HEAD + text, {"s": [np.zeros(2, "i8")], "i": np.array(0)})


def test_members_of_unknown_rank_are_refused():
    with pytest.raises(UnsupportedError, match="rank"):
        graph_of("g (seq(float[]) s, int64 i) => (float[] y) { y = SequenceAt(s, i) }")


def test_a_seeded_stream_goes_on_in_one_engine_and_starts_again_in_the_next():
    model = onnx.parser.parse_model(
        HEAD
        + """g (int64 trips) => (float[?,2] y) { y = Loop<body = b (int64 i, bool c) => (bool d, float[2] r) {
            d = Identity(c) r = RandomNormal<shape = [2], seed = 7.0>() }>(trips, "") }"""
    )
    engines, feed = [chervil.compile(model) for _ in range(2)], {"trips": np.array(3)}
    first, second = (np.array([engine.run(feed)["y"] for _ in range(2)]) for engine in engines)
    assert np.array_equal(first, second) and len(np.unique(first)) == 12
