"""A 16-bit model is computed in float32 between its own casts, and keeps its weights and state in 16 bits."""

import gpus
import numpy as np
import onnxruntime
import pytest
from float16_models import CASES, FEED, WEIGHTS, assert_right, expected, model_of, noise, pieces

import chervil
from chervil.api.engine import compiled_model
from chervil.ir import dtypes, ops
from chervil.ir.evaluate import evaluate
from chervil.lower.prepare import prepare
from chervil.passes import optimize
from chervil.passes.in_place import grow_in_place

every_device = pytest.mark.parametrize("device", ["cpu", "xla", *gpus.KINDS])


def compiled(model, device="cpu", **options):
    if device in gpus.KINDS:
        gpus.driver_for(device)
    return chervil.compile(model, device, **options)


@every_device
@pytest.mark.filterwarnings("ignore:.*top_k")
def test_intermediates_neither_overflow_nor_underflow(device):
    cases = list(CASES.items())
    if device in gpus.KINDS:  # building their kernels is slow, so they share the cases
        cases = cases[gpus.KINDS.index(device) :: len(gpus.KINDS)]
    text = pieces(dict(cases))
    assert_right(compiled(model_of(text, WEIGHTS), device).run(FEED), expected(text, WEIGHTS, FEED))


@every_device
def test_the_models_casts_and_its_outputs_round(device):
    text = """(T[4] x, float[4] z) => (T[] square, T[] root, T[] cast, float[] back, T[] folded, T[] mended, T[] clip) {
        square = Mul(x, x)  root = Sqrt(square)
        p = Mul(z, z)  h = Cast<to=10>(p)  cast = Sqrt(h)
        like = CastLike(z, x)  twice = Add(like, like)  back = Cast<to=1>(twice)
        c = Cast<to=10>(million)  folded = Div(c, x)
        overflowed = IsInf(square)  mended = Where(overflowed, x, square)
        clip = Clip(h, zero)
    }"""
    x, z = np.float16([300, 3, 2**-13, -400]), np.float32([300, 2049, 2**-13, 1])
    engine = compiled(model_of(text, {"million": np.float32(1e6), "zero": 0.0}), device)
    assert {name: y.tolist() for name, y in engine.run({"x": x, "z": z}).items()} == {
        "square": [np.inf, 9, 0, np.inf],
        "root": [300, 3, 2**-13, 400],
        "cast": [np.inf, np.inf, 0, 1],
        "back": [600, 4096, 2**-12, 2],
        "folded": [np.inf, np.inf, np.inf, -np.inf],
        "mended": [300, 9, 0, -400],
        "clip": [65504, 65504, 0, 1],
    }


WIDTH, HEADS = 192, 4
DECODER = """(T[1, n, 192] x, T[1, 4, past, 48] past_k, T[1, 4, past, 48] past_v) => (T[] y, T[] keys, T[] values) {
    w = Cast<to=1>(x)  p = Pow(w, two)  m = ReduceMean(p, last)  e = Add(m, eps)  s = Sqrt(e)  r = Reciprocal(s)
    u = Mul(w, r)  h = Cast<to=$T>(u)  normed = Mul(gain, h)
    q0 = MatMul(normed, wq)  q1 = Reshape(q0, split)  q = Transpose<perm=[0, 2, 1, 3]>(q1)
    k0 = MatMul(normed, wk)  k1 = Reshape(k0, split)  k = Transpose<perm=[0, 2, 1, 3]>(k1)
    v0 = MatMul(normed, wv)  v1 = Reshape(v0, split)  v = Transpose<perm=[0, 2, 1, 3]>(v1)
    keys = Concat<axis=2>(past_k, k)  values = Concat<axis=2>(past_v, v)
    kt = Transpose<perm=[0, 1, 3, 2]>(keys)  dots = MatMul(q, kt)  scores = Div(dots, seven)
    wide = Cast<to=1>(scores)  soft = Softmax(wide)  shares = Cast<to=$T>(soft)  a = MatMul(shares, values)
    b = Transpose<perm=[0, 2, 1, 3]>(a)  c = Reshape(b, join)  o = Gemm<transB=1>(c, wo)  y = Add(x, o)
}"""
LAYERS = {name: noise(WIDTH, WIDTH, scale=0.07, seed=seed) for seed, name in enumerate(("wq", "wk", "wv", "wo"))}
LAYERS |= {"two": np.float32(2), "eps": np.float32(1e-6), "seven": 7.0, "gain": 1 + noise(WIDTH) / 8}
LAYERS |= {"last": [-1], "split": [1, -1, HEADS, 48], "join": [-1, WIDTH]}


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_decoder_keeps_its_weights_and_its_cache_in_16_bits(device):
    engine = compiled(model_of(DECODER, LAYERS), device)
    stages = compiled_model(engine).explain()
    assert {"recognise_rms_norm", "recognise_attention", "merge_parallel_matmuls"} <= {x for x, _ in stages.rules}
    assert sum(x.nbytes for x in stages.lowered.plan.constants) < 1.1 * 4 * WIDTH * WIDTH * 2
    copies = [x.output for x in stages.lowered.graph.nodes if len(x.types) == 1 and "past" in str(x.output.shape[-2:])]
    assert device != "cpu" or {x.dtype.name for x in copies} == {"float16"}

    state = engine.state({"keys": "past_k", "values": "past_v"})
    past = dict.fromkeys(("past_k", "past_v"), noise(1, HEADS, 0, 48))
    for count in (5, 1, 1):
        feed = {"x": noise(1, count, WIDTH, seed=past["past_k"].shape[2])}
        wanted = expected(DECODER, LAYERS, feed | past)
        got = engine.run(feed, state=state)
        assert_right({**got, "keys": state["past_k"], "values": state["past_v"]}, wanted, floor=1e-3)
        past = dict(state)


