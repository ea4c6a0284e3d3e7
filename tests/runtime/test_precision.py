"""int8 and fp16 through the public interface, against ONNX Runtime and against NumPy with explicit rounding."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from kernel_harness import assert_close, noise

import chervil
from chervil import InputError, UnsupportedError
from chervil.api.engine import compiled_model
from chervil.devices.cpu import host


def model_of(text, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model.SerializeToString()


W, V = noise((48, 64), seed=1) / 7, noise((64, 32), seed=2) / 8
LAYERS = model_of("(float[n, 48] x) => (float[n, 32] y) { p = MatMul(x, w) r = Relu(p) y = MatMul(r, v) }", w=W, v=V)
FEEDS = [{"x": noise((100, 48), seed=seed)} for seed in range(2)]
FEED = {"x": FEEDS[0]["x"][:9]}


def int8(model=LAYERS, calibration=FEEDS, **options):
    return chervil.compile(model, precision="int8", calibration=calibration, **options)


def cost(engine, model, feed):
    (got,), (exact,) = engine.run(feed).values(), onnxruntime.InferenceSession(model).run(None, feed)
    assert (got.dtype, got.shape) == (exact.dtype, exact.shape)
    return np.abs(got - exact).max() / np.abs(exact).max()


def labels(engine):
    return [launch.label for launch in compiled_model(engine).explain().lowered.plan.launches]


def test_layers_reach_the_integer_kernel_and_requantise_in_its_epilogue():
    engine = int8(calibration=iter(FEEDS))
    assert 1e-3 < cost(engine, LAYERS, FEED) < 0.04
    kernels_per_layer = 2 if host.host_target().isa == "amx" else 1  # for small M and for large
    assert [x.startswith("matmul_int8") for x in labels(engine)] == [False, *[True] * 2 * kernels_per_layer]


def test_an_input_beyond_the_calibrated_range_saturates():
    w = np.eye(8, dtype=np.float32)
    model = model_of("(float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=w)
    engine = int8(model, [{"x": np.full((1, 8), end, np.float32)} for end in (-55, 200)])
    x = np.array([[-90, -55, -3.4, 0, 0.6, 17.2, 200, 1e9]], np.float32)
    assert_close(engine.run({"x": x})["y"], np.rint(x).clip(-55, 200))


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_with_channels_of_unlike_sizes(groups):
    sizes = np.geomspace(0.01, 100, 12, dtype=np.float32)
    conv = f"Conv<pads=[1,1,1,1], strides=[2,2], group={groups}>"
    text = f"(float[n, 16, 9, 9] x) => (float[n, 12, 5, 5] y) {{ y = {conv}(x, w) }}"
    model = model_of(text, w=noise((12, 16 // groups, 3, 3)) * sizes[:, None, None, None])
    feed = {"x": (noise((3, 16, 9, 9)) + 1) * np.linspace(1, 3, 16, dtype=np.float32)[:, None, None]}
    engine = int8(model, [feed])
    got, (exact,) = engine.run(feed)["y"], onnxruntime.InferenceSession(model).run(None, feed)
    assert np.all(np.abs(got - exact).max((0, 2, 3)) < 0.04 * np.abs(exact).max((0, 2, 3)))
    assert any(x.startswith("conv_int8") for x in labels(engine))


def test_one_wide_channel_leaves_codes_for_the_others():
    widths = np.array([200] + [1] * 47, np.float32)
    model = model_of("(float[n, 48] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=W / widths[:, None])
    feed = {"x": FEEDS[0]["x"] * widths}
    assert cost(int8(model, [feed]), model, feed) < 0.1


def test_rounding_the_weights_does_not_shift_the_mean_output():
    model = model_of("(float[n, 48] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=W)
    x = np.abs(noise((4000, 48))) + 3
    errors = int8(model, [{"x": x[:1000]}, {"x": x[1000:]}]).run({"x": x})["y"] - x @ W
    assert np.abs(errors.mean(0)).max() < 0.1 * errors.std()


def test_layers_in_loops_and_in_the_branches_that_calibration_took():
    text = """(float[n, 48] x, bool c, int64 trips) => (float[n, 48] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool go, float[n, 48] h) => (bool on, float[n, 48] next) {
            on = Identity(go)
            next = If(c) <then_branch = t () => (float[n, 48] p) { p = MatMul(h, w) },
                          else_branch = e () => (float[n, 48] q) { q = MatMul(h, v) }>
        }>
    }"""
    model = model_of(text, w=noise((48, 48), seed=1) / 3, v=noise((48, 48), seed=2) / 7)
    feed = FEEDS[0] | {"c": np.array(True), "trips": np.array(2)}
    engine = int8(model, [feed])
    assert 1e-3 < cost(engine, model, feed) < 0.05
    assert cost(engine, model, feed | {"c": np.array(False)}) < 1e-5


def test_every_plan_uses_the_ranges():
    expected = int8().run(FEED)["y"]
    warmed = int8()
    warmed.warmup({"x": (9, 48)})
    for engine in (warmed, int8(buckets={"n": [16]}), int8(shapes={"x": (9, 48)}), pickle.loads(pickle.dumps(warmed))):
        assert_close(engine.run(FEED)["y"], expected)


def test_a_state_uses_the_ranges():
    text = "(float[n, 48] x, float[t, 64] past) => (float[u, 64] y) { p = MatMul(x, w) y = Concat<axis=0>(past, p) }"
    model, feed = model_of(text, w=W), FEED | {"past": np.zeros((0, 64), np.float32)}
    engine = int8(model, [feed])
    state = engine.state({"y": "past"})
    engine.run(FEED, state=state)
    assert cost(engine, model, feed) > 1e-3
    assert_close(state["past"], engine.run(feed)["y"])


def test_the_ranges_are_in_the_cache_key(tmp_path):
    first, again = int8(cache_dir=tmp_path), int8(cache_dir=tmp_path)
    narrow = int8(calibration=[{"x": FEEDS[0]["x"] / 10}], cache_dir=tmp_path)
    assert [x.stats.compilations for x in (first, again, narrow)] == [1, 0, 1]
    assert cost(narrow, LAYERS, FEED) > 0.3


def test_a_warm_calibration_imports_no_compiler(tmp_path):
    (tmp_path / "m.onnx").write_bytes(LAYERS)
    int8(tmp_path / "m.onnx", [{"x": np.ones((1, 48), np.float32)}])
    script = """import sys, chervil
