"""Measures the processor's multiply-add rate, with a loop that touches no memory, and the rate at which it reads."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from chervil.devices.cpu import llvm
from chervil.ir.plan import allocate
from chervil.ir.target import CpuTarget

_ITERATIONS = 2_000_000
_TRIALS = 20
_READ_BYTES = 256 << 20  # more than most processors' caches
_STREAMS = 4  # a core prefetches several at once
_READ_TRIALS = 8


def peak_flops(target: CpuTarget, threads: int) -> float:
    lanes, chains = target.vector_bytes // 4, target.vector_registers * 3 // 4
    library = llvm.JitLibrary([llvm.compile_object(_spinning_source(lanes, chains), target)], ["spin"], target)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("spin"))

    def best_rate(_: int) -> float:
        numbers, rates = (ctypes.c_float * (lanes * (chains + 1)))(), []
        for _ in range(_TRIALS):
            start = time.perf_counter()
            spin(numbers, _ITERATIONS)
            rates.append(2 * lanes * chains * _ITERATIONS / (time.perf_counter() - start))
        return sorted(rates)[-_TRIALS // 4]  # not the very best, which may have had a shared core to itself

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(best_rate, range(threads)))


def peak_bandwidth(target: CpuTarget, threads: int) -> float:
    library = llvm.JitLibrary([llvm.compile_object(_reading_source(), target)], ["read_lines"], target)
    read = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(library.address("read_lines"))
    lines = _READ_BYTES // (threads * _STREAMS * 64) | 1  # odd, so that the streams use different sets of a cache
    parts = np.split(allocate(threads * _STREAMS * lines * 64), threads)

    def seconds() -> float:
        # The threads share the memory's channels, so they are timed together.
        start = time.perf_counter()
        list(pool.map(lambda part: read(part.ctypes.data, lines), parts))
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda part: part.fill(1), parts))  # pages that were never written are all one page
        return sum(part.size for part in parts) / min(seconds() for _ in range(_READ_TRIALS))


def _each(line: str, count: int) -> str:
    return "\n".join(line.replace("#", str(number)) for number in range(count))


def _reading_source() -> str:
    """Sums the int64s of consecutive streams, each of `lines` cache lines."""
    line, each = "<8 x i64>", partial(_each, count=_STREAMS)
    sums = "\n".join(f"%sum{n + 1} = add {line} %sum{n}, %values{n}" for n in range(_STREAMS))
    return f"""
define i64 @read_lines(ptr %data, i64 %lines) {{
entry:
{each("%skipped# = mul i64 %lines, #")}
{each(f"%stream# = getelementptr {line}, ptr %data, i64 %skipped#")}
br label %loop
loop:
%done = phi i64 [0, %entry], [%next, %loop]
%sum0 = phi {line} [zeroinitializer, %entry], [%sum{_STREAMS}, %loop]
{each(f"%at# = getelementptr {line}, ptr %stream#, i64 %done")}
{each(f"%values# = load {line}, ptr %at#, align 8")}
{sums}
%next = add i64 %done, 1
%more = icmp ult i64 %next, %lines
br i1 %more, label %loop, label %end
end:
%total = call i64 @llvm.vector.reduce.add.v8i64({line} %sum{_STREAMS})
ret i64 %total
}}
declare i64 @llvm.vector.reduce.add.v8i64({line})
"""


def _spinning_source(lanes: int, chains: int) -> str:
    vector, fma = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    each = partial(_each, count=chains)
    return f"""
define void @spin(ptr %numbers, i64 %iterations) "min-legal-vector-width"="512" {{
entry:
{each(f"%at# = getelementptr {vector}, ptr %numbers, i64 #", count=chains + 1)}
{each(f"%first# = load {vector}, ptr %at#, align 4", count=chains + 1)}
br label %loop
loop:
%left = phi i64 [%iterations, %entry], [%fewer, %loop]
{each(f"%old# = phi {vector} [%first#, %entry], [%new#, %loop]")}
{each(f"%new# = call {vector} {fma}({vector} %old#, {vector} %first{chains}, {vector} %first{chains})")}
%fewer = sub i64 %left, 1
%done = icmp eq i64 %fewer, 0
br i1 %done, label %end, label %loop
end:
{each(f"store {vector} %new#, ptr %at#, align 4")}
ret void
}}
declare {vector} {fma}({vector}, {vector}, {vector})
"""
