"""The experimental operators that the standard dropped or redefined at opsets 9 and 10, and ONNX Runtime still runs."""

from chervil.formats.building.arithmetic import softplus
from chervil.formats.building.common import along, expect_rank
from chervil.formats.onnx.operators.contrib import FLOAT, FLOATS, INTS, contrib, standard
from chervil.formats.onnx.registry import OnnxCall
from chervil.ir import build
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@contrib("Affine", domain="", widened=True, alpha=1.0, beta=0.0)
def affine(call: OnnxCall, x: Value) -> Value:
    return build.add(build.mul(x, call["alpha"]), call["beta"])


@contrib("Scale", domain="", widened=True, scale=1.0)
@contrib("ImageScaler", domain="", widened=True, scale=1.0, bias=FLOATS)
def scale(call: OnnxCall, x: Value) -> Value:
    y = build.mul(x, call["scale"])
    return build.add(y, along(build.constant(call["bias"], x.dtype), 1, x)) if call.get("bias") else y


@contrib("ScaledTanh", "ParametricSoftplus", domain="", widened=True, alpha=FLOAT, beta=FLOAT)
def scaled_activation(call: OnnxCall, x: Value) -> Value:
    x = build.mul(x, call["beta"])
    return build.mul(build.elementwise("tanh", x) if call.op == "ScaledTanh" else softplus(x), call["alpha"])


@contrib("ThresholdedRelu", domain="", widened=True, note="Before opset 10.", alpha=1.0)
def thresholded_relu(call: OnnxCall, x: Value) -> Value:
    return standard(call, "ThresholdedRelu", x)


@contrib("Crop", domain="", border=INTS, scale=INTS)
def crop(call: OnnxCall, x: Value) -> Value:
    """`border` is (left, top, right, bottom). `scale` is the result's (height, width), and overrides the last two."""
    expect_rank(x, 4, 4)
    border, sizes = call["border"], call.get("scale", ())
    expect(len(border) == 4 and min(border) >= 0, f"border is {list(border)}, but needs 4 numbers of at least 0")
    expect(len(sizes) in (0, 2), f"scale is {list(sizes)}, but needs 2 numbers")
    left, top, right, bottom = border
    height, width = sizes or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return build.slice_axis(build.slice_axis(x, 2, top, height), 3, left, width)


@contrib("DynamicSlice", domain="")
def dynamic_slice(call: OnnxCall, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return standard(call, "Slice", x, starts, ends, axes)


@contrib(
    "MeanVarianceNormalization",
    domain="",
    widened=True,
    note="Before opset 9.",
    across_channels=0,
    normalize_variance=1,
)
def mean_variance_normalization(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 2)
    axes = [axis for axis in range(x.rank) if axis != 1 or call["across_channels"]]
    if call["normalize_variance"]:
        return standard(call, "MeanVarianceNormalization", x, axes=axes)
    return build.sub(x, build.mean(x, axes))
