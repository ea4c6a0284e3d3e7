"""Constant arithmetic after a convolution or a matrix product, such as batch normalisation, joins the weights."""

import numpy as np

from chervil.ir import build, ops
from chervil.ir.dtypes import FLOAT32, FLOAT64
from chervil.ir.graph import Value
from chervil.passes.constants import array_of
from chervil.passes.engine import rule
from chervil.passes.patterns import Const, Conv, MatMul, Once, names

x, w, linear, affine, bias, c = names("x w linear affine bias c")

_linear = Once(linear @ (Conv(x, Const(w)) | MatMul(x, Const(w))))
_own_weights = Once(linear @ (Conv(x, Once(Const(w))) | MatMul(x, Once(Const(w)))))

_LARGEST = 2.0**40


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
    if not _per_channel(linear, c, bias or c) or np.any(np.abs(array_of(c)) <= 1 / _LARGEST):
        return None
    return build.mul(affine, build.div(1, c))


def _per_channel(linear: Value, *constants: Value) -> bool:
    """Whether each constant is moderate and varies only by output channel. Narrow types would lose too much."""
    first = isinstance(linear.op, ops.Conv) and not linear.op.channels_last
    channel = 1 if first else linear.rank - 1
    return linear.dtype in (FLOAT32, FLOAT64) and all(
        all(size == 1 or (axis == channel and size == linear.shape[axis]) for axis, size in enumerate(each.shape))
        and np.all(np.abs(array_of(each)) < _LARGEST)
        for each in constants
    )


RULES = (scale_weights, scale_before_bias, merge_biases, subtract_as_bias, divide_as_scale)
