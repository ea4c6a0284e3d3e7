"""What the classifiers and regressors share: their rows, their labels and the transforms of their scores."""

import math
from typing import Any

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building.common import expect_rank
from chervil.formats.building.reductions import arg_reduce
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build
from chervil.ir.composites import Softmax
from chervil.ir.dtypes import FLOAT32, INT64, OBJECT, Array
from chervil.ir.graph import Value
from chervil.ir.ops import expect

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in TreeEnsemble's numbering
_ZERO = 1e-7  # SOFTMAX_ZERO leaves smaller scores out
_WINITZKI = 0.147


def rows_of(x: Value) -> Value:
    """A vector is one row."""
    expect_rank(x, 1, 2)
    expect(x.dtype != OBJECT, "it takes numbers, not strings")
    return build.with_rank(x, 2)


def floats(call: OnnxCall, name: str, *shape: int) -> Array:
    """An attribute in this shape, of which one size may be -1."""
    values, known = np.array(call[name], FLOAT32), math.prod(n for n in shape if n != -1)
    if not known or (values.size % known if -1 in shape else values.size != known):
        raise ModelError(
            f"attribute {name!r} has {values.size:,} numbers, but needs {'a multiple of ' * (-1 in shape)}{known:,}"
        )
    return values.reshape(shape)


def one_of(call: OnnxCall, **dtypes: Any) -> Array:
    """The one of these attributes that the node gives."""
    given = [np.array(call[name], dtype) for name, dtype in dtypes.items() if np.size(call.get(name, ()))]
    if len(given) != 1:
        raise ModelError(f"it needs exactly one of the attributes {', '.join(dtypes)}")
    return given[0].ravel()


def class_labels(call: OnnxCall) -> Array:
    ints = "classlabels_ints" if call.op.startswith(("Linear", "SVM")) else "classlabels_int64s"
    return one_of(call, **{ints: INT64, "classlabels_strings": OBJECT})


def labels_of(call: OnnxCall, labels: Array, classes: Value) -> Value:
    """The label of each row, from the number of its class."""
    classes = build.reshape(build.cast(classes, INT64), classes.shape[:1])
    is_identity = labels.dtype == INT64 and np.array_equal(labels, np.arange(len(labels)))
    return classes if is_identity else build.gather(call.region.tensor(labels), [classes])


def best_class(scores: Value) -> Value:
    return arg_reduce("max", scores, 1, last=False)


def transformed(scores: Value, transform: str) -> Value:
    if transform == "LOGISTIC":
        return build.elementwise("sigmoid", scores)
    if transform == "SOFTMAX":
        return build.apply(Softmax(1), scores)
    if transform == "SOFTMAX_ZERO":
        return build.apply(Softmax(1), build.where(build.at_most(build.absolute(scores), _ZERO), -math.inf, scores))
    return _probit(scores) if transform == "PROBIT" else scores


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in ONNX Runtime and in ONNX's reference."""
    x = build.sub(build.mul(p, 2), 1)
    log = build.elementwise("log", build.mul(build.sub(1, x), build.add(1, x)))
    v = build.add(build.mul(log, 0.5), 2 / (math.pi * _WINITZKI))
    size = build.sqrt(build.sub(build.sqrt(build.sub(build.mul(v, v), build.div(log, _WINITZKI))), v))
    return build.mul(build.where(build.less(x, 0), build.elementwise("neg", size), size), math.sqrt(2))


def both_classes(positive: Value, transform: str, is_probability: bool = False) -> Value:
    """A binary classifier's two scores, from the one that it computes."""
    negative = build.sub(1, positive) if is_probability else build.elementwise("neg", positive)
    return transformed(build.where(build.equal(build.iota(2, 1, 2), 0), negative, positive), transform)
