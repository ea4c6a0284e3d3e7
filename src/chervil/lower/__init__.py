"""From a graph to kernels and a plan."""

from dataclasses import dataclass, replace

from chervil.ir.graph import Graph
from chervil.ir.kernel import Kernel
from chervil.ir.plan import Plan
from chervil.ir.target import GpuTarget, Target
from chervil.lower.plan.planner import Planner
from chervil.lower.select.partition import partition
from chervil.lower.select.prepare import prepare


@dataclass(frozen=True)
class Lowered:
    graph: Graph  # as scheduled
    kernels: tuple[Kernel, ...]
    plan: Plan


def lower(graph: Graph, target: Target) -> Lowered:
    graph, fallbacks = partition(graph, target) if isinstance(target, GpuTarget) else (graph, ())
    prepared = prepare(graph, target)
    planner = Planner(prepared, target)
    plan = replace(planner.plan(), fallbacks=fallbacks)
    return Lowered(prepared, tuple(planner.kernels.values()), plan)
