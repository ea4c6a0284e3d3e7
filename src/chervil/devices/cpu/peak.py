"""Measures the processor's rate of each multiplying instruction, and the rates at which it reads."""

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from chervil.devices.cpu import llvm
from chervil.devices.cpu.render import render
from chervil.ir import dims, dtypes
from chervil.ir.dtypes import FLOAT32, INT32, INT64
from chervil.ir.kernel import Access, Kernel, Opcode, TileMatMul
from chervil.ir.plan import allocate
from chervil.ir.target import CpuTarget
from chervil.ir.target.matrix import DOT_INT16, DOT_UINT8_PAIRS, MMLA_INT8, MatrixInstruction
from chervil.lower.codegen.builder import Builder

# A trial is short, so that most have their core to themselves on a busy machine.
_TRIAL_SECONDS, _TRIALS = 0.001, 40
_OPERAND_BYTES = 64 << 10
_TILE_STEPS = 16  # 32 KiB, which stay in the first-level cache
_READ_BYTES = 256 << 20  # more than most processors' caches
_STREAMS = 4  # a core prefetches several at once
_READ_TRIALS = 8
_REPEATS = dims.Symbol("repeats")


class _Loop:
    """A kernel that takes one buffer, and repeats its work a number of times."""

    def __init__(self, source: Kernel, target: CpuTarget) -> None:
        self._library = llvm.JitLibrary([llvm.compile_object(render([source], target), target)], [source.name], target)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._call = prototype(self._library.address(source.name))

    def seconds(self, data: dtypes.Array, repeats: int) -> float:
        arguments = (ctypes.c_int64 * 3)(0, data.ctypes.data, repeats)
        start = time.perf_counter()
        self._call(arguments, 0, 0)
        return time.perf_counter() - start

    def rate(self, nbytes: int, threads: int) -> float:
        """Repeats a second, when each thread has a buffer of zeros to itself."""

        def own_rate(_: int) -> float:
            data, repeats = allocate(nbytes), 1
            data.fill(0)
            while min(self.seconds(data, repeats) for _ in range(2)) < _TRIAL_SECONDS:
                repeats *= 2
            # Not the very best, which may have had a shared core to itself.
            return repeats / sorted(self.seconds(data, repeats) for _ in range(_TRIALS))[_TRIALS // 8]

        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(own_rate, range(threads)))


def peak_flops(target: CpuTarget, threads: int, instruction: str) -> float:
    loop, operations = _multiplying(target, instruction)
    return operations * loop.rate(_OPERAND_BYTES, threads)


def peak_bandwidth(target: CpuTarget, threads: int) -> float:
    loop, nbytes = _reading(target, _READ_BYTES // threads)
    parts = np.split(allocate(threads * nbytes), threads)

    def seconds() -> float:
        # The threads share the memory's channels, so they are timed together.
        start = time.perf_counter()
        list(pool.map(lambda part: loop.seconds(part, 1), parts))
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda part: part.fill(1), parts))  # pages that were never written are all one page
        return threads * nbytes / min(seconds() for _ in range(_READ_TRIALS))


def cache_bandwidth(target: CpuTarget, threads: int) -> float:
    loop, nbytes = _reading(target, target.cache_bytes // 4)
    return nbytes * loop.rate(nbytes, threads)


@functools.cache
def _multiplying(target: CpuTarget, name: str) -> tuple[_Loop, int]:
    """And the operations of one repeat."""
    known = {x.opcode: x for x in (*target.microkernels, *target.matrix_units, DOT_INT16, DOT_UINT8_PAIRS)}
    x = known.get(name, MatrixInstruction("fma", sum_type=name))
    write: Callable[..., tuple[Kernel, int]] = _register_tile if x.m == 1 or x == MMLA_INT8 else _matrix_tile
    source, multiply_adds = write(target, x)
    return _Loop(source, target), 2 * multiply_adds


def _register_tile(target: CpuTarget, x: MatrixInstruction) -> tuple[Kernel, int]:
    """A matmul's microkernel, on operands that stay in registers and the first-level cache."""
    is_dot = x.opcode != "fma"
    operand_type = INT32 if is_dot else dtypes.from_name(x.sum_type or "")
    sum_type = FLOAT32 if x.sum_type == "float32" else operand_type
    b, rows, vectors = Builder(target.lanes(operand_type)), 6 - x.needs_temporaries, target.vector_registers // 8
    data = b.buffer("data", operand_type)
    columns = [b.load(data, n * b.lanes + b.lane) for n in range(vectors)]
    sums = [[b.variable(b.constant(0, sum_type, b.lanes)) for _ in columns] for _ in range(rows)]
    with b.loop(0, _REPEATS), b.loop(0, steps := 32) as step:
        for row, totals in enumerate(sums):
            a = b.load(data, (vectors + step * rows + row) * b.lanes + b.lane)
            for column, total in zip(columns, totals):
                total.set(a.apply(Opcode(x.opcode), column, total.get()))
    for n, result in enumerate(total.get() for totals in sums for total in totals):
        b.store(data, n * b.lanes + b.lane, result if sum_type == operand_type else result.bitcast(operand_type))
    return b.finish("peak"), steps * rows * vectors * b.lanes * x.k


def _matrix_tile(target: CpuTarget, x: MatrixInstruction) -> tuple[Kernel, int]:
    b, side = Builder(target.lanes(INT32)), TileMatMul.SIDE
    data = b.buffer("data", FLOAT32 if x.sum_type == "float32" else INT32)
    sums, operands = (Access(data, b.index(start).register) for start in (0, side * side))
    with b.loop(0, _REPEATS):
        b.emit(TileMatMul(x, sums, operands, operands, b.index(_TILE_STEPS).register))
    return b.finish("peak"), _TILE_STEPS * side * side * x.k


def _reading(target: CpuTarget, max_bytes: int) -> tuple[_Loop, int]:
    """A loop that sums consecutive streams of whole cache lines, and their bytes."""
    b, words = Builder(target.lanes(INT64)), target.cache_line_bytes // 8
    lines = max_bytes // (_STREAMS * 8 * words) | 1  # odd, so that the streams use different sets of a cache
    data, sums = b.buffer("data", INT64), [b.variable(b.constant(0, INT64, b.lanes)) for _ in range(_STREAMS)]
    with b.loop(0, _REPEATS), b.loop(0, lines) as line:
        for stream, total in enumerate(sums):
            for start in range(0, words, b.lanes):
                total.set(total.get() + b.load(data, (stream * lines + line) * words + start + b.lane))
    for n, total in enumerate(sums):
        b.store(data, n * b.lanes + b.lane, total.get())
    return _Loop(b.finish("read"), target), _STREAMS * lines * 8 * words
