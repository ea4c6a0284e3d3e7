"""Splits a kernel's vectors into scalars wherever a shading language lacks them, and removes dead code."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import count

import numpy as np

from chervil.ir import kernel
from chervil.ir.dtypes import BOOL, INT32, DType
from chervil.ir.kernel import Access, Compute, Kernel, Opcode, Register, Statement, Variable
from chervil.ir.kernel.verify import verified

_SHUFFLES = (Opcode.LANE, Opcode.SPLAT, Opcode.ROTATE, Opcode.FIRST, Opcode.EXTRACT, Opcode.ANY)
# In PoCL, a large angle in one lane makes the other lanes inaccurate. Dot products have no vector form.
_LANE_BY_LANE = (Opcode.SIN, Opcode.COS, Opcode.TAN, Opcode.DOT_INT8)


def split_lanes(source: Kernel, has_vectors: bool) -> Kernel:
    """Vectors stay in plain loads and stores of at most 4 bytes a lane: aligned ones, or any if the device
    `has_vectors`. Then arithmetic on 32-bit types and bools stays too. `extract` and `pack` join the two forms.
    """
    scalarizer = _Scalarizer(has_vectors)
    variables = tuple(part for variable in source.variables for part in scalarizer.variables(variable))
    body = _without_dead_code(scalarizer.statements(source.body), set())
    return verified(replace(source, variables=variables + tuple(scalarizer.added), body=body))


class _Scalarizer:
    """Every vector register gets both forms where it is defined."""

    def __init__(self, has_vectors: bool) -> None:
        self.added: list[Variable] = []
        self._has_vectors = has_vectors
        self._numbers = count(1_000_000)
        self._scalars: dict[Register, list[Register]] = {}
        self._variables: dict[Variable, list[Variable]] = {}
        self._out: list[Statement] = []

    def variables(self, variable: Variable) -> list[Variable]:
        if variable.lanes == 1 or self._has_vector_type(variable.dtype):
            return [variable]
        self._variables[variable] = [Variable(next(self._numbers), variable.dtype, 1) for _ in range(variable.lanes)]
        return self._variables[variable]

    def statements(self, statements: Sequence[Statement]) -> tuple[Statement, ...]:
        outer, self._out = self._out, []
        for statement in statements:
            self._statement(statement)
        inner, self._out = self._out, outer
        return tuple(inner)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case kernel.For() | kernel.DoWhile() | kernel.When():
                inner = self.statements(statement.body)
                self._out.append(replace(statement, body=inner))
            case Compute(result, Opcode.PACK, operands):
                self._define(result, list(operands))
            case Compute(result, opcode, operands) if opcode in _SHUFFLES:
                self._define(result, self._shuffled(result, opcode, operands))
            case Compute(result, opcode, operands) if not self._stays_vector(opcode, result, *operands):
                lanes = zip(*map(self._lanes, operands))
                self._define(result, [self._compute(result.dtype, opcode, *lane) for lane in lanes])
            case kernel.Get(result, variable) if variable in self._variables:
                self._define(result, [self._get(part) for part in self._variables[variable]])
            case kernel.Set(variable, value) if variable in self._variables:
                self._out += map(kernel.Set, self._variables[variable], self._lanes(value))
            case kernel.Load(result, access) if not self._is_plain(access, result):
                self._define(result, [self._load(*lane) for lane in self._accesses(access, result.lanes)])
            case kernel.Store(access, value) if not self._is_plain(access, value):
                for (place, on), lane in zip(self._accesses(access, value.lanes), self._lanes(value)):
                    self._out.append(kernel.When(on, (kernel.Store(place, lane),)) if on else kernel.Store(place, lane))
            case _:
                self._out.append(statement)
                if (whole := getattr(statement, "result", None)) and whole.lanes > 1:
                    numbers = map(_index, range(whole.lanes))
                    self._scalars[whole] = [self._compute(whole.dtype, Opcode.EXTRACT, whole, n) for n in numbers]

    def _has_vector_type(self, dtype: DType) -> bool:
        return self._has_vectors and (dtype.itemsize == 4 or dtype == BOOL)

    def _stays_vector(self, opcode: Opcode, *registers: Register) -> bool:
        narrows = opcode == Opcode.CAST and [x.dtype for x in registers] == [np.uint16, INT32]
        if self._has_vectors and (narrows or opcode == Opcode.WIDEN_FLOAT16):
            return True
        return all(x.lanes == 1 or (self._has_vector_type(x.dtype) and opcode not in _LANE_BY_LANE) for x in registers)

    def _is_plain(self, access: Access, value: Register) -> bool:
        whole = access.offset.lanes == 1 and value.dtype != BOOL and value.dtype.itemsize <= 4
        return access.mask is None and (value.lanes == 1 or (whole and (access.is_aligned or self._has_vectors)))

    def _lanes(self, register: Register) -> list[Register]:
        if register.literal is not None:
            return [replace(register, lanes=1)] * register.lanes
        return [register] if register.lanes == 1 else self._scalars[register]

    def _define(self, result: Register, scalars: list[Register]) -> None:
        self._scalars[result] = scalars
        self._out.append(Compute(result, Opcode.PACK, tuple(scalars)))

    def _compute(self, dtype: DType, opcode: Opcode, *operands: Register) -> Register:
        self._out.append(Compute(result := Register(next(self._numbers), dtype, 1), opcode, operands))
        return result

    def _get(self, variable: Variable) -> Register:
        self._out.append(kernel.Get(result := Register(next(self._numbers), variable.dtype, 1), variable))
        return result

    def _shuffled(self, result: Register, opcode: Opcode, operands: Sequence[Register]) -> list[Register]:
        if opcode == Opcode.LANE:
            return [_index(n) for n in range(result.lanes)]
        lanes, number = self._lanes(operands[0]), int(operands[-1].literal or 0) if len(operands) > 1 else 0
        if opcode == Opcode.ANY:
            return [reduce(lambda a, b: self._compute(BOOL, Opcode.OR, a, b), lanes)]
        return lanes * result.lanes if opcode == Opcode.SPLAT else (lanes[number:] + lanes[:number])[: result.lanes]

    def _accesses(self, access: Access, lanes: int) -> Iterator[tuple[Access, Register | None]]:
        offsets = self._lanes(access.offset)
        offsets = [
            *offsets,
            *(self._compute(INT32, Opcode.ADD, offsets[0], _index(n)) for n in range(len(offsets), lanes)),
        ]
        masks = self._lanes(access.mask) if access.mask else [None] * lanes
        return ((Access(access.memory, offset), on) for offset, on in zip(offsets, masks))

    def _load(self, access: Access, on: Register | None) -> Register:
        dtype = access.memory.dtype
        load = kernel.Load(Register(next(self._numbers), dtype, 1), access)
        if on is None:
            self._out.append(load)
            return load.result
        self.added.append(variable := Variable(next(self._numbers), dtype, 1))
        self._out.append(kernel.Set(variable, Register(0, dtype, 1, 0)))
        self._out.append(kernel.When(on, (load, kernel.Set(variable, load.result))))
        return self._get(variable)


def _index(number: int) -> Register:
    return Register(0, INT32, 1, number)


def _without_dead_code(statements: Sequence[Statement], read: set[Register]) -> tuple[Statement, ...]:
    kept = []
    for statement in reversed(statements):
        if isinstance(statement, Compute | kernel.Load | kernel.Get) and statement.result not in read:
            continue
        read.update(kernel.reads(statement))  # before the body, which defines a DoWhile's condition
        if isinstance(statement, kernel.Nest):
            statement = replace(statement, body=_without_dead_code(statement.body, read))
        kept.append(statement)
    return tuple(reversed(kept))
