"""Reductions, matmuls and the softmax family."""

from collections.abc import Mapping

from chervil.formats.building.common import axis_of, expect_rank, reshape_axis, widen
from chervil.formats.building.matmul import einsum
from chervil.formats.building.reductions import arg_reduce, log_softmax, prefix_scan
from chervil.formats.tensorflow.registry import TfCall, operator
from chervil.ir import build, dtypes, ops
from chervil.ir.composites import Softmax
from chervil.ir.dtypes import INT64
from chervil.ir.graph import Value

_FUNCTIONS: Mapping[str, ops.Reduction] = {
    "Sum": "add",
    "Prod": "mul",
    "Min": "min",
    "Max": "max",
    "All": "min",
    "Any": "max",
}


@operator(*_FUNCTIONS, "Mean", "EuclideanNorm")
def reduction(call: TfCall, x: Value, axes: Value) -> Value:
    chosen = sorted({axis_of(axis, x.rank) for axis in call.region.ints(axes, "the axes")})
    if call.op == "Mean":
        y = build.mean(build.cast(x, INT64) if dtypes.is_integer(x.dtype) else widen(x), chosen)
    elif call.op == "EuclideanNorm":
        y = build.sqrt(build.reduce("add", build.mul(widen(x), widen(x)), chosen))
    else:
        y = build.reduce(_FUNCTIONS[call.op], x, chosen)
    y = build.cast(y, x.dtype)
    return y if call.get("keep_dims") else build.reshape(y, [n for i, n in enumerate(x.shape) if i not in chosen])


@operator("ArgMax", "ArgMin")
def arg_extreme(call: TfCall, x: Value, axis_value: Value) -> Value:
    axis = call.axis(axis_value, x.rank)
    if dtypes.is_float(x.dtype):
        # TensorFlow starts at index 0 with the type's last finite value, and moves on only for a strictly better one.
        start = dtypes.finite_range(x.dtype)[1] * (-1 if call.op == "ArgMax" else 1)
        x = build.where(build.less(start, x) if call.op == "ArgMax" else build.less(x, start), x, start)
    found = arg_reduce("max" if call.op == "ArgMax" else "min", x, axis, last=False)
    call.region.require(found.type.size, "at_most", x.type.size, "the number of results of a search")
    return build.cast(reshape_axis(found, axis), call.get("output_type", INT64))


@operator("Cumsum", "Cumprod")
def cumulative(call: TfCall, x: Value, axis: Value) -> Value:
    function: ops.Reduction = "add" if call.op == "Cumsum" else "mul"
    return prefix_scan(function, x, call.axis(axis, x.rank), call.get("exclusive", False), call.get("reverse", False))


@operator("Softmax")
def softmax(call: TfCall, x: Value) -> Value:
    beta = call.get("beta", 1)  # only in TFLite
    return build.apply(Softmax(x.rank - 1), x if beta == 1 else build.mul(x, beta))


@operator("LogSoftmax")
def log_softmax_(call: TfCall, x: Value) -> Value:
    return build.cast(log_softmax(widen(x), axis_of(-1, x.rank)), x.dtype)


@operator("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def matmul(call: TfCall, a: Value, b: Value) -> Value:
    def operand(x: Value, *flags: str) -> Value:
        expect_rank(x, 2)
        x = build.cast(x, call.get("Tout", x.dtype))
        return build.move_axis(x, -1, -2) if any(map(call.get, flags)) else x

    return build.matmul(operand(a, "transpose_a", "adj_x"), operand(b, "transpose_b", "adj_y"))


@operator("Einsum")
def einsum_(call: TfCall, *operands: Value) -> Value:
    return einsum(call.region, call["equation"], operands)
