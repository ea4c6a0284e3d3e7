"""Integer algebra for sizes and indices.

A `Dim` is an int or a polynomial over atoms: symbols, and calls of floordiv, min, max and broadcast. Results are
canonical, so `==` tells whether two dims are known to be equal. `a % b` is kept as `a - b * (a // b)`, which lets
an index that was split by one reshape cancel against the next. Division by zero gives zero.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache, reduce
from typing import Any, TypeAlias, cast

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

_MAX_KEY_LENGTH = 160
_MAX_TERMS_SEARCHED = 24  # the search for a proof takes a high power of their number
# The symbols that the compiler makes. Their names mean nothing to a user, so a size that holds one prints as "?".
INTERNAL_NAME = re.compile(r"\$(?:\$[\w.]+|(?:size|trips|pass|room)\d+'*|passes|rows|round|threads)")


class Expr:
    """A sum of terms, each an integer times a product of atoms. Immutable."""

    __slots__ = ("cached_bounds", "key", "symbols", "terms")

    def __init__(self, terms: Terms, key: str, symbols: frozenset[Symbol]) -> None:
        self.terms = terms
        self.key = key if len(key) <= _MAX_KEY_LENGTH else "#" + hashlib.blake2s(key.encode()).hexdigest()
        self.symbols = symbols
        self.cached_bounds: tuple[float, float] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)

    @property
    def is_internal(self) -> bool:
        return any(INTERNAL_NAME.fullmatch(symbol.name) for symbol in self.symbols)

    def __repr__(self) -> str:
        """For people. Only `key` tells all sizes apart."""
        return "?" if self.is_internal else self._text()

    def _text(self) -> str:
        text = ""
        for monomial, coefficient in self.terms.items():
            alone = len(monomial) == 1 and coefficient == 1
            factors = [f"({a})" if _is_call(a, "floordiv") and not alone else str(a) for a in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += ("-" if coefficient < 0 else "+") + "*".join(factors)
        return text.removeprefix("+")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


class Atom(Expr):
    """An expression that the polynomial form does not look into."""

    __slots__ = ()

    def __init__(self, key: str, symbols: frozenset[Symbol]) -> None:
        super().__init__({}, key, symbols)
        self.terms = {(self,): 1}


class Symbol(Atom):
    """An unknown integer from `low` to `high` inclusive; None leaves that side open. The name is any text."""

    __slots__ = ("high", "low", "name")

    def __init__(self, name: str, low: int | None = 0, high: Dim | None = None) -> None:
        super().__init__(f"{name!r}[{low},{_key(high)}]", frozenset())
        self.name, self.low, self.high = name, low, high
        self.symbols = frozenset((self,))

    def _text(self) -> str:
        return self.name


class Call(Atom):
    """One of the `FUNCTIONS`, applied to dims on which it does not simplify."""

    __slots__ = ("args", "function")

    def __init__(self, function: str, args: Shape) -> None:
        super().__init__(f"{function}({','.join(map(_key, args))})", symbols_of(*args))
        self.function, self.args = function, args

    def _text(self) -> str:
        if self.function == "floordiv":
            return "//".join(str(a) if isinstance(a, int | Symbol) else f"({a})" for a in self.args)
        return f"{self.function}({', '.join(map(str, self.args))})"


def symbols_of(*dims: Dim) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def symbols_in(item: object) -> Iterator[Symbol]:
    """Those in a dim, or anywhere in nested tuples and dataclasses, each after those in its bound."""
    if isinstance(item, Expr):
        for symbol in sorted(item.symbols, key=_key):
            yield from symbols_in(symbol.high)
            yield symbol
    elif isinstance(item, tuple):
        for part in item:
            yield from symbols_in(part)
    elif is_dataclass(item):
        yield from symbols_in(tuple(getattr(item, field.name) for field in fields(item)))


def terms_of(dim: Dim) -> Terms:
    if isinstance(dim, Expr):
        return dim.terms
    return {(): dim} if dim else {}


def total(dims: Iterable[Dim]) -> Dim:
    terms: Terms = {}
    for dim in dims:
        for monomial, coefficient in terms_of(dim).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def from_terms(terms: Terms) -> Dim:
    kept = sorted((term for term in terms.items() if term[1]), key=lambda term: _monomial_order(term[0]))
    if not kept:
        return 0
    first, coefficient = kept[0]
    if not first:
        return coefficient
    if len(kept) == 1 and len(first) == 1 and coefficient == 1:
        return first[0]
    key = "+".join(f"{c}*{'*'.join(atom.key for atom in monomial)}" for monomial, c in kept)
    return Expr(dict(kept), key, frozenset().union(*(atom.symbols for monomial, _ in kept for atom in monomial)))


@lru_cache(maxsize=4096)
def floordiv(a: Dim, b: Dim) -> Dim:
    if a == 0 or b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if isinstance(b, int) and b < 0:
        return floordiv(-a, -b)
    quotient, rest = _long_division(a, b)
    if isinstance(b, int):
        carried = terms_of(rest).get((), 0) // b
        quotient, rest = quotient + carried, rest - carried * b
    return quotient + _divide_rest(rest, b)


def mod(a: Dim, b: Dim) -> Dim:
    """The remainder with the sign of `b`."""
    return a - b * floordiv(a, b)


def ceildiv(a: Dim, b: Dim) -> Dim:
    """For a positive `b`."""
    return floordiv(a + b - 1, b)


def truncdiv(a: Dim, b: Dim) -> Dim:
    """Division that rounds toward zero, as in C and ONNX."""
    sign = (1 - 2 * less(a, 0)) * (1 - 2 * less(b, 0))
    return sign * floordiv(maximum(a, -a), maximum(b, -b))


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims, at_most)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims, lambda a, b: at_most(b, a))


def broadcast(*dims: Dim) -> Dim:
    """The size of an axis where `dims` meet. The caller checks that each is 1 or the result."""
    sizes = [dim for dim in _flatten("broadcast", dims) if dim != 1]
    # min(n, 512) is 1 only when n is, so beside n it never decides the result.
    sizes = [d for d in sizes if not any(_is_capped(d, other) for other in sizes)]
    for size in sizes:
        if not bounds(size)[0] <= 1 <= bounds(size)[1]:
            return size
    return Call("broadcast", tuple(sizes)) if len(sizes) > 1 else next(iter(sizes), 1)


def less(a: Dim, b: Dim) -> Dim:
    """1 where a < b, else 0."""
    return minimum(maximum(b - a, 0), 1)


def equal(a: Dim, b: Dim) -> Dim:
    """1 where a == b, else 0."""
    return 1 - less(a, b) - less(b, a)


def select(condition: Dim, if_one: Dim, if_zero: Dim) -> Dim:
    return if_zero + condition * (if_one - if_zero)


FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, int) or not any(symbol in values for symbol in dim.symbols):
        return dim
    if isinstance(dim, Symbol):
        return values[dim]
    if isinstance(dim, Call):
        return FUNCTIONS[dim.function](*(substitute(arg, values) for arg in dim.args))
    terms: Terms = {}
    for monomial, coefficient in dim.terms.items():
        for part, factor in terms_of(product(substitute(atom, values) for atom in monomial)).items():
            terms[part] = terms.get(part, 0) + coefficient * factor
    return from_terms(terms)


_ON_INTS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


def evaluate(
    dim: Dim, values: Mapping[Symbol, int], memo: dict[Dim, int] | None = None, fixed: frozenset[Symbol] = frozenset()
) -> int:
    """Raises KeyError for a symbol without a value. `memo` keeps the parts that depend only on the `fixed` symbols."""
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return values[dim]
    if memo is None or (value := memo.get(dim)) is None:
        if isinstance(dim, Call):
            value = _ON_INTS[dim.function](*(evaluate(x, values, memo, fixed) for x in dim.args))
        else:
            value = sum(
                c * math.prod(evaluate(x, values, memo, fixed) for x in atoms) for atoms, c in dim.terms.items()
            )
        if memo is not None and dim.symbols <= fixed:
            memo[dim] = value
    return value


def stride_of(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows with each step of `symbol`, or None when that is not the same for every step."""
    stride: Terms = {}
    for monomial, coefficient in terms_of(dim).items():
        holders = [atom for atom in monomial if symbol in atom.symbols]
        if holders == [symbol]:
            stride[tuple(atom for atom in monomial if atom != symbol)] = coefficient
        elif holders:
            return None
    return from_terms(stride)


