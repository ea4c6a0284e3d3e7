"""Moves a transpose through an operator that can work in any layout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from chervil.ir import build, composites, ops
from chervil.ir.graph import Op, Value

T = TypeVar("T")

KEEP_AXES = (
    *(ops.Elementwise, ops.Cast, ops.Pool, ops.Reduce, ops.Cumulative, ops.Pad, ops.Slice, ops.Concat),
    *(ops.Broadcast, composites.AlongAxis),
)


def transposed(x: Value, perm: Sequence[int]) -> Value:
    """It merges with an earlier transpose, and leaves a scalar alone."""
    if isinstance(x.op, ops.Transpose):
        return build.transpose(x.node.inputs[0], [x.op.perm[axis] for axis in perm])
    return build.transpose(x, perm) if x.rank else x


def transposed_last(op: Op, inputs: Sequence[Value], perm: Sequence[int]) -> Value:
    """op(*inputs) for one of `KEEP_AXES`, as the transpose by `perm` of an operator on other axes."""
    back = [perm.index(axis) for axis in range(len(perm))]
    return build.transpose(build.apply(permuted(op, perm), *(transposed(x, back) for x in inputs)), perm)


def permuted(op: Op, perm: Sequence[int]) -> Op:
    """The operator that does the same before a transpose by `perm` as `op` does after it."""

    def moved(items: Sequence[T]) -> tuple[T, ...]:
        return tuple(items[perm.index(axis)] for axis in range(len(perm)))

    match op:
        case ops.Pool(function, taps, window):
            window = ops.Window(moved(window.strides), moved(window.dilations), moved(window.pads))
            return ops.Pool(function, moved(taps), window)
        case ops.Reduce(function, axes):
            return ops.Reduce(function, tuple(sorted(perm[axis] for axis in axes)))
        case ops.Pad(pads):
            return ops.Pad(moved(pads))
        case ops.Slice(starts, steps, shape):
            return ops.Slice(moved(starts), moved(steps), moved(shape))
        case ops.Broadcast(shape):
            return ops.Broadcast(moved(shape))
        case ops.Concat() | ops.Cumulative() | composites.AlongAxis():
            return replace(op, axis=perm[op.axis])
    return op
