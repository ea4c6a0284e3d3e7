"""Quantised weights on GPUs: what is stored, and each kernel that reads them."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from gpu.samples import quantized_table
from kernel_harness import OnGpu, check, compile_for, graph_of, noise, on_each
from quantized_blocks import linear

from chervil.deploy.web import BACKENDS
from chervil.errors import InputError
from chervil.ir import build, ops
from chervil.ir.dims import Symbol, evaluate
from chervil.ir.graph import Graph
from chervil.lower import lower

M = Symbol("m")
ROWS = [{M: 1}, {M: 3}, {M: 70}]


def stored_bytes(plan):
    return sum(x.nbytes for x in plan.constants)


def tied(table):
    ids = build.parameter("ids", np.int64, (1, M))
    rows = build.gather(table, [ids])
    return Graph((ids,), (rows, linear(rows, table)))


@on_each()
@pytest.mark.parametrize(
    ("n", "k", "bits", "block", "zero", "dtype", "has_offsets"),
    [
        (128, 576, 4, 32, 8, np.float16, False),
        (37, 96, 4, 16, 0, np.float16, True),
        (70, 256, 2, 64, 1, ml_dtypes.bfloat16, True),
        (20, 384, 8, 128, 128, np.float32, False),
        (5, 64, 3, 32, 0, np.float32, False),
        (66, 48, 6, 16, 32, np.float16, False),
        (12, 30, 4, 5, 7, np.float16, True),
        (1, 20, 1, 20, 0, np.float32, True),
    ],
)
def test_matmul(on, n, k, bits, block, zero, dtype, has_offsets):
    table = quantized_table(n, k, bits, block, zero, dtype, has_offsets)
    compiled = check(lambda x, y: build.add(linear(x, table), y), (1, M, k), (1, M, n), on=on, sizes=ROWS)
    assert {label.split()[0] for label in compiled.labels} == {"matmul_dequantizing"}


@pytest.mark.parametrize("backend", ["webgpu", "webgl"])
@pytest.mark.parametrize(("bits", "has_offsets", "bits_stored"), [(4, False, 4.5), (2, True, 3), (8, False, 8.5)])
def test_a_tied_table_is_stored_once_and_packed(backend, bits, has_offsets, bits_stored):
    graph = tied(quantized_table(128, 64, bits, 32, 1, np.float16, has_offsets))
    plan = lower(graph, BACKENDS[backend].target).plan
    assert stored_bytes(plan) == 128 * 64 * bits_stored / 8
    assert all(evaluate(x.tasks, {M: 0}) == 0 for x in plan.launches)  # none works on the table alone


@on_each()
def test_lookups(on):
    compiled = compile_for(tied(quantized_table(70, 20, 4, 10, 8, np.float16, True)), on)
    for ids in ([69], [0, -70, 64, -1, 5], []):
        compiled.check([np.array([ids], np.int64)])
    with pytest.raises(InputError, match="index 70 is out of range"):  # the padding of the last panel
        compiled.run([np.array([[70]])])


def test_one_row_takes_one_kernel_that_has_no_spare_rows():
    table = quantized_table(4096, 1024, 4, 32, 8)
    dynamic, static = (
        lower(graph_of(lambda x: linear(x, table), (m, 1024)), BACKENDS["webgpu"].target) for m in (M, 1)
    )
    (matvec,) = static.plan.launches
    for rows in (1, 2, 500):
        (launch,) = (x for x in dynamic.plan.launches if evaluate(x.tasks, {M: rows}))
        assert (launch is dynamic.plan.launches[0]) == (rows == 1)
    assert evaluate(dynamic.plan.launches[0].tasks, {M: 1}) == matvec.tasks >= 128


def from_pieces(shape, dtype, zero, scale_type):
    info, grain = ml_dtypes.iinfo(dtype), (*shape[:-1], 1)
    codes = np.random.default_rng(0).integers(info.min, info.max + 1, shape).astype(dtype)
    zeros = np.abs(noise(grain, np.int32)) if zero is None else np.int32(zero)
    whole = build.sub(build.cast(build.constant(codes), np.int32), build.constant(zeros))
    return build.mul(build.cast(whole, np.float32), build.constant(noise(grain, scale_type).astype(np.float32)))


@on_each()
@pytest.mark.parametrize(
    ("dtype", "zero", "scale_type", "bits_stored"),
    [(ml_dtypes.int4, 0, np.float16, 4.5), (ml_dtypes.uint4, None, np.float32, 6), (np.uint8, 77, np.float32, 9)],
)
def test_weights_from_pieces_are_packed(on, dtype, zero, scale_type, bits_stored):
    table = build.reshape(from_pieces((64, 3, 32), dtype, zero, scale_type), (64, 96))
    compiled = check(lambda x: linear(x, table), (M, 96), on=on, sizes=ROWS)
    assert stored_bytes(compiled.lowered.plan) == 64 * 96 * bits_stored / 8


@on_each()
@pytest.mark.parametrize("channels", [5, 16])
def test_grouped_convolutions_and_batches(on, channels):
    w = from_pieces((10, channels * 9), ml_dtypes.int4, 0, np.float32)
    conv = ops.Conv(ops.Window((1, 1), (1, 1), ((1, 0), (0, 0))), 2, True)

    def results(x, y):
        batched = build.transpose(build.reshape(w, (2, 5, channels * 9)), (0, 2, 1))
        return build.apply(conv, x, build.reshape(w, (10, channels, 3, 3))), build.matmul(y, batched)

    compiled = check(results, (1, 4, 5, 2 * channels), (2, 1, channels * 9), on=on)
    assert {"conv_dequantizing", "matmul_dequantizing"} <= {label.split()[0] for label in compiled.labels}


@pytest.mark.parametrize("source", ["tied", "pieces"])
def test_weights_are_split_by_their_packed_size(source):
    table = build.reshape(from_pieces((256, 4, 32), ml_dtypes.int4, 0, np.float16), (256, 128))
    graph = (
        tied(quantized_table(256, 128, 4, 32, 8))
        if source == "tied"
        else graph_of(lambda x: linear(x, table), (M, 128))
    )
    packed = 256 * 128 * 9 // 16
    for limit, shards in ((packed, 1), (packed // 2, 2), (packed // 3, 4)):
        plan = lower(graph, dataclasses.replace(BACKENDS["webgpu"].target, max_weight_bytes=limit)).plan
        assert (len(plan.constants), stored_bytes(plan)) == (2 * shards, packed)


@on_each()
@pytest.mark.parametrize(("n", "k"), [(1500, 256), (40, 8192)])
def test_weights_stream_within_a_budget(on, n, k):
    """The table is larger than the budget, and is cut along N or, with few rows, along K."""
    table, budget = quantized_table(n, k, 4, 32, 8), 160_000
    graph = tied(table) if n > k else graph_of(lambda x: linear(x, table), (1, k))
    compiled = OnGpu(graph, on, budget=budget)
    compiled.check([np.array([[0, 1499, -700]]) if n > k else noise((1, k))])
    assert compiled.gpu.allocator.peak_bytes <= budget < stored_bytes(compiled.lowered.plan)
