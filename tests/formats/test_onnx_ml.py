"""The operators of ai.onnx.ml, against ONNX Runtime. test_onnx_trees.py has the tree ensembles."""

import numpy as np
import onnxruntime
import pytest
from formats.onnx_support import assert_same, ml_node, run, run_onnxruntime
from kernel_harness import noise
from onnx import TensorProto, helper, numpy_helper

import chervil
import chervil.onnxruntime
from chervil.errors import InputError, ModelError, UnsupportedError

X = noise((5, 3))
GAPS = np.float32([[np.nan, 1, -2], [0, np.nan, 3], [0, 0, 0], [-1, -2, -3]])
WHOLE = np.int64([[3, -1, 7], [0, 3, 2**40]])
WORDS = np.array([["b", "é", ""], ["a", "zebra", "b"]], object)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX"]


def numbers(count, seed=0):
    return noise((count,), seed=seed).tolist()


def agree(op, *operands, outputs=1, opset=3, **attributes):
    model, feed = ml_node(op, opset, operands, outputs, attributes)
    expected = run_onnxruntime(model, feed)
    for symbolic in (False, True):
        assert_same(run(model, feed, symbolic), expected)


@pytest.mark.parametrize("x", [X, X[0], X.astype("f8"), WHOLE.astype("i4")], ids=["float", "vector", "double", "int"])
def test_features(x):
    agree("Scaler", x, offset=numbers(3), scale=numbers(3, 1))
    agree("Scaler", x, offset=[0.5], scale=[3.0])
    agree("ArrayFeatureExtractor", x, np.int64([[2, 0], [0, 1]]))
    agree("FeatureVectorizer", x, x, inputdimensions=[2, 5])
    for norm in ("MAX", "L1", "L2"):
        agree("Normalizer", x, norm=norm)


def test_zeros_and_missing_values():
    agree("Normalizer", GAPS[2:], norm="L2")
    agree("Normalizer", GAPS[2:], norm="MAX")
    agree("Binarizer", GAPS[2:], threshold=-2.0)
    agree("Imputer", GAPS, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan)
    agree("Imputer", GAPS, imputed_value_floats=[7.0])
    agree("Imputer", WHOLE, imputed_value_int64s=[4, 5, 6], replaced_value_int64=3)


def test_categories():
    strings, ints = ["b", "", "é", "c"], [7, 2**40, -1, 5]
    for x in (WORDS, WHOLE):
        agree("CategoryMapper", x, cats_strings=strings, cats_int64s=ints, default_int64=9, default_string="?")
        agree("LabelEncoder", x, opset=1, classes_strings=strings)
    agree("LabelEncoder", WORDS, keys_strings=strings, values_floats=numbers(4), default_float=0.5)
    agree("LabelEncoder", WHOLE, keys_int64s=ints, values_strings=strings)
    agree("LabelEncoder", GAPS, opset=4, keys_floats=[np.nan, 3.0, -2.0, 0.0], values_int64s=ints)
    agree("OneHotEncoder", WORDS, cats_strings=strings)
    agree("OneHotEncoder", WHOLE, cats_int64s=ints)
    agree("OneHotEncoder", GAPS[2:] + 0.0, cats_int64s=[-3, 0, -1, -2], zeros=0)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 9, 300])
def test_a_search_finds_each_key_and_nothing_between(count):
    keys = np.random.default_rng(count).permutation(count) * 2
    tensors = {
        "keys_tensor": keys.astype("i2"),
        "values_tensor": np.arange(count) / 4,
        "default_tensor": np.float64([-1]),
    }
    attributes = {name: numpy_helper.from_array(x) for name, x in tensors.items()}
    wanted = np.full(2 * count + 2, -1.0)
    wanted[keys + 1] = tensors["values_tensor"]
    assert_same(run(*ml_node("LabelEncoder", 4, [np.arange(-1, 2 * count + 1, dtype="i2")], 1, attributes)), [wanted])


@pytest.mark.parametrize("transform", [*TRANSFORMS, "SOFTMAX_ZERO"])
def test_linear_models(transform):
    shared = {
        "coefficients": [*numbers(9), 0.0, 0.0, 0.0],
        "intercepts": [*numbers(3, 1), 0.0],
        "post_transform": transform,
    }
    agree("LinearRegressor", X, targets=4, **shared)
    agree("LinearClassifier", X, outputs=2, classlabels_strings=list("abcd"), **shared)
    agree("LinearClassifier", X[0].astype("f8"), outputs=2, classlabels_ints=[5, 1, 9, 2], **shared)


def test_probit():
    agree("LinearRegressor", X, coefficients=[0.1, 0.05, -0.1], intercepts=[0.5], post_transform="PROBIT")


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": numbers(18)}
    for one_class in (0, 1):
        agree("SVMRegressor", X, n_supports=6, coefficients=numbers(6, 1), rho=[0.2], one_class=one_class, **shared)
    for counts in ([2, 4], [1, 2, 1, 2]):
        classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
        own = {"vectors_per_class": counts, "coefficients": numbers(6 * classes - 6, 2), "rho": numbers(pairs, 3)}
        own["classlabels_ints"] = list(range(3, 3 + classes))
        agree("SVMClassifier", X, outputs=2, **shared, **own)
        agree("SVMClassifier", X, outputs=2, **shared, **own, prob_a=numbers(pairs, 4), prob_b=numbers(pairs, 5))


