"""Sorting, distinct elements, and the suppression of overlapping boxes."""

import numpy as np

from chervil.ir import scalars
from chervil.ir.dtypes import Array

__all__ = ["best_kept", "non_max_suppression", "top_k", "unique"]


def top_k(x: Array, k: Array, *, largest: bool) -> list[Array]:
    """Positions along the last axis. Ties keep their order, and NaN counts as the largest."""
    x, count, size = scalars.widened(x), int(k), x.shape[-1]
    if not x.size or not count:
        return [np.zeros((*x.shape[:-1], count), np.int64)]
    # Sort only the elements that can be among the first k: the k-th, those as good, and any NaN.
    kth = size - count if largest else count - 1
    bound = np.partition(x, kth)[..., kth, None]
    is_out = x < bound if largest else x > bound
    places = np.argsort(is_out, kind="stable")[..., : (~is_out).sum(-1).max()]
    places = places[..., ::-1] if largest else places
    order = np.argsort(np.take_along_axis(x, places, -1), kind="stable")
    return [np.take_along_axis(places, (order[..., ::-1] if largest else order)[..., :count], -1).astype(np.int64)]


def unique(rows: Array, *, ascending: bool) -> list[Array]:
    """Of a matrix: where each distinct row first stands, which of them each row is, and how often each occurs."""
    ids = np.unique(scalars.widened(rows), return_inverse=True)[1].reshape(rows.shape)
    keys = ids[:, 0] if rows.shape[1] == 1 else np.pad(ids, [(0, 0), (0, 1)])  # a row may have no elements
    _, first, inverse, counts = np.unique(keys, True, True, True, axis=0 if keys.ndim > 1 else None)
    order = np.arange(len(first)) if ascending else np.argsort(first)
    return [x.astype(np.int64) for x in (first[order], np.argsort(order)[inverse.ravel()], counts[order])]


def non_max_suppression(
    boxes: Array, scores: Array, most: Array, overlap: Array, min_score: Array | None = None, *, centred: bool
) -> list[Array]:
    """A row (batch, class, box) for each box that is kept."""
    if not 0 <= overlap <= 1:
        raise ValueError(f"the threshold of overlap must be from 0 to 1, not {overlap}")
    boxes, scores = scalars.widened(boxes), scalars.widened(scores)
    a, b = boxes[..., :2], boxes[..., 2:]
    lows, highs = (a - b / 2, a + b / 2) if centred else (np.minimum(a, b), np.maximum(a, b))
    is_candidate = np.ones(scores.shape, bool) if min_score is None else scores > min_score
    kept = []
    for batch, category in np.argwhere(is_candidate.any(-1)):
        left = np.flatnonzero(is_candidate[batch, category])
        left = left[np.argsort(-scores[batch, category, left], kind="stable")]
        for _ in range(min(int(most), len(left))):
            kept.append((batch, category, left[0]))
            low, high = lows[batch, left], highs[batch, left]
            areas = (high - low).prod(-1)
            shared = np.maximum(np.minimum(high[0], high[1:]) - np.maximum(low[0], low[1:]), 0).prod(-1)
            left = left[1:][~(shared / (areas[0] + areas[1:] - shared) > overlap)]
            if not len(left):
                break
    return [np.array(kept, np.int64).reshape(-1, 3)]


def best_kept(rows: Array, scores: Array, total: Array) -> list[Array]:
    """The boxes and the classes of each image's best `total` rows, padded with 0, and how many there are.

    The scores are [images, boxes, classes]. The rows come from suppressing in each class of each image apart.
    """
    (images, classes), boxes = np.divmod(rows[:, 0], max(scores.shape[2], 1)), rows[:, 2]
    order = np.argsort(-scalars.widened(scores)[images, boxes, classes], kind="stable")
    chosen, counts = np.zeros((2, len(scores), int(total)), np.int64), np.zeros(len(scores), np.int32)
    for image in range(len(scores)):
        best = order[images[order] == image][: int(total)]
        chosen[:, image, : len(best)], counts[image] = (boxes[best], classes[best]), len(best)
    return [chosen, counts]
