"""precision="int8": layers with constant weights are quantised, with the ranges that calibration found.

Both steps work on the graph as it was read, so a layer has the same name in every plan and on every device.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from chervil.errors import InputError
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dtypes import FLOAT32, INT32, Array
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import CheckFailed, Graph, Node, Value
from chervil.ir.rewrite import rebuild
from chervil.ir.target import Target

_MAX_K = 2**31 // (255 * 127)  # no int32 sum wraps
_MIN_CHANNELS = 5  # with fewer, as in an image's first layer or a depthwise one, integers gain little
_NAMING_WEIGHTS = 256


@frozen
class _Layer:
    node: Node
    weights: Array

    @property
    def name(self) -> str:
        """Saved engines hold these. Layers that share one share a range, which is then only wider."""
        sample = self.weights.flat[:_NAMING_WEIGHTS].astype("<f4").tobytes()
        identity = ascii((self.node.origin, self.weights.shape, self.channels)).encode()
        return hashlib.blake2s(identity + sample, digest_size=12).hexdigest()

    @property
    def channels(self) -> int:
        op = self.node.op
        return int(self.weights.shape[1] * op.groups if isinstance(op, ops.Conv) else self.weights.shape[-2])

    @property
    def matrices(self) -> Array:
        """The weights as [..., K, N]; a convolution has a matrix for each group."""
        op, w = self.node.op, self.weights.astype(FLOAT32, copy=False)
        return w.reshape(op.groups, len(w) // op.groups, -1).swapaxes(1, 2) if isinstance(op, ops.Conv) else w

    def from_matrices(self, matrices: Array) -> Array:
        return matrices.swapaxes(1, 2).reshape(self.weights.shape) if isinstance(self.node.op, ops.Conv) else matrices

    def along_k(self, numbers: Array) -> Array:
        """A number for each channel, lined up with `matrices`."""
        op, numbers = self.node.op, numbers.astype(FLOAT32)
        if isinstance(op, ops.Conv):
            return numbers.repeat(self.weights[0, 0].size).reshape(op.groups, -1, 1)
        return numbers[:, None]

    def along_n(self, numbers: Array, result: Value) -> Value:
        """[..., 1, N], lined up with the layer's result."""
        is_conv = isinstance(self.node.op, ops.Conv)
        return self.by_channel(numbers, result) if is_conv else build.constant(numbers, FLOAT32)

    def channel_axis(self, x: Value) -> int:
        return 1 if isinstance(self.node.op, ops.Conv) and not self.node.op.channels_last else x.rank - 1

    def operand(self, x: Value) -> Value:
        shape = list(x.shape)
        shape[self.channel_axis(x)] = self.channels  # it may be a symbol
        return build.cast(build.reshape(x, shape), FLOAT32)

    def by_channel(self, numbers: Array, like: Value) -> Value:
        shape = [-1 if axis == self.channel_axis(like) else 1 for axis in range(like.rank)]
        return build.constant(numbers.reshape(shape), FLOAT32)


def watcher(graph: Graph) -> Callable[[Node, tuple[Value, ...]], Iterator[tuple[str, Value, int]]]:
    """Calibration watches each layer's input."""
    layers = {layer.node: layer for layer in _layers(graph)}

    def watched(node: Node, inputs: tuple[Value, ...]) -> Iterator[tuple[str, Value, int]]:
        if layer := layers.get(node):
            yield layer.name, layer.operand(inputs[0]), layer.channel_axis(inputs[0])

    return watched


def quantize(graph: Graph, ranges: Mapping[str, Array], target: Target) -> Graph:
    """`ranges` has the minimum, maximum and mean input of each channel. A layer that it lacks stays as it is."""
    layers = {layer.node: layer for layer in _layers(graph) if layer.name in ranges}
    # Without VNNI, x86 multiplies bytes twice as fast if no pair of products passes 16 bits.
    max_weight = target.max_int8_weight

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if (layer := layers.get(node)) is None:
            return None
        return _quantized_layer(layer, layer.operand(inputs[0]), ranges[layer.name], max_weight)

    return rebuild(graph, visit, regions=lambda region: quantize(region, ranges, target))


