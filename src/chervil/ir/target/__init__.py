"""What generated code may use, as data. All that a pass or a schedule depends on is here, and joins the cache key."""

from chervil.ir.target.base import Numerics, Target
from chervil.ir.target.cpu import CpuTarget

__all__ = ["CpuTarget", "Numerics", "Target"]  # not `gpu`'s, which would slow the CPU's start
