"""Prints a kernel's statements in a language with braces. A subclass knows the language."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from chervil.devices.gpu.lanes import split_lanes
from chervil.ir import kernel
from chervil.ir.dtypes import DType
from chervil.ir.kernel import Access, Kernel, Memory, Opcode, Register, Statement

ARITHMETIC = {Opcode.ADD: "+", Opcode.SUB: "-", Opcode.MUL: "*", Opcode.DIV: "/"}
BITWISE = {Opcode.AND: "&", Opcode.OR: "|", Opcode.XOR: "^"}
COMPARISONS = {Opcode.EQ: "==", Opcode.LT: "<", Opcode.LE: "<="}


def written(source: Kernel) -> set[Memory]:
    return {x.access.memory for x in kernel.walk(source.body) if isinstance(x, kernel.Store | kernel.Atomic)}


def has_faults(source: Kernel) -> bool:
    return any(isinstance(x, kernel.Fault) for x in kernel.walk(source.body))


class SourcePrinter(ABC):
    """Registers are named r1, variables v1 and memories m1. `arguments` names the launch's integer arguments."""

    has_vectors = False
    barrier: str
    buffer_barrier: str
    forever, counter_declaration = "for (;;)", "int"
    register_declaration: str  # {} stands for the type

    def __init__(self, source: Kernel) -> None:
        self.kernel = split_lanes(source, self.has_vectors)
        self.written, self.has_faults = written(source), has_faults(source)
        self.arguments = ["tasks", "first_site", *map(self.name, source.sizes)]
        self._lines: list[str] = []
        self._depth = 1

    def body(self) -> list[str]:
        self._statements(self.kernel.body)
        return self._lines

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def name(self, x: Register) -> str:
        return f"r{x.number}" if x.literal is None else self.literal(x.literal, x.dtype, x.lanes)

    def define(self, x: Register, expression: str) -> None:
        self.line(f"{self.register_declaration.format(self.type(x.dtype, x.lanes))} {self.name(x)} = {expression};")

    def site(self, fault: kernel.Fault) -> str:
        return f"first_site + {self.name(fault.site) if isinstance(fault.site, Register) else fault.site}"

    def _statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case kernel.Compute(result, Opcode.PACK, operands):
                    names = list(map(self.name, operands))
                    self.define(result, self.pack(result.dtype, names) if len(names) > 1 else names[0])
                case kernel.Compute(result, opcode, operands):
                    self.define(result, self.compute(result, opcode, operands))
                case kernel.Get(result, variable):
                    self.define(result, f"v{variable.number}")
                case kernel.Set(variable, value):
                    self.line(f"v{variable.number} = {self.name(value)};")
                case kernel.Load(result, access):
                    self.define(result, self.load(result, access))
                case kernel.Store(access, value):
                    self.store(access, value)
                case kernel.Barrier(covers_buffers):
                    self.line(f"{self.buffer_barrier if covers_buffers else self.barrier};")
                case kernel.Atomic() | kernel.UniformLoad() | kernel.HasFault() | kernel.Shuffle():
                    self.define(statement.result, self.communicate(statement))
                case kernel.DoWhile(condition, body):
                    with self.block(self.forever):
                        self._statements(body)
                        self.line(f"if (!{self.name(condition)}) {{ break; }}")
                case kernel.For(counter, start, stop, body):
                    i, first, last = map(self.name, (counter, start, stop))
                    with self.block(f"for ({self.counter_declaration} {i} = {first}; {i} < {last}; {i}++)"):
                        self._statements(body)
                case kernel.When(condition, body):
                    with self.block(f"if ({self.name(condition)})"):
                        self._statements(body)
                case kernel.Fault():
                    self.fault(statement)
                case _ if isinstance(statement, kernel.TensorCoreStatement):
                    self.use_tensor_cores(statement)

    def use_tensor_cores(self, statement: kernel.TensorCoreStatement) -> None:
        """In a language whose target has them."""
        raise NotImplementedError

    def communicate(self, statement: kernel.Communication) -> str:
        """The statement's result, after any lines that it needs, in a language whose threads can communicate."""
        raise NotImplementedError

    def pack(self, dtype: DType, scalars: Sequence[str]) -> str:
        return f"{self.type(dtype, len(scalars))}({', '.join(scalars)})"

    @abstractmethod
    def type(self, dtype: DType, lanes: int = 1) -> str: ...

    @abstractmethod
    def literal(self, number: float, dtype: DType, lanes: int) -> str: ...

    @abstractmethod
    def compute(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> str: ...

    @abstractmethod
    def load(self, result: Register, access: Access) -> str: ...

    @abstractmethod
    def store(self, access: Access, value: Register) -> None: ...

    @abstractmethod
    def fault(self, fault: kernel.Fault) -> None: ...
