"""Reductions, scans and sorting. Results are reshaped to their declared shapes, which covers `keepdim`."""

import math
from collections.abc import Sequence

from chervil.formats.building.common import full, merged, unsqueezed, widen
from chervil.formats.building.indexing import take_along, top_k_of
from chervil.formats.building.reductions import arg_reduce, log_softmax
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.registry import AtenCall, axes_in, axis_in, lifted, operator
from chervil.ir import build, dims, ops
from chervil.ir.build import absolute, add, div, elementwise, equal, mul, sub, where
from chervil.ir.composites import Softmax
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.graph import Value

Axes = int | Sequence[int] | None

_FUNCTIONS: dict[str, ops.Reduction] = {
    "sum": "add",
    "cumsum": "add",
    "prod": "mul",
    "cumprod": "mul",
    "amax": "max",
    "max": "max",
    "argmax": "max",
    "any": "max",
    "amin": "min",
    "min": "min",
    "argmin": "min",
    "all": "min",
}


def _summable(call: AtenCall, x: Value) -> Value:
    return build.cast(build.cast(x, BOOL), INT64) if call.dtype == BOOL else call.lift(x)


@operator("sum", "prod", "amax", "amin")
def reduction(call: AtenCall, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return build.reshape(build.reduce(_FUNCTIONS[call.op], _summable(call, x), axes_in(x, dim)), call.shape)


@operator("any", "all")
def any_(call: AtenCall, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    axes = [] if dim == [] else axes_in(x, dim)
    return build.reshape(build.reduce(_FUNCTIONS[call.op], build.cast(x, BOOL), axes), call.shape)


@operator("mean")
def mean(call: AtenCall, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return build.reshape(build.mean(call.lift(x), axes_in(x, dim)), call.shape)


@operator("max", "min")
def extreme(
    call: AtenCall, x: Value, dim: int | None = None, keepdim: bool = False, other: Value | None = None
) -> list[Value]:
    if other:
        return [elementwise(call.op, call.lift(x), call.lift(other))]
    values = build.reshape(build.reduce(_FUNCTIONS[call.op], x, axes_in(x, dim)), call.shape)
    return [values, arg_extreme(call, x, dim)] if call.wants(1) else [values]


@operator("argmax", "argmin")
def arg_extreme(call: AtenCall, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x, axis = (merged(x, 0), 0) if dim is None or not x.rank else (x, axis_in(x, dim))
    return build.reshape(arg_reduce(_FUNCTIONS[call.op], x, axis, last=False), call.shape)


@operator("var", "std", "var_mean", "std_mean")
def variance(
    call: AtenCall,
    x: Value,
    dim: Axes = None,
    unbiased: bool = True,
    correction: Number | None = None,
    keepdim: bool = False,
) -> list[Value]:
    x, axes = widen(x), axes_in(x, dim)
    centred, count = sub(x, centre := build.mean(x, axes)), dims.product(x.shape[axis] for axis in axes)
    freedom = build.maximum(sub(count, call.lift(int(unbiased) if correction is None else correction)), 0)
    spread = div(build.reduce("add", mul(centred, centred), axes), freedom)
    return [build.reshape(y, call.shape) for y in (build.sqrt(spread) if "std" in call.op else spread, centre)]


def _norm(x: Value, order: float, axes: Sequence[int]) -> Value:
    if math.isinf(order):
        return build.reduce("max" if order > 0 else "min", absolute(x), axes)
    if order == 0:
        return build.reduce("add", build.cast(build.cast(x, BOOL), x.dtype), axes)
    if order in (1, 2):
        total = build.reduce("add", absolute(x) if order == 1 else mul(x, x), axes)
        return total if order == 1 else build.sqrt(total)
    return elementwise("pow", build.reduce("add", elementwise("pow", absolute(x), order), axes), 1 / order)


@operator("linalg_vector_norm")
def vector_norm(call: AtenCall, x: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    return build.reshape(_norm(call.lift(x), ord, axes_in(x, dim)), call.shape)


@operator("norm")
def norm(call: AtenCall, x: Value, p: float | None = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    return vector_norm(call, x, 2 if p is None else p, dim)


@operator("cdist", "_cdist_forward")
def cdist(call: AtenCall, x: Value, x2: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    differences = sub(unsqueezed(widen(x), -2), unsqueezed(widen(x2), -3))
    if differences.shape[-1] == 0:
        return full(call.shape, 0, x.dtype)
    return build.reshape(_norm(differences, p, [differences.rank - 1]), call.shape)


@operator("pdist", "_pdist_forward")
def pdist(call: AtenCall, x: Value, p: float = 2) -> Value:
    """Each pair above the diagonal is scattered to its place, and the others to a spare one."""
    n, (count,) = x.shape[0], call.shape
    if x.shape[1] == 0:
        return full([count], 0, x.dtype)
    distances = build.reshape(_norm(sub(unsqueezed(widen(x), 1), unsqueezed(widen(x), 0)), p, [2]), (n, n))
    row, column = build.iota(n, 0, 2), build.iota(n, 1, 2)
    places = add(sub(mul(row, n - 1), div(mul(row, add(row, 1)), 2)), sub(column, 1))
    found = build.scatter(
        full([count + 1], 0, distances.dtype), distances, [where(build.less(row, column), places, count)]
    )
    return build.slice_axis(found, 0, 0, count)


@operator("logsumexp")
def logsumexp(call: AtenCall, x: Value, dim: Axes, keepdim: bool = False) -> Value:
    x, axes = call.lift(x), axes_in(x, dim)
    top = build.reduce("max", x, axes)
    top = where(equal(absolute(top), math.inf), 0, top)
    return build.reshape(add(elementwise("log", build.reduce("add", build.exp(sub(x, top)), axes)), top), call.shape)


@operator("softmax", "_softmax", "_safe_softmax", "log_softmax", "_log_softmax")
def softmax(call: AtenCall, x: Value, dim: int, half_to_float: bool = False) -> Value:
    rows, axis = build.with_rank(call.lift(x), max(x.rank, 1)), axis_in(x, dim)
    y = log_softmax(rows, axis) if "log" in call.op else build.apply(Softmax(axis), rows)
    if "safe" in call.op:
        y = where(equal(build.reduce("max", rows, [axis]), -math.inf), 0, y)
    return build.reshape(y, x.shape)


@operator("cumsum", "cumprod")
def cumulative(call: AtenCall, x: Value, dim: int) -> Value:
    y = _summable(call, x)
    return build.apply(ops.Cumulative(_FUNCTIONS[call.op], axis_in(x, dim)), y) if x.rank else y


@operator("topk")
def topk(call: AtenCall, x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    if not x.rank:
        return [x, lifted(0, INT64)]
    keys = x if x.dtype != BOOL else build.cast(x, "uint8")
    indices = top_k_of(call.region, keys, axis_in(x, dim), k, largest)[1]
    return [take_along(x, indices, axis_in(x, dim)), indices]


@operator("sort", "argsort")
def sort(call: AtenCall, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    results = topk(call, x, x.shape[dim] if x.rank else 1, dim, descending)
    return results[1:] if call.op == "argsort" else results
