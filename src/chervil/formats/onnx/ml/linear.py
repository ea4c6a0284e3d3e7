"""Linear models and support vector machines. They compute in float32, the type of their coefficients."""

from itertools import combinations

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building import flow
from chervil.formats.building.common import full
from chervil.formats.building.region import Region
from chervil.formats.onnx.ml.scores import (
    TRANSFORMS,
    best_class,
    both_classes,
    class_labels,
    floats,
    labels_of,
    rows_of,
    transformed,
)
from chervil.formats.onnx.registry import OnnxCall, ml_operator
from chervil.ir import build
from chervil.ir.build import add, div, mul, sub
from chervil.ir.dtypes import FLOAT32, INT32, Array
from chervil.ir.graph import Value

_MIN_PROBABILITY = 1e-7
_MAX_COUPLING_STEPS, _COUPLING_TOLERANCE = 100, 0.005  # LIBSVM's, whose results depend on them


def _dots(x: Value, vectors: Array) -> Value:
    return build.matmul(build.cast(rows_of(x), FLOAT32), build.constant(vectors.T))


def _affine(call: OnnxCall, x: Value, count: int) -> Value:
    y = _dots(x, floats(call, "coefficients", count, -1))
    return add(y, build.constant(floats(call, "intercepts", count))) if call.get("intercepts") else y


@ml_operator("LinearRegressor")
def linear_regressor(call: OnnxCall, x: Value) -> Value:
    return transformed(_affine(call, x, call.positive("targets")), call.choice("post_transform", TRANSFORMS))


@ml_operator("LinearClassifier")
def linear_classifier(call: OnnxCall, x: Value) -> list[Value]:
    labels, transform = class_labels(call), call.choice("post_transform", TRANSFORMS)
    if len(labels) == 2 and len(call.get("intercepts", ())) == 1:
        score = _affine(call, x, 1)
        return [labels_of(call, labels, build.less(0, score)), both_classes(score, transform)]
    scores = _affine(call, x, len(labels))
    return [labels_of(call, labels, best_class(scores)), transformed(scores, transform)]


def _kernel(call: OnnxCall, x: Value, count: int) -> Value:
    """Of each row with each support vector."""
    vectors, kind = (
        floats(call, "support_vectors", count, -1),
        call.choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID")),
    )
    gamma, offset, degree = floats(call, "kernel_params", 3).tolist() if call.get("kernel_params") else (0, 0, 0)
    if kind == "RBF":  # a matmul and two norms would cancel where the features are far from 0
        x = build.cast(rows_of(x), FLOAT32)
        call.region.require(x.shape[1], "equals", vectors.shape[1], "the number of features")
        gaps = sub(build.reshape(x, (x.shape[0], vectors.shape[1], 1)), build.constant(vectors.T))
        return build.exp(mul(build.reshape(build.reduce("add", mul(gaps, gaps), [1]), (x.shape[0], count)), -gamma))
    if kind == "LINEAR":
        return _dots(x, vectors)
    y = add(mul(_dots(x, vectors), gamma), offset)
    return build.elementwise("pow", y, degree) if kind == "POLY" else build.elementwise("tanh", y)


@ml_operator("SVMRegressor")
def svm_regressor(call: OnnxCall, x: Value) -> Value:
    features = _kernel(call, x, call["n_supports"]) if call["n_supports"] > 0 else x
    y = add(_dots(features, floats(call, "coefficients", 1, -1)), call["rho"][0])
    if call["one_class"]:
        return sub(mul(build.cast(build.less(0, y), FLOAT32), 2), 1)
    return transformed(y, call.choice("post_transform", TRANSFORMS))


