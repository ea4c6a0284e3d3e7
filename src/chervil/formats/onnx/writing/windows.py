"""Convolutions and pools."""

from dataclasses import replace

from chervil.formats.building.common import inverse_transpose
from chervil.formats.onnx.writing.quantized import integer_operands
from chervil.formats.writing import expansions
from chervil.formats.writing.translation import native, shaped
from chervil.ir import build, dims, ops
from chervil.ir.graph import TensorType, Value

_FLOATS = ("float16", "float32")


def convolution(conv: ops.Conv, x: Value, w: Value, *bias: Value) -> Value:
    if expansions.has_dynamic_padding(conv.window):
        return convolution(*expansions.padded_first(conv, x), w, *bias)
    if x.dtype in _FLOATS:
        return _convolved("Conv", conv, conv.infer(x.type, w.type), x, w, *bias)
    if operands := integer_operands(x, w):
        return _convolved("ConvInteger", conv, conv.infer(x.type, w.type), *operands)
    return expansions.conv_by_taps(conv, x, w)


def _convolved(name: str, conv: ops.Conv, result: TensorType, x: Value, w: Value, *others: Value) -> Value:
    if conv.channels_last:
        first = replace(result, shape=(result.shape[0], result.shape[-1], *result.shape[1:-1]))
        y = _convolved(name, replace(conv, channels_last=False), first, build.move_axis(x, -1, 1), w, *others)
        return build.move_axis(y, 1, -1)
    taps = {} if dims.symbols_of(*w.shape[2:]) else {"kernel_shape": w.shape[2:]}
    window = _attributes(conv.window) | {"dilations": conv.window.dilations}
    return native(name, result, x, w, *others, group=conv.groups, **taps, **window)


def pool(op: ops.Pool, x: Value) -> Value:
    if (y := pooled(op, x)) is None:
        return expansions.pool_by_taps(op, x)
    return build.mul(y, dims.product(op.taps)) if op.function == "add" else y


def pooled(op: ops.Pool, x: Value) -> Value | None:
    """By MaxPool or, for a sum, by AveragePool, which gives the mean."""
    window, types = op.window, {"max": (*_FLOATS, "float64", "int8", "uint8"), "add": _FLOATS}
    if x.dtype not in types.get(op.function, ()) or (op.function == "add" and max(window.dilations, default=1) > 1):
        return None
    still = [i for i in range(x.rank) if (op.taps[i], window.strides[i], window.pads[i]) == (1, 1, (0, 0))]
    if len(still) < 2 or not 3 <= x.rank <= 5:
        return None
    if expansions.has_dynamic_padding(window):
        return pooled(*expansions.padded_first(op, x))
    for taps, dilation, pair in zip(op.taps, window.dilations, window.pads):
        if not dims.at_most(dims.maximum(*pair) + 1, taps if dilation == 1 else 1):  # a window may hold only padding
            return None
    moving = [axis for axis in range(x.rank) if axis not in still[:2]]
    order, shape = [*still[:2], *moving], window.positions(x.shape, op.taps)
    strides, dilations = (tuple(steps[i] for i in moving) for steps in (window.strides, window.dilations))
    part = ops.Window(strides, dilations, tuple(window.pads[i] for i in moving))
    own = {"dilations": part.dilations} if op.function == "max" else {"count_include_pad": 1}
    attributes = {"kernel_shape": [op.taps[i] for i in moving], **_attributes(part), **own}
    name = "MaxPool" if op.function == "max" else "AveragePool"
    y = native(name, shaped(x, (shape[i] for i in order)), build.transpose(x, order), **attributes)
    return inverse_transpose(y, order)


def _attributes(window: ops.Window) -> dict[str, object]:
    return {"strides": window.strides, "pads": [pair[side] for side in (0, 1) for pair in window.pads]}
