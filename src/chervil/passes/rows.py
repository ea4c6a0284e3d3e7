"""Removes the views that `vmap` and dropped axes leave inside a normalisation or an attention, so that it is found."""

from functools import cache
from typing import TypeAlias

from chervil.ir import build, composites, ops
from chervil.ir.graph import Value
from chervil.passes.engine import rule
from chervil.passes.patterns import AnyOf, MatMul, Reshape, names

# For each axis of a view, the axis of the operand that it shows, or None for one of size 1.
_Axes: TypeAlias = tuple[int | None, ...]

_MAX_DEPTH = 24
_POINTWISE = (ops.Elementwise, ops.Cast)

x, weights, v = names("x weights v")


@rule(Reshape(x @ AnyOf(*_POINTWISE)))
def keep_reduced_axes(root: Value, x: Value) -> Value | None:
    """Arithmetic on reductions, between a reshape that drops their axes and one that puts them back, keeps them."""

    @cache
    def kept(y: Value, depth: int) -> Value | None:
        if isinstance(y.op, ops.Reshape) and isinstance((source := y.node.inputs[0]).op, ops.Reduce):
            return source if (source.shape, y.shape) == (root.shape, x.shape) else None
        if not y.rank:
            return y if depth else None
        if not isinstance(y.op, _POINTWISE) or depth == _MAX_DEPTH:
            return None
        operands = [kept(operand, depth + 1) for operand in y.node.inputs]
        return build.apply(y.op, *filter(None, operands)) if all(operands) else None

    return kept(x, 0)


@rule(MatMul(weights, v))
def align_scores(weights: Value, v: Value) -> Value | None:
    """Views between two matmuls and the softmax that joins them, if they keep its axis last, move before the first."""
    steps = _path_from_matmul(weights)
    if not any(isinstance(y.op, ops.Reshape | ops.Transpose) for y in steps):
        return None
    if not any(y.op.label in ("softmax", "exp") for y in steps):
        return None

    @cache
    def viewed(y: Value, axes: _Axes) -> Value | None:
        if y not in steps:
            return _view(y, axes)
        if isinstance(y.op, ops.MatMul):
            return _viewed_matmul(y.node.inputs[0], y.node.inputs[1], axes)
        if (sources := _source_axes(y)) is not None:
            return viewed(y.node.inputs[0], tuple(None if axis is None else sources[axis] for axis in axes))
        operands = [viewed(operand, axes) for operand in y.node.inputs]
        op = y.op
        if not isinstance(op, _POINTWISE):
            if axes[-1] != y.rank - 1:
                return None
            last = len(axes) - 1
            op = ops.Reduce(op.function, (last,)) if isinstance(op, ops.Reduce) else composites.Softmax(last)
        return build.apply(op, *filter(None, operands)) if all(operands) else None

    aligned = viewed(weights, tuple(range(weights.rank)))
    return aligned and build.matmul(aligned, v)


def _path_from_matmul(weights: Value) -> set[Value]:
    """The values on the paths from the nearest matmuls to `weights`, through operators that work row by row."""
    found: dict[Value, bool] = {}

    def leads_to_matmul(y: Value, depth: int) -> bool:
        if y not in found:
            is_step = isinstance(y.op, _POINTWISE) or _source_axes(y) is not None or _is_row_wise(y)
            paths = [leads_to_matmul(operand, depth + 1) for operand in y.node.inputs if is_step and depth < _MAX_DEPTH]
            found[y] = isinstance(y.op, ops.MatMul) or any(paths)
        return found[y]

    leads_to_matmul(weights, 0)
    steps = {y for y, leads in found.items() if leads}
    return steps if sum(isinstance(y.op, ops.MatMul) for y in steps) == 1 else set()


def _is_row_wise(y: Value) -> bool:
    return y.op == composites.Softmax(y.rank - 1) or (isinstance(y.op, ops.Reduce) and y.op.axes == (y.rank - 1,))


def _source_axes(y: Value) -> _Axes | None:
    """Of a view that only reorders, adds or drops axes before the last."""
    if isinstance(y.op, ops.Transpose):
        return y.op.perm if y.op.perm[-1:] == (y.rank - 1,) else None
    if not isinstance(y.op, ops.Reshape) or not y.rank or y.node.inputs[0].shape[-1:] != y.shape[-1:]:
        return None
    *old, _ = y.node.inputs[0].shape
    if [size for size in old if size != 1] != [size for size in y.shape[:-1] if size != 1]:
        return None
    real = (axis for axis, size in enumerate(old) if size != 1)
    return (*(None if size == 1 else next(real) for size in y.shape[:-1]), len(old))


def _view(y: Value, axes: _Axes) -> Value:
    if not y.rank:
        return y
    order = [axis for axis in axes if axis is not None]
    moved = build.transpose(y, order + [axis for axis in range(y.rank) if axis not in order])
    return build.reshape(moved, [1 if axis is None else y.shape[axis] for axis in axes])


def _viewed_matmul(a: Value, b: Value, axes: _Axes) -> Value | None:
    """Any axis over which `b` does not change can be M."""
    rank = max(a.rank, b.rank)
    a, b, rows = build.with_rank(a, rank), build.with_rank(b, rank), rank - 2
    if axes[-1] != rank - 1 or (axes[-2] not in (None, rows) and b.shape[axes[-2] or 0] != 1):
        return None
    return build.matmul(
        _view(a, axes), _view(b, (*(None if axis == rows else axis for axis in axes[:-2]), rows, rank - 1))
    )


RULES = (keep_reduced_axes, align_scores)
