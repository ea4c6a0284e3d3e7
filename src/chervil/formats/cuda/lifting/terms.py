"""A thread's values as pure functions of its position."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from chervil.formats.cuda.lifting.ranges import IndexRanges, NotLifted, axes_of, quotients
from chervil.frozen import frozen
from chervil.ir import dims, dtypes, simt
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, DType
from chervil.ir.simt import Number


@frozen(eq=False)
class Term:
    """An elementwise function or a "cast" of its operands, or one of these, by what `detail` is:

    - "number": a float or a bool. "index": a dim, which is the value once it has wrapped to the type.
    - "holds": a dim, and true where that is not negative.
    - "read": the position of a tensor, for the operands (index, whether the thread reads).
    - "sum": an axis. "carried": what a variable holds from a loop's last step.
    """

    function: str
    operands: tuple[Term, ...]
    dtype: DType
    detail: Any
    carried: frozenset[Term]  # those that it depends on, apart from itself

    def uses(self, carried: Term) -> bool:
        return self is carried or carried in self.carried


class Terms:
    """Equal terms are one object."""

    def __init__(self, ranges: IndexRanges) -> None:
        self.ranges = ranges
        self.is_guessing = False  # then no integer wraps; a later pass must confirm what this one finds
        self._made: dict[Hashable, Term] = {}
        self.true, self.false = self.number(1, BOOL), self.number(0, BOOL)

    def make(self, function: str, operands: tuple[Term, ...], dtype: DType, detail: Any = None) -> Term:
        key = function, operands, dtype, repr(detail) if isinstance(detail, float) else detail
        if key not in self._made:
            carried = frozenset(y for x in operands for y in (x.carried if x.function != "carried" else [x]))
            self._made[key] = Term(function, operands, dtype, detail, carried)
        return self._made[key]

    def number(self, value: Any, dtype: DType) -> Term:
        if dtypes.is_integer(dtype):
            return self.make("index", (), dtype, value)
        return self.make("number", (), dtype, bool(value) if dtype == BOOL else float(value))

    def exact(self, x: Term) -> Dim | None:
        """Its dim, if that cannot have wrapped."""
        if x.function != "index":
            return None
        low, high = int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)
        if isinstance(x.detail, int):
            return (x.detail - low) % (high - low + 1) + low
        # No size comes near 2^63, and a plan could not check that.
        is_small = x.dtype.itemsize == 8 and not dims.symbols_of(x.detail) <= set(axes_of(x.detail))
        fits = self.is_guessing or (
            ((is_small and low < 0) or self.ranges.at_most(low, x.detail))
            and (is_small or self.ranges.at_most(x.detail, high))
        )
        return x.detail if fits else None

    def holds(self, slack: Dim) -> Term:
        for call in quotients(slack):  # a // b <= c is a < (c + 1) * b
            a, b = call.args
            if axes_of(call) and not axes_of(slack + call, b):
                return self.holds((slack + call + 1) * b - 1 - a)
        if dims.at_most(0, slack) or dims.at_most(slack, -1):
            return self.number(dims.at_most(0, slack), BOOL)
        return self.make("holds", (), BOOL, slack)

    def all(self, *conditions: Term) -> Term:
        return reduce(lambda a, b: self.compute("and", (a, b), BOOL), conditions, self.true)

    def negated(self, x: Term) -> Term:
        match x.function:
            case "number":
                return self.number(not x.detail, BOOL)
            case "holds":
                return self.holds(-1 - x.detail)
            case "not":
                return x.operands[0]
            case "and" | "or":
                return self._logic("or" if x.function == "and" else "and", *map(self.negated, x.operands))
        return self.make("not", (x,), BOOL)

    def where(self, condition: Term, a: Term, b: Term) -> Term:
        if a is b or condition.function == "number":
            return a if condition.detail or a is b else b
        if a.dtype == BOOL and "number" in (a.function, b.function):
            condition, known, other = (condition, a, b) if a.function == "number" else (self.negated(condition), b, a)
            return self._logic("or", condition, other) if known.detail else self.all(self.negated(condition), other)
        return self.make("where", (condition, a, b), a.dtype)

    def compute(self, function: str, operands: tuple[Term, ...], dtype: DType) -> Term:
        first = operands[0]
        if function == "cast" and first.dtype == dtype:
            return first
        if all(x.function in ("number", "index") and isinstance(x.detail, int | float) for x in operands):
            numbers = [Number(x.detail if x.function == "number" else self.exact(x), x.dtype) for x in operands]  # type: ignore[arg-type]
            if folded := simt.fold(function, numbers, dtype):
                return self.number(folded.value, dtype)
        if function == "bitcast":
            raise NotLifted("it reads the bits of a float")
        if function == "fma":
            return self.compute("add", (self.compute("mul", operands[:2], dtype), operands[2]), dtype)
        if function == "where":
            return self.where(*operands)
        if first.dtype == BOOL and function in ("not", "and", "or"):
            return self.negated(first) if function == "not" else self._logic(function, *operands)
        found = self._of_indices(function, operands, dtype) if all(x.function == "index" for x in operands) else None
        return found or self.make(function, operands, dtype)

    def _logic(self, function: str, a: Term, b: Term) -> Term:
        neutral = self.true if function == "and" else self.false
        if "number" in (a.function, b.function) or a is b:
            return b if a is neutral else a if b is neutral or a is b else self.negated(neutral)
        return self.make(function, (a, b), BOOL)

    def _of_indices(self, function: str, operands: tuple[Term, ...], dtype: DType) -> Term | None:
        a, b = operands[0].detail, operands[-1].detail
        narrows = function == "cast" and dtypes.is_integer(dtype) and dtype.itemsize <= operands[0].dtype.itemsize
        if function in ("add", "sub", "mul", "neg") or narrows:  # these commute with wrapping
            return self.number({"add": a + b, "sub": a - b, "mul": a * b, "neg": -a, "cast": a}[function], dtype)
        if function in ("shl", "shr", "and") and isinstance(b := self.exact(operands[1]), int):
            if function != "and" and 0 <= b < 8 * dtype.itemsize - 1:
                return self._of_indices(
                    "mul" if function == "shl" else "div", (operands[0], self.number(2**b, dtype)), dtype
                )
            if function == "and" and b > 0 and b & (b + 1) == 0:
                return self.number(a % (b + 1), dtype)
        if (a := self.exact(operands[0])) is None or (b := self.exact(operands[-1])) is None:
            return None
        match function:
            case "cast" if dtypes.is_integer(dtype):
                return self.number(a, dtype)
            case "cast" if dtype == BOOL:
                return self.negated(self.all(self.holds(a), self.holds(-a)))
            case "lt" | "le":
                return self.holds(b - a - (function == "lt"))
            case "eq":
                return self.all(self.holds(a - b), self.holds(b - a))
            case "min" | "max":
                return self.number(dims.FUNCTIONS[function](a, b), dtype)
            case "div" | "rem" if not axes_of(b) and self.ranges.at_most(0, a) and self.ranges.at_most(1, b):
                return self.number(a // b if function == "div" else a % b, dtype)
        return None

    def divided(self, offset: Term, size: int) -> Term:
        """An offset in bytes as an index."""
        if size == 1 or self.is_guessing:
            return offset
        if offset.function == "index" and offset.detail % size == 0:
            return self.number(offset.detail // size, offset.dtype)
        if offset.function in ("add", "mul", "where"):
            kept = len(offset.operands) - (1 if offset.function == "mul" else 2)
            operands = (*offset.operands[:kept], *(self.divided(x, size) for x in offset.operands[kept:]))
            return self.compute(offset.function, operands, offset.dtype)
        raise NotLifted("a pointer may be misaligned")


def conjuncts(x: Term) -> Iterator[Term]:
    if x.function == "and":
        for operand in x.operands:
            yield from conjuncts(operand)
    elif x.function != "number" or not x.detail:
        yield x
