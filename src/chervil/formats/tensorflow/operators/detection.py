"""Non-maximum suppression."""

from chervil.errors import UnsupportedError
from chervil.formats.building.common import expect_rank, merged, picked, reshape_axis, widen
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.frozen import frozen
from chervil.ir import build, dims
from chervil.ir.build import clamp, where
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32, INT64
from chervil.ir.graph import Value


def _kept_boxes(region: Region, boxes: Value, scores: Value, max_boxes: Value, *thresholds: Value) -> Value:
    """A row (image, class, box) for each box that is kept, of boxes [batch, n, 4] and scores [batch, classes, n]."""
    boxes = region.conform(widen(boxes), (scores.shape[0], scores.shape[2], 4), "the boxes")
    limits = [build.reshape(widen(x), ()) for x in (max_boxes, *thresholds)]
    return region.host("non_max_suppression", [boxes, widen(scores), *limits], [(INT64, (None, 3))], centred=False)[0]


@operator("NonMaxSuppressionV2", "NonMaxSuppressionV3")
@operator("NonMaxSuppressionV4", results=["selected_indices", "valid_outputs"])
@operator("NonMaxSuppressionV5", results=["selected_indices", "selected_scores", "valid_outputs"])
def non_max_suppression(call: TfCall, boxes: Value, scores: Value, max_boxes: Value, *thresholds: Value) -> list[Value]:
    expect_rank(scores, 1, 1)
    if any(call.region.constant(sigma, "soft_nms_sigma").any() for sigma in thresholds[2:]):
        raise UnsupportedError("soft suppression is not supported")
    rows = _kept_boxes(call.region, build.with_rank(boxes, 3), build.with_rank(scores, 3), max_boxes, *thresholds[:2])
    kept, count = picked(rows, 1, 2), rows.shape[0]
    results = [build.cast(kept, INT32), build.gather(scores, [kept])][: 2 if call.op.endswith("5") else 1]
    if call.get("pad_to_max_output_size"):
        results = [build.pad(x, [(0, call.region.size(max_boxes, "the number of boxes") - count)]) for x in results]
    return [*results, build.scalar(count, INT32)]


@frozen
class Detections:
    """A fixed number of slots for each image, of which the first `counts` are filled. The rest hold zeros."""

    numbers: Value  # of the boxes
    classes: Value
    counts: Value

    def of(self, x: Value) -> Value:
        """Their elements of a tensor [batch, boxes, classes or 1, ...]."""
        place = [build.iota(x.shape[0], 0, 2), self.numbers, build.minimum(self.classes, x.shape[2] - 1)]
        is_filled = build.less(build.cast(build.iota(self.numbers.shape[1]), INT32), reshape_axis(self.counts, 1, 1))
        return where(reshape_axis(is_filled, 2, *[1] * (x.rank - 3)), build.gather(x, place), 0)


def best_detections(
    region: Region, boxes: Value, scores: Value, max_boxes: Value, total: Dim, *thresholds: Value
) -> Detections:
    """The best `total` over all classes, of boxes [batch, n, classes or 1, 4] and scores [batch, n, classes]."""
    batch, count, classes = scores.shape
    boxes = merged(build.move_axis(build.broadcast(boxes, (batch, count, classes, 4)), 2, 1), 0, 2)
    by_class = build.reshape(build.move_axis(scores, 2, 1), (batch * classes, 1, count))
    operands = [_kept_boxes(region, boxes, by_class, max_boxes, *thresholds), scores, build.sizes([total], ())]
    chosen, counts = region.host("best_kept", operands, [(INT64, (2, batch, total)), (INT32, (batch,))])
    return Detections(picked(chosen, 0, 0), picked(chosen, 0, 1), counts)


@operator("CombinedNonMaxSuppression", results=["nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections"])
def combined_suppression(
    call: TfCall, boxes: Value, scores: Value, max_boxes: Value, total_value: Value, *thresholds: Value
) -> list[Value]:
    total = call.region.size(total_value, "max_total_size")
    if call.get("pad_per_class"):
        total = dims.minimum(total, call.region.size(max_boxes, "max_output_size_per_class") * scores.shape[2])
    found = best_detections(call.region, boxes, scores, max_boxes, total, *thresholds)
    boxes = clamp(found.of(boxes), 0, 1) if call.get("clip_boxes", True) else found.of(boxes)
    return [boxes, found.of(scores), build.cast(found.classes, scores.dtype), found.counts]
