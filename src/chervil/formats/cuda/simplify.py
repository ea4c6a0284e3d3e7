"""Turns the writer's program into a plain one: objects become variables, and each access learns its space."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise

from chervil.errors import UnsupportedError
from chervil.formats.cuda.propagate import propagated
from chervil.formats.cuda.writer import TAGGED, Tag
from chervil.ir import dtypes, simt
from chervil.ir.dtypes import BOOL, INT64
from chervil.ir.simt import Body, Choose, Compute, Fail, Local, Meet, Number, Operand, Program, Statement, Touch, While

_MAX_PRIVATE = 1 << 16


def simplified(program: Program) -> Program:
    known = [*simt.assigned(program.body), *(x.variable for x in program.parameters)]
    numbers = count(max((x.number for x in known), default=simt.FIRST_FREE) + 1_000_000)
    body = without_dead_code(propagated(program.body))
    while (promoted := _promoted(replace(program, body=body), numbers)) is not None:
        body = without_dead_code(propagated(promoted))
    return _renumbered(_Resolver(replace(program, body=body), numbers).program)


def mapped(body: Body, change: Callable[[Statement], Iterable[Statement]]) -> Body:
    """Each statement is changed after those inside it."""

    def inside(x: Statement) -> Statement:
        if isinstance(x, Choose):
            return Choose(x.condition, mapped(x.then, change), mapped(x.otherwise, change))
        return (
            While(mapped(x.head, change), x.condition, mapped(x.body, change), x.place) if isinstance(x, While) else x
        )

    return tuple(new for statement in body for new in change(inside(statement)))


def without_dead_code(body: Body) -> Body:
    """As in CUDA, a load whose result is unused is dead too."""
    readers = Counter(x for statement in simt.walk(body) for x in simt.reads(statement) if type(x) is Local)

    def kept(statements: Body) -> Body:
        result = []
        for x in reversed(statements):
            if isinstance(x, Choose):
                x = Choose(x.condition, kept(x.then), kept(x.otherwise))
            elif isinstance(x, While):
                inner = kept(x.body)
                x = While(kept(x.head), x.condition, inner, x.place)
            is_unread = isinstance(x, Compute | Touch) and x.result and not readers[x.result]
            is_atomic = isinstance(x, Touch) and not x.function.startswith("load")
            if (is_unread and not is_atomic) or (isinstance(x, Choose) and not (x.then or x.otherwise)):
                readers.subtract(operand for operand in simt.reads(x) if type(operand) is Local)
            else:
                result.append(x)
        return tuple(reversed(result))

    return kept(body)


def _promoted(program: Program, numbers: Iterator[int]) -> Body | None:
    """Scalar replacement: private spaces that are only used at fixed offsets become variables. None if none do."""
    slots: dict[int, dict[tuple[int, bool], Local]] = defaultdict(dict)
    staying = {n for n, space in enumerate(program.spaces) if space.kind != "private"} | {TAGGED}
    for x in simt.walk(program.body):
        staying.update(int(operand.value) for operand in simt.reads(x) if isinstance(operand, Tag))
        if not isinstance(x, Touch) or x.space in staying:
            continue
        offset, dtype = x.operands[0], x.dtype
        is_inside = isinstance(offset, Number) and 0 <= offset.value <= program.spaces[x.space].nbytes - dtype.itemsize
        if (
            not is_inside
            or not x.function.startswith(("load", "store"))
            or slots[x.space].setdefault(_slot(x), Local(next(numbers), dtype)).dtype.itemsize != dtype.itemsize
        ):
            staying.add(x.space)
    for space, own in slots.items():
        spans = sorted((offset, offset + x.dtype.itemsize) for (offset, is_tag), x in own.items() if not is_tag)
        if any(end > start for (_, end), (start, _) in pairwise(spans)):
            staying.add(space)
    if slots.keys() <= staying:
        return None

    def change(x: Statement) -> Iterator[Statement]:
        if not isinstance(x, Touch) or x.space in staying:
            yield x
            return
        variable = slots[x.space][_slot(x)]
        result, source = (x.result, variable) if x.result else (variable, x.operands[1])
        is_pun = result.dtype != source.dtype and any(dtypes.is_float(y.dtype) for y in (result, source))
        yield Compute(result, "bitcast" if is_pun else "cast", (source,))

    return mapped(program.body, change)


def _slot(touch: Touch) -> tuple[int, bool]:
    offset = touch.operands[0]
    assert isinstance(offset, Number)
    return int(offset.value), touch.function.endswith("_tag")


class _Resolver:
    """An access through a pointer that may point into several spaces becomes a choice among them.

    The tags of the pointers in a private array lie in a second array of the same size.
    """

    def __init__(self, program: Program, numbers: Iterator[int]) -> None:
        self._spaces, self._numbers = list(program.spaces), numbers
        self._shadows: dict[int, int] = {}
        self._targets: dict[Local | int, set[int]] = defaultdict(set)  # of a variable, or of the tags in a space
        statements, size = list(simt.walk(program.body)), -1
        while size != (size := sum(map(len, self._targets.values()))):
            for statement in statements:
                self._flow(statement)
        body = mapped(program.body, self._resolved)
        self.program = replace(program, spaces=tuple(self._spaces), body=body)

    def _of(self, x: Operand) -> set[int]:
        return {int(x.value)} if isinstance(x, Tag) else self._targets.get(x, set()) if isinstance(x, Local) else set()

    def _candidates(self, touch: Touch) -> list[int]:
        return sorted(self._of(touch.operands[-1])) if touch.space == TAGGED else [touch.space]

    def _flow(self, x: Statement) -> None:
        if isinstance(x, Compute) and x.function == "cast" and x.result.dtype == INT64:
            self._targets[x.result] |= self._of(x.operands[0])
        elif isinstance(x, Touch) and x.function.endswith("_tag"):
            for space in self._candidates(x):
                self._targets[x.result or space] |= self._targets[space] if x.result else self._of(x.operands[1])

    def _resolved(self, x: Statement) -> Sequence[Statement]:
        if not isinstance(x, Touch):
            return [x]
        if x.space != TAGGED:
            return self._in_space(x)
        *operands, tag = x.operands
        result: Body = (Fail(f"{x.place}: a null or unset pointer is used"),)
        for space in (n for n in self._candidates(x) if n > 0):
            test, touch = Local(next(self._numbers), BOOL), replace(x, operands=tuple(operands), space=space)
            result = (Compute(test, "eq", (tag, Number(space, INT64))), Choose(test, self._in_space(touch), result))
        return result

    def _in_space(self, x: Touch) -> Body:
        space = self._spaces[x.space]
        if space.kind == "null":
            return (Fail(f"{x.place}: a null or unset pointer is used"),)
        if space.kind == "private" and space.nbytes > _MAX_PRIVATE:
            raise UnsupportedError(f"{x.place}: the local array '{space.name}', of over {_MAX_PRIVATE:,} bytes,")
        if x.function == "store_volatile":
            # Code from before __syncwarp counts on a warp's threads taking such steps together.
            barriers = (Meet(None, "lockstep", (), x.place),) * (space.kind == "shared")
            return (*barriers, replace(x, function="store"), *barriers)
        if not x.function.endswith("_tag"):
            return (x,)
        if space.kind != "private":
            raise UnsupportedError(f"{x.place}: a pointer that is kept in '{space.name}', outside the thread,")
        if x.space not in self._shadows:
            self._shadows[x.space] = len(self._spaces)
            self._spaces.append(space)
        return (replace(x, function=x.function.removesuffix("_tag"), space=self._shadows[x.space]),)


def _renumbered(program: Program) -> Program:
    """With only the spaces that are left, and with tags as plain numbers."""
    used = {x.space for x in (*simt.walk(program.body), *program.parameters) if isinstance(x, Touch | simt.Parameter)}
    numbers = {old: new for new, old in enumerate(sorted(x for x in used if x is not None))}

    def change(x: Statement) -> Iterator[Statement]:
        if isinstance(x, simt.Simple):
            x = replace(x, operands=tuple(Number(y.value, y.dtype) if isinstance(y, Tag) else y for y in x.operands))
        yield replace(x, space=numbers[x.space]) if isinstance(x, Touch) else x

    parameters = tuple(x if x.space is None else replace(x, space=numbers[x.space]) for x in program.parameters)
    return Program(program.name, parameters, tuple(program.spaces[x] for x in numbers), mapped(program.body, change))
