"""The kernel IR: loops and branches over scalar and vector registers. It names no graph operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar, TypeAlias

from chervil.frozen import frozen
from chervil.ir.dtypes import DType
from chervil.ir.kernel.opcodes import AtomicOp as AtomicOp
from chervil.ir.kernel.opcodes import Opcode as Opcode
from chervil.ir.target.matrix import MatrixInstruction


@frozen(eq=False)
class Register:
    """Written once. A constant has the same `literal` in every lane, and is never written."""

    number: int
    dtype: DType
    lanes: int
    literal: float | None = None

    def __repr__(self) -> str:
        name = f"r{self.number}" if self.literal is None else repr(self.literal)
        return f"{name}:{self.dtype.kind}{self.dtype.itemsize}x{self.lanes}"


@frozen
class Memory:
    """A buffer argument or, with a length, an array: one that the threads of a workgroup share, or a private one."""

    number: int
    dtype: DType
    length: int = 0


@frozen
class Variable:
    number: int
    dtype: DType
    lanes: int


@frozen
class Compute:
    """A pure function of its operands."""

    result: Register
    opcode: Opcode
    operands: tuple[Register, ...]


@frozen
class Access:
    """Consecutive elements from a scalar offset, or one for each lane of a vector. Masked-off lanes are untouched."""

    memory: Memory
    offset: Register
    mask: Register | None = None
    is_aligned: bool = False  # a scalar offset that is a multiple of the lanes
    stride: int = 1  # between lanes, from a scalar offset. Only a CPU's load has another.


@frozen
class Load:
    """Masked-off lanes read as 0. With tensor cores, four int32 lanes may be any 16 aligned bytes."""

    result: Register
    access: Access


@frozen
class Store:
    access: Access
    value: Register


@frozen
class Atomic:
    """Updates one integer of the memory's type, and gives its old value. It orders no other access.

    A target that `has_float_atomics` also adds floats, whatever the memory's type.
    """

    result: Register
    opcode: AtomicOp
    access: Access
    operands: tuple[Register, ...]


@frozen
class Barrier:
    """Only on GPUs. All threads of a workgroup wait here, and then see what the others stored in shared memory."""

    covers_buffers: bool = False  # and in buffers


@frozen
class UniformLoad:
    """Only on GPUs. A barrier, then a load from shared memory. Control flow around barriers may use its result."""

    result: Register
    access: Access


@frozen
class Shuffle:
    """The 32-bit scalar of the thread whose number is this one's XOR `distance`. Its whole subgroup must come here."""

    result: Register
    value: Register
    distance: int


@frozen
class Mma:
    """A matrix instruction, which all of its threads execute together. A fragment is a vector of 32-bit lanes."""

    result: Register
    instruction: MatrixInstruction
    a: Register
    b: Register
    sums: Register


@frozen
class LoadFragment:
    """A subgroup of 32 loads a matrix of 8 rows of 16 bytes from shared memory for each lane of the result.

    Threads 8j to 8j + 7 give the rows of matrix j. Thread t gets word t % 4 of row t // 4, where a transposed matrix
    is taken as 8 x 8 elements of 16 bits.
    """

    result: Register
    access: Access
    is_transposed: bool = False


@frozen
class AsyncCopy:
    """Starts to copy 16 aligned bytes from a buffer to shared memory. A masked-off source gives zeros, unread."""

    destination: Access
    source: Access


@frozen
class CommitCopies:
    """The thread's copies since the last commit become a group."""


@frozen
class WaitForCopies:
    """Until at most the thread's `pending` latest groups are under way. Other threads need a barrier after this."""

    pending: int


@frozen
class TileMatMul:
    """Only on CPUs with AMX. Stores the 32-bit sums [SIDE, SIDE] of A [steps, SIDE, 16] times B [steps, 16, SIDE].

    Both hold words that pack neighbours along K. There is at least one step.
    """

    instruction: MatrixInstruction
    sums: Access
    a: Access
    b: Access
    steps: Register
    SIDE: ClassVar[int] = 32


@frozen
class Prefetch:
    """A hint, which may point anywhere."""

    access: Access


@frozen
class Get:
    result: Register
    variable: Variable


@frozen
class Set:
    variable: Variable
    value: Register


@frozen
class For:
    counter: Register
    start: Register
    stop: Register
    body: tuple[Statement, ...]


@frozen
class DoWhile:
    """Runs its body, and again while the condition holds, which the body computes."""

    condition: Register
    body: tuple[Statement, ...]


@frozen
class When:
    condition: Register
    body: tuple[Statement, ...]


@frozen
class Fault:
    """Records an index that is out of range, unless the run has one already. Sites count from 1."""

    site: int | Register  # an int32
    index: Register
    size: Register


@frozen
class HasFault:
    """Whether the run has recorded a fault, in a kernel that can record one."""

    result: Register


Nest: TypeAlias = For | DoWhile | When
Communication: TypeAlias = Atomic | UniformLoad | HasFault | Shuffle  # whose results depend on other threads
TensorCoreStatement: TypeAlias = Mma | LoadFragment | AsyncCopy | CommitCopies | WaitForCopies
_Cooperative: TypeAlias = Barrier | Communication | TensorCoreStatement
Statement: TypeAlias = Compute | Load | Store | TileMatMul | Prefetch | Get | Set | Nest | Fault | _Cooperative


@frozen(eq=False)
class Kernel:
    """The name ends in a hash of the contents, so equal kernels have the same name.

    On a CPU the body runs once for each task, and indices are int64. On a GPU it runs once for each thread of each
    workgroup, `task` is the workgroup's number, and indices are int32. A fragment shader's task is one texel.
    """

    name: str
    task: Register
    thread: Register  # on a CPU, below the number of threads; no two tasks that run at once share one
    buffers: tuple[Memory, ...]
    sizes: tuple[Register, ...]
    variables: tuple[Variable, ...]
    body: tuple[Statement, ...]
    kind: str = "cpu"  # of its target: "cpu", "gpu" or "fragment"
    workgroup_size: int = 1
    shared: tuple[Memory, ...] = ()
    private: tuple[Memory, ...] = ()  # on a GPU, arrays of each thread

    @property
    def shared_bytes(self) -> int:
        """With each array at a multiple of 16 bytes."""
        return sum(-(-x.length * x.dtype.itemsize // 16) * 16 for x in self.shared)


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Nest):
            yield from walk(statement.body)


def reads(statement: Statement) -> Sequence[Register]:
    """Without what the statements inside it read."""
    if isinstance(statement, Compute):
        return statement.operands
    fields = [field for name, field in vars(statement).items() if name not in ("result", "counter")]
    fields += [x for field in fields if isinstance(field, Access) for x in (field.offset, field.mask)]
    fields += getattr(statement, "operands", ())
    return [field for field in fields if isinstance(field, Register)]
