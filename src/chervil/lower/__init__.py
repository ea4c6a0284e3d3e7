"""From a graph to kernels and a plan."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chervil.frozen import frozen
from chervil.ir.graph import Graph
from chervil.ir.kernel import Kernel
from chervil.ir.plan import CpuFallback, Plan
from chervil.ir.target import Target
from chervil.lower.plan.planner import Planner
from chervil.lower.prepare import prepare
from chervil.lower.schedules.kinds import schedules_for
from chervil.lower.select.cpu_fallback import with_cpu_fallbacks


@frozen
class Lowered:
    graph: Graph  # as scheduled
    kernels: tuple[Kernel, ...]
    plan: Plan


def lower(
    graph: Graph,
    target: Target,
    *,
    on_kernel: Callable[[Kernel], None] = lambda kernel: None,
    copies_constants: bool = True,
    separate_buffers: bool = False,
) -> Lowered:
    """`on_kernel` gets each kernel as soon as it is written. A caller that copies the plan's constants to their final
    place turns `copies_constants` off, and gets strided views.

    With `separate_buffers` there is no arena and no buffer is reused, so that a checker can guard each one.
    """
    fallbacks: list[CpuFallback] = []
    schedules = schedules_for(target)
    prepared = prepare(with_cpu_fallbacks(schedules.with_kernels(graph), schedules.unsupported, fallbacks), target)
    planner = Planner(prepared, target, on_kernel, separate_buffers=separate_buffers)
    plan = replace(planner.run(), fallbacks=tuple(fallbacks))
    if copies_constants:
        plan = replace(plan, constants=tuple(np.require(x, requirements=["C", "A"]) for x in plan.constants))
    return Lowered(prepared, tuple(planner.kernels.values()), plan)
