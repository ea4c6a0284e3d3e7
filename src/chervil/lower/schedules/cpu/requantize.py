"""Restates the quantisation of an integer layer's results in fewer instructions, with the same answers.

Such results are never NaN, so a clamp and one addition round and convert them. Their bytes also take the signedness of
the target's dot product, which spares each reader a shifted copy.
"""

import math

import numpy as np

from chervil.ir import build, dtypes, ops
from chervil.ir.dtypes import FLOAT32, INT32, DType
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import rebuild
from chervil.ir.target import CpuTarget
from chervil.lower.select import weights

_BYTES = np.dtype(np.int8), np.dtype(np.uint8)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_MAX_BOUND = 1e37


def requantized(graph: Graph, target: CpuTarget) -> Graph:
    if not any(isinstance(x.op, ops.MatMul | ops.Conv) and x.output.dtype == INT32 for x in graph.nodes):
        return graph
    wanted = next((dtypes.from_name(x.a_type or "") for x in target.microkernels if x.k == 4), None)
    bounds: dict[Value, float] = {}
    shifted: dict[Value, tuple[Value, int]] = {}  # the bytes that are stored for a value, and how much larger they are

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if node.op.is_effect:
            return None
        value, known = node.output, [shifted[x] for x in node.inputs if x in shifted]
        bounds[value] = _magnitude_bound(node, [bounds.get(x, math.inf) for x in node.inputs])
        if isinstance(node.op, ops.Cast) and value.dtype in _BYTES and bounds.get(node.inputs[0], math.inf) < math.inf:
            if found := _rounded_and_zero(inputs[0]):
                dtype: DType = value.dtype if wanted is None else wanted
                shift = int(np.iinfo(dtype).min) - int(np.iinfo(value.dtype).min)
                shifted[value] = _quantized(found[0], found[1] + shift, dtype), shift
        elif known and node.op == ops.Cast(INT32):
            shifted[value] = known[0]
        elif len(known) == len(inputs) > 0 and value.dtype in _BYTES and _only_selects(node):
            shifted[value] = build.apply(node.op, *(codes for codes, _ in known)), known[0][1]
        elif known and node.op == ops.Elementwise("sub") and value.dtype == INT32:
            zero = _zero_point_in(inputs[1])
            return None if zero is None else _minus_zero_point(known[0][0], zero + known[0][1])
        if value not in shifted:
            return None
        codes, shift = shifted[value]
        return build.cast(_minus_zero_point(codes, shift) if shift else codes, value.dtype)

    return rebuild(graph, visit)


def _minus_zero_point(codes: Value, zero: int) -> Value:
    return build.sub(build.cast(codes, INT32), zero) if zero else build.cast(codes, INT32)


def _only_selects(node: Node) -> bool:
    is_pool = isinstance(node.op, ops.Pool) and node.op.function in ("max", "min")
    return is_pool or isinstance(node.op, (*ops.VIEWS, ops.Concat))


def _zero_point_in(x: Value) -> int | None:
    """A scalar constant that a zero point could be."""
    number = x.op.array.item() if isinstance(x.op, ops.Constant) and x.rank == 0 else math.nan
    return int(number) if abs(number) <= 255 and number == int(number) else None


def _rounded_and_zero(value: Value) -> tuple[Value, int] | None:
    """x and z, of round(x) + z."""
    whole, zero = weights.operands_of(value, "add") or (value, build.constant(0))
    if value.dtype != FLOAT32 or whole.op != ops.Elementwise("round") or (number := _zero_point_in(zero)) is None:
        return None
    return whole.node.inputs[0], number


def _quantized(x: Value, zero: int, dtype: DType) -> Value:
    low, high = (build.constant(end - zero, FLOAT32) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    x = build.where(build.less(low, x), x, low)
    bits = build.apply(ops.Bitcast(INT32), build.add(build.where(build.less(x, high), x, high), _ROUNDER))
    return build.cast(build.add(bits, zero) if zero else bits, dtype)  # added earlier, an odd one would change ties


def _magnitude_bound(node: Node, operands: list[float]) -> float:
    """It is infinite if the value may be NaN."""
    bound = math.inf
    match node.op:
        case _ if dtypes.is_integer(node.output.dtype):
            bound = 2.0 ** (8 * node.output.dtype.itemsize)
        case _ if node.output.dtype != FLOAT32:
            pass
        case ops.Constant(array):
            bound = float(max(array.max(initial=0), -array.min(initial=0)))
        case ops.Cast() | ops.Reshape() | ops.Transpose() | ops.Elementwise("add" | "sub" | "min" | "max" | "round"):
            bound = sum(operands) + 1
        case ops.Elementwise("sigmoid" | "tanh" | "erf" | "gelu" | "gelu_tanh"):
            bound = operands[0] + 1
        case ops.Elementwise("mul"):
            bound = math.prod(operands)
        case ops.Elementwise("div") if isinstance(divisor := node.inputs[1].op, ops.Constant) and divisor.array.all():
            bound = operands[0] / float(np.abs(divisor.array).min(initial=1))
    return bound if bound < _MAX_BOUND else math.inf
