"""What one thread of a hand-written kernel does. Class names, field order and function names are stored data."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from chervil.errors import ModelError
from chervil.frozen import frozen
from chervil.ir import dtypes, ops, scalars
from chervil.ir.dtypes import BOOL, DType

UINT32: DType = np.dtype(np.uint32)
WARP = 32
_VERSION = 1


@frozen
class Local:
    """A variable of one thread."""

    number: int
    dtype: DType

    def __hash__(self) -> int:
        return self.number


@frozen
class Number:
    value: float
    dtype: DType


Operand: TypeAlias = Local | Number

# Each has an x, a y and a z. Nothing assigns to them, or to a parameter.
THREAD, BLOCK, BLOCK_SHAPE, GRID_SHAPE = (tuple(Local(3 * n + axis, UINT32) for axis in range(3)) for n in range(4))
FIRST_FREE = 12


@frozen
class Space:
    """Memory: a "buffer", or an array that is "shared" by a block or "private" to a thread.

    The launch gives the size of a buffer, and of the shared array whose size is 0.
    """

    name: str
    kind: str
    nbytes: int = 0


@frozen
class Parameter:
    """A number, or with a `space` a pointer, whose variable holds the buffer's size in bytes. An empty one is null."""

    name: str
    variable: Local
    space: int | None = None
    element: DType | None = None  # what a pointer points to, if that is of one type
    is_global: bool = False  # a __device__ or __constant__ variable


@frozen
class Compute:
    """One of the graph's elementwise functions, "fma", "cast" or "bitcast". 16-bit floats are only cast and moved."""

    result: Local
    function: str
    operands: tuple[Operand, ...]


@frozen
class Touch:
    """A memory access: a "load", a "store" or an `AtomicOp`'s name.

    The operands are an int64 offset in bytes, then values. A bad offset touches nothing and fails the run.
    """

    result: Local | None
    function: str
    operands: tuple[Operand, ...]
    space: int
    place: str  # file and line

    @property
    def dtype(self) -> DType:
        return (self.result or self.operands[-1]).dtype


@frozen
class Meet:
    """A collective: "block_barrier" or "warp_barrier", "block_sum" or "warp_sum", or "warp_shuffle" of (value, lane).

    Values are uint32. Inactive threads are not waited for, and their values count as 0. A "lockstep" is a
    barrier that the source leaves implicit.
    """

    result: Local | None
    function: str
    operands: tuple[Operand, ...]
    place: str


@frozen
class Fail:
    message: str


@frozen
class Choose:
    condition: Operand
    then: Body
    otherwise: Body = ()


@frozen
class While:
    """`head` comes before each test of the condition."""

    head: Body
    condition: Operand
    body: Body
    place: str


Simple: TypeAlias = Compute | Touch | Meet
Statement: TypeAlias = Simple | Fail | Choose | While
Body: TypeAlias = tuple[Statement, ...]


@frozen
class Program:
    name: str
    parameters: tuple[Parameter, ...]
    spaces: tuple[Space, ...]
    body: Body

    @property
    def written(self) -> set[int]:
        return {x.space for x in walk(self.body) if isinstance(x, Touch) and x.function != "load"}


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from walk(inner)


def bodies(statement: Statement) -> tuple[Body, ...]:
    if isinstance(statement, Choose):
        return statement.then, statement.otherwise
    return (statement.head, statement.body) if isinstance(statement, While) else ()


def reads(statement: Statement) -> tuple[Operand, ...]:
    """Without what the statements inside it read."""
    if isinstance(statement, Choose | While):
        return (statement.condition,)
    return () if isinstance(statement, Fail) else statement.operands


def assigned(body: Sequence[Statement]) -> list[Local]:
    return [x.result for x in walk(body) if isinstance(x, Simple) and x.result]


def fold(function: str, operands: Sequence[Number], dtype: DType) -> Number | None:
    """The result of a `Compute`, unless that is a NaN whose bits matter."""
    arrays = [np.array(x.value, x.dtype) for x in operands]
    with np.errstate(all="ignore"):
        if function == "bitcast":
            result = arrays[0].view(dtype)
            if result != result and np.array(float(result), dtype).tobytes() != result.tobytes():
                return None
        elif function == "cast":
            result = scalars.cast(arrays[0], dtype)
        elif function == "fma":
            result = arrays[0].astype(dtypes.FLOAT64) * arrays[1] + arrays[2]
        else:
            result = scalars.elementwise(function, *arrays)
        value = np.asarray(result).astype(dtype)
    return Number(float(value) if dtypes.is_float(dtype) else int(value), dtype)


def result_type(function: str, operands: Sequence[Operand]) -> DType:
    return BOOL if function in ops.COMPARISONS else operands[-1].dtype


_RECORDS = {
    x.__name__: x for x in (Local, Number, Space, Parameter, Compute, Touch, Meet, Fail, Choose, While, Program)
}


def encode(program: Program) -> str:
    """JSON, which is how graphs and saved engines hold a program."""

    def visit(x: Any) -> Any:
        if isinstance(x, np.dtype):
            return {"dtype": dtypes.name_of(x)}
        if is_dataclass(x):
            return {type(x).__name__: [visit(getattr(x, field.name)) for field in fields(x)]}
        return [visit(item) for item in x] if isinstance(x, tuple) else x

    return json.dumps([_VERSION, visit(program)], separators=(",", ":"))


@lru_cache(maxsize=32)
def decode(text: str) -> Program:
    def visit(x: Any) -> Any:
        if isinstance(x, dict):
            ((kind, content),) = x.items()
            return dtypes.from_name(content) if kind == "dtype" else _RECORDS[kind](*visit(content))
        return tuple(map(visit, x)) if isinstance(x, list) else x

    version, content = json.loads(text)
    if version != _VERSION:
        raise ModelError(f"a kernel is stored in format version {version}; this release reads version {_VERSION}")
    program: Program = visit(content)
    return program
