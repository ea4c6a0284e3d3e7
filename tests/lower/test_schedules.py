"""Every schedule against the evaluator, on sizes that leave every kind of remainder."""

import ml_dtypes
import numpy as np
import pytest
from kernel_harness import (
    check,
    compile_for,
    every_device,
    every_isa_and_gpu,
    graph_of,
    inputs_for,
    weights,
)

from chervil.ir import build, composites, ops
from chervil.ir.dims import Symbol

L, M, N = Symbol("l"), Symbol("m"), Symbol("n")
every_isa = pytest.mark.parametrize("isa", ["avx512", "avx2", "sse2"])


def sizes(*rows):
    return [dict(zip((L, M, N), row)) for row in rows]


def conv(x, w, stride=1, dilation=1, pad=(0, 0), groups=1, channels_last=True):
    rank = x.rank - 2
    return build.apply(
        ops.Conv(ops.Window((stride,) * rank, (dilation,) * rank, (pad,) * rank), groups, channels_last), x, w
    )


def biased_relu(y):
    return build.maximum(build.add(y, weights(y.shape[-1])), 0)


@every_isa_and_gpu
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 70, 200), (7, 5, 24), (49, 33, 47), (130, 300, 520), (3, 0, 4)]
)
def test_matmul_by_weights(on, m, k, n):
    compiled = check(lambda a: biased_relu(build.matmul(a, weights(k, n))), (m, k), on=on)
    assert compiled.labels == ["matmul add max"]


@every_device
def test_matmul_with_a_large_k_and_any_m(on):
    """A discrete GPU uses split-K until M alone keeps it occupied."""
    counts = [{M: m} for m in (0, 1, 9, 64, 65, 300)]
    check(lambda a: biased_relu(build.matmul(a, weights(260, 36))), (M, 260), on=on, sizes=counts)


@every_isa_and_gpu
def test_matmul_with_every_size_unknown(on):
    rows = [(m, 1 + m % 7, 1 + 5 * m % 71) for m in range(1, 30)] + [(0, 3, 4), (3, 0, 4), (3, 4, 0), (200, 130, 150)]
    check(lambda a, b: build.exp(build.mul(build.matmul(a, b), 0.01)), (L, M), (M, N), on=on, sizes=sizes(*rows))


@every_device
@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 3, 5, 4), (2, 3, 4, 9)), ((2, 1, 5, 4), (1, 3, 4, 9)), ((5, 4), (3, 4, 9)), ((2, 3, 5, 4), (2, 1, 4, 9))],
)
def test_batched_matmul(on, left, right):
    check(build.matmul, left, right, on=on)


@pytest.mark.parametrize(
    ("left", "right"),
    [((40, 40), (3, 40, 1)), ((7, 40), (2, 3, 40, 1)), ((1, 40), (3, 40, 1)), ((3, 7, 40), (40, 1))],
)
def test_a_matrix_times_a_vector_where_only_one_has_batch_axes(left, right):
    assert check(build.matmul, left, right).labels == ["reduce mul"]


@pytest.mark.parametrize("right", [(9, 2), (19, 70), (2, 300, 131)])
def test_weights_that_are_inputs_are_packed_row_by_row(right):
    assert check(build.matmul, (7, right[-2]), right).labels == ["pack", "matmul"]


@every_device
def test_matmul_whose_batches_broadcast_either_way(on):
    check(build.matmul, (L, 3, 4), (M, 4, 5), sizes=sizes((2, 2), (1, 3), (3, 1), (0, 1)), on=on)


@every_device
def test_matmul_reads_views_where_they_lie(on):
    def matmul(a):
        return build.matmul(build.slice_axis(build.transpose(a, (2, 0, 1)), 2, 18, 9, -2), weights(9, 20))

    assert check(matmul, (3, 19, 5), on=on).labels == ["matmul"]


@every_device
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, np.int32, np.int64, np.uint8])
def test_dense_schedules_take_every_type(on, dtype):
    def results(x):
        dense = conv(x, weights(5, 6, 3, 3, dtype=dtype), pad=(1, 1))
        return dense, conv(x, weights(6, 1, 3, 3, dtype=dtype), groups=6), build.matmul(x, build.move_axis(x, -1, -2))

    check(results, (2, 5, 9, 6), dtype=dtype, on=on)


