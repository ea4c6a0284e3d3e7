"""Writes a kernel. Schedules think in dims; this turns them into registers, vectors and masks.

A pure computation is hoisted to the outermost scope that has its operands, and common subexpressions are shared.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import attrgetter
from typing import Any, TypeAlias

from chervil.ir import dims, dtypes, kernel
from chervil.ir.dims import Call, Dim, Symbol
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.kernel import Access, Kernel, Memory, Opcode, Register, Statement, Variable
from chervil.ir.kernel.naming import named
from chervil.ir.kernel.verify import verified
from chervil.ir.strides import unflatten

Operand: TypeAlias = "Reg | float"
_RESULT_TYPES: dict[str, DType] = {
    x: dtypes.from_name(r) for x in Opcode if (r := x.signature.result) not in ("T", "U", "index")
}
_depth, _register, _lanes_and_depth = attrgetter("depth"), attrgetter("register"), attrgetter("lanes", "depth")


def _unary(opcode: Opcode) -> Callable[[Reg], Reg]:
    return lambda x: x.builder.compute(opcode, x)


def _binary(opcode: Opcode) -> Callable[[Reg, Operand], Reg]:
    return lambda left, right: left.builder.compute(opcode, left, right)


def _reflected(opcode: Opcode) -> Callable[[Reg, Operand], Reg]:
    return lambda right, left: right.builder.compute(opcode, left, right)


class Reg:
    """A register with arithmetic. A scalar beside a vector is broadcast, and a number takes the register's type."""

    __slots__ = ("builder", "depth", "dtype", "lanes", "register")

    def __init__(self, builder: Builder, register: Register, depth: int) -> None:
        self.builder, self.register, self.depth = builder, register, depth
        self.dtype, self.lanes = register.dtype, register.lanes

    __add__ = __radd__ = _binary(Opcode.ADD)
    __mul__ = __rmul__ = _binary(Opcode.MUL)
    __sub__, __rsub__ = _binary(Opcode.SUB), _reflected(Opcode.SUB)
    __truediv__, __rtruediv__ = _binary(Opcode.DIV), _reflected(Opcode.DIV)
    __and__, __or__, __xor__ = _binary(Opcode.AND), _binary(Opcode.OR), _binary(Opcode.XOR)
    __lshift__, __rshift__ = _binary(Opcode.SHL), _binary(Opcode.SHR)
    __lt__, __gt__ = _binary(Opcode.LT), _reflected(Opcode.LT)
    __le__, __ge__ = _binary(Opcode.LE), _reflected(Opcode.LE)
    __neg__, __abs__, __invert__ = _unary(Opcode.NEG), _unary(Opcode.ABS), _unary(Opcode.NOT)
    equals = _binary(Opcode.EQ)
    at_least, at_most = _reflected(Opcode.MAX), _reflected(Opcode.MIN)  # reflected, so that NaN stays NaN

    def select(self, if_true: Operand, if_false: Operand) -> Reg:
        return self.builder.compute(Opcode.WHERE, self, if_true, if_false)

    def fma(self, factor: Operand, addend: Operand) -> Reg:
        return self.builder.compute(Opcode.FMA, self, factor, addend)

    def apply(self, opcode: Opcode, *others: Operand) -> Reg:
        return self.builder.compute(opcode, self, *others)

    def cast(self, dtype: DType) -> Reg:
        return self if dtype == self.dtype else self.builder.compute(Opcode.CAST, self, dtype=dtype)

    def bitcast(self, dtype: DType) -> Reg:
        return self.builder.compute(Opcode.BITCAST, self, dtype=dtype)

    def any(self) -> Reg:
        return self if self.lanes == 1 else self.builder.pure(Opcode.ANY, (self,), BOOL, 1)

    def first(self) -> Reg:
        return self if self.lanes == 1 else self.builder.pure(Opcode.FIRST, (self,), self.dtype, 1)

    def extract(self, lane: int) -> Reg:
        number = self.builder.constant(lane, dtypes.INT32)
        return self if self.lanes == 1 else self.builder.pure(Opcode.EXTRACT, (self, number), self.dtype, 1)

    def splat(self, lanes: int) -> Reg:
        if self.lanes == lanes:
            return self
        if self.register.literal is not None:
            return self.builder.constant(self.register.literal, self.dtype, lanes)
        return self.builder.pure(Opcode.SPLAT, (self,), self.dtype, lanes)


