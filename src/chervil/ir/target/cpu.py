"""A CPU as a target."""

from dataclasses import dataclass, field
from typing import Any

from chervil.ir.target.base import Target


@dataclass(frozen=True, kw_only=True)
class CpuTarget(Target):
    kind = "cpu"
    device: str = "cpu"
    description: str = field(init=False)
    converts_float16: bool = True
    has_float_atomics: bool = True
    isa: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    cache_bytes: int  # the largest cache that a core has to itself
    byte_dot: str = ""  # the kernel function that multiplies bytes fastest, if one beats "dot_int16"
    # What tuning chose for the layer in hand: see lower/schedules/cpu/choices.py.
    tile_vectors: int = 0
    block_eighths: int = 0
    patch: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "description", f"{self.isa} ({self.cpu}, {self.triple})")

    @property
    def max_int8_weight(self) -> int:
        return 64 if self.byte_dot.endswith("small") else 127

    @property
    def has_bfloat16_dot(self) -> bool:
        return "bf16" in self.features

    def can_run(self, saved: dict[str, Any]) -> bool:
        if saved["kind"] != self.kind or saved["triple"] != self.triple:
            return False
        return {*saved["features"].split(",")} <= {*self.features.split(",")}
