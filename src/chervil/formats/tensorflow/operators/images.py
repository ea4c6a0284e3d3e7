"""Resizing, cropping, and non-maximum suppression. Images are [batch, height, width, channels]."""

from chervil.errors import UnsupportedError
from chervil.formats.building.common import expect_rank, merged, picked, repeated, resized, widen
from chervil.formats.building.interpolation import as_float, interpolate, tap_weights, taps_around
from chervil.formats.building.region import Region
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.frozen import frozen
from chervil.ir import build, dims
from chervil.ir.build import add, at_most, both, clamp, div, elementwise, mul, sub, where
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, INT32, INT64
from chervil.ir.graph import Value

# TensorFlow looks its cubic weights up in a table with this many steps to a pixel.
_CUBIC_STEPS = 1024


@operator("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic")
def resize(call: TfCall, x: Value, size: Value) -> Value:
    expect_rank(x, 4, 4)
    corners, centres = call.get("align_corners"), call.get("half_pixel_centers")
    is_nearest = call.op == "ResizeNearestNeighbor"
    x = x if is_nearest else build.cast(x, FLOAT32)
    for axis, new in enumerate(call.region.sizes(call.region.conform(size, [2], "the size"), "the size"), 1):
        old, place = x.shape[axis], build.cast(build.iota(new), FLOAT32)
        scale = div(as_float(old), as_float(new))
        scale = where(at_most(as_float(new), 1), scale, div(as_float(old - 1), as_float(new - 1))) if corners else scale
        source = mul(add(place, 0.5) if centres else place, scale)
        if new == old:
            continue
        if not is_nearest:
            x = _interpolated(call, x, axis, sub(source, 0.5) if centres else source)
        elif not corners and (times := next((n for n in (2, 4, 8, 16, 32) if new == n * old), None)):
            x = repeated(x, axis, times)  # other scales are not exact as floats
        else:
            nearest = build.cast(add(source, 0.5) if corners else source, INT64)
            x = build.gather(x, [build.minimum(nearest, old - 1)], axis)
    return x


def _interpolated(call: TfCall, x: Value, axis: int, source: Value) -> Value:
    if call.op == "ResizeBilinear":
        places, distances = taps_around(source, 1)
        return interpolate(x, axis, places, tap_weights(distances, None))
    places, distances = taps_around(div(elementwise("round", mul(source, _CUBIC_STEPS)), _CUBIC_STEPS), 2)
    if not call.get("half_pixel_centers"):
        return interpolate(x, axis, places, tap_weights(distances, -0.75))
    weights = where(both(at_most(0, places), build.less(places, x.shape[axis])), tap_weights(distances, -0.5), 0)
    return interpolate(x, axis, places, div(weights, build.reduce("add", weights, [1])))


@operator("CropAndResize")
def crop_and_resize(call: TfCall, x: Value, boxes: Value, images: Value, size: Value) -> Value:
    expect_rank(x, 4, 4)
    count, is_linear = images.type.size, call.choice("method", ("bilinear", "nearest"), "bilinear") == "bilinear"
    boxes = call.region.conform(boxes, (count, 4), "the boxes")
    height, width = call.region.sizes(size, "the size")

    # The axes are the boxes, then the places and the taps of the height and of the width, then the channels.
    indices, factors, insides = [build.reshape(images, (count, 1, 1, 1, 1))], [], []
    for i, new in enumerate((height, width)):
        start, end = (resized(picked(boxes, 1, i + j), 1, 1) for j in (0, 2))
        last, place = as_float(x.shape[1 + i] - 1), build.cast(build.iota(new, 1, 2), FLOAT32)
        spread = add(mul(start, last), mul(place, div(mul(sub(end, start), last), new - 1)))
        source = where(at_most(as_float(new), 1), mul(mul(add(start, end), 0.5), last), spread)
        places, distances = taps_around(source if is_linear else elementwise("floor", add(source, 0.5)), 1)
        shape = (count, *[1] * 2 * i, new, 2, *[1] * 2 * (1 - i))
        indices.append(build.reshape(clamp(build.cast(places, INT64), 0, x.shape[1 + i] - 1), shape))
        factors.append(build.reshape(tap_weights(distances, None), (*shape, 1)))
        insides.append(resized(both(at_most(0, source), at_most(source, last)), 1, *[1] * i, new, *[1] * (2 - i)))
    y = build.reduce("add", mul(build.cast(build.gather(x, indices), FLOAT32), mul(*factors)), [2, 4])
    y = build.reshape(y, (count, height, width, x.shape[3]))
    return where(both(*insides), y, call.get("extrapolation_value", 0))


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
        is_filled = build.less(build.cast(build.iota(self.numbers.shape[1]), INT32), resized(self.counts, 1, 1))
        return where(resized(is_filled, 2, *[1] * (x.rank - 3)), build.gather(x, place), 0)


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
