"""Branches, loops, assertions, and numbers that are read from tensors."""

from collections.abc import Sequence
from typing import Any

from chervil.errors import InputError, UnsupportedError
from chervil.formats.building import flow
from chervil.formats.building.branches import if_else
from chervil.formats.building.region import Region
from chervil.formats.torch.formulas import Number
from chervil.formats.torch.program import Block
from chervil.formats.torch.registry import AtenCall, lifted, operator
from chervil.ir import build, dtypes
from chervil.ir.dims import Dim
from chervil.ir.dtypes import BOOL, FLOAT64, INT64
from chervil.ir.graph import Value


@operator("item", "_local_scalar_dense")
def item(call: AtenCall, x: Value) -> Number:
    if dtypes.is_float(x.dtype):
        return build.cast(build.reshape(x, ()), FLOAT64)
    return call.region.size(build.cast(x, INT64), "a number", signed=x.dtype.kind == "i")


@operator("_assert_scalar", "_assert_async")
def assertion(call: AtenCall, holds: Dim | Value, assert_msg: str = "an assertion failed") -> list[Value]:
    truth = item(call, build.cast(holds, BOOL)) if isinstance(holds, Value) else holds
    assert not isinstance(truth, float | Value)
    call.region.forbid(1 - truth, InputError(assert_msg))
    return []


@operator("_assert_tensor_metadata", complex="stored")
def traced_type(call: AtenCall, x: Value, **facts: Any) -> list[Value]:
    """It restates what the tensor is declared as."""
    return []


def _entered(inner: Region, home: Region, operands: Sequence[Any]) -> list[Any]:
    return [inner.reach(x, home) if isinstance(x, Value) else x for x in operands]


@operator("higher_order.cond")
def cond(call: AtenCall, predicate: Number, if_true: Block, if_false: Block, operands: Sequence[Any]) -> list[Value]:
    def arm(outcome: bool, inner: Region) -> list[Value]:
        return call.inline(if_true if outcome else if_false, inner, _entered(inner, call.region, operands))

    return if_else(call.region, build.reshape(lifted(predicate, BOOL), ()), arm)


@operator("higher_order.while_loop")
def while_loop(call: AtenCall, test: Block, body: Block, initial: Sequence[Any], others: Sequence[Any]) -> list[Value]:
    if not all(isinstance(x, Value) for x in initial):
        raise UnsupportedError("a loop that carries a number is not supported; make it a tensor")

    def going(region: Region, carried: Sequence[Value]) -> Value:
        return build.reshape(call.inline(test, region, [*carried, *_entered(region, call.region, others)])[0], ())

    def iteration(inner: Region, carried: list[Value]) -> list[Value]:
        results = call.inline(body, inner, [*carried, *_entered(inner, call.region, others)])
        return [going(inner, results), *results]

    return flow.loop(call.region, going(call.region, initial), initial, iteration)
