"""Tree ensembles: random ones against ONNX Runtime, and the kernels against the evaluator."""

import numpy as np
import pytest
from formats.onnx_support import assert_same, build_graph, ml_node, read, run, run_onnxruntime
from kernel_harness import compile_for, on_each_kind
from onnx import numpy_helper
from selection import seeds

from chervil.errors import ChervilError

MODES = [f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
VALUES = np.float32([-np.inf, -2, -1e-42, -0.0, 0, 1e-42, 0.5, 1, 3, np.inf])  # so that rows meet the thresholds
FEATURES = 4


def rows(rng, count, dtype=np.float32):
    return rng.choice(np.append(VALUES, [np.nan, 0.75, 2]), (count, FEATURES)).astype(dtype)


def listed(rng, prefix, trees, branches, targets, is_boosted=False, weights=(-1, 1)):
    """Each tree grows at a random leaf. Its ids are not its positions."""
    nodes, votes = [], []
    for tree in range(trees):
        own = [None]
        for _ in range(rng.integers(branches + 1)):
            own[rng.choice([n for n, x in enumerate(own) if x is None])] = len(own)
            own += [None, None]
        ids = [0, *rng.permutation(len(own) - 1) + 1]
        for n, child in enumerate(own):
            test = rng.integers(FEATURES), rng.choice(VALUES), rng.choice(MODES) if child else "LEAF", rng.integers(2)
            nodes.append((tree, ids[n], *test, *(ids[child : child + 2] if child else (0, 0))))
            voted = [tree % targets] if is_boosted else rng.permutation(targets)[: 1 + tree % targets]
            votes += [(tree, ids[n], target, rng.uniform(*weights)) for target in voted if not child]
    names = ["treeids", "nodeids", "featureids", "values", "modes", "missing_value_tracks_true"]
    names += ["truenodeids", "falsenodeids"]
    names = [f"nodes_{x}" for x in names] + [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    return {name: np.array(x).tolist() for name, x in zip(names, [*zip(*nodes), *zip(*votes)])}


def agree(op, opset, x, attributes):
    model, feed = ml_node(op, opset, [x], 1 + op.endswith("Classifier"), attributes)
    assert_same(run(model, feed, symbolic=True), run_onnxruntime(model, feed))


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "is_boosted"), [(1, True), (3, True), (3, False)])
def test_regressors(aggregate, targets, is_boosted, seed):
    rng = np.random.default_rng(seed)
    attributes = listed(rng, "target", 2 + 9 * seed, 9, targets, is_boosted)
    attributes |= {"n_targets": targets, "aggregate_function": aggregate}
    if seed:  # then every target has a vote, without which ONNX Runtime leaves out its base value
        attributes["base_values"] = rng.random(targets).tolist()
    agree("TreeEnsembleRegressor", 3, rows(rng, 200, ["f4", "f8"][seed % 2]), attributes)


@pytest.mark.parametrize(
    ("labels", "voted", "weights", "transform", "base"),
    [
        (3, 3, (-1, 1), "SOFTMAX", [0.1, 0.2, 0.3]),
        (3, 3, (0, 1), "NONE", None),
        (2, 1, (0, 0.15), "NONE", None),
        (2, 1, (-1, 1), "NONE", None),
        (2, 1, (-1, 1), "LOGISTIC", None),
        (2, 1, (-1, 1), "LOGISTIC", [0.4]),
    ],
)
def test_classifiers(labels, voted, weights, transform, base):
    rng = np.random.default_rng(labels)
    attributes = listed(rng, "class", 7, 5, voted, True, weights) | {"post_transform": transform, "base_values": base}
    for names in ({"classlabels_int64s": [7, 3, 5][:labels]}, {"classlabels_strings": list("bca")[:labels]}):
        agree("TreeEnsembleClassifier", 1, rows(rng, 100), attributes | names)


def test_the_label_is_the_likelier_class_where_all_logits_of_leaves_are_positive():
    """ONNX Runtime's label is not: it compares such a logit with 0.5."""
    rng = np.random.default_rng(0)
    attributes = listed(rng, "class", 7, 5, 1, True, (0, 1)) | {"post_transform": "LOGISTIC", "base_values": [-3.5]}
    labels, scores = run(
        *ml_node("TreeEnsembleClassifier", 1, [rows(rng, 100)], 2, attributes | {"classlabels_int64s": [0, 1]})
    )
    assert labels.tolist() == scores.argmax(1).tolist() and ((scores[:, 1] > 0.5) & (scores[:, 1] < 0.6)).any()


