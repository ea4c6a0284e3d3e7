"""`Tensor`, and the functions that make one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import Data
from chervil.eager import dlpack, indexing, operators, transfer, views
from chervil.eager.operators import Operand
from chervil.eager.promotion import checked_dtype
from chervil.eager.protocol import Handler, Ints, View
from chervil.eager.registry import open_handler
from chervil.errors import InputError, UnsupportedError
from chervil.ir.dtypes import Array, DType, name_of
from chervil.runtime.request.inputs import show

Axes: TypeAlias = int | Sequence[int] | None

_MAX_SHOWN = 1000


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    return lambda self: Tensor(operators.unary(function, self._view))


def _binary(function: str, is_swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if (operand := _operand(other, self._view.handler)) is None:
            return NotImplemented
        a, b = (operand, self._view) if is_swapped else (self._view, operand)
        if function != "matmul":
            return Tensor(operators.binary(function, a, b))
        if not isinstance(a, View) or not isinstance(b, View):
            raise InputError("@ multiplies matrices; use * for a number")
        return Tensor(operators.matmul(a, b))

    return method


def _both_ways(function: str) -> tuple[Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor]]:
    return _binary(function), _binary(function, is_swapped=True)


class Tensor:
    """An immutable array on a device, made by `chervil.tensor`. Its operators run at once, on that device.

    Only the launch of a CUDA kernel gives a tensor other values, and then its copies and views keep the old ones.
    """

    __slots__ = ("__weakref__", "_view")
    # NumPy then leaves `array + tensor` to the tensor, and refuses `np.exp(tensor)` rather than run it on the host.
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, view: View) -> None:
        if type(view) is not View:
            raise InputError("a Tensor is made by the function chervil.tensor")
        self._view = view

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, not bytes."""
        return self._view.strides

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def device(self) -> str:
        return self._view.handler.name

    # Leaving the device

    def to(self, device: str) -> Tensor:
        """The same values on that device."""
        view = transfer.to_handler(self._view, open_handler(device))
        return self if view is self._view else Tensor(view)

    def numpy(self) -> Array:
        """A new row-major array, which the caller may change."""
        return self._view.handler.download(self._view)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise InputError(f"only a tensor of one element is a number, and this one has the shape {show(self.shape)}")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        shared = None if copy else self._view.handler.host_view(self._view)
        if copy is False and (shared is None or (dtype is not None and dtype != self.dtype)):
            raise ValueError(f"this tensor on {self.device!r} can become such an array only by a copy")
        return np.asarray(self.numpy() if shared is None else shared, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._view.handler)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self._view, stream, max_version, dl_device, copy)

    def __chervil_input__(self, device: Device | None) -> Data:
        """As a model's input. What is in that device's memory stays there."""
        handler = self._view.handler
        is_there = device is not None and handler.device.shares_memory(device)
        dense: Data = handler.dense(self._view) if is_there else np.asarray(self)
        return dense

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), self.device)

    def __copy__(self) -> Tensor:
        return Tensor(self._view)

    def __deepcopy__(self, memo: object) -> Tensor:
        return Tensor(self._view)

    def __repr__(self) -> str:
        values = "..."
        if 0 < self.size <= _MAX_SHOWN:
            values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, shape={self.shape}, dtype={name_of(self.dtype)}, device={self.device!r})"

    # Views

    def __len__(self) -> int:
        if not self.shape:
            raise InputError("a tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return isinstance(found := self == value, Tensor) and bool(found.any())

    def __getitem__(self, key: Any) -> Tensor:
        parts = [view_of(x) if isinstance(x, Tensor) else x for x in (key if isinstance(key, tuple) else (key,))]
        return Tensor(indexing.indexed(self._view, parts))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise InputError("a tensor cannot be changed; make a new one, as with chervil.where")

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """One size may be -1. It copies only where no strides can give the shape."""
        return Tensor(operators.reshape(self._view, _integers(shape[0] if len(shape) == 1 else shape, "a shape")))

    def transpose(self, *axes: int | Sequence[int] | None) -> Tensor:
        """The axes in this order, or reversed."""
        order = axes[0] if len(axes) == 1 else axes or None
        return Tensor(operators.transpose(self._view, None if order is None else _integers(order, "axes")))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def broadcast_to(self, shape: int | Sequence[int]) -> Tensor:
        return Tensor(views.broadcast(self._view, views.checked_shape(_integers(shape, "a shape"))))

    # Operators

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("and")
    __or__, __ror__ = _both_ways("or")
    __xor__, __rxor__ = _both_ways("xor")
    __lshift__, __rlshift__ = _both_ways("shl")
    __rshift__, __rrshift__ = _both_ways("shr")
    __lt__, __gt__ = _both_ways("lt")
    __le__, __ge__ = _both_ways("le")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("not")

    exp, log, sqrt, erf = _unary("exp"), _unary("log"), _unary("sqrt"), _unary("erf")
    sin, cos, tanh, sigmoid = _unary("sin"), _unary("cos"), _unary("tanh"), _unary("sigmoid")
    floor, ceil, round = _unary("floor"), _unary("ceil"), _unary("round")

    def __pos__(self) -> Tensor:
        return self

    def astype(self, dtype: Any) -> Tensor:
        return Tensor(operators.cast(self._view, checked_dtype(dtype)))

    def maximum(self, other: Any) -> Tensor:
        return Tensor(operators.binary("max", self._view, _expect_operand(other, self._view.handler)))

    def minimum(self, other: Any) -> Tensor:
        return Tensor(operators.binary("min", self._view, _expect_operand(other, self._view.handler)))

    def softmax(self, axis: int = -1) -> Tensor:
        return Tensor(operators.softmax(self._view, *_integers([axis], "an axis")))

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("mean", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("min", axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("any", axis, keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce("all", axis, keepdims)

    def _reduce(self, function: str, axis: Axes, keepdims: bool) -> Tensor:
        axes = None if axis is None else _integers(axis, "axes")
        return Tensor(operators.reduce(function, self._view, axes, keepdims))


def view_of(x: Tensor) -> View:
    return x._view  # noqa: SLF001


def assign(x: Tensor, values: Tensor) -> None:
    """For the launch of a CUDA kernel, the only thing that changes a tensor."""
    x._view = view_of(values)  # noqa: SLF001


def wrapper_for(device: Device) -> Callable[[Data], Tensor]:
    """Makes tensors of a model's outputs on this device."""
    if device.capabilities.tensors is None:
        problem = f"as_tensors is not supported on {device.title}, which holds no Tensors"
        raise UnsupportedError(f"{problem}; its outputs are arrays")
    handler = open_handler(device.name)
    return lambda output: Tensor(handler.adopt(output))


def tensor(data: Any, device: str = "cpu", dtype: Any = None) -> Tensor:
    """The values of an array, a number, nested lists, a Tensor or any DLPack producer, on a device.

    Later changes to `data` do not reach the tensor. An array keeps its type, and Python's floats become float32.
    """
    handler, wanted = open_handler(device), None if dtype is None else checked_dtype(dtype)
    if not isinstance(data, Tensor):
        return Tensor(transfer.from_data(data, handler, wanted))
    if wanted is None or wanted == data.dtype:
        return Tensor(transfer.to_handler(view_of(data), handler))
    if view_of(data).handler is handler:
        return data.astype(wanted)
    return Tensor(transfer.from_data(np.asarray(data), handler, wanted))


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """The elements of `a` where the condition holds, else those of `b`. At least one of the three is a Tensor."""
    handler = next((view_of(x).handler for x in (condition, a, b) if isinstance(x, Tensor)), None)
    if handler is None:
        raise InputError("where needs a Tensor among its operands, to know the device")
    test, *choices = (_expect_operand(x, handler) for x in (condition, a, b))
    return Tensor(
        operators.where(test if isinstance(test, View) else transfer.from_data(bool(test), handler), *choices)
    )


def _operand(value: Any, handler: Handler) -> Operand | None:
    if isinstance(value, Tensor):
        return view_of(value)
    if isinstance(value, np.generic):  # else `x * np.sqrt(2)` would be float64
        value = value.item()
    for kind in (float, bool, int):
        if isinstance(value, kind):
            return kind(value)
    return transfer.from_data(value, handler) if isinstance(value, np.ndarray | list | tuple) else None


def _expect_operand(value: Any, handler: Handler) -> Operand:
    if (operand := _operand(value, handler)) is None:
        raise InputError(f"an operand is a Tensor, a number, an array or a list, not {type(value).__name__}")
    return operand


def _integers(given: Any, what: str) -> Ints:
    try:
        is_list = isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0
        return tuple(map(operator.index, given if is_list else (given,)))
    except TypeError:
        raise InputError(f"{what} must be given in integers, not {given!r:.80}") from None
