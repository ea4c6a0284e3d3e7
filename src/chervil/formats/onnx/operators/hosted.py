"""Operators on numbers that no primitive expresses. They are host functions, most of which lowering has kernels for."""

from chervil.formats.building.common import axis_of, expect_rank, merged
from chervil.formats.building.converters import optional
from chervil.formats.building.indexing import top_k_of
from chervil.formats.onnx.parse import bits_of, supported_type
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes
from chervil.ir.dtypes import BOOL, FLOAT32, INT64
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def _expect_floats(*operands: Value) -> None:
    for x in operands:
        expect(dtypes.is_float(x.dtype), f"expected floats, not {x.type}")


@operator("TopK", note="NaN counts as the largest.")
def top_k(call: OnnxCall, x: Value, k: Value | None = None) -> list[Value]:
    axis, count = axis_of(call["axis"], x.rank), call.region.size(k, "k") if k else call.positive("k")
    return top_k_of(call.region, x, axis, count, largest=bool(call.get("largest", 1)))


@operator("Unique", note="On the host for strings, and for slices with over 16 elements or a dynamic size.")
def unique(call: OnnxCall, x: Value) -> list[Value]:
    x, axis = (x, axis_of(call["axis"], x.rank)) if "axis" in call.attributes else (merged(x, 0), 0)
    rows, count = merged(build.move_axis(x, axis, 0), 1), call.region.fresh("size")
    results = [(INT64, [size]) for size in (count, rows.shape[0], count)]
    found = call.region.host("unique", [rows], results, [count], ascending=bool(call["sorted"]))
    return [build.gather(x, found[:1], axis), *found]


@operator("NonMaxSuppression")
def non_max_suppression(call: OnnxCall, boxes: Value, scores: Value, *thresholds: Value | None) -> Value:
    _expect_floats(boxes, scores)
    expect_rank(scores, 3, 3)
    boxes = call.region.conform(boxes, (scores.shape[0], scores.shape[2], 4), "the boxes")
    max_boxes, max_iou, min_score = (x and build.reshape(x, ()) for x in optional(thresholds, 3))
    limits = [build.cast(max_boxes or build.constant(0), INT64), max_iou or build.constant(0, FLOAT32)]
    limits += [min_score] if min_score else []
    centred = bool(call.choice("center_point_box", (0, 1)))
    return call.region.host("non_max_suppression", [boxes, scores, *limits], [(INT64, (None, 3))], centred=centred)[0]


@operator("Det", widened=True, note="With a GPU, on the host.")
def determinant(call: OnnxCall, x: Value) -> Value:
    _expect_floats(x)
    expect_rank(x, 2)
    call.region.require(x.shape[-2], "equals", x.shape[-1], "the sides of a square matrix")
    return call.region.host("determinant", [x], [(x.dtype, x.shape[:-2])])[0]


@operator("BitCast", note="On the host for floats of fewer than 32 bits.")
def bit_cast(call: OnnxCall, x: Value) -> Value:
    dtype = supported_type(call["to"])
    widths = {"string" if t == dtypes.OBJECT else bits_of(t) for t in (x.dtype, dtype)}
    expect(len(widths) == 1 and "string" not in widths, f"cannot take {x.type} as {dtype.name}")
    if dtypes.is_integer(dtype) and (dtypes.is_integer(x.dtype) or x.dtype == BOOL):
        return build.cast(x, dtype)
    return call.region.host("bit_cast", [x], [(dtype, x.shape)], dtype=dtype.name)[0]


@operator("ImageDecoder", note="On the host. Pillow decodes.")
def image_decoder(call: OnnxCall, data: Value) -> Value:
    expect(data.dtype == "uint8" and data.rank == 1, f"expected a vector of bytes, not {data.type}")
    order = call.choice("pixel_format", ("RGB", "BGR", "Grayscale"))
    result = data.dtype, (None, None, 1 if order == "Grayscale" else 3)
    return call.region.host("decode_image", [data], [result], pixel_format=order)[0]
