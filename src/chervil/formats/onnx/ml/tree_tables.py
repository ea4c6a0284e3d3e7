"""Restates trees as a `Forest`, whose only test is whether an integer key exceeds a threshold.

NaN has the largest key, so it goes right. A test that sends it the other way is made on the negated feature.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.region import Region
from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import INT64, Array, DType
from chervil.ir.forest import LEFT, TREES_AT_ONCE, Forest
from chervil.ir.graph import Value
from chervil.ir.ordering import ascending, keys_of

MODES = tuple(f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))  # in TreeEnsemble's numbering
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER = range(len(MODES))
MAX_DEPTH = 4096
_UNREACHED, _SHARED = -1, -2  # in place of a node's tree
_REDUCTIONS: dict[str, ops.Reduction] = {"SUM": "add", "AVERAGE": "add", "MIN": "min", "MAX": "max"}


class Branches(NamedTuple):
    """A child is the number of a branch, or the complement of the number of a leaf."""

    features: Array
    thresholds: Array
    modes: Array
    nan_is_true: Array
    if_true: Array
    if_false: Array
    sets: Sequence[Array] = ()  # of the tests for membership, in order


class Votes(NamedTuple):
    leaves: Array
    targets: Array
    weights: Array
    leaf_count: int


def scores(
    region: Region, x: Value, branches: Branches, roots: Array, votes: Votes, targets: int, aggregate: str
) -> Value:
    """[rows, targets], where a target without a vote has 0."""
    _validate(branches, roots, votes, targets)
    table, function = _comparisons(branches, x.dtype), _REDUCTIONS[aggregate]
    table, trees, owners, depth = _ordered(table, roots, votes.leaf_count)
    groups, leaves = _grouped(trees, owners, votes, targets, function, x.dtype)
    columns, table[:, 0] = np.unique(table[:, 0], return_inverse=True)
    region.require(int(columns.max()) // 2 + 1, "at_most", x.shape[1], "the number of features that the trees read")
    picked = build.gather(build.transpose(x, (1, 0)), [build.constant(columns // 2)])
    keys = ascending(build.where(build.constant(columns[:, None] % 2 == 1), build.elementwise("neg", picked), picked))
    forest = Forest(function, depth, int(np.maximum(groups[..., 1] - groups[..., 0], 0).sum()))
    y = build.apply(
        forest, keys, *(build.constant(x.astype(keys.dtype)) for x in (table, groups)), build.constant(leaves)
    )
    y = build.transpose(build.reshape(y, (targets, x.shape[0])), (1, 0))
    if function != "add":
        return build.where(build.equal(y, dtypes.identity_of(function, y.dtype)), 0, y)
    return build.div(y, len(roots)) if aggregate == "AVERAGE" else y


def _validate(branches: Branches, roots: Array, votes: Votes, targets: int) -> None:
    children, members = (
        np.concatenate([roots, branches.if_true, branches.if_false]),
        np.count_nonzero(branches.modes == _MEMBER),
    )
    for what, values, low, end in (
        ("a node's child", children, -votes.leaf_count, len(branches.modes)),
        ("a node's mode", branches.modes, 0, len(MODES)),
        ("a node's feature", branches.features, 0, 2**30),
        ("a leaf's target", votes.targets, 0, targets),
    ):
        if ((values < low) | (values >= end)).any():
            raise ModelError(f"{what} is out of range")
    if members != len(branches.sets):
        raise ModelError(f"it has {members:,} tests for membership, and {len(branches.sets):,} sets that end in NaN")
    if not len(roots):
        raise ModelError("it has no trees")
    limits.check_shape([targets])


def _comparisons(branches: Branches, dtype: DType) -> Array:
    """A row for each branch: twice the feature, plus 1 if negated; the threshold; and the left and right children."""
    features, thresholds, modes, nan_is_true, if_true, if_false, sets = branches
    nan_is_true, thresholds = nan_is_true | (modes == _NEQ), thresholds.astype(dtype)
    key, is_upward = keys_of(thresholds).astype(INT64), np.isin(modes, (_GTE, _GT))
    key -= np.isin(modes, (_LT, _GTE))
    low, high = np.where(is_upward, if_false, if_true), np.where(is_upward, if_true, if_false)
    is_negated = nan_is_true != is_upward
    direct, negated = np.stack([2 * features, key, low, high], 1), np.stack([2 * features + 1, ~key, high, low], 1)
    table, added, members = np.where(is_negated[:, None], negated, direct), list[list[int]](), iter(sets)
    infinity = int(keys_of(np.array(np.inf, dtype)))

    def search(column: int, bounds: Sequence[int], outcomes: Sequence[int]) -> list[int]:
        """Outcome i is for the keys above bound i - 1 and up to bound i."""
        middle, children = len(bounds) // 2, []
        for part, own in ((bounds[:middle], outcomes[: middle + 1]), (bounds[middle + 1 :], outcomes[middle + 1 :])):
            if part:
                added.append(search(column, part, own))
            children.append(len(table) + len(added) - 1 if part else own[0])
        return [column, bounds[middle], *children]

    for n in np.flatnonzero((modes >= _EQ) | np.isnan(thresholds)):
        found = (
            np.unique(keys_of(next(members).astype(dtype))).tolist()
            if modes[n] == _MEMBER
            else [key[n]] * int(not np.isnan(thresholds[n]))
        )
        inside, outside = (if_false[n], if_true[n]) if modes[n] == _NEQ else (if_true[n], if_false[n])
        bounds, outcomes = [y for x in found for y in (x - 1, x)], [outside, inside] * len(found) + [outside]
        if (for_nan := if_true[n] if nan_is_true[n] else if_false[n]) != outside or not bounds:
            bounds, outcomes = [*bounds, infinity], [*outcomes, for_nan]
        table[n] = search(2 * features[n], bounds, outcomes)
    return np.concatenate([table, np.array(added, INT64).reshape(-1, 4)])


def _ordered(table: Array, roots: Array, leaf_count: int) -> tuple[Array, Array, Array, int]:
    """The nodes as `Forest` has them, with a spare leaf; each tree's range; each node's tree; and the depth."""
    count, numbers = len(table), np.arange(len(table), len(table) + leaf_count + 1)
    table = np.concatenate([table, np.stack([0 * numbers, 0 * numbers, numbers, numbers], 1)])
    table[:, LEFT:], roots = (np.where(x < 0, count + ~x, x) for x in (table[:, LEFT:], roots))
    first, last, levels = np.full(len(table), len(roots)), np.full(len(table), _UNREACHED), np.zeros(len(table), INT64)
    nodes, lowest, highest = roots, np.arange(len(roots)), np.arange(len(roots))
    for level in range(MAX_DEPTH + 1):
        np.minimum.at(first, nodes, lowest)
        np.maximum.at(last, nodes, highest)
        levels[nodes] = level
        if not len(parents := np.unique(nodes[nodes < count])):
            break
        nodes, lowest, highest = table[parents, LEFT:].ravel(), first[parents].repeat(2), last[parents].repeat(2)
    else:
        raise UnsupportedError(f"a tree has a cycle, or more than {MAX_DEPTH:,} levels")
    order = np.concatenate([np.lexsort((levels[:count], last[:count])), numbers])
    places = np.argsort(order)
    table = table[order]
    table[:, LEFT:] = places[table[:, LEFT:]]
    ends = np.searchsorted(last[order[:count]], np.arange(len(roots)), "right")
    if (first[:count] < last[:count]).any():  # trees share branches
        ends[:] = count
    return table, np.stack([places[roots], ends], 1), np.where(first < last, _SHARED, last)[order], level


def _grouped(
    trees: Array, owners: Array, votes: Votes, targets: int, function: str, dtype: DType
) -> tuple[Array, Array]:
    """The groups of trees and the leaves. If each tree votes for one target, as in boosting, a target has a group."""
    spare = len(owners) - 1
    voters, target_of = owners[spare - votes.leaf_count + votes.leaves], np.zeros(len(trees), INT64)
    voters, voted = voters[voters >= 0], votes.targets[voters >= 0]
    target_of[voters] = voted
    is_split = _SHARED not in owners and np.array_equal(target_of[voters], voted)
    count, width = (targets, 1) if is_split else (1, targets)
    limits.check_shape([votes.leaf_count + 1, width])
    leaves = np.full((votes.leaf_count + 1, width), dtypes.identity_of(function, dtype), dtype)
    combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[function]
    combine.at(leaves, (votes.leaves, votes.targets % width), votes.weights.astype(dtype))
    group_of = target_of % count
    order = np.argsort(group_of, kind="stable")
    ranks = np.arange(len(trees)) - np.searchsorted(group_of[order], group_of[order])
    groups = np.full((count, -(-(ranks.max() + 1) // TREES_AT_ONCE) * TREES_AT_ONCE, 2), spare)
    groups[group_of[order], ranks] = trees[order]
    return groups, leaves
