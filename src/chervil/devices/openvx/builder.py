"""Collects the tensors and nodes of one OpenVX graph, in float32 or in Q7.8.

In Q7.8 a tensor holds each value times a scale of its own. That is 1, unless calibration has found the values' size.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from chervil.devices.openvx.network import (
    MAX_RAW,
    ONE,
    LayerSum,
    Network,
    Origin,
    OverflowLimit,
    Piece,
    VxCall,
    VxPort,
    VxTensor,
)
from chervil.ir import dims, ops
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Value
from chervil.passes import magnitudes
from chervil.passes.constants import array_of

_RANGE = (MAX_RAW - 1) / ONE
# For inputs that are larger than those of the calibration. In a layer's long sums, headroom costs more precision.
_HEADROOM, _LAYER_HEADROOM = 8, 3
_MAX_SCALE = 2.0**20
MAX_AXES = 4


class Declined(Exception):
    """A rule does not apply. The message says why, as the reason for a CPU fallback."""


def expect(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


class VxValue(NamedTuple):
    """A tensor of the graph."""

    position: int
    shape: tuple[int, ...]  # the slowest axis first, as in a Graph
    scale: float


def shape_of(x: Value) -> tuple[int, ...]:
    return tuple(dims.evaluate(size, {}) for size in x.shape)


def dimension_of(axis: int, rank: int) -> int:
    """OpenVX counts from the fastest. A 3-D tensor is an image with one row, so its channels are where layers look."""
    return (3, 2, 0)[axis] if rank == 3 else rank - 1 - axis


class VxBuilder:
    def __init__(self, is_fixed: bool, found: Mapping[str, float]) -> None:
        self.is_fixed = is_fixed
        self.operands: list[Value] = []  # one for each input
        self.origin: Origin = ()  # of the operator in hand
        self.results: dict[Value, VxValue] = {}
        self._magnitudes = found
        self._rescaled: dict[tuple[Value, float], VxValue] = {}
        self._tensors: list[VxTensor] = []
        self._calls: list[VxCall] = []
        self._inputs: list[VxPort] = []
        self._limits: list[OverflowLimit] = []
        self._sums: list[LayerSum] = []
        self._weights = bytearray()

    def scale_for(self, *values: Value) -> float:
        """A scale that fits all the values. It is no finer than any that they have, which would gain nothing."""
        variables = [self._magnitudes.get(magnitudes.name_of(x)) for x in values if not is_constant(x)]
        scales = [1.0 if size is None else self._fitting(size * _HEADROOM) for size in variables]
        scales += [self.results[x].scale for x in values if x in self.results]
        return min(scales + [self._max_scale_for(array_of(x)) for x in values if is_constant(x)])

    def tensor(self, x: Value, scale: float | None = None) -> VxValue:
        """With this scale, or else with whichever it has."""
        if is_constant(x):
            return self.constant(array_of(x), scale)
        made = self.results.get(x)
        if made and scale in (None, made.scale):
            return made
        scale = scale or self.scale_for(x)
        if (x, scale) not in self._rescaled:
            one = np.ones((1,) * x.rank, FLOAT32)
            tensor = self.multiply(made, self.constant(one, 1), scale) if made else self._input(x, scale)
            self._rescaled[x, scale] = tensor
        return self._rescaled[x, scale]

    def constant(self, array: Array, scale: float | None = None) -> VxValue:
        """Without a scale, it takes the finest."""
        scale = scale or self._max_scale_for(array)
        tensor = self._new(array.shape, scale, len(self._weights))
        self._weights += self._stored(array, scale).tobytes()
        return tensor

    def node(
        self, function: str, arguments: Sequence[Any], shape: Sequence[int], scale: float, after: Any = ()
    ) -> VxValue:
        """Its result stands between `arguments` and those `after` it."""
        result = self._new(shape, scale)
        given = [{"tensor": x.position} if isinstance(x, VxValue) else x for x in (*arguments, result, *after)]
        self._calls.append(VxCall(function, given))
        return result

    def activation(self, function: str, x: VxValue, a: float = 1.0) -> VxValue:
        return self.node("vxActivationLayer", [x, f"VX_NN_ACTIVATION_{function}", a, 1.0], x.shape, x.scale)

    def combine(self, function: str, a: VxValue, b: VxValue) -> VxValue:
        """By "Add" or "Subtract", for one scale. Only the second operand may repeat."""
        return self.limited(self.node(f"vxTensor{function}Node", [a, b, "policy"], a.shape, a.scale))

    def multiply(self, a: VxValue, b: VxValue, scale: float) -> VxValue:
        arguments = [a, b, {"scalar": scale / a.scale / b.scale}, "policy", "VX_ROUND_POLICY_TO_NEAREST_EVEN"]
        return self.limited(self.node("vxTensorMultiplyNode", arguments, a.shape, scale))

    def limited(self, x: VxValue, threshold: int = MAX_RAW) -> VxValue:
        self._limits += [OverflowLimit(x.position, threshold, self.origin)] * self.is_fixed
        return x

    def layer(
        self,
        function: str,
        layer: Value,
        x: Value,
        weights: Array,
        bias: Array | None,
        settings: Sequence[Any],
        scale: float | None = None,
    ) -> VxValue:
        """A convolution or a matmul, whose weights are [outputs, channels, *taps]. `scale` is its input's."""
        biases = np.zeros(len(weights), FLOAT32) if bias is None else np.broadcast_to(bias, len(weights))
        weight_scale = 1.0
        if scale is None and (norm := self._magnitudes.get(magnitudes.name_of_norm(layer))):
            # The product of the two scales is the result's, and decides what a driver loses of each term. Their ratio
            # makes rounding the input cost as much as rounding the weights.
            gain = max(_gain(weights), 1 / _MAX_SCALE)
            size = self._magnitudes.get(magnitudes.name_of(layer), gain * norm)
            product = self._fitting((size + float(np.abs(biases).max())) * _LAYER_HEADROOM)
            scale = math.sqrt(product * gain / norm)
            weight_scale = product / scale
        tensor = self.tensor(x, scale)
        if scale is None:  # a pooling's sum is held coarsely, which the result need not be
            weight_scale = max(1, 1 / tensor.scale)
        weight_scale = min(weight_scale, self._max_scale_for(weights), self._max_scale_for(biases) / tensor.scale)
        scale = tensor.scale * weight_scale
        operands = [tensor, self.constant(weights, weight_scale), self.constant(biases, scale)]
        result = self.node(function, [*operands, *settings], shape_of(layer), scale)
        if self.is_fixed:
            pixels = math.prod(tensor.shape[2:]) if isinstance(layer.op, ops.Conv) else 1
            bounds = _gain(self._stored(weights, weight_scale)) / ONE, float(np.abs(self._stored(biases, scale)).max())
            self._sums.append(
                LayerSum(tensor.position, result.position, weights.shape[1], pixels, *bounds, self.origin)
            )
        return result

    def finish(self, outputs: Sequence[Value], origin: Origin, rules: Sequence[str]) -> Piece:
        results = [(x, self.results[x]) for x in outputs]
        ports = [VxPort(y.position, shape_of(x), x.dtype.name, y.scale, x.node.origin) for x, y in results]
        seen = {x.tensor for x in (*self._inputs, *ports)} | {x.tensor for x in self._limits}
        seen.update(position for x in self._sums for position in (x.input, x.output))
        tensors = [x._replace(is_virtual=x.offset is None and n not in seen) for n, x in enumerate(self._tensors)]
        network = Network(
            tensors, self._inputs, ports, origin, rules, self._calls, (), self.is_fixed, self._limits, self._sums
        )
        return Piece(network, np.frombuffer(self._weights, np.uint8))

    def _new(self, shape: Sequence[int], scale: float, offset: int | None = None) -> VxValue:
        expect(len(shape) <= MAX_AXES, f"vx_khr_nn takes at most {MAX_AXES} axes")
        sizes = (*shape[:2], 1, shape[2]) if len(shape) == 3 else tuple(shape)
        self._tensors.append(VxTensor(sizes[::-1] or (1,), offset))
        return VxValue(len(self._tensors) - 1, tuple(shape), scale)

    def _input(self, x: Value, scale: float) -> VxValue:
        tensor = self._new(shape_of(x), scale)
        self.operands.append(x)
        self._inputs.append(VxPort(tensor.position, tensor.shape, x.dtype.name, scale, self.origin))
        return tensor

    def _stored(self, array: Array, scale: float) -> Array:
        return np.rint(array * np.float32(scale * ONE)).astype("<i2") if self.is_fixed else array * np.float32(scale)

    def _max_scale_for(self, array: Array) -> float:
        size = float(np.abs(array).max())
        expect(math.isfinite(size) or not self.is_fixed, "Q7.8 holds no infinity and no NaN")
        return 2.0 ** math.floor(math.log2(self._fitting(size)))

    def _fitting(self, size: float) -> float:
        return _RANGE / max(size, _RANGE / _MAX_SCALE) if self.is_fixed else 1.0


def is_constant(x: Value) -> bool:
    return isinstance(x.op, ops.Constant)


def _gain(weights: Array) -> float:
    """The largest output for an input whose pixels have norm 1."""
    taps = weights.reshape(*weights.shape[:2], -1).astype(np.float64)
    return float(np.linalg.norm(taps, axis=1).sum(axis=1).max())
