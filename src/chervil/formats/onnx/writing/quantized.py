"""Finds quantisation among the graph's casts and arithmetic, so that weights stay small in a consumer's memory."""

import numpy as np

from chervil.formats.writing.functions import array_of
from chervil.formats.writing.translation import Native, Scope, native
from chervil.frozen import frozen
from chervil.ir import build, dims, dtypes, ops, scalars
from chervil.ir.dtypes import FLOAT32, INT32, Array, DType
from chervil.ir.graph import Value
from chervil.ir.permuting import transposed

_BYTES = ("int8", "uint8")
_INT8, _UINT8 = map(dtypes.from_name, _BYTES)
# On x86 without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in a saturating int16. These weights fit it.
_MAX_REDUCED_WEIGHT = 64
_MAX_INTEGER_K = 2**31 // 255**2
# ONNX Runtime propagates DequantizeLinear through these.
_PROPAGATING = (ops.Reshape, ops.Transpose, ops.Slice, ops.Pool)


@frozen
class _Centred:
    """Quantised values minus a zero point, which has their type and broadcasts to them."""

    values: Value
    zero: Value


def _centred(x: Value, kinds: tuple[str, ...] = _BYTES) -> _Centred | None:
    """Of an int32 or a float32."""
    if isinstance(x.op, ops.Transpose) and (inner := _centred(x.node.inputs[0], kinds)):
        return _Centred(transposed(inner.values, x.op.perm), transposed(inner.zero, x.op.perm))
    if x.op == ops.Cast(FLOAT32) and x.node.inputs[0].dtype == INT32:
        x = x.node.inputs[0]
    whole, zero = x.node.inputs if x.op == ops.Elementwise("sub") else (x, build.constant(0))
    if whole.shape != x.shape:
        return None
    for name in kinds:
        dtype = dtypes.from_name(name)
        if (values := _narrowed(whole, dtype)) and (point := _narrowed(zero, dtype)):
            return _Centred(values, point)
    return None


def _uncentred(x: Value, axis: int | None = None) -> _Centred | None:
    """Of int32 weights whose zero point was folded into them. It may have varied along the axis."""
    if (array := array_of(x)) is None:
        return None
    zero = -array.min(initial=0, keepdims=True).astype(np.int64)
    if axis is not None and array.max(initial=0) + zero > 255:
        zero = -array.min(tuple(i for i in range(x.rank) if i != axis % x.rank), initial=0, keepdims=True)
    values, point = (_narrowed(build.constant(y), _UINT8) for y in (array + zero, zero))
    return _Centred(values, point) if values and point else None


def _constant(x: Value) -> Array | None:
    """A graph that is not optimised reshapes a per-channel parameter to line it up."""
    if isinstance(x.op, ops.Reshape) and (array := _constant(x.node.inputs[0])) is not None:
        return None if dims.symbols_of(*x.shape) else array.reshape([n for n in x.shape if isinstance(n, int)])
    return array_of(x)


def _narrowed(x: Value, dtype: DType) -> Value | None:
    """The same numbers in a quantised type."""
    if isinstance(x.op, ops.Reshape) and (inner := _narrowed(x.node.inputs[0], dtype)):
        return build.reshape(inner, x.shape)
    if isinstance(x.op, ops.Cast):
        return x.node.inputs[0] if x.node.inputs[0].dtype == dtype else None
    if (array := array_of(x)) is None:
        return None
    values = scalars.cast(array, dtype)
    return build.constant(values) if np.array_equal(scalars.widened(values), array) else None


def dequantization(scope: Scope, y: Value) -> Value | None:
    """None also where ONNX Runtime would take it as permission to change a matmul's result."""
    if (found := _dequantization(y)) is None or array_of(found.node.inputs[0]) is not None:
        return found
    readers = [y]
    for x in readers:
        for node in scope.graph.users.get(x, ()):
            if isinstance(node.op, _PROPAGATING):
                readers.append(node.output)
            elif isinstance(node.op, ops.MatMul | ops.Conv) and not _may_be_fused(node.output):
                return None
    return found


def _may_be_fused(y: Value) -> bool:
    """Whether ONNX Runtime can be left to turn a float matmul or convolution into an integer one.

    It would quantise float weights for that, and take any vector of scales for those of the output channels. It would
    also saturate with a signed second operand in those that our optimiser leaves, whose K is too large for int32.
    """
    a, b = y.node.inputs
    if not (left := _behind_views(a)) or not (right := _behind_views(b)):
        return False
    (_, a_axis), (dtype, b_axis), is_conv = left, right, isinstance(y.op, ops.Conv)
    if a_axis is not None or b_axis not in (None, 0 if is_conv else b.rank - 1):
        return False
    return dtype == _UINT8 or dims.at_most(dims.product(b.shape[1:]) if is_conv else b.shape[-2], _MAX_INTEGER_K)


