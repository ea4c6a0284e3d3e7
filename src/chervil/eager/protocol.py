"""What a device must supply for eager mode, and the strided views that its operators take."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from chervil.devices.device import Device
from chervil.ir.dtypes import Array, DType
from chervil.ir.strides import row_major

Ints: TypeAlias = tuple[int, ...]


class View(NamedTuple):
    """Element `index` is element `offset + index · strides` of the storage, which is flat and never written to."""

    handler: Handler
    storage: Any
    dtype: DType
    shape: Ints
    strides: Ints
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        pairs = zip(self.shape, self.strides, row_major(self.shape))
        return 0 in self.shape or all(size == 1 or own == dense for size, own, dense in pairs)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        return View(self.handler, self.storage, self.dtype, tuple(shape), tuple(strides), self.offset + shift)


class Handler(ABC):
    """One device's storage and operators. Any number of threads may use it at once.

    An operator's operands are checked, and not empty. It casts them to `dtype`, and gives a new row-major result.
    An operand's storage is the handler's own, or for a number, a NumPy array of one element.
    """

    name: str
    device: Device

    @property
    def is_lost(self) -> bool:
        return False

    @abstractmethod
    def upload(self, array: Array) -> View:
        """A copy of an array of any layout."""

    @abstractmethod
    def download(self, x: View) -> Array:
        """A new row-major array."""

    def host_view(self, x: View) -> Array | None:
        """The same memory as a read-only array, if the host can read it."""
        return None

    @abstractmethod
    def adopt(self, result: Any) -> View:
        """Take over an output of one of the device's executables."""

    @abstractmethod
    def dense(self, x: View) -> Any:
        """As an input for the device's executables."""

    @abstractmethod
    def copy(self, x: View) -> View: ...

    @abstractmethod
    def elementwise(self, function: str, dtype: DType, operands: Sequence[View]) -> View:
        """One of `graphs.ELEMENTWISE`, on operands of one shape."""

    @abstractmethod
    def where(self, condition: View, a: View, b: View) -> View:
        """For operands of one shape: bools, and two of one type."""

    @abstractmethod
    def reduce(self, function: str, dtype: DType, operands: Sequence[View], axes: Ints) -> View:
        """The "sum", "mean", "max" or "min" of the product of operands of one shape. The axes are dropped."""

    @abstractmethod
    def softmax(self, dtype: DType, x: View, axis: int) -> View: ...

    @abstractmethod
    def matmul(self, dtype: DType, a: View, b: View) -> View:
        """For matrices with the same leading axes."""

    @abstractmethod
    def gather(self, x: View, axis: int, indices: Sequence[View]) -> View:
        """As `ops.Gather`, for integer indices of one shape. One out of range raises InputError."""
