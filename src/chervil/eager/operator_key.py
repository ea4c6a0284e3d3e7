"""All that an eager operator's kernels depend on. Sizes, strides and offsets are not part of it: they are arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from chervil.eager.protocol import Ints
from chervil.ir.dtypes import DType


class Layout(NamedTuple):
    """How an operand is read. A step is "0" for a repeat, "1" for the next element, and else its stride's sign."""

    dtype: DType
    axes: Ints  # each one's position among the operator's sizes
    steps: str


class OperatorKey(NamedTuple):
    family: str
    function: str
    dtype: DType
    axes: Ints  # on which the operator works
    operands: tuple[Layout, ...]


def layout_of(dtype: DType, axes: Sequence[int], strides: Sequence[int], arguments: list[int]) -> Layout:
    """The lengths of the strides that it leaves open are appended to `arguments`."""
    steps = ["0" if stride == 0 else "+" if stride > 0 else "-" for stride in strides]
    if strides[-1] == 1:  # only the last axis gains from it, by vector loads
        steps[-1] = "1"
    arguments += [abs(stride) for stride, step in zip(strides, steps) if step in "+-"]
    return Layout(dtype, tuple(axes), "".join(steps))
