"""Prints a kernel as OpenCL C 1.2. A vector of bools is one of ints, each 0 or -1, as comparisons give them."""

from collections.abc import Sequence

import numpy as np

from chervil.devices.gpu.c_printer import UINT64, CPrinter
from chervil.devices.opencl import features
from chervil.ir import dtypes
from chervil.ir.dtypes import BOOL, FLOAT64, DType
from chervil.ir.kernel import AtomicOp, Kernel, Opcode, Register

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_ATOMICS = {AtomicOp.EXCHANGE: "xchg", AtomicOp.COMPARE_EXCHANGE: "cmpxchg"}
# PoCL has an instruction only for whole vectors.
_WIDEN = """#ifndef WIDENS_FLOAT16
#define WIDENS_FLOAT16
float widen_float16(ushort x) {
    const ushort4 bits = (ushort4)(x);
    return vload_half4(0, (const __private half*)&bits).s0;
}
#endif
"""
# Unlike cl_khr_fp16's conversions, vstore_half must keep subnormal numbers.
_NARROW = """#ifndef NARROWS_FLOAT16
#define NARROWS_FLOAT16
#define NARROW(n) uint##n narrow_float16_##n(float##n x) { \\
    ushort##n bits; \\
    vstore_half##n##_rte(x, 0, (__private half*)&bits); \\
    return convert_uint##n(bits); \\
}
NARROW(4) NARROW(8) NARROW(16)
uint narrow_float16_1(float x) { return narrow_float16_4((float4)(x)).s0; }
#endif
"""


def render(kernel: Kernel, has_float64: bool) -> str:
    printer = _OpenClPrinter(kernel, has_float64)
    size = f"__attribute__((reqd_work_group_size({kernel.workgroup_size}, 1, 1)))"
    head = f"__kernel {size} void {kernel.name}({printer.parameters('__global ', 'restrict')})"
    text = printer.function(head, "get_group_id(0)", "get_local_id(0)", "__local __attribute__((aligned(16)))")
    text = _WIDEN * ("widen_float16" in text) + _NARROW * ("narrow_float16" in text) + text
    text = "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n" * ("atom_" in text) + text
    return "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * ("double" in text) + text


class _OpenClPrinter(CPrinter):
    has_vectors = True
    barrier = "barrier(CLK_LOCAL_MEM_FENCE)"
    buffer_barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"
    global_space = "__global "
    atomic_or = "atomic_or"
    vector_load, vector_store = "vload{lanes}(0, {address})", "vstore{lanes}({value}, 0, {address})"
    shuffle = features.SHUFFLE
    calls_fma = False  # `fma` is slow where the hardware lacks it, and `mad` may be inaccurate

    def __init__(self, source: Kernel, has_float64: bool) -> None:
        super().__init__(source)
        self._has_float64 = has_float64  # without it, such numbers are only moved

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if dtype == BOOL:
            scalar = "bool" if lanes == 1 else "int"
        elif dtypes.is_float(dtype):
            scalar = "float" if dtype != FLOAT64 else "double" if self._has_float64 else "ulong"
        else:
            scalar = "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
        return scalar if lanes == 1 else f"{scalar}{lanes}"

    def scalar(self, number: float, dtype: DType) -> str:
        if dtype == FLOAT64 and not self._has_float64:
            return super().scalar(int(np.array(number, dtype).view(UINT64)), UINT64)
        return super().scalar(number, dtype)

    def compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        if opcode == Opcode.DOT_INT8:
            return features.DOT.format(*map(self.name, operands))
        if opcode == Opcode.PACK_FLOAT16:
            low, high = (f"narrow_float16_{x.lanes}({self.name(x)})" for x in operands)
            return f"as_{self.type(result.dtype, result.lanes)}({low} | {high} << 16)"
        return super().compute(result, opcode, operands)

    def pack(self, dtype: DType, scalars: Sequence[str]) -> str:
        lanes = [f"-(int){x}" if dtype == BOOL else x for x in scalars]
        return f"(({self.type(dtype, len(lanes))})({', '.join(lanes if len(set(lanes)) > 1 else lanes[:1])}))"

    def extract(self, vector: Register, lane: int) -> str:
        return f"{self.name(vector)}.s{lane:x}{' != 0' * (vector.dtype == BOOL)}"

    def bitcast(self, expression: str, old: DType, new: DType, lanes: int) -> str:
        return f"as_{self.type(new, lanes)}({expression})"

    def convert(self, name: str, new: DType, lanes: int) -> str:
        return super().convert(name, new, lanes) if lanes == 1 else f"convert_{self.type(new, lanes)}({name})"

    def widen_float16(self, name: str, lanes: int) -> str:
        return f"vload_half{lanes}(0, (const __private half*)&{name})" if lanes > 1 else f"widen_float16({name})"

    def atomic(self, opcode: AtomicOp, dtype: DType, address: str, operands: str) -> str:
        return f"{'atom' if dtype.itemsize == 8 else 'atomic'}_{_ATOMICS.get(opcode, opcode)}({address}, {operands})"
