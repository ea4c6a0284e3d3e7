"""Prints a kernel's statements in a language with braces. A subclass knows the language."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from chervil.devices.gpu.lanes import split_lanes
from chervil.ir import kernel
from chervil.ir.kernel import Access, Kernel, Memory, Register, Statement


def written(source: Kernel) -> set[Memory]:
    return {x.access.memory for x in kernel.walk(source.body) if isinstance(x, kernel.Store | kernel.Atomic)}


def has_faults(source: Kernel) -> bool:
    return any(isinstance(x, kernel.Fault) for x in kernel.walk(source.body))


class Printer(ABC):
    """Registers are named r1, variables v1 and memories m1. `first_site` is the launch's word of that name."""

    has_vectors = False
    barrier: str
    buffer_barrier: str
    forever = "for (;;)"

    def __init__(self, source: Kernel) -> None:
        self.kernel = split_lanes(source, self.has_vectors)
        self.written, self.has_faults = written(source), has_faults(source)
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

    def name(self, register: Register) -> str:
        return f"r{register.number}" if register.literal is None else self.literal(register)

    def site(self, fault: kernel.Fault) -> str:
        return f"first_site + {self.name(fault.site) if isinstance(fault.site, Register) else fault.site}"

    def _statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case kernel.Compute(result, "pack", (only,)):
                    self.define(result, self.name(only))
                case kernel.Compute(result, function, operands):
                    self.define(result, self.compute(result, function, operands))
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
                case kernel.Atomic() | kernel.UniformLoad() | kernel.HasFault():
                    self.define(statement.result, self.cooperate(statement))
                case kernel.DoWhile(condition, body):
                    with self.block(self.forever):
                        self._statements(body)
                        self.line(f"if (!{self.name(condition)}) {{ break; }}")
                case kernel.For(counter, start, stop, body):
                    i = self.name(counter)
                    with self.block(f"for ({self.counter(i)} = {self.name(start)}; {i} < {self.name(stop)}; {i}++)"):
                        self._statements(body)
                case kernel.When(condition, body):
                    with self.block(f"if ({self.name(condition)})"):
                        self._statements(body)
                case kernel.Fault():
                    self.fault(statement)

    def cooperate(self, statement: kernel.Cooperation) -> str:
        """The statement's result, after any lines that it needs, in a language whose workers can meet."""
        raise NotImplementedError

    @abstractmethod
    def literal(self, register: Register) -> str: ...

    @abstractmethod
    def define(self, register: Register, expression: str) -> None: ...

    @abstractmethod
    def counter(self, name: str) -> str:
        """The declaration of a loop's counter."""

    @abstractmethod
    def compute(self, result: Register, function: str, operands: Sequence[Register]) -> str: ...

    @abstractmethod
    def load(self, result: Register, access: Access) -> str: ...

    @abstractmethod
    def store(self, access: Access, value: Register) -> None: ...

    @abstractmethod
    def fault(self, fault: kernel.Fault) -> None: ...
