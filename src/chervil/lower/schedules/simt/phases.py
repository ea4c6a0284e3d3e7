"""Cuts a program at the points where its threads meet.

Every thread of a block comes to every barrier, even one that the source puts in a branch: a thread that has not taken
the branch only skips the work between the barriers. That is the form which WGSL's rules demand, and in which a CPU can
run a block as loops over its threads. A shuffle or a vote is a store to shared memory, a barrier and a load.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

from chervil.ir import simt
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.simt import UINT32, WARP, Body, Choose, Compute, Fail, Local, Meet, Number, Operand, Space, Touch, While

RANK = Local(-1, UINT32)  # a thread's number in its block


@dataclass
class Alone:
    """Work in which no thread waits for another."""

    statements: list[simt.Statement]


@dataclass(frozen=True)
class Barrier:
    covers_buffers: bool


@dataclass(frozen=True)
class Together:
    """A loop that the whole block stays in while `going` holds for any thread after the head."""

    head: list[Phase]
    going: Local
    body: list[Phase]
    place: str


Phase: TypeAlias = Alone | Barrier | Together


class Phases:
    def __init__(self, program: simt.Program, workgroup_size: int) -> None:
        self.spaces, self._workgroup_size = list(program.spaces), workgroup_size
        self._numbers, self._board = count(-2, -1), -1
        self.phases = self._cut(program.body, None)

    def _cut(self, body: Body, active: Local | None) -> list[Phase]:
        """`active` says whether a thread takes part. None means that all do."""
        phases: list[Phase] = []
        waiting: list[simt.Statement] = []
        for x in body:
            if not any(isinstance(inner, Meet) for inner in simt.walk([x])):
                waiting.append(x)
                continue
            phases += [_only(active, *waiting), *self._meeting(x, active)]
            waiting = []
        return _joined([*phases, _only(active, *waiting)])

    def _meeting(self, x: simt.Statement, active: Local | None) -> list[Phase]:
        if isinstance(x, Choose):
            taken, other = self._local(BOOL), self._local(BOOL)
            tests = Compute(taken, "cast", (x.condition,)), Compute(other, "not", (taken,))
            phases: list[Phase] = [Alone([_set(taken, 0), _set(other, 0)] * bool(active)), _only(active, *tests)]
            phases += self._cut((*self._agreement(x, "block"), *self._agreement(x, "warp")), active)
            return [*phases, *self._cut(x.then, taken), *self._cut(x.otherwise, other)]
        if isinstance(x, While):
            going = self._local(BOOL)
            start = Compute(going, "cast", (active,)) if active else _set(going, 1)
            head = self._cut((*x.head, Compute(going, "cast", (x.condition,))), going)
            return [Alone([start]), Together(head, going, self._cut(x.body, going), x.place)]
        assert isinstance(x, Meet)
        return [Barrier(covers_buffers=True)] if x.result is None else self._exchange(x, x.result, active)

    def _agreement(self, x: Choose, group: str) -> Body:
        """One branch runs after the other, so threads in different branches cannot meet. That fails the run."""
        meets = [
            [y for y in simt.walk(body) if isinstance(y, Meet) and y.function.startswith(group)]
            for body in (x.then, x.otherwise)
        ]
        if not all(meets):
            return ()
        vote, votes, first, second, both = (self._local(dtype) for dtype in (*[UINT32] * 4, BOOL))
        return (
            Compute(vote, "where", (x.condition, Number(1, UINT32), Number(1 << 16, UINT32))),
            Meet(votes, f"{group}_sum", (vote,), ""),
            Compute(first, "and", (votes, Number(0xFFFF, UINT32))),
            Compute(second, "shr", (votes, Number(16, UINT32))),
            Compute(vote, "mul", (first, second)),
            Compute(both, "cast", (vote,)),
            Choose(both, (Fail(f"{meets[0][0].place}: the threads of a {group} meet in both branches of one test"),)),
        )

    def _exchange(self, x: Meet, result: Local, active: Local | None) -> list[Phase]:
        if self._board < 0:
            self._board = len(self.spaces)
            self.spaces.append(Space("", "shared", 4 * WARP * -(-self._workgroup_size // WARP)))
        meet = Barrier(covers_buffers=False)
        if x.function == "warp_shuffle":
            value, first, lane, source, is_there = (self._local(dtype) for dtype in (*[UINT32] * 4, BOOL))
            offer = [Alone([_set(value, 0)]), _only(active, Compute(value, "cast", x.operands[:1]))]
            take = (
                Compute(first, "and", (RANK, Number(2**32 - WARP, UINT32))),
                Compute(lane, "and", (x.operands[1], Number(WARP - 1, UINT32))),
                Compute(source, "or", (first, lane)),
            )
            read = self._at(result, "load", source)
            if self._workgroup_size % WARP:  # the last warp is short
                test = Compute(is_there, "lt", (source, Number(self._workgroup_size, UINT32)))
                read = (test, Choose(is_there, read, (_set(result, 0),)))
            return [*offer, Alone([*self._at(None, "store", RANK, value)]), meet, _only(active, *take, *read), meet]
        group = self._local(UINT32)
        size = Number(WARP if x.function == "warp_sum" else self._workgroup_size, UINT32)
        clear = Alone([Compute(group, "div", (RANK, size)), *self._at(None, "store", RANK, Number(0, UINT32))])
        add = _only(active, *self._at(self._local(UINT32), "add", group, x.operands[0]))
        return [clear, meet, add, meet, _only(active, *self._at(result, "load", group)), meet]

    def _at(self, result: Local | None, function: str, index: Local, *values: Operand) -> Body:
        wide, offset = self._local(INT64), self._local(INT64)
        steps = Compute(wide, "cast", (index,)), Compute(offset, "mul", (wide, Number(4, INT64)))
        return (*steps, Touch(result, function, (offset, *values), self._board, ""))

    def _local(self, dtype: DType) -> Local:
        return Local(next(self._numbers), dtype)


def stretches(phases: list[Phase]) -> list[Alone]:
    inner = (stretches(x.head + x.body) if isinstance(x, Together) else [x] for x in phases)
    return [x for group in inner for x in group if isinstance(x, Alone)]


def loops(phases: list[Phase]) -> list[Together]:
    return [each for x in phases if isinstance(x, Together) for each in (x, *loops(x.head + x.body))]


def _set(variable: Local, value: int) -> Compute:
    return Compute(variable, "cast", (Number(value, variable.dtype),))


def _only(active: Local | None, *statements: simt.Statement) -> Alone:
    return Alone([Choose(active, statements)] if active and statements else [*statements])


def _joined(phases: list[Phase]) -> list[Phase]:
    joined: list[Phase] = []
    for x in (x for x in phases if x != Alone([])):
        last = joined[-1] if joined else None
        if isinstance(x, Alone) and isinstance(last, Alone):
            last.statements += x.statements
        elif isinstance(x, Barrier) and isinstance(last, Barrier):
            joined[-1] = Barrier(x.covers_buffers or last.covers_buffers)
        else:
            joined.append(x)
    return joined