@ml_operator("SVMClassifier")
def svm_classifier(call: OnnxCall, x: Value) -> list[Value]:
    """Each pair of classes has a classifier, whose positive score is a vote for the first."""
    labels, transform = class_labels(call), call.choice("post_transform", TRANSFORMS)
    counts, classes = call.get("vectors_per_class", ()), len(labels)
    if not any(counts):
        scores = add(_dots(x, floats(call, "coefficients", classes, -1)), call["rho"][0])
        return [labels_of(call, labels, best_class(scores)), transformed(scores, transform)]
    if len(counts) != classes or min(counts) < 0:
        raise ModelError(f"attribute 'vectors_per_class' needs a count for each of the {classes} classes")
    coefficients, rho = (
        floats(call, "coefficients", classes - 1, sum(counts)),
        floats(call, "rho", classes * (classes - 1) // 2),
    )
    first, second = np.array(list(combinations(range(classes), 2))).T
    owners = np.repeat(np.arange(classes), counts)
    weights = coefficients[second - 1] * (owners == first[:, None]) + coefficients[first] * (owners == second[:, None])
    scores = add(_dots(_kernel(call, x, sum(counts)), weights), build.constant(rho))
    wins = _by_pair(build.cast(build.less(0, scores), FLOAT32), classes)
    label = labels_of(call, labels, best_class(build.reduce("add", wins, [2])))
    if call.get("prob_a"):
        slope, shift = (build.constant(-floats(call, name, len(rho))) for name in ("prob_a", "prob_b"))
        odds = build.clamp(
            build.elementwise("sigmoid", add(mul(scores, slope), shift)), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY
        )
        return [label, transformed(_coupled(call.region, _by_pair(odds, classes), classes), transform)]
    return [label, both_classes(scores, transform) if classes == 2 else transformed(scores, transform)]


def _by_pair(x: Value, classes: int) -> Value:
    """[rows, i, j] is the first class's share of the pair (i, j), and 0 where they are the same."""
    upper, numbers = np.triu(np.ones((classes, classes), bool), 1), np.zeros((classes, classes), INT32)
    numbers[upper] = np.arange(np.count_nonzero(upper))
    shares = build.gather(x, [build.constant(numbers + numbers.T)], 1)
    return build.where(build.constant(upper), shares, build.where(build.constant(upper.T), sub(1, shares), 0))


def _coupled(region: Region, pairwise: Value, classes: int) -> Value:
    """Class probabilities, by the second method of Wu, Lin and Weng (2004): coordinate descent on pᵀQp."""
    against, rows = build.move_axis(pairwise, 1, 2), pairwise.shape[0]
    squares = build.reduce("add", mul(against, against), [2])
    matrix = sub(build.where(build.constant(np.eye(classes, dtype=bool)), squares, 0), mul(against, pairwise))

    def products(q: Value, p: Value) -> tuple[Value, Value]:
        qp = build.reshape(build.reduce("add", mul(q, build.reshape(p, (rows, 1, classes))), [2]), p.shape)
        return qp, build.reduce("add", mul(qp, p), [1])

    def sweep(outer: Region, carried: list[Value]) -> list[Value]:
        start, count = carried
        error = build.reduce("max", build.absolute(sub(*products(outer.reach(matrix, region), start))), [1])
        is_open = build.at_most(_COUPLING_TOLERANCE / classes, error)

        def descend(inner: Region, values: list[Value]) -> list[Value]:
            (p, i), q = values, inner.reach(matrix, region)
            (qp, pqp), own = products(q, p), build.reshape(i, (1,))
            step = div(sub(pqp, build.gather(qp, [own], 1)), build.gather(q, [own, own], 1))
            p = div(build.where(build.equal(build.iota(classes), i), add(p, step), p), add(step, 1))
            return [build.less(i, classes - 1), p, add(i, 1)]

        p, _ = flow.loop(outer, flow.truth(1), [start, build.constant(0)], descend)
        goes_on = build.both(
            build.reshape(build.reduce("max", is_open, [0]), ()), build.less(count, _MAX_COUPLING_STEPS)
        )
        return [goes_on, build.where(is_open, p, start), add(count, 1)]

    return flow.loop(region, flow.truth(1), [full((rows, classes), 1 / classes, FLOAT32), build.constant(1)], sweep)[0]
