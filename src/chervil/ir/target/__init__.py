"""What generated code may use, as data. All that a pass or a schedule depends on is here, and joins the cache key."""

from chervil.ir.target.base import Numerics, Target
from chervil.ir.target.cpu import CpuTarget
from chervil.ir.target.gpu import FragmentShaderTarget, GpuTarget, Tuning

__all__ = ["CpuTarget", "FragmentShaderTarget", "GpuTarget", "Numerics", "Target", "Tuning"]
