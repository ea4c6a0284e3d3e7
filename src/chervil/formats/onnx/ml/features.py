"""The operators that prepare features, map categories, or make and read maps."""

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.common import expect_rank, merged, pad_or_crop
from chervil.formats.building.contents import Contents
from chervil.formats.building.region import HOLDER
from chervil.formats.onnx.ml.scores import class_labels, one_of, rows_of
from chervil.formats.onnx.registry import OnnxCall, ml_operator
from chervil.ir import build, dtypes
from chervil.ir.dtypes import FLOAT32, INT32, INT64, OBJECT, Array, DType
from chervil.ir.graph import Value
from chervil.ir.ops import expect
from chervil.ir.ordering import ascending, keys_of

_STRINGS_NOTE = "Strings are looked up on the host."
_MAPS_NOTE = "On the host. A map is a dict."


def _per_feature(call: OnnxCall, x: Value, values: Array) -> Value:
    """One number for all features, or one for each."""
    expect_rank(x, 1, limits.MAX_AXES)
    if values.size != 1:
        call.region.require(x.shape[-1], "equals", values.size, "the number of features")
    return build.constant(values)


@ml_operator("Scaler")
def scaler(call: OnnxCall, x: Value) -> Value:
    x = x if dtypes.is_float(x.dtype) else build.cast(x, FLOAT32)
    offset, scale = (_per_feature(call, x, np.array(call[name], x.dtype)) for name in ("offset", "scale"))
    return build.cast(build.mul(build.sub(x, offset), scale), FLOAT32)


@ml_operator("Normalizer", note="As in ONNX Runtime, MAX divides by the largest value, not the largest magnitude.")
def normalizer(call: OnnxCall, x: Value) -> Value:
    rows, norm = build.cast(rows_of(x), FLOAT32), call.choice("norm", ("MAX", "L1", "L2"))
    terms = {"MAX": rows, "L1": build.absolute(rows), "L2": build.mul(rows, rows)}[norm]
    size = build.reduce("max" if norm == "MAX" else "add", terms, [1])
    size = build.where(build.equal(size, 0), 1, build.sqrt(size) if norm == "L2" else size)
    return build.reshape(build.div(rows, size), x.shape)


@ml_operator("Binarizer")
def binarizer(call: OnnxCall, x: Value) -> Value:
    return build.cast(build.less(call["threshold"], x if dtypes.is_float(x.dtype) else build.cast(x, FLOAT32)), x.dtype)


@ml_operator("Imputer")
def imputer(call: OnnxCall, x: Value) -> Value:
    kind = "float" if dtypes.is_float(x.dtype) else "int64"
    missing, values = call[f"replaced_value_{kind}"], np.array(call[f"imputed_value_{kind}s"]).astype(x.dtype)
    return build.where(
        build.is_nan(x) if np.isnan(missing) else build.equal(x, missing), _per_feature(call, x, values), x
    )


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(call: OnnxCall, x: Value, indices: Value) -> Value:
    expect_rank(x, 1, limits.MAX_AXES)
    x = build.with_rank(x, max(x.rank, 2))
    return build.gather(x, [build.reshape(indices, (indices.type.size,))], x.rank - 1)


@ml_operator("FeatureVectorizer")
def feature_vectorizer(call: OnnxCall, *parts: Value) -> Value:
    if len(widths := call["inputdimensions"]) != len(parts) or min(widths) < 0:
        raise ModelError(f"attribute 'inputdimensions' needs a size for each of the {len(parts)} inputs")
    rows = (build.cast(merged(build.with_rank(x, max(x.rank, 2)), 1), FLOAT32) for x in parts)
    return build.concat([pad_or_crop(x, [(0, 0), (0, width - x.shape[1])]) for x, width in zip(rows, widths)], 1)


def _positions(call: OnnxCall, x: Value, keys: Array) -> Value:
    """Of each element among the keys, or their number if it is not there. Of equal keys the last counts."""
    expect(x.dtype == keys.dtype, f"its keys are {keys.dtype.name}, but its input is {x.type}")
    if x.dtype == OBJECT:
        return call.region.host("string_positions", [x], [(INT32, x.shape)], keys=keys.tolist())[0]
    known = keys_of(keys)
    order, wanted = np.argsort(known, kind="stable").astype(INT32), ascending(x)
    table, place = build.constant(known[order]), build.broadcast(build.constant(0, INT32), x.shape)
    for bit in reversed(range((len(keys) - 1).bit_length())):  # a binary search for the last that is not larger
        further = build.minimum(build.add(place, 2**bit), len(keys) - 1)
        place = build.where(build.at_most(build.gather(table, [further]), wanted), further, place)
    return build.where(
        build.equal(build.gather(table, [place]), wanted), build.gather(build.constant(order), [place]), len(keys)
    )


