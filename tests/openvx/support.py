"""Small networks, and short ways to run them."""

import numpy as np

from chervil.devices.openvx.partition import Partition
from chervil.devices.openvx.routes import route_of
from chervil.ir import build, composites, ops
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, originating, sorted_nodes
from chervil.passes import optimize


def given(*shape, name="x"):
    return build.parameter(name, np.float32, shape)


def noise(*shape, size=1, seed=0):
    return (np.random.default_rng([seed, *shape]).uniform(-1, 1, shape) * size).astype(np.float32)


def weights(*shape, size=1):
    return build.constant(noise(*shape, size=size, seed=1))


def graph_of(*outputs):
    inputs = [x.output for x in sorted_nodes(y.node for y in outputs) if isinstance(x.op, ops.Input)]
    return Graph(tuple(inputs), outputs, tuple(f"y{n or ''}" for n in range(len(outputs))))


def conv(x, outputs, taps=3, stride=1, pads=(1, 1), groups=1, name="conv", channels_last=False):
    op = ops.Conv(ops.Window((stride,) * 2, (1, 1), (pads,) * 2), groups, channels_last)
    channels = x.shape[-1 if channels_last else 1] // groups
    with originating(name):
        sums = build.apply(op, x, weights(outputs, channels, taps, taps, size=2 / taps / channels**0.5))
        return build.add(sums, weights(*([1, 1, 1, outputs] if channels_last else [1, outputs, 1, 1]), size=0.2))


def named(name, function, *operands):
    with originating(name):
        return build.elementwise(function, *operands)


def small_cnn(batch=2, softmax=True):
    """Uneven padding, ReLU6, a residual, both poolings and a classifier."""

    def pool(function, x):
        return build.apply(ops.Pool(function, (1, 1, 2, 2), ops.Window((1, 1, 2, 2), (1,) * 4, ((0, 0),) * 4)), x)

    x = conv(given(batch, 3, 16, 16), 4, stride=2, pads=(0, 1), name="first")
    x = named("six", "min", named("relu", "max", x, 0), 6)
    x = pool("max", named("residual", "add", x, conv(x, 4, name="second")))
    with originating("classifier"):
        x = build.reshape(build.div(pool("add", x), 4), (batch, 16))
        x = build.add(build.matmul(x, weights(16, 5, size=0.5)), weights(5))
        return graph_of(build.apply(composites.Softmax(1), x) if softmax else x)


def split(graph, route, **faults):
    return Partition(optimize(graph), route_of(route, {name.replace("_", " "): why for name, why in faults.items()}))


def feed_for(graph, size=1, seed=0):
    return {x.op.name: noise(*x.shape, size=size, seed=seed + n) for n, x in enumerate(graph.inputs)}


def error_of(outputs, graph, feed):
    """As a share of the largest right value."""
    pairs = zip(outputs.values(), evaluate(graph, list(feed.values())), strict=True)
    return max(np.abs(got - right).max() / np.abs(right).max() for got, right in pairs)
