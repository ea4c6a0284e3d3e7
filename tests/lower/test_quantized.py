"""Matmuls of 8-bit integers, and of weights that are stored narrower than they are used."""

import gpus
import ml_dtypes
import numpy as np
import pytest
from kernel_harness import check, compile_for, noise, on_each, on_each_kind

from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph

M = Symbol("m")
every_machine = on_each_kind("avx512vnni", "avx512", "avxvnni", "avx2", "sse2")


def quantized(shape, dtype, seed=0):
    """Mostly the extremes, whose neighbouring products overflow 16 bits."""
    info, rng = ml_dtypes.iinfo(dtype), np.random.default_rng(seed)
    return np.asarray(rng.integers(3 * info.min - info.max, 4 * info.max, shape).clip(info.min, info.max)).astype(dtype)


def centred(x, zero=None):
    x = build.cast(x, np.int32)
    return x if zero is None else build.sub(x, build.cast(zero, np.int32))


@every_machine
@pytest.mark.parametrize(
    ("left", "right", "zero"), [(np.uint8, np.int8, 0), (np.int8, np.int8, 0), (np.uint8, np.uint8, 3)]
)
def test_integer_matmul(on, left, right, zero):
    x, x_zero = build.parameter("x", left, (M, 37)), build.parameter("zero", left, ())
    w = centred(build.constant(quantized((37, 70), right)), build.constant(np.full(70, zero, right)))
    compiled = compile_for(Graph((x, x_zero), (build.matmul(centred(x, x_zero), w),)), on)
    for rows in (0, 1, 7, 31):
        compiled.check([quantized((rows, 37), left, 1), quantized((), left, rows)])
    assert on in gpus.KINDS or compiled.labels[-1].startswith("matmul_int8")
    assert max(x.nbytes for x in compiled.lowered.plan.constants) <= 2 * 40 * 128  # with the widest panels' padding


@every_machine
@pytest.mark.parametrize("limit", [64, 65])
def test_weights_of_reduced_range_do_not_saturate(on, limit):
    x = build.parameter("x", np.uint8, (7, 64))
    w = build.constant(quantized((64, 40), np.int8).clip(-limit, limit))
    compile_for(Graph((x,), (build.matmul(centred(x), centred(w)),)), on).check([quantized((7, 64), np.uint8, 1)])


@every_machine
def test_integer_matmul_of_two_inputs_with_a_zero_point_for_each_row(on):
    shapes = [(2, 5, M), (2, 5, 1), (2, M, 19)]
    a, zero, b = (build.parameter("", np.uint8, shape) for shape in shapes)
    compiled = compile_for(Graph((a, zero, b), (build.matmul(centred(a, zero), centred(b)),)), on)
    for k in (0, 1, 6, 33):
        compiled.check([quantized([k if n == M else n for n in shape], np.uint8) for shape in shapes])
    assert on in gpus.KINDS or compiled.labels[-1] == "matmul_int8"


