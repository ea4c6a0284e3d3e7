"""Dequantisation moves toward the outputs: past operators that only move data, and past matmuls."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops, scalars
from chervil.ir.dtypes import FLOAT32, INT32, DType, is_code
from chervil.ir.graph import Value
from chervil.passes.constants import array_of, every_value, is_small, number_in
from chervil.passes.engine import rule
from chervil.passes.patterns import AnyOf, Cast, Conv, MatMul, names

a, b, x = names("a b x")

_MAX_ROUND_TRIP_LENGTH = 12
# The product of two such scales is a normal float32, even when it is multiplied by any int32.
_MIN_SCALE, _MAX_SCALE = 2.0**-60, 2.0**40
_DEQUANTIZING = ("mul", "sub", ops.Cast)  # what the last step of a dequantisation may be


@frozen
class _Dequantized:
    """cast(int32(quantized) - zero, dtype) * scale, where the quantised values are integers of at most 8 bits."""

    quantized: Value
    zero: Value | None
    dtype: DType
    scale: Value | None

    @staticmethod
    def of(value: Value) -> _Dequantized | None:
        whole, zero, scale = value, None, None
        if value.dtype == FLOAT32 and value.op == ops.Elementwise("mul"):
            whole, scale = sorted(value.node.inputs, key=lambda y: isinstance(y.op, ops.Constant))
        if whole.op == ops.Cast(FLOAT32) and whole.node.inputs[0].dtype == INT32:
            whole = whole.node.inputs[0]
        if whole.dtype == INT32 and whole.op == ops.Elementwise("sub"):
            whole, zero = whole.node.inputs
        if whole.op not in (ops.Cast(INT32), ops.Cast(FLOAT32)) or whole.shape != value.shape:
            return None
        (quantized,) = whole.node.inputs
        fixed = scale is None or isinstance(scale.op, ops.Constant)
        return _Dequantized(quantized, zero, value.dtype, scale) if fixed and is_code(quantized.dtype) else None

    @property
    def centred(self) -> Value:
        whole = build.cast(self.quantized, INT32)
        return build.sub(whole, self.zero) if self.zero else whole

    @property
    def value(self) -> Value:
        real = build.cast(self.centred if self.zero else self.quantized, self.dtype)
        return build.mul(real, self.scale) if self.scale else real

    def varies_along(self, *axes: int) -> bool:
        return any(y and y.rank and y.shape[axis] != 1 for y in (self.zero, self.scale) for axis in axes)

    def scales_within(self, low: float, high: float) -> bool:
        scales = array_of(self.scale) if self.scale else np.ones(())
        return bool(np.all((low <= scales) & (scales <= high)))

    def max_centred(self) -> float:
        """The maximum of |quantized - zero|; infinite unless the zero point is within the quantised type's range."""
        low, high = _value_range(build.cast(self.quantized, INT32))
        min_zero, max_zero = _value_range(self.zero) if self.zero else (0, 0)
        return max(high - min_zero, max_zero - low) if low <= min_zero and max_zero <= high else math.inf


def _value_range(whole: Value) -> tuple[float, float]:
    if isinstance(whole.op, ops.Constant):
        values = whole.op.array
    elif isinstance(whole.op, ops.Cast) and is_code(whole.node.inputs[0].dtype):
        values = scalars.widened(every_value(whole.node.inputs[0].dtype))
    else:
        return -math.inf, math.inf
    return int(values.min(initial=0)), int(values.max(initial=0))


@rule(MatMul(a, b) | Conv(a, b))
def multiply_as_integers(root: Value, a: Value, b: Value) -> Value | None:
    """A matmul or convolution of two dequantised tensors is one of their integers, a cast and one scale."""
    if root.dtype != FLOAT32 or not (left := _Dequantized.of(a)) or not (right := _Dequantized.of(b)):
        return None
    if isinstance(root.op, ops.Conv):
        left_k, right_k = tuple(range(a.rank)), tuple(range(1, b.rank))
    else:
        left_k, right_k = (a.rank - 1,), (b.rank - 2,)
    if left.varies_along(*left_k) or right.varies_along(*right_k):
        return None
    if not all(side.scales_within(_MIN_SCALE, _MAX_SCALE) for side in (left, right)):
        return None
    k = dims.product(b.shape[axis] for axis in right_k)
    if not dims.bounds(k)[1] * left.max_centred() * right.max_centred() < 2**31:
        return None
    first, second = (side.scale or build.scalar(1, FLOAT32) for side in (left, right))
    if isinstance(root.op, ops.Conv) and second.rank:
        channels = build.reshape(second, (1, second.type.size, *[1] * (b.rank - 2)))
        second = build.move_axis(channels, 1, -1) if root.op.channels_last else channels
    sums = build.apply(root.op, left.centred, right.centred)
    return build.mul(build.cast(sums, FLOAT32), build.mul(first, second))


@rule(AnyOf(ops.Transpose, ops.Reshape, ops.Slice, ops.Gather, reading=_DEQUANTIZING))
def move_codes(root: Value) -> Value | None:
    """A transpose, reshape, slice or gather of a dequantised tensor is done on its quantised values."""
    source, *indices = root.node.inputs
    if (dq := _Dequantized.of(source)) is None:
        return None
    zero, scale = (y and _moved_parameter(root, y) for y in (dq.zero, dq.scale))
    if (dq.zero and not zero) or (dq.scale and not scale):
        return None
    return _Dequantized(build.apply(root.op, dq.quantized, *indices), zero, root.dtype, scale).value


