"""The merge of two sorted runs, which the CPU's and the GPU's sorts share."""

from collections.abc import Callable

from chervil.ir.kernel import Memory
from chervil.lower.codegen.builder import Builder, Reg
from chervil.lower.select.sorting import LAST


def merge(b: Builder, memory: Memory, start: Reg, middle: Reg, end: Reg, skipped: Reg) -> Callable[[], Reg]:
    """Gives the elements of two neighbouring runs in order, from number `skipped` on, and LAST after them.

    A binary search finds how many of the skipped ones are in each run (merge path).
    """

    def read(place: Reg, stop: Reg) -> Reg:
        inside = place < stop
        return inside.select(b.load(memory, b.bind(inside.select(place, start))), LAST)

    low = b.variable(start + (skipped - (end - middle)).at_least(0))
    high, mirror = b.variable((start + skipped).at_most(middle)), middle + skipped

    def halve() -> Reg:
        first, stop = low.get(), high.get()
        place = first + ((stop - first) >> 1)
        is_before = b.load(memory, b.bind(place)) <= b.load(memory, b.bind(mirror - (place - start) - 1))
        low.set(first := is_before.select(place + 1, first))
        high.set(stop := is_before.select(stop, place))
        return first < stop

    with b.when(low.get() < high.get()):
        b.repeat(halve)
    places = low, b.variable(mirror - (low.get() - start))
    heads = b.variable(read(places[0].get(), middle)), b.variable(read(places[1].get(), end))

    def pop() -> Reg:
        (i, j), (a, z) = (x.get() for x in places), (x.get() for x in heads)
        takes_first = a <= z
        places[0].set(i := takes_first.select(i + 1, i))
        places[1].set(j := takes_first.select(j, j + 1))
        following = read(takes_first.select(i, j), takes_first.select(middle, end))
        heads[0].set(takes_first.select(following, a))
        heads[1].set(takes_first.select(z, following))
        return takes_first.select(a, z)

    return pop