chervil.compile("m.onnx", precision="int8", calibration=[{"x": [[1.0] * 48]}])
assert not {"onnx", "chervil.passes", "chervil.lower"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("form", [bytes, chervil.read])
def test_a_saved_engine_compiles_again_without_the_data(form, tmp_path, monkeypatch):
    engine = int8(form(LAYERS))
    engine.save(tmp_path / "m.chv")
    assert np.array_equal(chervil.load(tmp_path / "m.chv", compile=False).run(FEED)["y"], engine.run(FEED)["y"])
    monkeypatch.setattr("chervil.runtime.cache.saving.compiler_identity", lambda: "another release")
    monkeypatch.setenv("CHERVIL_CPU_ISA", host.instruction_sets()[-1])
    loaded = chervil.load(tmp_path / "m.chv", cache_dir=tmp_path)
    assert loaded.stats.compilations == 1
    assert 1e-3 < cost(loaded, LAYERS, FEED) < 0.04


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs calibration data"),
        ([], "is empty"),
        (FEED, "iterable of feeds"),
        ([FEED["x"]], "feed 0: expected a mapping"),
        ([FEED, {}], "feed 1: missing input 'x'"),
        ([{"x": noise((2, 47))}], "feed 0: input 'x' must have the shape"),
        ([{"x": noise((2, 48), np.float64)}], "must be an array of float32"),
        ([FEED, {"x": FEED["x"] * np.nan}], "feed 1: input 'x' holds NaN"),
        ([{"x": np.sign(W.T) * np.float32(3e38)}], "infinity inside the model"),
        ([{"x": noise((0, 48))}], "no values"),
        ([{"x": FEED["x"] * 0}], "only zeros"),
    ],
)
def test_bad_calibration_data(calibration, message):
    with pytest.raises(InputError, match=message):
        int8(calibration=calibration)


