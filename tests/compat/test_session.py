"""Runs, options and errors. Tests that take `ort` hold for ONNX Runtime too."""

import pickle
import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from compat.models import OBJECTS, SHIFT, SHIFTED, X, errors_of, model

import chervil
from chervil import onnxruntime as ours
from chervil.runtime.model import CompiledModel

NEGATE_SCALAR = model("(float x) => (float y) { y = Neg(x) }")
COUNT = model("""
    (float x, int64 trips) => (float y) {
        y = Loop <body = b (int64 i, bool go, float a) => (bool again, float b) { again = Identity(go) b = Cos(a) }>
            (trips, "", x)
    }
""")


def test_paths_with_external_weights(ort, tmp_path):
    source, path = onnx.load_from_string(SHIFT), tmp_path / "modèle.onnx"
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([10, 20]), "w"))
    onnx.save(source, path, save_as_external_data=True, location="weights", size_threshold=0)
    for given in (path, str(path)):
        session = ort.InferenceSession(given)
        assert session.run(None, {"x": X})[0].tolist() == SHIFTED
        assert session._model_path == str(path)


@pytest.mark.parametrize("names", [None, [], ["size"], ("size", "y"), ["y", "y"]])
def test_any_choice_of_outputs(ort, names):
    results = ort.InferenceSession(SHIFT).run(output_names=names, input_feed={"x": X}, run_options=None)
    expected = {"y": SHIFTED, "size": [3, 2]}
    assert type(results) is list
    assert [x.tolist() for x in results] == [expected[name] for name in names or expected]


def test_output_names_may_be_an_iterator(ort):
    session, calls, options = ort.InferenceSession(SHIFT), queue.Queue(), ort.SessionOptions()
    assert [x.tolist() for x in session.run((x for x in ("size", "y")), {"x": X})] == [[3, 2], SHIFTED]
    [y] = session.run_with_ort_values((x for x in ["y"]), {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert y.numpy().tolist() == SHIFTED
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(SHIFT, options)
    session.run_async((x for x in ["y"]), {"x": X}, lambda results, *_: calls.put(results), None)
    assert [x.tolist() for x in calls.get(timeout=60)] == [SHIFTED]


def test_an_input_that_no_node_reads_may_be_none(ort):
    branches = (
        "then_branch = a () => (float[n, 2] p) { p = Neg(x) }, else_branch = b () => (float[n, 2] q) { q = Abs(x) }"
    )
    ports = "(float[n, 2] x, bool c, int64[n, m, 4] spare, string[1] word, seq(float) s) => (float[n, 2] y)"
    session = ort.InferenceSession(model(f"{ports} {{ y = If <{branches}> (c) }}"))
    feed = {"x": X, "c": np.array(True), "spare": None, "word": None, "s": None}
    assert session.run(None, feed)[0].tolist() == (-X).tolist()
    expect_error(ort, ValueError, lambda: session.run(None, {"x": X, "c": feed["c"]}))
    with pytest.raises(Exception, match=r"Missing Input: x|missing input 'x'"):
        session.run(None, feed | {"x": None})


def test_forms_of_input(ort):
    session = ort.InferenceSession(SHIFT)
    for x in (X.astype(int).tolist(), list(X.astype(float)), np.asfortranarray(X), ort.OrtValue.ortvalue_from_numpy(X)):
        assert session.run(["y"], {"x": x})[0].tolist() == SHIFTED
    assert session.run(["y"], {"x": X, "w": np.float32([0, 0])})[0].tolist() == X.tolist()
    assert session.run(["y"], {"x": X, "w": None, "token_type_ids": None})[0].tolist() == SHIFTED


def test_lists_are_cast(ort):
    session = ort.InferenceSession(
        model("(int64[n] i, bool[n] b) => (int64[n] j, bool[n] c) { j = Neg(i) c = Not(b) }")
    )
    j, c = session.run(None, {"i": [1.5, True], "b": [2, 0]})
    assert (j.dtype, j.tolist(), c.tolist()) == (np.int64, [-1, -1], [False, True])


def test_a_scalar_input_takes_any_rank(ort):
    session = ort.InferenceSession(NEGATE_SCALAR)
    for x in (np.array(2, np.float32), np.float32([2]), X):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.asarray(-x), strict=True)


def test_strings_sequences_and_optionals(ort):
    session = ort.InferenceSession(OBJECTS)
    for words in (["a", "é"], np.array(["a", "é"]), np.array(["a", "é"], object)):
        items, has, echoed, maybe = session.run(None, {"items": list(X), "words": words})
        assert (type(items), [x.tolist() for x in items]) == (list, X.tolist())
        assert (bool(has), echoed.dtype, echoed.tolist(), maybe) == (False, object, ["a", "é"], None)
    feed = {"items": [], "words": ["", ""], "maybe": np.int64([1, 2])}
    items, has, _, maybe = session.run(None, feed)
    assert (items, bool(has), maybe.tolist()) == ([], True, [1, 2])
    assert session.run(["maybe2"], {**feed, "maybe": None}) == [None]


def expect_error(ort, name, action):
    """The class that ONNX Runtime raises, which for Chervil is one of its own errors too."""
    with pytest.raises(getattr(errors_of(ort), name) if isinstance(name, str) else name) as caught:
        action()
    if ort is ours and name is not TypeError:
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), chervil.ChervilError)
    return caught.value


