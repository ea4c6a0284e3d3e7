"""Each operator of the graph in StableHLO. One with a size that is a symbol takes the dynamic form."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.stablehlo.writing import elements, flow, syntax
from chervil.formats.stablehlo.writing.elements import broadcast_to
from chervil.formats.stablehlo.writing.syntax import integers, listed
from chervil.formats.writing import expansions
from chervil.formats.writing.functions import array_of
from chervil.formats.writing.translation import Body, Native, Scope, native, shaped
from chervil.ir import build, control, dtypes, ops
from chervil.ir.composites import Composite
from chervil.ir.dims import Dim, symbols_of
from chervil.ir.graph import Node, TensorType, Value
from chervil.ir.host import Host

_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"  # or a GPU rounds float32 operands


def is_expressible(node: Node) -> bool:
    """Of a call of a host function."""
    assert isinstance(node.op, Host)
    if node.op.function == "bit_cast":
        types = node.inputs[0].dtype, node.output.dtype
        return dtypes.BOOL not in types and types[0].itemsize == types[1].itemsize
    return node.op.function == "top_k"


def translate(scope: Scope, node: Node) -> Value | Sequence[Value]:
    match node.op:
        case control.If() as branch:
            return flow.branch(scope, node, branch)
        case control.Loop() as loop:
            return flow.loop(scope, node, loop)
        case Host("top_k"):
            return _top_k(node.inputs[0], node.types[0], json.loads(node.op.attributes)["largest"])
        case Host("bit_cast") if is_expressible(node):
            return native("bitcast_convert", node.types[0], node.inputs[0])
        case Host(function):
            raise UnsupportedError(f"the host function {function}")
    result, (x, *others) = node.output.type, node.inputs or (node.output,)
    syntax.element_type(result.dtype)
    if 0 in result.shape:
        return _zeros(result)
    match node.op:
        case ops.Elementwise(function):
            return elements.elementwise(scope.graph, node, function)
        case ops.Cast(dtype):
            return elements.cast(x, dtype)
        case ops.Bitcast():
            return native("bitcast_convert", result, x)
        case ops.Iota(length) if symbols_of(length):
            return native("dynamic_iota", result, build.sizes([length]), iota_dimension="0 : i64")
        case ops.Iota():
            return native("iota", result, iota_dimension="0 : i64")
        case ops.Reshape(shape) if symbols_of(*shape, *x.shape):
            return native("dynamic_reshape", result, x, build.sizes(shape))
        case ops.Reshape():
            return native("reshape", result, x)
        case ops.Transpose(perm):
            return native("transpose", result, x, permutation=integers(perm))
        case ops.Broadcast(shape):
            return broadcast_to(x, shape)
        case ops.Slice() as cut:
            return _slice(cut, x)
        case ops.Pad(pads):
            return _pad(result, x, others[0], pads)
        case ops.Concat(axis):
            return native("concatenate", result, *node.inputs, dimension=f"{axis} : i64")
        case ops.Gather(axis):
            return _gather(result, x, others, axis)
        case ops.Scatter(combine):
            return _scatter(combine, x, others[0] if combine else expansions.last_wins_updates(node), others[1:])
        case ops.MatMul():
            return _matmul(result, x, others[0])
        case ops.Pool() as pool if expansions.has_dynamic_padding(pool.window):
            return build.apply(*expansions.padded_first(pool, x))
        case ops.Conv() as conv:
            return _conv(result, conv, x, others[0])
        case ops.Reduce() | ops.Cumulative() | ops.Pool() if dtypes.compute_type(x.dtype) != x.dtype:
            return expansions.computed_as(node, dtypes.FLOAT32)
        case ops.Reduce(function, axes):
            kept = shaped(x, (size for axis, size in enumerate(x.shape) if axis not in axes))
            return _reducing("reduce", kept, function, x, {"dimensions": integers(axes)})
        case ops.Cumulative(function, axis):
            return _cumulative(function, x, axis)
        case ops.Pool(function, taps, window):
            attributes = {"window_dimensions": integers(taps), "window_dilations": integers(window.dilations)}
            return _reducing("reduce_window", result, function, x, attributes | _window(window))
        case Composite() as composite:
            return composite.decompose(*node.inputs)
    raise UnsupportedError(f"the operator {node.op.label}")


def _zeros(result: TensorType) -> Value:
    return broadcast_to(build.constant(np.zeros((), result.dtype)), result.shape)


def _slice(cut: ops.Slice, x: Value) -> Value:
    result, (starts, limits, strides) = shaped(x, cut.shape), expansions.forward_bounds(cut, x.shape)
    if not symbols_of(*starts, *limits, *x.shape):
        bounds = {"start_indices": integers(starts), "limit_indices": integers(limits)}
        y = native("slice", result, x, **bounds, strides=integers(strides))
    elif not symbols_of(*cut.shape) and set(strides) == {1}:
        y = native("dynamic_slice", result, x, *(build.sizes([n], ()) for n in starts), slice_sizes=integers(cut.shape))
    else:
        y = native("real_dynamic_slice", result, x, build.sizes(starts), build.sizes(limits), build.sizes(strides))
    backward = [axis for axis, step in enumerate(cut.steps) if step < 0]
    return native("reverse", result, y, dimensions=integers(backward)) if backward else y


def _pad(result: TensorType, x: Value, fill: Value, pads: ops.Pads) -> Value:
    amounts: list[list[Dim]] = [[before for before, _ in pads], [after for _, after in pads], [0] * len(pads)]
    if symbols_of(*amounts[0], *amounts[1]):
        return native("dynamic_pad", result, x, fill, *map(build.sizes, amounts))
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    return native("pad", result, x, fill, **dict(zip(names, map(integers, amounts))))


def _gather(result: TensorType, x: Value, indices: Sequence[Value], axis: int) -> Value:
    indexed = range(axis, axis + len(indices))
    if any(x.shape[i] == 0 for i in indexed):  # no index is in range
        return _zeros(result)
    places = expansions.stacked_indices(indices, x.shape[axis:])
    offsets = [*range(axis), *range(axis + places.rank - 1, result.rank)]
    numbers = (
        f"#stablehlo.gather<offset_dims = {listed(offsets)}, collapsed_slice_dims = {listed(indexed)}, "
        f"start_index_map = {listed(indexed)}, index_vector_dim = {places.rank - 1}>"
    )
    sizes = [1 if i in indexed else size for i, size in enumerate(x.shape)]
    if symbols_of(*sizes):
        return native("dynamic_gather", result, x, places, build.sizes(sizes), dimension_numbers=numbers)
    return native("gather", result, x, places, dimension_numbers=numbers, slice_sizes=integers(sizes))


def _scatter(function: str | None, x: Value, updates: Value, indices: Sequence[Value]) -> Value:
    if 0 in updates.shape:
        return x
    places, indexed = expansions.stacked_indices(indices, x.shape), listed(range(len(indices)))
    numbers = (
        f"#stablehlo.scatter<update_window_dims = {listed(range(places.rank - 1, updates.rank))}, "
        f"inserted_window_dims = {indexed}, scatter_dims_to_operand_dims = {indexed}, "
        f"index_vector_dim = {places.rank - 1}>"
    )
    body = _combining(x, lambda old, new: build.elementwise(function, old, new) if function else new)
    updates = build.reshape(updates, places.shape[:-1] + x.shape[len(indices) :])
    return build.apply(Native("scatter", (x.type,), {"scatter_dimension_numbers": numbers}, body), x, places, updates)


def _combining(x: Value, combine: Callable[[Value, Value], Value]) -> dict[str, Body]:
    a, b = (build.parameter(name, x.dtype, ()) for name in "ab")
    return {"body": Body((a, b), lambda scope: [combine(a, b)])}


def _reducing(name: str, result: TensorType, function: str, x: Value, attributes: Mapping[str, Any]) -> Value:
    body = _combining(x, lambda a, b: build.elementwise(function, a, b))
    return build.apply(Native(name, (result,), attributes, body), x, expansions.identity(function, x.dtype))


def _cumulative(function: ops.Reduction, x: Value, axis: int) -> Value:
    if not isinstance(length := x.shape[axis], int):
        return expansions.cumulative_by_doubling(function, x, axis)
    taps = tuple(length if i == axis else 1 for i in range(x.rank))
    window = ops.Window((1,) * x.rank, (1,) * x.rank, tuple((count - 1, 0) for count in taps))
    return build.apply(ops.Pool(function, taps, window), x)


def _window(window: ops.Window) -> dict[str, str]:
    pads = np.array(window.pads, np.int64).reshape(-1, 2)
    return {"window_strides": integers(window.strides), "padding": syntax.dense(pads)}


def _before_upcast(x: Value) -> Value:
    return x.node.inputs[0] if x.op == ops.Cast(dtypes.FLOAT32, implicit=True) else x


def _matmul(result: TensorType, a: Value, b: Value) -> Value:
    if (left := _before_upcast(a)).dtype == (right := _before_upcast(b)).dtype:
        a, b = left, right  # a GPU's tensor cores take 16-bit operands, and sum in float32
    batch = range(result.rank - 2 if b.rank > 2 else 0)
    if batch:
        a, b = (broadcast_to(build.with_rank(x, result.rank), result.shape[:-2] + x.shape[-2:]) for x in (a, b))
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {listed(batch)}, rhs_batching_dimensions = {listed(batch)}, "
        f"lhs_contracting_dimensions = [{a.rank - 1}], rhs_contracting_dimensions = [{b.rank - 2}]>"
    )
    return native("dot_general", result, a, b, dot_dimension_numbers=numbers, precision_config=_PRECISION)


def _conv(result: TensorType, conv: ops.Conv, x: Value, w: Value) -> Value:
    if 0 in x.shape or 0 in w.shape:
        return _zeros(result)
    if expansions.has_dynamic_padding(conv.window):
        conv, x = expansions.padded_first(conv, x)
    space = range(x.rank - 2)
    image, kernel = listed(["b", *space, "f"] if conv.channels_last else ["b", "f", *space]), listed(["o", "i", *space])
    if conv.channels_last and (array := array_of(_before_upcast(w))) is not None:  # the order for such images
        w = build.cast(build.constant(array.transpose(*range(2, x.rank), 1, 0)), w.dtype)
        kernel = listed([*space, "i", "o"])
    attributes = {
        **_window(conv.window),
        "rhs_dilation": integers(conv.window.dilations),
        "dimension_numbers": f"#stablehlo.conv<{image}x{kernel}->{image}>",
        "feature_group_count": f"{conv.groups} : i64",
        "batch_group_count": "1 : i64",
    }
    return native("convolution", result, x, w, **attributes, precision_config=_PRECISION)


def _top_k(x: Value, result: TensorType, largest: bool) -> Value:
    x = build.cast(x, dtypes.compute_type(x.dtype))
    places = build.broadcast(build.iota(x.shape[-1]), x.shape)
    parameters = [build.parameter("", y.dtype, ()) for y in (x, x, places, places)]
    low, high = parameters[1::-1] if largest else parameters[:2]
    only_high_is_nan = build.elementwise("and", build.equal(low, low), build.is_nan(high))
    body = Body(parameters, lambda scope: [build.elementwise("or", build.less(low, high), only_high_is_nan)])
    sort = Native("sort", (x.type, places.type), {"dimension": f"{x.rank - 1} : i64", "is_stable": "true"}, {"": body})
    return build.slice_axis(Node(sort, (x, places)).outputs[1], x.rank - 1, 0, result.shape[-1])
