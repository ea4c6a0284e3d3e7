"""Calls, branches and assertions."""

import re
from collections.abc import Sequence
from dataclasses import replace

from chervil.errors import UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.region import Region
from chervil.formats.stablehlo.convert import OPERATORS, HloCall, operator
from chervil.ir import build, ops
from chervil.ir.dims import Dim
from chervil.ir.graph import Value


@operator("func.call")
def function_call(call: HloCall, *operands: Value) -> Sequence[Value]:
    return call.scope.call(call["callee"], operands)


@operator("composite")
def composite(call: HloCall, *operands: Value) -> Sequence[Value]:
    """An operator of CHLO is taken whole. For any other, the decomposition is its meaning."""
    if call["name"].startswith("chlo.") and call["name"] in OPERATORS:
        whole = replace(call.operation, op=call["name"], attributes=call.get("composite_attributes", {}))
        return call.scope.convert(whole, operands)
    return call.scope.call(call["decomposition"], operands)


@operator("if", "case")
def case(call: HloCall, selector: Value) -> Sequence[Value]:
    """An index that is out of range takes the last branch."""
    blocks = call.operation.regions

    def from_branch(outer: HloCall, index: Value, first: int, end: int) -> Sequence[Value]:
        if end - first == 1:
            return outer.run(blocks[first])
        middle = (first + end) // 2
        is_early = build.elementwise("and", build.less(-1, index), build.less(index, middle))
        halves = (first, middle), (middle, end)
        if (known := outer.region.folder.static(is_early)) is not None:
            return from_branch(outer, index, *halves[not known])
        arms = [
            (inner := Region(outer.region), from_branch(outer.inside(inner), inner.capture(index), *half))
            for half in halves
        ]
        return flow.branch(outer.region, is_early, arms)

    index = selector if call.op == "case" else build.cast(build.logical_not(selector), "int32")
    return from_branch(call, index, 0, len(blocks))


@operator("@shape_assertion")
def shape_assertion(call: HloCall, holds: Value, *shown: Value) -> Sequence[Value]:
    """JAX's message names the input and the specification. What follows its second sentence repeats them."""

    def size(x: Value) -> Dim:
        if (known := call.region.folder.symbolic(x)) is None:
            raise UnsupportedError("it asserts something of a tensor's contents, not of sizes")
        found: Dim = known.item()
        return found

    message = re.split(r"\. (?:Using the following|Please see)", call.get("error_message", "an assertion"))[0]
    message = re.sub(r"\{(\d+)\}", lambda found: str(size(shown[int(found[1])])), message)
    if holds.op in (ops.Elementwise("eq"), ops.Elementwise("le")):
        left, right = map(size, holds.node.inputs)
        call.region.require(left, "equals" if holds.op.label == "eq" else "at_most", right, message)
    else:
        call.region.require(size(holds), "equals", 1, message)
    return []


@operator(*(f"@check.expect_{kind}" for kind in ("eq", "close", "almost_eq")))
def expectation(call: HloCall, *operands: Value) -> Sequence[Value]:
    """These are for the interpreter that runs StableHLO's own test programs, and have no results."""
    return []
