"""String operators and arg-reductions at the edges where Python and NumPy differ from the formats' runtimes.

TensorFlow's own answers are compared in tensorflow_oracle/cases.py.
"""

import itertools

import numpy as np
import onnx.parser
import pytest
from formats.nnef_support import document, in_khronos, in_tract, saved
from formats.writing_support import session_for
from google.protobuf import text_format
from tensorboard.compat.proto import graph_pb2

import chervil
from chervil.ir.hosted import FUNCTIONS

TEXTS = ["CAF\xc9", "caf\xe9", "a\n", "a\vb", "aa", "a{,2}", "", "\u0661", "a.", "\U0001f600"]


def onnx_model(op, result, **attributes):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g(string[n] x) => ({result}[m] y) {{}}')
    model.graph.node.append(onnx.helper.make_node(op, ["x"], ["y"], **attributes))
    return model


def run(model, texts):
    return chervil.compile(model).run({"x": np.array(texts, object)})["y"].tolist()


def assert_as_onnx_runtime(model, texts):
    (expected,) = session_for(model.SerializeToString()).run(None, {"x": np.array(texts, object)})
    np.testing.assert_array_equal(run(model, texts), expected.tolist())


def tensorflow_model(dtype, node):
    source = f'node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_{dtype} }} }} }}'
    axis = 'attr { key: "value" value { tensor { dtype: DT_INT32 int_val: 1 } } }'
    constant = f'node {{ name: "axis" op: "Const" {axis} }}' * ("axis" in node)
    text = f'{source} {constant} node {{ name: "y" input: "x" {node} }}'
    return text_format.Parse(text, graph_pb2.GraphDef()).SerializeToString()


@pytest.mark.parametrize(
    "pattern", ["(?i)caf\xe9", "a$\n", r"a\sb", "a{,2}", r"\pL+", "[[:alpha:]]+", r"\Qa.\E", r"\d", ".", r"\C{4}", ""]
)
def test_regex_full_match_is_re2(pattern):
    assert_as_onnx_runtime(onnx_model("RegexFullMatch", "bool", pattern=pattern), TEXTS)


def test_a_match_does_not_backtrack():
    assert run(onnx_model("RegexFullMatch", "bool", pattern="(a+)+"), ["a" * 100_000 + "b"]) == [False]


@pytest.mark.parametrize("pattern", ["(?=a)a", r"(a)\1", "(", "a{2000}"])
def test_a_pattern_that_re2_rejects_is_named_when_the_model_is_read(pattern, capfd):
    with pytest.raises(chervil.ModelError, match=r"RegexFullMatch.*the pattern .* is not valid in RE2: \w"):
        chervil.read(onnx_model("RegexFullMatch", "bool", pattern=pattern))
    assert not capfd.readouterr().err


def test_stored_graphs_keep_their_python_patterns():
    x = np.array([" ab\v"], object)
    assert FUNCTIONS["string_replace"](x, pattern=r"\A\s+|(b)\s+\Z", rewrite=r"\g<1>", most=0)[0].tolist() == ["ab"]
    assert FUNCTIONS["string_match"](x, pattern=r" ab\s")[0].tolist() == [True]


@pytest.mark.parametrize("action", ["LOWER", "UPPER"])
def test_the_normalizer_maps_one_character_to_one(action):
    """As ONNX Runtime does in a UTF-8 locale, which not every system has."""
    model = onnx_model("StringNormalizer", "string", case_change_action=action, stopwords=["\u0130f"])
    expected = {
        "LOWER": ["stra\xdfe", "\u03c3\u03c3", "i\ufb01\u1fb3"],
        "UPPER": ["STRA\xdfE", "\u03a3\u03a3", "\u0130\ufb01\u1fbc"],
    }
    assert run(model, ["Stra\xdfe", "IF", "\u03a3\u03a3", "\u0130\ufb01\u1fb3"]) == expected[action]


def test_a_cast_reads_numbers_as_c_does():
    texts = [" +1.5\t", "1.", ".5", "-1E+2", "0x10", "-0X1.8p1", "-INF", "Infinity", "NaN", "nan(1)"]
    assert_as_onnx_runtime(onnx_model("Cast", "float", to=1), texts)
    assert_as_onnx_runtime(onnx_model("Cast", "int64", to=7), [" 007 ", "-2.9", "9007199254740993"])


@pytest.mark.parametrize("text", ["1_0", "\u0661", "\xa01", "", "0x", "1(1)", "1" * 100_000 + "x"], ids=range(7))
def test_what_only_python_reads_is_no_number(text):
    for result, code in (("float", 1), ("int64", 7)):
        with pytest.raises(chervil.InputError, match="is not a number"):
            run(onnx_model("Cast", result, to=code), [text])


def test_tensorflow_takes_only_integers_that_fit():
    model = tensorflow_model("STRING", 'op: "StringToNumber" attr { key: "out_type" value { type: DT_INT32 } }')
    assert run(model, ["-2147483648", " +7 "]) == [-(2**31), 7]
    for text in ("1.5", "1e3", "0x10", "2147483648", "inf"):
        with pytest.raises(chervil.InputError, match=f"'{text}' is (not an integer|out of range for int32)"):
            run(model, [text])


def test_tensorflows_argmax_skips_nan_on_a_gpu(gpu):
    x = np.float32([[np.nan, 1, 2], [1, np.nan, 0], [-1, 3, np.nan], [np.nan] * 3, [np.nan, -np.inf, -np.inf]])
    engine = chervil.compile(tensorflow_model("FLOAT", 'op: "ArgMax" input: "axis"'), gpu)
    assert engine.run({"x": x})["y"].tolist() == [2, 0, 1, 0, 0]


@pytest.mark.parametrize("name", ["argmax_reduce", "argmin_reduce"])
def test_nnef_searches_skip_nan(tmp_path, name):
    x = np.float32(list(itertools.product([np.nan, -1, -0.0, 0, 2], repeat=3)))
    folder = saved(tmp_path, {"graph.nnef": document(f"x = external(shape = [125, 3]); y = {name}(x, axes = [1]);")})
    got, starts_with_a_number = chervil.compile(folder).run({"x": x})["y"], ~np.isnan(x[:, 0])
    np.testing.assert_array_equal(got, in_tract(folder, [x])[0])
    np.testing.assert_array_equal(got[starts_with_a_number], in_khronos(folder, [x])[0][starts_with_a_number])
