"""The operators that TensorFlow lacks, or defines otherwise."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from chervil.formats.building.arithmetic import ACTIVATIONS, floor_mod
from chervil.formats.building.common import along, axis_of, expect_rank, merged, picked, reshape_axis
from chervil.formats.building.reductions import nan_arg_reduce
from chervil.formats.building.shapes import reshaped
from chervil.formats.tensorflow.operators import strings, windows
from chervil.formats.tensorflow.operators.elementwise import floor_division
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.formats.tflite.schema import Quantization, TensorDef
from chervil.ir import build, dtypes
from chervil.ir.build import absolute, add, both, clamp, div, elementwise, mul, sub
from chervil.ir.dtypes import FLOAT32, INT32, INT64, Array, DType
from chervil.ir.graph import Value

ACTIVATE, DEQUANTIZE, QUANTIZE, SATURATE = "activation", "dequantize", "quantize", "saturate"

# The fused activations that only clamp, by their numbers in the schema. The next number is tanh.
BOUNDS = ((-np.inf, np.inf), (0, np.inf), (-1, 1), (0, 6))


def _spread(parameter: Array, dtype: DType, quantization: Quantization, x: Value) -> Value:
    return along(build.constant(parameter, dtype), quantization.axis, x)


def centred(x: Value, quantization: Quantization) -> Value:
    x = build.cast(x, np.int8) if quantization.as_signed else x
    values = build.cast(x, INT64 if x.dtype == INT64 else INT32)
    return sub(values, _spread(quantization.zero, values.dtype, quantization, x)) if quantization.zero.any() else values


def dequantized(x: Value, quantization: Quantization | None) -> Value:
    if quantization is None:
        return x
    if quantization.block:
        blocks = reshape_axis(x, x.rank - 1, x.shape[-1] // quantization.block, quantization.block)
        y = mul(build.cast(centred(blocks, quantization), FLOAT32), build.constant(quantization.scale))
        return build.reshape(y, x.shape)
    return mul(build.cast(centred(x, quantization), FLOAT32), _spread(quantization.scale, FLOAT32, quantization, x))


@operator(DEQUANTIZE)
def dequantize(call: TfCall, x: Value) -> Value:
    return dequantized(x, call["quantization"])


@operator(QUANTIZE)
def quantize(call: TfCall, x: Value) -> Value:
    quantization = call["quantization"]
    scale, zero = (_spread(y, FLOAT32, quantization, x) for y in (quantization.scale, quantization.zero))
    return build.cast(add(elementwise("round", div(build.cast(x, FLOAT32), scale)), zero), call["dtype"])


@operator(SATURATE)
def saturate(call: TfCall, x: Value) -> Value:
    """A type of 2 or 4 bits is held in a byte."""
    low = 0 if x.dtype.kind == "u" else -(1 << call["bits"] - 1)
    return clamp(x, low, low + (1 << call["bits"]) - 1)


@operator("CAST")
def cast(call: TfCall, x: Value) -> Value:
    """Unlike in TensorFlow, a float saturates, and NaN becomes the largest integer."""
    y = build.cast(x, call["DstT"])
    if dtypes.is_float(x.dtype) and dtypes.is_integer(y.dtype):
        return build.where(build.is_nan(x), int(np.iinfo(y.dtype).max), y)
    return y


def can_fuse(builtin: str, activation: int, inputs: Sequence[TensorDef | None]) -> bool:
    """Only LiteRT's hybrid dense layer applies an activation that is no clamp. Its other kernels skip it."""
    is_hybrid = builtin == "FULLY_CONNECTED" and [bool(x and x.quantization) for x in inputs[:2]] == [False, True]
    return 0 <= activation < len(BOUNDS) + is_hybrid


@operator(ACTIVATE)
def activate(call: TfCall, x: Value) -> Value:
    if (number := call.choice("fused_activation_function", range(len(BOUNDS) + 1))) == len(BOUNDS):
        return elementwise("tanh", x)
    low, high = BOUNDS[number]
    x = build.maximum(x, low) if low > -np.inf else x
    return build.minimum(x, high) if high < np.inf else x


_FORMULAS: Mapping[str, Callable[..., Value]] = {
    "HARD_SWISH": ACTIVATIONS["HardSwish"],
    "L2_NORMALIZATION": lambda x: div(x, build.maximum(build.sqrt(build.reduce("add", mul(x, x), [x.rank - 1])), 1e-6)),
    "PRELU": lambda x, slope: build.where(build.less(x, 0), mul(x, slope), x),
    "RELU_0_TO_1": lambda x: clamp(x, 0, 1),
    "RELU_N1_TO_1": lambda x: clamp(x, -1, 1),
}


