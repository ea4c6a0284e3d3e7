"""The type of what a sequence or an optional holds."""

from __future__ import annotations

from dataclasses import replace

from chervil.frozen import frozen
from chervil.ir.dims import Dim
from chervil.ir.dtypes import DType
from chervil.ir.graph import TypeMismatch


@frozen
class Contents:
    """What is known of the tensors in a sequence or an optional. None stands for a size, or a rank, that varies."""

    is_sequence: bool
    dtype: DType
    shape: tuple[Dim | None, ...] | None
    is_empty: bool = False

    def joined(self, other: Contents) -> Contents:
        """What holds for the tensors of both."""
        if (self.is_sequence, self.dtype) != (other.is_sequence, other.dtype):
            raise TypeMismatch(f"{self} does not fit {other}")
        if self.is_empty or other.is_empty:
            return self if other.is_empty else other
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return replace(self, shape=None)
        return replace(self, shape=tuple(a if a == b else None for a, b in zip(self.shape, other.shape)))

    def __str__(self) -> str:
        return f"{'a sequence' if self.is_sequence else 'an optional'} of {self.dtype.name}"
