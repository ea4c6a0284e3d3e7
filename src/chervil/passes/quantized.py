"""Dequantisation moves toward the outputs: past operators that only move data, and past products."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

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


@dataclass(frozen=True)
class _Decoded:
    """cast(int32(codes) - zero, dtype) * scale, where the codes are integers of at most 8 bits."""

    codes: Value
    zero: Value | None
    dtype: DType
    scale: Value | None

    @staticmethod
    def of(value: Value) -> _Decoded | None:
        whole, zero, scale = value, None, None
        if value.dtype == FLOAT32 and value.op == ops.Elementwise("mul"):
            whole, scale = sorted(value.node.inputs, key=lambda y: isinstance(y.op, ops.Constant))
        if whole.op == ops.Cast(FLOAT32) and whole.node.inputs[0].dtype == INT32:
            whole = whole.node.inputs[0]
        if whole.dtype == INT32 and whole.op == ops.Elementwise("sub"):
            whole, zero = whole.node.inputs
        if whole.op not in (ops.Cast(INT32), ops.Cast(FLOAT32)) or whole.shape != value.shape:
            return None
        (codes,) = whole.node.inputs
        fixed = scale is None or isinstance(scale.op, ops.Constant)
        return _Decoded(codes, zero, value.dtype, scale) if fixed and is_code(codes.dtype) else None

    @property
    def centred(self) -> Value:
        whole = build.cast(self.codes, INT32)
        return build.sub(whole, self.zero) if self.zero else whole

    @property
    def value(self) -> Value:
        real = build.cast(self.centred if self.zero else self.codes, self.dtype)
        return build.mul(real, self.scale) if self.scale else real

    def varies_along(self, *axes: int) -> bool:
        return any(y and y.rank and y.shape[axis] != 1 for y in (self.zero, self.scale) for axis in axes)

    def scales_within(self, low: float, high: float) -> bool:
        scales = array_of(self.scale) if self.scale else np.ones(())
        return bool(np.all((low <= scales) & (scales <= high)))

    def reach(self) -> float:
        """The largest size of a centred code; infinite unless the zero point is itself like a code."""
        low, high = _span(build.cast(self.codes, INT32))
        least, most = _span(self.zero) if self.zero else (0, 0)
        return max(high - least, most - low) if low <= least and most <= high else math.inf


def _span(whole: Value) -> tuple[float, float]:
    if isinstance(whole.op, ops.Constant):
        values = whole.op.array
    elif isinstance(whole.op, ops.Cast) and is_code(whole.node.inputs[0].dtype):
        values = scalars.widened(every_value(whole.node.inputs[0].dtype))
    else:
        return -math.inf, math.inf
    return int(values.min(initial=0)), int(values.max(initial=0))


@rule(MatMul(a, b) | Conv(a, b))
def multiply_as_integers(root: Value, a: Value, b: Value) -> Value | None:
    """A product of two dequantised tensors is an int32 product of their codes, a cast and one scale."""
    if root.dtype != FLOAT32 or not (left := _Decoded.of(a)) or not (right := _Decoded.of(b)):
        return None
    if isinstance(root.op, ops.Conv):
        left_depth, right_depth = tuple(range(a.rank)), tuple(range(1, b.rank))
    else:
        left_depth, right_depth = (a.rank - 1,), (b.rank - 2,)
    if left.varies_along(*left_depth) or right.varies_along(*right_depth):
        return None
    if not all(side.scales_within(_MIN_SCALE, _MAX_SCALE) for side in (left, right)):
        return None
    depth = dims.product(b.shape[axis] for axis in right_depth)
    if not dims.bounds(depth)[1] * left.reach() * right.reach() < 2**31:
        return None
    first, second = (side.scale or build.scalar(1, FLOAT32) for side in (left, right))
    if isinstance(root.op, ops.Conv) and second.rank:
        channels = build.reshape(second, (1, second.type.size, *[1] * (b.rank - 2)))
        second = build.move_axis(channels, 1, -1) if root.op.channels_last else channels
    sums = build.apply(root.op, left.centred, right.centred)
    return build.mul(build.cast(sums, FLOAT32), build.mul(first, second))


@rule(AnyOf(ops.Transpose, ops.Reshape, ops.Slice, ops.Gather))
def move_codes(root: Value) -> Value | None:
    """A transpose, reshape, slice or gather of a dequantised tensor is done on the codes."""
    source, *indices = root.node.inputs
    if (decoded := _Decoded.of(source)) is None:
        return None
    zero, scale = (y and _moved_parameter(root, y) for y in (decoded.zero, decoded.scale))
    if (decoded.zero and not zero) or (decoded.scale and not scale):
        return None
    return _Decoded(build.apply(root.op, decoded.codes, *indices), zero, root.dtype, scale).value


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


@rule(AnyOf(ops.Pad))
def pad_codes(root: Value) -> Value | None:
    """Zeros around a dequantised tensor are zero points around its codes."""
    assert isinstance(root.op, ops.Pad)
    source, fill = root.node.inputs
    if number_in(fill) != 0 or (decoded := _Decoded.of(source)) is None or (decoded.zero and decoded.zero.rank):
        return None
    padded = [axis for axis, pair in enumerate(root.op.pads) if pair != (0, 0)]
    if decoded.varies_along(*padded) or decoded.reach() == math.inf or not decoded.scales_within(0, _MAX_SCALE):
        return None
    zero = build.cast(decoded.zero or build.scalar(0, INT32), decoded.codes.dtype)
    return replace(decoded, codes=build.apply(root.op, decoded.codes, zero)).value


@rule(AnyOf(ops.Concat))
def concatenate_codes(root: Value) -> Value | None:
    """Tensors that are dequantised alike are concatenated as codes."""
    assert isinstance(root.op, ops.Concat)
    parts = [decoded for part in root.node.inputs if (decoded := _Decoded.of(part))]
    alike = len({(part.codes.dtype, part.zero, part.scale) for part in parts}) == 1
    if len(parts) < len(root.node.inputs) or not alike or parts[0].varies_along(*range(root.rank)):
        return None
    return replace(parts[0], codes=build.apply(root.op, *(part.codes for part in parts))).value


@rule(AnyOf(ops.Pool))
def pool_codes(root: Value) -> Value | None:
    """With a positive scale, a window's largest or least value is that of its largest or least code."""
    pool, (source,) = root.op, root.node.inputs
    assert isinstance(pool, ops.Pool)
    if pool.function not in ("max", "min") or (decoded := _Decoded.of(source)) is None:
        return None
    if decoded.varies_along(*range(root.rank)) or decoded.reach() == math.inf or dtypes.is_narrow(decoded.codes.dtype):
        return None
    # A window that holds only padding gives an infinity, which no code does.
    for size, taps, dilation, (before, after) in zip(source.shape, pool.taps, pool.window.dilations, pool.window.pads):
        most = dims.maximum(before, after) if dims.at_most(1, size) else before + after
        if most != 0 and (dilation != 1 or not dims.at_most(most + 1, taps)):
            return None
    positive = decoded.scales_within(_MIN_SCALE, _MAX_SCALE)
    return replace(decoded, codes=build.apply(pool, decoded.codes)).value if positive else None


@rule(Cast(x))
def drop_round_trip(root: Value) -> Value | None:
    """Arithmetic with constants that gives every code back, as dequantising and quantising can, does nothing."""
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
    values = codes = every_value(root.dtype).reshape(-1, *[1] * root.rank)
    with np.errstate(all="ignore"):
        for step in reversed(steps):
            if isinstance(step.op, ops.Elementwise):
                operands = (array_of(y) if isinstance(y.op, ops.Constant) else values for y in step.node.inputs)
                values = scalars.elementwise(step.op.function, *operands).astype(step.dtype)
            else:
                values = scalars.cast(values, step.dtype)
    return source if source.type == root.type and np.all(values == codes) else None


RULES = (multiply_as_integers, move_codes, pad_codes, concatenate_codes, pool_codes, drop_round_trip)