def numbered(rng, trees, dtype):
    """TreeEnsemble's form, with tests for membership. Each tree is a full one of 7 branches."""
    modes, own = rng.integers(7, size=7 * trees), np.arange(7 * trees)
    first, is_last = 2 * (own % 7) + 1, own % 7 >= 3
    first += np.where(is_last, own // 7 * 8 - 7, own // 7 * 7)
    sets = [[*rng.choice(6, rng.integers(1, 6), replace=False), np.nan] for _ in range(np.sum(modes == 6))]
    lists = {"featureids": rng.integers(FEATURES, size=len(own)), "truenodeids": first, "falsenodeids": first + 1}
    lists |= {"trueleafs": is_last * 1, "falseleafs": is_last * 1, "missing_value_tracks_true": own % 3 % 2}
    tensors = {
        "nodes_splits": rng.choice(VALUES, len(own)),
        "membership_values": np.concatenate(sets),
        "leaf_weights": rng.random(8 * trees),
    }
    return {
        **{f"nodes_{name}": x.tolist() for name, x in lists.items()},
        **{name: numpy_helper.from_array(x.astype(dtype)) for name, x in tensors.items()},
        "nodes_modes": numpy_helper.from_array(modes.astype(np.uint8)),
        "tree_roots": own[::7].tolist(),
        "leaf_targetids": rng.integers(2, size=8 * trees).tolist(),
        "n_targets": 2,
    }


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sets(dtype):
    rng = np.random.default_rng(0)
    agree("TreeEnsemble", 5, rows(rng, 300, dtype), numbered(rng, 12, dtype))


@on_each_kind("avx512", "avx2", "sse2")
@pytest.mark.parametrize(("branches", "is_boosted", "dtype"), [(5, True, "f4"), (4, False, "f8"), (300, False, "f4")])
def test_kernels(on, branches, is_boosted, dtype):
    rng = np.random.default_rng(1)
    attributes = listed(rng, "target", 8, branches, 2, is_boosted) | {"n_targets": 2}
    model, feed = ml_node("TreeEnsembleRegressor", 3, [rows(rng, 1, dtype)], 1, attributes)
    compiled = compile_for(build_graph(read(model), feed, symbolic=True), on)
    for count in (0, 1, 64, 333):
        compiled.check([rows(rng, count, dtype)])


def test_trees_may_share_branches():
    rng = np.random.default_rng(2)
    attributes, x = numbered(rng, 3, np.float32), rows(rng, 130)
    alone = (ml_node("TreeEnsemble", 5, [x], 1, attributes | {"tree_roots": [root]}) for root in (7, 0, 8, 7))
    model, feed = ml_node("TreeEnsemble", 5, [x], 1, attributes | {"tree_roots": [7, 0, 8, 7]})
    got = compile_for(build_graph(read(model), feed, symbolic=True)).run([x])
    assert_same(got, [sum(run_onnxruntime(*each)[0] for each in alone)])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", [0, 0, 0], "a cycle"),
        ("nodes_truenodeids", [9, 0, 0], "tree 0 has no node 9"),
        ("nodes_featureids", [4, 0, 0], "number of features"),
        ("nodes_featureids", [-1, 0, 0], "feature is out of range"),
        ("nodes_nodeids", [0, 1, 1], "same id"),
        ("nodes_values", [0.5], "'nodes_values' has 1 entries, but needs 3"),
        ("nodes_modes", ["BRANCH_IN", "LEAF", "LEAF"], "the mode 'BRANCH_IN'"),
        ("target_ids", [0, 1], "target is out of range"),
    ],
)
def test_a_damaged_tree_is_refused(name, value, message):
    nodes = {"treeids": [0, 0, 0], "nodeids": [0, 1, 2], "featureids": [0, 0, 0], "values": [0.5, 0.0, 0.0]}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    votes = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}
    attributes = {f"nodes_{x}": y for x, y in nodes.items()} | votes | {"n_targets": 1, name: value}
    with pytest.raises(ChervilError, match=message):
        run(*ml_node("TreeEnsembleRegressor", 3, [np.zeros((2, FEATURES), "f4")], 1, attributes))
