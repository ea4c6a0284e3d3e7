"""A binary heap of int64 in a thread's scratch memory, with the smallest on top."""

from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.lower.codegen.builder import Reg
from chervil.lower.codegen.elements import Elements
from chervil.lower.schedules.cpu import tasks


class Heap:
    """Fill `items`, set `size`, and `build` it. It has one spare item."""

    def __init__(self, e: Elements, capacity: Dim) -> None:
        self._b = b = e.builder
        (self.items,) = tasks.scratch_arrays(e, INT64, (capacity + 1,), name="heap")
        self.size = b.variable(b.index(0))

    def build(self) -> None:
        b = self._b
        parents = b.bind(self.size.get() >> 1)
        with b.loop(0, parents) as n:
            self._sift(b.index(parents - 1 - n), self.items.load(parents - 1 - n))

    def pop(self) -> Reg:
        top = self.items.load(0)
        self.size.set(last := self.size.get() - 1)
        self.replace_top(self.items.load(self._b.bind(last)))
        return top

    def replace_top(self, item: Reg) -> None:
        self._sift(self._b.index(0), item)

    def _sift(self, start: Reg, item: Reg) -> None:
        b, last = self._b, (self.size.get() - 1).at_least(0)
        hole = b.variable(start)

        def descend() -> Reg:
            place = hole.get()
            first = 2 * place + 1
            left, right = (self.items.load(b.bind((first + n).at_most(last))) for n in (0, 1))
            moves = (first <= last) & (left.at_most(right) < item)
            self.items.store([b.bind(place)], moves.select(left.at_most(right), item))
            hole.set(first + (right < left).cast(INT64))
            return moves

        b.repeat(descend)
