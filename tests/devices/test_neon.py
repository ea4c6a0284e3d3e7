"""NEON kernels and the native interpreter, exported, linked into a small C program and run under qemu-user."""

import re

import ml_dtypes
import numpy as np
import pytest
from kernel_harness import assert_close, graph_of, inputs_for, weights
from lower.test_quantized import centred, quantized
from native_programs import Machine, exported
from quantized_blocks import linear, rounded, table

from chervil.deploy.native.platforms import platform_for
from chervil.devices.cpu import Cpu
from chervil.ir import build, composites, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.target import Numerics
from chervil.lower import lower

N = Symbol("n")


def run_on(arm, graph, inputs, isa="neon", **choices):
    return arm.run([(exported(graph, arm.triple, "model", isa, **choices), [inputs])])[0][0]


def every_schedule(x):
    def conv(y, w, stride=1, groups=1):
        return build.apply(ops.Conv(ops.Window((stride,) * 2, (1, 1), ((1, 1),) * 2), groups, True), y, w)

    dense = build.maximum(conv(x, weights(18, 3, 3, 3), stride=2), 0)
    winograd = build.elementwise("tanh", build.mul(conv(dense, weights(21, 18, 3, 3)), 0.02))
    depthwise = conv(winograd, weights(21, 1, 3, 3), groups=21)
    window = ops.Window((1, 2, 2, 1), (1,) * 4, ((0, 0), (1, 1), (1, 1), (0, 0)))
    pooled = build.apply(ops.Pool("max", (1, 3, 3, 1), window), depthwise)
    tokens = build.apply(composites.Normalize(2, 1e-5), build.reshape(pooled, (N, 30, 21)))
    attended = build.apply(composites.Attention(0.2), tokens, tokens, tokens)
    hidden = build.elementwise("gelu", build.matmul(attended, weights(21, 70)))
    return dense, winograd, depthwise, attended, hidden, build.apply(composites.Softmax(2), hidden)


@pytest.mark.parametrize("on", ["aarch64", "armv7"])
def test_every_schedule(on, tmp_path, tool):
    graph = graph_of(every_schedule, (N, 19, 23, 3))
    inputs = inputs_for(graph, {N: 3})
    for got, wanted in zip(run_on(Machine(on, tool, tmp_path), graph, inputs), evaluate(graph, inputs), strict=True):
        assert_close(got, wanted, 1e-4)


@pytest.mark.parametrize(("on", "isa"), [("aarch64", "neon"), ("aarch64", "neondot"), ("armv7", "neon")])
def test_int8_matmul(on, isa, tmp_path, tool):
    w = np.random.default_rng(0).choice(np.array([-128, -1, 127], np.int8), (37, 70))

    def matmul(x):
        return build.matmul(build.sub(build.cast(x, np.int32), 9), build.cast(build.constant(w), np.int32))

    x = w.T.view(np.uint8).copy()
    (got,) = run_on(Machine(on, tool, tmp_path), graph_of(matmul, (N, 37), dtype=np.uint8), [x], isa)
    np.testing.assert_array_equal(got, (x.astype(int) - 9) @ w)


def test_i8mm(tmp_path, tool):
    def layers(x, image):
        matrices = (centred(build.constant(quantized((70, n), np.int8))) for n in (5, 48, 70))
        op = ops.Conv(ops.Window((2, 1), (1, 1), ((1, 1), (2, 0))), 2, True)
        filters = centred(build.constant(quantized((22, 9, 3, 3), np.int8)))
        convolved = build.apply(op, centred(image, build.constant(7, np.uint8)), filters)
        return convolved, *(build.matmul(centred(x), w) for w in matrices)

    graph, arm = graph_of(layers, (N, 70), (2, 5, N, 18), dtype=np.uint8), Machine("aarch64", tool, tmp_path)
    feeds = [[quantized((n, 70), np.uint8), quantized((2, 5, n, 18), np.uint8)] for n in (1, 7, 30)]
    for feed, results in zip(
        feeds, arm.run([(exported(graph, arm.triple, "model", "neoni8mm"), feeds)])[0], strict=True
    ):
        for got, wanted in zip(results, evaluate(graph, feed), strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_the_register_tile_of_i8mm_does_not_spill():
    cpu, w = Cpu(platform_for("aarch64-linux-gnu", "neoni8mm").target), weights(512, 96, dtype=np.int32)
    graph = graph_of(lambda x: build.matmul(centred(x), w), (240, 512), dtype=np.int8)
    blocks = re.split(r"\n\.LBB\w+:|\n\s*(?:b\.|cb)\w+\s", cpu.assembly(lower(graph, cpu.target).kernels[-1]))
    (loop,) = (block for block in blocks if "smmla" in block)
    assert loop.count("smmla") == 32 and not re.search(r"\bq\d+, \[sp|zip|mov\s+v", loop)


def test_bfloat16_matmul(tmp_path, tool):
    w = weights(37, 70)
    graph = graph_of(lambda x: build.matmul(x, w), (N, 37))
    (x,) = inputs_for(graph, {N: 13})
    (got,) = run_on(Machine("aarch64", tool, tmp_path), graph, [x], "neonbf16", numerics=Numerics("bf16"))
    a, b = (y.astype(ml_dtypes.bfloat16).astype(np.float32) for y in (x, w.op.array))
    assert_close(got, a @ b, 2e-6)


def test_the_register_tile_of_armv7_does_not_spill():
    cpu = Cpu(platform_for("armv7-linux-gnueabihf").target)
    (kernel,) = lower(graph_of(lambda x: build.matmul(x, weights(256, 64)), (60, 256)), cpu.target).kernels
    loop = max(re.split(r"\n\.LBB", cpu.assembly(kernel)), key=lambda block: block.count("vmla"))
    assert loop.count("vmla.f32\tq") >= 48 and "vstmia" not in loop


@pytest.mark.parametrize(("on", "isa"), [("aarch64", "neon"), ("aarch64", "neondot"), ("armv7", "neon")])
def test_a_step_of_decoding_on_quantised_blocks(on, isa, tmp_path, tool):
    tables = [table(40, 64, *form) for form in ((4, 32, 8), (6, 16, 30, True), (8, 32, 128))]

    def step(x, cache):
        q = build.reshape(build.slice_axis(x, 0, 0, 1), (4, 1, 16))
        attended = build.apply(composites.Attention(0.3, groups=2, causal=True), q, cache, cache)
        return attended, *(linear(rows, value) for value, _ in tables for rows in (x, build.slice_axis(x, 0, 0, 1)))

    graph = graph_of(step, (7, 64), (2, N, 16))
    inputs = inputs_for(graph, {N: 300})
    attended, *products = run_on(Machine(on, tool, tmp_path), graph, inputs, isa)
    assert_close(attended, evaluate(graph, inputs)[0])
    wanted = (rounded(inputs[0][:rows], value.op.block) @ w.T for value, w in tables for rows in (7, 1))
    for got, product in zip(products, wanted, strict=True):
        assert_close(got, product.astype(np.float32))
