"""Converts a node once for each case that data may lead to, and lets the run pick one.

The cases are the ranks of unranked operands, and the answers that the converter gets from `Region.choose`. Results that
agree in rank are ordinary tensors again, so the cost of several such places adds up and does not multiply.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import TypeAlias

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.region import Cases, Fork, Question, Region
from chervil.formats.building.unranked import Unranked, elements_of
from chervil.formats.model import MAX_CASES
from chervil.ir import build, dims, dtypes
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, DType
from chervil.ir.graph import Value

Operands: TypeAlias = Sequence[Value | None]
Convert: TypeAlias = Callable[[Region, Operands], Sequence[Value]]

_RANK = "the rank of an operand"


def dispatch(
    region: Region, operands: Operands, convert: Convert, answers: Mapping[Question, int] | None = None
) -> Sequence[Value]:
    """`convert` builds the node in the region that it is given, on operands that have ranks."""
    if any(isinstance(x, Unranked) for x in operands):
        return _by_rank(region, operands, convert)
    outer, region.cases = region.cases, Cases(answers or {})
    try:
        return convert(region, operands)
    except Fork as raised:
        fork = raised
    finally:
        region.cases = outer

    def case(value: int, inner: Region) -> Sequence[Value]:
        own = [x and _entered(inner, region, x) for x in operands]
        own = [x and build.reshape(x, [fork.cases[value].get(size, size) for size in x.shape]) for x in own]
        return dispatch(inner, own, convert, {**(answers or {}), fork.question: value})

    return _switch(region, fork.size, sorted(fork.cases), case)


def ranked(region: Region, x: Value) -> Value:
    """For a consumer that cannot be built once for each rank. It takes the rank that the last run gave."""
    if not isinstance(x, Unranked):
        return x
    return x.with_rank(region.speculate(x.actual_rank, _RANK, max(x.shapes), x.shapes))


def _by_rank(region: Region, operands: Operands, convert: Convert) -> Sequence[Value]:
    ranks = {x.actual_rank: sorted(x.shapes) for x in operands if isinstance(x, Unranked)}
    first, *others = ranks
    if math.prod(map(len, ranks.values())) <= MAX_CASES:
        combinations = list(product(*ranks.values()))
        number: Dim = 0
        for size, values in ranks.items():
            number = number * len(values) + dims.total(dims.less(value, size) for value in values[:-1])
    else:
        common = sorted(set(ranks[first]).intersection(*ranks.values()))
        if not common:
            raise UnsupportedError(f"its operands' ranks combine in more than {MAX_CASES} ways")
        combinations = [(rank,) * len(ranks) for rank in common]
        number = dims.total(dims.less(rank, first) for rank in common[:-1])
        apart = dims.total(1 - dims.equal(first, size) for size in others)
        region.forbid(apart, UnsupportedError(f"{len(ranks)} operands whose ranks depend on data must have one rank"))

    def case(index: int, inner: Region) -> Sequence[Value]:
        chosen = dict(zip(ranks, combinations[index]))
        own = [x and _entered(inner, region, x) for x in operands]
        own = [x.with_rank(chosen[x.actual_rank]) if isinstance(x, Unranked) else x for x in own]
        return dispatch(inner, own, convert)

    return _switch(region, number, range(len(combinations)), case)


def _switch(
    region: Region, size: Dim, values: Sequence[int], case: Callable[[int, Region], Sequence[Value]]
) -> Sequence[Value]:
    """`size` is one of the ascending `values`. A case that cannot be built fails the run that meets it."""
    errors: dict[int, ModelError | UnsupportedError] = {}
    for value in values:
        try:
            results = case(value, trial := Region(region))
        except (ModelError, UnsupportedError) as error:
            errors[value] = error
            flow.probe(region, flow.truth(dims.equal(size, value)), trial)
    if len(errors) == len(values):
        raise errors[values[-1]]
    if not all(isinstance(x, Value) for x in results):
        raise UnsupportedError("a list, a table or a complex tensor cannot depend on a rank or an axis from data")
    types = [x.dtype for x in results]
    for value, reason in errors.items():
        region.forbid(dims.equal(size, value), reason)

    def bisect(outer: Region, values: Sequence[int]) -> Sequence[Value]:
        if len(values) == 1:
            return list(map(_widened, case(values[0], outer)))
        half = len(values) // 2
        arms = [(inner := Region(outer), bisect(inner, part)) for part in (values[:half], values[half:])]
        return flow.branch(outer, flow.truth(dims.less(size, values[half])), arms)

    live = [value for value in values if value not in errors]
    return case(live[0], region) if len(live) == 1 else list(map(_converted, bisect(region, live), types))


def _entered(inner: Region, home: Region, x: Value) -> Value:
    if inner is home or home.folder.is_static(elements_of(x)):
        return inner.reach(x, home)
    return _converted(inner.reach(_widened(x), home), x.dtype)


def _widened(x: Value) -> Value:
    """The model has no branch here, so a 16-bit float crosses it unrounded."""
    return _converted(x, FLOAT32) if dtypes.is_16_bit_float(x.dtype) else x


def _converted(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    with build.implicit_casts():
        y = build.cast(elements_of(x), dtype)
    return Unranked(y, x.actual_rank, x.shapes) if isinstance(x, Unranked) else y