def bounds(dim: Dim) -> tuple[float, float]:
    """The least and the greatest value that `dim` can have, or wider. Finite ends are ints."""
    if isinstance(dim, int):
        return dim, dim
    if dim.cached_bounds is None:
        dim.cached_bounds = _find_bounds(dim)
    return dim.cached_bounds


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is proven. False means unknown."""
    return _is_nonnegative(b - a, 4)


def to_json(dim: Dim) -> Any:
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return ["symbol", dim.name, dim.low, None if dim.high is None else to_json(dim.high)]
    if isinstance(dim, Call):
        return [dim.function, *map(to_json, dim.args)]
    return ["sum", *([c, *map(to_json, monomial)] for monomial, c in dim.terms.items())]


def from_json(data: Any) -> Dim:
    if isinstance(data, int):
        return data
    kind, *rest = data
    if kind == "symbol":
        return Symbol(rest[0], rest[1], None if rest[2] is None else from_json(rest[2]))
    if kind == "sum":
        return from_terms({cast(Monomial, tuple(sorted(map(from_json, xs), key=_key))): c for c, *xs in rest})
    return Call(kind, tuple(map(from_json, rest)))  # it was simplified before it was written


def _key(dim: Dim | None) -> str:
    return dim.key if isinstance(dim, Expr) else str(dim)


def _is_call(dim: Dim, function: str) -> bool:
    return isinstance(dim, Call) and dim.function == function


def _is_capped(dim: Dim, size: Dim) -> bool:
    if not (isinstance(dim, Call) and dim.function == "min" and size in dim.args):
        return False
    return all(arg == size or bounds(arg)[0] > 1 for arg in dim.args)


def _monomial_order(monomial: Monomial) -> tuple[int, list[str]]:
    return -len(monomial), [atom.key for atom in monomial]


@lru_cache(maxsize=4096)
def _add(a: Expr, b: Dim) -> Dim:
    return a if b == 0 else total((a, b))


@lru_cache(maxsize=4096)
def _multiply(a: Expr, b: Dim) -> Dim:
    terms: Terms = {}
    for left, x in a.terms.items():
        for right, y in terms_of(b).items():
            monomial = tuple(sorted(left + right, key=_key))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return from_terms(terms)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Some q and r with a == q * b + r, where r has no more terms than `a`."""
    (leading, divisor), *_ = terms_of(b).items()
    quotient: Dim = 0
    rest = a
    for monomial in terms_of(a):
        coefficient = terms_of(rest).get(monomial, 0)
        factors = _without(monomial, leading)
        if coefficient and factors is not None and coefficient % divisor == 0:
            part = from_terms({factors: coefficient // divisor})
            quotient, rest = quotient + part, rest - part * b
    return (quotient, rest) if len(terms_of(rest)) < len(terms_of(a)) else (0, a)


def _divide_rest(a: Dim, b: Dim) -> Dim:
    if a == 0 or (at_most(0, a) and at_most(a + 1, b)):
        return 0
    if len(terms_of(b)) == 1 and at_most(0, b):
        ((factors, divisor),) = terms_of(b).items()
        # (g*x + y) // (g*n) is x // n while 0 <= y < g.
        for monomial, coefficient in terms_of(a).items():
            shared = tuple(dict.fromkeys(atom for atom in factors if atom in monomial))
            common = from_terms({shared: math.gcd(coefficient, divisor)})
            if common != 1 and common != b:
                x, y = _long_division(a, common)
                if x != 0 and at_most(0, common) and (y == 0 or (at_most(0, y) and at_most(y + 1, common))):
                    return floordiv(x, floordiv(b, common))
        offset = terms_of(a).get((), 0)
        inner = a - offset
        if isinstance(inner, Call) and inner.function == "floordiv":
            numerator, denominator = inner.args
            if at_most(1 if offset else 0, denominator):
                return floordiv(numerator + offset * denominator, denominator * b)
    return Call("floordiv", (a, b))


def _flatten(function: str, dims: Iterable[Dim]) -> list[Dim]:
    nested = (dim.args if isinstance(dim, Call) and dim.function == function else (dim,) for dim in dims)
    return sorted({dim for group in nested for dim in group}, key=_key)


def _extreme(function: str, dims: Shape, beats: Callable[[Dim, Dim], bool]) -> Dim:
    for dim in dims:
        if all(other is dim or beats(dim, other) for other in dims):
            return dim
    kept: list[Dim] = []
    for dim in _flatten(function, dims):
        if not any(beats(other, dim) for other in kept):
            kept = [other for other in kept if not beats(dim, other)] + [dim]
    return kept[0] if len(kept) == 1 else Call(function, tuple(kept))


def _times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _find_bounds(dim: Expr) -> tuple[float, float]:
    if isinstance(dim, Symbol):
        return -math.inf if dim.low is None else dim.low, math.inf if dim.high is None else bounds(dim.high)[1]
    if not isinstance(dim, Call):
        ranges = [reduce(_times, [bounds(c), *map(bounds, monomial)]) for monomial, c in dim.terms.items()]
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)
    lows, highs = zip(*map(bounds, dim.args))
    if dim.function == "min":
        return min(lows), min(highs)
    if dim.function == "max":
        return max(lows), max(highs)
    if dim.function == "broadcast":
        return min(lows), max(highs)
    if isinstance(divisor := dim.args[1], int):
        low, high = (end if math.isinf(end) else end // divisor for end in bounds(dim.args[0]))
        return low, high
    return (min(lows[0], 0), max(highs[0], 0)) if lows[1] >= 0 else (-math.inf, math.inf)


@lru_cache(maxsize=4096)
def _is_nonnegative(dim: Dim, depth: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0 or len(terms_of(dim)) > _MAX_TERMS_SEARCHED:
        return low >= 0
    # Move one atom to a symbolic bound, in the direction that makes the whole smaller.
    for monomial, coefficient in terms_of(dim).items():
        for position, atom in enumerate(monomial):
            weight = from_terms({monomial[:position] + monomial[position + 1 :]: coefficient})
            if bounds(weight)[1] <= 0:
                limits = _symbolic_limits(atom, "min")
            else:
                limits = _symbolic_limits(atom, "max") if bounds(weight)[0] >= 0 else ()
            if any(_is_nonnegative(dim + weight * (limit - atom), depth - 1) for limit in limits):
                return True
    return False


def _symbolic_limits(atom: Atom, function: str) -> Shape:
    """Upper limits of `atom` for "min", lower ones for "max"."""
    if isinstance(atom, Call):
        return atom.args if atom.function == function else ()
    return (atom.high,) if function == "min" and isinstance(atom, Symbol) and isinstance(atom.high, Expr) else ()
