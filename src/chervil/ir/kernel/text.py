"""Prints a kernel for people to read. Nothing parses this form."""

import re
from collections.abc import Iterator, Sequence

from chervil.ir import kernel
from chervil.ir.kernel import Access, Kernel, Memory, Register, Statement, Variable

_PREFIXES = {Register: "r", Memory: "m", Variable: "v"}


def format_kernel(source: Kernel) -> str:
    head = f"{source.kind} kernel {source.name}(task {_declared(source.task)}, thread {_declared(source.thread)})"
    lines = [head + f", workgroup size {source.workgroup_size}" * (source.kind == "gpu")]
    for role, memories in (("buffer", source.buffers), ("shared", source.shared), ("private", source.private)):
        lines += (f"  {role} {_operand(x)}: {x.dtype}[{x.length or ''}]" for x in memories)
    lines += (f"  size {_declared(x)}" for x in source.sizes)
    lines += (f"  variable {_declared(x)}" for x in source.variables)
    return "\n".join([*lines, *_lines(source.body, "  "), ""])


def format_statement(statement: Statement) -> str:
    """One line, without any body."""
    match statement:
        case kernel.Compute(result, opcode, operands):
            return f"{_declared(result)} = {opcode} {_operand(operands)}".rstrip()
        case kernel.Atomic(result, opcode, access, operands):
            return f"{_declared(result)} = atomic_{opcode} {_operand((access, *operands))}"
        case kernel.Mma(result, instruction, a, b, sums):
            return f"{_declared(result)} = {instruction.opcode} {_operand((a, b, sums))}"
        case kernel.TileMatMul(instruction, sums, a, b, steps):
            return f"{instruction.opcode} {_operand((sums, a, b, steps))}"
        case kernel.LoadFragment(result, access, is_transposed):
            return f"{_declared(result)} = load_fragment {_operand(access)}" + ", transposed" * is_transposed
        case kernel.For(counter, start, stop):
            return f"for {_declared(counter)} in range({_operand((start, stop))}):"
        case kernel.When(condition) | kernel.DoWhile(condition):
            return f"{'when' if isinstance(statement, kernel.When) else 'do, then again while'} {_operand(condition)}:"
        case kernel.Barrier(covers_buffers):
            return "barrier shared" + ", buffers" * covers_buffers
    fields = dict(vars(statement))
    target = f"{_declared(fields.pop('result'))} = " if "result" in fields else ""
    name = re.sub(r"\B([A-Z])", r"_\1", type(statement).__name__).lower()
    return f"{target}{name} {_operand(tuple(fields.values()))}".rstrip()


def _lines(statements: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in statements:
        yield indent + format_statement(statement)
        if isinstance(statement, kernel.Nest):
            yield from _lines(statement.body, indent + "  ")


def _declared(x: Register | Variable) -> str:
    return f"{_operand(x)}: {x.dtype}" + f"x{x.lanes}" * (x.lanes > 1)


def _operand(x: object) -> str:
    match x:
        case Register(_, dtype, _, literal) if literal is not None:
            return str(dtype.type(literal) if dtype.kind in "fb" else literal)
        case Register(number) | Memory(number) | Variable(number):
            return f"{_PREFIXES[type(x)]}{number}"
        case Access(memory, offset, mask, is_aligned, stride):
            masked = f" if {_operand(mask)}" if mask else ""
            spacing = " aligned" * is_aligned + f" by {stride}" * (stride != 1)
            return f"{_operand(memory)}[{_operand(offset)}{spacing}{masked}]"
    return ", ".join(map(_operand, x)) if isinstance(x, tuple) else str(x)
