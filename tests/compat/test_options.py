"""Options that change the model or write a file. Tests that take `ort` hold for ONNX Runtime too."""

import gc
import json
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from compat.models import SHIFT, SHIFTED, X, described, errors_of, model, proto

import chervil
from chervil import onnxruntime as ours

ADD = "(float[n, 2] x) => (float[n, 2] y) <float[2] w = {10, 20}> { y = Add(x, w) }"
FOLDABLE = """
    (float[n, 2] x, bool c, float[2] bias) => (float[n, 2] y, float[2] fixed)
    <float[2, 2] w = {1, 2, 3, 4}, float[2] bias = {1, 1}, float[2] unused = {0, 0},
     int8[2] q = {3, -3}, float s = {2}> {
        t = Transpose(w) two = Constant <value = float {2}> () u = Mul(t, two) half = Reciprocal(two)
        p = MatMul(x, u) dead = Neg(p) b = Neg(bias) d = DequantizeLinear(q, s) r = Sum(p, b, d)
        noise = RandomUniform <shape = [2], low = 0.0, high = 1e-9> () fixed = Abs(bias) z = Add(r, noise)
        y = If <then_branch = a () => (float[n, 2] e) { e = Mul(z, half) },
                else_branch = b () => (float[n, 2] f) { f = Neg(z) }> (c)
    }
"""


def options_with(ort, entries=(), **attributes):
    options = ort.SessionOptions()
    for key, value in dict(entries).items():
        options.add_session_config_entry(key, value)
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


def saved_apart(source, folder):
    """With its weights in the file `weights`."""
    for tensor in source.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    folder.mkdir()
    onnx.save(source, path := folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return path


def added(session):
    return (session.run(["y"], {"x": X})[0] - X)[0].tolist()


def test_a_profile_is_a_chrome_trace(ort, tmp_path):
    options = options_with(ort, enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    source = proto("(float[n, 2] x) => (float[n, n] y) { t = Transpose(x) y = MatMul(x, t) }")
    source.graph.node[0].name, source.graph.node[1].name = "turn", 'the "product"'
    session = ort.InferenceSession(source.SerializeToString(), options)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X @ X.T)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding, ort.RunOptions())
    path = session.end_profiling()
    session.run(None, {"x": X})
    assert ([str(x) for x in tmp_path.glob("trace_*.json")], session.end_profiling()) == ([path], "")
    with open(path) as file:
        events = json.load(file)
    assert all(x.keys() == {"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"} and x["ph"] == "X" for x in events)
    assert [x["name"] for x in events[:2]] == ["model_loading_array", "session_initialization"]
    runs, nodes = [x for x in events if x["name"] == "model_run"], [x for x in events if x["cat"] == "Node"]
    assert len(runs) == 2 and session.get_profiling_start_time_ns() > 10**18
    for run in runs:
        inside = [x for x in nodes if run["ts"] <= x["ts"] <= x["ts"] + x["dur"] <= run["ts"] + run["dur"] + 1]
        assert len(inside) == len(nodes) // 2
        assert any("product" in x["name"] and "matmul" in x["args"]["op_name"].lower() for x in inside)
    assert {x["args"]["provider"] for x in nodes} == {"CPUExecutionProvider"}


