"""What OpenCL C and CUDA C have in common."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from chervil.devices.gpu.printer import Printer
from chervil.ir import dtypes, kernel
from chervil.ir.dtypes import BOOL, FLOAT32, INT32, DType
from chervil.ir.kernel import Access, Kernel, Memory, Register

UINT32, UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)

_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_OPERATORS = {
    **_WRAPPING,
    "div": "/",
    "shr": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "eq": "==",
    "lt": "<",
    "le": "<=",
}
_LIBRARY = {"abs": "fabs", "round": "rint", "rem": "fmod"}
_MAX_DISPLACEMENT = 1 << 20


class CPrinter(Printer):
    atomic_or: str
    global_space = ""

    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        computes = (x for x in kernel.walk(self.kernel.body) if isinstance(x, kernel.Compute))
        self._sums = {x.result: x.operands for x in computes if x.opcode == "add"}

    def parameters(self, space: str, restrict: str) -> str:
        if kernel.Barrier(covers_buffers=True) in kernel.walk(self.kernel.body):
            restrict = ""  # it would let a compiler move accesses past that barrier
        pointers = [
            f"{space}{'' if x in self.written else 'const '}{self.stored_type(x)}* {restrict} m{x.number}"
            for x in self.kernel.buffers
        ]
        words = ["tasks", "first_site", *map(self.name, self.kernel.sizes)]
        return ", ".join([*pointers, *[f"{space}int* fault"] * self.has_faults, *(f"int {word}" for word in words)])

    def function(self, head: str, task: str, thread: str, shared: str) -> str:
        source = self.kernel
        for memory in source.shared:
            self.line(f"{shared} {self.stored_type(memory)} m{memory.number}[{memory.length}];")
        for memory in source.private:
            self.line(f"{self.stored_type(memory)} m{memory.number}[{memory.length}];")
        self.define(source.task, task)
        self.define(source.thread, thread)
        for variable in source.variables:
            self.line(f"{self.type(variable.dtype, variable.lanes)} v{variable.number};")
        return "\n".join([head + " {", *self.body(), "}", ""])

    def stored_type(self, memory: Memory) -> str:
        return self.type(np.dtype(np.uint8) if memory.dtype == BOOL else memory.dtype)

    def address(self, access: Access) -> str:
        """A constant that is added to the pointer, and not to the wrapping index, becomes part of the instruction."""
        base, last = self._sums.get(access.offset, (access.offset, access.offset))
        if base is not last and last.literal is not None and 0 < last.literal < _MAX_DISPLACEMENT:
            return f"m{access.memory.number} + {self.name(base)} + {last.literal}"
        return f"m{access.memory.number} + {self.name(access.offset)}"

    def define(self, register: Register, expression: str) -> None:
        self.line(f"const {self.type(register.dtype, register.lanes)} {self.name(register)} = {expression};")

    def counter(self, name: str) -> str:
        return f"int {name}"

    def literal(self, register: Register) -> str:
        assert register.literal is not None
        scalar = self.scalar(register.literal, register.dtype)
        return scalar if register.lanes == 1 else self.pack(register, [scalar] * register.lanes)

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
        if result.lanes > 1:
            return self.load_vector(result, self.address(access))
        return f"*({self.address(access)}){' != 0' * (result.dtype == BOOL)}"

    def store(self, access: Access, value: Register) -> None:
        address = self.address(access)
        self.line(f"{self.store_vector(address, value)};" if value.lanes > 1 else f"*({address}) = {self.name(value)};")

    def fault(self, fault: kernel.Fault) -> None:
        index = f"({self.type(UINT64)}){self.name(fault.index)}"
        with self.block(f"if ({self.atomic_or}(fault, 1) == 0)"):
            for word, value in enumerate((self.site(fault), index, f"{index} >> 32", self.name(fault.size))):
                self.line(f"fault[{word + 1}] = (int)({value});")

    def cooperate(self, statement: kernel.Cooperation) -> str:
        if isinstance(statement, kernel.HasFault):
            return f"*(volatile {self.global_space}int*)fault != 0"
        if isinstance(statement, kernel.UniformLoad):
            self.line(self.barrier + ";")
            return self.load(statement.result, statement.access)
        operands = ", ".join(map(self.name, statement.operands))
        return self.atomic(statement.opcode, statement.result.dtype, self.address(statement.access), operands)

    def compute(self, result: Register, function: str, operands: Sequence[Register]) -> str:
        names, dtype, lanes = [self.name(x) for x in operands], operands[-1].dtype, result.lanes
        a, b, is_float = names[0], names[-1], dtypes.is_float(dtype)
        match function:
            case "pack":
                return self.pack(result, names)
            case "extract":
                return self.extract(operands[0], int(operands[1].literal or 0))
            case "where":
                return f"{a} ? {names[1]} : {b}"
            case "min" | "max":
                return f"{a} {'<' if function == 'min' else '>'} {b} ? {a} : {b}"
            case "not":
                return f"{'!' if dtype == BOOL else '~'}{a}"
            case "bitcast":
                return self.bitcast(a, dtype, result.dtype, lanes)
            case "widen_float16":
                return self.widen_float16(a, lanes)
            case "truncate":
                return self.convert(a, result.dtype, lanes)
            case "cast":
                return self._cast(operands[0], result)
            case "fma":
                return self.fma(names, dtype) if is_float else self._wrapping("{} * {} + {}", names, result)
            case "neg":
                return f"-{a}" if is_float else self._wrapping("-{}", names, result)
            case "abs" if not is_float:
                return a if dtype.kind == "u" else f"{a} < 0 ? {self._wrapping('-{}', names, result)} : {a}"
            case "rem" if not is_float:
                return f"{a} % {b}"
            case _ if function in _WRAPPING and not is_float:
                return self._wrapping(f"{{}} {_WRAPPING[function]} {{}}", names, result)
            case _ if function in _OPERATORS:
                return f"{a} {_OPERATORS[function]} {b}"
        return f"{self.library(_LIBRARY.get(function, function), dtype)}({', '.join(names)})"

    def _wrapping(self, form: str, names: Sequence[str], result: Register) -> str:
        """Signed overflow is undefined in C, and small types are promoted to int."""
        unsigned = UINT64 if result.dtype.itemsize == 8 else UINT32
        if result.lanes == 1:
            return f"({self.type(result.dtype)})({form.format(*(f'({self.type(unsigned)}){x}' for x in names))})"
        inner = form.format(*(self.bitcast(x, result.dtype, unsigned, result.lanes) for x in names))
        return self.bitcast(inner, unsigned, result.dtype, result.lanes)

    def _cast(self, x: Register, result: Register) -> str:
        def number(value: float, dtype: DType) -> str:
            return self.literal(Register(0, dtype, x.lanes, value))

        name, new = self.name(x), result.dtype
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
    def type(self, dtype: DType, lanes: int = 1) -> str: ...

    @abstractmethod
    def atomic(self, function: str, dtype: DType, address: str, operands: str) -> str: ...

    @abstractmethod
    def pack(self, result: Register, scalars: Sequence[str]) -> str: ...

    @abstractmethod
    def extract(self, vector: Register, lane: int) -> str: ...

    @abstractmethod
    def bitcast(self, expression: str, old: DType, new: DType, lanes: int) -> str: ...

    @abstractmethod
    def convert(self, name: str, new: DType, lanes: int) -> str:
        """C's own conversion of each lane."""

    @abstractmethod
    def widen_float16(self, name: str, lanes: int) -> str: ...

    @abstractmethod
    def fma(self, names: Sequence[str], dtype: DType) -> str: ...

    @abstractmethod
    def library(self, function: str, dtype: DType) -> str:
        """The name of a function of the C library for this type."""

    @abstractmethod
    def load_vector(self, result: Register, address: str) -> str: ...

    @abstractmethod
    def store_vector(self, address: str, value: Register) -> str: ...
