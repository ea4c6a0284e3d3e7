"""Reductions by any function, with primitives for the usual ones, and batch normalisation."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from chervil.formats.building.common import along, merged, widen
from chervil.formats.building.reductions import arg_reduce
from chervil.formats.stablehlo.convert import HloCall, operator
from chervil.formats.stablehlo.operators.bits import is_real
from chervil.formats.stablehlo.program import HloBlock, SsaValue
from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import BOOL
from chervil.ir.graph import Value

_ON_NUMBERS: dict[str, ops.Reduction] = {"add": "add", "multiply": "mul", "minimum": "min", "maximum": "max"}
_ON_BOOLS: dict[str, ops.Reduction] = {
    "add": "max",
    "or": "max",
    "maximum": "max",
    "multiply": "min",
    "and": "min",
    "minimum": "min",
}


def plain_reductions(body: HloBlock) -> list[ops.Reduction] | None:
    """If each result is a primitive reduction of its own two arguments."""
    count, found = len(body.results), []
    for result, *pair in zip(body.results, body.arguments, body.arguments[count:]):
        step, known = body.producer(result), _ON_BOOLS if result.dtype == BOOL else _ON_NUMBERS
        if step is None or step.op not in known or set(step.operands) != set(pair):
            return None
        found.append(known[step.op])
    return found


def with_initial_value(call: HloCall, function: ops.Reduction, x: Value, initial: Value) -> Value:
    """A reduction's result, with its initial value taken in once."""
    initial = build.cast(initial, x.dtype)
    known = call.region.folder.static(initial)
    return x if known == dtypes.identity_of(function, x.dtype) else build.elementwise(function, initial, x)


def accumulated(x: Value, like: SsaValue) -> Value:
    """In the type that the body of a reduction declares, or in one that can hold it."""
    x = build.cast(x, like.dtype)
    return widen(x) if dtypes.is_narrow(x.dtype) else x


def tree_reduce(call: HloCall, combine: Callable[[list[Value]], Sequence[Value]], rows: Sequence[Value]) -> list[Value]:
    """Reduces the last axis, which is not empty. Neighbours are combined in a tree, so the order is kept."""
    axis = rows[0].rank - 1
    (length,) = call.region.fixed(rows[0].shape[-1:], "the length of a reduction by this function")
    leftovers = []
    while length > 1:
        if length % 2:
            leftovers.append([build.slice_axis(x, axis, length - 1, 1) for x in rows])
        length //= 2
        rows = combine([build.slice_axis(x, axis, start, length, 2) for start in (0, 1) for x in rows])
    for last in reversed(leftovers):
        rows = combine([*rows, *last])
    return [build.reshape(x, x.shape[:-1]) for x in rows]


def reduce_last_axis(call: HloCall, body: HloBlock, rows: Sequence[Value], initial: Sequence[Value]) -> list[Value]:
    """Along the last axis, by any body."""
    if call.region.fixed(rows[0].shape[-1:], "the length of a reduction by this function") == [0]:
        return [build.broadcast(build.cast(x, y.dtype), rows[0].shape[:-1]) for x, y in zip(initial, body.results)]
    return call.lifted(body, [*initial, *tree_reduce(call, lambda pairs: call.lifted(body, pairs), rows)])


