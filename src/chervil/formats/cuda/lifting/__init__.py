"""Lifts a kernel into graph operators, if its threads never synchronise and it stores at affine indices.

`tracing` finds each store's value as a function of the thread's position and of the steps of its loops. `boxes` finds
the positions at which the store runs, and `tensors` computes the value for all of them at once.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from chervil.formats.cuda.lifting.boxes import Box
from chervil.formats.cuda.lifting.ranges import IndexRanges, NotLifted
from chervil.formats.cuda.lifting.tensors import Tensors
from chervil.formats.cuda.lifting.terms import Term, Terms, conjuncts
from chervil.formats.cuda.lifting.tracing import TracedAccess, Tracer
from chervil.ir import simt
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Value
from chervil.ir.launch import RunKernel

__all__ = ["NotLifted", "lift"]


def lift(
    op: RunKernel, operands: Sequence[Value], assumable: Collection[Symbol] = ()
) -> tuple[list[Value], list[tuple[Dim, Dim]]]:
    """The operator's results, and the pairs (a, b) of sizes for which they are right only if a <= b."""
    ranges, tensors = IndexRanges(assumable), list(operands)
    if any(isinstance(x, simt.Meet) for x in simt.walk(op.program.body)):
        raise NotLifted("it has a barrier, a shuffle or a vote")
    if 0 in op.grid:
        return [tensors[position] for position in op.written], []
    if not all(ranges.at_most(1, size) for size in op.grid):
        raise NotLifted("its grid may be empty")
    try:
        tracer = Tracer(op, [x.type for x in operands], Terms(ranges))
        for store in tracer.accesses:
            if store.value:
                place = partial(_stored, tensors[store.operand], store, tracer.positions, operands, ranges)
                try:
                    tensors[store.operand] = place(merges=True)
                except NotLifted as obstacle:
                    try:  # with masks for the bounds on several axes
                        tensors[store.operand] = place(merges=False)
                    except NotLifted:
                        raise obstacle from None
    except RecursionError:
        raise NotLifted("it is too long") from None
    return [tensors[position] for position in op.written], list(ranges.assumed)


def _stored(
    tensor: Value,
    store: TracedAccess,
    positions: Sequence[Dim],
    operands: Sequence[Value],
    ranges: IndexRanges,
    merges: bool,
) -> Value:
    if store.index.function != "index" or store.value is None:
        raise NotLifted("it stores at an index that is not affine")
    box, index = Box([*positions, *store.loops], ranges), store.index.detail
    slacks = [x.detail for x in conjuncts(store.guard) if x.function == "holds"]
    box.fit(slacks, [index, *_read_indices(store.value, set())], merges)
    if box.is_empty:
        return tensor
    box.order(index)
    return Tensors(box.axes, box, operands, ranges).stored(tensor, box(index), store.value, store.guard)


def _read_indices(x: Term, seen: set[Term]) -> Iterator[Dim]:
    if x not in seen:
        seen.add(x)
        if x.function == "read" and x.operands[0].function == "index":
            yield x.operands[0].detail
        for operand in x.operands:
            yield from _read_indices(operand, seen)
