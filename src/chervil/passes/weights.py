"""Constant arithmetic after a convolution or a matmul, such as batch normalisation, joins the weights."""

import numpy as np

from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from chervil.ir.graph import Value
from chervil.passes.constants import array_of, max_abs, number_in
from chervil.passes.engine import rule
from chervil.passes.patterns import Cast, Const, Conv, MatMul, Once, Reshape, Transpose, names

x, w, linear, affine, bias, c = names("x w linear affine bias c")
sums, scale, split, perm = names("sums scale split perm")

_linear = Once(linear @ (Conv(x, Const(w)) | MatMul(x, Const(w))))
_own_weights = Once(linear @ (Conv(x, Once(Const(w))) | MatMul(x, Once(Const(w)))))

_MAX_MAGNITUDE = 2.0**40


@rule(_own_weights * Const(c))
def scale_weights(linear: Value, x: Value, w: Value, c: Value) -> Value | None:
    """A factor for each output channel scales the weights."""
    if not _per_channel(linear, c):
        return None
    shape = (c.type.size, *[1] * (w.rank - 1)) if isinstance(linear.op, ops.Conv) else (c.type.size,)
    return build.apply(linear.op, x, build.mul(w, build.reshape(c, shape)))


@rule(Once(_own_weights + Const(bias)) * Const(c))
def scale_before_bias(linear: Value, bias: Value, c: Value) -> Value | None:
    """(y + bias) * c is y * c + bias * c."""
    return build.add(build.mul(linear, c), build.mul(bias, c)) if _per_channel(linear, bias, c) else None


@rule(Once(_linear + Const(bias)) + Const(c))
def merge_biases(linear: Value, bias: Value, c: Value) -> Value | None:
    """(y + bias) + c is y + (bias + c)."""
    return build.add(linear, build.add(bias, c)) if _per_channel(linear, bias, c) else None


@rule(affine @ (_linear | Once(_linear + Const(bias))) - Const(c))
def subtract_as_bias(linear: Value, affine: Value, c: Value) -> Value | None:
    """y - c is y + -c, which is a bias."""
    return build.add(affine, build.elementwise("neg", c)) if _per_channel(linear, c) else None


@rule(affine @ (_own_weights | Once(_own_weights + Const(bias))) / Const(c))
def divide_as_scale(linear: Value, affine: Value, c: Value, bias: Value | None = None) -> Value | None:
    """y / c is y * (1 / c), where that then scales the weights."""
    if not _per_channel(linear, c, bias or c) or np.any(np.abs(array_of(c)) <= 1 / _MAX_MAGNITUDE):
        return None
    return build.mul(affine, build.div(1, c))


_rescaled = Once(sums @ Cast(linear @ (Conv(x, w) | MatMul(x, w))) * Const(scale))
_dequantized = _rescaled | Once(_rescaled + Const(bias))


@rule(_dequantized * Const(c) | _dequantized / Const(c))
def merge_scales(
    root: Value, linear: Value, sums: Value, scale: Value, c: Value, bias: Value | None = None
) -> Value | None:
    """A factor or divisor after the scale and the bias of an integer matmul joins them."""
    if linear.dtype != INT32 or not _per_channel(linear, scale, c, bias or c):
        return None
    if root.op.label == "div" and np.any(np.abs(array_of(c)) <= 1 / _MAX_MAGNITUDE):
        return None
    result = build.mul(sums, build.elementwise(root.op.label, scale, c))
    return build.add(result, build.elementwise(root.op.label, bias, c)) if bias else result


@rule(Transpose(Once(split @ Reshape(_own_weights | Once(_own_weights + Const(bias)))), perm))
def shuffle_weights(
    linear: Value, x: Value, w: Value, split: Value, perm: tuple[int, ...], bias: Value | None = None
) -> Value | None:
    """Where a transpose reorders the parts of a convolution's last axis, its weights are reordered instead."""
    conv = linear.op
    if not isinstance(conv, ops.Conv) or not conv.channels_last or conv.groups != 1:
        return None
    first = next((i for i in range(split.rank) if dims.product(split.shape[i:]) == linear.shape[-1]), split.rank)
    parts, order = split.shape[first:], [axis - first for axis in perm if axis >= first]
    if order == sorted(order) or dims.symbols_of(*parts) or (bias and bias.shape[:-1] != (1,) * (bias.rank - 1)):
        return None

    def shuffled(y: Value) -> Value:
        rows = build.reshape(y, (*parts, y.type.size // linear.shape[-1]))
        return build.reshape(build.transpose(rows, (*order, len(order))), y.shape)

    result = build.apply(conv, x, shuffled(w))
    if bias:
        result = build.add(result, bias if bias.type.size == 1 else shuffled(bias))
    result = build.reshape(result, (*split.shape[:first], *(parts[axis] for axis in order)))
    return build.transpose(result, [axis if axis < first else first + order.index(axis - first) for axis in perm])


def _per_channel(linear: Value, *constants: Value) -> bool:
    """Whether each constant is moderate and varies only by output channel. Narrow types would lose too much."""
    first = isinstance(linear.op, ops.Conv) and not linear.op.channels_last
    channel = 1 if first else linear.rank - 1
    return constants[0].dtype in (FLOAT32, FLOAT64) and all(
        all(size == 1 or (axis == channel and size == linear.shape[axis]) for axis, size in enumerate(each.shape))
        and np.all(np.abs(array_of(each)) < _MAX_MAGNITUDE)
        for each in constants
    )


@rule(MatMul(x, Const(w)))
def look_up_one_hot(root: Value, x: Value, w: Value) -> Value | None:
    """A one-hot vector times finite weights is one of their rows, or zeros."""
    while isinstance(x.op, ops.Cast) or (
        x.op == ops.Elementwise("where") and list(map(number_in, x.node.inputs[1:])) == [1, 0]
    ):
        x = x.node.inputs[0]
    if x.op != ops.Elementwise("eq") or w.type.size != dims.product(w.shape[-2:]) or x.shape[:-1] != root.shape[:-1]:
        return None
    rows, columns = array_of(w).shape[-2:]
    index, positions = sorted(x.node.inputs, key=lambda y: y.shape[-1:] == x.shape[-1:])
    if index.shape != (*x.shape[:-1], 1) or not dtypes.is_integer(index.dtype) or not _is_arange(positions, rows):
        return None
    if not np.isfinite(max_abs(array_of(w))):
        return None
    row = build.clamp(index := build.cast(index, INT64), 0, rows - 1)
    found = build.gather(build.reshape(w, (rows, columns)), [build.reshape(row, root.shape[:-1])])
    return build.where(build.equal(row, index), found, 0)


def _is_arange(x: Value, length: int) -> bool:
    """Whether it is 0, 1, ... along its last axis, and has no other."""
    if x.shape[-1:] != (length,) or x.type.size != length or length < 2:
        return False
    source = x.node.inputs[0] if isinstance(x.op, ops.Reshape) else x
    return isinstance(source.op, ops.Iota) or (
        isinstance(x.op, ops.Constant) and np.array_equal(x.op.array.ravel(), np.arange(length))
    )


RULES = (
    look_up_one_hot,
    scale_weights,
    scale_before_bias,
    merge_biases,
    subtract_as_bias,
    divide_as_scale,
    merge_scales,
    shuffle_weights,
)
