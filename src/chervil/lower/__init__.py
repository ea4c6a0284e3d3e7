"""From a graph to kernels and a plan."""

from dataclasses import dataclass, replace

from chervil.ir.graph import Graph
from chervil.ir.kernel import Kernel
from chervil.ir.plan import CpuFallback, Plan
from chervil.ir.target import Target
from chervil.lower.plan.planner import Planner
from chervil.lower.prepare import Packer, prepare
from chervil.lower.schedules.kinds import schedules_for
from chervil.lower.select.cpu_fallback import with_cpu_fallbacks
from chervil.lower.select.weights import constant_of


@dataclass(frozen=True)
class Lowered:
    graph: Graph  # as scheduled
    kernels: tuple[Kernel, ...]
    plan: Plan


def lower(graph: Graph, target: Target, *, pack: Packer = constant_of, separate_buffers: bool = False) -> Lowered:
    """With `separate_buffers` there is no arena and no buffer is reused, so that a checker can guard each one."""
    fallbacks: list[CpuFallback] = []
    prepared = prepare(with_cpu_fallbacks(graph, schedules_for(target).unsupported, fallbacks), target, pack)
    planner = Planner(prepared, target, separate_buffers=separate_buffers)
    plan = replace(planner.run(), fallbacks=tuple(fallbacks))
    return Lowered(prepared, tuple(planner.kernels.values()), plan)
