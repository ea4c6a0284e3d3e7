"""The activations that have parameters."""

from chervil.formats.building.arithmetic import ACTIVATIONS, expm1, sign_of, softplus
from chervil.formats.building.common import along, widen
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.registry import AtenCall, lifted, operator
from chervil.ir import build
from chervil.ir.build import absolute, at_most, div, elementwise, less, mul, sub, where
from chervil.ir.graph import Value


@operator("gelu")
def gelu(call: AtenCall, x: Value, approximate: str = "none") -> Value:
    return elementwise({"none": "gelu", "tanh": "gelu_tanh"}[approximate], widen(x))


@operator("leaky_relu")
def leaky_relu(call: AtenCall, x: Value, negative_slope: Number = 0.01) -> Value:
    return ACTIVATIONS["LeakyRelu"](widen(x), call.lift(negative_slope))


@operator("prelu", "_prelu_kernel")
def prelu(call: AtenCall, x: Value, weight: Value) -> Value:
    return ACTIVATIONS["LeakyRelu"](call.lift(x), call.lift(along(weight, 1, x) if call.op == "prelu" else weight))


@operator("elu")
def elu(call: AtenCall, x: Value, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Value:
    def times(y: Value, factor: Number) -> Value:
        return y if factor == 1 else mul(y, call.lift(factor))

    return times(where(less(0, x), widen(x), times(expm1(times(widen(x), input_scale)), alpha)), scale)


@operator("celu")
def celu(call: AtenCall, x: Value, alpha: Number = 1) -> Value:
    return ACTIVATIONS["Celu"](widen(x), call.lift(alpha))


@operator("softplus")
def softplus_(call: AtenCall, x: Value, beta: Number = 1, threshold: Number = 20) -> Value:
    scaled = mul(widen(x), call.lift(beta))
    return where(less(call.lift(threshold), scaled), widen(x), div(softplus(scaled), call.lift(beta)))


@operator("threshold")
def threshold_(call: AtenCall, x: Value, threshold: Number, value: Number) -> Value:
    return where(at_most(x, lifted(threshold, x.dtype)), lifted(value, x.dtype), x)


@operator("hardshrink", "softshrink")
def shrink(call: AtenCall, x: Value, lambd: Number = 0.5) -> Value:
    x, limit = widen(x), call.lift(lambd)
    return where(at_most(absolute(x), limit), 0, x if call.op == "hardshrink" else sub(x, mul(sign_of(x), limit)))


@operator("glu")
def glu(call: AtenCall, x: Value, dim: int = -1) -> Value:
    half = call.shape[dim]
    values, gates = (build.slice_axis(widen(x), dim % x.rank, start, half) for start in (0, half))
    return mul(values, elementwise("sigmoid", gates))
