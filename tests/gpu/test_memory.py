"""Budgets, streamed weights and weights that are split."""

import re
from functools import reduce
from unittest import mock

import gpus
import numpy as np
import pytest
from kernel_harness import OnGpu, assert_close, graph_of, inputs_for, noise, on_each_kind

import chervil
from chervil.api.engine import compiled_model
from chervil.devices.gpu.driver import OutOfMemory
from chervil.errors import DeviceError, InputError, UnsupportedError
from chervil.ir import build, ops
from chervil.ir.dims import Symbol
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, originating

N = Symbol("n")
BUDGET = 400_000


def big(*shape, seed=0):
    return build.constant(noise(shape, seed=seed) / 10)


def tower(x, count=24):
    return reduce(lambda y, n: build.elementwise("tanh", build.matmul(y, big(96, 96, seed=n))), range(count), x)


def conv(x, w, groups=1):
    return build.apply(ops.Conv(ops.Window((1, 1), (1, 1), ((1, 1), (1, 1))), groups, True), x, w)


def dequantized(rows, columns):
    codes = build.constant(noise((rows, columns), np.int8))
    return build.mul(build.cast(codes, np.float32), big(1, columns))


def picks(x, size):
    return build.cast(build.mul(build.elementwise("tanh", x), size - 0.5), np.int64)


# Each has a weight that is larger than the budget, and the shape of its input.
TOO_LARGE = {
    "columns": (lambda x: build.matmul(x, big(100, 1100)), (3, 100)),
    "depth": (lambda x: build.matmul(x, big(9000, 12)), (2, 9000)),
    "rows": (lambda x: build.matmul(big(1100, 100), x), (100, 3)),
    "batch": (lambda x: build.matmul(x, big(5, 150, 150)), (2, 150)),
    "quantised": (lambda x: build.matmul(x, dequantized(600, 1400)), (2, 600)),
    "convolution": (lambda x: conv(x, big(150, 80, 3, 3)), (1, 3, 3, 80)),
    "groups": (lambda x: conv(x, big(240, 50, 3, 3), 4), (1, 3, 3, 200)),
    "embedding": (lambda x: build.gather(big(3000, 40), [picks(x, 3000)]), (2, 9)),
    "vector": (lambda x: build.gather(big(120_000), [picks(x, 120_000)]), (300,)),
    "wide": (lambda x: build.gather(big(2, 60_000), [picks(x, 60_000)], 1), (5, 20)),
}


@pytest.mark.parametrize("on", ["webgpu"])
@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_weight_larger_than_the_budget_is_split(kind, on):
    compiled = OnGpu(graph_of(*TOO_LARGE[kind]), on, budget=BUDGET)
    compiled.check(inputs_for(compiled.graph))
    assert compiled.gpu.peak_bytes <= BUDGET < sum(x.nbytes for x in compiled.lowered.plan.constants)


@pytest.mark.parametrize("shape", [(3000, 40), (120_000,)])
@gpus.rotate
def test_a_split_table_still_checks_its_indices(shape, gpu):
    index = build.parameter("index", np.int64, (N,))
    with originating("lookup"):
        compiled = OnGpu(Graph((index,), (build.gather(big(*shape), [index]),)), gpu, budget=BUDGET)
    compiled.check([np.array([0, -1, shape[0] - 1, -shape[0]])])
    with pytest.raises(InputError, match=f"'lookup': index {shape[0]} is out of range for an axis of size {shape[0]}"):
        compiled.run([np.array([3, shape[0]])])


@on_each_kind()
def test_the_allocators_count_is_what_the_driver_holds(on):
    driver, sizes, most = gpus.driver_for(on), {}, []
    allocate, free = driver._allocate, driver._free

    def counted(nbytes):
        handle = allocate(nbytes)
        sizes[id(handle)] = nbytes
        most.append(sum(sizes.values()))
        return handle

    def freed(handle):
        sizes.pop(id(handle), None)
        free(handle)

    with mock.patch.object(driver, "_allocate", counted), mock.patch.object(driver, "_free", freed):
        compiled = OnGpu(graph_of(tower, (N, 96)), on, budget=BUDGET)
        for rows in (5, 100, 1):
            inputs = [noise((rows, 96))]
            assert_close(compiled.run(inputs)[0], evaluate(compiled.graph, inputs)[0], 1e-4)
    assert BUDGET / 2 < max(most) == compiled.gpu.peak_bytes <= BUDGET


