"""Constant and copy propagation."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from chervil.formats.cuda.writer import TAGGED, Tag
from chervil.ir import dtypes, ops, simt
from chervil.ir.dtypes import FLOAT32, FLOAT64
from chervil.ir.simt import Body, Choose, Compute, Fail, Local, Meet, Number, Operand, Statement, Touch, While

# On float32 operands, float64 has digits enough that rounding its result again changes nothing.
_ROUND_ALIKE = ("add", "sub", "mul", "div", "sqrt", "neg", "abs", "floor", "ceil", "round", "where", "cast")


def propagated(body: Body) -> Body:
    return _Propagator().body(body)


def _with_float32_bound(test: Compute) -> tuple[Operand, ...]:
    """The operands of a test such as `x < 1e-3`, with a bound that every float32 `x` passes or fails alike."""
    operands = list(test.operands)
    for side, bound in enumerate(operands):
        if test.function != "eq" and isinstance(bound, Number) and 1e-37 < abs(bound.value) < 1e38:
            near, direction = np.float32(bound.value), 1 if (test.function == "lt") == bool(side) else -1
            if (float(near) - bound.value) * direction < 0:
                near = np.nextafter(near, np.float32(direction * math.inf))
            operands[side] = Number(float(near), bound.dtype)
    return tuple(operands)


class _Propagator:
    def __init__(self) -> None:
        self._versions = Counter[Local]()
        # How each variable was last computed, and the versions of it and of its operands at that time.
        self._origins: dict[Local, tuple[Compute, list[tuple[Local, int]]]] = {}

    def body(self, body: Body) -> Body:
        return tuple(new for statement in body for new in self._statement(statement))

    def _statement(self, x: Statement) -> Iterator[Statement]:
        if isinstance(x, Fail):
            yield x
        elif isinstance(x, Choose):
            if isinstance(condition := self._known(x.condition), Number):
                yield from self.body(x.then if condition.value else x.otherwise)
            else:
                yield Choose(condition, self._scoped(x.then), self._scoped(x.otherwise))
        elif isinstance(x, While):
            self._versions.update(simt.assigned([x]))
            head, condition = self.body(x.head), self._known(x.condition)
            is_skipped = isinstance(condition, Number) and not condition.value
            yield from head if is_skipped else [While(head, condition, self._scoped(x.body), x.place)]
        else:
            yield self._simple(x, tuple(map(self._known, x.operands)))

    def _scoped(self, body: Body) -> Body:
        result = self.body(body)
        self._versions.update(simt.assigned(result))
        return result

    def _simple(self, x: simt.Simple, operands: tuple[Operand, ...]) -> Statement:
        if isinstance(x, Compute):
            x = self._folded(Compute(x.result, x.function, operands))
            read = [(y, self._versions[y]) for y in x.operands if isinstance(y, Local)]
            self._origins[x.result] = x, [*read, (x.result, self._versions[x.result] + 1)]
        elif isinstance(x, Meet):
            x = Meet(x.result, x.function, operands, x.place)
        elif x.space == TAGGED and isinstance(tag := operands[-1], Tag) and tag.value >= 0:
            x = Touch(x.result, x.function, operands[:-1], int(tag.value), x.place)
        else:
            x = Touch(x.result, x.function, operands, x.space, x.place)
        if x.result:
            self._versions[x.result] += 1
        return x

    def _origin(self, x: Operand) -> Compute | None:
        origin, versions = self._origins.get(x, (None, [])) if isinstance(x, Local) else (None, [])
        return origin if all(self._versions[y] == version for y, version in versions) else None

    def _known(self, x: Operand) -> Operand:
        origin = self._origin(x)
        is_copy = origin and origin.function == "cast" and origin.operands[0].dtype == x.dtype
        return origin.operands[0] if origin and is_copy else x

    def _folded(self, x: Compute) -> Compute:
        same = self._same_as(x.function, x.operands, x.result.dtype)
        if same is not None:
            return Compute(x.result, "cast", (same,))
        if x.function in ops.COMPARISONS and (narrow := self._narrowed(_with_float32_bound(x))):
            return Compute(x.result, x.function, narrow)
        origin = self._origin(x.operands[0]) if x.function == "cast" and x.result.dtype == FLOAT32 else None
        if origin and origin.result.dtype == FLOAT64 and origin.function in _ROUND_ALIKE:
            narrow = self._narrowed(origin.operands)
            return Compute(x.result, origin.function, narrow) if narrow else x
        return x

    def _same_as(self, function: str, operands: tuple[Operand, ...], dtype: dtypes.DType) -> Operand | None:
        first, last = operands[0], operands[-1]
        if function in ("cast", "bitcast") and first.dtype == dtype:
            return first
        if len(numbers := [x for x in operands if isinstance(x, Number)]) == len(operands):
            return simt.fold(function, numbers, dtype)
        if function == "where" and isinstance(first, Number):
            return operands[1] if first.value else last
        if len(numbers) == 1 and len(operands) == 2 and not dtypes.is_float(first.dtype):
            neutral = {"add": 0, "or": 0, "mul": 1} | ({"and": 1} if dtype == dtypes.BOOL else {})
            if numbers[0].value == neutral.get(function):
                return last if isinstance(first, Number) else first
        return None

    def _narrowed(self, operands: tuple[Operand, ...]) -> tuple[Operand, ...] | None:
        """float64 operands as the float32 ones that they equal. `x * 0.5` then needs no float64, which WebGPU lacks."""
        narrow: list[Operand] = []
        for x in operands:
            origin = self._origin(x)
            if x.dtype == dtypes.BOOL:
                narrow.append(x)
            elif x.dtype != FLOAT64:
                return None
            elif origin and origin.function == "cast" and origin.operands[0].dtype == FLOAT32:
                narrow.append(origin.operands[0])
            elif isinstance(x, Number) and (rounded := simt.fold("cast", [x], FLOAT32)):
                if rounded.value != x.value and not math.isnan(x.value):
                    return None
                narrow.append(rounded)
            else:
                return None
        return tuple(narrow) if FLOAT64 in (x.dtype for x in operands) else None
