"""Measures a GPU's multiply-add rate, and the rate at which it reads its memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from chervil.devices.gpu.driver import Block, Driver, Shader
from chervil.ir import dtypes
from chervil.ir.dtypes import FLOAT32, INT32
from chervil.ir.kernel import Opcode
from chervil.ir.target.gpu import GpuTarget
from chervil.ir.target.matrix import FMA, MatrixInstruction
from chervil.lower.codegen.builder import Reg
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.tensor_cores.fragments import Warp

_CHAINS, _TRIPS, _WARPS = 12, 4096, 4
_MIN_SECONDS = 0.1
_MAX_WORKGROUPS = 1 << 18
_READ_BYTES = 256 << 20  # more than a discrete GPU's caches
_READS = 16  # by each thread
_MAX_LAUNCHES = 256


def peak_flops(driver: Driver, target: GpuTarget, instruction: str = "float32") -> float:
    units = {x.opcode: x for x in target.tensor_cores.instructions} if target.tensor_cores else {}
    if unit := units.get(instruction):
        b = GpuBuilder(1, _WARPS * unit.threads, target)
        total, multiply_adds = _matrix_chains(b, replace(unit, products=1))
    else:
        b = GpuBuilder(target.tuning.lanes, target.tuning.threads_m * target.tuning.threads_n, target)
        dots = {x.opcode: x for x in target.dot_instructions}
        total, multiply_adds = _lane_chains(b, dots.get(instruction, replace(FMA, sum_type=instruction)))
    shader = _finish(driver, b, "peak", total.cast(FLOAT32))
    with driver:
        blocks = [driver.allocate(4)]
        rate = _rate(lambda workgroups: _seconds(driver, shader, blocks, workgroups, 1), 64, _MAX_WORKGROUPS)
    return 2 * multiply_adds * rate


def _lane_chains(b: GpuBuilder, x: MatrixInstruction) -> tuple[Reg, int]:
    """A result that needs them all, and a workgroup's multiply-adds."""
    seed = b.index(b.global_thread + b.along).cast(dtypes.from_name(x.sum_type or ""))
    chains = [b.variable(seed + n) for n in range(_CHAINS)]
    with b.loop(0, _TRIPS):
        for chain in chains:
            old = chain.get()
            chain.set(old.fma(0.999, 0.5) if dtypes.is_float(old.dtype) else old.apply(Opcode(x.opcode), seed, old))
    return sum((chain.get() for chain in chains), seed), b.workgroup_size * b.lanes * _CHAINS * _TRIPS * x.k


def _matrix_chains(b: GpuBuilder, x: MatrixInstruction) -> tuple[Reg, int]:
    """Likewise on tensor cores. Each chain has operands of its own, or a compiler would merge them."""
    warp, word = Warp(b, x), b.index(b.global_thread).cast(INT32)
    a_words, b_words = (layout.length // x.per_word for layout in (x.a_layout, x.b_layout))
    chains = [b.variable(warp.zeros()) for _ in range(_CHAINS)]
    with b.loop(0, _TRIPS):
        for n, chain in enumerate(chains):
            chain.set(warp.multiply([word] * a_words, [word + n] * b_words, chain.get()))
    first, *rest = (chain.get().extract(0) for chain in chains)
    return sum(rest, first), _WARPS * _CHAINS * _TRIPS * x.m * x.n * x.k


def peak_bandwidth(driver: Driver, target: GpuTarget, max_bytes: int | None) -> float:
    b = GpuBuilder(target.tuning.lanes, target.tuning.workgroup_size, target)
    data, row = b.buffer("data", FLOAT32), b.workgroup_size * b.lanes
    start = b.workgroup * _READS * row + b.thread * b.lanes + b.along  # so that the loads coalesce
    first, *rest = (b.load(data, start + n * row) for n in range(_READS))
    shader, each = _finish(driver, b, "bandwidth", sum(rest, first)), 4 * row * _READS  # bytes for a workgroup
    workgroups = max(min(_READ_BYTES, target.max_buffer_bytes, max_bytes or _READ_BYTES) // each, 1)
    with driver:
        blocks = [driver.allocate(workgroups * each), driver.allocate(4)]
        # Not a constant, which a GPU may compress. Bytes below 64 make small positive floats.
        driver.write(blocks[0], np.tile(np.random.default_rng(0).integers(1, 64, each, np.uint8), workgroups))
        return workgroups * each * _rate(partial(_seconds, driver, shader, blocks, workgroups), 1, _MAX_LAUNCHES)


def _finish(driver: Driver, b: GpuBuilder, name: str, total: Reg) -> Shader:
    with b.when((total < 0.0).any()):  # never, but no compiler can tell
        b.store(b.buffer("result", FLOAT32), 0, total.first())
    kernel = b.finish(name)
    return Shader.of(kernel, driver.compile(kernel))


def _seconds(driver: Driver, shader: Shader, blocks: Sequence[Block], workgroups: int, launches: int) -> float:
    program, began = driver.programs([shader])[shader.name], perf_counter()
    for _ in range(launches):
        driver.launch(program, blocks, [workgroups, 0])
    driver.finish()
    return perf_counter() - began


def _rate(seconds: Callable[[int], float], count: int, max_count: int) -> float:
    """Units of work a second, with `count` of them doubled until they take long enough to time."""
    seconds(count)
    while seconds(count) < _MIN_SECONDS and count < max_count:
        count *= 2
    return count / min(seconds(count) for _ in range(3))