def test_a_16_bit_cache_grows_in_place():
    graph = chervil.optimize(chervil.read(model_of(DECODER, LAYERS)))
    grown, _ = grow_in_place(graph, {"keys": "past_k", "values": "past_v"})
    assert [x.output.dtype for x in grown.nodes if isinstance(x.op, ops.Append)] == [np.float16] * 2


@pytest.mark.parametrize(("device", "dtype"), [("cpu", "float16"), ("cpu", "bfloat16"), ("opencl", "float16")])
def test_every_kind_of_weight_stays_in_16_bits(device, dtype):
    text = """(int64[n] ids, T[1, 64, 6, 6] x) => (T[] tied, T[] dense, T[] depthwise, T[] shifted) {
        rows = Gather(table, ids)  columns = Transpose(table)  tied = MatMul(rows, columns)
        dense = Conv<pads=[1, 1, 1, 1]>(x, filters)  depthwise = Conv<group=64, pads=[9, 9, 9, 9]>(x, taps)
        doubled = Add(x, x)  shifted = Add(doubled, shifts)
    }"""
    shapes = {"table": (512, 64), "filters": (64, 64, 3, 3), "taps": (64, 1, 19, 19), "shifts": (16, 64, 6, 6)}
    weights = {name: noise(*shape) for name, shape in shapes.items()}
    engine = compiled(model_of(text, weights, dtypes.from_name(dtype)), device)
    large = [x for x in compiled_model(engine).explain().lowered.plan.constants if x.nbytes > 1024]
    assert (len(large), {x.itemsize for x in large}) == (5, {2})


@pytest.mark.parametrize(
    ("body", "narrowed"),
    [
        ("h = LayerNormalization(x, gain)", True),
        ("n = LayerNormalization(x, gain)  m = MatMul(n, wk)  h = Relu(m)", True),
        ("n = LayerNormalization(x, gain)  m = MatMul(n, wk)  h = Mul(m, huge)", False),
        ("t = Tanh(x)  h = Div(t, huge)", False),
        ("h = Add(x, x)", False),
    ],
)
def test_a_gpu_stores_a_layers_input_in_16_bits_if_it_is_proven_to_fit(body, narrowed):
    text = f"(T[2, 192] x) => (T[] y) {{ {body}  p = MatMul(h, wq)  y = LayerNormalization(p, gain) }}"
    weights, feed = {**LAYERS, "huge": 60000.0}, {"x": noise(2, WIDTH, scale=15000)}
    target = gpus.driver_for("webgpu").target
    graph = optimize(chervil.read(model_of(text, weights)), target)
    *_, last = (x for x in prepare(graph, target).nodes if x.op.label == "matmul")
    assert (last.inputs[0].dtype, last.output.dtype) == (np.float16 if narrowed else np.float32, np.float32)
    assert_right({"y": evaluate(graph, [feed["x"]])[0]}, expected(text, weights, feed), floor=1e-3)


def test_a_loop_hands_its_weights_on_in_16_bits():
    text = """(T[1, 192] x, T[192, 192] w) => (T[] y) {
        y, same = Loop(three, "", x, w) <body = a (int64 i, bool going, T[] h, T[] v) => (bool on, T[] g, T[] u) {
            on = Identity(going)  u = Identity(v)  g = MatMul(h, v) }>
    }"""
    (loop,) = (x for x in chervil.optimize(chervil.read(model_of(text, {"three": 3}))).effects if x.op.regions)
    assert [x.dtype.name for x in loop.inputs if x.rank == 2] == ["float32", "float16"]


@pytest.mark.parametrize("passes", [chervil.optimize, lambda graph: graph], ids=["optimised", "as read"])
def test_a_converted_model_does_not_overflow(passes, tmp_path):
    text = pieces({name: CASES[name] for name in ("layer_norm", "sum", "conv", "loop")})
    chervil.write(passes(chervil.read(model_of(text, WEIGHTS))), tmp_path / "model.onnx")
    wanted = expected(text, WEIGHTS, FEED)
    assert_right(dict(zip(wanted, onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, FEED))), wanted)
    assert_right(chervil.compile(tmp_path / "model.onnx").run(FEED), wanted)


def test_int8_layers_give_unrounded_sums():
    text = "(T[n, 192] x) => (T[] y) { p = MatMul(x, w)  y = Div(p, thousand) }"
    weights, feed = {"w": noise(WIDTH, 8, scale=50), "thousand": 1000.0}, {"x": noise(9, WIDTH, scale=300)}
    engine = chervil.compile(model_of(text, weights), precision="int8", calibration=[feed])
    assert_right(engine.run(feed), expected(text, weights, feed), floor=0.05)
