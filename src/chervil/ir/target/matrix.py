"""Matrix instructions as data: a CPU's or a GPU's packed dot products, and its matrix units' multiplications."""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

from chervil.frozen import frozen
from chervil.ir import dims, dtypes
from chervil.ir.dims import Dim

Steps: TypeAlias = tuple[tuple[int, int], ...]


@frozen
class Layout:
    """Which elements of a matrix each thread holds, as its fragment. It is a linear layout, as in Triton.

    Each bit of the thread's number, and of the element's, adds a (row, column) step. Narrow elements fill 32-bit
    registers from their low bits.
    """

    thread: Steps = ()
    element: Steps = ()

    @property
    def length(self) -> int:
        return 1 << len(self.element)

    def corner(self, element: int) -> tuple[int, int]:
        """The position of an element of the first thread."""
        steps = [step for bit, step in enumerate(self.element) if element >> bit & 1]
        return sum(row for row, _ in steps), sum(column for _, column in steps)

    def position(self, thread: Dim, element: int) -> tuple[Dim, Dim]:
        bits = [thread // 2**bit % 2 for bit in range(len(self.thread))]
        row, column = (self.corner(element)[n] + dims.dot(bits, (step[n] for step in self.thread)) for n in (0, 1))
        return row, column


@frozen
class MatrixInstruction:
    """Adds A [m, k] times B [k, n] to the sums [m, n]. With m and n of 1, each lane of a vector does a dot product."""

    opcode: str  # a dot product's is the value of an `Opcode`, as a warm start does not import the kernel IR
    k: int = 1
    a_type: str | None = None  # None for the matmul's own
    b_type: str | None = None
    sum_type: str | None = None
    m: int = 1
    n: int = 1
    a_layout: Layout = Layout()
    b_layout: Layout = Layout()
    sum_layout: Layout = Layout()
    b_range: tuple[int, int] = (-128, 127)  # for 8-bit A, the weights with which no sum saturates
    needs_temporaries: bool = False  # it is several instructions, so fewer registers are left for sums
    products: int = 1  # 3 keeps float32's accuracy in TF32, with each operand split into a high and a low part

    @property
    def per_word(self) -> int:
        """The elements of A or B in a 32-bit register. TF32 is held as float32."""
        return 4 // dtypes.from_name(self.a_type or "float32").itemsize

    @property
    def threads(self) -> int:
        """That execute it together."""
        return 1 << len(self.sum_layout.thread)


def _dot(opcode: str, k: int, a_type: str, b_type: str, sum_type: str = "int32") -> MatrixInstruction:
    steps = range(k.bit_length() - 1)
    a_layout, b_layout = Layout((), tuple((0, 2**n) for n in steps)), Layout((), tuple((2**n, 0) for n in steps))
    return MatrixInstruction(opcode, k, a_type, b_type, sum_type, a_layout=a_layout, b_layout=b_layout)


FMA = MatrixInstruction("fma")
DOT_INT16 = _dot("dot_int16", 2, "int16", "int16")
DOT_BFLOAT16 = _dot("dot_bfloat16", 2, "bfloat16", "bfloat16", "float32")
DOT_INT8 = _dot("dot_int8", 4, "int8", "int8")  # sdot, dp4a
DOT_UINT8 = _dot("dot_uint8", 4, "uint8", "int8")  # VNNI
# pmaddubsw sums pairs in 16 bits. Quantisers offer such weights as a reduced range.
DOT_UINT8_SMALL = replace(DOT_UINT8, opcode="dot_uint8_small", b_range=(-64, 64), needs_temporaries=True)
# pmaddubsw alone, whose 16-bit sums are widened once for each block. It comes with DOT_UINT8_SMALL.
DOT_UINT8_PAIRS = replace(DOT_UINT8, opcode="dot_uint8_pairs", sum_type="int16")

# A CPU's matrix units multiply the same words.
AMX_UINT8 = MatrixInstruction("tdpbusd", 64, "uint8", "int8", "int32", 16, 16)
AMX_BFLOAT16 = MatrixInstruction("tdpbf16ps", 32, "bfloat16", "bfloat16", "float32", 16, 16)
MMLA_INT8 = MatrixInstruction("mmla_int8", 8, "int8", "int8", "int32", 2, 2)


class Path(NamedTuple):
    """A schedule, such as "attention", on the instruction for a type of A."""

    schedule: str
    a_type: str
    products: int = 1


@frozen
class TensorCores:
    """A GPU's matrix units, with what feeds them."""

    instructions: tuple[MatrixInstruction, ...]
    shared_bytes: int  # that one workgroup of their kernels may have
    multiprocessors: int
    has_async_copies: bool
    excluded: tuple[Path, ...] = ()  # that failed their tests on this GPU
