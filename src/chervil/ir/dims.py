"""Integer algebra for sizes and indices.

A `Dim` is an int or a polynomial over atoms: symbols, and calls of floordiv, min, max and broadcast. Results are
canonical, so `==` tells whether two dims are known to be equal. `a % b` is kept as `a - b * (a // b)`, which lets
an index that was split by one reshape cancel against the next. Division by zero gives zero.

Expressions are interned, so comparing and hashing them costs no more than for any object.
"""

from __future__ import annotations

import hashlib
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache, partial, reduce
from operator import attrgetter, gt
from typing import Any, Self, TypeAlias, cast

from chervil.ir.interning import InternTable, nothing

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

_MEMO_SIZE = 1 << 11
_MAX_WEIGHT, _MAX_TERMS, _MAX_DIVISOR = 256, 32, 1 << 32
_MAX_KEY_LENGTH = 160
# The search for a proof takes the number of atoms to the power of its depth.
_DEPTH, _MAX_TERMS_SEARCHED, _MAX_WEIGHT_SEARCHED = 4, 24, 48
# The symbols that the compiler makes. Their names mean nothing to a user, so a size that holds one prints as "?".
INTERNAL_NAME = re.compile(r"\$(?:\$[\w.]+|(?:size|trips|pass|room)\d+'*|passes|rows|round|threads)")


_interned = InternTable()


class Expr:
    """A sum of terms, each an integer times a product of atoms. Immutable.

    `weight` counts the atoms in it as it would be written out, with those inside calls.
    """

    __slots__ = ("__weakref__", "cached_bounds", "cached_key", "cached_samples", "symbols", "terms", "weight")
    terms: Terms
    symbols: frozenset[Symbol]
    weight: int
    cached_bounds: tuple[float, float] | None
    cached_key: str
    cached_samples: tuple[int, ...] | None

    @property
    def key(self) -> str:
        """Text that tells all sizes apart, and orders them alike in every process."""
        if not self.cached_key:
            terms = (f"{c}*{'*'.join(map(_atom_key, monomial))}" for monomial, c in self.terms.items())
            self.cached_key = _shortened("+".join(terms))
        return self.cached_key

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (to_json(self),)

    def __add__(self, other: Dim) -> Dim:
        return _combine(self, other, 1) if isinstance(other, _DIM_TYPES) else NotImplemented

    def __sub__(self, other: Dim) -> Dim:
        return _combine(self, other, -1) if isinstance(other, _DIM_TYPES) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, _DIM_TYPES) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __rsub__(self, other: Dim) -> Dim:
        return _combine(other, self, -1) if isinstance(other, _DIM_TYPES) else NotImplemented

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


_DIM_TYPES = (int, Expr)


class Atom(Expr):
    """An expression that the polynomial form does not look into."""

    __slots__ = ()

    @classmethod
    def _made(cls, key: str, weight: int) -> Self:
        atom = object.__new__(cls)
        atom.terms, atom.weight, atom.cached_bounds, atom.cached_key = {(atom,): 1}, weight, None, _shortened(key)
        atom.cached_samples = None
        return atom


class Symbol(Atom):
    """An unknown integer from `low` to `high` inclusive; None leaves that side open. The name is any text."""

    __slots__ = ("high", "low", "name")
    name: str
    low: int | None
    high: Dim | None

    def __new__(cls, name: str, low: int | None = 0, high: Dim | None = None) -> Symbol:
        symbol: Symbol | None = _interned.references.get((name, low, high), nothing)()
        if symbol is not None:
            return symbol
        symbol = cls._made(f"{name!r}[{low},{_key(high)}]", 1)
        symbol.name, symbol.low, symbol.high, symbol.symbols = name, low, high, frozenset((symbol,))
        return _interned.add((name, low, high), symbol)

    def _text(self) -> str:
        return self.name