@every_machine
@pytest.mark.parametrize(("channels", "outputs", "groups"), [(3, 20, 1), (16, 24, 1), (10, 6, 2), (12, 12, 12)])
def test_integer_convolution_pads_with_the_zero_point(on, channels, outputs, groups):
    x = build.parameter("x", np.int8, (2, channels, 6, M))
    op = ops.Conv(ops.Window((2, 1), (1, 1), ((1, 1), (2, 0))), groups)
    w = centred(build.constant(quantized((outputs, channels // groups, 3, 3), np.int8)))
    compiled = compile_for(Graph((x,), (build.apply(op, centred(x, build.constant(-7, np.int8)), w),)), on)
    compiled.check([quantized((2, channels, 6, 11), np.int8)])
    kind = "conv_depthwise" if groups == 12 else "conv" if on in gpus.KINDS else "conv_int8"
    assert any(label.startswith(kind) for label in compiled.labels)


def test_wider_integers_do_not_take_the_8_bit_kernel():
    w = build.constant(quantized((9, 9), np.int16).astype(np.int32))
    assert "matmul" in check(lambda x: build.matmul(centred(x), w), (4, 9), dtype=np.int8).labels


def dequantized(shape, dtype):
    grain = (*shape[:-1], 1)
    whole = centred(build.constant(quantized(shape, dtype)), build.constant(quantized(grain, dtype, 1)))
    return build.mul(build.cast(whole, np.float32), build.constant(noise(grain)))


@on_each("avx512", "avx2")
@pytest.mark.parametrize(
    ("dtype", "block", "bytes_each"), [(ml_dtypes.uint4, 32, 0.5), (ml_dtypes.int4, 16, 0.5), (np.int8, 96, 1)]
)
def test_quantised_weights_stay_quantised(on, dtype, block, bytes_each):
    w = build.transpose(build.reshape(dequantized((64, 96 // block, block), dtype), (64, 96)), (1, 0))
    compiled = check(lambda x: build.matmul(x, w), (M, 96), on=on, sizes=[{M: 1}, {M: 7}, {M: 23}, {M: 200}])
    assert set(compiled.labels) == {"matmul_dequantizing"}
    (stored,) = (x for x in compiled.lowered.plan.constants if x.dtype == np.uint8)
    assert stored.nbytes == 64 * 96 * bytes_each


def test_a_convolution_reads_quantised_weights():
    w = build.reshape(dequantized((10, 45), np.uint8), (10, 5, 3, 3))
    op = ops.Conv(ops.Window((1, 1), (1, 1), ((0, 0), (0, 0))), 1, True)
    assert check(lambda x: build.apply(op, x, w), (1, 6, 7, 5)).labels == ["conv_dequantizing"]


@pytest.mark.parametrize("exact", [True, False])
def test_weights_take_16_bits_only_when_that_loses_nothing(exact):
    w = noise((300, 200)).astype(ml_dtypes.bfloat16).astype(np.float32)
    w[-1, -1] += 0 if exact else 1e-3
    compiled = check(lambda x: build.matmul(x, build.constant(w)), (M, 300), sizes=[{M: 1}, {M: 9}])
    assert compiled.lowered.plan.constants[0].itemsize == (2 if exact else 4)


@pytest.mark.parametrize("isa", ["avx512vnni", "avx2", "sse2"])
@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -128), (np.int8, 19), (np.uint8, 0), (np.uint8, 131)])
def test_requantised_layers_round_ties_to_even_and_saturate(isa, dtype, zero):
    def layer(codes, zero, k):
        w = np.zeros((k, 20), np.int8)
        w[np.arange(20) % k, np.arange(20)] = np.arange(-9, 11)
        return build.mul(
            build.cast(build.matmul(centred(codes, build.constant(zero)), build.constant(w, np.int32)), "f"), 0.5
        )

    def requantized(x):
        return build.cast(build.add(build.elementwise("round", x), zero), dtype)

    def dequantized(codes):
        return build.mul(build.cast(centred(codes, build.constant(zero)), np.float32), 0.25)

    x = build.parameter("x", np.uint8, (256, 8))
    first = requantized(layer(x, 100, 8))
    pooled = build.apply(ops.Pool("max", (2, 1), ops.Window((1, 1), (1, 1), ((1, 0), (0, 0)))), first)
    second = requantized(layer(pooled, zero, 20))
    total = requantized(build.div(build.add(dequantized(second), dequantized(first)), 0.3))
    compiled = compile_for(Graph((x,), (total, build.transpose(first, (1, 0)))), isa)
    compiled.check([np.arange(256 * 8).reshape(8, 256).T.astype(np.uint8, order="C")])
    assert not any("round" in label for label in compiled.labels)


def test_what_may_be_nan_is_quantised_as_the_cast_defines():
    x, scale = build.parameter("x", np.uint8, (3, 8)), build.parameter("scale", np.float32, (3, 1))
    sums = build.cast(build.matmul(centred(x), centred(build.constant(quantized((8, 20), np.int8)))), np.float32)
    codes = build.cast(build.add(build.elementwise("round", build.mul(sums, scale)), 5), np.int8)
    compile_for(Graph((x, scale), (codes,))).check(
        [quantized((3, 8), np.uint8), np.float32([[np.nan], [np.inf], [1e-3]])]
    )


@pytest.mark.parametrize("is_conv", [False, True])
def test_unsigned_weights_take_the_byte_dot_product(is_conv):
    shape, lined_up = ((20, 9, 3, 3), (20, 1, 1, 1)) if is_conv else ((9, 20), (1, 20))
    w = centred(build.constant(quantized(shape, np.uint8)), build.constant(quantized(lined_up, np.uint8, 1)))
    op = ops.Conv(ops.Window((2, 1), (1, 2), ((1, 1), (2, 0))), 1, True) if is_conv else ops.MatMul()
    x, zero = build.parameter("x", np.uint8, (2, 6, M, 9)), build.parameter("zero", np.uint8, ())
    compiled = compile_for(Graph((x, zero), (build.apply(op, centred(x, zero), w),)), "avx512vnni")
    compiled.check([quantized((2, 6, 11, 9), np.uint8), np.array(77, np.uint8)])
    assert "dot_uint8" in "".join(repr(kernel.body) for kernel in compiled.lowered.kernels)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "sse2"])
@pytest.mark.parametrize(("dtype", "pads"), [(np.uint8, ((1, 1), (1, 1))), (np.int8, ((0, 2), (0, 0)))])
def test_integer_winograd_is_exact(isa, dtype, pads):
    x, zero = build.parameter("x", dtype, (2, 7, M, 64)), build.parameter("zero", dtype, ())
    w = centred(build.constant(quantized((35, 64, 3, 3), np.int8)))
    op = ops.Conv(ops.Window((1, 1), (1, 1), pads), 1, True)
    compiled = compile_for(Graph((x, zero), (build.apply(op, centred(x, zero), w),)), isa)
    assert compiled.labels[-1] == "conv_int8_winograd2"
    for width, point in ((3, np.iinfo(dtype).min), (8, np.iinfo(dtype).max), (13, 5)):
        compiled.check([quantized((2, 7, width, 64), dtype), np.array(point, dtype)])


@pytest.mark.parametrize(("channels", "label"), [(1824, "conv_int8_winograd2"), (1840, "conv_int8")])
def test_integer_winograd_stops_before_its_sums_overflow(channels, label):
    x, w = build.parameter("x", np.uint8, (1, 6, 6, channels)), np.full((32, channels, 3, 3), -128, np.int8)
    op = ops.Conv(ops.Window((1, 1), (1, 1), ((0, 0),) * 2), 1, True)
    compiled = compile_for(Graph((x,), (build.apply(op, centred(x), centred(build.constant(w))),)), "avx2")
    assert compiled.labels[-1] == label
    assert (compiled.run([np.full(x.shape, 255, np.uint8)])[0] == -128 * 255 * 9 * channels).all()
