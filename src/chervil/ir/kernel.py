"""The scheduled kernel: loops and branches over scalar and vector registers. It names no graph operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from chervil.ir.dtypes import DType


@dataclass(frozen=True, eq=False)
class Register:
    """Written once. A constant has the same `literal` in every lane, and is never written."""

    number: int
    dtype: DType
    lanes: int
    literal: float | None = None

    def __repr__(self) -> str:
        name = f"r{self.number}" if self.literal is None else repr(self.literal)
        return f"{name}:{self.dtype.str}x{self.lanes}"


@dataclass(frozen=True)
class Memory:
    """A buffer argument or, with a length, an array: one that the workers of a task share, or a private one."""

    number: int
    dtype: DType
    length: int = 0


@dataclass(frozen=True)
class Variable:
    number: int
    dtype: DType
    lanes: int


@dataclass(frozen=True)
class Compute:
    """A pure function of operands that have the result's lanes, unless it says otherwise.

    - As the graph's elementwise functions: add sub mul neg abs and or xor not eq lt le where, the float functions,
      and on floats div, rem and pow. `cast` is the graph's Cast.
    - Undefined for a zero divisor, an overflow or a count past the width: integer div and rem, shl, shr.
    - `min` and `max` give the second operand when either is NaN. `fma` may round once or twice.
    - `bitcast` keeps the bits. `splat` repeats a scalar. `lane` counts from 0. `any` is a scalar.
    - `rotate` moves each lane down by the second operand, a constant. `first` is lane 0.
    - Only on GPUs: `extract` is the lane that the second operand, a constant, names. `pack` makes scalars a vector.
    - `truncate` is a cast from float to a signed integer that is undefined out of range.
    - `dot_uint8`, `dot_int8` and `dot_int16` take int32 (a, b, sum), and add to the sum the products of the parts of a
      and b. The name gives the type of a's parts; b's are signed. `dot_uint8_small` may assume that b's
      parts are from -64 to 64. `widen_bytes` makes two int8 parts two int16.
    - `dot_bfloat16` is the same on float32 (a, b, sum), where the bits of a and b are two bfloat16 each. It may take
      subnormal numbers for 0, and round its sums to odd.
    - Only on GPUs: `widen_float16` makes float32 of a uint16 that holds a float16's bits.
    """

    result: Register
    function: str
    operands: tuple[Register, ...]


@dataclass(frozen=True)
class Access:
    """Consecutive elements from a scalar offset, or one for each lane of a vector. Masked-off lanes are untouched."""

    memory: Memory
    offset: Register
    mask: Register | None = None
    is_aligned: bool = False  # a scalar offset that is a multiple of the lanes


@dataclass(frozen=True)
class Load:
    """Masked-off lanes read as 0."""

    result: Register
    access: Access


@dataclass(frozen=True)
class Store:
    access: Access
    value: Register


@dataclass(frozen=True)
class Atomic:
    """Updates one integer of the memory's type, and gives its old value. It orders no other access.

    The function is add, min, max, and, or, xor, exchange, or compare_exchange of (expected, new). A CPU and CUDA also
    add floats, whatever the memory's type.
    """

    result: Register
    function: str
    access: Access
    operands: tuple[Register, ...]


@dataclass(frozen=True)
class Barrier:
    """Only on GPUs. All workers of a task meet here, and then see what the others stored in shared memory."""

    covers_buffers: bool = False  # and in buffers


@dataclass(frozen=True)
class UniformLoad:
    """Only on GPUs. A barrier and a load from shared memory, whose result may decide whether another is reached."""

    result: Register
    access: Access


@dataclass(frozen=True)
class Prefetch:
    """A hint, which may point anywhere."""

    access: Access


@dataclass(frozen=True)
class Get:
    result: Register
    variable: Variable


@dataclass(frozen=True)
class Set:
    variable: Variable
    value: Register


@dataclass(frozen=True)
class For:
    counter: Register
    start: Register
    stop: Register
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class DoWhile:
    """Runs its body, and again while the condition holds, which the body computes."""

    condition: Register
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class When:
    condition: Register
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Fault:
    """Records an index that is out of range, unless the run has one already. Sites count from 1."""

    site: int | Register  # an int32
    index: Register
    size: Register


@dataclass(frozen=True)
class HasFault:
    """Whether the run has recorded a fault, in a kernel that can record one."""

    result: Register


Nest: TypeAlias = For | DoWhile | When
Cooperation: TypeAlias = Atomic | UniformLoad | HasFault
Statement: TypeAlias = Compute | Load | Store | Barrier | Prefetch | Get | Set | Nest | Fault | Cooperation


@dataclass(frozen=True, eq=False)
class Kernel:
    """Kernels that do the same have the same name.

    On a CPU the body runs once for each task, and indices are int64. On a GPU a task is a workgroup: the body runs
    once for each of its `workers`, and indices are int32.
    """

    name: str
    task: Register
    thread: Register  # on a CPU, below the number of threads; no two tasks that run at once share one
    buffers: tuple[Memory, ...]
    sizes: tuple[Register, ...]
    variables: tuple[Variable, ...]
    body: tuple[Statement, ...]
    kind: str = "cpu"  # of the target that it was scheduled for
    workgroup_size: int = 1
    shared: tuple[Memory, ...] = ()
    private: tuple[Memory, ...] = ()  # on a GPU, arrays of each worker


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Nest):
            yield from walk(statement.body)
