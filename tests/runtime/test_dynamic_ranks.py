"""Ranks and axes that depend on data: one engine serves them in any order, and agrees with ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from deploy.web.exported import results
from formats.onnx_support import assert_same, run_onnxruntime
from native_programs import Machine, exported
from typer.testing import CliRunner

import chervil
import chervil.onnxruntime
from chervil.cli.app import app
from chervil.errors import InputError, UnsupportedError

CONSTANTS = """<int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] flat = {-1}, int64[2] rows = {-1, 3},
    int64 i0 = {0}, int64 i1 = {1}, float f0 = {0}, float f1 = {1}, bool yes = {1}, float[0] nothing = {},
    int64[1] three = {3}, float[3, 2] w = {1, 2, 3, 4, 5, 6}>"""
# `found` is [k, 1] for the k rows of x that start with a positive number. `count` is k.
FIND = """first = Gather<axis=1>(x, i0) positive = Greater(first, f0) places = NonZero(positive)
    found = Transpose(places) count = Size(found) """
PASSES = "= Loop(count, yes, {}) <body = b (int64 i, bool c, float[] s) => (bool c, {}) {{ {} }}>"


def model_of(body, outputs="float[] y", inputs="float[n, 3] x", functions=""):
    head = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
    return onnx.parser.parse_model(f"{head} g ({inputs}) => ({outputs}) {CONSTANTS} {{ {FIND} {body} }} {functions}")


def rows(count, n=5):
    x = np.arange(3 * n, dtype="f4").reshape(n, 3) + 1
    x[: n - count, 0] *= -1
    return {"x": x}


def when(condition, yes, no):
    return (
        f"If({condition}) <then_branch = t () => (float[] t) {{ {yes} }}, else_branch = e () => (float[] e) {{ {no} }}>"
    )


SOME = "keep = Squeeze(found) some = Gather(x, keep) "
MANY = "many = Greater(count, i1) "
# These need no plan but the first.
BRANCHING = {
    "squeeze as an output": f"{SOME} y = Identity(some)",
    "squeeze and a product": f"{SOME} m = MatMul(some, w) y = Softmax(m)",
    "ranks that meet again": f"{SOME} y = Reshape(some, rows)",
    "two operands": f"{SOME} score = Gather(first, keep) u = Unsqueeze(score, flat) y = Concat<axis=-1>(some, u)",
    "the shape of a squeezed tensor": f"{SOME} s = Shape(some) f = Reshape(some, flat) y = Reshape(f, s)",
    "two sizes from data": "t = Transpose(found) a = Mul(found, t) b = Squeeze(a) y = Cast<to=1>(b)",
    "three sizes from data": "e = Min(count, i1) u = Unsqueeze(e, a0) c = Unsqueeze(count, a0) d = Div(c, three) "
    "s = Concat<axis=0>(u, c, three, d) a = ConstantOfShape(s) y = Squeeze(a)",
    "squeeze twice": f"{SOME} a = ReduceSum(some, flat) y = Squeeze(a)",
    "squeeze in a branch": MANY + "y = " + when("many", "t = Neg(x)", f"{SOME} e = Neg(some)"),
    "branches and their readers": MANY + "z = " + when("many", "t = Neg(x)", "e = Gather(x, i0)") + " y = MatMul(z, w)",
    "a branch of nothing": MANY + "z = " + when("many", "t = Neg(x)", "e = Neg(nothing)") + " y = Reshape(z, rows)",
    "a squeezed condition": "p = Greater(count, i1) u = Unsqueeze(p, a0) one = Min(count, i1) size = Max(one, i1) "
    "s = Unsqueeze(size, a0) v = Expand(u, s) q = Squeeze(v) y = " + when("q", "t = Neg(x)", "e = Abs(x)"),
    "a sum that gains an axis": "z "
    + PASSES.format("f0", "float[] t", "r = Gather(x, i) t = Add(s, r)")
    + " y = Exp(z)",
    "a value that loses axes": "y " + PASSES.format("x", "float[] t", "t = ReduceSum<keepdims=0>(s)"),
    "ranks that differ between passes": "y "
    + PASSES.format(
        "f0",
        "float[] t",
        "end = Unsqueeze(i, a0) part = Slice(x, a0, end) q = Squeeze(part) m = Softmax<axis=0>(q) "
        "p = Mul(m, q) r = ReduceSum<keepdims=0>(p) t = Add(s, r)",
    ),
    "a stack of squeezed tensors": f"{SOME} z, y = Loop(i1, yes, f0) <body = b (int64 i, bool c, float s) => "
    "(bool c, float s, float[] t) { t = Neg(some) }>",
    "a function": f"{SOME} y = local.twice(some)",
    "a standard function": f"{SOME} y = HardSwish(some)",
    "many operands": "".join(f"k{i} = Squeeze(found) g{i} = Gather(x, k{i}) " for i in range(8))
    + f"y = Concat<axis=0>({', '.join(f'g{i}' for i in range(8))})",
}
ONES = "length = Unsqueeze(count, a0) ones = ConstantOfShape<value = int64[1] {1}>(length) "
AXIS = "two = Add(i1, i1) axis = Mod(count, two) axes = Unsqueeze(axis, a0) "
# These are built again for each new value.
SPECULATING = {
    "reshape": ONES + "s = Concat<axis=0>(ones, flat) z = Reshape(x, s) y = Neg(z)",
    "a sequence of two ranks": AXIS + "s = SequenceConstruct(x, first) y = SequenceAt(s, axis)",
    "a mapped sequence of two ranks": "s = SequenceConstruct(x, first) u = SequenceMap(s) "
    "<body = b (float[] a) => (float[] t) { t = Neg(a) }> y = SequenceAt(u, i1)",
    "a sequence of squeezed tensors": f"{SOME} s = SequenceConstruct(some, some) y = ConcatFromSequence<axis=0>(s)",
    "expand": ONES + "y = Expand(x, ones)",
    "constant of shape": ONES + "s = Add(ones, ones) y = ConstantOfShape(s)",
    "axes of a sum": AXIS + "y = ReduceSum<keepdims=0>(x, axes)",
    "axis of a running sum": AXIS + "y = CumSum(x, axis)",
    "a varying number of axes": "r = Range(i0, count, i1) y = Unsqueeze(x, r)",
    "a guess that fails a check": AXIS
    + "m = Mul(axes, a0) o = Add(m, a1) z = ReduceSum<keepdims=0>(x, o) y = Add(z, first)",
    "a guess that does not fit": "c = Min(count, i0) two = Add(i1, i1) d = Add(c, two) length = Unsqueeze(d, a0) "
    "s = Slice(rows, a0, length) z = Reshape(x, s) y = Gemm(z, w)",
    "a guess in a branch": AXIS
    + MANY
    + "y = "
    + when(
        "many",
        "m = Mul(axes, a0) o = Add(m, a1) z = Unsqueeze(first, o) u = Squeeze(z, a1) t = Gemm<transA=1>(z, x)",
        "e = Neg(x)",
    ),
    "axes that differ between passes": "y "
    + PASSES.format("x", "float[] t", "two = Add(i1, i1) axis = Mod(i, two) t = CumSum(s, axis)"),
    "an axis more with each pass": "y " + PASSES.format("x", "float[] t", "t = Unsqueeze(s, a1)"),
}
FUNCTIONS = '<domain: "local", opset_import: ["": 18]> twice (a) => (b) { b = Add(a, a) }'
CASES = {name: model_of(body, functions=FUNCTIONS) for name, body in (BRANCHING | SPECULATING).items()}
COUNTS = (3, 1, 0, 2, 1, 5)


def agrees(engine, model, feeds):
    for feed in feeds:
        assert_same(engine.run(feed).values(), run_onnxruntime(model, feed))


@pytest.mark.parametrize("name", CASES)
def test_one_engine_serves_every_rank(name):
    engine = chervil.compile(CASES[name])
    agrees(engine, CASES[name], map(rows, COUNTS))
    plans = engine.stats.compilations + engine.stats.cache_hits
    assert plans == 1 if name in BRANCHING else plans <= 1 + len(COUNTS)
    agrees(engine, CASES[name], [rows(count, 7) for count in reversed(COUNTS)])
    assert engine.stats.compilations + engine.stats.cache_hits == plans


def test_float16_is_not_rounded_between_the_cases_of_a_rank():
    body = f"h = Cast<to=10>(x) {SOME} a = Gather(h, keep) b = Mul(a, a) c = Sqrt(b) y = Cast<to=1>(c)"
    engine = chervil.compile(model_of(body))
    for count in (1, 2):
        x = rows(count)["x"] * 100  # its squares overflow float16
        np.testing.assert_allclose(engine.run({"x": x})["y"], x[-count:].squeeze(), 1e-3)


ON_DEVICES = ["squeeze and a product", "a sum that gains an axis", "axes of a sum", "a guess that does not fit"]


@pytest.mark.rotate("opencl", "webgpu", "cuda")
@pytest.mark.parametrize("name", ON_DEVICES)
def test_on_a_gpu(name, gpu):
    engine = chervil.compile(CASES[name], gpu)
    for count in (3, 1, 0):
        expected = run_onnxruntime(CASES[name], rows(count))
        assert_same(engine.run(rows(count)).values(), expected)
        assert_same(map(np.asarray, engine.run(rows(count), as_tensors=True).values()), expected)


@pytest.mark.parametrize("name", ON_DEVICES[1:3])
def test_on_xla(name):
    agrees(chervil.compile(CASES[name], "xla"), CASES[name], map(rows, (1, 0)))


def test_many_places_add_up():
    places = "".join(
        f"c{i} = Constant<value_float={3 * i}.0>() p{i} = Greater(first, c{i}) n{i} = NonZero(p{i}) "
        f"k{i} = Squeeze(n{i}) g{i} = Gather(x, k{i}) r{i} = Reshape(g{i}, rows) "
        for i in range(12)
    )
    model = model_of(places + f"y = Concat<axis=0>({', '.join(f'r{i}' for i in range(12))})")
    engine = chervil.compile(model)
    agrees(engine, model, [rows(n, n) for n in range(13)])
    assert engine.stats.compilations + engine.stats.cache_hits == 1


@pytest.mark.parametrize("name", ["squeeze and a product", "axes of a sum"])
def test_a_saved_engine_and_the_cache_hold_the_plans(name, tmp_path):
    model, feeds = CASES[name], [rows(count) for count in (2, 1, 0)]
    agrees(engine := chervil.compile(model, cache_dir=tmp_path), model, feeds)
    engine.save(tmp_path / "m.chv")
    agrees(chervil.load(tmp_path / "m.chv", compile=False), model, feeds[1:] + feeds)
    agrees(again := chervil.compile(model, cache_dir=tmp_path), model, feeds)
    assert again.stats.compilations == 0


@pytest.mark.parametrize("name", ["squeeze and a product", "axes of a sum"])
def test_threads_share_an_engine(name):
    engine, counts = chervil.compile(CASES[name]), COUNTS * 8
    expected = {count: run_onnxruntime(CASES[name], rows(count)) for count in COUNTS}
    with ThreadPoolExecutor(4) as pool:
        for count, outputs in zip(counts, pool.map(engine.run, map(rows, counts))):
            assert_same(outputs.values(), expected[count])


def test_a_state_grows_once_when_a_run_is_repeated():
    body = AXIS + "y = ReduceSum<keepdims=0>(x, axes) present = Concat<axis=0>(past, x)"
    model = model_of(body, "float[] y, float[t, 3] present", "float[n, 3] x, float[p, 3] past")
    engine, past = chervil.compile(model), np.zeros((0, 3), "f4")
    state = engine.state({"present": "past"})
    for count in (2, 1, 0):
        y, present = run_onnxruntime(model, feed := rows(count) | {"past": past})
        assert_same([engine.run(rows(count) if len(past) else feed, state=state)["y"], state["past"]], [y, present])
        past = present


def test_the_onnx_runtime_interface():
    model = CASES["squeeze and a product"]
    session = chervil.onnxruntime.InferenceSession(model.SerializeToString())
    for count in (2, 1):
        assert_same(session.run(None, rows(count)), run_onnxruntime(model, rows(count)))


def test_a_rank_that_a_node_cannot_take_fails_only_its_run():
    model = model_of(f"{SOME} y = Gemm(some, w)")
    engine = chervil.compile(model)
    with pytest.raises(InputError, match=r"Gemm:y.*rank"):
        engine.run(rows(1))
    agrees(engine, model, [rows(2)])


def test_a_value_that_a_node_cannot_take_fails_only_its_run():
    model = model_of("axes = Unsqueeze(count, a0) y = ReduceSum(x, axes)")
    engine = chervil.compile(model)
    with pytest.raises(InputError, match=r"ReduceSum:y.*axis 2"):
        engine.run(rows(2))
    agrees(engine, model, [rows(1), rows(0)])


def test_a_converted_model_is_right_where_the_ranks_meet_again(tmp_path):
    model = CASES["ranks that meet again"]
    chervil.write(chervil.optimize(chervil.read(model)), tmp_path / "m.onnx")
    for feed in map(rows, (2, 1, 0)):
        assert_same(run_onnxruntime(onnx.load(tmp_path / "m.onnx"), feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize(
    ("name", "words"),
    [("a sum that gains an axis", "rank of output 'y' .0 or 1."), ("axes of a sum", "axes must be known")],
)
def test_one_graph_is_refused_where_it_cannot_serve(name, words):
    with pytest.raises(UnsupportedError, match=words):
        chervil.read(CASES[name])


def exported_graphs():
    """One that serves every run, one that has no case for a single row, and one whose product has none."""
    with pytest.warns(RuntimeWarning, match="a run will fail if a size from data is 1 at node 'Squeeze:keep'"):
        limited = chervil.read(CASES["squeeze as an output"])
    graphs = chervil.read(CASES["ranks that meet again"]), limited, chervil.read(model_of(f"{SOME} y = Gemm(some, w)"))
    return list(map(chervil.optimize, graphs))


def assert_export_answers(right, limited, unfit):
    for count, (got,) in zip((2, 1), right):
        np.testing.assert_array_equal(got.reshape(-1, 3), rows(count)["x"][-count:])
    assert "as that would change the rank" in str(limited[1]) and "Gemm:y" in str(unfit[1])
    assert "$" not in f"{limited[1]}{unfit[1]}"


def test_native_exports(tool, tmp_path):
    machine, feeds = Machine("host", tool, tmp_path), [[rows(count)["x"]] for count in (2, 1)]
    exports = [exported(graph, machine.triple, f"m{i}") for i, graph in enumerate(exported_graphs())]
    assert_export_answers(*machine.run([(export, feeds) for export in exports]))
    assert not [name for x in exports for name, data in x.files.items() if b"$size" in data]


def test_web_exports(page):
    feeds = [[rows(count)["x"]] for count in (2, 1)]
    assert_export_answers(*(results(page, graph, "wasm", feeds) for graph in exported_graphs()))


def test_nothing_shows_the_name_of_a_size_from_data(tmp_path):
    model = model_of(
        "k = Squeeze(found, a1) a = Gather(x, k) y = Add(a, x) z = Concat<axis=0>(a, x)", "float[] y, float[] z"
    )
    engine = chervil.compile(model)
    assert [x.shape for x in engine.outputs] == [(None, 3)] * 2
    with pytest.raises(InputError, match=r"Add:y.*a size from data.*5 and 2") as in_a_run:
        engine.run(rows(2))
    with pytest.raises(chervil.ModelError, match=r"float32\[\?, 3\]") as in_a_build:
        chervil.compile(model_of("k = Squeeze(found, a1) a = Gather(x, k) y = Transpose<perm=[0, 1, 2]>(a)"))
    onnx.save(model, path := tmp_path / "m.onnx")
    commands = (
        ["inspect"],
        ["inspect", "--json"],
        ["inspect", "--show", "graph"],
        ["convert", str(tmp_path / "c.onnx")],
    )
    done = [CliRunner().invoke(app, [command, str(path), *flags]) for command, *flags in commands]
    assert [x.exit_code for x in done] == [0] * len(done)
    assert not [text for text in (str(in_a_run.value), str(in_a_build.value), *(x.output for x in done)) if "$" in text]


def filled(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


@pytest.mark.parametrize(
    "inputs", ["float[a, b] p, float[c, d] q", "float[a, 3] p, float[c, 4] q", "float[a, b] p, float[2, 4] q"]
)
def test_an_empty_operand_of_a_concat_need_not_fit(inputs):
    head = '<ir_version: 10, opset_import: ["": 18]> g ({}) => (float[] y) {{ z = Concat<axis=0>(p, p, q) y = Neg(z) }}'
    engine = chervil.compile(onnx.parser.parse_model(head.format(inputs)))
    oracle = head.format("float[a, b] p, float[c, d] q")
    for p, q in [
        ((0, 3), (2, 4)),
        ((1, 3), (0, 4)),
        ((0, 3), (0, 4)),
        ((0, 0), (2, 4)),
        ((0, 0), (0, 4)),
        ((0, 4), (0, 0)),
        ((1, 4), (2, 4)),
    ]:
        if all(isinstance(a, str) or a == b for x, shape in zip(engine.inputs, (p, q)) for a, b in zip(x.shape, shape)):
            agrees(engine, oracle, [{"p": filled(*p), "q": filled(*q)}])
    with pytest.raises(InputError, match="concatenated"):
        engine.run({"p": filled(1, 3), "q": filled(2, 4)})


def test_an_operand_of_a_concat_that_data_leaves_empty():
    body = MANY + "z = " + when("many", "t = Neg(x)", "e = Neg(nothing)") + " y = Concat<axis=0>(z, x, nothing)"
    engine = chervil.compile(model_of(body))
    for count, parts in [(1, [1]), (2, [-1, 1])]:
        x = rows(count)["x"]
        np.testing.assert_array_equal(engine.run({"x": x})["y"], np.concatenate([sign * x for sign in parts]))
    model = model_of("k = Squeeze(found, a1) a = Gather(x, k) z = Gather<axis=1>(a, k) y = Concat<axis=0>(z, x)")
    agrees(chervil.compile(model), model, [rows(3, 3), rows(0, 3)])
