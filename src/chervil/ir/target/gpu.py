"""A GPU as a target."""

from dataclasses import dataclass, replace
from typing import Any, Self

from chervil.ir.target.base import Numerics, Target
from chervil.ir.target.cpu import CpuTarget


@dataclass(frozen=True)
class Tuning:
    """The choices of the GPU schedules. They change speed and the order of sums, and nothing else."""

    lanes: int  # of one worker's vectors
    rows: int  # a product's register tile is rows x vectors
    vectors: int
    down: int  # a product's workgroup is down x across workers
    across: int
    staged: int  # steps of a product's depth that pass through workgroup memory at a time; 0 for none
    team: int  # the most workers that reduce one row through workgroup memory
    workgroup_size: int  # of other kernels
    pixels: int  # that one worker of a depthwise convolution computes
    groups: int = 0  # workgroups that keep the device busy; a product with fewer shares its depth out


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    kind = "gpu"
    narrows_activations: bool = True
    unpacks_float16: bool = True
    tuning: Tuning
    host: CpuTarget  # runs the CPU fallbacks
    max_buffers: int  # that one kernel may bind
    max_workgroup_size: int
    shared_bytes: int
    max_buffer_bytes: int
    max_weight_bytes: int  # larger ones are split
    has_float64: bool
    has_math_library: bool  # else its own functions such as sin are too rough to use
    max_trip_count: int = 0  # if not 0, the driver ends a thread's loops after so many iterations in all

    def with_numerics(self, numerics: Numerics) -> Self:
        return replace(self, numerics=numerics, host=self.host.with_numerics(numerics))

    def can_run(self, saved: dict[str, Any]) -> bool:
        free = {"tuning": None, "host": None}
        return saved | free == self.to_json() | free and self.host.can_run({"kind": "cpu", **saved["host"]})


@dataclass(frozen=True, kw_only=True)
class FragmentShaderTarget(GpuTarget):
    """A GPU behind fragment shaders. A thread writes only its own texel, and shares nothing with the others."""

    kind = "fragment"
