"""Measures a GPU's multiply-add rate, and the rate at which it reads its memory."""

from time import perf_counter

import numpy as np

from chervil.devices.gpu import Gpu
from chervil.ir.dtypes import FLOAT32
from chervil.lower.gpu.builder import GpuBuilder

_CHAINS, _TRIPS = 12, 4096
_LEAST_SECONDS = 0.1
_MOST_TASKS = 1 << 18
_READ_BYTES = 256 << 20  # more than a card's caches
_READS = 16  # by each worker
_MOST_LAUNCHES = 256


def peak_flops(gpu: Gpu) -> float:
    tuning, driver = gpu.target.tuning, gpu.driver
    b = GpuBuilder(tuning.lanes, tuning.down * tuning.across, gpu.target)
    seed = b.index(b.thread + b.along).cast(FLOAT32)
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

        tasks = 64
        seconds(tasks)
        while seconds(tasks) < _LEAST_SECONDS and tasks < _MOST_TASKS:
            tasks *= 2
        return 2 * tasks * b.workers * b.lanes * _CHAINS * _TRIPS / min(seconds(tasks) for _ in range(3))


def peak_bandwidth(gpu: Gpu) -> float:
    tuning, driver = gpu.target.tuning, gpu.driver
    b = GpuBuilder(tuning.lanes, tuning.workers, gpu.target)
    data, row = b.buffer("data", FLOAT32), b.workers * b.lanes
    # Neighbouring workers read neighbouring vectors.
    first, *rest = (b.load(data, (b.group * _READS + n) * row + b.worker * b.lanes + b.along) for n in range(_READS))
    total = sum(rest, first)
    with b.when((total < 0.0).any()):  # never
        b.store(b.buffer("result", FLOAT32), 0, total.first())
    shader, task_bytes = gpu.shader(b.finish("bandwidth")), 4 * row * _READS
    tasks = max(min(_READ_BYTES, gpu.target.largest_buffer, gpu.allocator.limit or _READ_BYTES) // task_bytes, 1)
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

        launches = 1
        seconds(launches)
        while seconds(launches) < _LEAST_SECONDS and launches < _MOST_LAUNCHES:
            launches *= 2
        return launches * tasks * task_bytes / min(seconds(launches) for _ in range(3))
