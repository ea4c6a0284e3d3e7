"""A scheduled kernel, as the planner takes it."""

from dataclasses import dataclass

from chervil.ir.dims import Dim, Shape
from chervil.ir.kernel import Kernel
from chervil.lower.codegen.elements import Scratch


@dataclass(frozen=True)
class KernelCall:
    """A launch whose buffers have no places yet. Numbers refer to the `values` of its group."""

    kernel: Kernel
    label: str
    buffers: tuple[int | Scratch, ...]
    sizes: Shape
    tasks: Dim
    flops: Dim
    computed: tuple[int, ...]
    faults: tuple[int, ...]
    rounds: Dim
    index_ranges: Shape
    trip_count: Dim
    fault_messages: tuple[str, ...] = ()  # of a hand-written kernel, whose faults are all its node's
