"""Matmuls and convolutions that differ only in sizes share a kernel, and each still gets its own answer."""

import random

import numpy as np
import pytest
from kernel_harness import check, on_each, weights

from chervil.ir import build, ops
from chervil.ir.dims import Symbol

N, T = Symbol("n"), Symbol("t")
every_isa = pytest.mark.parametrize("on", [None, "avx512", "avx2", "sse2"])


def layer(x, outputs, taps, stride=1, dilation=1):
    pad = dilation * (taps // 2)
    window = ops.Window((stride,) * (x.rank - 2), (dilation,) * (x.rank - 2), ((pad, pad),) * (x.rank - 2))
    y = build.apply(ops.Conv(window, channels_last=True), x, weights(outputs, x.shape[-1], *[taps] * (x.rank - 2)))
    return build.maximum(build.add(y, weights(outputs)), 0)


def kernels_of(compiled, label):
    names = [launch.kernel for launch in compiled.lowered.plan.launches if launch.label.startswith(label)]
    return len(names), len(set(names))


@every_isa
def test_pointwise_convolutions_share_a_kernel(on):
    def layers(a, b, c):
        return layer(a, 256, 1), layer(b, 128, 1), layer(c, 256, 1)

    shapes = (N, 14, 14, 9), (N, 7, 7, 20), (N, 6, 11, 3)
    assert kernels_of(check(layers, *shapes, on=on, sizes=[{N: 1}, {N: 0}, {N: 3}]), "conv") == (3, 1)


@every_isa
def test_taps_and_dilations_are_arguments(on):
    def layers(x):
        return layer(x, 256, 3), layer(x, 256, 5, dilation=2), layer(x, 128, 7, dilation=3)

    compiled = check(layers, (N, T, 5), on=on, sizes=[{N: 1, T: 1}, {N: 2, T: 4}, {N: 3, T: 37}])
    assert kernels_of(compiled, "conv") == (3, 1)


@every_isa
@pytest.mark.parametrize("outputs", [(128, 256, 128), (131, 135, 139)])
def test_winograd_convolutions_share_a_kernel(on, outputs):
    def layers(*inputs):
        return tuple(layer(x, n, 3) for x, n in zip(inputs, outputs))

    shapes = (N, 6, 9, 16), (N, 8, 7, 19), (N, 7, 6, 24)
    launches, kernels = kernels_of(check(layers, *shapes, on=on, sizes=[{N: 1}, {N: 2}]), "conv_winograd")
    assert launches == 3 and (kernels < 3 or outputs[0] % 2)  # such widths may each get a tile of their own


def test_scalars_that_differ_are_arguments():
    def layers(x):
        return tuple(build.minimum(build.mul(layer(x, 64, 1), scale), limit) for scale, limit in ((2, 3), (5, 0.5)))

    assert kernels_of(check(layers, (2, 6, 6, 8)), "conv") == (2, 1)


@on_each()
def test_on_a_gpu(on):
    def layers(a, b, c):
        return layer(a, 256, 1), layer(b, 128, 1), layer(c, 256, 1), layer(a, 130, 3), layer(b, 134, 5)

    compiled = check(layers, (N, 9, 9, 8), (N, 7, 7, 20), (N, 6, 11, 12), on=on, sizes=[{N: 1}, {N: 3}])
    launches, kernels = kernels_of(compiled, "conv")
    assert (kernels < launches) == (not compiled.gpu.target.tuning.min_workgroups)


def test_what_decides_the_code_keeps_layers_apart():
    def layers(x, y):
        return layer(x, 64, 1), build.exp(build.mul(layer(y, 64, 1), 0.1)), layer(y, 67, 1), layer(y, 64, 1, stride=2)

    assert kernels_of(check(layers, (1, 14, 14, 8), (1, 12, 12, 6)), "conv") == (4, 4)


def test_a_reshape_that_would_need_a_division_keeps_layers_apart():
    def heads(x, count, depth):
        return build.transpose(build.reshape(build.matmul(x, weights(8, count * depth)), (30, count, depth)), (1, 0, 2))

    assert kernels_of(check(lambda x: (heads(x, 2, 64), heads(x, 3, 128)), (30, 8)), "matmul") == (2, 2)


@pytest.mark.parametrize("seed", range(12))
def test_random_families(seed):
    source = random.Random(seed)
    rank, taps, stride = source.choice([1, 2]), source.choice([[1], [2, 3, 5]]), source.choice([[1], [2, 3]])
    lengths = source.choice([[6, 7, 15, 40], [T + 5, 2 * T + 6, 9]])
    shapes = [(N, *source.choices(lengths, k=rank), source.choice([2, 3, 8, 13])) for _ in range(4)]

    def layers(*inputs):
        options = ([128, 256], taps, stride, [1, 2])
        return tuple(layer(x, *map(source.choice, options)) for x in inputs[1:])

    sizes = [{N: 1, T: 0}, {N: 2, T: 11}]
    compiled = check(layers, (T,), *shapes, on=[None, "avx512", "avx2"][seed % 3], sizes=sizes)
    launches, kernels = kernels_of(compiled, "conv")
    assert kernels < launches


@every_isa
@pytest.mark.parametrize("rows", [191, 192, 193, 197, 263, 193 * N])
def test_the_last_tile_of_a_large_matmul_overlaps_the_one_before(on, rows):
    def residual(_, x, y):
        return build.add(build.matmul(x, weights(5, 32)), y)

    check(residual, (N,), (rows, 5), (rows, 32), on=on, sizes=[{N: 1}, {N: 0}, {N: 3}])


@every_isa
@pytest.mark.parametrize("columns", [301, 304, T])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_epilogue_in_a_loop(on, columns, transposed):
    """That of the last panel, or of every panel when an operand is gathered."""

    def residual(x, w, y):
        return build.add(build.matmul(x, w), build.transpose(y, (1, 0)) if transposed else y)

    shapes = (N, 3), (3, columns), (columns, N) if transposed else (N, columns)
    check(residual, *shapes, on=on, sizes=[{N: n, T: t} for n, t in ((1, 1), (4, 64), (17, 75))], dtype=np.float32)
