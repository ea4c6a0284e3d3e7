"""What a device can do, as data. Everything that a schedule may depend on is here, and joins the cache key."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeAlias


@dataclass(frozen=True)
class Target:
    """A CPU."""

    device: str
    isa: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    cache_bytes: int  # the largest cache that a core has to itself
    converts_float16: bool = True
    byte_dot: str = ""  # the kernel function that multiplies bytes fastest, if one beats "dot_int16"
    channels_last: bool = True
    multiplies_bfloat16: bool = False  # precision="bf16": products with weights round their operands
    allows_winograd: bool = True
    is_tuned: bool = False
    # What tuning chose for the layer in hand: see lower/cpu/choices.py.
    tile_vectors: int = 0
    block_eighths: int = 0
    patch: int = 0

    @property
    def description(self) -> str:
        return f"{self.isa} ({self.cpu}, {self.triple})"


@dataclass(frozen=True)
class OpenVxTarget(Target):
    """An OpenVX driver, and the CPU that does the rest."""

    driver: str = ""
    route: str = ""  # "nnef", or nodes in "float32" or "q7.8"
    distrusted: tuple[str, ...] = ()  # the route's rules that the driver failed
    magnitudes: tuple[tuple[str, float], ...] = ()  # what calibration found: see passes/magnitudes.py

    @property
    def description(self) -> str:
        return f"{self.driver} on {super().description}"

    @property
    def host(self) -> Target:
        own: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(Target)}
        own |= {"device": "cpu", "channels_last": True}
        return Target(**own)


@dataclass(frozen=True)
class XlaTarget(Target):
    """A device of XLA, which makes its own schedules, and the CPU that drives it."""

    backend: str = ""
    client: str = ""  # its version, its flags and the device's number

    @property
    def description(self) -> str:
        return self.backend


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
    workers: int  # of other kernels' workgroups
    pixels: int  # that one worker of a depthwise convolution computes
    groups: int = 0  # workgroups that keep the device busy; a product with fewer shares its depth out


@dataclass(frozen=True)
class GpuTarget:
    device: str
    description: str  # the hardware and its driver
    tuning: Tuning
    host: Target  # runs what the device cannot
    most_buffers: int  # that one kernel may bind
    most_workers: int
    shared_bytes: int
    largest_buffer: int
    largest_weight: int  # larger ones are split
    has_float64: bool
    has_math_library: bool  # else its own functions such as sin are too rough to use
    most_trips: int = 0  # if not 0, the driver ends a worker's loops after so many iterations in all

    converts_float16: ClassVar[bool] = False
    channels_last: ClassVar[bool] = True


@dataclass(frozen=True)
class DrawingTarget(GpuTarget):
    """A GPU behind fragment shaders. A worker writes only its own texel, and shares nothing with the others."""


AnyTarget: TypeAlias = Target | GpuTarget


def target_from_json(data: Mapping[str, Any]) -> AnyTarget:
    if "route" in data:
        tuples: dict[str, Any] = {name: tuple(data[name]) for name in ("distrusted", "magnitudes")}
        return OpenVxTarget(**{**data, **tuples})
    if "client" in data:
        return XlaTarget(**data)
    if "tuning" not in data:
        return Target(**data)
    nested: dict[str, Any] = {"tuning": Tuning(**data["tuning"]), "host": Target(**data["host"])}
    return GpuTarget(**{**data, **nested})
