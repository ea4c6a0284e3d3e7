"""The three spellings of a tree ensemble."""

from typing import Any

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building.common import widen
from chervil.formats.onnx.ml import tree_tables
from chervil.formats.onnx.ml.scores import (
    TRANSFORMS,
    best_class,
    both_classes,
    class_labels,
    labels_of,
    rows_of,
    transformed,
)
from chervil.formats.onnx.ml.tree_tables import MODES, Branches, Votes
from chervil.formats.onnx.registry import OnnxCall, ml_operator
from chervil.ir import build
from chervil.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from chervil.ir.graph import Value

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_NOTE = f"Trees of up to {tree_tables.MAX_DEPTH:,} levels."


def _lists(call: OnnxCall, prefix: str, **types: Any) -> list[Array]:
    """Attributes of one length. Floats may come as a tensor, and the missing values' tracks not at all."""
    found: list[Array] = []
    for suffix, dtype in types.items():
        given = call.get(f"{prefix}_{suffix}_as_tensor", call.get(f"{prefix}_{suffix}", ()))
        is_default = suffix == "missing_value_tracks_true" and not len(given)
        found.append(np.zeros(len(found[0]), dtype) if is_default else np.asarray(given, dtype).ravel())
        if len(found[-1]) != len(found[0]):
            raise ModelError(
                f"attribute '{prefix}_{suffix}' has {len(found[-1]):,} entries, but needs {len(found[0]):,}"
            )
    return found


def _features(x: Value) -> Value:
    x = rows_of(x)
    return x if x.dtype == FLOAT64 else build.cast(widen(x), FLOAT32)


def _listed(call: OnnxCall, prefix: str) -> tuple[Branches, Array, Votes]:
    """From nodes that are named by a tree and a number in it. A tree's first node is its root."""
    types = {"treeids": INT64, "nodeids": INT64, "featureids": INT64, "values": FLOAT64, "modes": str}
    lists = _lists(call, "nodes", **types, truenodeids=INT64, falsenodeids=INT64, missing_value_tracks_true=bool)
    trees, ids, features, thresholds, names, true_ids, false_ids, tracks = lists
    if unknown := set(np.unique(names).tolist()) - {"LEAF", *MODES[:-1]}:
        raise ModelError(f"a node has the mode {min(unknown)!r}")
    is_leaf, pairs = names == "LEAF", list(zip(trees.tolist(), ids.tolist()))
    numbers = np.where(is_leaf, ~(np.cumsum(is_leaf) - 1), np.cumsum(~is_leaf) - 1)
    known = dict(zip(pairs, numbers.tolist()))
    if len(known) != len(pairs):
        raise ModelError("two nodes of a tree have the same id")

    def find(of_trees: Array, nodes: Array) -> Array:
        try:
            return np.array([known[pair] for pair in zip(of_trees.tolist(), nodes.tolist())], INT64)
        except KeyError as error:
            raise ModelError("tree {} has no node {}".format(*error.args[0])) from None

    modes = np.argmax(names[~is_leaf, None] == np.array(MODES), 1)
    if_true, if_false = (find(trees[~is_leaf], x[~is_leaf]) for x in (true_ids, false_ids))
    branches = Branches(features[~is_leaf], thresholds[~is_leaf], modes, tracks[~is_leaf], if_true, if_false)
    vote_trees, vote_ids, targets, weights = _lists(
        call, prefix, treeids=INT64, nodeids=INT64, ids=INT64, weights=FLOAT64
    )
    voters = find(vote_trees, vote_ids)
    votes = Votes(~voters[voters < 0], targets[voters < 0], weights[voters < 0], int(is_leaf.sum()))
    return branches, numbers[np.sort(np.unique(trees, return_index=True)[1])], votes


def _with_base(call: OnnxCall, scores: Value) -> Value:
    (base,) = _lists(call, "base", values=scores.dtype)
    if len(base) and len(base) != scores.shape[1]:
        raise ModelError(f"it has {len(base)} base values for {scores.shape[1]} scores")
    return build.add(scores, build.constant(base)) if len(base) else scores


@ml_operator("TreeEnsembleRegressor", note=_NOTE)
def tree_ensemble_regressor(call: OnnxCall, x: Value) -> Value:
    aggregate, targets = call.choice("aggregate_function", _AGGREGATES), call.positive("n_targets")
    scores = tree_tables.scores(call.region, _features(x), *_listed(call, "target"), targets, aggregate)
    return build.cast(transformed(_with_base(call, scores), call.choice("post_transform", TRANSFORMS)), FLOAT32)


@ml_operator("TreeEnsembleClassifier", note=_NOTE)
def tree_ensemble_classifier(call: OnnxCall, x: Value) -> list[Value]:
    """With two classes and votes for only one, those give the second's score, whichever they name."""
    labels, transform = class_labels(call), call.choice("post_transform", TRANSFORMS)
    branches, roots, votes = _listed(call, "class")
    if len(labels) != 2 or len(np.unique(votes.targets)) != 1:
        scores = _with_base(
            call, tree_tables.scores(call.region, _features(x), branches, roots, votes, len(labels), "SUM")
        )
        return [labels_of(call, labels, best_class(scores)), build.cast(transformed(scores, transform), FLOAT32)]
    votes = votes._replace(targets=np.zeros_like(votes.targets))
    score = tree_tables.scores(call.region, _features(x), branches, roots, votes, 1, "SUM")
    if len(base := _lists(call, "base", values=score.dtype)[0]):
        score = build.add(score, build.constant(base[-1]))
    is_probability = transform == "NONE" and votes.weights.min() >= 0
    scores = build.cast(both_classes(score, transform, is_probability), FLOAT32)
    return [labels_of(call, labels, build.less(0.5 * is_probability, score)), scores]


@ml_operator("TreeEnsemble", note=_NOTE)
def tree_ensemble(call: OnnxCall, x: Value) -> Value:
    types = {"featureids": INT64, "splits": FLOAT64, "modes": INT64, "missing_value_tracks_true": bool}
    lists = _lists(call, "nodes", **types, truenodeids=INT64, falsenodeids=INT64, trueleafs=bool, falseleafs=bool)
    *tests, true_ids, false_ids, true_leaves, false_leaves = lists
    roots, members = np.array(call["tree_roots"], INT64), np.asarray(call.get("membership_values", ()), FLOAT64).ravel()
    if min(y.min(initial=0) for y in (true_ids, false_ids, roots)) < 0:
        raise ModelError("a node's number is negative")
    children = np.where(true_leaves, ~true_ids, true_ids), np.where(false_leaves, ~false_ids, false_ids)
    sets = [part[:-1] for part in np.split(members, np.flatnonzero(np.isnan(members)) + 1)[:-1]]
    targets, weights = _lists(call, "leaf", targetids=INT64, weights=FLOAT64)
    votes = Votes(np.arange(len(weights)), targets, weights, len(weights))
    aggregate = _AGGREGATES[call.choice("aggregate_function", range(len(_AGGREGATES)))]
    branches, count = Branches(tests[0], tests[1], tests[2], tests[3], *children, sets), call.positive("n_targets")
    scores = tree_tables.scores(call.region, _features(x), branches, roots, votes, count, aggregate)
    return build.cast(transformed(scores, TRANSFORMS[call.choice("post_transform", range(len(TRANSFORMS)))]), x.dtype)