@pytest.mark.parametrize(
    ("names", "feed", "error"),
    [
        (None, {}, ValueError),
        (None, {"X": X}, ValueError),
        (None, {"x": X, "q": X}, "InvalidArgument"),
        (None, {"x": X.astype(float)}, "InvalidArgument"),
        (None, {"x": X[0]}, "InvalidArgument"),
        (None, {"x": X.T}, "InvalidArgument"),
        (None, {"x": [[1], [1, 2]]}, RuntimeError),
        (["q"], {"x": X}, "InvalidArgument"),
        ("y", {"x": X}, TypeError),
    ],
)
def test_bad_requests(ort, names, feed, error):
    session = ort.InferenceSession(SHIFT)
    assert not isinstance(expect_error(ort, error, lambda: session.run(names, feed)), errors_of(ort).Fail)
    assert session.run(["y"], {"x": X})[0].tolist() == SHIFTED


@pytest.mark.parametrize(("op", "error"), [("Add", "Fail"), ("Reshape", "Fail"), ("Gather", "InvalidArgument")])
def test_a_node_that_fails(ort, op, error):
    size = 1 if op == "Reshape" else "m"
    session = ort.InferenceSession(model(f"(int64[n] x, int64[{size}] i) => (int64[k] y) {{ y = {op}(x, i) }}"))
    expect_error(ort, error, lambda: session.run(None, {"x": [1, 2], "i": [3] if size == 1 else [3, 3, 3]}))


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("there/is/none.onnx", "NoSuchFile"),
        (".", "InvalidProtobuf"),
        (b"not a model", "InvalidProtobuf"),
        (SHIFT[:40], "InvalidProtobuf"),
        (model("(float x) => (float y) { y = Nope(x) }"), "InvalidGraph"),
        (model("(float x) => (float y) { y = mine.Nope(x) }"), "Fail"),
        (model("(float x) => (float y) { y = Neg(q) }"), "InvalidArgument"),
        (model("(float x, int64 i) => (float y) { y = Add(x, i) }"), "Fail"),
        (3, TypeError),
    ],
    ids=["missing", "folder", "text", "truncated", "operator", "custom", "undefined", "types", "number"],
)
def test_bad_models(ort, source, error):
    expect_error(ort, error, lambda: ort.InferenceSession(source))


def test_terminate_ends_an_endless_loop(ort):
    session, options, ended = ort.InferenceSession(COUNT), ort.RunOptions(), queue.Queue()
    x = np.array(0, np.float32)
    short, endless = ({"x": x, "trips": np.array(trips, np.int64)} for trips in (1, 2**62))
    assert session.run(None, short, options) == [1]

    def work():
        try:
            session.run(None, endless, options)
        except Exception as error:
            ended.put(error)

    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(0.2)
    assert thread.is_alive()
    options.terminate = True
    assert isinstance(ended.get(timeout=60), errors_of(ort).Fail)
    expect_error(ort, "Fail", lambda: session.run(None, short, options))
    options.terminate = False
    assert session.run(None, short, options) == [1]


