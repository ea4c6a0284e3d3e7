"""Operand tiles in shared memory: how they are swizzled, filled from global memory, and read as fragments.

Shared memory holds 32-bit words, and is copied in chunks of 16 bytes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import or_
from typing import TypeAlias

from chervil.ir import dims, kernel, ops
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import INT32
from chervil.ir.graph import Value
from chervil.ir.kernel import Access, Memory
from chervil.ir.strides import broadcast_index, flatten, unflatten
from chervil.ir.target.matrix import TensorCores
from chervil.lower.codegen.builder import Reg, both
from chervil.lower.codegen.elements import Elements, Index
from chervil.lower.schedules.gpu.builder import GpuBuilder
from chervil.lower.schedules.gpu.grid import GpuContext
from chervil.lower.select import views

WARP = 32
CHUNK_BYTES, CHUNK_WORDS = 16, 4
_BANK_CHUNKS = 8  # that the 32 banks hold side by side, and the rows of a matrix that `LoadFragment` reads

# What is left to do of a copy that goes through registers: the store, which waits for the load.
Store: TypeAlias = Callable[[], None]
# Starts to copy the chunk at a row and a column, in chunks, to an offset in shared memory.
Copy: TypeAlias = Callable[[Dim, Dim, Dim], Store | None]


def per_chunk(x: Value) -> int:
    return CHUNK_BYTES // x.dtype.itemsize


def load_words(b: GpuBuilder, memory: Memory, offset: Dim, count: int) -> list[Reg]:
    """From an offset that is aligned for them."""
    words = b.fresh(INT32, count)
    b.emit(kernel.Load(words.register, Access(memory, b.index(offset).register, is_aligned=count > 1)))
    return [words.extract(n) for n in range(count)]


def store_words(b: GpuBuilder, memory: Memory, offset: Dim, words: Sequence[Reg]) -> None:
    b.emit(kernel.Store(Access(memory, b.index(offset).register, is_aligned=len(words) > 1), b.pack(words).register))


def tile_words(rows: int, chunks: int) -> int:
    return rows * _row_stride(chunks) * CHUNK_WORDS


def _is_swizzled(chunks: int) -> bool:
    return chunks % _BANK_CHUNKS == 0 or _BANK_CHUNKS % chunks == 0


def _row_stride(chunks: int) -> int:
    return chunks if _is_swizzled(chunks) else chunks | 1


class SharedTile:
    """Rows of chunks, once for each stage of a pipeline. A column of eight rows touches every bank once.

    For that the chunks of a row are permuted by an XOR with its number, or else rows have an odd length.
    """

    def __init__(self, b: GpuBuilder, memory: Memory, start: int, rows: int, chunks: int) -> None:
        self._b, self.memory, self._start, self._rows, self._chunks = b, memory, start, rows, chunks
        self.stage_words = tile_words(rows, chunks)

    def offset(self, stage: Dim, row: Dim, chunk: Dim) -> Dim:
        b, width = self._b, min(self._chunks, _BANK_CHUNKS)
        if _is_swizzled(self._chunks):
            key = row // (_BANK_CHUNKS // width) % width
            chunk = chunk // width * width + b.bind(b.index(chunk % width) ^ b.index(key), width)
        return self._start + stage * self.stage_words + (row * _row_stride(self._chunks) + chunk) * CHUNK_WORDS

    def copies(self, stage: Dim, copy: Copy, by_columns: bool = False) -> Iterator[Callable[[], Store | None]]:
        """This thread's share of filling a stage. Its neighbours take the next chunks of a row, or of a column."""
        b, total = self._b, self._rows * self._chunks

        def start(first: int) -> Store | None:
            order = -1 if by_columns else 1
            row, chunk = unflatten(first + b.thread, (self._rows, self._chunks)[::order])[::order]
            has_work = b.holds((first + b.thread + 1, total))
            with b.when(has_work):
                store = copy(row, chunk, self.offset(stage, row, chunk))
            return store and partial(finish, store, has_work)

        def finish(store: Store, has_work: Reg | None) -> None:
            with b.when(has_work):
                store()

        return (partial(start, first) for first in range(0, total, b.workgroup_size))

    def fragments(
        self, stage: Dim, first_row: Dim, corners: Sequence[tuple[int, int]], transposes: bool = False
    ) -> list[Reg]:
        """A register for each matrix of 8 rows of a chunk, whose corner is a row after `first_row` and a chunk."""
        b, words = self._b, list[Reg]()
        while rest := corners[len(words) :]:
            count, matrix = next(n for n in (4, 2, 1) if _is_linear(rest[:n], n)), b.thread // 8
            row, chunk = (
                rest[0][axis] + sum((matrix // n % 2 * (rest[n][axis] - rest[0][axis]) for n in (1, 2) if n < count), 0)
                for axis in (0, 1)
            )
            offset, loaded = self.offset(stage, first_row + row + b.thread % 8, chunk), b.fresh(INT32, count)
            b.emit(kernel.LoadFragment(loaded.register, Access(self.memory, b.index(offset).register), transposes))
            words += map(loaded.extract, range(count))
        return words


def _is_linear(corners: Sequence[tuple[int, int]], count: int) -> bool:
    """Whether there are so many, and the bits of a thread's number can choose among them."""
    return len(corners) == count and (count < 4 or all(a + d == b + c for a, b, c, d in zip(*corners)))


def has_aligned_chunks(x: Value) -> bool:
    """Whether each chunk of the last axis is 16 aligned bytes of the memory under a chain of views."""
    element, count = _element(x), per_chunk(x)
    index = views.symbolic_index(x.shape)
    index[-1] = Symbol("$$chunk", 0, x.shape[-1] // count - 1) * count + element
    source, offset = views.locate(x, index)
    is_stored = not (isinstance(source.op, ops.Pad) or views.is_upcast(source))
    return is_stored and _is_aligned(offset, element, count)


def _element(x: Value) -> Symbol:
    return Symbol("$$element", 0, per_chunk(x) - 1)


def _is_aligned(offset: Dim, element: Symbol, count: int) -> bool:
    return dims.stride_of(offset, element) == 1 and math.gcd(*dims.terms_of(offset - element).values()) % count == 0


class GlobalOperand:
    """Views of a value in memory, which may be padded along any axis but the last."""

    def __init__(self, context: GpuContext, e: Elements, b: GpuBuilder, x: Value, shared: Memory) -> None:
        assert context.target.tensor_cores
        self._e, self._b, self.value, self._shared, self._in_memory = e, b, x, shared, context.in_memory
        self._is_async = context.target.tensor_cores.has_async_copies

    def copy(self, index: Index, is_wanted: Reg | None, destination: Dim) -> Store | None:
        """The chunk that starts at `index`. One that is not wanted is not read, and becomes zeros or padding."""
        b, element = self._b, _element(self.value)
        row = broadcast_index(index[:-1], self.value.shape[:-1])
        source, offset, inside, fill = self._locate([*row, index[-1] + element])
        memory, reads = self._e.memory(source), both(is_wanted, inside)
        at = [dims.substitute(offset, {element: n}) for n in range(per_chunk(source))]
        is_aligned = _is_aligned(offset, element, len(at))
        if not (self._is_async and is_aligned):
            words = [b.variable(fill or b.constant(0, INT32)) for _ in range(CHUNK_WORDS)]
            with b.when(reads):
                loaded = load_words(b, memory, at[0], CHUNK_WORDS) if is_aligned else self._gathered(memory, at)
                for variable, word in zip(words, loaded):
                    variable.set(word)
            return lambda: store_words(b, self._shared, destination, [x.get() for x in words])
        if fill and reads:
            with b.when(~reads):
                store_words(b, self._shared, destination, [fill] * CHUNK_WORDS)
        with b.when(reads if fill else None):
            access = Access(memory, b.index(at[0]).register, reads.register if reads and not fill else None)
            b.emit(kernel.AsyncCopy(Access(self._shared, b.index(destination).register), access))
        return None

    def _locate(self, index: Index) -> tuple[Value, Dim, Reg | None, Reg | None]:
        """The value in memory, the offset in it, whether that is no padding, and a word of any padding but zeros."""
        b, x, inside, fill = self._b, self.value, None, None
        while x not in self._in_memory:
            node, x = x.node, x.node.inputs[0]
            self._e.nodes[node] = None
            if not isinstance(node.op, ops.Pad):
                index = views.operand_index(node, index)
                continue
            index, inside = self._e.unpadded(node, index)
            if x.dtype.itemsize == 1 and (byte := self._e.at(node.inputs[1], ())).register.literal != 0:
                fill = (byte.cast(INT32) & 0xFF) * 0x01010101
        return x, b.resolve(flatten(index, x.shape)), inside, fill

    def _gathered(self, memory: Memory, offsets: Sequence[Dim]) -> Iterator[Reg]:
        bits, count = 8 * memory.dtype.itemsize, len(offsets) // CHUNK_WORDS
        for first in range(0, len(offsets), count):
            loaded = [self._b.load(memory, x) for x in offsets[first : first + count]]
            parts = ((x.cast(INT32) & (2**bits - 1)) << n * bits for n, x in enumerate(loaded))
            yield loaded[0].bitcast(INT32) if count == 1 else reduce(or_, parts)


class Pipeline:
    """Groups of copies. Without asynchronous ones, a group's loads are stored when it is committed."""

    def __init__(self, b: GpuBuilder, cores: TensorCores) -> None:
        self._b, self.is_async, self._stores = b, cores.has_async_copies, list[Store]()

    def start(self, copies: Iterable[Callable[[], Store | None]]) -> None:
        self._stores += filter(None, [start() for start in copies])

    def commit(self) -> None:
        while self._stores:
            self._stores.pop(0)()
        if self.is_async:
            self._b.emit(kernel.CommitCopies())

    def wait(self, pending: int) -> None:
        """Until all threads' groups have landed, but for the `pending` latest."""
        if self.is_async:
            self._b.emit(kernel.WaitForCopies(pending))
        self._b.barrier()
