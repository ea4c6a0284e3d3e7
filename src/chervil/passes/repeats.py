"""Finds the repeats that views make along an axis, as for grouped heads and for the scales of quantised blocks."""

import numpy as np

from chervil.ir import build, dims, ops
from chervil.ir.graph import Value

_MAX_DEPTH = 8


def unrepeated(x: Value, axis: int, depth: int = _MAX_DEPTH) -> tuple[Value, int] | None:
    """A tensor and a count above 1, of which `numpy.repeat` along the axis gives `x`."""
    if not depth or not isinstance(size := x.shape[axis], int) or size < 2 or not x.node.inputs:
        return None
    source = x.node.inputs[0]

    def shape(count: int) -> dims.Shape:
        return (*x.shape[:axis], size // count, *x.shape[axis + 1 :])

    match x.op:
        case ops.Broadcast() if source.shape[axis] == 1:
            return build.broadcast(source, shape(size)), size
        case ops.Broadcast() if source.shape[axis] == size and (found := unrepeated(source, axis, depth - 1)):
            return build.broadcast(found[0], shape(found[1])), found[1]
        case ops.Cast() if found := unrepeated(source, axis, depth - 1):
            return build.apply(x.op, found[0]), found[1]
        case ops.Transpose(perm) if found := unrepeated(source, perm[axis], depth - 1):
            return build.apply(x.op, found[0]), found[1]
        case ops.Reshape():
            stride = dims.product(x.shape[axis + 1 :])
            for old in (old for old in range(source.rank) if dims.product(source.shape[old + 1 :]) == stride):
                if (found := unrepeated(source, old, depth - 1)) and size % found[1] == 0:
                    return build.reshape(found[0], shape(found[1])), found[1]
        case ops.Gather(along) if along == axis and len(x.node.inputs) == 2 and x.rank == source.rank:
            indices, length = x.node.inputs[1].op, source.shape[axis]
            is_whole = isinstance(length, int) and 0 < length < size and size % length == 0
            if is_whole and isinstance(indices, ops.Constant):
                count = size // dims.evaluate(length, {})
                return (source, count) if np.array_equal(indices.array, np.arange(size) // count) else None
    return None
