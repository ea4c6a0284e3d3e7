"""Reductions, normalisation along axes, and matmuls."""

from collections.abc import Callable
from functools import partial

from chervil.formats.building.common import axes_of, inverse_transpose, merged
from chervil.formats.building.reductions import moments, nan_arg_reduce
from chervil.formats.nnef.operations.pointwise import aligned, combined, of_one_type
from chervil.formats.nnef.registry import OPERATIONS, Ints, operation
from chervil.ir import build, ops
from chervil.ir.build import absolute
from chervil.ir.composites import Softmax
from chervil.ir.graph import Value


def as_one_axis(function: Callable[[Value, int], Value], x: Value, axes: Ints) -> Value:
    """A function along one axis, applied to several as if they were one. It keeps that axis or reduces it."""
    chosen = sorted(axes_of(axes, x.rank))
    if len(chosen) == 1:
        return function(x, chosen[0])
    order = [axis for axis in range(x.rank) if axis not in chosen] + chosen
    moved, kept = build.transpose(x, order), x.rank - len(chosen)
    y = function(flat := merged(moved, kept), kept)
    y = build.reshape(y, moved.shape if y.shape == flat.shape else moved.shape[:kept] + (1,) * len(chosen))
    return inverse_transpose(y, order)


def register_reduction(name: str, function: ops.Reduction) -> None:
    def apply(input: Value, axes: Ints) -> Value:
        return build.reduce(function, input, axes_of(axes, input.rank))

    OPERATIONS.add(apply, name)


def register_arg_reduction(name: str, function: ops.Reduction, last: bool = False) -> None:
    def apply(input: Value, axes: Ints) -> Value:
        return as_one_axis(partial(nan_arg_reduce, function, last=last), input, axes)

    OPERATIONS.add(apply, name)


register_reduction("min_reduce", "min")
register_reduction("max_reduce", "max")
register_reduction("all_reduce", "min")
register_reduction("any_reduce", "max")
register_arg_reduction("argmin_reduce", "min")
register_arg_reduction("argmax_reduce", "max")


@operation
def sum_reduce(input: Value, axes: Ints, normalize: bool = False) -> Value:
    return mean_reduce(input, axes) if normalize else build.reduce("add", input, axes_of(axes, input.rank))


@operation
def mean_reduce(input: Value, axes: Ints) -> Value:
    return build.mean(input, axes_of(axes, input.rank))


@operation
def moments_(input: Value, axes: Ints) -> tuple[Value, Value]:
    return moments(input, axes_of(axes, input.rank))


@operation
def softmax(x: Value, axes: Ints = (1,)) -> Value:
    return as_one_axis(lambda y, axis: build.apply(Softmax(axis), y), x, axes)


def normalize_by(x: Value, spread: Value, bias: float, epsilon: float) -> Value:
    return build.div(x, build.maximum(build.add(spread, bias), epsilon))


@operation
def l1_normalization(input: Value, axes: Ints, bias: float = 0.0, epsilon: float = 0.0) -> Value:
    return normalize_by(input, sum_reduce(absolute(input), axes), bias, epsilon)


@operation
def l2_normalization(input: Value, axes: Ints, bias: float = 0.0, epsilon: float = 0.0) -> Value:
    return normalize_by(input, build.sqrt(sum_reduce(build.mul(input, input), axes)), bias, epsilon)


@operation
def matmul(A: Value, B: Value, transposeA: bool = False, transposeB: bool = False) -> Value:
    ops.expect(min(A.rank, B.rank) >= 2, f"cannot multiply {A.type} by {B.type}")
    a, b = aligned(*of_one_type([A, B]))
    a, b = build.move_axis(a, -1, -2) if transposeA else a, build.move_axis(b, -1, -2) if transposeB else b
    return build.matmul(a, b)


@operation
def linear(input: Value, filter: Value, bias: Value | None = None) -> Value:
    y = matmul(input, filter, transposeB=True)
    return combined("add", y, bias) if bias else y
