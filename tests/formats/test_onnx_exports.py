"""Graphs in the forms that exporters write, through the public interface and against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from formats.onnx_support import assert_same, run_onnxruntime, single_node

import chervil


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("f4")


def serves(text, *requests, opset=18, **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    engine = chervil.compile(model, threads=1, **options)
    for request in requests:
        feed = {x.name: np.asarray(array) for x, array in zip(model.graph.input, request, strict=True)}
        assert_same(list(engine.run(feed).values()), run_onnxruntime(model, feed))
    return engine


SQUEEZE = """s = Shape<start = 1, end = 2>(x) c = Equal(s, one) z = If<
    then_branch = t () => (float[] a) { a = Squeeze(x, one) },
    else_branch = e () => (float[] b) { b = Identity(x) }>(c)"""


def test_squeezing_a_dynamic_axis_takes_one_plan_for_each_rank():
    text = f"g (float[n,m,k] x) => (float[] y) <int64[1] one = {{1}}> {{ {SQUEEZE} y = Softmax<axis = 1>(z) }}"
    shapes = (2, 1, 3), (4, 1, 5), (2, 3, 4), (3, 1, 2), (3, 5, 2), (1, 2, 1)
    assert serves(text, *([noise(*shape)] for shape in shapes)).stats.compilations == 2


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("z = Squeeze(x) y = Gemm<transB = 1>(z, z)", (2, 1, 3)),
        (f"{SQUEEZE} y = Transpose<perm = [2, 0, 1]>(z)", (2, 4, 3)),
    ],
)
def test_a_wrong_guess_at_a_rank_is_not_the_models_fault(nodes, shape):
    serves(f"g (float[n,m,k] x) => (float[] y) <int64[1] one = {{1}}> {{ {nodes} }}", [noise(*shape)])


@pytest.mark.parametrize("names", [("then", "else"), ("else", "then")])
def test_a_branch_that_does_not_fit_fails_only_when_it_is_taken(names):
    text = f"""g (float[n] x) => (float[] y) <float zero = {{0}}, int64[2] rows = {{-1, 7}}> {{
        top = ReduceMax<keepdims = 0>(x) c = {"Less" if names[0] == "then" else "Greater"}(top, zero)
        y = If<{names[0]}_branch = t () => (float[] a) {{ a = Reshape(x, rows) }},
               {names[1]}_branch = e () => (float[] b) {{ b = Neg(x) }}>(c) }}"""
    engine = serves(text, [noise(200)], shapes={"x": (200,)})
    with pytest.raises(chervil.InputError, match=r"one branch cannot run.*Reshape"):
        engine.run({"x": np.full(200, -1, "f4")})


@pytest.mark.parametrize("batch", [1, 63, 64, 128, 129])
def test_a_size_that_is_the_largest_of_many_lengths(batch):
    text = f"""g (int64[{batch}] lengths) => (int64[?] y) <int64 zero = {{0}}, int64 one = {{1}}> {{
        longest = ReduceMax<keepdims = 0>(lengths) y = Range(zero, longest, one) }}"""
    serves(text, [np.arange(batch) % 11 + 2])


@pytest.mark.parametrize("shift", [3, -3])
def test_a_roll_keeps_its_size(shift):
    text = f"""g (float[n] x) => (float[?] y) <int64[1] cut = {{{shift}}}, int64[1] first = {{0}},
        int64[1] end = {{{2**63 - 1}}}> {{ a = Slice(x, cut, end) b = Slice(x, first, cut)
        y = Concat<axis = 0>(a, b) }}"""
    engine = serves(text, *([noise(n)] for n in (7, 3, 2, 0)))
    assert engine.outputs[0].shape == ("n",)


def test_repeat_interleave():
    text = """g (float[n] x, int64[n] counts) => (float[?] y) <int64[1] first = {0}> {
        n = Shape(counts) ones = ConstantOfShape<value = int64[1] {1}>(n) empty = SequenceEmpty()
        items = SplitToSequence(x, ones) times = SplitToSequence(counts, ones)
        parts = Loop<body = b (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) new) {
            d = Identity(c) item = SequenceAt(items, i) count = SequenceAt(times, i)
            part = Expand(item, count) new = SequenceInsert(old, part) }>(n, "", empty)
        y = ConcatFromSequence<axis = 0>(parts) }"""
    serves(text, (noise(3), [2, 0, 3]), (noise(1), [4]))


def test_a_real_signal_without_its_last_axis():
    text = "g (float[n,m] x, float[8] w) => (float[] y) <int64 hop = {3}> { y = STFT(x, hop, w) }"
    serves(text, (noise(2, 20), noise(8)), (noise(1, 8), noise(8)))


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_of_opset_8(lengths):
    text = f"""g (int64[n] lengths, float[n,2] h, float[n,m,2] a, float[n,m,2] b) => (float[n,2] y, float[n,m,2] z) {{
        y, z = Scan<num_scan_inputs = 2, directions = [0, 1], body = s (float[2] old, float[2] p, float[2] q)
            => (float[2] new, float[2] out) {{ t = Mul(old, p) new = Add(t, q) out = Neg(new) }}
        >({lengths}, h, a, b) }}"""
    requests = [(own, noise(len(own), 2), *noise(2, len(own), max(own), 2)) for own in ([4, 1, 3], [2])]
    serves(text, *requests, opset=8)


@pytest.mark.parametrize("scale", [1.0, 0.5, 0.3])
def test_max_roi_pool(scale):
    random = np.random.default_rng(0)
    boxes = np.hstack([random.integers(0, 2, (60, 1)), random.integers(-12, 50, (60, 4)) / 2]).astype("f4")
    attributes = {"pooled_shape": [3, 2], "spatial_scale": scale}
    model, feed = single_node("MaxRoiPool", 18, [noise(2, 3, 9, 11), boxes], attributes=attributes)
    assert_same(list(chervil.compile(model).run(feed).values()), run_onnxruntime(model, feed))
