"""Matmuls and convolutions on tensor cores, against the evaluator. The operands are exact in every type."""

from unittest import mock

import numpy as np
import pytest
from selection import exhaustive, seeds
from tensor_cores.support import ADA, HOPPER, TURING, OnTensorCores, constant, exact, graph_in, stand_in, wide

from chervil.ir import build, dims, ops
from chervil.ir.composites import Dequantize
from chervil.ir.dims import Symbol
from chervil.ir.graph import Graph
from chervil.ir.kernel import Mma, walk
from chervil.lower.schedules.gpu.tensor_cores import operands, tiling

pytestmark = pytest.mark.gpu
M, K, N = Symbol("m"), Symbol("k"), Symbol("n")
INSTRUCTIONS = [
    *((HOPPER, x) for x in ("float16", "bfloat16", "float32", "int8", "uint8")),
    *((TURING, x) for x in ("float16", "int8", "uint8")),
]


def conv(x, w, strides=(1, 1), dilations=(1, 1), pads=((1, 1), (1, 1)), groups=1):
    return build.apply(ops.Conv(ops.Window(strides, dilations, pads), groups, channels_last=True), x, w)


def on_tensor_cores(graph, *arguments, **options):
    compiled = OnTensorCores(graph, *arguments, **options)
    layers = [x for x in compiled.labels if x.startswith(("matmul", "conv"))]
    assert layers and all("_mma_" in x for x in layers), compiled.labels
    return compiled


@pytest.mark.parametrize(("capability", "dtype"), INSTRUCTIONS)
def test_each_instruction_in_a_padded_convolution_with_ragged_sizes(capability, dtype):
    def layer(x):
        shifted = build.sub(x, 7) if "int" in dtype else x  # so padding is not a byte of zeros
        return conv(shifted, constant(37, 21, 3, 3, dtype=dtype), strides=(2, 1))

    on_tensor_cores(graph_in(dtype, layer, (2, 7, 5, 21)), capability).check_sizes()


@pytest.mark.parametrize(
    ("on", "block"),
    [
        *((HOPPER, x) for x in tiling._BLOCKS),
        *((TURING, x) if x[:2] == (128, 128) else exhaustive(TURING, x) for x in tiling._BLOCKS[1:]),
    ],
    ids=str,
)
def test_each_block_size_with_an_epilogue(on, block):
    (m, n), k = (block[0] + 3, block[1] + 8), 1032 if block == tiling._BLOCKS[0] else 328

    def layer(x, residual):
        y = build.add(build.matmul(x, constant(k, n, dtype="float16")), constant(1, n, dtype="float32"))
        return build.cast(build.maximum(build.add(y, residual), 0), np.float16)

    with mock.patch.object(tiling, "_cost", lambda t, *_: int((t.block_m, t.block_n) != block[:2])):
        compiled = on_tensor_cores(graph_in("float16", layer, (m, k), (m, n)), on).check_sizes()
    assert [x.tasks for x in compiled.lowered.plan.launches] == [4]


