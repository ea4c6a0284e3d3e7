"""Range analysis: bounds on the magnitudes of a graph's values, proven from its weights."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from chervil.ir import composites, dims, dtypes, ops
from chervil.ir.dims import Dim
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import Node, Value, sorted_nodes
from chervil.passes.constants import as_given, is_small, max_abs, number_in

_MAX_AXIS_LENGTH = 2**32  # no run has the memory for the scores of a longer one
_SLACK = 4  # more than the rounding errors of a long sum can add
_PRESERVING = (*ops.VIEWS, ops.Pad, ops.Concat, ops.Cast)
_SHRINKING = ("neg", "abs", "min", "max", "gelu", "gelu_tanh")
WITHIN_ONE = ("tanh", "sigmoid", "erf", "sin", "cos")
# Values with a smaller bound may be mostly subnormal. The upper limit allows for rounding errors.
_FLOAT16_BOUNDS = (1, 60000)


def finite_bounds(roots: Iterable[Node]) -> dict[Value, float]:
    """For the results of these nodes and all that they read. A finite bound also proves that no element is NaN."""
    bounds: dict[Value, float] = {}
    for node in sorted_nodes(roots):
        for value in node.outputs:
            bounds[value] = _rounded(_finite_bound(node, [bounds[x] for x in node.inputs]), value.dtype)
    return bounds


def fitting_float16(values: Collection[Value]) -> set[Value]:
    """Those that are proven not to overflow it."""
    bounds: dict[Value, float] = {}
    for node in sorted_nodes(x.node for x in values):
        bounds.update(dict.fromkeys(node.outputs, _bound_ignoring_nan(node, [bounds[x] for x in node.inputs])))
    low, high = _FLOAT16_BOUNDS
    return {x for x in values if low <= bounds[x] <= high}


def _rounded(bound: float, dtype: dtypes.DType) -> float:
    if not dtypes.is_float(dtype):
        return 1 if dtype == dtypes.BOOL else 2.0 ** (8 * dtype.itemsize) if dtypes.is_integer(dtype) else math.inf
    with np.errstate(all="ignore"):
        return math.inf if math.isnan(bound) else float(dtype.type(bound))


def _finite_bound(node: Node, operands: list[float]) -> float:
    """A bound on the magnitude of the result's elements. Infinity also stands for an element that may be NaN."""
    if math.inf in operands or node.op.is_effect or not dtypes.is_float(node.output.dtype):
        return math.inf
    match node.op:
        case ops.Constant(array):
            return max_abs(array)
        case ops.Gather():
            return operands[0]
        case ops.MatMul():
            return _SLACK * _max_size(node.inputs[0].shape[-1]) * math.prod(operands)
        case composites.Softmax():
            return 1
        case composites.Normalize(axis, epsilon) if epsilon > 2**-100:
            size = _max_size(node.output.shape[axis])
            squares = _rounded(_SLACK * size * 4 * operands[0] * operands[0], dtypes.compute_type(node.output.dtype))
            return _SLACK * math.sqrt(size) if squares < math.inf else math.inf
        case composites.Dequantize(_, _, zero):
            return (operands[0] + abs(zero)) * operands[1] + sum(operands[2:])
        case composites.Attention(scale) as attention:
            dots = _SLACK * _max_size(node.inputs[0].shape[-1]) * operands[0] * operands[1] * max(abs(scale), 1)
            finite = _rounded(dots + (attention.operands(operands).bias or 0), node.output.dtype) < math.inf
            return _SLACK * operands[2] if finite else math.inf
    return _pointwise_bound(node, operands)


def _pointwise_bound(node: Node, operands: list[float]) -> float:
    """For an elementwise function, a cast or a view, from finite bounds on its operands. Infinity for any other."""
    match node.op:
        case ops.Elementwise("where"):
            return max(operands[1:])
        case ops.Elementwise("add" | "sub"):
            return sum(operands)
        case ops.Elementwise("mul"):
            return math.prod(operands)
        case ops.Elementwise("div") if divisor := number_in(node.inputs[1]):
            return operands[0] / abs(divisor)
        case ops.Elementwise(function) if function in WITHIN_ONE:
            return 1
    return max(operands) if isinstance(node.op, _PRESERVING) or node.op.label in _SHRINKING else math.inf


def _max_size(size: Dim) -> float:
    return min(dims.bounds(size)[1], _MAX_AXIS_LENGTH)


def _bound_ignoring_nan(node: Node, operands: list[float]) -> float:
    """A bound on the magnitude of the elements that are not NaN."""
    match node.op:
        case ops.Constant(array) if node.output.dtype.kind == "f" and is_small(node.output.type):
            return float(np.abs(array).max(initial=0)) if not np.isnan(array).any() else math.inf
        case composites.Normalize(axis):
            return math.sqrt(dims.bounds(node.output.shape[axis])[1])
        case composites.Softmax():
            return 1
        case composites.Attention():
            return operands[2]
        case ops.Elementwise(function) if function in WITHIN_ONE:
            return 1
        case ops.Elementwise("where"):
            return max(operands[1:])
        case ops.MatMul() | ops.Conv() if isinstance(weights := as_given(node.inputs[1]).op, ops.Constant):
            if not operands[0] < math.inf:
                return math.inf
            array = weights.array
            gain = _max_abs_sum(array, tuple(range(1, array.ndim)) if isinstance(node.op, ops.Conv) else (-2,))
            return operands[0] * gain if gain < math.inf else math.inf
    if math.inf in operands or not operands or node.op.is_effect or node.output.dtype.kind != "f":
        return math.inf
    return _pointwise_bound(node, operands)


def _max_abs_sum(weights: Array, axes: tuple[int, ...]) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(weights).sum(axes, FLOAT32).max())