def _quantized_layer(layer: _Layer, x: Value, seen: Array, max_weight: int) -> Value | None:
    lows, highs, mean = seen.astype(np.float64)
    if (grid := _quantization_grid(np.minimum(lows, 0), np.maximum(highs, 0))) is None:
        return None
    steps, zero = grid
    with np.errstate(all="ignore"):
        exact = layer.matrices * layer.along_k(steps)
        scales = np.abs(exact).max(-2, keepdims=True) / max_weight
        factors = (1 / steps).astype(FLOAT32)
    if not (np.isfinite(scales).all() and np.isfinite(factors).all()):
        return None
    exact /= np.where(scales > 0, scales, 1)
    rounded = np.rint(exact).clip(-max_weight, max_weight)
    # Inputs do not average 0, so the weights' rounding would shift each output by this.
    shifts = ((rounded - exact) * layer.along_k(mean / steps)).sum(-2, keepdims=True) * scales

    scaled = build.elementwise("round", build.mul(x, layer.by_channel(factors, x)))
    quantized = build.cast(build.add(scaled, zero), np.uint8)
    weights = build.constant(layer.from_matrices(rounded.astype(np.int8)))
    sums = build.apply(layer.node.op, build.sub(build.cast(quantized, INT32), zero), build.cast(weights, INT32))
    scale, bias = (layer.along_n(y, sums) for y in (scales, -shifts))
    with build.implicit_casts():
        return build.cast(build.add(build.mul(build.cast(sums, FLOAT32), scale), bias), layer.node.output.dtype)


def _quantization_grid(lows: Array, highs: Array) -> tuple[Array, int] | None:
    """Each channel's scale, and the zero point.

    With one scale, a few wide channels would leave the rest too few levels. With a scale that fits each, the weights,
    which absorb the scales, would have that trouble. So each scale is proportional to the square root of the range.
    """
    widths = np.maximum(-lows, highs)
    if not widths.any():
        return None
    balance = np.sqrt(np.maximum(widths, np.median(widths[widths > 0])))
    low, high = (lows / balance).min(), (highs / balance).max()
    return balance * (high - low) / 255, round(-255 * low / (high - low))


def _layers(graph: Graph) -> Iterator[_Layer]:
    """The matmuls and dense convolutions of an activation with float weights."""
    fixed: set[Node] = set()
    quantized: set[Node] = set()
    for node in graph.nodes:
        if node.op.is_effect or isinstance(node.op, ops.Input | ops.Sizes):
            continue
        if all(x.node in fixed for x in node.inputs) and not dims.symbols_of(*node.output.shape):
            fixed.add(node)
            if node.output.dtype.itemsize == 1 or any(x.node in quantized for x in node.inputs):
                quantized.add(node)
        elif isinstance(node.op, ops.MatMul | ops.Conv):
            w = node.inputs[1]
            if w.node in fixed and w.node not in quantized and _is_quantizable(node, w):
                try:
                    (weights,) = evaluate(Graph((), (w,)), [])
                except (KeyError, InputError, CheckFailed):
                    continue  # An attribute holds a symbol, or the fault is for the run to report.
                yield _Layer(node, weights)


def _is_quantizable(node: Node, w: Value) -> bool:
    if dtypes.compute_type(w.dtype) != FLOAT32 or 0 in w.shape:
        return False
    if isinstance(node.op, ops.Conv):
        return dims.at_most(_MIN_CHANNELS, w.shape[1]) and dims.at_most(dims.product(w.shape[1:]), _MAX_K)
    return dims.at_most(2, w.shape[-2]) and dims.at_most(w.shape[-2], _MAX_K)
