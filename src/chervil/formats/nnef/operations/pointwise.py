"""Elementwise operations and activations."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np

from chervil.formats.building.arithmetic import ACTIVATIONS, power_of, sign_of, softplus
from chervil.formats.nnef.registry import OPERATIONS, NnefCall, dtype_of, operation, tensor
from chervil.ir import build, dtypes, ops
from chervil.ir.build import Operand, absolute
from chervil.ir.graph import Value


def of_one_type(values: Sequence[Value]) -> list[Value]:
    """A literal takes the type of the tensor beside it, unless that would drop a fraction."""
    types = {x.dtype for x in values if not isinstance(x.op, ops.Constant)} or {x.dtype for x in values}
    floats = [x.dtype for x in values if dtypes.is_float(x.dtype)]
    dtype = np.result_type(*([each for each in types if dtypes.is_float(each)] or floats or types))
    return [build.cast(x, dtype) for x in values]


def aligned(*values: Value) -> list[Value]:
    """NNEF adds the missing axes at the end, where NumPy adds them at the start."""
    rank = max(x.rank for x in values)
    return [build.reshape(x, x.shape + (1,) * (rank - x.rank)) if x.rank else x for x in values]


def combined(function: str, x: Operand, y: Operand) -> Value:
    return build.elementwise(function, *aligned(*of_one_type([tensor(x), tensor(y)])))


def round_half_away(x: Value) -> Value:
    """Ties go away from zero."""
    whole = build.elementwise("floor", absolute(x))
    size = build.where(build.less(build.sub(absolute(x), whole), 0.5), whole, build.add(whole, 1))
    return build.where(build.less(x, 0), build.elementwise("neg", size), size)


def log2(x: Value) -> Value:
    return build.div(build.elementwise("log", x), math.log(2))


def register_unary(name: str, function: Callable[[Value], Value] | str) -> None:
    def apply(x: Value) -> Value:
        return build.elementwise(function, x) if isinstance(function, str) else function(x)

    OPERATIONS.add(apply, name)


def register_binary(name: str, function: Callable[[Value, Value], Value] | str) -> None:
    def apply(x: Value, y: Value) -> Value:
        return combined(function, x, y) if isinstance(function, str) else function(x, y)

    OPERATIONS.add(apply, name)


_SAME_UNARY = (
    *("neg", "not", "abs", "exp", "log", "sqrt", "floor", "ceil", "sigmoid", "sin", "cos", "tan", "sinh", "cosh"),
    *("tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
_UNARY: Mapping[str, Callable[[Value], Value] | str] = {
    **{name: name for name in _SAME_UNARY},
    "copy": lambda x: x,
    "sign": sign_of,
    "round": round_half_away,
    "log2": log2,
    "rcp": lambda x: build.div(1, x),
    "sqr": lambda x: build.mul(x, x),
    "rsqr": lambda x: build.div(1, build.mul(x, x)),
    "rsqrt": lambda x: build.div(1, build.sqrt(x)),
    "relu": lambda x: build.maximum(x, 0),
    "softplus": softplus,
    "silu": lambda x: ACTIVATIONS["Swish"](x, 1.0),
    "gelu": lambda x: ACTIVATIONS["Swish"](x, 1.702),  # the standard's definition, not the exact function
}
_BINARY: Mapping[str, Callable[[Value, Value], Value] | str] = {
    **{name: name for name in ("add", "sub", "mul", "div", "min", "max", "lt", "le", "eq", "and", "or")},
    "pow": lambda x, y: power_of(*aligned(x, y)),
    "gt": lambda x, y: combined("lt", y, x),
    "ge": lambda x, y: combined("le", y, x),
    "ne": lambda x, y: build.logical_not(combined("eq", x, y)),
}
for _name, _unary in _UNARY.items():
    register_unary(_name, _unary)
for _name, _binary in _BINARY.items():
    register_binary(_name, _binary)


@operation
def select(condition: Value, true_value: Value, false_value: Value) -> Value:
    return build.where(*aligned(condition, *of_one_type([true_value, false_value])))


@operation
def clamp(x: Value, a: Value, b: Value) -> Value:
    return combined("max", combined("min", x, b), a)


@operation
def cast(call: NnefCall, input: Value) -> Value:
    return build.cast(input, dtype_of(call.generic))


@operation
def add_n(x: Sequence[Value]) -> Value:
    return reduce(lambda a, b: combined("add", a, b), x) if x else tensor([0.0])


@operation
def softabs(x: Value, epsilon: float) -> Value:
    return build.sqrt(build.add(build.mul(x, x), epsilon))


@operation
def elu(x: Value, alpha: float = 1.0) -> Value:
    return ACTIVATIONS["Elu"](x, alpha)


@operation
def selu(x: Value, alpha: float = 1.67326319, lambda_: float = 1.05070102) -> Value:
    return ACTIVATIONS["Selu"](x, alpha, lambda_)


@operation
def leaky_relu(x: Value, alpha: float) -> Value:
    return ACTIVATIONS["LeakyRelu"](x, alpha)


@operation
def prelu(x: Value, alpha: Value) -> Value:
    return select(build.less(x, 0), combined("mul", x, alpha), x)


@operation
def batch_normalization(
    input: Value, mean: Value, variance: Value, offset: Value, scale: Value, epsilon: float
) -> Value:
    factor = combined("div", scale, build.sqrt(build.add(variance, epsilon)))
    return combined("add", combined("mul", combined("sub", input, mean), factor), offset)
