"""Resizing and cropping. Images are [batch, height, width, channels]."""

from chervil.formats.building.common import expect_rank, picked, repeated, reshape_axis
from chervil.formats.building.interpolation import as_float, interpolate, tap_weights, taps_around
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.ir import build
from chervil.ir.build import add, at_most, both, clamp, div, elementwise, mul, sub, where
from chervil.ir.dtypes import FLOAT32, INT64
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
        start, end = (reshape_axis(picked(boxes, 1, i + j), 1, 1) for j in (0, 2))
        last, place = as_float(x.shape[1 + i] - 1), build.cast(build.iota(new, 1, 2), FLOAT32)
        spread = add(mul(start, last), mul(place, div(mul(sub(end, start), last), new - 1)))
        source = where(at_most(as_float(new), 1), mul(mul(add(start, end), 0.5), last), spread)
        places, distances = taps_around(source if is_linear else elementwise("floor", add(source, 0.5)), 1)
        shape = (count, *[1] * 2 * i, new, 2, *[1] * 2 * (1 - i))
        indices.append(build.reshape(clamp(build.cast(places, INT64), 0, x.shape[1 + i] - 1), shape))
        factors.append(build.reshape(tap_weights(distances, None), (*shape, 1)))
        insides.append(reshape_axis(both(at_most(0, source), at_most(source, last)), 1, *[1] * i, new, *[1] * (2 - i)))
    y = build.reduce("add", mul(build.cast(build.gather(x, indices), FLOAT32), mul(*factors)), [2, 4])
    y = build.reshape(y, (count, height, width, x.shape[3]))
    return where(both(*insides), y, call.get("extrapolation_value", 0))
