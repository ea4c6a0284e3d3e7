"""The rules that turn operators into vx_khr_nn nodes. The first that applies, of those that a driver passed, wins.

A rule takes the builder, the names of its pattern, and `root` for the whole match. Images have their channels first.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from chervil.devices.openvx.builder import Declined, VxBuilder, VxValue, dimension_of, expect, is_constant, shape_of
from chervil.devices.openvx.network import ONE
from chervil.devices.openvx.windows import FLOOR, fit_convolution, fit_pooling, spatial_window
from chervil.frozen import frozen
from chervil.ir import build, ops
from chervil.ir.dtypes import Array
from chervil.ir.graph import Value
from chervil.passes import patterns
from chervil.passes.constants import array_of, number_in
from chervil.passes.patterns import Const, Function, Is, Once, Pattern, Splat, names

x, y, w, bias, layer, flat, bound, axis, perm = names("x y w bias layer flat bound axis perm")

# To nearest, Khronos's sample rounds each product upward, and a sum of hundreds is then far off.
_ROUNDING = "VX_ROUND_POLICY_TO_ZERO"
_MAX_LOGIT = 80  # a driver need not subtract the largest before it takes exp in float32
_MAX_POOLING_WEIGHTS = 1 << 18


@frozen
class NodeRule:
    name: str
    pattern: Pattern
    function: Callable[..., VxValue]
    parameters: frozenset[str]

    def apply(self, b: VxBuilder, found: Mapping[str, Any]) -> None:
        """Raises Declined."""
        b.results[found["root"]] = self.function(b, **{name: found[name] for name in self.parameters & found.keys()})


RULES: list[NodeRule] = []


def rule(pattern: Pattern) -> Callable[[Callable[..., VxValue]], Callable[..., VxValue]]:
    def register(function: Callable[..., VxValue]) -> Callable[..., VxValue]:
        parameters = frozenset(inspect.signature(function).parameters)
        RULES.append(NodeRule(function.__name__.replace("_", " "), pattern, function, parameters))
        return function

    return register


def _biased(pattern: Pattern) -> Pattern:
    return (Once(layer @ pattern) + Const(bias)) | layer @ pattern


def _pooled(function: str) -> Pattern:
    return patterns.Apply((ops.Pool,), (x,), (("function", Is(function)),)) | patterns.Reduce(x, Is(function))


@rule(_biased(patterns.Conv(x, Const(w))))
def convolution(b: VxBuilder, layer: Value, x: Value, w: Value, bias: Value | None = None) -> VxValue:
    return _convolved(b, layer, x, array_of(w), _by_channel(bias, 1, layer))


@rule(_biased(patterns.MatMul(Once(flat @ patterns.Reshape(x)), Const(w))))
def flattening_product(
    b: VxBuilder, layer: Value, flat: Value, x: Value, w: Value, bias: Value | None = None
) -> VxValue:
    expect(x.rank > 2 and flat.shape == (x.shape[0], math.prod(shape_of(x)[1:])), "vx_khr_nn has no reshape")
    return fully_connected(b, layer, x, w, bias)


@rule(_biased(patterns.MatMul(x, Const(w))))
def fully_connected(b: VxBuilder, layer: Value, x: Value, w: Value, bias: Value | None = None) -> VxValue:
    expect(math.prod(shape_of(w)[:-2]) == 1 and w.rank <= x.rank, "vx_khr_nn has no matmul with a stack of weights")
    weights, biases = array_of(w).reshape(shape_of(w)[-2:]).T, _by_channel(bias, layer.rank - 1, layer)
    return b.layer("vxFullyConnectedLayer", layer, x, weights, biases, ["policy", _ROUNDING])


@rule(_pooled("max"))
def max_pooling(b: VxBuilder, root: Value, x: Value) -> VxValue:
    """The specification pads with zeros, which only an operand that is never negative can ignore."""
    is_rectified = x.op == ops.Elementwise("max") and 0 in map(number_in, x.node.inputs)
    is_padded = isinstance(root.op, ops.Pool) and any(pair != (0, 0) for pair in root.op.window.pads)
    expect(is_rectified or not is_padded, "vx_khr_nn pads a max pooling with zeros")
    return padded_max_pooling(b, root, x)


@rule(_pooled("max"))
def padded_max_pooling(b: VxBuilder, root: Value, x: Value) -> VxValue:
    """For drivers that leave the padding out instead."""
    return _pooling(b, "MAX", root, b.tensor(x))


@rule(_pooled("add"))
def average_pooling(b: VxBuilder, root: Value, x: Value) -> VxValue:
    """An average is the sum at a smaller scale."""
    return _pooling(b, "AVG", root, b.tensor(x))


@rule(_pooled("add"))
def average_pooling_by_convolution(b: VxBuilder, root: Value, x: Value) -> VxValue:
    """For drivers that get it wrong. The weights are 1, so that no product is cut short, and the operand is scaled."""
    (taps, window), channels = spatial_window(root), shape_of(x)[1]
    expect(channels**2 * math.prod(taps) <= _MAX_POOLING_WEIGHTS, "the driver has no working average pooling")
    ones = np.multiply.outer(np.eye(channels, dtype=x.dtype), np.ones(taps, x.dtype))
    sums = build.apply(ops.Conv(window), x, build.constant(ones))
    return _convolved(b, sums, x, ones, None, b.scale_for(x) / (math.prod(taps) if b.is_fixed else 1))


@rule(Function("min", Once(Function("max", x, 0)), Splat(bound)))
def bounded_relu(b: VxBuilder, root: Value, x: Value, bound: float) -> VxValue:
    expect(0 < bound < math.inf and x.shape == root.shape, "vx_khr_nn has no such bound")
    return b.activation("BRELU", tensor := b.tensor(x), bound * tensor.scale)


@rule(Function("max", x, 0))
def relu(b: VxBuilder, root: Value, x: Value) -> VxValue:
    return b.activation("RELU", _operands(b, root, x, None)[0])


@rule(Function("sigmoid", x))
def logistic(b: VxBuilder, x: Value) -> VxValue:
    return b.activation("LOGISTIC", b.tensor(x, 1))


@rule(Function("tanh", x))
def tanh(b: VxBuilder, x: Value) -> VxValue:
    return b.activation("HYPERBOLIC_TAN", b.tensor(x, 1))


@rule(patterns.Softmax(x, axis))
def softmax(b: VxBuilder, x: Value, axis: int) -> VxValue:
    expect(axis == min(x.rank - 1, 1), "vx_khr_nn takes a softmax only over the channels")
    return b.node("vxSoftmaxLayer", [tensor := b.limited(b.tensor(x, 1), _MAX_LOGIT * ONE)], tensor.shape, 1)


@rule(x + y)
def add(b: VxBuilder, root: Value, x: Value, y: Value) -> VxValue:
    return b.combine("Add", *_operands(b, root, x, y, b.scale_for(root, x, y)))


@rule(x - y)
def subtract(b: VxBuilder, root: Value, x: Value, y: Value) -> VxValue:
    return b.combine("Subtract", *_operands(b, root, x, y, b.scale_for(root, x, y)))


@rule(x * y | Function("neg", x))
def multiply(b: VxBuilder, root: Value, x: Value, y: Value | None = None) -> VxValue:
    first, second = _operands(b, root, x, y or build.constant(-1, x.dtype))
    return b.multiply(first, second, b.scale_for(root))


@rule(x / Const(y))
def divide(b: VxBuilder, root: Value, x: Value, y: Value) -> VxValue:
    with np.errstate(all="ignore"):
        return multiply(b, root, x, build.constant(1 / array_of(y)))


@rule(Function("min", x, y) | Function("max", x, y))
def minimum_or_maximum(b: VxBuilder, root: Value, x: Value, y: Value) -> VxValue:
    """min(x, y) is x - relu(x - y), and max(x, y) is relu(x - y) + y. Only integers make that exact."""
    expect(b.is_fixed, f"vx_khr_nn has no {root.op.label}")
    first, second = _operands(b, root, x, y, b.scale_for(x, y))
    excess = b.activation("RELU", b.combine("Subtract", first, second))
    return b.combine("Subtract", first, excess) if root.op.label == "min" else b.combine("Add", excess, second)


@rule(patterns.Transpose(x, perm))
def transpose(b: VxBuilder, x: Value, perm: tuple[int, ...]) -> VxValue:
    tensor = b.tensor(x)
    for pair in _swaps(perm):
        shape = list(tensor.shape)
        shape[pair[0]], shape[pair[1]] = shape[pair[1]], shape[pair[0]]
        tensor = b.node("vxTensorTransposeNode", [tensor], shape, tensor.scale, [dimension_of(i, x.rank) for i in pair])
    return tensor


def _swaps(perm: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    order = list(range(len(perm)))
    for place, wanted in enumerate(perm):
        if (found := order.index(wanted)) != place:
            order[place], order[found] = order[found], order[place]
            yield place, found


def _by_channel(bias: Value | None, channel: int, layer: Value) -> Array | None:
    if bias and any(size not in (1, layer.shape[i] if i == channel else 1) for i, size in enumerate(bias.shape)):
        raise Declined("vx_khr_nn takes one bias for each channel")
    return None if bias is None else array_of(bias).reshape(-1)


def _convolved(
    b: VxBuilder, layer: Value, x: Value, w: Array, bias: Array | None, scale: float | None = None
) -> VxValue:
    weights, (padding_y, padding_x) = fit_convolution(layer, w)
    settings = [{"convolution": [padding_x, padding_y, "policy", _ROUNDING, FLOOR, 0, 0]}]
    return b.layer("vxConvolutionLayer", layer, x, weights, bias, settings, scale)


def _pooling(b: VxBuilder, function: str, root: Value, tensor: VxValue) -> VxValue:
    (height, width), (padding_y, padding_x), rounding = fit_pooling(root)
    arguments = [tensor, f"VX_NN_POOLING_{function}", width, height, padding_x, padding_y, rounding]
    scale = tensor.scale / (height * width if function == "AVG" else 1)
    return b.node("vxPoolingLayer", arguments, shape_of(root), scale)


def _operands(b: VxBuilder, root: Value, x: Value, y: Value | None, scale: float | None = None) -> list[VxValue]:
    """Both have the result's rank, and the first has its shape."""
    if is_constant(x):
        expect(root.op.label == "sub" or y is None or y.shape != root.shape, "the constant goes second")
        x = build.constant(np.broadcast_to(array_of(x), shape_of(root)))
    if y and is_constant(y) and not y.rank:
        y = build.constant(array_of(y).reshape((1,) * root.rank))
    expect(x.shape == root.shape and (y or x).rank == root.rank, "vx_khr_nn cannot broadcast these operands")
    return [b.tensor(each, scale) for each in (x, y) if each]
