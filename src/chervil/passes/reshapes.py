"""Chains of reshapes and transposes. Where they can, they end as one reshape and then one transpose."""

from collections.abc import Sequence
from typing import TypeAlias

from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim, Shape
from chervil.ir.graph import Value
from chervil.passes.engine import rule
from chervil.passes.patterns import AnyOf, Reshape, Transpose, names

Permutation: TypeAlias = tuple[int, ...]

x, moved, merged, perm, inner, outer = names("x moved merged perm inner outer")


@rule(AnyOf(ops.Reshape, ops.Broadcast, ops.Pad))
def drop_same_shape(root: Value) -> Value | None:
    """A reshape, broadcast or pad that keeps the shape does nothing."""
    source = root.node.inputs[0]
    return source if source.shape == root.shape else None


@rule(Reshape(Reshape(x)))
def merge_reshapes(root: Value, x: Value) -> Value:
    """Two reshapes are one."""
    return build.reshape(x, root.shape)


@rule(Transpose(Transpose(x, inner), outer))
def merge_transposes(x: Value, inner: Permutation, outer: Permutation) -> Value:
    """Two transposes are one."""
    return build.transpose(x, [inner[axis] for axis in outer])


@rule(Transpose(x, perm))
def transpose_as_reshape(root: Value, x: Value, perm: Permutation) -> Value | None:
    """A transpose that moves only axes of size 1 is a reshape."""
    return build.reshape(x, root.shape) if len(_runs(x.shape, perm)) <= 1 else None


@rule(Reshape(Transpose(x, perm)))
def reshape_before_transpose(root: Value, x: Value, perm: Permutation) -> Value | None:
    """A reshape goes before a transpose if it merges no axes that the transpose brought together."""
    return reshaped_first(x, perm, root.shape)


@rule(Transpose(merged @ Reshape(moved @ Transpose(x, inner)), outer))
def merge_transposes_across_reshape(
    root: Value, x: Value, moved: Value, merged: Value, inner: Permutation, outer: Permutation
) -> Value | None:
    """Two transposes around a reshape are one, on axes that are split finely enough for both."""
    factors = _split(merged.shape, [size for _, size in _runs(x.shape, inner)])
    if factors is None or all(len(group) == 1 for group in factors):
        return None
    fine = build.reshape(moved, [size for group in factors for size in group])
    order = _block_order([len(group) for group in factors], outer)
    return build.reshape(build.transpose(fine, order), root.shape)


def reshaped_first(x: Value, perm: Permutation, shape: Shape) -> Value | None:
    """reshape(transpose(x, perm), shape) as a transpose of a reshape of x, if there is one."""
    runs = _runs(x.shape, perm)
    if len(runs) <= 1:
        return build.reshape(x, shape)
    # Leading axes of size 1 stay first, as a batch would. Later ones stay with the axis before them.
    position = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    blocks = {-1: shape[:position]}
    for first_axis, size in runs:
        ends = [end for end in range(position + 1, len(shape) + 1) if dims.product(shape[position:end]) == size]
        if not ends:
            return None
        blocks[first_axis], position = shape[position : ends[-1]], ends[-1]
    if position != len(shape):
        return None
    stored = sorted(blocks)
    order = _block_order([len(blocks[key]) for key in stored], [stored.index(key) for key in blocks])
    return build.transpose(build.reshape(x, [size for key in stored for size in blocks[key]]), order)


def _runs(shape: Shape, perm: Permutation) -> list[tuple[int, Dim]]:
    """The groups of axes that a transpose keeps together, in their new order: the first axis and size of each."""
    real = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[tuple[int, Dim]] = []
    previous = -2
    for axis in (axis for axis in perm if axis in real):
        first, size = runs.pop() if real.index(axis) == previous + 1 else (axis, 1)
        runs.append((first, size * shape[axis]))
        previous = real.index(axis)
    return runs


def _block_order(lengths: Sequence[int], order: Sequence[int]) -> list[int]:
    """The permutation of axes that puts blocks of these lengths in this order."""
    return [sum(lengths[:block]) + offset for block in order for offset in range(lengths[block])]


def _split(shape: Shape, runs: Sequence[Dim]) -> list[list[Dim]] | None:
    """Factors of each size of `shape`, such that none lies across two runs."""
    left = list(runs)
    factors: list[list[Dim]] = []
    for size in shape:
        factors.append([])
        while size != 1:
            if not left:
                return None
            if (rest := _quotient(size, left[0])) is not None:
                factors[-1].append(left.pop(0))
                size = rest
            elif (rest := _quotient(left[0], size)) is not None:
                factors[-1].append(size)
                left[0], size = rest, 1
            else:
                return None
        factors[-1] = factors[-1] or [1]
    return None if left else factors


def _quotient(a: Dim, b: Dim) -> Dim | None:
    quotient = dims.floordiv(a, b)
    return quotient if quotient != 0 and quotient * b == a and dims.at_most(0, quotient) else None


RULES = (
    *(drop_same_shape, merge_reshapes, merge_transposes, transpose_as_reshape),
    *(reshape_before_transpose, merge_transposes_across_reshape),
)
