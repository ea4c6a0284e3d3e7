"""Tells the user what a GPU leaves to the CPU."""

from chervil.ir.graph import describe_origin
from chervil.ir.plan import Plan
from chervil.runtime.request.inputs import listed


def describe_detours(plan: Plan) -> str:
    return listed((f"{describe_origin(x.origin)} ({listed(x.reasons, 3)})" for x in plan.detours), 4)