@every_isa_and_gpu
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 9, 11, 5), (21, 5, 3, 3), {"pad": (1, 1)}),
        ((1, 12, 9, 20), (40, 20, 3, 2), {"stride": 2, "pad": (0, 1)}),
        ((1, 9, 9, 8), (16, 8, 1, 1), {"stride": 2}),
        ((2, 10, 10, 6), (9, 2, 3, 3), {"groups": 3, "dilation": 2, "pad": (2, 3)}),
        ((1, 6, 6, 4), (8, 1, 3, 3), {"groups": 4}),
        ((2, 3, 20, 17), (32, 3, 7, 7), {"stride": 2, "pad": (3, 3), "channels_last": False}),
        ((2, 30, 7), (10, 7, 5), {"pad": (2, 2)}),
        ((1, 4, 5, 6, 3), (7, 3, 2, 3, 2), {"pad": (1, 0)}),
    ],
)
def test_dense_convolution(on, shape, kernel, options):
    check(lambda x: build.maximum(conv(x, weights(*kernel), **options), 0), shape, on=on)


@every_device
def test_convolution_with_weights_from_an_input(on):
    check(
        lambda x, w: conv(x, w, pad=(1, 1)),
        (L, M, N, 16),
        (17, 16, 3, 3),
        sizes=sizes((1, 1, 1), (2, 7, 9), (0, 3, 3)),
        on=on,
    )


@every_isa_and_gpu
@pytest.mark.parametrize(
    ("shape", "taps", "options"),
    [
        ((2, 7, 7, 32), (3, 3), {"pad": (1, 1)}),
        ((1, 9, 45, 19), (3, 3), {"stride": 2, "pad": (0, 1)}),
        ((1, 6, 33, 8), (5, 5), {"pad": (2, 2)}),
        ((1, 5, 30, 3), (3, 3), {"dilation": 9, "pad": (9, 9)}),
        ((2, 50, 17), (7,), {"pad": (6, 0)}),
        ((1, 2, 1, 4), (3, 3), {"pad": (4, 4)}),
    ],
)
def test_depthwise_convolution(on, shape, taps, options):
    channels = shape[-1]
    compiled = check(
        lambda x: biased_relu(conv(x, weights(channels, 1, *taps), groups=channels, **options)), shape, on=on
    )
    assert compiled.labels == ["conv_depthwise add max"]


@every_device
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_convolution_of_any_image(on, stride):
    rows = [(1, 1 + width % 4, width) for width in (0, 1, 2, 5, 6, 7, 8, 13, 14, 15, 17, 31, 40)] + [(2, 0, 3)]
    check(
        lambda x: conv(x, weights(11, 1, 3, 3), stride, pad=(2, 2), groups=11), (L, M, N, 11), sizes=sizes(*rows), on=on
    )


@every_isa
@pytest.mark.parametrize(
    ("shape", "outputs", "pad", "label"),
    [
        ((2, 18, 21, 16), 16, (1, 1), "conv_winograd4"),
        ((1, 30, 30, 19), 70, (0, 0), "conv_winograd4"),
        ((3, 7, 7, 260), 264, (1, 1), "conv_winograd2"),
        ((1, 8, 9, 32), 128, (0, 2), "conv_winograd4"),
    ],
)
def test_winograd_convolution(isa, shape, outputs, pad, label):
    compiled = check(lambda x: biased_relu(conv(x, weights(outputs, shape[-1], 3, 3), pad=pad)), shape, on=isa)
    assert compiled.labels == [f"{label} add max"]


def test_winograd_convolution_of_any_image():
    rows = [(1, 1, 1), (0, 5, 5), (1, 2, 9), (3, 13, 4), (2, 33, 41)]
    compiled = check(
        lambda x: build.add(conv(x, weights(24, 24, 3, 3), pad=(1, 1)), x), (L, M, N, 24), sizes=sizes(*rows)
    )
    assert compiled.labels == ["conv_winograd4 add"]