def test_a_profile_is_written_when_its_session_goes(ort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ort.InferenceSession(SHIFT, options_with(ort, enable_profiling=True)).run(None, {"x": X})
    gc.collect()
    [path] = tmp_path.glob("onnxruntime_profile_*.json")
    assert "model_run" in [event["name"] for event in json.loads(path.read_text())]


def test_a_copy_of_a_session_leaves_the_profile_alone(tmp_path):
    options = options_with(ours, enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    first, second = ours.InferenceSession(SHIFT, options), ours.InferenceSession(SHIFT, options)
    copy = pickle.loads(pickle.dumps(first))
    assert (copy.run(["y"], {"x": X})[0].tolist(), copy.end_profiling()) == (SHIFTED, "")
    assert first.end_profiling() != second.end_profiling()


@pytest.mark.parametrize("name", ["profile_file_prefix", "optimized_model_filepath"])
def test_a_file_that_cannot_be_written_is_named(tmp_path, name):
    options = options_with(ours, enable_profiling=name.startswith("profile"), **{name: str(tmp_path / "none" / "x")})
    with pytest.raises(errors_of(ours).Fail, match=r"cannot write.*none"):
        ours.InferenceSession(SHIFT, options)


def test_added_initializers(ort):
    for weights in ([1, 2], [3, 4]):  # the cache must tell them apart
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32(weights))
        options.add_initializer("w", value)
        options.add_initializer("of_another_model", value)
        for source in (model(ADD), SHIFT):
            assert added(ort.InferenceSession(source, options)) == weights
    assert added(ort.InferenceSession(model(ADD))) == [10, 20]
    with pytest.raises(RuntimeError):
        options.add_initializer("w", value)


def test_external_weights_from_elsewhere(ort, tmp_path):
    path = saved_apart(proto(ADD), tmp_path / "own")
    (tmp_path / "weights").write_bytes(np.float32([5, 6]).tobytes())
    value, contents = ort.OrtValue.ortvalue_from_numpy(np.float32([1, 2])), np.float32([3, 4, 9]).tobytes()
    by_value, by_file = ort.SessionOptions(), ort.SessionOptions()
    by_value.add_external_initializers(["w"], [value])
    by_file.add_external_initializers_from_files_in_memory(["weights"], [contents], [8])
    by_folder = options_with(ort, {"session.model_external_initializers_file_folder_path": str(tmp_path)})
    for source in (path, path.read_bytes()):
        sessions = [ort.InferenceSession(source, options) for options in (by_value, by_file, by_folder)]
        assert list(map(added, sessions)) == [[1, 2], [3, 4], [5, 6]]
    if ort is ours:
        assert [added(pickle.loads(pickle.dumps(x))) for x in sessions] == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(("name", "weights"), [("q", np.float32([1, 2])), ("w", np.float32([1])), ("w", np.ones(2))])
def test_an_external_initializer_must_fit(ort, tmp_path, name, weights):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(weights)
    options.add_external_initializers([name], [value])
    with pytest.raises(errors_of(ort).Fail, match=f"initializer '{name}'" if ort is ours else None):
        ort.InferenceSession(saved_apart(proto(ADD), tmp_path / "own"), options)


def test_the_folder_of_weights_cannot_be_left(tmp_path):
    source = onnx.load(saved_apart(proto(ADD), tmp_path / "own"), load_external_data=False)
    source.graph.initializer[0].external_data[0].value = "../own/weights"
    (tmp_path / "other").mkdir()
    options = options_with(ours, {"session.model_external_initializers_file_folder_path": str(tmp_path / "other")})
    with pytest.raises(chervil.ModelError, match="outside"):
        ours.InferenceSession(source.SerializeToString(), options)


@pytest.mark.parametrize("apart", ["", "source", "both"])
def test_the_optimized_model_has_no_constant_or_dead_node(tmp_path, apart):
    source = saved_apart(proto(FOLDABLE), tmp_path / "own") if apart else model(FOLDABLE)
    prefix, path = "session.optimized_model_external_initializers", tmp_path / "optimized.onnx"
    entries = {f"{prefix}_file_name": "data", f"{prefix}_min_size_in_bytes": "8"} if apart == "both" else {}
    for _ in range(2):
        ours.InferenceSession(source, options_with(ours, entries, optimized_model_filepath=str(path)))
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert " ".join(x.op_type for x in graph.node) == "MatMul Neg DequantizeLinear Sum RandomUniform Abs Add If"
    assert {x.name for x in graph.initializer} == {"bias", "q", "s", "u", "half"}
    assert (tmp_path / "data").exists() == (apart == "both")
    before = onnxruntime.InferenceSession(source)
    for after in (onnxruntime.InferenceSession(path), ours.InferenceSession(path)):
        assert described(after) == described(before)
        for feed in ({"x": X, "c": np.array(True)}, {"x": X, "c": np.array(False), "bias": np.float32([5, -6])}):
            for actual, expected in zip(after.run(None, feed), before.run(None, feed), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_the_optimized_model_has_what_the_options_gave(tmp_path):
    options = options_with(ours, optimized_model_filepath=str(path := tmp_path / "optimized.onnx"))
    options.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(np.float32([1, 2])))
    options.add_free_dimension_override_by_name("n", 3)
    old = "(float[n, 2] x, float[2] w) => (float[n, 2] y) <float[2] w = {10, 20}> { v = Neg(w) y = Add(x, v) }"
    for level, count in (("ORT_ENABLE_BASIC", 1), ("ORT_DISABLE_ALL", 2)):
        options.graph_optimization_level = getattr(ours.GraphOptimizationLevel, level)
        ours.InferenceSession(model(old, ir_version=3), options)
        session = onnxruntime.InferenceSession(path)
        assert (added(session), session.get_inputs()[0].shape) == ([-1, -2], [3, 2])
        assert len(onnx.load(path).graph.node) == count


def test_the_ort_format_is_refused(tmp_path):
    with pytest.raises(chervil.UnsupportedError, match="ORT format"):
        ours.InferenceSession(SHIFT, options_with(ours, optimized_model_filepath=str(tmp_path / "model.ort")))
    assert not list(tmp_path.iterdir())


def test_a_seed_fixes_the_draws_of_later_sessions(ort, monkeypatch):
    monkeypatch.setattr("chervil.compat.environment.process.seed", None)
    source = model("""
        (float[64] x) => (float[64] a, float[64] b, float[64] c) <float half = {0.5}, bool on = {1}> {
            a = RandomNormalLike(x) b = RandomNormal <shape = [64]> () c = Dropout(x, half, on)
        }
    """)

    def draws(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(source)
        return [x.tobytes() for _ in range(2) for x in session.run(None, {"x": np.ones(64, np.float32)})]

    first, other = draws(1), draws(1000)
    assert draws(1) == first
    assert len({*first, *other}) == 12


def test_custom_operators_matter_only_to_a_model_that_has_them():
    options = ours.SessionOptions()
    options.register_custom_ops_library("ops.so")
    assert added(ours.InferenceSession(SHIFT, options)) == [10, 20]
    with pytest.raises(chervil.UnsupportedError, match=r"(?s)Nope.*ops\.so"):
        ours.InferenceSession(model("(float x) => (float y) { y = mine.Nope(x) }"), options)


def test_a_cancelled_load(ort):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(errors_of(ort).ModelLoadCanceled):
        ort.InferenceSession(SHIFT, options)


def test_global_threads_serve_sessions_without_their_own(monkeypatch):
    monkeypatch.setattr("chervil.compat.environment.process.threads", 0)
    ours.set_global_thread_pool_sizes(3, 1)
    choices = (options_with(ours, use_per_session_threads=x, intra_op_num_threads=5) for x in (False, True))
    assert [ours.InferenceSession(SHIFT, options)._model.threads for options in choices] == [3, 5]