def test_nothing_is_silently_ignored(monkeypatch):
    with pytest.raises(InputError, match="only for precision='int8'"):
        chervil.compile(LAYERS, calibration=FEEDS)
    with pytest.raises(UnsupportedError, match="is for GPUs"):
        chervil.compile(LAYERS, precision="fp16")
    with pytest.warns(RuntimeWarning, match="changes nothing"):
        int8(model_of("(float[n, 48] x) => (float[n, 48] y) { y = Relu(x) }"))
    monkeypatch.setenv("CHERVIL_CPU_ISA", host.instruction_sets()[-1])
    with pytest.raises(UnsupportedError, match="AVX512-BF16"):
        chervil.compile(LAYERS, precision="bf16")


def halved(x):
    return x.astype(np.float16).astype(np.float32)


@pytest.mark.gpu
class TestOnGpus:
    def test_int8(self, gpu):
        assert 1e-3 < cost(int8(device=gpu), LAYERS, FEED) < 0.04
        if gpu != "cuda":
            with pytest.raises(UnsupportedError, match="needs a CPU"):
                chervil.compile(LAYERS, gpu, precision="bf16")

    def test_fp16_rounds_weights_and_inner_activations_and_nothing_else(self, gpu):
        engine = chervil.compile(LAYERS, gpu, precision="fp16")
        x = np.rint(FEED["x"] * 4)  # so that the first sums are exact in any order
        assert_close(engine.run({"x": x})["y"], halved(np.maximum(x @ halved(W), 0)) @ halved(V), 1e-5)
        plan = compiled_model(engine).explain().lowered.plan
        assert {x.itemsize for x in plan.constants} == {2}
        assert len({x.buffers for x in plan.launches}) == 2  # a discrete GPU has two kernels for each matmul

    def test_fp16_convolutions_and_lookups(self, gpu):
        text = """(int64[1, 8, 6] i) => (float[1, 8, 6, 16] y) {
            e = Gather(table, i) a = Conv<pads=[1,1,1,1]>(e, w) r = Relu(a)
            d = Conv<pads=[1,1,1,1], group=8>(r, taps) s = Add(d, r) y = Conv<pads=[1,1,1,1]>(s, w)
        }"""
        model = model_of(text, table=noise((2000, 16)), w=noise((8, 8, 3, 3)), taps=noise((8, 1, 3, 3)))
        engine = chervil.compile(model, gpu, precision="fp16")
        assert 1e-5 < cost(engine, model, {"i": np.arange(48).reshape(1, 8, 6) * 40}) < 2e-3
        assert {x.itemsize for x in compiled_model(engine).explain().lowered.plan.constants} == {2}

    def test_fp16_keeps_what_needs_the_range(self, gpu):
        text = """(float[n, 48] x, int64[n, 1] i) => (float[n, 32] a, float[n, 32] b, float[n, 64] c) {
            p = MatMul(x, w) masked = Add(p, mask) a = MatMul(masked, v)
            f = Cast<to=1>(i) counted = Add(p, f) b = MatMul(counted, v)
            c = MatMul(x, huge)
        }"""
        model = model_of(text, w=W, v=V, mask=np.float32(-1e9) * (noise((64,)) > 0), huge=W * 1e6)
        feed = FEED | {"i": np.full((9, 1), 100_001)}
        got = chervil.compile(model, gpu, precision="fp16").run(feed)
        for ours, exact in zip(got.values(), onnxruntime.InferenceSession(model).run(None, feed)):
            assert_close(ours, exact, 2e-3)

    def test_every_float16_widens_exactly(self, gpu):
        x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
        model = model_of("(float16[65536] x) => (float[65536] y) { y = Cast<to=1>(x) }")
        np.testing.assert_array_equal(chervil.compile(model, gpu).run({"x": x})["y"], x.astype(np.float32))