class Call(Atom):
    """One of the `FUNCTIONS`, applied to dims on which it does not simplify."""

    __slots__ = ("args", "function")
    function: str
    args: Shape

    def __new__(cls, function: str, args: Shape) -> Call:
        call: Call | None = _interned.references.get((function, args), nothing)()
        if call is not None:
            return call
        # Divisions of divisions merge, and their divisors would outgrow 64 bits.
        is_huge = function == "floordiv" and isinstance(args[1], int) and args[1] > _MAX_DIVISOR
        weight = sum(map(weight_of, args), _MAX_WEIGHT if is_huge else 1)
        call = cls._made(f"{function}({','.join(map(_key, args))})", weight)
        call.function, call.args, call.symbols = function, args, symbols_of(*args)
        return _interned.add((function, args), call)

    def _text(self) -> str:
        if self.function == "floordiv":
            return "//".join(str(a) if isinstance(a, int | Symbol) else f"({a})" for a in self.args)
        return f"{self.function}({', '.join(map(str, self.args))})"


def symbols_of(*dims: Dim) -> frozenset[Symbol]:
    found: frozenset[Symbol] = frozenset()
    if parts := [dim.symbols for dim in dims if isinstance(dim, Expr)]:
        return parts[0] if len(parts) == 1 else found.union(*parts)
    return found


def weight_of(dim: Dim) -> int:
    return dim.weight if isinstance(dim, Expr) else 0


def is_short(dim: Dim) -> bool:
    """Whether it may be built on. Whatever makes sizes of sizes must stop where they are not."""
    return not isinstance(dim, Expr) or (dim.weight <= _MAX_WEIGHT and len(dim.terms) <= _MAX_TERMS)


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


def dot(left: Iterable[Dim], right: Iterable[Dim]) -> Dim:
    """The sum of the products of pairs."""
    terms: Terms = {}
    for a, b in zip(left, right):
        _accumulate(terms, a, b)
    return from_terms(terms)


def from_terms(terms: Terms) -> Dim:
    if 0 in terms.values():
        terms = {monomial: c for monomial, c in terms.items() if c}
    if len(terms) < 2:
        monomial, coefficient = next(iter(terms.items()), ((), 0))
        if not monomial:
            return coefficient
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    expr: Expr | None = _interned.references.get(identity := frozenset(terms.items()), nothing)()
    if expr is not None:
        return expr
    expr, atoms = object.__new__(Expr), [atom for monomial in terms for atom in monomial]
    expr.terms = {monomial: terms[monomial] for monomial in sorted(terms, key=_monomial_order)}
    expr.symbols, expr.weight = frozenset().union(*map(_atom_symbols, atoms)), sum(map(_atom_weight, atoms))
    expr.cached_bounds, expr.cached_key, expr.cached_samples = None, "", None
    return _interned.add(identity, expr)


@lru_cache(maxsize=_MEMO_SIZE)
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


@lru_cache(maxsize=_MEMO_SIZE, typed=True)
def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims, at_most)


@lru_cache(maxsize=_MEMO_SIZE, typed=True)
def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims, lambda a, b: at_most(b, a))


def broadcast(*dims: Dim) -> Dim:
    """The size of an axis where `dims` meet. The caller checks that each is 1 or the result."""
    if len(distinct := set(dims) - {1}) < 2:
        return next(iter(distinct), 1)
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


def substitute(dim: Dim, values: Mapping[Symbol, Dim], done: dict[Dim, Dim] | None = None) -> Dim:
    if isinstance(dim, int) or values.keys().isdisjoint(dim.symbols):
        return dim
    if isinstance(dim, Symbol):
        return values[dim]
    done = {} if done is None else done
    if isinstance(dim, Call):
        if dim not in done:
            done[dim] = FUNCTIONS[dim.function](*[substitute(arg, values, done) for arg in dim.args])
        return done[dim]
    terms: Terms = {}
    for monomial, coefficient in dim.terms.items():
        factor: Dim = 1
        for atom in monomial:
            new = values.get(atom, atom) if type(atom) is Symbol else substitute(atom, values, done)
            factor = new if factor == 1 else factor * new
        _accumulate(terms, factor, coefficient)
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
            value = _ON_INTS[dim.function](*[evaluate(x, values, memo, fixed) for x in dim.args])
        else:  # in plain loops, since a GPU's host evaluates many at each step of a decoder
            value = 0
            for atoms, term in dim.terms.items():
                for atom in atoms:
                    term *= evaluate(atom, values, memo, fixed)
                value += term
        if memo is not None and dim.symbols <= fixed:
            memo[dim] = value
    return value


