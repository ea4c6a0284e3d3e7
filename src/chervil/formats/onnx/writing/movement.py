"""Operators that only move elements."""

from collections.abc import Sequence

import numpy as np

from chervil.formats.writing import expansions
from chervil.formats.writing.translation import native, shaped
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.graph import Node, TensorType, Value

_BEFORE_FIRST = int(np.iinfo(np.int64).min)


def reshape(x: Value, shape: Shape) -> Value:
    """With a constant target where one serves: a consumer then knows the shapes without running anything."""
    if 0 not in shape:
        copying = [0 if not isinstance(n, int) and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
        if sum(not isinstance(size, int) for size in shape) == 1:
            copying = [size if isinstance(size, int) else -1 for size in shape]
        if not dims.symbols_of(*copying):
            return native("Reshape", shaped(x, shape), x, build.sizes(copying))
    return reshape_literally(x, shape)


def reshape_literally(x: Value, shape: Shape) -> Value:
    return native("Reshape", shaped(x, shape), x, build.sizes(shape), allowzero=1)


def broadcast(x: Value, shape: Shape) -> Value:
    return native("Expand", shaped(x, shape), x, build.sizes([1 if a == b else b for a, b in zip(x.shape, shape)]))


def sliced(cut: ops.Slice, x: Value) -> Value:
    starts, limits, strides = expansions.forward_bounds(cut, x.shape)
    axes = [i for i in range(x.rank) if (cut.shape[i], strides[i]) != (x.shape[i], 1)]
    if axes:
        bounds: list[Sequence[Dim]] = [starts, limits, range(x.rank), strides]
        x = native("Slice", shaped(x, cut.shape), x, *(build.sizes([each[i] for i in axes]) for each in bounds))
    if axes := [axis for axis, step in enumerate(cut.steps) if step < 0]:
        last = [-1] * len(axes)
        x = native("Slice", x.type, x, *map(build.sizes, (last, [_BEFORE_FIRST] * len(axes), axes, last)))
    return x


def gather(result: TensorType, x: Value, indices: Sequence[Value], axis: int) -> Value:
    count = len(indices)
    if count == 1:
        index = indices[0] if indices[0].dtype.itemsize >= 4 else build.cast(indices[0], dtypes.INT32)
        return native("Gather", result, x, index, axis=axis)
    # GatherND indexes the first axes.
    places = expansions.stacked_indices(indices, x.shape[axis:])
    x = build.transpose(x, [*range(axis, axis + count), *range(axis), *range(axis + count, x.rank)])
    y, rank = native("GatherND", shaped(x, places.shape[:-1] + x.shape[count:]), x, places), places.rank - 1
    return build.transpose(y, [*range(rank, rank + axis), *range(rank), *range(rank + axis, y.rank)])


def scatter(node: Node, function: ops.Reduction | None) -> Value:
    x, updates, *indices = node.inputs
    if 0 in updates.shape:
        return x
    places = expansions.stacked_indices(indices, x.shape)
    if function is None:
        return native("ScatterND", x.type, x, places, expansions.last_wins_updates(node))
    y = native("ScatterND", x.type, x, places, updates, reduction=function)
    if function in ("min", "max") and dtypes.is_float(x.dtype):
        return build.add(y, build.scatter(only_nans(x), only_nans(updates), indices, "add"))
    return y


def only_nans(x: Value) -> Value:
    """0 elsewhere. ONNX leaves open what NaN does to a minimum or a maximum, but not what it does to a sum."""
    return build.where(build.equal(x, x), 0, x)
