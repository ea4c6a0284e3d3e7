"""Moves a transpose through an operator that can work in any layout."""

from collections.abc import Sequence
from dataclasses import replace

from chervil.ir import build, composites, ops
from chervil.ir.graph import Op, Value
from chervil.ir.strides import unpermuted

KEEP_AXES = (
    *(ops.Elementwise, ops.Cast, ops.Pool, ops.Reduce, ops.Cumulative, ops.Pad, ops.Slice, ops.Concat),
    *(ops.Broadcast, composites.AlongAxis),
)


def transposed(x: Value, perm: Sequence[int]) -> Value:
    """A transpose that merges with an earlier one, and leaves a scalar alone."""
    if isinstance(x.op, ops.Transpose):
        return build.transpose(x.node.inputs[0], [x.op.perm[axis] for axis in perm])
    return build.transpose(x, perm) if x.rank else x


def transposed_last(op: Op, inputs: Sequence[Value], perm: Sequence[int]) -> Value:
    """op(*inputs) for one of `KEEP_AXES`, as the transpose by `perm` of an operator on other axes."""
    back = unpermuted(range(len(perm)), perm)
    return build.transpose(build.apply(permuted(op, perm), *(transposed(x, back) for x in inputs)), perm)


def permuted(op: Op, perm: Sequence[int]) -> Op:
    """The operator that does the same before a transpose by `perm` as `op` does after it."""
    match op:
        case ops.Pool(function, taps, window):
            strides, dilations = unpermuted(window.strides, perm), unpermuted(window.dilations, perm)
            window = ops.Window(strides, dilations, unpermuted(window.pads, perm))
            return ops.Pool(function, unpermuted(taps, perm), window)
        case ops.Reduce(function, axes):
            return ops.Reduce(function, tuple(sorted(perm[axis] for axis in axes)))
        case ops.Pad(pads):
            return ops.Pad(unpermuted(pads, perm))
        case ops.Slice(starts, steps, shape):
            return ops.Slice(unpermuted(starts, perm), unpermuted(steps, perm), unpermuted(shape, perm))
        case ops.Broadcast(shape):
            return ops.Broadcast(unpermuted(shape, perm))
        case ops.Concat() | ops.Cumulative() | composites.AlongAxis():
            return replace(op, axis=perm[op.axis])
    return op
