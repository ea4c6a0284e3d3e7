"""Tiny graphs that reach every GPU schedule and every kind of access, for the tools that check generated code."""

import numpy as np
from kernel_harness import graph_of, inputs_for, noise, weights

from chervil.ir import build, composites, ops
from chervil.ir.dims import Symbol

M, N = Symbol("m"), Symbol("n")


def conv(x, w, stride=1, groups=1):
    return build.apply(ops.Conv(ops.Window((stride,) * 2, (1, 1), ((1, 1), (2, 0))), groups, True), x, w)


def quantized_table(n, k, bits, block, zero=0, dtype=np.float16, has_offsets=False):
    op = composites.Dequantize(bits, block, zero)
    codes = np.random.default_rng(n).integers(0, 2**bits, (n, k // op.codes_per_byte, op.codes_per_byte))
    packed = (codes << np.arange(0, 8, 8 // op.codes_per_byte)).sum(-1).astype(np.uint8)
    factors = [noise((n, k // block), dtype, seed) for seed in range(1 + has_offsets)]
    return build.apply(op, *map(build.constant, (packed, *factors)))


def quantized(x, y):
    """Whole words and a ragged one, and a lookup in the same table."""
    tables = quantized_table(20, 96, 4, 32, 8), quantized_table(7, 12, 2, 6, 0, np.float32, True)
    ids = build.cast(build.mul(build.elementwise("tanh", y), 19.9), np.int64)
    products = (build.matmul(a, build.transpose(table, (1, 0))) for a, table in zip((x, y), tables))
    return *products, build.gather(tables[0], [build.slice_axis(ids, 1, 0, 1)])


def matmuls(x, y):
    dequantized = build.mul(build.cast(weights(20, 12, dtype=np.int8), np.float32), weights(1, 12))
    return build.exp(build.matmul(x, weights(20, 36))), build.matmul(x, dequantized), build.matmul(y, x)


def narrow_layers(x):
    """Bytes with a zero point, and a float16 layer."""
    a = build.sub(build.cast(build.cast(build.mul(x, 40), np.uint8), np.int32), 3)
    w, filters = (build.cast(weights(*shape, dtype=np.int8), np.int32) for shape in ((6, 8), (4, 6, 2, 2)))
    halves = build.matmul(build.cast(x, np.float16), weights(6, 8, dtype=np.float16))
    return build.matmul(a, w), conv(a, filters), halves


def convolutions(x):
    pool = ops.Pool("max", (1, 3, 3, 1), ops.Window((1, 2, 2, 1), (1,) * 4, ((0, 0), (1, 1), (1, 1), (0, 0))))
    narrow = conv(build.slice_axis(x, 3, 1, 3), weights(5, 3, 2, 3), 2)
    return conv(x, weights(12, 8, 3, 3)), narrow, conv(x, weights(8, 1, 3, 3), 2, 8), build.apply(pool, x)


def rows(x):
    along = (
        build.apply(op, x) for op in (composites.Softmax(1), composites.Normalize(1, 0.1), ops.Cumulative("add", 1))
    )
    return *along, build.reduce("add", x, [1]), build.reduce("max", x, [0])


def attention(q, k, bias):
    return build.apply(composites.Attention(0.5), q, k, k, bias)


def decoder_attention(q, cache):
    """Lengths from data, on both sides of their range."""
    k = build.cast(build.slice_axis(build.cast(cache, np.float16), 2, 0, N * 9 // 10), np.float32)
    lengths = build.cast(build.mul(build.slice_axis(build.reshape(q, (2, 1, 1, 32 * M)), 3, 0, 1), 50), np.int64)
    return build.apply(composites.Attention(0.5, groups=2, causal=True, window=40, has_lengths=True), q, k, k, lengths)


def moves(x):
    places = build.cast(build.mul(build.elementwise("tanh", x), 2.9), np.int64)
    table, line = weights(3, 4), build.reshape(places, (M * N,))
    found = build.gather(table, [line])
    scattered = (build.scatter(table, found, [line], function) for function in (None, "add"))
    return *scattered, build.pad(
        build.concat([x, build.transpose(build.reshape(x, (N, M)), (1, 0))], 1), [(1, 0), (2, 3)]
    )


def types(x):
    small = (build.cast(x, dtype) for dtype in (bool, np.int8, np.uint16, np.float16, np.uint32, np.uint64))
    whole = build.cast(build.mul(x, 1e12), np.int64)
    functions = (build.elementwise(name, build.elementwise("tanh", x)) for name in ("sin", "asin", "log1p", "gelu"))
    quotient = build.cast(build.div(whole, 12345), np.float32)
    return (
        *small,
        *functions,
        quotient,
        build.elementwise("pow", build.exp(x), x),
        build.div(x, 0.0),
        build.maximum(x, -np.inf),
    )


SAMPLES = {
    "matmuls": (graph_of(matmuls, (M, 20), (N, M)), [{M: 9, N: 5}, {M: 1, N: 2}]),
    "narrow layers": (graph_of(narrow_layers, (1, 3, 2, 6)), [{}]),
    "quantized": (graph_of(quantized, (M, 96), (M, 12)), [{M: 1}, {M: 9}]),
    "convolutions": (graph_of(convolutions, (1, M, N, 8)), [{M: 3, N: 5}]),
    "rows": (graph_of(rows, (M, N)), [{M: 3, N: 37}]),
    "whole rows": (graph_of(rows, (3, 72)), [{}]),
    "attention": (graph_of(attention, (2, M, 8), (2, N, 8), (1, 1, N)), [{M: 1, N: 70}, {M: 5, N: 7}]),
    "decoder attention": (graph_of(decoder_attention, (2, 4, M, 8), (2, 2, N, 8)), [{M: 1, N: 73}, {M: 5, N: 10}]),
    "moves": (graph_of(moves, (M, N)), [{M: 3, N: 11}]),
    "types": (graph_of(types, (M, 4)), [{M: 3}]),
    "odd types": (graph_of(types, (N,)), [{N: 11}]),
}


def feeds(name):
    graph, sizes = SAMPLES[name]
    return [inputs_for(graph, each) for each in sizes]