def _moved_parameter(root: Value, parameter: Value) -> Value | None:
    """A scale or a zero point that lines up with the operand of `root`, lined up with its result."""
    if parameter.type.size == 1:
        return build.reshape(parameter, ())
    if isinstance(root.op, ops.Transpose):
        return build.apply(root.op, parameter)
    varying = [axis for axis, size in enumerate(parameter.shape) if size != 1]
    if len(varying) > 1 or not isinstance(parameter.op, ops.Constant):
        return None
    (axis,), old = varying, root.node.inputs[0].shape
    if isinstance(root.op, ops.Slice):
        return build.slice_axis(parameter, axis, root.op.starts[axis], root.shape[axis], root.op.steps[axis])
    if isinstance(root.op, ops.Reshape) and not dims.symbols_of(*old, *root.shape):
        # The axis must lie within one new axis, along which the parameter then repeats.
        before, after = dims.product(old[:axis]), dims.product(old[axis + 1 :])
        for new, size in enumerate(root.shape):
            outer, inner = dims.product(root.shape[:new]), dims.product(root.shape[new + 1 :])
            if outer and inner and before % outer == 0 and after % inner == 0:
                repeats = (before // outer, old[axis], after // inner)
                spread = build.broadcast(build.reshape(parameter, (1, old[axis], 1)), repeats)
                shape = [size if i == new else 1 for i in range(root.rank)]
                return build.reshape(spread, shape) if is_small(spread.type) else None
    return None


@rule(AnyOf(ops.Pad, reading=_DEQUANTIZING))
def pad_codes(root: Value) -> Value | None:
    """Zeros around a dequantised tensor are zero points around its quantised values."""
    assert isinstance(root.op, ops.Pad)
    source, fill = root.node.inputs
    if number_in(fill) != 0 or (dq := _Dequantized.of(source)) is None or (dq.zero and dq.zero.rank):
        return None
    padded = [axis for axis, pair in enumerate(root.op.pads) if pair != (0, 0)]
    if dq.varies_along(*padded) or dq.max_centred() == math.inf or not dq.scales_within(0, _MAX_SCALE):
        return None
    zero = build.cast(dq.zero or build.scalar(0, INT32), dq.quantized.dtype)
    return replace(dq, quantized=build.apply(root.op, dq.quantized, zero)).value


@rule(AnyOf(ops.Concat, reading=_DEQUANTIZING))
def concatenate_codes(root: Value) -> Value | None:
    """Tensors that are dequantised alike are concatenated while still quantised."""
    assert isinstance(root.op, ops.Concat)
    parts = [dq for part in root.node.inputs if (dq := _Dequantized.of(part))]
    alike = len({(part.quantized.dtype, part.zero, part.scale) for part in parts}) == 1
    if len(parts) < len(root.node.inputs) or not alike or parts[0].varies_along(*range(root.rank)):
        return None
    return replace(parts[0], quantized=build.apply(root.op, *(part.quantized for part in parts))).value


@rule(AnyOf(ops.Pool, reading=_DEQUANTIZING))
def pool_codes(root: Value) -> Value | None:
    """With a positive scale, max and min pooling are done on the quantised values."""
    pool, (source,) = root.op, root.node.inputs
    assert isinstance(pool, ops.Pool)
    if pool.function not in ("max", "min") or (dq := _Dequantized.of(source)) is None:
        return None
    if dq.varies_along(*range(root.rank)) or dq.max_centred() == math.inf or dtypes.is_narrow(dq.quantized.dtype):
        return None
    # A window that holds only padding gives an infinity, which no quantised value does.
    for size, taps, dilation, (before, after) in zip(source.shape, pool.taps, pool.window.dilations, pool.window.pads):
        padding = dims.maximum(before, after) if dims.at_most(1, size) else before + after
        if padding != 0 and (dilation != 1 or not dims.at_most(padding + 1, taps)):
            return None
    positive = dq.scales_within(_MIN_SCALE, _MAX_SCALE)
    return replace(dq, quantized=build.apply(pool, dq.quantized)).value if positive else None


@rule(Cast(x))
def drop_round_trip(root: Value) -> Value | None:
    """Arithmetic with constants that keeps every quantised value, as dequantising and quantising can, does nothing."""
    if not is_code(root.dtype):
        return None
    steps = [root]
    while len(steps) == 1 or steps[-1].dtype != root.dtype:
        node = steps[-1].node
        free = [y for y in node.inputs if not (isinstance(y.op, ops.Constant) and is_small(y.type))]
        if not isinstance(node.op, ops.Elementwise | ops.Cast) or len(free) != 1 or len(steps) > _MAX_ROUND_TRIP_LENGTH:
            return None
        steps += free
    source = steps.pop()
    values = quantized = every_value(root.dtype).reshape(-1, *[1] * root.rank)
    with np.errstate(all="ignore"):
        for step in reversed(steps):
            if isinstance(step.op, ops.Elementwise):
                operands = (array_of(y) if isinstance(y.op, ops.Constant) else values for y in step.node.inputs)
                values = scalars.elementwise(step.op.function, *operands).astype(step.dtype)
            else:
                values = scalars.cast(values, step.dtype)
    return source if source.type == root.type and np.all(values == quantized) else None


RULES = (multiply_as_integers, move_codes, pad_codes, concatenate_codes, pool_codes, drop_round_trip)
