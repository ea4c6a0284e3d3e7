"""Constants, sizes, and operators that only move elements."""

import math
from collections.abc import Callable, Sequence

from chervil.errors import UnsupportedError
from chervil.formats.building.common import flipped, merged, pad_or_crop, reshape_axis
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Value
from chervil.ir.ops import expect


@operator("constant", "chlo.constant")
def constant(call: HloCall) -> Value:
    array = call["value"]
    if array.size and not any(array.strides):
        return build.broadcast(build.constant(array.flat[0], array.dtype), array.shape)
    return build.constant(array)


@operator("chlo.constant_like", pointwise=True)
def constant_like(call: HloCall, x: Value) -> Value:
    return build.broadcast(build.constant(call["value"], call.dtype), x.shape)


@operator(
    *("optimization_barrier", "mhlo.copy", "tensor.cast", "sdy.sharding_constraint", "sdy.reshard"),
    *("@Sharding", "@LayoutConstraint", "@annotate_device_placement", "@xla.sdy.FuncResultSharding"),
)
def identity(call: HloCall, *operands: Value) -> Sequence[Value]:
    return operands


def _result_shape(call: HloCall, shape: Value | None, bounded: Callable[[int], Dim] | None = None) -> list[Dim]:
    """Without an operand for it, the type says it, but for an axis of bounded size that the operand decides."""
    if shape is not None:
        return call.region.sizes(shape, "the shape")
    declared = call.operation.results[0].shape
    if declared is None or declared.count(None) > bool(bounded):
        raise UnsupportedError("neither its type nor its operands tell the shape of its result")
    return [bounded(axis) if bounded and size is None else size or 0 for axis, size in enumerate(declared)]


@operator("iota", "dynamic_iota")
def iota(call: HloCall, shape: Value | None = None) -> Value:
    sizes, axis = _result_shape(call, shape), call["iota_dimension"]
    return build.broadcast(build.cast(build.iota(sizes[axis], axis, len(sizes)), call.dtype), sizes)


@operator("reshape", "dynamic_reshape")
def reshape(call: HloCall, x: Value, shape: Value | None = None) -> Value:
    others = math.prod(size for size in call.operation.results[0].shape or () if size is not None)
    return build.reshape(x, _result_shape(call, shape, lambda _: x.type.size // others))


def place_axes(x: Value, axes: Sequence[int], rank: int) -> Value:
    """With its axes at these places among new ones of size 1."""
    sizes = dict(zip(axes, x.shape, strict=True))
    x = build.transpose(x, sorted(range(x.rank), key=axes.__getitem__))
    return build.reshape(x, [sizes.get(axis, 1) for axis in range(rank)])


@operator("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(call: HloCall, x: Value, shape: Value | None = None) -> Value:
    axes = call["broadcast_dimensions"]
    sizes = _result_shape(call, shape, lambda axis: x.shape[axes.index(axis)])
    return build.broadcast(place_axes(x, axes, len(sizes)), sizes)


@operator("broadcast")
def broadcast(call: HloCall, x: Value) -> Value:
    return build.broadcast(x, (*call["broadcast_sizes"], *x.shape))


@operator("transpose")
def transpose(call: HloCall, x: Value) -> Value:
    return build.transpose(x, call["permutation"])


@operator("reverse")
def reverse(call: HloCall, x: Value) -> Value:
    return flipped(x, *call["dimensions"])


@operator("concatenate")
def concatenate(call: HloCall, *parts: Value) -> Value:
    return build.concat(parts, call["dimension"])


@operator("slice", "real_dynamic_slice")
def slice_(call: HloCall, x: Value, *bounds: Value) -> Value:
    if bounds:
        starts, limits = (call.region.sizes(bound, "the bounds of a slice") for bound in bounds[:2])
        strides = call.region.ints(bounds[2], "the strides")
    else:
        starts, limits, strides = call["start_indices"], call["limit_indices"], call["strides"]
    expect(min(strides, default=1) > 0, "the strides must be positive")
    shape = tuple(dims.ceildiv(limit - start, stride) for start, limit, stride in zip(starts, limits, strides))
    if shape == x.shape and not any(start != 0 for start in starts):
        return x
    return build.apply(ops.Slice(tuple(starts), tuple(strides), shape), x)


def dilated(x: Value, factors: Sequence[Dim], fill: build.Operand = 0) -> Value:
    """With `factor - 1` copies of the fill between neighbours along each axis."""
    for axis, factor in enumerate(factors):
        if factor != 1:
            size, spread = x.shape[axis], reshape_axis(x, axis, x.shape[axis], 1)
            spread = build.pad(spread, [(0, (factor - 1) * (i == axis + 1)) for i in range(spread.rank)], fill)
            x = build.slice_axis(merged(spread, axis, axis + 2), axis, 0, dims.maximum((size - 1) * factor + 1, 0))
    return x


@operator("pad", "dynamic_pad")
def pad(call: HloCall, x: Value, fill: Value, *amounts: Value) -> Value:
    if amounts:
        low, high, interior = (call.region.sizes(each, "the padding", signed=True) for each in amounts)
    else:
        low, high, interior = call["edge_padding_low"], call["edge_padding_high"], call["interior_padding"]
    return pad_or_crop(dilated(x, [gap + 1 for gap in interior], fill), list(zip(low, high)), fill)


@operator("get_dimension_size")
def get_dimension_size(call: HloCall, x: Value) -> Value:
    return build.cast(build.sizes([x.shape[call["dimension"]]], ()), call.dtype)


@operator("set_dimension_size")
def set_dimension_size(call: HloCall, x: Value, size: Value) -> Value:
    """XLA leaves open what an axis that grows back holds. Here it is zeros."""
    axis, count = call["dimension"], call.region.size(size, "the size")
    return pad_or_crop(x, [(0, count - own if i == axis else 0) for i, own in enumerate(x.shape)])
