"""Questions that rules ask about constants."""

import numpy as np

from chervil.ir import dtypes, ops, scalars
from chervil.ir.dtypes import Array, DType
from chervil.ir.graph import TensorType, Value

SMALL_BYTES = 1 << 16


def is_small(tensor: TensorType) -> bool:
    """Whether a constant of this type costs so little that it may be made or copied freely."""
    size = tensor.size
    return isinstance(size, int) and size * tensor.dtype.itemsize <= SMALL_BYTES


def every_value(dtype: DType) -> Array:
    """Of a type that takes one byte. Some may repeat."""
    raw = np.arange(2 if dtype == dtypes.BOOL else 256, dtype=np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        return scalars.cast(raw, dtype)


def array_of(value: Value) -> Array:
    assert isinstance(value.op, ops.Constant)
    return value.op.array


def stored(array: Array) -> Array:
    """The array without the repeats that a stride of zero makes."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def max_abs(array: Array) -> float:
    """It is NaN if an element is, and makes no copy of large weights."""
    with np.errstate(all="ignore"):
        return float(np.maximum(stored(array).max(initial=0), -stored(array).min(initial=0)))


def is_implicit_upcast(value: Value) -> bool:
    """Whether this is a 16-bit operand of arithmetic that was moved to float32."""
    return isinstance(value.op, ops.Cast) and value.op.implicit and value.dtype == dtypes.FLOAT32


def as_given(value: Value) -> Value:
    """An operand in the type that the model gave it."""
    return value.node.inputs[0] if is_implicit_upcast(value) else value


def number_in(value: Value) -> float | None:
    """The number that fills a constant, if one does. Zeros of both signs are two numbers."""
    value = as_given(value)
    if not isinstance(value.op, ops.Constant) or not value.op.array.size or value.dtype == dtypes.OBJECT:
        return None
    array = value.op.array
    if array.size > 1:
        bits = stored(array).view(f"u{array.itemsize}")
        if bits.flat[0] != bits.flat[-1] or np.any(bits != bits.flat[0]):
            return None
    number: float = array.item(0)
    return number