class Var:
    def __init__(self, builder: Builder, variable: Variable) -> None:
        self._builder, self._variable, self.dtype = builder, variable, variable.dtype

    def get(self) -> Reg:
        result = self._builder.fresh(self._variable.dtype, self._variable.lanes)
        self._builder.emit(kernel.Get(result.register, self._variable))
        return result

    def set(self, value: Reg) -> None:
        self._builder.emit(kernel.Set(self._variable, value.splat(self._variable.lanes).register))


@dataclass
class _OpenScope:
    statements: list[Statement] = field(default_factory=list)
    known: dict[Hashable, Reg] = field(default_factory=dict)


class Builder:
    kind, workgroup_size = "cpu", 1
    index_type: DType = INT64
    calls_lane_by_lane = True  # to the C library, which is slow
    shuffled_strides: Sequence[int] = (-1, 2, 3, 4)  # for which a few loads and shuffles are faster than a gather
    unrolls_short_reductions = True
    trip_count: Dim = 0  # of all one thread's loops, if the target limits them

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lane = Symbol("$$lane", 0, lanes - 1)
        self.buffers: dict[Hashable, Memory] = {}
        self.sizes: dict[Dim, Reg] = {}
        self._count = 0
        self._scopes = [_OpenScope()]
        self._variables: list[Variable] = []
        self._shared: list[Memory] = []
        self._private: list[Memory] = []
        self._bound: dict[Symbol, Reg] = {}
        self._aliases: dict[Symbol, Dim] = {}
        self._indices: dict[Dim, Reg] = {}
        self._sums: dict[Hashable, Reg] = {}
        self._vector_symbols: set[Symbol] = set()
        self._constants: dict[Hashable, Reg] = {}
        self._task, self._thread = self.fresh(self.index_type), self.fresh(self.index_type)
        self.thread: Dim = self.bind(self._thread)

    def finish(self, label: str) -> Kernel:
        sizes, body = tuple(size.register for size in self.sizes.values()), tuple(self._scopes[0].statements)
        contents = (tuple(self.buffers.values()), sizes, tuple(self._variables), body, self.kind, self.workgroup_size)
        arrays = tuple(self._shared), tuple(self._private)
        return verified(named(Kernel(label, self._task.register, self._thread.register, *contents, *arrays)))

    def close(self) -> None:
        """Its registers refer back to it, and would keep it and the graph's weights until the collector runs."""
        vars(self).clear()

    # Registers

    def fresh(self, dtype: DType, lanes: int = 1, depth: int | None = None) -> Reg:
        return Reg(self, Register(self._next(), dtype, lanes), len(self._scopes) - 1 if depth is None else depth)

    def emit(self, statement: Statement) -> None:
        self._scopes[-1].statements.append(statement)

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Reg:
        given = (number or repr(number), dtype, lanes, None)  # the zeros are equal, yet differ
        if (known := self._constants.get(given)) is not None:
            return known
        if dtypes.is_float(dtype):
            literal = float(dtype.type(number))
        else:
            literal = int(number) if abs(number) < 2**64 else number % 2**64
        key = (repr(literal), dtype, lanes)
        if key not in self._constants:
            self._constants[key] = Reg(self, Register(0, dtype, lanes, literal), 0)
        return self._constants.setdefault(given, self._constants[key])

    def compute(self, opcode: Opcode, *operands: Operand, dtype: DType | None = None) -> Reg:
        lanes = 1
        for x in operands:
            if isinstance(x, Reg):
                common, lanes = x.dtype, x.lanes if x.lanes > lanes else lanes
        registers = [x.splat(lanes) if isinstance(x, Reg) else self.constant(x, common, lanes) for x in operands]
        return self.pure(opcode, tuple(registers), _RESULT_TYPES.get(opcode, common) if dtype is None else dtype, lanes)

    def pure(self, opcode: Opcode, operands: tuple[Reg, ...], dtype: DType, lanes: int) -> Reg:
        depth = max(map(_depth, operands)) if operands else 0
        scope, key = self._scopes[depth], (opcode, operands, dtype, lanes)
        if (result := scope.known.get(key)) is None:
            result = scope.known[key] = Reg(self, Register(self._next(), dtype, lanes), depth)
            scope.statements.append(kernel.Compute(result.register, opcode, tuple(map(_register, operands))))
        return result

    def variable(self, initial: Reg, lanes: int | None = None) -> Var:
        self._variables.append(Variable(self._next(), initial.dtype, lanes or initial.lanes))
        variable = Var(self, self._variables[-1])
        variable.set(initial)
        return variable

    # Indices

    def bind(self, register: Reg, extent: Dim | None = None) -> Symbol:
        """A symbol for an index register whose value is not negative, and below `extent`."""
        symbol = self._symbol(extent)
        self._bound[symbol] = register
        if register.lanes > 1:
            self._vector_symbols.add(symbol)
        return symbol

    def alias(self, dim: Dim, extent: Dim) -> Dim:
        """`dim`, promised to be from 0 to below `extent` wherever it is used, so that indices with it simplify."""
        if extent == 1:
            return 0
        if isinstance(dim, int):
            return dim
        symbol = self._symbol(extent)
        self._aliases[symbol] = self.resolve(dim)
        return symbol

    def resolve(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self._aliases)

    def task(self, *extents: Dim) -> list[Dim]:
        """The task's or workgroup's position in a grid, whose last axis moves fastest."""
        return self.unflatten(self.bind(self._task), extents)

    def unflatten(self, flat: Dim, shape: Sequence[Dim]) -> list[Dim]:
        return [self.alias(position, size) for position, size in zip(unflatten(flat, shape), shape)]

    def index(self, dim: Dim) -> Reg:
        return self._index(self.resolve(dim))

    def int64(self, dim: Dim) -> Reg:
        """A dim as data, which need not fit an index."""
        return self.index(dim)

    def holds(self, *pairs: tuple[Dim, Dim]) -> Reg | None:
        """Whether low <= high for all (low, high) pairs. None when that is proven."""
        resolved = [(self.resolve(low), self.resolve(high)) for low, high in pairs if not dims.at_most(low, high)]
        if any(dims.at_most(high + 1, low) for low, high in resolved):
            return self.constant(False, BOOL)
        return both(*(self._index(low) <= self._index(high) for low, high in resolved if not dims.at_most(low, high)))

    def _index(self, dim: Dim) -> Reg:
        if dim not in self._indices:
            self._indices[dim] = self._compute_index(dim)
        return self._indices[dim]

    def _is_uniform(self, dim: Dim) -> bool:
        """Whether it is the same for the whole launch."""
        symbols = dims.symbols_of(self.resolve(dim))
        return self.lane not in symbols and self._bound.keys().isdisjoint(symbols)

    def _size(self, dim: Dim) -> Reg:
        """The launch computes it, and passes it in."""
        self.sizes[dim] = self.fresh(self.index_type, depth=0)
        return self.sizes[dim]

    def _compute_index(self, dim: Dim) -> Reg:
        if isinstance(dim, int):
            return self.constant(dim, self.index_type)
        if dim is self.lane:
            return self.pure(Opcode.LANE, (), self.index_type, self.lanes) if self.lanes > 1 else self._index(0)
        if isinstance(dim, Symbol):
            return self._bound[dim] if dim in self._bound else self._size(dim)
        if isinstance(dim, Call):
            return self._size(dim) if self._is_uniform(dim) else self._call(dim)
        # Outer terms first, so that their sum leaves the loop; the constant last, where it costs nothing.
        terms = tuple(dim.terms.items())[: -1 if () in dim.terms else None]
        if (total := self._sums.get(terms)) is None:
            products = [self._fold(Opcode.MUL, [c] * (c != 1) + [*monomial]) for monomial, c in terms]
            total = self._sums[terms] = reduce(Reg.__add__, sorted(products, key=_lanes_and_depth))
        return total + dim.terms[()] if () in dim.terms else total

    def _fold(self, opcode: Opcode, operands: Sequence[Dim]) -> Reg:
        return reduce(partial(self.compute, opcode), sorted(map(self._index, operands), key=_depth))

    def _call(self, call: Call) -> Reg:
        if call.function in ("min", "max"):
            return self._fold(Opcode(call.function), call.args)
        operands = [self._index(arg) for arg in call.args]
        if call.function == "broadcast":
            return reduce(lambda left, right: left.equals(1).select(right, left), operands)
        (a, b), (numerator, denominator) = operands, call.args
        if isinstance(denominator, int) and denominator & (denominator - 1) == 0:
            return a >> (denominator.bit_length() - 1)
        positive = dims.at_most(1, denominator)
        divisor = b if positive else b.equals(0).select(1, b)
        quotient = a / divisor
        if not (dims.at_most(0, numerator) and dims.at_most(0, denominator)):
            rest = a - quotient * divisor
            quotient = quotient - ((rest if positive else (b < 0).select(-rest, rest)) < 0).cast(self.index_type)
        return quotient if positive else b.equals(0).select(0, quotient)

    # Memory

    def buffer(self, key: Hashable, dtype: DType) -> Memory:
        if key not in self.buffers:
            self.buffers[key] = Memory(self._next(), dtype)
        return self.buffers[key]

    def load(self, memory: Memory, offset: Dim, mask: Reg | None = None) -> Reg:
        """An offset that is the same in all lanes gives a scalar, and ignores the mask: some lane must be active."""
        access, lanes = self._access(memory, offset, mask, self.shuffled_strides)
        result = self.fresh(memory.dtype, lanes)
        self.emit(kernel.Load(result.register, access))
        return result

    def load_once(self, memory: Memory) -> Reg:
        """The only element of a buffer that the kernel does not write, loaded outside all loops."""
        top = self._scopes[0]
        if memory not in top.known:
            result = top.known[memory] = self.fresh(memory.dtype, depth=0)
            top.statements.append(kernel.Load(result.register, Access(memory, self.index(0).register)))
        return top.known[memory]

    def store(self, memory: Memory, offset: Dim, value: Reg, mask: Reg | None = None) -> None:
        access, lanes = self._access(memory, offset, mask)
        if lanes < value.lanes:  # an axis that turned out to have one element
            value = value.first()
        self.emit(kernel.Store(access, value.splat(lanes).register))

    def prefetch(self, memory: Memory, offset: Dim) -> None:
        self.emit(kernel.Prefetch(Access(memory, self.index(offset).register)))

    def _access(self, memory: Memory, offset: Dim, mask: Reg | None, strides: Sequence[int] = ()) -> tuple[Access, int]:
        offset = self.resolve(offset)
        varying = self._vector_symbols and self._vector_symbols & dims.symbols_of(offset)
        stride = None if varying else dims.stride_of(offset, self.lane)
        if stride == 0:
            return Access(memory, self._index(offset).register), 1
        step = next((n for n in (1, *strides) if n == stride and (n == 1 or self.lanes > 2 * abs(n))), 0)
        start = self._index(first := offset - step * self.lane)
        aligned = stride == 1 and math.gcd(*dims.terms_of(first).values()) % self.lanes == 0
        active = None if mask is None else mask.splat(self.lanes).register
        return Access(memory, start.register, active, aligned, step or 1), self.lanes

    # Control flow

    @contextmanager
    def loop(self, start: Dim, stop: Dim, extent: Dim | None = None) -> Iterator[Dim]:
        """Counts from `start`, which is not negative, to below `stop`, which is at most `extent`."""
        if stop - start == 1:
            yield start
            return
        first, last = self.index(start), self.index(stop)
        with self._scope() as scope:
            counter = self.fresh(self.index_type)
            yield self.bind(counter, stop if extent is None else extent)
        self.emit(kernel.For(counter.register, first.register, last.register, tuple(scope.statements)))

    @contextmanager
    def when(self, condition: Reg | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        with self._scope() as scope:
            yield
        if condition.register.literal != 0:
            self.emit(kernel.When(condition.register, tuple(scope.statements)))

    def repeat(self, body: Callable[[], Reg]) -> None:
        """A do-while loop, whose condition is what `body` returns."""
        with self._scope() as scope:
            again = body()
        self.emit(kernel.DoWhile(again.register, tuple(scope.statements)))

    def interleave(self, chains: Iterable[Callable[[], None]], together: int) -> None:
        """Interleaves the code of independent dependency chains, `together` at a time, to hide their latency."""
        statements, waiting = self._scopes[-1].statements, list(chains)
        for first in range(0, len(waiting), together):
            start = len(statements)
            turns: list[int] = []
            ready: dict[Register | None, int] = {}
            for chain in waiting[first : first + together]:
                chain()
                for turn, statement in enumerate(statements[start + len(turns) :]):
                    turns.append(max([turn, *[ready.get(register, 0) for register in kernel.reads(statement)]]))
                    ready[getattr(statement, "result", None)] = turns[-1]
            if all(isinstance(x, kernel.Compute | kernel.Load | kernel.Store) for x in statements[start:]):
                statements[start:] = [x for _, x in sorted(zip(turns, statements[start:]), key=lambda pair: pair[0])]

    @contextmanager
    def _scope(self) -> Iterator[_OpenScope]:
        self._scopes.append(_OpenScope())
        yield self._scopes[-1]
        self._scopes.pop()

    def _symbol(self, extent: Dim | None) -> Symbol:
        return Symbol(f"$$i{self._next()}", 0, None if extent is None else extent - 1)

    def _next(self) -> int:
        self._count += 1
        return self._count


def both(*conditions: Reg | None) -> Reg | None:
    """The conjunction, where None stands for true."""
    given = sorted((x for x in conditions if x is not None), key=_lanes_and_depth)
    return reduce(Reg.__and__, given) if given else None
