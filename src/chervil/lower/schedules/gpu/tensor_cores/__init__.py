"""Instruction selection and schedules for a GPU's matrix instructions."""

from collections.abc import Callable, Iterator, Sequence

from chervil.ir.graph import Node, Op, Value
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.schedules.context import Scheduled
from chervil.lower.schedules.gpu.grid import GpuContext

SCHEDULES: dict[type[Op], Callable[[GpuContext], Iterator[Scheduled]]] = {}


def select(node: Node, inputs: Sequence[Value], target: GpuTarget) -> Value | None:
    return None