@every_isa_and_gpu
@pytest.mark.parametrize("bias", [None, (1, 1, 1, N), (L, 1, M, N), (1, 3, M, 1)])
def test_attention(on, bias):
    def attend(q, k, v, *rest):
        heads = (build.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
        return build.transpose(build.apply(composites.Attention(0.3), *heads, *rest), (0, 2, 1, 3))

    shapes = [(L, M, 3, 10), (L, N, 3, 10), (L, N, 3, 21), *([bias] if bias else [])]
    rows = sizes(
        (1, 1, 1), (2, 16, 16), (1, 37, 50), (1, 5, 0), (1, 0, 5), (0, 2, 2), (1, 70, 7), (2, 1, 83), (1, 1, 0)
    )
    assert check(attend, *shapes, on=on, sizes=rows).labels[-1] == "attention"


@pytest.mark.parametrize("on", ["opencl-discrete"])
def test_a_discrete_gpu_keeps_small_scores_in_memory(on):
    shapes = (2, 40, 8), (2, 33, 8), (2, 33, 12), (1, 40, 33)
    assert "softmax" in " ".join(check(lambda *x: build.apply(composites.Attention(0.3), *x), *shapes, on=on).labels)


@every_device
@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_attention_rows_that_are_masked_or_not_finite(on, nan_to_zero):
    op = composites.Attention(1.0, nan_to_zero)
    compiled = compile_for(graph_of(lambda *x: build.apply(op, *x), (6, 4), (9, 4), (9, 4), (6, 9)), on)
    *operands, bias = inputs_for(compiled.graph)
    bias[0], bias[1], bias[2, :8], bias[3, 4], bias[4, 2] = -np.inf, np.finfo(np.float32).min, -np.inf, np.nan, np.inf
    compiled.check([*operands, bias])
    one_query = compile_for(graph_of(lambda *x: build.apply(op, *x), (1, 4), (9, 4), (9, 4), (1, 9)), on)
    for row in bias:
        one_query.check([operands[0][:1], *operands[1:], row[None]])


@every_device
@pytest.mark.parametrize("queries", [1, 6])
def test_a_mask_hides_scores_that_are_not_finite(on, queries):
    op = composites.Attention(1.0, masks=True)
    compiled = compile_for(graph_of(lambda *x: build.apply(op, *x), (queries, 4), (9, 4), (9, 4), (queries, 9)), on)
    q, k, v, bias = inputs_for(compiled.graph)
    bias = np.where(bias > 0, 0, -3).astype(np.float32)
    k[2], bias[:, 2] = np.nan, np.finfo(np.float32).min
    compiled.check([q, k, v, bias])
    assert np.isfinite(compiled.run([q, k, v, bias])[0]).all()


@every_isa_and_gpu
@pytest.mark.parametrize(
    "op", [composites.Softmax(1), composites.Normalize(1, 1e-5), composites.Normalize(1, 0.1, False)]
)
def test_row_composites(on, op):
    rows = sizes((1, 1), (3, 7), (2, 16), (2, 131), (2, 9000), (0, 4), (4, 0))
    check(lambda x: build.mul(build.apply(op, build.add(x, 1.5)), x), (L, M), on=on, sizes=rows)
    check(lambda x: build.apply(op, x), (3, 389), on=on)
    check(lambda x: build.apply(op, x), (3, 5, 9), on=on)


@every_device
@pytest.mark.parametrize("function", ["add", "mul", "min", "max"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_reductions(on, function, dtype):
    def results(x):
        reduced = (build.reduce(function, x, axes) for axes in ([0], [1], [2], [0, 2], [0, 1, 2]))
        return (*reduced, *(build.apply(ops.Cumulative(function, axis), x) for axis in (0, 2)))

    check(results, (L, M, N), dtype=dtype, sizes=sizes((1, 1, 1), (2, 3, 9), (3, 1, 17), (0, 2, 3), (2, 3, 0)), on=on)
    check(results, (2, 3, 11), dtype=dtype, on=on)


@every_isa
@pytest.mark.parametrize("channels", [32, 48, 160])
def test_reductions_down_long_columns(isa, channels):
    def results(x):
        return build.exp(build.mean(build.mul(x, x), [1, 2])), build.reduce("max", x, [1])

    check(results, (L, M, N, channels), on=isa, sizes=sizes((2, 3, 5), (1, 70, 9), (0, 1, 1)))


@every_device
def test_reductions_pass_nan_on(on):
    compiled = compile_for(
        graph_of(lambda x: tuple(build.reduce(f, x, [a]) for f in ("min", "max") for a in (0, 1)), (21, 21)), on
    )
    (x,) = inputs_for(compiled.graph)
    x[range(0, 21, 2), range(0, 21, 2)] = np.nan
    compiled.check([x])


@every_device
def test_a_long_sum_stays_accurate(on):
    compiled = compile_for(graph_of(lambda x: build.reduce("add", x, [0]), (L,)), on)
    assert compiled.run([np.full(20_000_000, 0.1, np.float32)])[0] == pytest.approx(2e6, rel=1e-4)


@every_device
@pytest.mark.parametrize("function", ["max", "add"])
@pytest.mark.parametrize("space", [(1, 2), (2, 3)])
def test_pooling(on, function, space):
    def spread(inside, outside):
        return tuple(inside if axis in space else outside for axis in range(4))

    op = ops.Pool(function, spread(3, 1), ops.Window(spread(2, 1), spread(1, 1), spread((1, 2), (0, 0))))
    check(lambda x: build.apply(op, x), (2, L, M, N), sizes=sizes((1, 1, 1), (9, 10, 19), (4, 0, 3)), on=on)
    check(lambda x: build.apply(op, x), (2, 9, 10, 19), on=on)
