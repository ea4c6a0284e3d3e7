"""Reductions, running reductions, and the softmax family."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from chervil.formats.building.common import axes_of, axis_of, expect_rank, merged, reshape_axis
from chervil.formats.building.reductions import arg_reduce, log_softmax, prefix_scan
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build, dtypes, ops
from chervil.ir.build import absolute
from chervil.ir.composites import Softmax
from chervil.ir.graph import Value
from chervil.ir.ops import expect


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return build.reduce("add", x, axes)


def _real(x: Value) -> Value:
    return x if dtypes.is_float(x.dtype) else build.cast(x, dtypes.FLOAT64)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    largest = build.reduce("max", x, axes)
    shift = build.where(build.less(absolute(largest), np.inf), largest, 0)
    return build.add(build.elementwise("log", _sum(build.exp(build.sub(x, shift)), axes)), shift)


def norm(x: Value, axes: Sequence[int]) -> Value:
    return build.sqrt(_sum(build.mul(x, x), axes))


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceSum": _sum,
    "ReduceProd": partial(build.reduce, "mul"),
    "ReduceMin": partial(build.reduce, "min"),
    "ReduceMax": partial(build.reduce, "max"),
    "ReduceMean": lambda x, axes: build.mean(build.cast(x, dtypes.INT64) if x.dtype == dtypes.INT32 else x, axes),
    "ReduceL1": lambda x, axes: _sum(absolute(x), axes),
    "ReduceL2": lambda x, axes: norm(_real(x), axes),
    "ReduceSumSquare": lambda x, axes: _sum(build.mul(x, x), axes),
    "ReduceLogSum": lambda x, axes: build.elementwise("log", _sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


@operator(*_REDUCTIONS, widened=True)
def reduction(call: OnnxCall, x: Value, axes: Value | None = None) -> Value:
    listed = {axis_of(axis, x.rank) for axis in call.ints("axes", axes) or ()}
    chosen = sorted(listed if listed or call.get("noop_with_empty_axes") else range(x.rank))
    result = build.cast(_REDUCTIONS[call.op](x, chosen), x.dtype)
    return result if call["keepdims"] else build.reshape(result, [n for i, n in enumerate(x.shape) if i not in chosen])


@operator("ArgMax", "ArgMin", note="NaN counts as the extreme, as in NumPy.")
def arg_extreme(call: OnnxCall, x: Value) -> Value:
    axis = axis_of(call["axis"], x.rank)
    result = arg_reduce("max" if call.op == "ArgMax" else "min", x, axis, bool(call.get("select_last_index")))
    call.region.require(result.type.size, "at_most", x.type.size, "the number of results of a search")
    return result if call["keepdims"] else reshape_axis(result, axis)


@operator("CumSum", "CumProd")
def cumulative(call: OnnxCall, x: Value, axis_value: Value) -> Value:
    (axis,) = axes_of(call.region.ints(build.reshape(axis_value, ()), "axis"), x.rank)
    function: ops.Reduction = "add" if call.op == "CumSum" else "mul"
    return prefix_scan(function, x, axis, call["exclusive"], call["reverse"])


def _hardmax(x: Value, axis: int) -> Value:
    return build.cast(build.equal(build.iota(x.shape[axis], axis, x.rank), arg_reduce("max", x, axis, False)), x.dtype)


_ALONG_AXIS: dict[str, Callable[[Value, int], Value]] = {
    "Softmax": lambda x, axis: build.apply(Softmax(axis), x),
    "LogSoftmax": log_softmax,
    "Hardmax": _hardmax,
}


@operator("Softmax", "Hardmax")
@operator("LogSoftmax", widened=True)
def along_axis(call: OnnxCall, x: Value) -> Value:
    axis = axis_of(call["axis"], x.rank)
    # Before opset 13, the axis and all that follow it count as one.
    return build.reshape(_ALONG_AXIS[call.op](merged(x, axis) if call.version < 13 else x, axis), x.shape)


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", widened=True)
def global_pool(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 2)
    axes = range(2, x.rank)
    if call.op == "GlobalLpPool":
        expect((p := call["p"]) > 0, f"attribute 'p' is {p}, but must be positive")
        return build.elementwise("pow", _sum(build.elementwise("pow", absolute(x), p), axes), 1 / p)
    return build.mean(x, axes) if call.op == "GlobalAveragePool" else build.reduce("max", x, axes)