@operator("reduce")
def reduce(call: HloCall, *operands: Value) -> list[Value]:
    (body,), half, axes = call.operation.regions, len(operands) // 2, sorted(call["dimensions"])
    inputs, initial = call.alike(operands[:half]), operands[half:]
    kept = [axis for axis in range(inputs[0].rank) if axis not in axes]
    shape = [inputs[0].shape[axis] for axis in kept]
    if functions := plain_reductions(body):
        results = (
            build.cast(
                with_initial_value(call, function, build.reduce(function, accumulated(x, like), axes), first),
                like.dtype,
            )
            for function, x, first, like in zip(functions, inputs, initial, body.results)
        )
        return [build.reshape(x, shape) for x in results]
    if half == 2 and len(axes) == 1 and _is_iota(inputs[1], axes[0]) and (function := _as_arg_reduction(call, body)):
        x, length = accumulated(inputs[0], body.results[0]), inputs[0].shape[axes[0]]
        call.region.assume(1, length, "the length of a search")
        best = build.reduce(function, x, axes), arg_reduce(function, x, axes[0], last=False)
        return call.lifted(body, [*initial, *(build.reshape(y, shape) for y in best)])
    return reduce_last_axis(call, body, [merged(build.transpose(x, kept + axes), len(kept)) for x in inputs], initial)


def _is_iota(x: Value, axis: int) -> bool:
    """Whether this is 0, 1, ... along an axis, in a type that holds them all."""
    length = x.shape[axis]
    if not dtypes.is_integer(x.dtype) or (length if isinstance(length, int) else 2**31) > np.iinfo(x.dtype).max + 1:
        return False
    line = x.node.inputs[0] if isinstance(x.op, ops.Broadcast) else x
    x = line.node.inputs[0] if isinstance(line.op, ops.Cast) else line
    x = x.node.inputs[0] if isinstance(x.op, ops.Reshape) else x
    return x.op == ops.Iota(length) and line.shape[axis] == length != 0


def _as_arg_reduction(call: HloCall, body: HloBlock) -> ops.Reduction | None:
    """Whether a body on (value, index) keeps the first largest or smallest value, with NaN ahead of all.

    If it only compares and selects, values with values and indices with indices, then a few cases show all it does.
    """
    roles = {name: position % 2 for position, name in enumerate(body.arguments)}
    for step in body.operations:
        used = {roles.get(x) for x in step.operands[step.op == "select" :]}
        allowed = ({2},) if step.op in ("and", "or", "not") else ({0}, {1}) if step.op in ("compare", "select") else ()
        if used not in allowed or step.attributes.get("compare_type") == "TOTALORDER":
            return None
        if step.op == "select" and roles.get(step.operands[0]) != 2:
            return None
        roles[step.results[0]] = 2 if step.op == "compare" else used.pop() or 0
    if [roles.get(x) for x in body.results] != [0, 1]:
        return None
    pairs = np.array(list(product([0, 1, math.nan] if is_real(body.results[0].dtype) else [0, 1], repeat=2)))
    cases = [pairs[:, 0], np.zeros(len(pairs)), pairs[:, 1], np.ones(len(pairs))]
    values, indices = map(call.region.folder.static, call.lifted(body, list(map(build.constant, cases))))
    candidates: dict[ops.Reduction, np.ndarray] = {"max": pairs.argmax(1), "min": pairs.argmin(1)}
    for function, wanted in candidates.items():
        best = pairs[np.arange(len(pairs)), wanted]
        finds_best = np.array_equal(np.asarray(values, float), best, equal_nan=True)
        if finds_best and np.array_equal(np.asarray(indices), wanted):
            return function
    return None


@operator("map")
def map_(call: HloCall, *operands: Value) -> list[Value]:
    return call.lifted(call.operation.regions[0], operands)


@operator("batch_norm_inference", "batch_norm_training", widened=True)
def batch_norm(call: HloCall, x: Value, *vectors: Value) -> list[Value]:
    axis = call["feature_index"]
    scale, offset, *moments = (along(vector, axis, x) for vector in vectors)
    others = [i for i in range(x.rank) if i != axis]
    mean = moments[0] if moments else build.mean(x, others)
    deviation = build.sub(x, mean)
    variance = moments[1] if moments else build.mean(build.mul(deviation, deviation), others)
    y = build.add(build.mul(deviation, build.div(scale, build.sqrt(build.add(variance, call["epsilon"])))), offset)
    return [y] if moments else [y, merged(mean, 0), merged(variance, 0)]
