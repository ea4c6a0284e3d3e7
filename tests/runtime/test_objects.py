"""Strings, sequences, optionals and narrow types as inputs and outputs."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from runtime.models import assert_same, counts, expected, random

import chervil
from chervil import InputError


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> test {text}')


JOIN = parsed("(string[n] a, string b) => (string[n] y, string same) { y = StringConcat(a, b) same = Identity(b) }")
INSERT = parsed("(seq(float[n]) s, float[m] x) => (seq(float[n]) y) { y = SequenceInsert(s, x) }")
HAS = parsed(
    "(optional(float[n]) x) => (bool has, optional(float[n]) y) { has = OptionalHasElement(x) y = Identity(x) }"
)
WORDS = ["crème", "", "b"]


@pytest.mark.parametrize(
    "words",
    [WORDS, np.array(WORDS), np.array(WORDS, object), np.array(WORDS, "T"), np.char.encode(WORDS, "utf-8")],
)
def test_strings_come_in_any_form_and_leave_as_objects(words):
    outputs = chervil.compile(JOIN).run({"a": words, "b": "!"})
    wanted = expected(JOIN, {"a": np.array(WORDS, object), "b": np.array("!", object)})
    for name, array in wanted.items():
        np.testing.assert_array_equal(outputs[name], array, strict=True)


def test_a_sequence_is_a_list_and_shares_nothing_with_the_feed():
    for wanted in [(1, 0), (0, 1)]:
        engine = chervil.compile(INSERT)
        assert [x.kind for x in (*engine.inputs, *engine.outputs)] == ["sequence", "tensor", "sequence"]
        assert counts(engine) == wanted
    given = [random(2), random(2, seed=1).astype(">f4")]
    (result,) = engine.run({"s": given, "x": random(3)}).values()
    assert_same(dict(enumerate(result)), dict(enumerate([random(2), random(2, seed=1), random(3)])))
    assert len(given) == 2
    assert not np.shares_memory(result[0], given[0])


def test_a_sequence_may_be_a_state():
    engine = chervil.compile(INSERT)
    state = engine.state({"y": "s"})
    for size in (1, 2, 3):
        assert engine.run({"x": random(size)}, state=state) == {}
    assert [item.size for item in state["s"]] == [1, 2, 3]


def test_an_optional_is_its_content_or_none():
    engine = chervil.compile(HAS)
    assert engine.run({"x": None}) == engine.run({}) == {"has": False, "y": None}
    assert_same(engine.run({"x": random(3)}), {"has": np.array(True), "y": random(3)})


@pytest.mark.parametrize(
    ("proto", "feed", "message"),
    [
        (JOIN, {"a": np.array(["a", 1], object), "b": ""}, "'a' must hold strings, not int"),
        (JOIN, {"a": random(2), "b": ""}, "'a' must hold strings, not float"),
        (JOIN, {"a": [b"\xff"], "b": ""}, "'a' must hold str or UTF-8 bytes"),
        (JOIN, {"a": ["a"], "b": ["b"]}, "'b' must have the shape"),
        (INSERT, {"s": random(2), "x": random(2)}, "'s' must be a list of arrays, not ndarray"),
        (INSERT, {"s": [1.0], "x": random(2)}, "'s' must be a list of arrays, but holds float"),
        (INSERT, {"s": [random(2), np.zeros(2)], "x": random(2)}, "one type, not float32, float64"),
        (INSERT, {"x": random(2)}, r"missing input 's' \(sequence\)"),
        (HAS, {"x": {}}, "'x' must be an array, a list of arrays or None"),
    ],
)
def test_a_bad_object_is_refused(proto, feed, message):
    with pytest.raises(InputError, match=message):
        chervil.compile(proto).run(feed)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", ml_dtypes.bfloat16), ("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("int4", ml_dtypes.int4)],
)
def test_types_that_numpy_lacks_survive_the_cache(name, dtype):
    proto = parsed(f"({name}[n] x) => ({name}[m] y) {{ y = Tile(x, twice) }}")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2]), "twice"))
    x = np.array([-3, 0, 7]).astype(dtype)
    for wanted in [(1, 0), (0, 1)]:
        engine = chervil.compile(proto)
        y = engine.run({"x": x})["y"]
        assert (y.dtype, y.astype(float).tolist(), counts(engine)) == (x.dtype, [-3, 0, 7] * 2, wanted)
    with pytest.raises(InputError, match=f"must be an array of {x.dtype.name}, not uint8"):
        engine.run({"x": x.view(np.uint8)})