@operator(*_FORMULAS)
def formula(call: TfCall, *operands: Value) -> Value:
    return _FORMULAS[call.op](*operands)


@operator("GELU")
def gelu(call: TfCall, x: Value) -> Value:
    return elementwise("gelu_tanh" if call.get("approximate") else "gelu", x)


@operator("FLOOR_DIV")
def floor_div(call: TfCall, a: Value, b: Value) -> Value:
    """LiteRT divides floats in float64, where a quotient does not round up to an integer: 1 // 0.1 is 9."""
    y = floor_division(call, a, b)
    if a.dtype != FLOAT32:
        return y
    exact = elementwise("round", div(sub(a, floor_mod(call.region, a, b)), b))
    return build.where(both(build.equal(exact, sub(y, 1)), build.less(absolute(y), 2.0**22)), exact, y)


@operator("L2_POOL_2D")
def l2_pool(call: TfCall, x: Value) -> Value:
    return build.sqrt(windows.pool(call, mul(x, x)))


def _biased(y: Value, bias: Value | None) -> Value:
    return add(y, along(merged(bias, 0), -1, y)) if bias else y


@operator("CONV_2D")
def conv(call: TfCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    return _biased(windows.convolved(call, x, build.move_axis(w, -1, 1)), bias)


@operator("DEPTHWISE_CONV_2D")
def depthwise_conv(call: TfCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    return _biased(windows.convolved(call, x, build.move_axis(w, -1, 0)), bias)


@operator("CONV_3D")
def conv_3d(call: TfCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    return _biased(windows.conv(call, x, w), bias)


@operator("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def conv_transpose(call: TfCall, shape: Value, w: Value, x: Value, bias: Value | None = None) -> Value:
    return _biased(windows.conv_transpose(call, shape, build.move_axis(w, 0, 2) if w.rank == 4 else w, x), bias)


@operator("FULLY_CONNECTED")
def fully_connected(call: TfCall, x: Value, w: Value, bias: Value | None = None) -> Value:
    expect_rank(w, 2, 2)
    call.choice("weights_format", [0], 0)
    outputs, k = w.shape
    y = _biased(build.matmul(build.reshape(x, (x.type.size // k, k)), build.move_axis(w, 0, 1)), bias)
    return build.reshape(y, (*x.shape[:-1], outputs)) if call.get("keep_num_dims") else y


@operator("CONCATENATION")
def concatenation(call: TfCall, *parts: Value) -> Value:
    parts = tuple(x if x.rank else build.with_rank(x, 1) for x in parts)
    return build.concat(parts, axis_of(call.get("axis", 0), parts[0].rank))


@operator("ARG_MAX", "ARG_MIN")
def arg_extreme(call: TfCall, x: Value, axis_value: Value) -> Value:
    axis = call.axis(axis_value, x.rank)
    found = nan_arg_reduce("max" if call.op == "ARG_MAX" else "min", x, axis, last=False)
    call.region.require(found.type.size, "at_most", x.type.size, "the number of results of a search")
    return build.cast(reshape_axis(found, axis), call["output_type"])


@operator("RESHAPE")
def reshape(call: TfCall, x: Value, shape: Value | None = None) -> Value:
    option = call.get("new_shape", [])
    if shape is None or shape.rank != 1 or (option and shape.dtype != INT32):
        shape = build.constant([] if option == [0] else option, INT64)  # early files write a scalar's shape as [0]
    return reshaped(call.region, x, shape)


@operator("HASHTABLE_SIZE", takes_handles=True)
def table_size(call: TfCall, table: strings.LookupTable) -> Value:
    return build.with_rank(strings.size(call, table), 1)


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(call: TfCall, ids: Value, table: Value) -> Value:
    return build.cast(build.gather(table, [ids]), call["DstT"])


@operator("DYNAMIC_UPDATE_SLICE")
def update_slice(call: TfCall, x: Value, update: Value, starts: Value) -> Value:
    """The starts are moved so that the update fits."""
    starts = build.cast(call.region.conform(starts, [x.rank], "the starts"), INT64)
    places = [
        add(clamp(picked(starts, 0, axis), 0, size - own), build.iota(own, axis, x.rank))
        for axis, (size, own) in enumerate(zip(x.shape, update.shape, strict=True))
    ]
    return build.scatter(x, update, places)