def test_one_plan_takes_split_k_and_each_block_size_by_the_number_of_rows():
    graph = graph_in(
        "float32", lambda x: build.maximum(build.matmul(x, constant(808, 100, dtype="float32")), 0), (M, 808)
    )
    compiled = on_tensor_cores(graph, multiprocessors=12)
    rows = [0, 1, 17, 380, 1500]
    compiled.check_sizes([{M: m} for m in rows])
    kernels = [[x.kernel for x in compiled.launches_at({M: m})] for m in rows]
    assert list(map(len, kernels)) == [0, 2, 1, 1, 1] and len({x for own in kernels for x in own}) == 4


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_split_k_where_the_last_split_is_short(dtype):
    k = 5200 // (1 if dtype == "uint8" else 2)
    graph = graph_in(dtype, lambda x: build.matmul(x, constant(k, 11, dtype=dtype)), (5, k))
    first, second = on_tensor_cores(graph, multiprocessors=16).check_sizes().lowered.plan.launches
    assert (first.tasks, second.tasks) == (5, 1)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_two_activations_with_broadcast_batches_and_every_size_dynamic(dtype):
    compiled = on_tensor_cores(graph_in(dtype, build.matmul, (2, 1, M, K), (1, 3, K, N)))
    compiled.check_sizes([{M: m, K: k, N: n} for m, k, n in ((1, 1, 1), (5, 0, 3), (33, 77, 35), (130, 16, 131))])


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_tf32_reads_16_bit_weights_as_they_are_stored(stored):
    graph = graph_in("float32", lambda x: build.matmul(x, constant(203, 40, dtype=stored)), (19, 203))
    compiled = on_tensor_cores(graph).check_sizes()
    assert [x.nbytes for x in compiled.lowered.plan.constants if x.size > 1] == [2 * 208 * 40]


