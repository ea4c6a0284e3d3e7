"""Checks a request against the inputs that the model declares."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from chervil.devices.device import Device
from chervil.devices.executable import Data, OnDevice
from chervil.errors import InputError, listed
from chervil.formats.model import TensorInfo
from chervil.ir import dtypes
from chervil.ir.dtypes import Array
from chervil.runtime.options import Shapes
from chervil.runtime.request.objects import object_array

# The shape of each input of one request, in the order of the plan's inputs.
Sizes: TypeAlias = Mapping[str, tuple[int, ...]]


class Inputs:
    """`declared` is what the model says, and `accepted` is that narrowed or overridden by the option `shapes`."""

    def __init__(
        self,
        required: Sequence[TensorInfo],
        optional: Sequence[TensorInfo],
        fixed: Shapes | None,
        device: Device | None = None,
    ) -> None:
        self._device = device
        self.required = tuple(info.name for info in required)
        self.declared = {info.name: info for info in (*required, *optional)}
        self.accepted = dict(self.declared)
        self._dtypes = {name: info.dtype for name, info in self.declared.items()}
        self.required_set = frozenset(self.required)
        self.expect_known(fixed or {})
        for name, shape in (fixed or {}).items():
            self.accepted[name] = self.overridden(name, shape)
        self.variables = [info for info in optional if info.update]
        self._warmed: set[tuple[str, tuple[int, ...]]] = set()

    def arrays(self, feed: Mapping[str, Any], without: Collection[str] = ()) -> tuple[tuple[str, ...], list[Data]]:
        """The names that a request gives, and its arrays as a device takes them. Shapes are not checked here."""
        names = self.names(feed, without)
        return names, self.checked(names, feed)

    def names(self, feed: Mapping[str, Any], without: Collection[str] = ()) -> tuple[str, ...]:
        return self.required if type(feed) is dict and feed.keys() == self.required_set else self._names(feed, without)

    def checked(self, names: Iterable[str], feed: Mapping[str, Any]) -> list[Data]:
        arrays = []
        for name in names:
            array: Any = feed.get(name)
            dtype = self._dtypes[name]
            is_typed = type(array) is np.ndarray and array.dtype == dtype and not dtype.hasobject
            if not (is_typed and (flags := array.flags).c_contiguous and flags.aligned):
                array = self._as_input(self.accepted[name], array)
            arrays.append(array)
        return arrays

    def requiring(self, names: Collection[str]) -> Inputs:
        """The same inputs, but these optional ones must be given."""
        other = copy(self)
        other.required = tuple(name for name in self.declared if name in self.required_set or name in names)
        other.required_set = frozenset(other.required)
        return other

    def accept_any_rank(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.declared and self.declared[name].kind == "tensor":
                self.declared[name] = self.accepted[name] = replace(self.declared[name], shape=None)

    def narrowed(self, name: str, shape: Sequence[int | None]) -> TensorInfo:
        """The input with these sizes, where None leaves an axis as it is. Raises InputError if they do not fit."""
        info = self.accepted[name]
        if problem := _shape_mismatch(info, shape):
            hint = f"; to override the model's sizes, compile it with shapes={{{name!r}: {tuple(shape)}}}"
            problem += hint if info.is_resizable and None not in shape else ""
            raise InputError(
                f"input {name!r} must have the shape {show(info.shape or ())}, not {show(shape)}: {problem}"
            )
        return _with_sizes(info, shape)

    def overridden(self, name: str, shape: Sequence[int | None]) -> TensorInfo:
        """As `narrowed`, but a resizable input takes any sizes, and any rank if all its sizes are given."""
        info = self.accepted[name]
        if info.is_resizable and (None not in shape or len(shape) == len(info.shape or ())):
            return _with_sizes(info, shape)
        return self.narrowed(name, shape)

    def layout(self, name: str, shape: tuple[int, ...]) -> tuple[int | str | None, ...]:
        """What the plan for a request with this shape may assume of each axis."""
        info = self.accepted[name]
        if info.shape is None:
            return (None,) * len(shape)
        return shape if (name, shape) in self._warmed else info.shape

    def expect_shapes(self, sizes: Sizes) -> None:
        # A decoder has dozens of inputs that are declared alike, and new shapes at every step.
        pairs = [pair for pair in sizes.items() if pair not in self._warmed] if self._warmed else list(sizes.items())
        distinct = {(self.accepted[name].shape, shape): name for name, shape in reversed(pairs)}
        for (_, shape), name in distinct.items():
            self.narrowed(name, shape)

    def completed(self, shapes: Shapes) -> Sizes:
        """A whole request from some of its shapes. An axis that is left out takes the size of another with its name.

        From now on, runs may give a resizable input the shape that it has here.
        """
        self.expect_known(shapes)
        names = [name for name in self.accepted if name in self.required_set or name in shapes]
        infos = {x: self.overridden(x, shapes[x]) if x in shapes else self.accepted[x] for x in names}
        known = self.named_sizes(infos.values())
        sizes = {}
        for name, info in infos.items():
            filled = [known.get(size) if isinstance(size, str) else size for size in info.shape or ()]
            if info.shape is None or None in filled:
                raise InputError(f"the shapes do not say how large input {describe(info)} is")
            sizes[name] = tuple(size for size in filled if size is not None)
        self._warmed |= {(name, shape) for name, shape in sizes.items() if _shape_mismatch(self.accepted[name], shape)}
        return sizes

    def named_sizes(self, narrowed: Iterable[TensorInfo]) -> dict[str, int]:
        """The numbers that stand in these inputs where the model has names."""
        pairs = (pair for info in narrowed for pair in zip(self.declared[info.name].shape or (), info.shape or ()))
        return {name: size for name, size in pairs if isinstance(name, str) and isinstance(size, int)}

    def expect_known(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self.declared]:
            expected = listed(describe(self.accepted[name]) for name in self.required) or "no input"
            optional = listed(repr(name) for name in self.declared if name not in self.required_set)
            takes = expected + (f", and optionally {optional}" if optional else "")
            raise InputError(f"the model has no input {listed(map(repr, unknown))}; it takes {takes}")

    def _as_input(self, info: TensorInfo, value: Any) -> Data:
        if not isinstance(value, np.ndarray) and not info.dtype.hasobject:
            if hasattr(value, "__dlpack__"):
                value = _from_dlpack(info, value, self._device)
            if isinstance(value, OnDevice):
                if value.dtype != info.dtype:
                    raise _wrong_type(info, value.dtype.name)
                return value
        return _converted(info, value)

    def _names(self, feed: Mapping[str, Any], without: Collection[str]) -> tuple[str, ...]:
        if not isinstance(feed, Mapping):
            example = ", ".join(f"{name!r}: array" for name in self.required[:4])
            raise InputError(f"expected a mapping such as {{{example}}}, but got {type(feed).__name__}")
        given = dict.fromkeys(feed)
        self.expect_known(given)
        absent = [self.accepted[name] for name in self.required if name not in given and name not in without]
        if missing := [describe(info) for info in absent if info.kind != "optional"]:
            raise InputError(f"missing input {listed(missing)}")
        given |= {info.name: None for info in absent}
        return tuple(name for name in self.declared if name in given)


def show(shape: Sequence[object]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def describe(info: TensorInfo) -> str:
    if info.kind != "tensor":
        return f"{info.name!r} ({info.kind})"
    return f"{info.name!r} ({info.dtype.name}{' of any shape' if info.shape is None else show(info.shape)})"


def is_borrowed(value: object) -> bool:
    """Whether it is another library's tensor, whose memory may change once the run returns."""
    return (
        hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray) and not hasattr(value, "__chervil_input__")
    )


