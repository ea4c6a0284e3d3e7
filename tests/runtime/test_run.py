import types

import numpy as np
import pytest
from runtime.models import agrees, assert_same, counts, dense, expected, model, node, pair, random

import chervil
from chervil import InputError
from chervil.api.engine import compiled_model
from chervil.runtime.compile.progress import reporting


def test_the_public_names():
    errors = ["ChervilError", "DeviceError", "InputError", "ModelError", "UnsupportedError"]
    others = ["Engine", "Graph", "State", "__version__", "compile", "devices", "load", "optimize", "read"]
    others += ["Tensor", "tensor", "where", "write", "CudaKernel", "cuda_kernel", "LanguageModel", "language_model"]
    assert sorted(chervil.__all__) == sorted(errors + others)
    assert all(issubclass(getattr(chervil, name), chervil.ChervilError) for name in errors)


def test_each_listed_device_runs_a_model():
    assert chervil.devices()[0].name == "cpu"
    for device in chervil.devices():
        agrees(chervil.compile(dense(), device.name, threads=device.threads, strict=True), dense(), x=random(3, 128))


def test_ports_show_inferred_shapes_and_not_declared_ones():
    nodes = [node("Concat", ["a", "a", "b"], ["y"], axis=0)]
    engine = chervil.compile(model(nodes, {"a": ["n", 3], "b": ["past", 3]}, {"y": ["wrong", 7]}))
    assert [(x.name, x.dtype, x.shape) for x in engine.inputs] == [("a", "f4", ("n", 3)), ("b", "f4", ("past", 3))]
    assert [(x.name, x.dtype, x.shape) for x in engine.outputs] == [("y", "f4", ("2*n+past", 3))]


def test_inner_tensors_are_outputs_in_the_order_asked_for():
    x, proto = random(2, 128), dense()
    outputs = chervil.compile(proto, outputs=["y", "product"]).run({"x": x})
    product = x @ random(128, 128)
    assert_same(outputs, {"y": expected(proto, {"x": x})["y"], "product": product})
    with pytest.raises(chervil.ChervilError, match="nowhere"):
        chervil.compile(proto, outputs=["nowhere"])


def unaligned(x):
    array = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    assert not array.flags.aligned
    return array


class Foreign:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        unaligned,
        lambda x: x.astype(x.dtype.newbyteorder()),
        np.ma.asarray,
        np.ndarray.tolist,
        Foreign,
    ],
)
def test_an_array_gives_the_same_answer_however_it_is_stored(disguise):
    x = random(5, 128)
    engine = chervil.compile(dense())
    np.testing.assert_array_equal(engine.run({"x": disguise(x)})["y"], engine.run({"x": x})["y"], strict=True)


def test_any_mapping_is_a_feed(tmp_path):
    feed = {"b": random(2, 3), "a": random(2, 3, seed=1)}
    np.savez(tmp_path / "feed.npz", **feed)
    engine = chervil.compile(pair("Sub"))
    with np.load(tmp_path / "feed.npz") as saved:
        for mapping in (feed, saved, types.MappingProxyType(feed)):
            assert_same(engine.run(mapping), {"y": feed["a"] - feed["b"]})


def test_scalars_keep_rank_zero():
    port = (np.int32, [])
    engine = chervil.compile(model([node("Add", ["a", "b"], ["y"])], {"a": port, "b": port}, {"y": port}))
    assert_same(engine.run({"a": np.int32(2), "b": 5}), {"y": np.array(7, np.int32)})
    for bad in (2**40, 1.5, np.int64(2), "2", None):
        with pytest.raises(InputError, match=r"'b'.*int32"):
            engine.run({"a": np.int32(2), "b": bad})


def test_a_run_changes_neither_inputs_nor_earlier_outputs_nor_weights():
    nodes = [node("Relu", ["x"], ["y"]), node("Identity", ["x"], ["same"]), node("Identity", ["w"], ["weights"])]
    proto = model(nodes, {"x": ["n"]}, {"y": None, "same": None, "weights": None}, w=random(4))
    engine, x = chervil.compile(proto), random(9)
    first = engine.run({"x": x})
    for array in engine.run({"x": x}).values():
        array[:] = 77
    agrees(engine, proto, x=random(9, seed=1))
    np.testing.assert_array_equal(x, random(9))
    assert_same(first, expected(proto, {"x": x}))


GOOD = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"a": GOOD}, r"missing input 'b' \(float32\[n, 3\]\)"),
        ({"a": GOOD, "B": GOOD}, r"no input 'B'; it takes 'a' \(float32\[n, 3\]\), 'b'"),
        ({"a": GOOD, "b": GOOD, 3: GOOD}, "no input 3"),
        ({"a": GOOD, "b": GOOD.astype(float)}, "'b' must be an array of float32, not float64"),
        ({"a": GOOD, "b": GOOD.view(np.int32)}, "'b' must be an array of float32, not int32"),
        ({"a": GOOD, "b": GOOD[0]}, r"'b' must have the shape \[n, 3\], not \[3\]: rank 1 instead of 2"),
        ({"a": GOOD, "b": GOOD.T}, r"'b' must have the shape \[n, 3\], not \[3, 2\]: axis 1 is 2 instead of 3"),
        ({"a": GOOD, "b": [[1, 2, 3], [4]]}, r"'b' \(float32\[n, 3\]\) cannot be made from this list"),
        ({"a": GOOD, "b": None}, "'b' must be an array of float32, not NoneType"),
        ([GOOD, GOOD], "expected a mapping such as {'a': array, 'b': array}, but got list"),
        (GOOD, "expected a mapping"),
    ],
)
def test_a_bad_feed_says_what_was_expected(feed, message):
    engine = chervil.compile(pair())
    engine.run({"a": GOOD, "b": GOOD})
    with pytest.raises(InputError, match=message):
        engine.run(feed)
    agrees(engine, pair(), a=GOOD + 1, b=GOOD + 2)
    assert counts(engine) == (1, 0)


