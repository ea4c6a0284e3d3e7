"""Common operators outside Core ATen. An exported file keeps them, and without PyTorch nothing else decomposes them."""

import math
from collections.abc import Sequence
from string import ascii_letters

from chervil.errors import UnsupportedError
from chervil.formats.building.common import axis_of, full, merged, unsqueezed
from chervil.formats.building.matmul import einsum
from chervil.formats.torch.aliasing import with_view_replaced
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.operators.elementwise import promoted_type
from chervil.formats.torch.operators.views import diagonal_of
from chervil.formats.torch.registry import AtenCall, axes_in, lifted, operator
from chervil.ir import build, dims, dtypes
from chervil.ir.build import add, div, elementwise, mul, sub
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Value

_MAX_DIFFERENCES = 64


def _length(x: Value, axes: Sequence[int]) -> Value:
    return build.sqrt(build.reduce("add", mul(x, x), axes))


@operator("broadcast_tensors", shares="untracked")
def broadcast_tensors(call: AtenCall, tensors: Sequence[Value]) -> list[Value]:
    return [build.broadcast(x, call.shape) for x in tensors]


@operator("meshgrid", shares="untracked")
def meshgrid(call: AtenCall, tensors: Sequence[Value], indexing: str = "ij") -> list[Value]:
    axes = [1, 0, *range(2, len(tensors))] if indexing == "xy" and len(tensors) > 1 else range(len(tensors))
    shapes = ([size if i == axis else 1 for i, size in enumerate(call.shape)] for axis in axes)
    return [build.broadcast(build.reshape(x, shape), call.shape) for x, shape in zip(tensors, shapes)]


@operator("diag_embed")
def diag_embed(call: AtenCall, x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    zeros = full(call.shape, 0, x.dtype)
    return with_view_replaced(zeros, diagonal_of(zeros, offset, dim1, dim2, x.shape[-1]), x)


@operator("diff")
def diff(
    call: AtenCall, x: Value, n: int = 1, dim: int = -1, prepend: Value | None = None, append: Value | None = None
) -> Value:
    if n > _MAX_DIFFERENCES:
        raise UnsupportedError(f"n is {n}, and the limit is {_MAX_DIFFERENCES}")
    if not n:
        return x
    y = build.concat([call.lift(part) for part in (prepend, x, append) if part], axis := axis_of(dim, x.rank))
    for _ in range(int(min(dims.bounds(y.shape[axis])[1], n))):
        later, earlier = (build.slice_axis(y, axis, start, y.shape[axis] - 1) for start in (1, 0))
        y = elementwise("xor" if y.dtype == BOOL else "sub", later, earlier)
    return y


@operator("tensordot")
def tensordot(call: AtenCall, a: Value, other: Value, dims_self: Sequence[int], dims_other: Sequence[int]) -> Value:
    left, right = list(ascii_letters[: a.rank]), list(ascii_letters[a.rank : a.rank + other.rank])
    for own, others in zip(dims_self, dims_other):
        right[others] = left[own]
    kept = [x for x in left + right if (left + right).count(x) == 1]
    equation = f"{''.join(left)},{''.join(right)}->{''.join(kept)}"
    return einsum(call.region, equation, [build.cast(x, call.dtype) for x in (a, other)])


@operator("cosine_similarity")
def cosine_similarity(call: AtenCall, x: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    a, b = (build.broadcast(call.lift(y), build.broadcast_shape(x.shape, x2.shape)) for y in (x, x2))
    a, b = (div(y, build.maximum(_length(y, axes_in(y, dim)), eps)) for y in (a, b))
    return build.reshape(build.reduce("add", mul(a, b), axes_in(a, dim)), call.shape)


@operator("_weight_norm")
def weight_norm(call: AtenCall, v: Value, g: Value, dim: int = 0) -> Value:
    v = call.lift(v)
    return mul(v, div(call.lift(g), _length(v, [axis for axis in range(v.rank) if dim == -1 or axis != dim % v.rank])))


@operator("count_nonzero")
def count_nonzero(call: AtenCall, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    return build.reshape(build.reduce("add", build.cast(build.cast(x, BOOL), INT64), axes_in(x, dim)), call.shape)


def _compared(a: Number, b: Number) -> list[Value]:
    return [build.cast(lifted(x, promoted_type(a, b)), dtypes.compute_type(promoted_type(a, b))) for x in (a, b)]


@operator("isin")
def isin(
    call: AtenCall,
    x: Number,
    test_elements: Number | None = None,
    test_element: Number = 0,
    assume_unique: bool = False,
    invert: bool = False,
) -> Value:
    a, b = _compared(x, test_element if test_elements is None else test_elements)
    found = build.reshape(build.reduce("max", build.equal(unsqueezed(a, -1), merged(b, 0)), [a.rank]), a.shape)
    return build.logical_not(found) if invert else found


@operator("bucketize")
def bucketize(call: AtenCall, x: Number, boundaries: Value, out_int32: bool = False, right: bool = False) -> Value:
    """It counts the boundaries below each element. NaN is above all."""
    a, b = _compared(x, boundaries)
    is_past = (build.less if right else build.at_most)(unsqueezed(a, -1), b)
    return build.reshape(build.reduce("add", build.cast(build.logical_not(is_past), INT64), [a.rank]), a.shape)


@operator("logit")
def logit(call: AtenCall, x: Value, eps: float | None = None) -> Value:
    x = call.lift(x)
    if eps is not None and eps >= 0:
        x = build.where(build.less(x, eps), eps, build.where(build.less(1 - eps, x), 1 - eps, x))
    return elementwise("log", div(x, sub(1, x)))


@operator("logaddexp")
def logaddexp(call: AtenCall, x: Value, other: Value) -> Value:
    a, b = call.lift(x), call.lift(other)
    gap = build.where(build.equal(a, b), 0, build.absolute(sub(a, b)))  # equal infinities have no gap
    return add(build.maximum(a, b), elementwise("log1p", build.exp(elementwise("neg", gap))))


@operator("hann_window")
def hann_window(call: AtenCall, length: Dim, periodic: bool = True) -> Value:
    step = div(2 * math.pi, call.lift(dims.maximum(length - (not periodic), 1)))
    window = sub(0.5, mul(elementwise("cos", mul(call.lift(build.iota(length)), step)), 0.5))
    return build.where(build.equal(build.sizes([length], ()), 1), 1, window)