def _mapped(call: OnnxCall, x: Value, keys: Array, values: Array, default: object) -> Value:
    if len(keys) != len(values) or not len(keys):
        raise ModelError(f"it has {len(keys):,} keys and {len(values):,} values")
    return build.gather(
        call.region.tensor(np.append(values, np.array(default, values.dtype))), [_positions(call, x, keys)]
    )


def _both_ways(call: OnnxCall, x: Value, strings: Array, numbers: Array) -> Value:
    if x.dtype == OBJECT:
        return _mapped(call, x, strings, numbers, call["default_int64"])
    return _mapped(call, x, numbers, strings, call["default_string"])


@ml_operator("CategoryMapper", note=_STRINGS_NOTE)
def category_mapper(call: OnnxCall, x: Value) -> Value:
    return _both_ways(call, x, np.array(call["cats_strings"], OBJECT), np.array(call["cats_int64s"], INT64))


@ml_operator("LabelEncoder", note=_STRINGS_NOTE)
def label_encoder(call: OnnxCall, x: Value) -> Value:
    if call.version == 1:
        strings = np.array(call["classes_strings"], OBJECT)
        return _both_ways(call, x, strings, np.arange(len(strings), dtype=INT64))
    types = {"int64s": INT64, "floats": FLOAT32, "strings": OBJECT, "tensor": None}
    keys, values = (one_of(call, **{f"{role}_{x}": dtype for x, dtype in types.items()}) for role in ("keys", "values"))
    kind = "string" if values.dtype == OBJECT else "float" if dtypes.is_float(values.dtype) else "int64"
    return _mapped(call, x, keys, values, np.ravel(call.get("default_tensor", call[f"default_{kind}"]))[0])


@ml_operator("OneHotEncoder", note=_STRINGS_NOTE)
def one_hot_encoder(call: OnnxCall, x: Value) -> Value:
    categories = one_of(call, cats_int64s=INT64, cats_strings=OBJECT)
    found, count = _positions(call, x if x.dtype == OBJECT else build.cast(x, INT64), categories), len(categories)
    if not call["zeros"]:
        unknown = build.reduce("add", build.cast(build.equal(found, count), INT64), range(x.rank))
        call.region.require(
            call.region.size(build.reshape(unknown, ()), "a count"), "equals", 0, "the number of unknown categories"
        )
    return build.cast(build.equal(build.reshape(found, (*x.shape, 1)), build.cast(build.iota(count), INT32)), FLOAT32)


@ml_operator("ZipMap", note=_MAPS_NOTE)
def zip_map(call: OnnxCall, x: Value) -> Value:
    rows, labels = rows_of(x), class_labels(call)
    call.region.require(rows.shape[1], "equals", len(labels), "the number of classes")
    (maps,) = call.region.host("maps", [rows], [HOLDER], keys=labels.tolist())
    return call.region.holding(maps, Contents(True, OBJECT, None))


def _value_type(call: OnnxCall, x: Value) -> DType:
    contents = call.region.sources.contents.get(x)
    expect(contents and not contents.is_sequence, "its input must be a map")
    return call.region.sources.contents[x].dtype


@ml_operator("DictVectorizer", note=_MAPS_NOTE)
def dict_vectorizer(call: OnnxCall, x: Value) -> Value:
    keys, dtype = one_of(call, int64_vocabulary=INT64, string_vocabulary=OBJECT).tolist(), _value_type(call, x)
    return call.region.host("map_values", [x], [(dtype, (1, len(keys)))], keys=keys, dtype=dtype.name)[0]


@ml_operator("CastMap", note=_MAPS_NOTE)
def cast_map(call: OnnxCall, x: Value) -> Value:
    types = {"TO_FLOAT": FLOAT32, "TO_STRING": OBJECT, "TO_INT64": INT64}
    dtype, _ = types[call.choice("cast_to", types)], _value_type(call, x)
    length = call.positive("max_map") if call.choice("map_form", ("DENSE", "SPARSE")) == "SPARSE" else None
    limits.check_shape([length or 0])
    return call.region.host("cast_map", [x], [(dtype, (1, length))], length=length, dtype=dtype.name)[0]
