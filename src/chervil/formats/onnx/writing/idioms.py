"""Groups of nodes that are one operator in ONNX. Its consumers look for these forms, and are slow or fail without."""

from collections.abc import Iterator

import numpy as np

from chervil.formats.onnx.writing import blocks, quantized, windows
from chervil.formats.writing.functions import array_of
from chervil.formats.writing.translation import Scope, native
from chervil.ir import build, dims, ops
from chervil.ir.composites import Normalize
from chervil.ir.graph import Value

_MUL, _MAX = ops.Elementwise("mul"), ops.Elementwise("max")


def idiom(scope: Scope, y: Value) -> Value | None:
    if isinstance(y.op, ops.Cast):
        return quantized.quantization(y)
    if y.dtype not in ("float16", "float32"):
        return None
    if isinstance(y.op, Normalize):
        return _layer_normalization(y)
    if isinstance(y.op, ops.Elementwise) and y.op.function in _BY_FUNCTION:
        for x, other in _with_constant(y):
            if found := _BY_FUNCTION[y.op.function](scope, x, other):
                return found
    return quantized.dequantization(scope, y)


def _with_constant(y: Value) -> Iterator[tuple[Value, Value]]:
    """Its operands, if one has its shape and the other is constant. A divisor stays second."""
    a, b = y.node.inputs
    for x, other in [(a, b)] if y.op.label == "div" else [(a, b), (b, a)]:
        if x.shape == y.shape and array_of(other) is not None:
            yield x, other


def _number(x: Value) -> float | None:
    array = array_of(x)
    return float(array.item()) if array is not None and array.size == 1 else None


def _vector(x: Value, like: Value, axis: int) -> Value | None:
    """A constant that lines up with `like`, and varies along that axis alone."""
    array, size = array_of(x), like.shape[axis]
    if array is None or not isinstance(size, int) or not (array.size == 1 or array.size == array.shape[axis] == size):
        return None
    return build.constant(np.broadcast_to(array.reshape(-1), size))


def _match_add(scope: Scope, x: Value, shift: Value) -> Value | None:
    if not scope.is_read_once(x):
        return None
    if isinstance(x.op, ops.Conv) and (bias := _vector(shift, x, -1 if x.op.channels_last else 1)):
        return windows.convolution(x.op, *x.node.inputs, bias)
    is_gemm = isinstance(x.op, ops.MatMul) and x.rank == 2 and not blocks.matmul_n_bits(x.type, *x.node.inputs)
    if is_gemm and (bias := _vector(shift, x, 1)):
        return native("Gemm", x.type, *x.node.inputs, bias)
    for inner, factor in _with_constant(x) if x.op == _MUL else ():
        if scope.is_read_once(inner):
            return _layer_normalization(inner, factor, shift)
    return _layer_normalization(x, None, shift)


def _layer_normalization(x: Value, factor: Value | None = None, shift: Value | None = None) -> Value | None:
    if not (isinstance(x.op, Normalize) and x.op.centred and x.op.axis == x.rank - 1 and x.shape[-1] != 0):
        return None
    vectors = [_vector(y, x, -1) for y in (factor or build.constant(1, x.dtype), shift) if y]
    if not all(vectors):
        return None
    return native("LayerNormalization", x.type, *x.node.inputs, *filter(None, vectors), epsilon=float(x.op.epsilon))


def _match_mul(scope: Scope, x: Value, factor: Value) -> Value | None:
    if not scope.is_read_once(x):
        return None
    return _layer_normalization(x, factor) or _mean(x, 1 / (_number(factor) or np.inf))


def _match_div(scope: Scope, x: Value, divisor: Value) -> Value | None:
    return _mean(x, _number(divisor) or 0) if scope.is_read_once(x) else None


def _mean(total: Value, count: float) -> Value | None:
    if isinstance(total.op, ops.Pool) and total.op.function == "add" and dims.product(total.op.taps) == count:
        return windows.pooled(total.op, total.node.inputs[0])
    if isinstance(total.op, ops.Reduce) and total.op.function == "add":
        (x,), axes = total.node.inputs, total.op.axes
        if dims.product(x.shape[axis] for axis in axes) == count > 0:
            return native("ReduceMean", total.type, x, build.sizes(axes))
    return None


def _match_max(scope: Scope, x: Value, low: Value) -> Value | None:
    return native("Relu", x.type, x) if _number(low) == 0 else None


def _match_min(scope: Scope, x: Value, high: Value) -> Value | None:
    for inner, low in _with_constant(x) if x.op == _MAX and scope.is_read_once(x) else ():
        minimum, maximum = _number(low), _number(high)
        if minimum is not None and maximum is not None and minimum <= maximum:
            return native("Clip", x.type, inner, *(build.constant(n, x.dtype) for n in (minimum, maximum)))
    return None


_BY_FUNCTION = {"add": _match_add, "mul": _match_mul, "div": _match_div, "max": _match_max, "min": _match_min}