def test_run_async(ort):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(SHIFT, options)
    session.run_async(["y"], {"x": X}, lambda *call: calls.put(call), "first")
    [y], tag, error = calls.get(timeout=60)
    assert (y.tolist(), tag, error) == (SHIFTED, "first", "")
    session.run_async(["nothing"], {"x": X}, lambda *call: calls.put(call), "second")
    results, tag, error = calls.get(timeout=60)
    assert (results, tag, "nothing" in error) == ([], "second", True)


@pytest.mark.parametrize("providers", [["CUDAExecutionProvider"], [("CUDAExecutionProvider", {"device_id": 0})]])
def test_a_missing_provider_warns(ort, providers):
    warning = "Specified provider 'CUDAExecutionProvider' is not in available provider names"
    with pytest.warns(UserWarning, match=warning):
        session = ort.InferenceSession(SHIFT, providers=providers)
    with pytest.warns(UserWarning, match=warning):
        session.set_providers(providers)
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert session.run(["y"], {"x": X})[0].tolist() == SHIFTED


@pytest.mark.filterwarnings("error")
def test_providers(ort):
    assert (ort.get_device(), ort.get_available_providers()[-1]) == ("CPU", "CPUExecutionProvider")
    session = ort.InferenceSession(SHIFT, None, ["CPUExecutionProvider"], [{"arena_extend_strategy": 1}])
    for providers, options in (([3], None), (["CPUExecutionProvider"], [{}, {}])):
        with pytest.raises(ValueError, match="provider"):
            session.set_providers(providers, options)


@pytest.mark.parametrize(
    ("providers", "options"), [([("CPUExecutionProvider", None)], None), ([None], None), (["CPUExecutionProvider"], [])]
)
def test_malformed_providers_are_reported_and_the_cpu_serves(ort, providers, options, capsys):
    session = ort.InferenceSession(SHIFT, None, providers, options)
    assert "Falling back to ['CPUExecutionProvider']" in capsys.readouterr().out
    assert session.run(["y"], {"x": X})[0].tolist() == SHIFTED
    with pytest.raises(ValueError, match="provider"):
        ort.InferenceSession(SHIFT, None, providers, options, enable_fallback=0)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_fall_back_to_the_cpu_can_be_forbidden(ort):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    expect_error(ort, "Fail", lambda: ort.InferenceSession(SHIFT, options, ["CUDAExecutionProvider"]))


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_attributes_and_defaults_of_onnxruntime(name):
    theirs, mine = getattr(onnxruntime, name)(), getattr(ours, name)()
    for attribute in (x for x in dir(mine) if not x.startswith("_") and not callable(getattr(mine, x))):
        value = getattr(theirs, attribute)
        assert getattr(mine, attribute) == getattr(value, "value", value), attribute
    for options in (theirs, mine):
        with pytest.raises(AttributeError):
            options.intra_op_threads = 1


def test_tuning_is_accepted(ort):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode, options.enable_mem_pattern = ort.ExecutionMode.ORT_PARALLEL, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(SHIFT, sess_options=options, disabled_optimizers=["ConstantFolding"])
    assert session.run(["y"], {"x": X}, run_options)[0].tolist() == SHIFTED
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    expect_error(ort, RuntimeError, lambda: run_options.get_run_config_entry("absent"))
    expect_error(ort, RuntimeError, lambda: ort.set_default_logger_severity(9))


def test_threads_and_arena_shrinkage_reach_the_engine(monkeypatch):
    options, run_options, releases = ours.SessionOptions(), ours.RunOptions(), []
    for asked, used in ((3, 3), (0, chervil.devices()[0].threads), (-1, chervil.devices()[0].threads)):
        options.intra_op_num_threads = asked
        session = ours.InferenceSession(SHIFT, options)
        assert session._model.threads == used
    monkeypatch.setattr(CompiledModel, "release", lambda engine: releases.append(engine))
    session.run(None, {"x": X}, run_options)
    assert not releases
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session.run(None, {"x": X}, run_options)
    assert releases == [session._model]


def test_the_options_of_the_real_package_are_refused():
    with pytest.raises(TypeError, match=r"chervil\.onnxruntime\.SessionOptions"):
        ours.InferenceSession(SHIFT, onnxruntime.SessionOptions())


def test_a_session_can_be_sent_to_another_process():
    session = pickle.loads(pickle.dumps(ours.InferenceSession(NEGATE_SCALAR)))
    assert session.run(None, {"x": [2]})[0].tolist() == [-2]
