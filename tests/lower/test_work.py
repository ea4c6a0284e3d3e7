"""The work that a profile counts, against values derived by hand."""

import numpy as np
import pytest
from kernel_harness import compile_for, cpu_for, every_device, graph_of, inputs_for, noise, weights

from chervil.devices.cpu import peak
from chervil.devices.executable import profile
from chervil.ir import build, composites, ops
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import FLOAT32, INT32, INT64
from chervil.ir.graph import Graph
from chervil.ir.plan import allocate

N = Symbol("n")


def busiest(graph, on=None, feed=None, sizes=None):
    timings = profile(compile_for(graph, on).executable, feed or inputs_for(graph, sizes), 1)
    return max(timings, key=lambda x: (x.operations, x.nbytes))


def conv(x, w, groups=1, stride=1):
    rank = x.rank - 2
    window = ops.Window((stride,) * rank, (1,) * rank, tuple((n // 2, n // 2) for n in w.shape[2:]))
    return build.apply(ops.Conv(window, groups, channels_last=True), x, w)


def test_winograd_counts_its_own_products():
    x = busiest(graph_of(lambda x: conv(x, weights(32, 16, 3, 3)), (N, 10, 12, 16)), sizes={N: 2})
    patches = 2 * 3 * 3  # of 4 x 4 outputs, with 36 products for each pair of channels
    assert (x.flops, x.operations) == (2 * 240 * 9 * 16 * 32, 2 * patches * 36 * 16 * 32)
    assert x.nbytes == 4 * (240 * (16 + 32) + 36 * 16 * 32 + 16)  # not the plain weights, but the guard's scales
    x = busiest(graph_of(lambda x: conv(x, weights(64, 16, 5)), (1, 128, 16)))
    assert x.operations == 2 * 32 * 6 * (2 * 16) * 64  # five taps are two groups of three


def test_depthwise_leaves_out_the_padding():
    x = busiest(graph_of(lambda x: conv(x, weights(8, 1, 3, 3), 8, stride=2), (1, 5, 4, 8)))
    assert (x.flops, x.operations) == (2 * 8 * 6 * 9, 2 * 8 * (2 + 3 + 2) * (2 + 3))


@every_device
@pytest.mark.parametrize(
    ("window", "lengths", "pairs"), [(0, None, 2 * (6 + 7 + 8)), (4, [2, 5], 1 + 2 + 2 + 3 + 4 + 4)]
)
def test_attention_counts_the_keys_that_its_queries_see(on, window, lengths, pairs):
    inputs = [build.parameter("", FLOAT32, (2, 1, n, 8)) for n in (3, 8, 8)]
    feed = [noise(x.shape) for x in inputs]
    if lengths:
        inputs, feed = [*inputs, build.parameter("", INT64, (2, 1, 1, 1))], [*feed, np.reshape(lengths, (2, 1, 1, 1))]
    op = composites.Attention(0.5, causal=True, window=window, has_lengths=bool(lengths))
    timings = profile(compile_for(Graph(tuple(inputs), (build.apply(op, *inputs),)), on).executable, feed, 1)
    is_fused = any(x.launch.work.kind == "attention" for x in timings)  # or else two matmuls compute every pair
    assert sum(x.operations for x in timings) == 2 * (8 + 8) * (pairs if is_fused else 2 * 3 * 8)
    assert is_fused or not lengths


@pytest.mark.parametrize(
    ("isa", "instruction"),
    [("sse2", "dot_int16"), ("avx512vnni", "dot_uint8"), ("avx2", "dot_uint8_small")],
)
def test_integers_count_against_their_own_instruction(isa, instruction):
    b = build.constant(np.random.default_rng(0).integers(-64, 64, (64, 32)).astype(np.int32))
    x = busiest(graph_of(lambda a: build.matmul(build.cast(a, INT32), b), (40, 64), dtype=np.uint8), isa)
    assert (x.launch.work.instruction, x.operations) == (instruction, 2 * 40 * 64 * 32)

    # With every word 1, each of a sum's products of words adds 1, so the sums tell how many the peak's loop does.
    loop, operations = peak._multiplying(target := cpu_for(isa).target, instruction)
    (data := allocate(1 << 16).view(np.int32)).fill(1)
    loop.seconds(data, 3)
    sums = data[: (5 if isa == "avx2" else 6) * target.vector_registers // 8 * target.lanes(INT32)]
    assert 2 * (2 if isa == "sse2" else 4) * sums.sum() == 3 * operations


@every_device
def test_a_lookup_reads_only_its_rows(on):
    indices = build.parameter("", INT64, (N,))
    graph = Graph((indices,), (build.apply(ops.Gather(0), weights(1000, 16), indices),))
    x = busiest(graph, on, [np.arange(3)])
    assert (x.nbytes, x.traffic) == (3 * (8 + 64 + 64), 3 * (8 + 64) + 1000 * 64)
