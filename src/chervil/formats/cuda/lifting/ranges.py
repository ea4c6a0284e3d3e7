"""What indices can be, as the threads and the loops' steps run along their axes."""

from collections.abc import Collection
from itertools import count

from chervil.ir import dims
from chervil.ir.dims import Call, Dim, Symbol

_AXIS = "$$axis"
_SAMPLES = (37, 29, 41, 23, 43, 31)  # primes, so that little holds by chance


class NotLifted(Exception):
    """The message says what stands in the way."""


def axes_of(*indices: Dim) -> list[Symbol]:
    return sorted((x for x in dims.symbols_of(*indices) if x.name.startswith(_AXIS)), key=lambda x: x.name)


def extent_of(axis: Symbol) -> Dim:
    assert axis.high is not None
    return axis.high + 1


def quotients(index: Dim) -> list[Call]:
    """The divisions in it, however deep."""
    calls = [atom for monomial in dims.terms_of(index) for atom in monomial if isinstance(atom, Call)]
    inner = (x for call in calls for arg in call.args for x in quotients(arg))
    return [*(x for x in calls if x.function == "floordiv"), *inner]


class IndexRanges:
    """What cannot be proven of the `assumable` sizes is taken to hold if it does at a sample of them.

    A run for which it does not gets a plan of its own.
    """

    def __init__(self, assumable: Collection[Symbol]) -> None:
        self.assumed: dict[tuple[Dim, Dim], None] = {}
        self._assumable, self._numbers = set(assumable), count(1000)
        self._samples: dict[Symbol, Dim] = {}

    def axis(self, extent: Dim | None) -> Dim:
        return 0 if extent == 1 else Symbol(f"{_AXIS}{next(self._numbers)}", 0, None if extent is None else extent - 1)

    def sample(self, size: Dim) -> int:
        for x in sorted(dims.symbols_of(size) - self._samples.keys(), key=lambda x: x.name):
            low, high = dims.bounds(x)
            self._samples[x] = int(max(low, min(high, _SAMPLES[len(self._samples) % len(_SAMPLES)])))
        return dims.evaluate(dims.substitute(size, self._samples), {})

    def at_most(self, a: Dim, b: Dim) -> bool:
        """At every position."""
        if dims.at_most(a, b):
            return True
        if (slack := self.extreme(b - a, high=False)) is None:
            return False
        if dims.at_most(0, slack):
            return True
        if not dims.symbols_of(slack) <= self._assumable or self.sample(slack) < 0:
            return False
        self.assumed[0, slack] = None
        return True

    def extreme(self, index: Dim, high: bool) -> Dim | None:
        """A bound that has no axis in it."""
        if not axes_of(index):
            return index
        if isinstance(index, Symbol):
            return index.high if high else index.low
        if isinstance(index, Call):
            return self._of_call(index, high)
        for call in (x for x in quotients(index) if axes_of(x) and not axes_of(x.args[1])):
            # The algebra writes a remainder as a - b * (a // b), whose parts move together.
            a, b = call.args
            terms = {tuple(x for x in m if x != call): c for m, c in dims.terms_of(index).items() if call in m}
            weight = dims.from_terms(terms)
            factor = -weight // b
            if factor != 0 and factor * b == -weight and not axes_of(factor) and dims.at_most(0, factor):
                rest = index - factor * (a - b * call)
                if len(axes_of(rest)) < len(axes_of(index)) or len(dims.terms_of(rest)) < len(dims.terms_of(index)) - 1:
                    bound = self.extreme(rest, high)
                    return None if bound is None else bound + factor * (b - 1) * high
        return self._of_sum(index, high)

    def _of_call(self, call: Call, high: bool) -> Dim | None:
        if call.function == "floordiv":
            top, (_, divisor) = self.extreme(call.args[0], high), call.args
            return None if top is None or axes_of(divisor) or not self.at_most(1, divisor) else top // divisor
        bounds = [bound for x in call.args if (bound := self.extreme(x, high)) is not None]
        return dims.FUNCTIONS[call.function](*bounds) if len(bounds) == len(call.args) else None

    def _of_sum(self, index: Dim, high: bool) -> Dim | None:
        weights: dict[dims.Monomial, Dim] = {}
        for monomial, coefficient in dims.terms_of(index).items():
            moving = tuple(x for x in monomial if axes_of(x))
            fixed = dims.product(x for x in monomial if x not in moving)
            weights[moving] = weights.get(moving, 0) + coefficient * fixed
        total = weights.pop((), 0)
        for moving, weight in weights.items():
            rises = self.at_most(0, weight)
            if not (rises or self.at_most(weight, 0)) or (
                len(moving) > 1 and not all(self.at_most(0, x) for x in moving)
            ):
                return None
            bounds = [bound for x in moving if (bound := self.extreme(x, high == rises)) is not None]
            if len(bounds) < len(moving):
                return None
            total += weight * dims.product(bounds)
        return total