def test_an_index_out_of_range_is_an_input_error():
    nodes = [node("Gather", ["table", "ids"], ["y"], "lookup")]
    proto = model(nodes, {"ids": (np.int64, ["n"])}, {"y": None}, table=random(10, 4))
    engine = chervil.compile(proto)
    for index in (10, -11, 2**40):
        with pytest.raises(InputError, match=r"'lookup'.*out of range"):
            engine.run({"ids": np.array([1, index])})
    agrees(engine, proto, ids=np.array([9, -10]))


def test_an_input_with_a_default_may_be_overridden():
    proto = model([node("Mul", ["x", "scale"], ["y"])], {"scale": [3], "x": ["n", 3]}, {"y": None}, scale=random(3))
    engine = chervil.compile(proto)
    assert [x.name for x in engine.inputs] == ["x"]
    for seed in (1, 2):
        agrees(engine, proto, x=random(seed, 3))
        agrees(engine, proto, x=random(seed, 3), scale=random(3, seed=seed))
    assert counts(engine) == (2, 0)
    with pytest.raises(InputError, match="optionally 'scale'"):
        engine.run({"x": GOOD, "scales": GOOD})


def test_a_model_without_inputs_runs():
    proto = model([node("Neg", ["w"], ["y"])], {}, {"y": None}, w=random(3))
    agrees(chervil.compile(proto), proto)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "abacus"}, chervil.DeviceError, "abacus"),
        ({"device": None}, InputError, "device"),
        ({"precision": "q7.8"}, chervil.UnsupportedError, "q7.8"),
        ({"precision": "rough"}, InputError, "rough"),
        ({"memory_budget": 1 << 30}, chervil.UnsupportedError, "memory_budget"),
        ({"threads": 0}, InputError, "threads"),
        ({"threads": 1.5}, InputError, "threads"),
        ({"cache_dir": 3}, InputError, "cache_dir"),
        ({"outputs": []}, InputError, "outputs"),
        ({"shapes": (2, 3)}, InputError, "shapes must map"),
        ({"shapes": {"a": 2}}, InputError, "shape of 'a'"),
        ({"shapes": {"a": (-1, 3)}}, InputError, "shape of 'a'"),
        ({"shapes": {"a": (2, 4)}}, InputError, "axis 1 is 4 instead of 3"),
        ({"shapes": {"c": (2, 3)}}, InputError, "no input 'c'"),
        ({"buckets": "pow3"}, InputError, "pow2"),
        ({"buckets": {"n": [0, 4]}}, InputError, "positive"),
        ({"buckets": {"n": []}}, InputError, "positive"),
        ({"buckets": {"m": [4]}}, InputError, "named 'm'; the model has 'n'"),
    ],
)
def test_a_bad_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        chervil.compile(pair(), **options)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(InputError, match="timeout"):
        chervil.compile(pair()).run({"a": GOOD, "b": GOOD}, timeout=timeout)


def test_the_stages_and_the_profile_describe_the_plan_that_runs():
    engine, feed = chervil.compile(dense()), {"x": random(4, 128)}
    engine.warmup({"x": (4, 128)})
    assert compiled_model(engine).explain(feed).source.inputs[0].shape == (4, 128)
    assert str(compiled_model(engine).explain().optimized.inputs[0].type) == "float32[n, 128]"
    launches = compiled_model(engine).explain(feed).lowered.plan.launches
    assert [timing.launch.label for timing in compiled_model(engine).profile(feed)] == [
        launch.label for launch in launches
    ]


def test_a_skipped_rule_does_not_fire_and_does_not_share_plans():
    nodes = [node("Transpose", ["x"], ["t"]), node("Transpose", ["t"], ["y"])]
    engine = chervil.compile(model(nodes, {"x": ["n", 3]}, {"y": None}))
    fired = {rule for rule, _ in compiled_model(engine).explain().rules}
    without = compiled_model(engine).without(fired)
    assert fired
    assert not fired & {rule for rule, _ in without.explain().rules}
    assert counts(chervil.Engine(without)) == (1, 0)


def test_progress_is_reported_only_while_compiling():
    stages = []
    with reporting(lambda stage, done, total: stages.append(stage)):
        chervil.compile(dense())
        assert list(dict.fromkeys(stages)) == ["reading", "optimising", "lowering", "generating code", "done"]
        stages.clear()
        chervil.compile(dense()).run({"x": random(2, 128)})
    assert stages == []
