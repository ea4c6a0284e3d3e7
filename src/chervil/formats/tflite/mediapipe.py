"""MediaPipe's custom operators, as LiteRT's default delegate runs them."""

import struct
from collections.abc import Sequence
from typing import Any

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.common import along, expect_rank, merged, picked, reshape_axis
from chervil.formats.building.reductions import arg_reduce
from chervil.formats.building.windows import split_padding
from chervil.formats.tensorflow.operators import windows
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.formats.tflite.schema import TensorDef
from chervil.ir import build, dims
from chervil.ir.build import clamp
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT32
from chervil.ir.graph import Value

_TRANSPOSED, _POOL, _UNPOOL = NAMES = "Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"
_PADDINGS = {1: "SAME", 2: "VALID"}


def attributes_of(name: str, options: bytes) -> dict[str, Any]:
    """The options are a C struct of int32: the padding, two strides, and for a pool two sizes and an activation."""
    count = 3 if name == _TRANSPOSED else 5
    padding, *sizes, activation = struct.unpack_from(f"<{count + 1}i", options.ljust(24, b"\0"))
    if padding not in _PADDINGS or min(sizes) < 1:
        raise ModelError(f"the options of {name} are damaged: the padding is {padding}, and the sizes are {sizes}")
    found: dict[str, Any] = {"padding": _PADDINGS[padding], "strides": [1, sizes[1], sizes[0], 1]}
    return found if name == _TRANSPOSED else found | {"ksize": [1, sizes[3], sizes[2], 1], "activation": activation}


@operator(_TRANSPOSED)
def conv_transpose(call: TfCall, x: Value, w: Value, bias: Value) -> Value:
    """Several sizes of the result fit one size of the input. The sizes that the file declares tell which is meant."""
    expect_rank(x, 4, 4)
    expect_rank(w, 4, 4)
    tensors: Sequence[TensorDef] = call["tensors"]
    before, after = tensors[0].shape, tensors[-1].shape

    def size(axis: int) -> Dim:
        stride, taps = int(call["strides"][axis]), w.shape[axis]
        minimum = 1 if call["padding"] == "SAME" else dims.evaluate(taps, {})
        extra = stride - 1 if call["padding"] == "SAME" else 0
        if len(before) == len(after) == 4 and before[axis] > 0:
            declared = after[axis] - (before[axis] - 1) * stride - minimum
            extra = declared if 0 <= declared < stride else extra
        return (x.shape[axis] - 1) * stride + minimum + extra

    shape = build.sizes([x.shape[0], size(1), size(2), w.shape[0]])
    y = windows.conv_transpose(call, shape, build.move_axis(w, 0, 2), x)
    return build.add(y, along(bias, -1, y))


def _window(call: TfCall, x: Value) -> tuple[int, int]:
    expect_rank(x, 4, 4)
    call.choice("activation", [0])
    if call["ksize"] != call["strides"]:
        raise UnsupportedError(f"its window {call['ksize'][1:3]} must equal its strides {call['strides'][1:3]}")
    return call["ksize"][1], call["ksize"][2]


@operator(_POOL)
def pool_with_argmax(call: TfCall, x: Value) -> list[Value]:
    """An index counts down the columns of its window, and the first of equal values wins."""
    for axis, taps in zip((2, 1), reversed(_window(call, x))):
        size = x.shape[axis]
        count = dims.ceildiv(size, taps) if call["padding"] == "SAME" else size // taps
        if call["padding"] == "SAME" and (total := count * taps - size) != 0:  # the padding repeats the edge
            places = build.sub(build.iota(count * taps), split_padding(total, True)[0])
            x = build.gather(x, [clamp(places, 0, size - 1)], axis)
        x = reshape_axis(build.slice_axis(x, axis, 0, count * taps), axis, count, taps)
    x = merged(build.transpose(x, (0, 1, 3, 4, 2, 5)), 3, 5)
    indices = build.cast(arg_reduce("max", x, 3, last=False), call["tensors"][-1].dtype)
    return [picked(y, 3, 0) for y in (build.reduce("max", x, [3]), indices)]


@operator(_UNPOOL)
def unpool(call: TfCall, x: Value, indices: Value) -> Value:
    height, width = _window(call, x)
    limits.check_shape(shape := (*x.shape, width, height))
    indices = build.cast(call.region.conform(indices, x.shape, "the indices"), INT32)
    taps = build.iota(width * height)
    chosen = build.gather(taps, [indices])  # an index outside the window fails the run
    spread = build.where(build.equal(reshape_axis(chosen, 4, 1), taps), reshape_axis(x, 4, 1), 0)
    n, rows, columns, channels = x.shape
    y = build.transpose(build.reshape(spread, shape), (0, 1, 5, 2, 4, 3))
    return build.reshape(y, (n, rows * height, columns * width, channels))
