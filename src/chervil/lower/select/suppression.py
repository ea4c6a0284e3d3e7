"""Non-maximum suppression, in terms of a sort and one greedy pass over the sorted boxes."""

from collections.abc import Sequence

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, ops
from chervil.ir.build import elementwise, where
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Check, Node, Op, TensorType, Value, current_origin, describe_origin
from chervil.ir.ordering import ascending
from chervil.lower.select.sorting import argsort, scattered, take
from chervil.lower.select.views import ReadsOnce, stored

_MIN_COUNTED_LENGTH = 512
NO_CANDIDATE = 2**31 - 1


@frozen
class Suppress(Op):
    """For (order, boxes, max_boxes, max_iou): how many boxes each class of each image keeps, then their numbers.

    `order` is int32 [images, classes, n]: the candidates from the best down, then -1. The result is
    [images, classes, 1 + limit], and undefined after the last number.
    """

    limit: Dim
    centred: bool

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(INT32, (*inputs[0].shape[:2], 1 + self.limit))


@frozen
class SuppressByKeys(Suppress, ReadsOnce):
    """In the place of `order` it takes each box's int32 key, of which the best is the smallest."""

    label = "suppress"


def suppress_by_keys(operands: Sequence[Value], centred: bool, effects: list[Node]) -> Value | None:
    boxes, scores, max_boxes, max_iou, *min_score = operands
    if scores.dtype.itemsize > 4:
        return None
    keys = build.minimum(_best_first(scores), NO_CANDIDATE - 1)
    keys = where(_exceeds(scores, *min_score), keys, NO_CANDIDATE) if min_score else keys
    op = SuppressByKeys(_limit(scores.shape[2], max_boxes), centred)
    return build.apply(op, keys, stored(boxes), build.cast(max_boxes, INT64), max_iou)


def _limit(length: Dim, max_boxes: Value) -> Dim:
    return dims.minimum(length, max(int(max_boxes.op.array), 0)) if isinstance(max_boxes.op, ops.Constant) else length


def suppress(operands: Sequence[Value], centred: bool, effects: list[Node], counts_first: bool) -> Value:
    """For the operands of `hosted.non_max_suppression`.

    With `counts_first` the host reads how many candidates there are, and launches no work for the other boxes.
    """
    boxes, scores, max_boxes, max_iou, *min_score = operands
    images, classes, length = scores.shape
    scores = build.reshape(scores, (images * classes, length))
    if min_score and counts_first and not dims.at_most(length, _MIN_COUNTED_LENGTH):
        counts = build.reduce("add", build.cast(_exceeds(scores, *min_score), INT32), [1])
        most = build.reshape(build.reduce("max", build.pad(counts, [(1, 0), (0, 0)]), [0]), ())
        effects.append(Node(ops.ReadSize(read := _new_symbol(effects, 0)), [build.cast(most, INT64)]))
        length = dims.minimum(length, read)
    order = argsort([_best_first(scores)], length, _exceeds(scores, *min_score) if min_score else None)
    order = build.reshape(order, (images, classes, length))
    return build.apply(
        Suppress(_limit(length, max_boxes), centred), order, boxes, build.cast(max_boxes, INT64), max_iou
    )


def _exceeds(scores: Value, min_score: Value) -> Value:
    """By their keys, since TFLite's threshold may be subnormal."""
    key, floor = (ascending(build.cast(x, np.result_type(scores.dtype, min_score.dtype))) for x in (scores, min_score))
    return build.both(build.less(floor, key), build.less(key, int(np.iinfo(key.dtype).max)))


def _new_symbol(effects: list[Node], low: int | None) -> Symbol:
    return Symbol(f"$$boxes{len(effects)}", low)


def _best_first(scores: Value) -> Value:
    """A key by which NaN comes last."""
    key = ascending(scores)
    return where(build.equal(key, int(np.iinfo(key.dtype).max)), key, elementwise("neg", key))


def kept_rows(kept: Value, count: Symbol, effects: list[Node]) -> Value:
    """Like `hosted.non_max_suppression`, from the result of a `Suppress`."""
    images, classes, width = kept.shape
    table = build.reshape(kept, (lines := images * classes, width))
    counts = build.pad(build.reshape(build.slice_axis(table, 1, 0, 1), (lines,)), [(1, 0)])
    starts = build.apply(ops.Cumulative("add", 0), counts)
    total = _with_threshold_check(
        kept, build.cast(build.reshape(build.slice_axis(starts, 0, lines, 1), ()), INT64), effects
    )
    effects.append(Node(ops.ReadSize(count), [total]))
    marks = build.slice_axis(scattered(build.iota(lines + 1), starts, count + 1), 0, 0, count)
    line = build.reshape(build.apply(ops.Cumulative("max", 0), marks), (count, 1))
    slot = build.sub(build.add(build.iota(count, 0, 2), 1), build.cast(build.gather(starts, [line]), INT64))
    box = build.cast(build.gather(table, [line, slot]), INT64)
    return build.concat([build.div(line, classes), elementwise("rem", line, classes), box], 1)


def best_kept(kept: Value, scores: Value, total: Dim, effects: list[Node]) -> list[Value]:
    """Like `hosted.best_kept`, from the result of a `Suppress`, so that no size comes from data."""
    _with_threshold_check(kept, build.constant(0), effects)
    (images, _, classes), limit = scores.shape, kept.shape[2] - 1
    table, shape = build.reshape(kept, (images, classes, 1 + limit)), (images, classes * limit)
    counts = build.slice_axis(table, 2, 0, 1)
    is_kept = build.less(build.cast(build.iota(limit, 2, 3), INT32), counts)
    boxes = where(is_kept, build.slice_axis(table, 2, 1, limit), 0)
    own = build.gather(scores, [build.iota(images, 0, 3), boxes, build.iota(classes, 1, 3)])
    taken = dims.minimum(total, shape[1])
    order = argsort([_best_first(build.reshape(own, shape))], taken, build.reshape(is_kept, shape))
    parts = take(build.reshape(boxes, shape), order), build.div(order, limit)
    chosen = build.concat([build.with_rank(where(build.less(order, 0), 0, x), 3) for x in parts], 0)
    filled = build.minimum(build.reshape(build.reduce("add", counts, [1]), (images,)), taken)
    return [build.cast(build.pad(chosen, [(0, 0), (0, 0), (0, total - taken)]), INT64), filled]


def _with_threshold_check(kept: Value, size: Value, effects: list[Node]) -> Value:
    """The size, once the threshold is known to be valid. One read serves both."""
    threshold = kept.node.inputs[3]
    if isinstance(threshold.op, ops.Constant) and 0 <= threshold.op.array <= 1:
        return size
    is_valid, read = build.both(build.at_most(0, threshold), build.at_most(threshold, 1)), _new_symbol(effects, None)
    problem = f"{describe_origin(current_origin())}: the threshold of overlap must be from 0 to 1"
    effects.append(Node(ops.ReadSize(read), [where(is_valid, size, -1)]))
    effects.append(Node(ops.Require(Check(0, "at_most", read, problem, error="input")), ()))
    return build.sizes([read], ())
