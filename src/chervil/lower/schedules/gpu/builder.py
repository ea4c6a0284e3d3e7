"""Writes a GPU's kernel: one with workgroups, int32 indices, and sizes that the host computes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from chervil.ir import dims, kernel
from chervil.ir.dims import Atom, Call, Dim, Monomial
from chervil.ir.dtypes import INT32, INT64, DType
from chervil.ir.kernel import Memory, Opcode
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen.builder import Builder, Reg
from chervil.lower.schedules.gpu import math_library

_HALF = 2**31


class GpuBuilder(Builder):
    index_type = INT32
    calls_lane_by_lane = unrolls_short_reductions = False
    shuffled_strides = ()

    def __init__(self, lanes: int, workgroup_size: int, target: GpuTarget) -> None:
        super().__init__(lanes)
        self.kind, self.workgroup_size, self._has_library = target.kind, workgroup_size, target.has_math_library
        # Each thread of a subgroup must take part in a shuffle.
        self.subgroup_size = target.subgroup_size if workgroup_size % (target.subgroup_size or 1) == 0 else 0
        self.thread = self.alias(self.thread, workgroup_size)
        self.along: Dim = self.lane if lanes > 1 else 0  # added to an index, it makes a vector
        self.workgroup = self.bind(self._task)
        self.global_thread = self.workgroup * workgroup_size + self.thread
        self._repeats: Dim = int(target.max_trip_count > 0)

    def shared(self, dtype: DType, length: int) -> Memory:
        self._shared.append(Memory(self._next(), dtype, length))
        return self._shared[-1]

    def private(self, dtype: DType, length: int) -> Memory:
        self._private.append(Memory(self._next(), dtype, length))
        return self._private[-1]

    def barrier(self) -> None:
        self.emit(kernel.Barrier())

    def shuffle(self, value: Reg, distance: int) -> Reg:
        """The value of the thread whose number is this one's XOR `distance`, which is below the subgroup's size."""
        results = [self.fresh(value.dtype) for _ in range(value.lanes)]
        for lane, result in enumerate(results):
            self.emit(kernel.Shuffle(result.register, value.extract(lane).register, distance))
        return self.pack(results)

    def pack(self, scalars: Sequence[Reg]) -> Reg:
        first, count = scalars[0], len(scalars)
        return self.pure(Opcode.PACK, tuple(scalars), first.dtype, count) if count > 1 else first

    def atomic_max(self, memory: Memory, offset: Dim, value: Reg) -> None:
        old, (access, _) = self.fresh(value.dtype), self._access(memory, offset, None)
        self.emit(kernel.Atomic(old.register, kernel.AtomicOp.MAX, access, (value.register,)))

    def pure(self, opcode: Opcode, operands: tuple[Reg, ...], dtype: DType, lanes: int) -> Reg:
        if not self._has_library and dtype.kind == "f" and opcode in math_library.FUNCTIONS:
            return math_library.FUNCTIONS[opcode](*operands)
        return super().pure(opcode, operands, dtype, lanes)

    def int64(self, dim: Dim) -> Reg:
        if isinstance(dim, int):
            return self.constant(dim, INT64)
        high, low = (self.index(half).cast(INT64) for half in (dim // 2**32, dim % 2**32 - _HALF))
        return (high << 32) + (low + _HALF)

    @contextmanager
    def loop(self, start: Dim, stop: Dim, extent: Dim | None = None) -> Iterator[Dim]:
        ends = stop.args if isinstance(stop, Call) and stop.function == "min" else (stop,)
        counts = [self.resolve(end - start) for end in ends] + [stop if extent is None else extent]
        outer = self._repeats
        count = 0 if outer == 0 else dims.maximum(dims.minimum(*filter(self._is_uniform, counts)), 0)
        self.trip_count += outer * (count + 1)
        # The iteration that ends a loop may enter those inside it, with no thread active.
        self._repeats = outer * (count + 1)
        with super().loop(start, stop, extent) as position:
            yield position
        self._repeats = outer

    def _compute_index(self, dim: Dim) -> Reg:
        if isinstance(dim, int) and -_HALF <= dim < _HALF:
            return self.constant(dim, INT32)
        if isinstance(dim, int) or self._is_uniform(dim):  # the launch refuses one that does not fit
            return self._size(dim)
        if isinstance(dim, Atom):
            return super()._compute_index(dim)
        factors: dict[Monomial, Dim] = {}
        for monomial, coefficient in dim.terms.items():
            varying = tuple(atom for atom in monomial if not self._is_uniform(atom))
            uniform = tuple(atom for atom in monomial if atom not in varying)
            factors[varying] = factors.get(varying, 0) + dims.from_terms({uniform: coefficient})
        rest = factors.pop((), 0)
        constant = dims.terms_of(rest).get((), 0)
        terms = [self._fold(Opcode.MUL, [_wrapped(x)] * (x != 1) + [*varying]) for varying, x in factors.items()]
        terms += [self._index(rest - constant)] if rest != constant else []
        total = reduce(Reg.__add__, sorted(terms, key=lambda term: (term.lanes, term.depth)))
        return total + self._index(_wrapped(constant)) if constant else total


def _wrapped(factor: Dim) -> Dim:
    """Sums and products wrap, so a huge step between the elements of a slice of one does no harm."""
    return (factor + _HALF) % 2**32 - _HALF if isinstance(factor, int) else factor