def _shape_mismatch(info: TensorInfo, shape: Sequence[int | None]) -> str:
    if info.shape is not None and len(shape) != len(info.shape):
        return f"rank {len(shape)} instead of {len(info.shape)}"
    for axis, (expected, size) in enumerate(zip(info.shape or (), shape)):
        if isinstance(expected, int) and size not in (None, expected):
            return f"axis {axis} is {size} instead of {expected}"
    return ""


def _with_sizes(info: TensorInfo, shape: Sequence[int | None]) -> TensorInfo:
    before = info.shape if info.shape is not None and len(info.shape) == len(shape) else shape
    return replace(info, shape=tuple(old if new is None else new for old, new in zip(before, shape)))


def _from_dlpack(info: TensorInfo, value: Any, device: Device | None) -> Data:
    from chervil.runtime.request import dlpack

    try:
        if hasattr(value, "__chervil_input__"):  # a Tensor
            data: Data = value.__chervil_input__(device)
            return data
        return dlpack.borrow(value, device)
    except InputError as error:
        raise InputError(f"input {describe(info)}: {error}") from None


def _wrong_type(info: TensorInfo, given: str) -> InputError:
    return InputError(f"input {info.name!r} must be an array of {info.dtype.name}, not {given}")


def _converted(info: TensorInfo, value: Any) -> Array:
    if info.dtype == dtypes.OBJECT:
        return object_array(info, value, lambda item: _from_dlpack(info, item, None))
    # Python's numbers have no element type of their own, so they take the input's if it can hold them.
    is_untyped = isinstance(value, int | float | list | tuple) and not isinstance(value, np.generic)
    try:
        array = np.asarray(value)
        kinds = "iuf" if dtypes.is_float(info.dtype) else "iu" if dtypes.is_integer(info.dtype) else "b"
        if is_untyped and (array.dtype.kind in kinds or not array.size):
            array = np.array(array.tolist(), info.dtype).reshape(array.shape)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"input {describe(info)} cannot be made from this {type(value).__name__}: {error}") from None
    if array.dtype != info.dtype and (array.dtype.isnative or array.dtype.newbyteorder("=") != info.dtype):
        given = array.dtype.name if array.dtype.kind not in "OSU" or array is value else type(value).__name__
        raise _wrong_type(info, given)
    return np.require(array, info.dtype, ["C_CONTIGUOUS", "ALIGNED"])
