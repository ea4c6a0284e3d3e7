"""The eager operators, with NumPy's meaning. They settle types, shapes and empty cases; a handler does the rest."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from chervil.eager import views
from chervil.eager.promotion import working_type
from chervil.eager.protocol import Handler, Ints, View
from chervil.errors import DeviceError, InputError
from chervil.ir import dtypes
from chervil.ir.dtypes import BOOL, DType, name_of
from chervil.ir.strides import row_major
from chervil.runtime.request.inputs import show

# A number is exactly a bool, an int or a float.
Operand: TypeAlias = View | float

_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_ON_BOOLS = {"add": "or", "mul": "and"}
_ROUNDINGS = ("floor", "ceil", "round")


def handler_for(operands: Sequence[Operand]) -> Handler:
    first, *others = [x.handler for x in operands if isinstance(x, View)]
    for other in others:
        if other is not first:
            if other.name == first.name:
                raise DeviceError(f"one of the tensors is from before the device {first.name!r} was lost")
            raise InputError(f"the tensors are on {first.name!r} and {other.name!r}; move one with its method `to`")
    return first


def empty(handler: Handler, dtype: DType, shape: Ints) -> View:
    return handler.upload(np.empty(shape, dtype))


def cast(x: View, dtype: DType) -> View:
    if x.dtype == dtype:
        return x
    return x.handler.elementwise("cast", dtype, [x]) if x.size else empty(x.handler, dtype, x.shape)


def unary(function: str, x: View) -> View:
    dtype = working_type(function, x.dtype)
    if (function in _ROUNDINGS and not dtypes.is_float(dtype)) or (function == "abs" and dtype.kind in "bu"):
        return x
    return empty(x.handler, dtype, x.shape) if 0 in x.shape else x.handler.elementwise(function, dtype, [x])


def binary(function: str, a: Operand, b: Operand) -> View:
    handler, dtype = handler_for((a, b)), _working_type(function, a, b)
    if function in _COMPARISONS and dtypes.is_integer(dtype) and not (isinstance(a, View) and isinstance(b, View)):
        x, number = (a, b) if isinstance(a, View) else (b, a)
        assert isinstance(x, View) and not isinstance(number, View)
        if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:  # so every element compares as 0 does
            answer = _COMPARISONS[function](*((0, number) if x is a else (number, 0)))
            return _full(handler, answer, BOOL, x.shape)
    operands = _broadcast_operands(handler, dtype, a, b)
    if 0 in (shape := operands[0].shape):
        return empty(handler, BOOL if function in _COMPARISONS else dtype, shape)
    if function == "pow":
        function, operands = _power(dtype, operands, b)
    elif function in _ON_BOOLS and dtype == BOOL:
        function = _ON_BOOLS[function]
    return handler.elementwise(function, dtype, operands)


def where(condition: View, a: Operand, b: Operand) -> View:
    handler, dtype = handler_for((condition, a, b)), _working_type("where", a, b)
    choices = [cast(x, dtype) if isinstance(x, View) else x for x in (a, b)]
    operands = _broadcast_operands(handler, dtype, cast(condition, BOOL), *choices)
    return handler.where(*operands) if operands[0].size else empty(handler, dtype, operands[0].shape)


def reduce(function: str, x: View, axes: Ints | None, keepdims: bool) -> View:
    """The function is "sum", "mean", "max", "min", "any" or "all"."""
    axes = tuple(range(len(x.shape))) if axes is None else tuple(sorted(views.checked_axes(axes, x.shape)))
    dtype = BOOL if function in ("any", "all") else working_type(function, x.dtype)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes)
    if 0 not in x.shape:
        result = x.handler.reduce({"any": "max", "all": "min"}.get(function, function), dtype, [x], axes)
        return result.as_strided(shape, row_major(shape)) if keepdims else result
    if function in ("max", "min") and any(x.shape[axis] == 0 for axis in axes):
        raise InputError(f"there is no {function} of no elements, as along the axes {show(axes)} of {show(x.shape)}")
    return _full(x.handler, math.nan if function == "mean" else function == "all", dtype, shape)


def softmax(x: View, axis: int) -> View:
    dtype, (axis,) = working_type("softmax", x.dtype), views.checked_axes((axis,), x.shape)
    return x.handler.softmax(dtype, x, axis) if x.size else empty(x.handler, dtype, x.shape)


def matmul(a: View, b: View) -> View:
    handler, dtype = handler_for((a, b)), working_type("matmul", a.dtype, b.dtype)
    problem = None
    if not a.shape or not b.shape:
        problem = "each needs an axis; use * for a number"
    elif a.shape[-1] != b.shape[-min(len(b.shape), 2)]:
        problem = "the inner sizes differ"
    elif any(1 != m != n != 1 for m, n in zip(a.shape[-3::-1], b.shape[-3::-1])):
        problem = "the leading axes do not broadcast together"
    if problem:
        raise InputError(f"cannot multiply matrices of the shapes {show(a.shape)} and {show(b.shape)}: {problem}")
    batch = views.common_shape(a.shape[:-2], b.shape[:-2])
    shape = views.checked_shape((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]))
    if 0 in a.shape or 0 in b.shape:
        return _full(handler, 0, dtype, shape)
    if len(a.shape) > 1 and len(b.shape) > 1:
        return handler.matmul(dtype, views.broadcast(a, batch + a.shape[-2:]), views.broadcast(b, batch + b.shape[-2:]))
    # A vector reads each element of the matrix once, so packing that would not pay.
    if len(b.shape) == 1:
        return handler.reduce("sum", dtype, _broadcast_operands(handler, dtype, a, b), (len(a.shape) - 1,))
    column = a.as_strided((*a.shape, 1), (*a.strides, 0))
    return handler.reduce("sum", dtype, _broadcast_operands(handler, dtype, column, b), (len(b.shape) - 2,))


def reshape(x: View, sizes: Ints) -> View:
    """One size may be -1."""
    shape = sizes
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        shape = tuple(x.size // known if size == -1 else size for size in sizes)
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise InputError(f"cannot reshape {show(x.shape)} to {show(sizes)}")
    view = views.reshaped(x, views.checked_shape(shape))
    return x.handler.copy(x).as_strided(shape, row_major(shape)) if view is None else view


def transpose(x: View, axes: Ints | None) -> View:
    if axes is not None and len(axes) != len(x.shape):
        raise InputError(f"{show(axes)} does not list each axis of the shape {show(x.shape)}")
    return views.transposed(x, range(len(x.shape))[::-1] if axes is None else views.checked_axes(axes, x.shape))


def _working_type(function: str, *operands: Operand) -> DType:
    kinds: list[Any] = [x.dtype if isinstance(x, View) else type(x) for x in operands]
    return working_type(function, *kinds)


def _number(handler: Handler, number: float, dtype: DType) -> View:
    """It is data, and no part of a kernel."""
    try:
        return View(handler, np.array([float(number) if dtypes.is_float(dtype) else number], dtype), dtype, (), ())
    except OverflowError:
        raise InputError(f"the number is out of range for {name_of(dtype)}; convert the tensor with astype") from None


def _full(handler: Handler, number: float, dtype: DType, shape: Ints) -> View:
    if 0 in shape:
        return empty(handler, dtype, shape)
    return handler.copy(views.broadcast(_number(handler, number, dtype), shape))


def _broadcast_operands(handler: Handler, dtype: DType, *operands: Operand) -> list[View]:
    typed = [x if isinstance(x, View) else _number(handler, x, dtype) for x in operands]
    shape = views.common_shape(*[x.shape for x in typed])
    return [views.broadcast(x, shape) for x in typed]


def _power(dtype: DType, operands: list[View], exponent: Operand) -> tuple[str, list[View]]:
    if not isinstance(exponent, View) and exponent == 2:
        return "mul", operands[:1] * 2
    if dtypes.is_float(dtype):
        return ("sqrt", operands[:1]) if not isinstance(exponent, View) and exponent == 0.5 else ("pow", operands)
    if isinstance(exponent, View):
        low, high = (exponent.handler.download(reduce(end, exponent, None, False)).item() for end in ("min", "max"))
    else:
        low = high = exponent
    if low < 0:
        raise InputError(f"an integer has no power of {low}; convert the tensor to floats with astype")
    return "pow_below_64" if high < 64 else "pow_of_integers", operands
