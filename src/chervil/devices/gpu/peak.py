"""Measures a GPU's multiply-add rate."""

from time import perf_counter

from chervil.devices.gpu import Gpu
from chervil.ir.dtypes import FLOAT32
from chervil.lower.gpu.builder import GpuBuilder

_CHAINS, _TRIPS = 12, 4096
_LEAST_SECONDS = 0.1
_MOST_TASKS = 1 << 18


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
