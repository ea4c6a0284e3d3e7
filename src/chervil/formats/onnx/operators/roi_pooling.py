"""Pooling over regions of interest."""

import numpy as np

from chervil.formats.building.common import expect_rank, full, picked, reshape_axis
from chervil.formats.building.interpolation import tap_weights, taps_around
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build
from chervil.ir.build import absolute, add, at_most, both, clamp, div, elementwise, mul, sub, where
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@operator("RoiAlign", widened=True)
def roi_align(call: OnnxCall, x: Value, boxes: Value, images: Value) -> Value:
    expect_rank(x, 4, 4)
    expect_rank(images, 1, 1)
    boxes = mul(call.region.conform(boxes, (*images.shape, 4), "rois"), call["spatial_scale"])
    transform = call.choice("coordinate_transformation_mode", ("half_pixel", "output_half_pixel"), "output_half_pixel")
    is_mean = call.choice("mode", ("avg", "max")) == "avg"

    # The axes are the boxes, then the bins, samples and taps of the height and of the width, then the channels.
    indices, factors, counts = [build.reshape(images, (*images.shape, *[1] * 6))], [], []
    for i, bins in enumerate((call.positive("output_height"), call.positive("output_width"))):
        size = x.shape[2 + i]
        start, end = (build.reshape(picked(boxes, 1, j - i), (*images.shape, 1, 1)) for j in (1, 3))
        extent = sub(end, start) if transform == "half_pixel" else build.maximum(sub(end, start), 1)
        start, step = sub(start, 0.5) if transform == "half_pixel" else start, div(extent, bins)
        count = elementwise("ceil", step)
        if (limit := call["sampling_ratio"]) > 0:
            count = full(step.shape, limit, step.dtype)
        else:  # as many samples as the largest box needs; the spare ones get no weight
            limit = call.region.size(build.cast(build.maximum(build.reduce("max", count, [0]), 1), INT64), "samples")
        place, sample = (build.cast(build.iota(n, axis, 3), x.dtype) for axis, n in ((1, bins), (2, limit)))
        source = add(add(start, mul(place, step)), div(mul(add(sample, 0.5), step), count))
        is_sample = build.less(sample, count)
        places, distances = taps_around(clamp(where(is_sample, source, 0), 0, size - 1), 1)
        inside = both(at_most(-1, source), at_most(source, size))
        weights = where(reshape_axis(inside, 2, limit, 1), tap_weights(distances, None), 0)
        shape = (*images.shape, *[1] * 3 * i, bins, limit, 2, *[1] * 3 * (1 - i))
        indices.append(build.reshape(clamp(build.cast(places, INT64), 0, size - 1), shape))
        factors.append(build.reshape(weights, (*shape, 1)))
        counts.append((count, build.reshape(is_sample, (*images.shape, *[1] * (3 * i + 1), limit, *[1] * (5 - 3 * i)))))
    (rows, in_rows), (columns, in_columns) = counts
    y = mul(build.gather(build.move_axis(x, 1, -1), indices), mul(*factors))
    y = where(both(in_rows, in_columns), y, 0 if is_mean else -np.inf)
    y = build.reduce("add" if is_mean else "max", y, [2, 3, 5, 6])
    y = build.move_axis(build.reshape(y, (*y.shape[:2], y.shape[4], y.shape[7])), 3, 1)
    samples = reshape_axis(mul(build.maximum(rows, 0), build.maximum(columns, 0)), 1, 1, 1)
    return where(build.less(0, samples), div(y, samples) if is_mean else y, 0)


@operator("MaxRoiPool", widened=True)
def max_roi_pool(call: OnnxCall, x: Value, boxes: Value) -> Value:
    expect_rank(x, 4, 4)
    expect_rank(boxes, 2, 2)
    count, grid = boxes.shape[0], call["pooled_shape"]
    expect(len(grid) == 2 and min(grid) > 0, f"pooled_shape is {list(grid)}, but must be two positive numbers")
    boxes = call.region.conform(boxes, (count, 5), "rois")
    scaled = mul(boxes, call["spatial_scale"])
    corners = elementwise("floor", add(absolute(scaled), 0.5))  # ties go away from 0
    corners = where(build.less(scaled, 0), elementwise("neg", corners), corners)

    # The axes are the boxes, then the bins and the cells of the height and of the width, then the channels.
    indices, masks = [build.reshape(build.cast(picked(boxes, 1, 0), INT64), (count, 1, 1, 1, 1))], []
    for i, (bins, size) in enumerate(zip(grid, x.shape[2:])):
        start, end = (build.reshape(picked(corners, 1, j - i), (count, 1, 1, 1, 1)) for j in (2, 4))
        step = div(build.maximum(add(sub(end, start), 1), 1), bins)
        place = build.cast(build.iota(bins, 1 + 2 * i, 5), x.dtype)
        low, high = (
            clamp(build.cast(add(elementwise(rounding, mul(add(place, edge), step)), start), INT64), 0, size)
            for edge, rounding in enumerate(("floor", "ceil"))
        )
        limit = call.region.size(build.maximum(build.reduce("max", sub(high, low), range(5)), 1), "a bin's size")
        cells = add(low, build.iota(limit, 2 + 2 * i, 5))
        indices.append(build.maximum(build.minimum(cells, sub(high, 1)), 0))  # a smaller bin repeats its last cell
        masks.append(build.less(low, high))
    y, is_filled = build.reduce("max", build.gather(build.move_axis(x, 1, -1), indices), [2, 4]), both(*masks)
    y = where(build.reshape(is_filled, (*is_filled.shape, 1)), y, 0)
    return build.move_axis(build.reshape(y, (count, *grid, x.shape[1])), 3, 1)
