"""Memory planning: buffers whose lifetimes do not overlap share a slot."""

from dataclasses import dataclass, field

from chervil.ir import dims
from chervil.ir.dims import Dim, Symbol
from chervil.ir.plan import ALIGNMENT, Assign, Buffer
from chervil.lower.size_estimates import estimate


@dataclass
class _MemorySlot:
    """Its size is the maximum of its buffers' sizes, as an expression, so it fits them at any input size."""

    in_arena: bool
    sizes: dict[Dim, None] = field(default_factory=dict)
    expected: int = 0


class Buffers:
    def __init__(self, keeps_sizes: bool, reuses: bool) -> None:
        self._keeps_sizes = keeps_sizes  # a CPU has no use for them, and loads faster without
        self._reuses = reuses
        self._buffers: list[Buffer] = []
        self._slots: dict[int, _MemorySlot] = {}
        self._free: list[int] = []

    def fixed(self, buffer: Buffer) -> int:
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def take(self, nbytes: Dim, in_arena: bool) -> int:
        expected = max(estimate(nbytes), 1)

        def misfit(number: int) -> float:
            # Growing a slot costs memory now; a slot far too large may be missed later.
            size = self._slots[number].expected
            return (expected - size) / expected if size < expected else (size - expected) / (8 * size)

        # Of equal fits the one freed last wins, as it is still in cache.
        choices = [number for number in reversed(self._free[-32:]) if self._slots[number].in_arena == in_arena]
        if choices:
            self._free.remove(number := min(choices, key=misfit))
        else:
            number = self.fixed(Buffer("heap"))
            self._slots[number] = _MemorySlot(in_arena)
        slot = self._slots[number]
        slot.sizes[nbytes] = None
        slot.expected = max(slot.expected, expected)
        return number

    def give_back(self, number: int) -> None:
        if self._reuses and number in self._slots:
            self._free.append(number)

    def finish(self) -> tuple[tuple[Buffer, ...], list[Assign], Dim]:
        """The buffers, the steps that compute their offsets, and the arena's size."""
        steps = []
        end: Dim = 0
        for number, slot in self._slots.items():
            if slot.in_arena:
                nbytes = dims.maximum(0, *slot.sizes)
                self._buffers[number] = Buffer("arena", end, nbytes if self._keeps_sizes else 0)
                end += dims.ceildiv(nbytes, ALIGNMENT) * ALIGNMENT
                if not isinstance(end, int):  # named, so that offsets stay short
                    steps.append(Assign((Symbol(f"$$end{number}"),), (end,)))
                    end = steps[-1].symbols[0]
        return tuple(self._buffers), steps, end
