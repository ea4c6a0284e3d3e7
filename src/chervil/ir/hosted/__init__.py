"""The functions that `Host` operators call. They never change their operands, nor return one of them as an object."""

from collections.abc import Callable, Sequence

from chervil.ir.dtypes import Array

FUNCTIONS: dict[str, Callable[..., Sequence[Array]]] = {}
