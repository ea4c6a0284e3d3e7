"""What a CPU schedule is given, and what it gives back."""

from dataclasses import dataclass

from chervil.ir import dtypes
from chervil.ir.dims import Dim
from chervil.ir.dtypes import DType
from chervil.ir.graph import Node, Value
from chervil.ir.target import Target
from chervil.lower.elements import Elements
from chervil.lower.fusion import Group


def lanes_of(target: Target, dtype: DType) -> int:
    return target.vector_bytes // max(dtypes.compute_type(dtype).itemsize, 4)


@dataclass(frozen=True)
class Context:
    group: Group
    in_memory: set[Value]
    target: Target

    @property
    def anchor(self) -> Node:
        assert self.group.anchor is not None
        return self.group.anchor

    def lanes(self, dtype: DType) -> int:
        return lanes_of(self.target, dtype)

    def elements(self, lanes: int) -> Elements:
        return Elements(self.group, self.in_memory, self.target, lanes)


@dataclass(frozen=True)
class Scheduled:
    """One launch: a kernel whose body is written."""

    elements: Elements
    tasks: Dim
    flops: Dim = 0
