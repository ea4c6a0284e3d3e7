"""A hand-written kernel's accesses. Each is bounds-checked, and a bad one touches nothing and fails the run."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from chervil.errors import UnsupportedError
from chervil.ir import dtypes, kernel
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, INT32, INT64, DType
from chervil.ir.kernel import Access, AtomicOp, Memory, Opcode
from chervil.ir.simt import Touch
from chervil.lower.codegen import narrow_types
from chervil.lower.codegen.builder import Builder, Reg
from chervil.lower.schedules.simt.needs import held_as, unsigned

_UINT64 = unsigned(8)
_BITWISE = (AtomicOp.AND, AtomicOp.OR, AtomicOp.XOR)


class Location(NamedTuple):
    """An allocation as the current thread sees it."""

    memory: Memory
    start: Dim
    nbytes: Dim
    is_contended: bool  # other threads may access it at the same time


class FaultRecorder:
    """A thread records its first fault and carries on, since others may wait for it. It reports it at its end."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self.messages: dict[str, int] = {}
        self._site = b.variable(b.constant(0, INT32))
        self._index, self._size = (b.variable(b.constant(0, INT64)) for _ in range(2))

    def site(self, message: str) -> Reg:
        return self._b.constant(self.messages.setdefault(message, len(self.messages) + 1), INT32)

    def are_none(self) -> Reg:
        return self._site.get().equals(0)

    def record(self, site: Reg, index: Reg | None = None, size: Reg | None = None) -> None:
        with self._b.when(self.are_none()):
            self._site.set(site)
            if index and size:
                self._index.set(index)
                self._size.set(size)

    def stop_quietly(self) -> None:
        self.record(self._b.constant(-1, INT32))

    def report(self, site: Reg | None = None) -> None:
        with self._b.when(None if site else self._site.get() > 0):
            where = (site or self._site.get()).register
            self._b.emit(kernel.Fault(where, self._index.get().register, self._size.get().register))


class AccessWriter:
    def __init__(self, b: Builder, faults: FaultRecorder, adds_floats: bool) -> None:
        self._b, self._faults, self._adds_floats = b, faults, adds_floats

    def emit(self, x: Touch, name: str | None, at: Location, offset: Reg, values: Sequence[Reg]) -> Reg | None:
        b, size = self._b, x.dtype.itemsize
        index = offset >> (size.bit_length() - 1) if size > 1 else offset
        parts = size // at.memory.dtype.itemsize
        if parts > 1 and x.function not in ("load", "store"):
            raise UnsupportedError(f"{x.place}: an atomic on '{name}', which is also used as a smaller type")

        def work() -> Reg | None:
            first = index.cast(b.index_type) * parts if parts > 1 else index.cast(b.index_type)
            first = first + b.index(at.start) if at.start != 0 else first
            places = [Access(at.memory, (first + n if n else first).register) for n in range(parts)]
            if x.function == "load":
                return self._load(places, x.dtype)
            if x.function == "store":
                self._store(places, values[0])
                return None
            return self._atomic(AtomicOp(x.function), places[0], values, at.is_contended)

        if name is None:  # the lowering's own array, whose indices are in range
            return work()
        count = b.index(at.nbytes // size).cast(INT64)
        is_aligned = (offset & (size - 1)).equals(0)
        is_valid = (index.cast(_UINT64) < count.cast(_UINT64)) & is_aligned
        result = b.variable(b.constant(0, narrow_types.stored_type(x.dtype))) if x.result else None
        with b.when(is_valid):
            if (found := work()) and result:
                result.set(found)
        with b.when(~is_valid):
            what = f"'{name}', which holds {{size}} {dtypes.name_of(x.dtype)}"
            site = self._faults.site(f"{x.place}: index {{index}} is out of range for {what}")
            misaligned = self._faults.site(f"{x.place}: a pointer into '{name}' is not aligned to {size} bytes")
            self._faults.record(is_aligned.select(site, misaligned), index, count)
        return result.get() if result else None

    def _read(self, access: Access) -> Reg:
        self._b.emit(kernel.Load((result := self._b.fresh(access.memory.dtype)).register, access))
        return result

    def _load(self, places: Sequence[Access], dtype: DType) -> Reg:
        parts = [self._read(access) for access in places]
        if len(parts) > 1:
            wide, bits = unsigned(dtype.itemsize), 8 * parts[0].dtype.itemsize
            parts = [reduce(or_, (x.cast(wide) << (n * bits) for n, x in enumerate(parts)))]
        return parts[0].cast(BOOL) if dtype == BOOL else reinterpreted(parts[0], held_as(dtype))

    def _store(self, places: Sequence[Access], value: Reg) -> None:
        unit = places[0].memory.dtype
        parts = [reinterpreted(value, unit if len(places) == 1 else unsigned(value.dtype.itemsize))]
        parts += [parts[0] >> (8 * n * unit.itemsize) for n in range(1, len(places))]
        for access, part in zip(places, parts):
            self._b.emit(kernel.Store(access, part.cast(unit).register))

    def _atomic(self, opcode: AtomicOp, access: Access, values: Sequence[Reg], is_contended: bool) -> Reg:
        unit, value = access.memory.dtype, values[-1]

        def updated(old: Reg) -> Reg:
            if opcode == AtomicOp.COMPARE_EXCHANGE:
                return old.equals(values[0]).select(value, old)
            return value if opcode == AtomicOp.EXCHANGE else old.apply(Opcode(opcode), value)

        if not is_contended:
            self._store([access], updated(old := self._load([access], value.dtype)))
            return old
        adds_floats = opcode == AtomicOp.ADD and dtypes.is_float(value.dtype)
        if adds_floats and self._adds_floats:
            return self._native(opcode, access, values)
        is_basic = opcode in (AtomicOp.ADD, AtomicOp.EXCHANGE, AtomicOp.COMPARE_EXCHANGE) and not adds_floats
        if is_basic or (unit.itemsize == 4 and (unit == value.dtype or opcode in _BITWISE)):
            return reinterpreted(self._native(opcode, access, [reinterpreted(x, unit) for x in values]), value.dtype)
        return self._cas_loop(access, value.dtype, updated)

    def _native(self, opcode: AtomicOp, access: Access, values: Sequence[Reg]) -> Reg:
        result = self._b.fresh(values[0].dtype)
        self._b.emit(kernel.Atomic(result.register, opcode, access, tuple(x.register for x in values)))
        return result

    def _cas_loop(self, access: Access, dtype: DType, updated: Callable[[Reg], Reg]) -> Reg:
        """Some thread succeeds at each attempt, so the loop ends."""
        unit = access.memory.dtype
        seen = self._b.variable(self._b.constant(0, unit))

        def attempt() -> Reg:
            expected = seen.get()
            new = reinterpreted(updated(reinterpreted(expected, dtype)), unit)
            seen.set(found := self._native(AtomicOp.COMPARE_EXCHANGE, access, [expected, new]))
            return ~found.equals(expected)

        self._b.repeat(attempt)
        return reinterpreted(seen.get(), dtype)


def reinterpreted(x: Reg, dtype: DType) -> Reg:
    """The same bits as another type of the same size."""
    is_pun = x.dtype != dtype and (dtypes.is_float(x.dtype) or dtypes.is_float(dtype))
    return x.bitcast(dtype) if is_pun else x.cast(dtype)
