"""Measures a GPU's multiply-add rate, and the rate at which it reads its memory."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from chervil.devices.gpu import Gpu
from chervil.ir.dtypes import FLOAT32
from chervil.lower.schedules.gpu.builder import GpuBuilder

_CHAINS, _TRIPS = 12, 4096
_MIN_SECONDS = 0.1
_MAX_TASKS = 1 << 18
_READ_BYTES = 256 << 20  # more than a card's caches
_READS = 16  # by each worker
_MAX_LAUNCHES = 256


def peak_flops(gpu: Gpu) -> float:
    tuning, driver = gpu.target.tuning, gpu.driver
    b = GpuBuilder(tuning.lanes, tuning.down * tuning.across, gpu.target)
    seed = b.index(b.global_thread + b.along).cast(FLOAT32)
    chains = [b.variable(seed + float(n)) for n in range(_CHAINS)]
    with b.loop(0, _TRIPS):
        for chain in chains:
            chain.set(chain.get().fma(0.999, 0.5))
    total = sum((chain.get() for chain in chains), seed)
    with b.when((total < 0.0).any()):  # never, but no compiler can tell
        b.store(b.buffer("result", FLOAT32), 0, total.first())
    shader = gpu.shader(b.finish("peak"))
    with driver:
        (program,), blocks = driver.programs([shader]).values(), [driver.allocate(4)]

        def seconds(tasks: int) -> float:
            began = perf_counter()
            driver.launch(program, blocks, [tasks, 0])
            driver.finish()
            return perf_counter() - began

        return 2 * b.workgroup_size * b.lanes * _CHAINS * _TRIPS * _rate(seconds, 64, _MAX_TASKS)


def peak_bandwidth(gpu: Gpu) -> float:
    tuning, driver = gpu.target.tuning, gpu.driver
    b = GpuBuilder(tuning.lanes, tuning.workgroup_size, gpu.target)
    data, row = b.buffer("data", FLOAT32), b.workgroup_size * b.lanes
    # Neighbouring workers read neighbouring vectors.
    first, *rest = (
        b.load(data, (b.workgroup * _READS + n) * row + b.thread * b.lanes + b.along) for n in range(_READS)
    )
    total = sum(rest, first)
    with b.when((total < 0.0).any()):  # never
        b.store(b.buffer("result", FLOAT32), 0, total.first())
    shader, task_bytes = gpu.shader(b.finish("bandwidth")), 4 * row * _READS
    tasks = max(min(_READ_BYTES, gpu.target.max_buffer_bytes, gpu.allocator.limit or _READ_BYTES) // task_bytes, 1)
    with driver:
        (program,), blocks = driver.programs([shader]).values(), [*map(driver.allocate, (tasks * task_bytes, 4))]
        # Not a constant, which a card may compress. Bytes below 64 make small positive floats.
        pattern = np.random.default_rng(0).integers(1, 64, task_bytes, np.uint8)
        driver.write(blocks[0], np.tile(pattern, tasks))

        def seconds(launches: int) -> float:
            began = perf_counter()
            for _ in range(launches):
                driver.launch(program, blocks, [tasks, 0])
            driver.finish()
            return perf_counter() - began

        return tasks * task_bytes * _rate(seconds, 1, _MAX_LAUNCHES)


def _rate(seconds: Callable[[int], float], count: int, most: int) -> float:
    """Units of work a second, with `count` of them doubled until they take long enough to time."""
    seconds(count)
    while seconds(count) < _MIN_SECONDS and count < most:
        count *= 2
    return count / min(seconds(count) for _ in range(3))
