"""Builds an if-else whose condition may be known, or one of whose arms may be invalid for the sizes."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from chervil.errors import ChervilError, ModelError, UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.region import Region
from chervil.formats.building.unranked import Unranked
from chervil.ir import build, dims, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import INT64
from chervil.ir.graph import TypeMismatch, Value
from chervil.ir.partial import SMALL

# Builds the arm for an outcome, in the region of the choice or in one directly inside it.
Arm: TypeAlias = Callable[[bool, Region], list[Value]]


def if_else(region: Region, condition: Value, arm: Arm) -> list[Value]:
    known = region.folder.symbolic(condition)
    if known is not None and isinstance(known.item(), int):
        return arm(bool(known.item()), region)
    arms, errors = [], dict[bool, ChervilError]()
    for outcome in (True, False):
        try:
            arms.append((inner := Region(region), arm(outcome, inner)))
        except (ModelError, UnsupportedError) as error:
            # The branch that does not fit these sizes may be the one that is not taken.
            if not (isinstance(error, TypeMismatch) or inner.has_speculated):
                raise
            flow.probe(region, condition if outcome else build.logical_not(condition), inner)
            errors[outcome] = error
    if errors:
        return _only_valid_branch(region, condition, arm, errors)
    pairs = list(zip(arms[0][1], arms[1][1]))
    if known is not None and not any(inner.effects for inner, _ in arms) and all(_are_tables(*pair) for pair in pairs):
        return [_select_table(known.item(), *pair) for pair in pairs]
    is_unranked = any(isinstance(x, Unranked) for pair in pairs for x in pair)
    if is_unranked or all(a.rank == b.rank for a, b in pairs) or any(a.dtype != b.dtype for a, b in pairs):
        return flow.branch(region, condition, arms)
    if known is None or region.is_from_data(known.item()):
        if region.sources.observed is not None:
            region.prefer_signature([condition], "the condition of branches that differ in rank", only_flags=True)
        return flow.branch(region, condition, arms)
    # Exporters write `squeeze(axis)` so, and its size is nearly always 1. The cautious plan serves the other sizes.
    outcome = (sum(a.rank - b.rank for a, b in pairs) < 0) != region.sources.cautious
    region.guess(known.item(), outcome, "the condition of branches that differ in rank")
    return arm(outcome, region)


def _are_tables(a: Value, b: Value) -> bool:
    """Whether both are large constants that differ at most in their number of rows, as LongRoPE's tables do."""
    is_constant = all(type(x) is Value and isinstance(x.op, ops.Constant) for x in (a, b))
    is_alike = is_constant and (a.dtype, a.rank, a.shape[1:]) == (b.dtype, b.rank, b.shape[1:])
    return is_alike and not dims.at_most(a.type.size + b.type.size, 2 * SMALL)


def _select_table(condition: Dim, a: Value, b: Value) -> Value:
    """A view of both, since a branch would copy its result in every run."""
    start, count = dims.select(condition, 0, a.shape[0]), dims.select(condition, a.shape[0], b.shape[0])
    return build.slice_axis(build.concat([a, b], 0), 0, start, count)


def _only_valid_branch(region: Region, condition: Value, arm: Arm, errors: Mapping[bool, ChervilError]) -> list[Value]:
    """If only a run can tell the condition, it fails when it takes the branch that does not fit."""
    region.prefer_signature([condition], "the condition")
    (outcome, error), *others = errors.items()
    if others:
        raise error
    taken = region.size(build.cast(condition, INT64), "the condition")
    reason = type(error)(f"one branch cannot run ({error}), and the condition takes it")
    region.forbid(dims.equal(taken, int(outcome)), reason)
    return arm(not outcome, region)
