"""Measures the processor's multiply-add rate with a loop that touches no memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from chervil.devices.cpu import llvm
from chervil.ir.target import Target

_PASSES = 2_000_000
_TRIALS = 20


def peak_flops(target: Target, threads: int) -> float:
    lanes, chains = target.vector_bytes // 4, target.vector_registers * 3 // 4
    library = llvm.Library([llvm.compile_object(_source(lanes, chains), target)], ["spin"], target)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("spin"))

    def best_rate(_: int) -> float:
        numbers, rates = (ctypes.c_float * (lanes * (chains + 1)))(), []
        for _ in range(_TRIALS):
            start = time.perf_counter()
            spin(numbers, _PASSES)
            rates.append(2 * lanes * chains * _PASSES / (time.perf_counter() - start))
        return sorted(rates)[-_TRIALS // 4]  # not the very best, which may have had a shared core to itself

    with ThreadPoolExecutor(threads) as workers:
        return sum(workers.map(best_rate, range(threads)))


def _source(lanes: int, chains: int) -> str:
    vector, fma = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"

    def each(line: str, count: int = chains) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(count))

    return f"""
define void @spin(ptr %numbers, i64 %passes) "min-legal-vector-width"="512" {{
entry:
{each(f"%at# = getelementptr {vector}, ptr %numbers, i64 #", chains + 1)}
{each(f"%first# = load {vector}, ptr %at#, align 4", chains + 1)}
br label %loop
loop:
%left = phi i64 [%passes, %entry], [%fewer, %loop]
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
