"""Prints a kernel as CUDA C that needs no header. Vectors are only loaded, stored, packed and unpacked."""

import math
from collections.abc import Sequence

from chervil.devices.gpu.c import CPrinter
from chervil.ir import dtypes
from chervil.ir.dtypes import BOOL, FLOAT64, DType
from chervil.ir.kernel import AtomicOp, Kernel, Register

# A plain char is unsigned on Arm, and a plain long has 32 bits on Windows.
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_ATOMICS = {AtomicOp.EXCHANGE: "Exch", AtomicOp.COMPARE_EXCHANGE: "CAS"}
_MAX_ACCESS_BYTES = 16
_VECTOR = "template <typename T, int lanes, int alignment> struct alignas(alignment) Vector { T lane[lanes]; };\n"
_WIDEN = """#if defined(__CUDA_ARCH__) && !defined(WIDENS_FLOAT16)
#define WIDENS_FLOAT16
__device__ inline float widen_float16(unsigned short x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
    return y;
}
#endif
"""


def render(kernel: Kernel) -> str:
    printer = _CudaPrinter(kernel)
    bounds = f"__launch_bounds__({kernel.workgroup_size})"
    head = f'extern "C" __global__ void {bounds} {kernel.name}({printer.parameters("", "__restrict__")})'
    text = printer.function(head, "blockIdx.x", "threadIdx.x", f"__shared__ __align__({_MAX_ACCESS_BYTES})")
    return _VECTOR * ("Vector<" in text) + _WIDEN * ("widen_float16" in text) + text


class _CudaPrinter(CPrinter):
    barrier = buffer_barrier = "__syncthreads()"
    atomic_or = "atomicOr"
    vector_load, vector_store = "*(const {type}*)({address})", "*({type}*)({address}) = {value}"
    shuffle = "__shfl_xor_sync(0xffffffffu, {value}, {distance})"
    float32_suffix = "f"

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if lanes > 1:
            return f"Vector<{self.type(dtype)}, {lanes}, {math.gcd(lanes * dtype.itemsize, _MAX_ACCESS_BYTES)}>"
        if dtype == BOOL:
            return "bool"
        if dtypes.is_float(dtype):
            return "double" if dtype == FLOAT64 else "float"
        return ("unsigned " if dtype.kind == "u" else "signed " * (dtype.itemsize == 1)) + _INTEGERS[dtype.itemsize]

    def pack(self, dtype: DType, scalars: Sequence[str]) -> str:
        return self.type(dtype, len(scalars)) + "{{" + ", ".join(scalars) + "}}"

    def extract(self, vector: Register, lane: int) -> str:
        return f"{self.name(vector)}.lane[{lane}]"

    def bitcast(self, expression: str, old: DType, new: DType, lanes: int) -> str:
        if dtypes.is_float(old):
            expression = f"{'__double_as_longlong' if old == FLOAT64 else '__float_as_int'}({expression})"
        if dtypes.is_float(new):
            return f"{'__longlong_as_double' if new == FLOAT64 else '__int_as_float'}({expression})"
        return f"(({self.type(new)}){expression})"

    def atomic(self, opcode: AtomicOp, dtype: DType, address: str, operands: str) -> str:
        return f"atomic{_ATOMICS.get(opcode, opcode.title())}(({self.type(dtype)}*)({address}), {operands})"
