"""From a graph to kernels and a plan."""

from dataclasses import dataclass

from chervil.ir.graph import Graph
from chervil.ir.kernel import Kernel
from chervil.ir.plan import Plan
from chervil.ir.target import Target
from chervil.lower.planner import Planner
from chervil.lower.prepare import prepare


@dataclass(frozen=True)
class Lowered:
    graph: Graph  # as scheduled
    kernels: tuple[Kernel, ...]
    plan: Plan


def lower(graph: Graph, target: Target) -> Lowered:
    prepared = prepare(graph, target)
    planner = Planner(prepared, target)
    plan = planner.plan()
    return Lowered(prepared, tuple(planner.kernels.values()), plan)
