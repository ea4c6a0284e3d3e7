"""Non-maximum suppression, and the post-processing of SSD."""

import numpy as np

from chervil.formats.building.common import expect_rank, reshape_axis
from chervil.formats.building.reductions import nan_arg_reduce
from chervil.formats.tensorflow.operators import detection
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.ir import build
from chervil.ir.build import add, at_most, clamp, div, mul, sub
from chervil.ir.dtypes import FLOAT32
from chervil.ir.graph import Value

POSTPROCESS = "TFLite_Detection_PostProcess"


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    call: TfCall, boxes: Value, scores: Value, max_boxes: Value, iou: Value, *others: Value
) -> list[Value]:
    """Unlike in TensorFlow, an IoU that equals the threshold suppresses too. At 0, only the best box is left."""
    limit = build.where(at_most(build.reshape(iou, ()), 0), build.minimum(max_boxes, 1), max_boxes)
    just_below = clamp(mul(iou, 1 - 2.0**-24), 0, 1)  # the next float32 towards 0
    *kept, count = detection.non_max_suppression(call, boxes, scores, limit, just_below, *others)
    size = call.region.size(max_boxes, "the number of boxes")
    return [*(build.pad(x, [(0, size - x.shape[0])]) for x in kept), count]


@operator(POSTPROCESS)
def postprocess(call: TfCall, encodings: Value, scores: Value, anchors: Value) -> list[Value]:
    """SSD's last step. It gives boxes, classes, scores and their count, all as floats."""
    expect_rank(encodings, 3, 3)
    expect_rank(scores, 3, 3)
    classes, total = call["num_classes"], call["max_detections"]
    scores = build.slice_axis(scores, 2, scores.shape[2] - classes, classes)  # any background comes first
    scales = build.constant([call[f"{name}_scale"] for name in "yxhw"], FLOAT32)
    encodings = div(build.slice_axis(encodings, 2, 0, 4), scales)
    (shift, growth), (centre, size) = (
        [build.slice_axis(x, x.rank - 1, start, 2) for start in (0, 2)] for x in (encodings, anchors)
    )
    centre, half = add(mul(shift, size), centre), mul(mul(build.exp(growth), size), 0.5)
    boxes = reshape_axis(build.concat([sub(centre, half), add(centre, half)], 2), 2, 1, 4)
    # A score that equals the threshold counts.
    thresholds = call["nms_iou_threshold"], np.nextafter(np.float32(call["nms_score_threshold"]), -np.inf)
    is_regular = call.get("use_regular_nms")
    max_boxes = build.constant(call.get("detections_per_class", 100) if is_regular else total)
    candidates = scores if is_regular else build.reduce("max", scores, [2])
    limits = [build.constant(x, FLOAT32) for x in thresholds]
    found = detection.best_detections(call.region, boxes, candidates, max_boxes, total, *limits)
    labels = found.classes
    if not is_regular:
        call.choice("max_classes_per_detection", [1])
        labels = found.of(nan_arg_reduce("max", scores, 2, last=False))
    results = found.of(boxes), build.cast(labels, FLOAT32), found.of(candidates)
    spare = total * (call.get("max_classes_per_detection", 1) - 1)  # regular NMS has these places too, but fills none
    padded = (build.pad(x, [(0, spare * (axis == 1)) for axis in range(x.rank)]) for x in results)
    return [*padded, build.cast(found.counts, FLOAT32)]