@gpus.rotate
def test_only_the_weights_that_do_not_fit_are_streamed_again(gpu):
    def uploads(budget):
        compiled, x = OnGpu(graph_of(tower, (4, 96)), gpu, budget=budget), noise((4, 96))
        counts = []
        for _ in range(4):
            compiled.run([x])
            counts.append(compiled.gpu.allocator.uploaded_bytes)
        return np.diff(counts).max() / counts[0]

    assert uploads(None) == 0
    assert 0.3 < uploads(600_000) < 0.6


@gpus.rotate
def test_buffers_are_reused_after_their_last_reader(gpu):
    compiled = OnGpu(graph_of(tower, (500, 96)), gpu)
    compiled.run([noise((500, 96))])
    assert compiled.gpu.peak_bytes - sum(x.nbytes for x in compiled.lowered.plan.constants) == 4 * 500 * 96 * 4


@gpus.rotate
def test_a_device_that_runs_out_streams_without_a_budget(gpu):
    compiled, x = OnGpu(graph_of(tower, (N, 96)), gpu), noise((4, 96))
    allocator, allocate = compiled.gpu.allocator, compiled.gpu.driver._allocate

    def scarce(nbytes):
        if allocator.allocated_bytes + nbytes > BUDGET:
            raise OutOfMemory
        return allocate(nbytes)

    with mock.patch.object(compiled.gpu.driver, "_allocate", scarce):
        compiled.check([x], 1e-4)
        with pytest.raises(DeviceError, match="is out of memory: the run needs at least"):
            compiled.run([noise((600, 96))])
        compiled.check([x], 1e-4)


@pytest.mark.parametrize("rows", [N, 700])
@gpus.rotate
def test_a_budget_that_is_too_small_says_what_would_do(gpu, rows):
    graph, feed = graph_of(lambda x: build.matmul(tower(x, 2), big(96, 900)), (rows, 96)), {"x0": noise((700, 96))}
    with pytest.raises(DeviceError, match="a memory_budget of 100,000 bytes is too small") as failure:
        engine = chervil.compile(graph, gpu, memory_budget=100_000)
        assert rows == N  # with fixed sizes it is known when compiling
        engine.run(feed)
    enough = int(re.search(r"memory_budget=(\d+)", str(failure.value))[1])
    engine = chervil.compile(graph, gpu, memory_budget=enough)
    assert_close(engine.run(feed)["output_0"], evaluate(graph, [feed["x0"]])[0], 1e-4)
    assert enough / 3 < engine.stats.peak_device_bytes <= enough


@gpus.rotate
def test_the_plans_of_one_engine_share_its_weights_and_its_budget(gpu):
    graph = graph_of(lambda x: tower(x, 4), (N, 96))
    free, bounded = (chervil.compile(graph, gpu, buckets={"n": [100, 120]}, memory_budget=x) for x in (None, 300_000))
    for rows in (100, 120, 90):
        feed = {"x0": noise((rows, 96))}
        assert bounded.run(feed)["output_0"].tobytes() == free.run(feed)["output_0"].tobytes()
    assert compiled_model(free).device.allocator.uploaded_bytes / (4 * 96 * 4) in (96, 128)  # panels may be padded
    assert bounded.stats.peak_device_bytes <= 300_000 < free.stats.peak_device_bytes


@pytest.mark.parametrize("budget", [0, -5, 1.5, "32MB", True])
def test_a_budget_is_a_number_of_bytes(budget):
    with pytest.raises(InputError, match="memory_budget must be a positive number of bytes"):
        chervil.compile(graph_of(build.exp, (3,)), "webgpu", memory_budget=budget)


def test_the_cpu_takes_no_budget():
    with pytest.raises(UnsupportedError, match="bounds the memory of a GPU"):
        chervil.compile(graph_of(build.exp, (3,)), memory_budget=32e6)
