"""Small networks of well-known kinds come out in the form that lowering wants."""

import numpy as np
import pytest
from graph_text import labels, optimized
from random_graphs import random_array

from chervil.ir import build, composites, dtypes, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph

N, M = Symbol("n"), Symbol("m")
FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class Layers:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def weights(self, *shape):
        return build.constant(random_array(self.generator, np.float32, shape) / 4)

    def conv(self, x, channels, taps=3, stride=1, groups=1):
        window = ops.Window((stride,) * 2, (1, 1), ((taps // 2,) * 2,) * 2)
        y = build.apply(ops.Conv(window, groups), x, self.weights(channels, x.shape[1] // groups, taps, taps))
        return build.add(y, self.weights(channels, 1, 1))

    def block(self, x, channels, **options):
        """Convolution, batch normalisation and ReLU."""
        y = build.sub(self.conv(x, channels, **options), self.weights(channels, 1, 1))
        y = build.mul(build.div(y, self.weights(channels, 1, 1)), self.weights(channels, 1, 1))
        return build.maximum(build.add(y, self.weights(channels, 1, 1)), 0)

    def dense(self, x, width):
        return build.add(build.matmul(x, self.weights(x.shape[-1], width)), self.weights(width))

    def head(self, x):
        return self.dense(build.reshape(build.mean(x, [2, 3]), x.shape[:2]), 5)


def pool(x, stride):
    return build.apply(ops.Pool("max", (1, 1, 3, 3), ops.Window((1, 1, stride, stride), (1,) * 4, RING)), x)


RING = ((0, 0), (0, 0), (1, 1), (1, 1))


def residual(net, x):
    x = pool(net.block(x, 4), 2)
    for _ in range(2):
        x = build.maximum(build.add(net.conv(net.block(x, 4, groups=4), 4), x), 0)
    return net.head(x)


def inception(net, x):
    x = net.block(x, 4)
    padded = build.slice_axis(build.slice_axis(build.pad(x, RING, 1), 2, 0, 8), 3, 2, 6)
    return net.head(net.block(build.concat([net.block(x, 2, taps=1), net.block(x, 3), pool(x, 1), padded], 1), 4))


def unet(net, x):
    top = net.block(x, 4)
    low = net.block(top, 5, stride=2)
    n, c, h, w = low.shape
    repeated = build.reshape(build.broadcast(build.reshape(low, (n, c, h, 1, w, 1)), (n, c, h, 2, w, 2)), (n, c, 8, 6))
    gathered = build.gather(low, [build.constant(np.arange(8) // 2)], 2)
    gathered = build.gather(gathered, [build.constant(np.arange(6) // 2)], 3)
    return net.head(build.apply(composites.Softmax(1), net.conv(build.concat([top, repeated, gathered], 1), 3)))


def squeeze_excite(net, x):
    x = net.block(x, 4)
    x = build.mul(x, build.elementwise("sigmoid", net.conv(net.block(build.mean(x, [2, 3]), 2, taps=1), 4, taps=1)))
    gate = net.dense(build.reshape(build.mean(x, [2, 3]), x.shape[:2]), 4)
    x = build.mul(build.reshape(gate, (*gate.shape, 1, 1)), x)
    return net.head(net.block(build.mul(net.conv(x, 1), x), 4))


def convnext(net, x):
    x = composites.Normalize(1, 0.25).decompose(net.conv(x, 4, stride=2))
    for _ in range(2):
        y = build.apply(composites.Normalize(3, 0.25), build.transpose(net.conv(x, 4, groups=4), LAST))
        y = net.dense(build.elementwise("gelu", net.dense(y, 8)), 4)
        x = build.add(x, build.transpose(build.mul(y, net.weights(4)), FIRST))
    return net.head(x)


def patches(net, x):
    y = net.conv(x, 4, stride=2)
    tokens = build.transpose(build.reshape(y, (*y.shape[:2], 12)), (0, 2, 1))
    first = build.broadcast(net.weights(1, 1, 4), (x.shape[0], 1, 4))
    return net.dense(build.add(build.concat([first, tokens], 1), net.weights(1, 13, 4)), 3)


def input_is_added(net, x):
    return net.head(net.conv(build.add(x, net.conv(net.block(x, 4), 3)), 4))


@pytest.mark.parametrize("batch", [N, 1])
@pytest.mark.parametrize("network", [residual, inception, unet, squeeze_excite, convnext, patches, input_is_added])
def test_only_the_input_is_transposed(network, batch):
    x = build.parameter("x", np.float32, (batch, 3, 8, 6))
    result, _ = optimized(Graph((x,), (network(Layers(), x),)))
    assert [node.inputs for node in result.nodes if isinstance(node.op, ops.Transpose)] == [(x,)]
    assert all(node.op.channels_last for node in result.nodes if isinstance(node.op, ops.Conv))


@pytest.mark.parametrize("batch", [N, 1])
def test_an_upsampled_signal_needs_no_transpose(batch):
    net, window = Layers(), ops.Window((1,), (1,), ((1, 1),))
    x = build.parameter("x", np.float32, (batch, M, 2))
    phases = build.apply(ops.Conv(window), build.move_axis(x, 2, 1), net.weights(12, 2, 2))
    y = build.reshape(build.move_axis(build.reshape(phases, (batch, 3, 4, M + 1)), 2, 3), (batch, 3, 4 * M + 4))
    y = build.add(build.slice_axis(y, 2, 2, 4 * M), net.weights(3, 1))
    y = build.add(build.apply(ops.Conv(window), build.maximum(y, 0), net.weights(3, 3, 3)), y)
    assert "transpose" not in labels(optimized(Graph((x,), (build.move_axis(y, 1, 2),)))[0])


def dequantized(quantized, scale, zero):
    return build.mul(build.cast(build.sub(build.cast(quantized, np.int32), zero), np.float32), scale)


def requantized(x):
    return dequantized(build.cast(build.add(build.elementwise("round", build.div(x, 0.25)), 100), np.uint8), 0.25, 100)


class QuantizedLayers(Layers):
    def weights(self, *shape):
        scales = 0.5 ** self.generator.integers(6, 9, (shape[0], *[1] * (len(shape) - 1)))
        quantized = build.constant(self.generator.integers(-128, 128, shape, np.int8))
        return dequantized(quantized, build.constant(scales, np.float32), 0)


def test_a_quantised_network_multiplies_and_moves_only_integers():
    net, x = QuantizedLayers(), build.parameter("x", np.float32, (N, 3, 8, 6))
    y = requantized(pool(requantized(net.conv(requantized(x), 4)), 2))
    y = requantized(build.add(requantized(net.conv(y, 4, groups=4)), y))
    y = build.matmul(requantized(build.reshape(y, (N, 48))), build.move_axis(net.weights(5, 48), 0, 1))
    result, _ = optimized(Graph((x,), (y,)))
    kinds = ("transpose", "conv", "pool", "reshape", "matmul")
    assert [f"{node.op.label} {node.output.dtype}" for node in result.nodes if node.op.label in kinds] == [
        *("transpose uint8", "conv int32", "pool uint8", "conv int32"),
        *("transpose uint8", "reshape uint8", "matmul int32"),
    ]
    assert labels(result).count("round") == 4


@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "uint8"])
@pytest.mark.parametrize("block", [None, 32])
def test_quantised_weights_beside_float_activations_stay_narrow(name, block):
    net, dtype, x = Layers(), dtypes.from_name(name), build.parameter("x", np.float32, (N, 256))

    def spread(array):
        rows = build.constant(array[:, : 256 // (block or 256), None])
        return build.reshape(build.broadcast(rows, (300, 8, block)) if block else rows, (300, 256 if block else 1))

    def layer():
        quantized = build.constant(net.generator.integers(0, 256, (300, 256)).astype(dtype))
        zeros = build.cast(spread(net.generator.integers(0, 8, (300, 8)).astype(dtype)), np.int32)
        w = dequantized(quantized, spread(random_array(net.generator, np.float32, (300, 8))), zeros)
        return build.mul(build.add(build.matmul(x, build.move_axis(w, 0, 1)), net.weights(300)), net.weights(300))

    result, _ = optimized(Graph((x,), (layer(), layer())))
    constants = [node.op.array for node in result.nodes if isinstance(node.op, ops.Constant)]
    large = [array for array in constants if array.size >= 300 * 128]
    assert {array.dtype for array in large} == {np.dtype(np.uint8) if block else dtype}
    assert sum(array.nbytes for array in large) == 2 * 300 * 32 * (dtypes.bits_of(dtype) if block else 8)


@pytest.mark.parametrize("batch", [N, 1])
def test_a_channels_last_model_keeps_no_transposes(batch):
    net = Layers()
    y = x = build.parameter("x", np.float32, (batch, 8, 6, 3))
    for layer in (lambda y: net.conv(build.pad(y, RING, 1), 4), lambda y: pool(y, 2), lambda y: net.block(y, 4)):
        y = build.maximum(build.transpose(layer(build.transpose(y, FIRST)), LAST), -1)
    assert "transpose" not in labels(optimized(Graph((x,), (y,)))[0])


def test_batch_normalisation_leaves_one_bias():
    x = build.parameter("x", np.float32, (N, 3, 8, 6))
    result, _ = optimized(Graph((x,), (Layers().block(x, 4),)))
    assert labels(result) == ["transpose", "conv", "add", "max", "transpose"]


@pytest.mark.parametrize(("batch", "length"), [(N, M), (1, 5), (N, 1)])
def test_attention_reads_views_of_one_matmul(batch, length):
    net = Layers()
    x = build.parameter("x", np.float32, (batch, length, 6))
    q, k, v = (build.transpose(build.reshape(net.dense(x, 6), (batch, length, 2, 3)), (0, 2, 1, 3)) for _ in range(3))
    keys = build.reshape(build.transpose(build.reshape(k, (2 * batch, length, 3)), (0, 2, 1)), (batch, 2, 3, length))
    kept = build.broadcast(build.constant(np.ones((1, 1, 1, 1), bool)), (batch, 1, length, length))
    mask = build.where(kept, build.scalar(0, x.dtype), -3.4e38)
    weights = build.apply(composites.Softmax(3), build.add(build.matmul(build.mul(q, 0.7), build.mul(keys, 0.7)), mask))
    y = build.matmul(build.where(build.is_nan(weights), 0, weights), v)
    result, _ = optimized(Graph((x,), (y,)))
    assert [name for name in labels(result) if name not in ("slice", "reshape", "transpose")] == [
        *("matmul", "add", "attention")
    ]
    assert len(result.outputs[0].node.inputs) == 3
