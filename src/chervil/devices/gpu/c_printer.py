"""What OpenCL C and CUDA C have in common."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np

from chervil.devices.gpu.printer import ARITHMETIC, BITWISE, COMPARISONS, SourcePrinter
from chervil.ir import dtypes, kernel
from chervil.ir.dtypes import BOOL, FLOAT32, INT32, DType
from chervil.ir.kernel import Access, AtomicOp, Kernel, Memory, Opcode, Register

UINT32, UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)

_OPERATORS = {**ARITHMETIC, **BITWISE, **COMPARISONS, Opcode.SHL: "<<", Opcode.SHR: ">>"}
_WRAPPING = (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.SHL)
_LIBRARY = {Opcode.ABS: "fabs", Opcode.ROUND: "rint", Opcode.REM: "fmod"}
_MAX_DISPLACEMENT = 1 << 20


class CPrinter(SourcePrinter):
    atomic_or: str
    vector_load: str  # templates of {type}, {lanes}, {address} and {value}
    vector_store: str
    shuffle: str  # of {value} and {distance}
    global_space = ""
    float32_suffix = ""  # of the math library's functions
    calls_fma = True
    register_declaration = "const {}"

    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        computes = (x for x in kernel.walk(self.kernel.body) if isinstance(x, kernel.Compute))
        self._sums = {x.result: x.operands for x in computes if x.opcode == Opcode.ADD}

    def parameters(self, space: str, restrict: str) -> str:
        if kernel.Barrier(covers_buffers=True) in kernel.walk(self.kernel.body):
            restrict = ""  # it would let a compiler move accesses past that barrier
        pointers = [
            f"{space}{'' if x in self.written else 'const '}{self.stored_type(x)}* {restrict} m{x.number}"
            for x in self.kernel.buffers
        ]
        return ", ".join([*pointers, *[f"{space}int* fault"] * self.has_faults, *(f"int {x}" for x in self.arguments)])

    def function(self, head: str, task: str, thread: str, shared: str) -> str:
        source = self.kernel
        self.declare_shared(shared)
        for memory in source.private:
            self.line(f"{self.stored_type(memory)} m{memory.number}[{memory.length}];")
        self.define(source.task, task)
        self.define(source.thread, thread)
        for variable in source.variables:
            self.line(f"{self.type(variable.dtype, variable.lanes)} v{variable.number};")
        return "\n".join([head + " {", *self.body(), "}", ""])

    def declare_shared(self, qualifier: str) -> None:
        for memory in self.kernel.shared:
            self.line(f"{qualifier} {self.stored_type(memory)} m{memory.number}[{memory.length}];")

    def stored_type(self, memory: Memory) -> str:
        return self.type(np.dtype(np.uint8) if memory.dtype == BOOL else memory.dtype)

    def address(self, access: Access) -> str:
        """A constant that is added to the pointer, and not to the wrapping index, becomes part of the instruction."""
        base, last = self._sums.get(access.offset, (access.offset, access.offset))
        if base is not last and last.literal is not None and 0 < last.literal < _MAX_DISPLACEMENT:
            return f"m{access.memory.number} + {self.name(base)} + {last.literal}"
        return f"m{access.memory.number} + {self.name(access.offset)}"

    def literal(self, number: float, dtype: DType, lanes: int) -> str:
        scalar = self.scalar(number, dtype)
        return scalar if lanes == 1 else self.pack(dtype, [scalar] * lanes)

    def scalar(self, number: float, dtype: DType) -> str:
        if dtypes.is_float(dtype):
            bits = np.dtype(f"uint{8 * dtype.itemsize}")
            if not math.isfinite(number):
                return self.bitcast(self.scalar(int(np.array(number, dtype).view(bits)), bits), bits, dtype, 1)
            return f"({float(number).hex()}{'f' * (dtype == FLOAT32)})"
        if dtype == INT32 and 0 <= number < 2**31:
            return str(int(number))
        return f"(({self.type(dtype)}){int(number) % 2 ** (8 * dtype.itemsize):#x}u)"

    def load(self, result: Register, access: Access) -> str:
        scalar_load = "*({address})" + " != 0" * (result.dtype == BOOL)
        return self._access(self.vector_load if result.lanes > 1 else scalar_load, access, result)

    def store(self, access: Access, value: Register) -> None:
        self.line(self._access(self.vector_store if value.lanes > 1 else "*({address}) = {value}", access, value) + ";")

    def _access(self, template: str, access: Access, x: Register) -> str:
        kind = self.type(x.dtype, x.lanes)
        return template.format(type=kind, lanes=x.lanes, address=self.address(access), value=self.name(x))

    def fault(self, fault: kernel.Fault) -> None:
        index = f"({self.type(UINT64)}){self.name(fault.index)}"
        with self.block(f"if ({self.atomic_or}(fault, 1) == 0)"):
            for word, value in enumerate((self.site(fault), index, f"{index} >> 32", self.name(fault.size))):
                self.line(f"fault[{word + 1}] = (int)({value});")

    def communicate(self, statement: kernel.Communication) -> str:
        if isinstance(statement, kernel.HasFault):
            return f"*(volatile {self.global_space}int*)fault != 0"
        if isinstance(statement, kernel.UniformLoad):
            self.line(self.barrier + ";")
            return self.load(statement.result, statement.access)
        if isinstance(statement, kernel.Shuffle):
            return self.shuffle.format(value=self.name(statement.value), distance=statement.distance)
        operands = ", ".join(map(self.name, statement.operands))
        return self.atomic(statement.opcode, statement.result.dtype, self.address(statement.access), operands)

    def compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str:
        names, dtype, lanes = [self.name(x) for x in operands], operands[-1].dtype, result.lanes
        a, b, is_float = names[0], names[-1], dtypes.is_float(dtype)
        match opcode:
            case Opcode.EXTRACT:
                return self.extract(operands[0], int(operands[1].literal or 0))
            case Opcode.WHERE:
                return f"{a} ? {names[1]} : {b}"
            case Opcode.MIN | Opcode.MAX:
                return f"{a} {'<' if opcode == Opcode.MIN else '>'} {b} ? {a} : {b}"
            case Opcode.NOT:
                return f"{'!' if dtype == BOOL else '~'}{a}"
            case Opcode.BITCAST:
                return self.bitcast(a, dtype, result.dtype, lanes)
            case Opcode.WIDEN_FLOAT16:
                return self.widen_float16(a, lanes)
            case Opcode.TRUNCATE:
                return self.convert(a, result.dtype, lanes)
            case Opcode.CAST:
                return self._cast(operands[0], result)
            case Opcode.FMA if not is_float:
                return self._wrapping("{} * {} + {}", names, result)
            case Opcode.FMA if not self.calls_fma:
                return f"{a} * {names[1]} + {b}"
            case Opcode.NEG:
                return f"-{a}" if is_float else self._wrapping("-{}", names, result)
            case Opcode.ABS if not is_float:
                return a if dtype.kind == "u" else f"{a} < 0 ? {self._wrapping('-{}', names, result)} : {a}"
            case Opcode.REM if not is_float:
                return f"{a} % {b}"
            case _ if opcode in _WRAPPING and not is_float:
                return self._wrapping(f"{{}} {_OPERATORS[opcode]} {{}}", names, result)
            case _ if opcode in _OPERATORS:
                return f"{a} {_OPERATORS[opcode]} {b}"
        return f"{_LIBRARY.get(opcode, opcode)}{self.float32_suffix * (dtype == FLOAT32)}({', '.join(names)})"

    def convert(self, name: str, new: DType, lanes: int) -> str:
        """C's own conversion of each lane."""
        return f"({self.type(new)}){name}"

    def widen_float16(self, name: str, lanes: int) -> str:
        return f"widen_float16({name})"

    def _wrapping(self, form: str, names: Sequence[str], result: Register) -> str:
        """Signed overflow is undefined in C, and small types are promoted to int."""
        unsigned = UINT64 if result.dtype.itemsize == 8 else UINT32
        if result.lanes == 1:
            return f"({self.type(result.dtype)})({form.format(*(f'({self.type(unsigned)}){x}' for x in names))})"
        inner = form.format(*(self.bitcast(x, result.dtype, unsigned, result.lanes) for x in names))
        return self.bitcast(inner, unsigned, result.dtype, result.lanes)

    def _cast(self, x: Register, result: Register) -> str:
        name, new, number = self.name(x), result.dtype, partial(self.literal, lanes=x.lanes)
        if new == BOOL:
            return f"{name} != {number(0, x.dtype)}"
        if x.dtype == BOOL:
            return f"{name} ? {number(1, new)} : {number(0, new)}"
        converted = self.convert(name, new, x.lanes)
        if not dtypes.is_float(x.dtype) or dtypes.is_float(new):
            return converted
        low, high = int(np.iinfo(new).min), int(np.iinfo(new).max)
        ends = (
            f"{name} {test} {number(bound, x.dtype)} ? {number(end, new)}"
            for test, bound, end in ((">=", high + 1, high), ("<=", low, low))
        )
        return " : ".join([f"{name} != {name} ? {number(0, new)}", *ends, converted])

    @abstractmethod
    def atomic(self, opcode: AtomicOp, dtype: DType, address: str, operands: str) -> str: ...

    @abstractmethod
    def extract(self, vector: Register, lane: int) -> str: ...

    @abstractmethod
    def bitcast(self, expression: str, old: DType, new: DType, lanes: int) -> str: ...