def _behind_views(x: Value) -> tuple[DType, int | None] | None:
    """For a dequantised tensor: its quantised type, and the axis that its scale varies along (-1 if unknown)."""
    views = []
    while isinstance(x.op, _PROPAGATING):
        views.append(x.op)
        x = x.node.inputs[0]
    if (found := _dequantization(x)) is None:
        return None
    assert isinstance(found.op, Native)
    axis = found.op.attributes.get("axis")
    for view in views[::-1] if axis is not None else ():
        axis = view.perm.index(axis) if isinstance(view, ops.Transpose) and axis in view.perm else -1
    return found.node.inputs[0].dtype, axis


def _dequantization(y: Value) -> Value | None:
    for x, scale in (y.node.inputs, y.node.inputs[::-1]) if y.op == ops.Elementwise("mul") else ():
        is_data = x.dtype == FLOAT32 and x.shape == y.shape and array_of(x) is None
        if is_data and (found := _centred(x, (*_BYTES, "int4", "uint4"))):
            return _linear("DequantizeLinear", y, found.values, _constant(scale), _constant(found.zero))
    return None


def quantization(y: Value) -> Value | None:
    """For cast(round(x / scale) + zero)."""
    (whole,), zero = y.node.inputs, build.constant(0)
    if y.dtype not in _BYTES or whole.dtype != FLOAT32:
        return None
    if whole.op == ops.Elementwise("add"):
        whole, zero = whole.node.inputs
    if whole.op != ops.Elementwise("round") or (point := _narrowed(zero, y.dtype)) is None:
        return None
    x, scale = whole.node.inputs[0], build.constant(1, FLOAT32)
    if x.op == ops.Elementwise("div") and _constant(x.node.inputs[1]) is not None:
        x, scale = x.node.inputs
    return _linear("QuantizeLinear", y, x, _constant(scale), _constant(point)) if x.shape == y.shape else None


def _linear(name: str, y: Value, x: Value, scale: Array | None, zero: Array | None) -> Value | None:
    if scale is None or zero is None or not np.all(np.isfinite(scale) & (scale > 0)):
        return None
    pair = np.broadcast_arrays(scale, zero)
    axes = [axis for axis, size in enumerate(pair[0].shape) if size != 1]
    if len(axes) > 1:
        return None
    parameters = (build.constant(array.reshape(-1 if axes else ())) for array in pair)
    return native(name, y.type, x, *parameters, **({"axis": axes[0]} if axes else {}))


def integer_operands(a: Value, b: Value, axis: int | None = None, *, is_matmul: bool = False) -> list[Value] | None:
    """For an 8-bit matmul or convolution: the quantised operands, then their zero points. `b`'s may be per-axis.

    Both get one signedness, since ONNX Runtime's mixed kernels saturate. Only reduced-range weights keep theirs.
    """
    if a.dtype != INT32:
        return None
    left, right = _centred(a) or _uncentred(a), _centred(b) or _uncentred(b, axis)
    if not left or not right:
        return None
    if left.values.dtype != right.values.dtype and not (is_matmul and _is_reduced_range(right.values)):
        left, right = (_flipped(left), right) if array_of(left.values) is not None else (left, _flipped(right))
    first, second = _zero_point(left, None), _zero_point(right, axis)
    return [left.values, right.values, first, second] if first and second else None


def _is_reduced_range(values: Value) -> bool:
    if values.dtype != _INT8 or (array := array_of(values)) is None:
        return False
    return max(-int(array.min(initial=0)), int(array.max(initial=0))) <= _MAX_REDUCED_WEIGHT


def _flipped(x: _Centred) -> _Centred:
    """The same differences, between bytes of the other signedness."""
    dtype, offset = (_UINT8, 128) if x.values.dtype == _INT8 else (_INT8, -128)

    def shifted(values: Value) -> Value:
        if (array := _constant(values)) is not None:
            return build.constant((array.view(_UINT8) ^ 128).view(dtype))
        return build.cast(build.add(build.cast(values, INT32), offset), dtype)

    return _Centred(shifted(x.values), shifted(x.zero))


def _zero_point(x: _Centred, axis: int | None) -> Value | None:
    """As a scalar, or as a vector if it varies along the axis that may have one."""
    zero, array = x.zero, _constant(x.zero)
    if array is not None and array.size and np.all(array == array.flat[0]):
        return build.constant(array.flat[0])
    if zero.type.size == 1:
        return build.reshape(zero, ())
    return build.reshape(zero, (zero.type.size,)) if axis is not None and zero.type.size == zero.shape[axis] else None