@pytest.mark.parametrize(
    ("bits", "block", "k", "has_offsets"), [(4, 32, 608, False), (8, 16, 48, True), (2, 6, 36, True)]
)
def test_quantised_weights_serve_tensor_cores_and_the_matrix_vector_kernel(bits, block, k, has_offsets):
    op = Dequantize(bits, block, zero=2 ** (bits - 1), int8_activations=True)
    codes = build.constant(exact((70, k // op.codes_per_byte), "uint8"))
    factors = [build.constant(np.sign(exact((70, k // block), "float16", n)) / 4) for n in range(1 + has_offsets)]
    table = build.apply(op, codes, *factors)
    compiled = on_tensor_cores(
        graph_in("float32", lambda x: build.matmul(x, build.transpose(table, (1, 0))), (M, k)),
        precision="exact",
        multiprocessors=8,
    )
    compiled.check_sizes([{M: m} for m in (1, 2, 45, 700)])
    kernels = {x.name: x for x in compiled.lowered.kernels}
    for m in (1, 2):
        statements = walk(kernels[compiled.launches_at({M: m})[0].kernel].body)
        assert any(isinstance(x, Mma) for x in statements) == (m > 1)


def test_many_blocks_along_n_are_visited_in_groups():
    graph = graph_in("float16", lambda x: build.matmul(x, constant(16, 300, dtype="float16")), (170, 16))
    with mock.patch.object(tiling, "_cost", lambda t, *_: t.block_m):
        assert on_tensor_cores(graph).check_sizes().lowered.plan.launches[0].tasks == 11 * 10


def test_a_tied_table_is_stored_once():
    table = build.constant(exact((50, 32), "float16"))

    def layers(x):
        rows = build.gather(table, [build.constant(np.array([3, 49]))])
        return wide(rows), build.matmul(x, build.transpose(wide(table), (1, 0)))

    compiled = on_tensor_cores(graph_in("float16", layers, (4, 32))).check_sizes()
    assert [x.shape for x in compiled.lowered.plan.constants if x.size > 2] == [(50, 32)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_views_whose_chunks_are_not_aligned(dtype):
    def layers(x):
        views = (
            build.slice_axis(x, 1, 1, 32),
            build.slice_axis(x, 1, 0, 32, 2),
            build.transpose(build.slice_axis(x, 0, 0, 32), (1, 0)),
        )
        return tuple(build.matmul(view, constant(32, 8, dtype=dtype)) for view in views)

    graph = graph_in(dtype, layers, (35, 67))
    on_tensor_cores(graph).check_sizes()
    with mock.patch.object(operands, "has_aligned_chunks", lambda x: True):  # the kernel does not rely on the copy
        assert len(on_tensor_cores(graph).check_sizes().labels) == 3


def test_a_zero_point_that_comes_with_the_input():
    x, zero = build.parameter("x", np.uint8, (1, 4, 5, 16)), build.parameter("zero", np.uint8, ())
    y = conv(build.sub(wide(x), wide(zero)), constant(9, 16, 3, 3, dtype="int8"))
    on_tensor_cores(Graph((x, zero), (y,))).check_sizes()


@pytest.mark.parametrize("seed", seeds(6))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    capability, dtype = INSTRUCTIONS[rng.integers(len(INSTRUCTIONS))]
    rank, groups = (int(x) for x in rng.integers(1, 4, 2))
    taps, strides, dilations = (tuple(rng.integers(1, high, rank).tolist()) for high in (4, 3, 3))
    pads = tuple(map(tuple, rng.integers(0, 3, (rank, 2)).tolist()))
    inputs, outputs = int(rng.integers(16, 40)), int(rng.integers(8, 40))
    size = Symbol("size", 5)
    w = constant(groups * outputs, inputs, *taps, dtype=dtype)
    shape = (2, size, *rng.integers(5, 8, rank - 1).tolist(), groups * inputs)
    graph = graph_in(dtype, lambda x: conv(x, w, strides, dilations, pads, groups), shape)
    on_tensor_cores(graph, capability, multiprocessors=6).check_sizes([{size: 5}, {size: 9}])


def test_tf32_rounds_to_nearest_and_keeps_float32s_range_and_nan():
    x = np.zeros((8, 16), np.float32)
    x[:, 0] = [1 + 2**-11 + 2**-20, 1 + 2**-11 - 2**-20, -1 - 3 * 2**-12, 2.0**100, 2.0**-100, np.inf, np.nan, 0]
    wanted = np.float32([1 + 2**-10, 1, -1 - 2**-10, 2.0**100, 2.0**-100, np.inf, np.nan, 0])
    ones = np.ones((16, 8), np.float32)
    for shapes, inputs, function in [
        ([(8, 16)], [x], lambda a: build.matmul(a, build.constant(ones))),
        ([(8, 16)], [ones.T.copy()], lambda a: build.transpose(build.matmul(a, build.constant(x.T)), (1, 0))),
        ([(8, 16), (16, 8)], [ones.T.copy(), x.T.copy()], lambda a, b: build.transpose(build.matmul(a, b), (1, 0))),
    ]:
        (result,) = on_tensor_cores(graph_in("float32", function, *shapes)).run(inputs)
        np.testing.assert_array_equal(result[:, 3], wanted)


@pytest.mark.parametrize(
    ("capability", "precision", "dtype", "shapes"),
    [
        (ADA, "exact", "float32", [(32, 32), (32, 32)]),
        (TURING, "fp16", "float32", [(32, 32), (32, 32)]),
        (TURING, "exact", "bfloat16", [(32, 32), (32, 32)]),
        (HOPPER, "tf32", "float32", [(32, 1), (1, 32)]),
        (HOPPER, "tf32", "float32", [(1, 32), (32, 32)]),
        (HOPPER, "tf32", "int32", [(32, 32), (32, 32)]),
    ],
)
def test_what_stays_on_the_plain_kernels(capability, precision, dtype, shapes):
    labels = OnTensorCores(graph_in(dtype, build.matmul, *shapes), capability, precision).labels
    assert any(x.startswith("matmul") for x in labels) and not any("mma" in x for x in labels)


@pytest.mark.parametrize("k", [32, 256])
def test_shared_memory_has_no_bank_conflicts_and_no_product_is_repeated(k):
    import cuda_host

    graph = graph_in("float16", lambda x: build.matmul(x, constant(k, 64, dtype="float16")), (64, k))
    compiled, before = on_tensor_cores(graph, driver=stand_in()), cuda_host.counters()
    compiled.check_sizes()
    counts = cuda_host.counters() - before
    assert counts["mma"] == dims.product((64, 64, k)) // (16 * 8 * 16) and counts["ldmatrix"] and counts["cp.async"]
    assert not counts["ldmatrix bank conflicts"] and not counts["cp.async bank conflicts"]
