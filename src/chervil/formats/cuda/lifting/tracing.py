"""Runs a program on symbols, to learn what each thread stores, and where.

Threads that have no barrier may run in any order, so each sees the tensors as they were, and its own stores.
"""

from collections.abc import Sequence
from itertools import combinations, count

import numpy as np

from chervil.formats.cuda.lifting.ranges import NotLifted, axes_of
from chervil.formats.cuda.lifting.terms import Term, Terms
from chervil.frozen import frozen
from chervil.ir import dims, dtypes, simt
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import BOOL, DType
from chervil.ir.graph import TensorType
from chervil.ir.launch import RunKernel
from chervil.ir.simt import Body, Choose, Compute, Fail, Local, Number, Operand, Touch, While

_MAX_UNROLLED = 64
_MAX_STATEMENTS = 20_000
# A variable, or a private space and an offset. None is a value that no term describes.
State = dict[Local | tuple[int, int], Term | None]


@frozen(eq=False)
class TracedAccess:
    operand: int
    index: Term
    value: Term | None  # of a store
    guard: Term
    loops: tuple[Dim, ...]


class Tracer:
    def __init__(self, op: RunKernel, operands: Sequence[TensorType], terms: Terms) -> None:
        self._op, self._operands, self._terms = op, operands, terms
        self.accesses: list[TracedAccess] = []
        thread, block = ([terms.ranges.axis(size) for size in shape] for shape in (op.block, op.grid))
        self.positions = [*thread, *block]
        names = (*simt.THREAD, *simt.BLOCK, *simt.BLOCK_SHAPE, *simt.GRID_SHAPE)
        self._state: State = {
            x: terms.number(n, x.dtype) for x, n in zip(names, (*self.positions, *op.block, *op.grid))
        }
        for x, argument in zip(op.program.parameters, op.arguments):
            dtype, value = x.variable.dtype, argument
            if x.space is not None:
                value = operands[op.operand_of[x.space]].nbytes
            if not dtypes.is_integer(dtype):
                self._state[x.variable] = terms.number(np.array(value, f"i{dtype.itemsize}").view(dtype), dtype)
            else:
                self._state[x.variable] = terms.number(value, dtype)
        self._guard, self._loops = terms.true, tuple[Dim, ...]()
        self._counter = count()
        self._run(op.program.body)

    def _get(self, x: Operand | tuple[int, int]) -> Term:
        if isinstance(x, Number):
            return self._terms.number(x.value, x.dtype)
        if (term := self._state.get(x)) is None:
            raise NotLifted("a loop passes on a value that is neither a counter nor a sum")
        return term

    def _run(self, body: Body) -> None:
        for x in body:
            if next(self._counter) > _MAX_STATEMENTS:
                raise NotLifted("it is too long")
            match x:
                case Compute(result, function, operands):
                    self._state[result] = self._terms.compute(function, tuple(map(self._get, operands)), result.dtype)
                case Touch(function="load" | "store"):
                    self._touch(x)
                case Choose():
                    self._choose(x)
                case While():
                    self._loop(x)
                case _:
                    raise NotLifted("it may stop at an assertion" if isinstance(x, Fail) else "it has an atomic")

    def _choose(self, x: Choose) -> None:
        terms, condition, guard, before = self._terms, self._get(x.condition), self._guard, self._state
        if condition.function == "number":
            self._run(x.then if condition.detail else x.otherwise)
            return
        states = []
        for holds, body in ((condition, x.then), (terms.negated(condition), x.otherwise)):
            self._state, self._guard = dict(before), terms.all(guard, holds)
            self._run(body)
            states.append(self._state)
        self._state, self._guard = states[0] | states[1], guard
        for key in states[0].keys() & states[1].keys():
            a, b = states[0][key], states[1][key]
            self._state[key] = terms.where(condition, a, b) if a and b and a.dtype == b.dtype else None

    def _touch(self, x: Touch) -> None:
        terms, (offset, *values) = self._terms, map(self._get, x.operands)
        if (operand := self._op.operand_of.get(x.space)) is None:
            self._touch_private(x, terms.exact(offset), values)
            return
        held = self._operands[operand].dtype
        if held != x.dtype and not (held.itemsize == x.dtype.itemsize and {held.kind, x.dtype.kind} <= {*"iu"}):
            raise NotLifted(f"it uses a tensor of {dtypes.name_of(held)} as {dtypes.name_of(x.dtype)}")
        index = terms.divided(offset, held.itemsize)
        if x.result:
            self._state[x.result] = terms.compute("cast", (self._read(operand, index, held),), x.dtype)
        stored = terms.compute("cast", (values[0],), held) if values else None
        self.accesses.append(TracedAccess(operand, index, stored, self._guard, self._loops))

    def _touch_private(self, x: Touch, offset: Dim | None, values: Sequence[Term]) -> None:
        space = self._op.program.spaces[x.space]
        if space.kind == "shared":
            raise NotLifted("it uses shared memory")
        types = {y.dtype for y in simt.walk(self._op.program.body) if isinstance(y, Touch) and y.space == x.space}
        is_plain = len(types) == 1 and isinstance(offset, int) and offset in range(0, space.nbytes, x.dtype.itemsize)
        if not isinstance(offset, int) or not is_plain or (values and self._loops):
            raise NotLifted(f"its array '{space.name}' is indexed by a variable")
        self._state[x.result or (x.space, offset)] = values[0] if values else self._get((x.space, offset))

    def _read(self, operand: int, index: Term, dtype: DType) -> Term:
        terms = self._terms
        result = terms.make("read", (index, self._guard), dtype, operand)
        for earlier in self.accesses:
            if earlier.operand == operand and earlier.value:
                if earlier.loops != self._loops[: len(earlier.loops)]:
                    raise NotLifted("it reads what an earlier loop stored")
                same = terms.true if index is earlier.index else terms.compute("eq", (index, earlier.index), BOOL)
                is_done = terms.true if earlier.guard is self._guard else earlier.guard
                result = terms.where(terms.all(is_done, same), earlier.value, result)
        return result

    # Loops

    def _loop(self, x: While) -> None:
        """Vectorised, if it carries only induction variables and sums. Else unrolled, if it is short and uniform."""
        saved = dict(self._state), len(self.accesses), self._guard, self._loops, self._terms.is_guessing
        try:
            self._vectorize(x)
        except NotLifted:
            self._state, known, self._guard, self._loops, self._terms.is_guessing = saved
            del self.accesses[known:]
            for _ in range(_MAX_UNROLLED + 1):
                self._run(x.head)
                if (condition := self._get(x.condition)) is self._terms.false:
                    return
                if condition is not self._terms.true:
                    break
                self._run(x.body)
            raise

    def _vectorize(self, x: While) -> None:
        terms, ranges, before = self._terms, self._terms.ranges, self._state
        if any(isinstance(y, Touch) and y.result is None for y in simt.walk(x.head)):
            raise NotLifted("a loop stores before its test")
        changed = {y: before.get(y) for y in simt.assigned([x])}
        was_guessing, terms.is_guessing = terms.is_guessing, True
        steps, sums = self._changes(x, changed)

        def state_at(step: Dim) -> State:
            counters = {y: terms.number(self._dim(before[y]) + step * size, y.dtype) for y, size in steps.items()}
            return before | dict.fromkeys(changed) | counters | sums

        def test_at(step: Dim) -> Term:
            self._state, known = state_at(step), len(self.accesses)
            self._run(x.head)
            if len(self.accesses) > known or self._get(x.condition).function not in ("holds", "number"):
                raise NotLifted("the end of a loop is not a bound on its counter")
            return self._get(x.condition)

        slack = self._slack(test_at(unbounded := ranges.axis(None)))
        assert isinstance(unbounded, Symbol)
        decrement = dims.stride_of(-slack, unbounded)
        max_slack = ranges.extreme(dims.substitute(slack, {unbounded: 0}), high=True)
        is_decreasing = decrement is not None and not axes_of(decrement) and ranges.at_most(1, decrement)
        if decrement is None or max_slack is None or not (is_decreasing and ranges.at_most(0, max_slack)):
            raise NotLifted("the end of a loop is not a bound on its counter")
        terms.is_guessing, trips = was_guessing, max_slack // decrement + 1
        if test_at(last := ranges.axis(trips + 1)) is not terms.holds(dims.substitute(slack, {unbounded: last})):
            raise NotLifted("a loop's counter may wrap")
        going = test_at(step := ranges.axis(trips))
        known, outside = len(self.accesses), (self._guard, self._loops)
        self._guard, self._loops = terms.all(self._guard, going), (*self._loops, step)
        self._run(x.body)
        self._guard, self._loops = outside
        after, self._state = self._state, before | dict.fromkeys(changed)
        if any(after[y] is not state_at(step + 1)[y] for y in steps):
            raise NotLifted("a loop's counter may wrap")
        addends = {y: self._addend(after[y], carried) for y, carried in sums.items()}
        used = [*addends.values(), *(z for y in self.accesses[known:] for z in (y.index, y.value, y.guard) if z)]
        if any(y.uses(carried) for y in used for carried in sums.values()):
            raise NotLifted("a loop uses a sum before it is complete")
        self._expect_independent(self.accesses[known:], step)
        if axes_of(slack) == [unbounded]:  # all threads take the same steps, so the counters' last values are known
            test_at(trips)
            self._state = before | dict.fromkeys(changed) | {y: self._state[y] for y in steps}
        for y, addend in addends.items():
            total = terms.where(going, addend, terms.number(0, y.dtype))
            total = terms.make("sum", (total,), y.dtype, step) if step != 0 else total
            self._state[y] = terms.compute("add", (changed[y] or total, total), y.dtype)

    def _changes(self, x: While, changed: dict[Local, Term | None]) -> tuple[dict[Local, Dim], dict[Local, Term]]:
        """The step of each counter, and a stand-in for each sum, from one pass with unknown values."""
        terms, before, known = self._terms, self._state, len(self.accesses)
        unknown: dict[Local, Term] = {}
        for y, start in changed.items():
            if start and start.function == "index":
                unknown[y] = terms.number(terms.ranges.axis(None), y.dtype)
            elif start:
                unknown[y] = terms.make("carried", (), y.dtype, next(self._counter))
        self._state, loops = before | dict.fromkeys(changed) | unknown, self._loops
        self._loops = (*loops, terms.ranges.axis(None))
        self._run(x.head + x.body)
        after, self._state, self._loops = self._state, before, loops
        del self.accesses[known:]
        stand_ins = dims.symbols_of(*(y.detail for y in unknown.values() if y.function == "index"))
        steps, sums = {}, {}
        for y, old in unknown.items():
            new = after[y]
            are_indices = new and new.function == old.function == "index"
            if new and are_indices and not dims.symbols_of(new.detail - old.detail) & stand_ins:
                steps[y] = new.detail - old.detail
            elif new and y.dtype != BOOL and (old.function == "index" or new.uses(old)) and _is_read_first(y, x):
                sums[y] = terms.make("carried", (), y.dtype, next(self._counter))
        return steps, sums

    def _addend(self, total: Term | None, carried: Term) -> Term:
        """What a step adds to a sum."""
        terms = self._terms
        if total is carried:
            return terms.number(0, carried.dtype)
        if total and total.function == "where":
            return terms.where(total.operands[0], *(self._addend(x, carried) for x in total.operands[1:]))
        if total and total.function in ("add", "sub"):
            a, b = total.operands
            if total.function == "sub":
                b = terms.compute("neg", (b,), b.dtype)
            a, b = (a, b) if a.uses(carried) else (b, a)
            return b if a is carried else terms.compute("add", (self._addend(a, carried), b), b.dtype)
        raise NotLifted("a loop passes on a value that is neither a counter nor a sum")

    def _expect_independent(self, accesses: Sequence[TracedAccess], step: Dim) -> None:
        """No step may touch what another stores. That one store's steps differ is seen when it is placed."""
        for a, b in combinations(accesses if isinstance(step, Symbol) else (), 2):
            if a.operand != b.operand or not (a.value or b.value):
                continue
            if a.index is b.index and a.guard is b.guard and a.loops == b.loops:
                continue
            first, second = self._dim(a.index), self._dim(b.index)
            assert isinstance(step, Symbol)
            stride, gap = dims.stride_of(first, step), first - second
            is_apart = isinstance(gap, int) and stride is not None and self._terms.ranges.at_most(abs(gap) + 1, stride)
            if not is_apart or a.loops[-1] != step or b.loops[-1] != step:
                raise NotLifted("one step of a loop may touch what another stores")

    def _slack(self, condition: Term) -> Dim:
        slack: Dim = condition.detail if condition.function == "holds" else condition.detail - 1
        return slack

    def _dim(self, x: Term | None) -> Dim:
        if x is None or x.function != "index":
            raise NotLifted("it stores at an index that is not affine")
        index: Dim = x.detail
        return index


def _is_read_first(variable: Local, loop: While) -> bool:
    uses = (y for y in simt.walk([loop]) if variable in simt.reads(y) or getattr(y, "result", None) == variable)
    return variable in simt.reads(next(uses))
