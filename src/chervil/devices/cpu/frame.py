"""The interpreter's registers and working memory, which serve one run at a time."""

import ctypes
import math
import sys
from collections.abc import Sequence

import numpy as np

from chervil.devices.cpu import program
from chervil.devices.cpu.program import MachineProgram
from chervil.devices.executable import Objects
from chervil.ir.dtypes import INT64, OBJECT, Array, DType
from chervil.ir.plan import allocate

# The address space as words. Indexing it costs a third of what a ctypes object does.
_WORDS = memoryview((ctypes.c_int64 * (sys.maxsize >> 3)).from_address(8)).cast("B").cast("q")
_DATA_OFFSET = object.__basicsize__  # NumPy's C interface puts an array's data pointer right after the header
_MIN_MOVED_BYTES = 256 << 10


def address(array: Array) -> int:
    """`array.ctypes.data`, at a fifth of its cost."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{type(array).__name__} is not an array")
    return _WORDS[(id(array) + _DATA_OFFSET - 8) >> 3]


class RunFrame:
    def __init__(self, code: MachineProgram, mailbox: int) -> None:
        array = code.registers.copy()
        self.address = address(array)
        self.registers = array.data  # a memoryview reads and writes ints faster
        self.registers[program.MAILBOX] = mailbox
        self.registers[program.FAULT_ADDRESS] = self.address + 8 * program.FAULT
        self.set_up_for: object = None
        self.is_parallel = True  # the last run was. Waking a thread costs more than a run that is too small to share.
        self.outputs: list[tuple[tuple[int, ...], DType, int]] = []  # those written in place, each with its register
        self.objects = Objects()
        self._code = code
        self._arena = allocate(0)
        self._heap: dict[int, Array] = {}

    @property
    def nbytes(self) -> int:
        return self._arena.size + sum(block.size for block in self._heap.values())

    def grow_arena(self, nbytes: int) -> None:
        if nbytes > self._arena.size:
            nbytes = max(nbytes, self._arena.size * 5 // 4)  # a decoder's grows a little at every step
            self._arena = allocate(0)  # the old one goes first
            self._arena = allocate(nbytes)
        self.registers[program.ARENA] = address(self._arena)

    def grow(self, buffer: int, nbytes: int) -> Array:
        old = self._heap.get(buffer, self._arena[:0])
        if nbytes > old.size:
            block = self._heap[buffer] = allocate(max(nbytes, old.size * 3 // 2))
            block[: old.size] = old
            self.registers[self._code.addresses[buffer]] = address(block)
            self.registers[self._code.capacities[buffer]] = block.size
        return self._heap.get(buffer, old)

    def read(self, buffer: int, dtype: DType, shape_registers: Sequence[int]) -> Array:
        return self.copy(buffer, dtype, [self.registers[size] for size in shape_registers])

    def copy(self, buffer: int, dtype: DType, shape: Sequence[int]) -> Array:
        """Of a buffer's contents."""
        array = np.empty(shape, INT64 if dtype == OBJECT else dtype)
        ctypes.memmove(address(array), self.registers[self._code.addresses[buffer]], array.nbytes)
        return self.objects.of(array) if dtype == OBJECT else array

    def take(self, buffer: int, dtype: DType, shape_registers: Sequence[int]) -> Array:
        """Like `read`, after a run. A large heap buffer is moved out, not copied; the next run allocates another."""
        shape, block = [self.registers[size] for size in shape_registers], self._heap.get(buffer, self._arena[:0])
        nbytes = math.prod(shape) * dtype.itemsize
        if dtype == OBJECT or nbytes < max(_MIN_MOVED_BYTES, block.size // 2) or buffer not in self._heap:
            return self.read(buffer, dtype, shape_registers)
        self.registers[self._code.capacities[buffer]] = 0
        return self._heap.pop(buffer)[:nbytes].view(dtype).reshape(shape)

    def write(self, buffer: int, array: Array) -> None:
        array = self.objects.handles(array) if array.dtype == OBJECT else array
        self.grow(buffer, array.nbytes)[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
