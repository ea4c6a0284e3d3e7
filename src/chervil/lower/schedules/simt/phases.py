"""Splits a program into phases at its barriers, shuffles and votes.

Every thread of a block reaches every barrier, even one that the source puts in a branch: a thread that has not taken
the branch only skips the work between the barriers. That is the form which WGSL's rules demand, and in which a CPU can
run a block as loops over its threads. A shuffle or a vote is a store to shared memory, a barrier and a load.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

from chervil.frozen import frozen
from chervil.ir import simt
from chervil.ir.dtypes import BOOL, INT64, DType
from chervil.ir.simt import UINT32, WARP, Body, Choose, Compute, Fail, Local, Meet, Number, Operand, Space, Touch, While

RANK = Local(-1, UINT32)  # a thread's number in its block


@dataclass
class ParallelRegion:
    """Statements in which no thread waits for another."""

    statements: list[simt.Statement]


@frozen
class BlockBarrier:
    covers_buffers: bool


@frozen
class CollectiveLoop:
    """A loop that the whole block stays in while `continues` holds for any thread after the head."""

    head: list[Phase]
    continues: Local
    body: list[Phase]
    place: str


Phase: TypeAlias = ParallelRegion | BlockBarrier | CollectiveLoop


class PhaseSplitter:
    def __init__(self, program: simt.Program, workgroup_size: int) -> None:
        self.spaces, self._workgroup_size = list(program.spaces), workgroup_size
        self._numbers, self._exchange_space = count(-2, -1), -1
        self.phases = self._split(program.body, None)

    def _split(self, body: Body, active: Local | None) -> list[Phase]:
        """`active` says whether a thread takes part. None means that all do."""
        phases: list[Phase] = []
        waiting: list[simt.Statement] = []
        for x in body:
            if not any(isinstance(inner, Meet) for inner in simt.walk([x])):
                waiting.append(x)
                continue
            phases += [_predicated(active, *waiting), *self._collective(x, active)]
            waiting = []
        return _merged([*phases, _predicated(active, *waiting)])

    def _collective(self, x: simt.Statement, active: Local | None) -> list[Phase]:
        if isinstance(x, Choose):
            taken, other = self._local(BOOL), self._local(BOOL)
            tests = Compute(taken, "cast", (x.condition,)), Compute(other, "not", (taken,))
            reset = ParallelRegion([_set(taken, 0), _set(other, 0)] * bool(active))
            phases: list[Phase] = [reset, _predicated(active, *tests)]
            phases += self._split((*self._divergence_check(x, "block"), *self._divergence_check(x, "warp")), active)
            return [*phases, *self._split(x.then, taken), *self._split(x.otherwise, other)]
        if isinstance(x, While):
            continues = self._local(BOOL)
            start = Compute(continues, "cast", (active,)) if active else _set(continues, 1)
            head = self._split((*x.head, Compute(continues, "cast", (x.condition,))), continues)
            return [ParallelRegion([start]), CollectiveLoop(head, continues, self._split(x.body, continues), x.place)]
        assert isinstance(x, Meet)
        return [BlockBarrier(covers_buffers=True)] if x.result is None else self._exchange(x, x.result, active)

    def _divergence_check(self, x: Choose, group: str) -> Body:
        """One branch runs after the other, so threads in different branches cannot synchronise. That fails the run."""
        syncs = [
            [y for y in simt.walk(body) if isinstance(y, Meet) and y.function.startswith(group)]
            for body in (x.then, x.otherwise)
        ]
        if not all(syncs):
            return ()
        vote, votes, first, second, both = (self._local(dtype) for dtype in (*[UINT32] * 4, BOOL))
        return (
            Compute(vote, "where", (x.condition, Number(1, UINT32), Number(1 << 16, UINT32))),
            Meet(votes, f"{group}_sum", (vote,), ""),
            Compute(first, "and", (votes, Number(0xFFFF, UINT32))),
            Compute(second, "shr", (votes, Number(16, UINT32))),
            Compute(vote, "mul", (first, second)),
            Compute(both, "cast", (vote,)),
            Choose(both, (Fail(f"{syncs[0][0].place}: the threads of a {group} meet in both branches of one test"),)),
        )

    def _exchange(self, x: Meet, result: Local, active: Local | None) -> list[Phase]:
        if self._exchange_space < 0:
            self._exchange_space = len(self.spaces)
            self.spaces.append(Space("", "shared", 4 * WARP * -(-self._workgroup_size // WARP)))
        barrier = BlockBarrier(covers_buffers=False)
        if x.function == "warp_shuffle":
            value, first, lane, source, is_there = (self._local(dtype) for dtype in (*[UINT32] * 4, BOOL))
            offer = [ParallelRegion([_set(value, 0)]), _predicated(active, Compute(value, "cast", x.operands[:1]))]
            take = (
                Compute(first, "and", (RANK, Number(2**32 - WARP, UINT32))),
                Compute(lane, "and", (x.operands[1], Number(WARP - 1, UINT32))),
                Compute(source, "or", (first, lane)),
            )
            read = self._at(result, "load", source)
            if self._workgroup_size % WARP:  # the last warp is short
                test = Compute(is_there, "lt", (source, Number(self._workgroup_size, UINT32)))
                read = (test, Choose(is_there, read, (_set(result, 0),)))
            publish = ParallelRegion([*self._at(None, "store", RANK, value)])
            return [*offer, publish, barrier, _predicated(active, *take, *read), barrier]
        group = self._local(UINT32)
        size = Number(WARP if x.function == "warp_sum" else self._workgroup_size, UINT32)
        clear = ParallelRegion([Compute(group, "div", (RANK, size)), *self._at(None, "store", RANK, Number(0, UINT32))])
        add = _predicated(active, *self._at(self._local(UINT32), "add", group, x.operands[0]))
        return [clear, barrier, add, barrier, _predicated(active, *self._at(result, "load", group)), barrier]

    def _at(self, result: Local | None, function: str, index: Local, *values: Operand) -> Body:
        wide, offset = self._local(INT64), self._local(INT64)
        steps = Compute(wide, "cast", (index,)), Compute(offset, "mul", (wide, Number(4, INT64)))
        return (*steps, Touch(result, function, (offset, *values), self._exchange_space, ""))

    def _local(self, dtype: DType) -> Local:
        return Local(next(self._numbers), dtype)


def regions(phases: list[Phase]) -> list[ParallelRegion]:
    inner = (regions(x.head + x.body) if isinstance(x, CollectiveLoop) else [x] for x in phases)
    return [x for group in inner for x in group if isinstance(x, ParallelRegion)]


def loops(phases: list[Phase]) -> list[CollectiveLoop]:
    return [each for x in phases if isinstance(x, CollectiveLoop) for each in (x, *loops(x.head + x.body))]


def _set(variable: Local, value: int) -> Compute:
    return Compute(variable, "cast", (Number(value, variable.dtype),))


def _predicated(active: Local | None, *statements: simt.Statement) -> ParallelRegion:
    return ParallelRegion([Choose(active, statements)] if active and statements else [*statements])


def _merged(phases: list[Phase]) -> list[Phase]:
    merged: list[Phase] = []
    for x in (x for x in phases if x != ParallelRegion([])):
        last = merged[-1] if merged else None
        if isinstance(x, ParallelRegion) and isinstance(last, ParallelRegion):
            last.statements += x.statements
        elif isinstance(x, BlockBarrier) and isinstance(last, BlockBarrier):
            merged[-1] = BlockBarrier(x.covers_buffers or last.covers_buffers)
        else:
            merged.append(x)
    return merged
