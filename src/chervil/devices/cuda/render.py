"""Prints a kernel as CUDA C that needs no header. Vectors are only loaded, stored, packed and unpacked."""

import math
from collections.abc import Sequence

from chervil.devices.cuda import ptx
from chervil.devices.cuda.target import MAX_STATIC_SHARED_BYTES
from chervil.devices.gpu.c_printer import CPrinter
from chervil.ir import dtypes
from chervil.ir import kernel as statements
from chervil.ir.dtypes import BOOL, FLOAT64, DType
from chervil.ir.kernel import AtomicOp, Kernel, Opcode, Register

# A plain char is unsigned on Arm, and a plain long has 32 bits on Windows.
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_ATOMICS = {AtomicOp.EXCHANGE: "Exch", AtomicOp.COMPARE_EXCHANGE: "CAS"}
_MAX_ACCESS_BYTES = 16
_MIN_TILE_REGISTERS = 32
_VECTOR = "template <typename T, int lanes, int alignment> struct alignas(alignment) Vector { T lane[lanes]; };\n"


def render(kernel: Kernel) -> str:
    printer = _CudaPrinter(kernel)
    # Without a number of workgroups, the assembler spills accumulators to fit one more on a multiprocessor.
    has_fragments = any(isinstance(x, statements.Mma) for x in statements.walk(kernel.body))
    has_tile = has_fragments or sum(x.lanes for x in kernel.variables) >= _MIN_TILE_REGISTERS
    bounds = f"__launch_bounds__({kernel.workgroup_size}{', 1' * has_tile})"
    head = f'extern "C" __global__ void {bounds} {kernel.name}({printer.parameters("", "__restrict__")})'
    text = printer.function(head, "blockIdx.x", "threadIdx.x", f"__shared__ __align__({_MAX_ACCESS_BYTES})")
    return _VECTOR * ("Vector<" in text) + "".join(printer.functions.values()) + text


class _CudaPrinter(CPrinter):
    barrier = buffer_barrier = "__syncthreads()"
    atomic_or = "atomicOr"
    vector_load, vector_store = "*(const {type}*)({address})", "*({type}*)({address}) = {value}"
    shuffle = "__shfl_xor_sync(0xffffffffu, {value}, {distance})"
    float32_suffix = "f"

    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        self.functions: dict[str, str] = {}  # the definitions of those that it calls

    def declare_shared(self, qualifier: str) -> None:
        if self.kernel.shared_bytes <= MAX_STATIC_SHARED_BYTES:
            super().declare_shared(qualifier)
            return
        (memory,) = self.kernel.shared
        self.line("extern __shared__ __align__(128) unsigned char shared_memory[];")
        self.line(f"{self.stored_type(memory)}* const m{memory.number} = ({self.stored_type(memory)}*)shared_memory;")

    def compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        if opcode not in ptx.FUNCTIONS:
            return super().compute(result, opcode, operands)
        return self._call(
            "fast_exp2" if opcode == Opcode.EXP2 else opcode, ptx.FUNCTIONS[opcode], *map(self.name, operands)
        )

    def use_tensor_cores(self, statement: statements.TensorCoreStatement) -> None:
        match statement:
            case statements.Mma(result, instruction, a, b, sums):
                types, lanes = zip(*((self.type(x.dtype, x.lanes), x.lanes) for x in (a, b, sums)))
                self.define(result, self._call(*ptx.mma(instruction, types, lanes), *map(self.name, (a, b, sums))))
            case statements.LoadFragment(result, access, is_transposed):
                function = ptx.load_matrices(self.type(result.dtype, result.lanes), result.lanes, is_transposed)
                self.define(result, self._call(*function, self.address(access)))
            case statements.AsyncCopy(destination, source):
                count = f"{self.name(source.mask)} ? 16 : 0" if source.mask else "16"
                self.line(
                    self._call("copy_async", ptx.COPY_ASYNC, self.address(destination), self.address(source), count)
                    + ";"
                )
            case statements.CommitCopies():
                self.line(ptx.COMMIT)
            case statements.WaitForCopies(pending):
                self.line(ptx.WAIT.format(pending=pending))

    def _call(self, name: str, definition: str, *arguments: str) -> str:
        self.functions[name] = definition
        return f"{name}({', '.join(arguments)})"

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