def stride_of(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows with each step of `symbol`, or None when that is not the same for every step."""
    if isinstance(dim, int) or symbol not in dim.symbols:
        return 0
    stride: Terms = {}
    for monomial, coefficient in dim.terms.items():
        for position, atom in enumerate(monomial):
            if symbol in atom.symbols:
                others = monomial[:position] + monomial[position + 1 :]
                if atom is not symbol or symbol in symbols_of(*others):
                    return None
                stride[others] = coefficient
    return from_terms(stride)


def bounds(dim: Dim) -> tuple[float, float]:
    """The least and the greatest value that `dim` can have, or wider. Finite ends are ints."""
    if isinstance(dim, int):
        return dim, dim
    if dim.cached_bounds is None:
        dim.cached_bounds = _find_bounds(dim)
    return dim.cached_bounds


def at_most(a: Dim, b: Dim, through_division: bool = True) -> bool:
    """Whether a <= b is proven. False means unknown."""
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if a_high <= b_low or a_low > b_high or any(map(gt, _samples(a), _samples(b))):
        return a_high <= b_low
    gap = b - a
    return _is_nonnegative(gap, _DEPTH if weight_of(gap) <= _MAX_WEIGHT_SEARCHED else 2, through_division)


def clear_memos() -> None:
    """For the end of a compilation. They hold some 40,000 objects, which every full garbage collection would walk."""
    for memoized in (floordiv, minimum, maximum, _monomial_order, _combine, _multiply, _is_nonnegative):
        memoized.cache_clear()
    _interned.sweep()


def to_json(dim: Dim, part: Callable[[Dim], Any] | None = None) -> Any:
    """`part` writes the dims inside it, if they are not to be nested."""
    part = part or to_json
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return ["symbol", dim.name, dim.low, None if dim.high is None else part(dim.high)]
    if isinstance(dim, Call):
        return [dim.function, *map(part, dim.args)]
    return ["sum", *([c, *map(part, monomial)] for monomial, c in dim.terms.items())]


def from_json(data: Any, part: Callable[[Any], Dim] | None = None) -> Dim:
    if isinstance(data, int):
        return data
    part, (kind, *rest) = part or from_json, data
    if kind == "symbol":
        return Symbol(rest[0], rest[1], None if rest[2] is None else part(rest[2]))
    if kind == "sum":
        return from_terms({cast(Monomial, tuple(sorted(map(part, xs), key=_key))): c for c, *xs in rest})
    return Call(kind, tuple(map(part, rest)))  # it was simplified before it was written


_atom_key, _atom_symbols, _atom_weight = attrgetter("cached_key"), attrgetter("symbols"), attrgetter("weight")


def _shortened(key: str) -> str:
    return key if len(key) <= _MAX_KEY_LENGTH else "#" + hashlib.blake2s(key.encode()).hexdigest()


def _key(dim: Dim | None) -> str:
    return dim.key if isinstance(dim, Expr) else str(dim)


def _is_call(dim: Dim, function: str) -> bool:
    return isinstance(dim, Call) and dim.function == function


def _is_capped(dim: Dim, size: Dim) -> bool:
    if not (isinstance(dim, Call) and dim.function == "min" and size in dim.args):
        return False
    return all(arg == size or bounds(arg)[0] > 1 for arg in dim.args)


@lru_cache(maxsize=_MEMO_SIZE)
def _monomial_order(monomial: Monomial) -> tuple[Any, ...]:
    return -len(monomial), *map(_atom_key, monomial)


def _accumulate(terms: Terms, a: Dim, b: Dim) -> None:
    """Adds a * b."""
    if isinstance(a, int):
        a, b = b, a
    if not isinstance(b, int):
        a, b = _multiply(a, b), 1
    if isinstance(a, int):
        terms[()] = terms.get((), 0) + a * b
    else:
        for monomial, coefficient in a.terms.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient * b


@lru_cache(maxsize=_MEMO_SIZE)
def _combine(a: Dim, b: Dim, sign: int) -> Dim:
    if b == 0:
        return a
    terms = dict(terms_of(a))
    _accumulate(terms, b, sign)
    return from_terms(terms)


@lru_cache(maxsize=_MEMO_SIZE)
def _multiply(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int):
        return a if b == 1 else from_terms({monomial: c * b for monomial, c in a.terms.items()})
    terms: Terms = {}
    for left, x in a.terms.items():
        for right, y in b.terms.items():
            monomial = tuple(sorted(left + right, key=_atom_key)) if left and right else left + right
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
    # A stronger proof would simplify further, and change the types that are inferred for a stored graph.
    proven = partial(at_most, through_division=False)
    if a == 0 or (proven(0, a) and proven(a + 1, b)):
        return 0
    if len(terms_of(b)) == 1 and proven(0, b):
        ((factors, divisor),) = terms_of(b).items()
        # (g*x + y) // (g*n) is x // n while 0 <= y < g.
        for monomial, coefficient in terms_of(a).items():
            shared = tuple(dict.fromkeys(atom for atom in factors if atom in monomial))
            common = from_terms({shared: math.gcd(coefficient, divisor)})
            if common != 1 and common != b:
                x, y = _long_division(a, common)
                if x != 0 and proven(0, common) and (y == 0 or (proven(0, y) and proven(y + 1, common))):
                    return floordiv(x, floordiv(b, common))
        offset = terms_of(a).get((), 0)
        inner = a - offset
        if isinstance(inner, Call) and inner.function == "floordiv":
            numerator, denominator = inner.args
            if proven(1 if offset else 0, denominator):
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
        low = high = cast(float, 0)
        for monomial, c in dim.terms.items():
            least, most = reduce(_times, map(bounds, monomial)) if monomial else (1, 1)
            low, high = (low + c * least, high + c * most) if c > 0 else (low + c * most, high + c * least)
        return low, high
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


@lru_cache(maxsize=_MEMO_SIZE)
def _is_nonnegative(dim: Dim, depth: int, through_division: bool) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0 or len(terms_of(dim)) > _MAX_TERMS_SEARCHED:
        return low >= 0
    if min(_samples(dim), default=0) < 0:
        return False
    # Move one atom to a symbolic bound, in the direction that makes the whole smaller.
    for monomial, coefficient in terms_of(dim).items():
        for position, atom in enumerate(monomial):
            upper, lower = _symbolic_limits(atom, "min"), _symbolic_limits(atom, "max")
            if upper or lower:
                factor = from_terms({monomial[:position] + monomial[position + 1 :]: coefficient})
                least, most = bounds(factor)
                for limit in upper if most <= 0 else lower if least >= 0 else ():
                    if _is_nonnegative(dot((dim, factor, factor), (1, limit, -atom)), depth - 1, through_division):
                        return True
    # k * (a // k) is from a - k + 1 to a, which bounds a remainder. The outermost division goes first.
    divisions = [(x[0], c) for x, c in terms_of(dim).items() if len(x) == 1 and _is_call(x[0], "floordiv")]
    if divisions and through_division:
        atom, c = max(divisions, key=lambda term: term[0].weight)
        a, k = cast(Call, atom).args
        if isinstance(k, int):
            return _is_nonnegative(dot((dim, atom, a - (k - 1) * (c > 0), k - 1), (k, -c * k, c, 1)), depth - 1, True)
    return False


def _samples(dim: Dim) -> tuple[int, ...]:
    """Its values at a few points within the symbols' bounds, which refute most false claims without a search."""
    if isinstance(dim, int):
        return dim, dim, dim
    if dim.cached_samples is None:
        if isinstance(dim, Symbol):
            low, mixed = -3 if dim.low is None else dim.low, zlib.crc32(dim.cached_key.encode())
            highs = (low + 1000 + mixed % 1000,) * 3 if dim.high is None else _samples(dim.high)
            chosen = tuple(map(min, highs, (low + (dim.high is None), math.inf, low + mixed % 97)))
            dim.cached_samples = cast(tuple[int, ...], chosen) if min(highs, default=low) >= low else ()
        elif isinstance(dim, Call):
            dim.cached_samples = tuple(map(_ON_INTS[dim.function], *map(_samples, dim.args)))
        else:
            terms = (map(math.prod, zip((c, c, c), *map(_samples, atoms))) for atoms, c in dim.terms.items())
            dim.cached_samples = tuple(map(sum, zip(*terms)))
    return dim.cached_samples


def _symbolic_limits(atom: Atom, function: str) -> Shape:
    """Upper limits of `atom` for "min", lower ones for "max"."""
    if isinstance(atom, Call):
        return atom.args if atom.function == function else ()
    return (atom.high,) if function == "min" and isinstance(atom, Symbol) and isinstance(atom.high, Expr) else ()