def test_support_vector_machines_without_support_vectors():
    agree("SVMRegressor", X, coefficients=numbers(3), rho=[0.2], kernel_params=[0.0] * 3)
    options = {"classlabels_strings": list("abc"), "kernel_params": [0.0] * 3}
    agree("SVMClassifier", X, outputs=2, coefficients=numbers(9), rho=[0.2], **options)


def map_type(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


def sessions(op, given, made, **attributes):
    ports = ([helper.make_value_info(name, declared)] for name, declared in (("x", given), ("y", made)))
    graph = helper.make_graph([helper.make_node(op, ["x"], ["y"], domain="ai.onnx.ml", **attributes)], "g", *ports)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    ours, theirs = (module.InferenceSession(model) for module in (chervil.onnxruntime, onnxruntime))
    assert [x.type for x in ours.get_inputs() + ours.get_outputs()] == [
        x.type for x in theirs.get_inputs() + theirs.get_outputs()
    ]
    return ours, theirs


@pytest.mark.parametrize(
    ("key", "labels"),
    [
        (TensorProto.INT64, {"classlabels_int64s": [4, 0, 2]}),
        (TensorProto.STRING, {"classlabels_strings": list("cab")}),
    ],
)
def test_zip_map_gives_a_dict_for_each_row(key, labels):
    rows = helper.make_tensor_type_proto(TensorProto.FLOAT, [None, 3])
    ours, theirs = sessions("ZipMap", rows, helper.make_sequence_type_proto(map_type(key, TensorProto.FLOAT)), **labels)
    for x in (X, X[:0]):
        assert ours.run(None, {"x": x}) == theirs.run(None, {"x": x})


@pytest.mark.parametrize(
    ("op", "key", "result", "entries", "attributes"),
    [
        (
            "DictVectorizer",
            TensorProto.STRING,
            TensorProto.FLOAT,
            {"b": 2.0, "z": 1.0, "a": np.float32(3)},
            {"string_vocabulary": list("abc")},
        ),
        ("DictVectorizer", TensorProto.INT64, TensorProto.FLOAT, {5: 2.5}, {"int64_vocabulary": [1, 5]}),
        ("CastMap", TensorProto.INT64, TensorProto.FLOAT, {5: 2.5, 1: -1.0}, {}),
        (
            "CastMap",
            TensorProto.INT64,
            TensorProto.INT64,
            {3: 2.5, 1: -1.0},
            {"cast_to": "TO_INT64", "map_form": "SPARSE", "max_map": 5},
        ),
        (
            "CastMap",
            TensorProto.INT64,
            TensorProto.STRING,
            {3: 2.5, 1: -1.0},
            {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 3},
        ),
    ],
)
def test_maps_as_inputs(op, key, result, entries, attributes):
    ours, theirs = sessions(
        op, map_type(key, TensorProto.FLOAT), helper.make_tensor_type_proto(result, None), **attributes
    )
    assert_same(ours.run(None, {"x": entries}), theirs.run(None, {"x": entries}))
    for bad, message in ((X, "must be a dict, not ndarray"), ({1.5: 1.0}, "keys must be"), ({1: None}, "not NoneType")):
        with pytest.raises(InputError, match=message):
            ours.run(None, {"x": bad})


@pytest.mark.parametrize(
    ("op", "opset", "x", "attributes", "error", "message"),
    [
        (
            "LinearRegressor",
            1,
            X,
            {"coefficients": numbers(5), "targets": 2},
            ModelError,
            "has 5 numbers, but needs a multiple of 2",
        ),
        ("LinearClassifier", 1, X, {"coefficients": numbers(6)}, ModelError, "exactly one of the attributes"),
        ("LabelEncoder", 2, WHOLE, {"keys_int64s": [1], "values_int64s": [1, 2]}, ModelError, "1 keys and 2 values"),
        ("LabelEncoder", 2, X, {"keys_int64s": [1], "values_int64s": [1]}, chervil.ChervilError, "its keys are int64"),
        ("Scaler", 1, X, {"offset": numbers(2), "scale": numbers(2)}, chervil.ChervilError, "number of features"),
        ("OneHotEncoder", 1, WHOLE, {"cats_int64s": [3], "zeros": 0}, chervil.ChervilError, "unknown categories"),
        ("TreeEnsemble", 3, X, {}, UnsupportedError, "ai.onnx.ml.TreeEnsemble of opset 3"),
        ("Binarizer", 99, X, {}, UnsupportedError, "opsets 1 to 5 work"),
    ],
)
def test_what_is_invalid_names_its_node(op, opset, x, attributes, error, message):
    model, feed = ml_node(op, opset, [x], 1 + op.endswith("Classifier"), attributes)
    with pytest.raises(error, match=message) as raised:
        chervil.compile(model).run(feed)
    assert f"{op}:y0" in str(raised.value)
