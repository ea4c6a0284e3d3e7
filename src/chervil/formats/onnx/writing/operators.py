"""Each operator of the graph in ONNX."""

from collections.abc import Sequence

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building.common import full
from chervil.formats.onnx.writing import blocks, elements, flow, hosted, movement, windows
from chervil.formats.onnx.writing.idioms import idiom
from chervil.formats.onnx.writing.quantized import integer_operands
from chervil.formats.onnx.writing.types import opset_for, stand_in
from chervil.formats.writing import expansions
from chervil.formats.writing.translation import Scope, native
from chervil.ir import build, control, dtypes, ops
from chervil.ir.composites import Composite, Dequantize, Softmax
from chervil.ir.dtypes import INT64, DType
from chervil.ir.graph import Node, TensorType, Value
from chervil.ir.host import Host

_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "min": "ReduceMin", "max": "ReduceMax"}


def translate(scope: Scope, node: Node) -> Value | Sequence[Value]:
    match node.op:
        case control.If() as branch:
            return flow.branch(scope, node, branch)
        case control.Loop() as loop:
            return flow.loop(scope, node, loop)
        case Host() as host:
            results = hosted.call(node, host)
            scope.bind(results, host.free)
            return results
        case ops.Iota(length):
            return native("Range", node.types[0], *(build.sizes([n], ()) for n in (0, length, 1)))
    result, (x, *others) = node.types[0], node.inputs
    opset_for(result.dtype)
    if found := idiom(scope, node.output):
        return found
    if isinstance(node.op, ops.Cast):
        return elements.cast(x, result.dtype)
    if isinstance(node.op, ops.Bitcast):
        return elements.bit_cast(x, result.dtype)
    if isinstance(node.op, Dequantize):
        return blocks.table(scope, node.op, *node.inputs)
    data = others[0] if node.op.label == "where" else x
    if (dtype := stand_in(node.op.label, data.dtype)) != data.dtype:
        return _computed_as(node, dtype)
    if 0 in result.shape and not isinstance(node.op, ops.Broadcast | ops.Reshape):
        return full(result.shape, 0, result.dtype)
    match node.op:
        case ops.Elementwise(function):
            return elements.elementwise(node, function)
        case ops.Reshape(shape):
            return movement.reshape(x, shape)
        case ops.Transpose(perm):
            return native("Transpose", result, x, perm=perm) if perm else x
        case ops.Broadcast(shape):
            return movement.broadcast(x, shape)
        case ops.Slice() as cut:
            return movement.sliced(cut, x)
        case ops.Pad(pads):
            return native("Pad", result, x, build.sizes([pair[side] for side in (0, 1) for pair in pads]), others[0])
        case ops.Concat(axis):
            return native("Concat", result, *node.inputs, axis=axis)
        case ops.Gather(0) if len(others) == 1 and (rows := blocks.gathered_rows(scope, x, others[0])):
            return rows
        case ops.Gather(axis):
            return movement.gather(result, x, others, axis)
        case ops.Scatter(function):
            return movement.scatter(node, function)
        case ops.Reduce(function, axes):
            return _reduce(result, function, x, axes) if axes else x
        case ops.Cumulative("add", axis):
            return native("CumSum", result, x, build.constant(axis, INT64))
        case ops.Cumulative(function, axis):
            return expansions.cumulative_by_doubling(function, x, axis)
        case ops.MatMul():
            return _matmul(result, x, others[0])
        case ops.Conv() as conv:
            return windows.convolution(conv, x, others[0])
        case ops.Pool() as pool:
            return windows.pool(pool, x)
        case Softmax(axis):
            return native("Softmax", result, x, axis=axis)
        case Composite() as composite:
            return composite.decompose(*node.inputs)
    raise UnsupportedError(f"the operator {node.op.label}")


def _computed_as(node: Node, dtype: DType) -> Value:
    x, function = node.inputs[0], getattr(node.op, "function", None)
    if function in ("min", "max") and x.dtype == "uint64":
        return _as_int64(node)
    if function in ("min", "max") and isinstance(node.op, ops.Reduce) and dtypes.is_integer(dtype):
        # Reducing nothing must give the end of this type's range, and not of the wider one's.
        wide = build.apply(node.op, build.cast(x, dtype))
        return build.cast(build.elementwise(function, wide, int(dtypes.identity_of(function, x.dtype))), x.dtype)
    return expansions.computed_as(node, dtype)


def _as_int64(node: Node) -> Value:
    """With its top bit flipped, a uint64 orders correctly as an int64."""
    top = int(np.iinfo(INT64).min)
    data = 2 if isinstance(node.op, ops.Scatter) else 1
    operands = [*(build.elementwise("xor", build.cast(x, INT64), top) for x in node.inputs[:data]), *node.inputs[data:]]
    return build.cast(build.elementwise("xor", build.apply(node.op, *operands), top), node.output.dtype)


def _reduce(result: TensorType, function: ops.Reduction, x: Value, axes: Sequence[int]) -> Value:
    counts = function == "add" and isinstance(x.op, ops.Cast) and x.node.inputs[0].dtype == dtypes.BOOL
    if function in ("add", "mul") and dtypes.is_integer(x.dtype) and not counts:
        # ONNX Runtime reduces integers as floats, which round and do not wrap. Its running sums are exact.
        for axis in axes:
            pads = [(int(i == axis), 0) for i in range(x.rank)]
            padded = build.pad(x, pads, dtypes.identity_of(function, x.dtype))
            running = build.apply(ops.Cumulative(function, axis), padded)
            x = build.slice_axis(running, axis, x.shape[axis], 1)
        return x
    y = native(_REDUCTIONS[function], result, x, build.sizes(axes))
    if function in ("min", "max") and dtypes.is_float(x.dtype):
        return build.add(y, build.reduce("add", movement.only_nans(x), axes))
    return y


def _matmul(result: TensorType, a: Value, b: Value) -> Value:
    if operands := integer_operands(a, b, -1 if b.rank == 2 else None, is_matmul=True):
        return native("MatMulInteger", result, *operands)
    return blocks.matmul_n_bits(result, a, b) or native("MatMul", result, a, b)
