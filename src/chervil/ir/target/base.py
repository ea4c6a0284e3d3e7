"""What every target tells the passes and lowering."""

import json
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

from chervil.frozen import frozen


@frozen
class Numerics:
    """What the user lets lowering do to the arithmetic."""

    precision: str = "exact"
    winograd: bool = True
    magnitudes: tuple[tuple[str, float], ...] = ()  # what calibration found for Q7.8: see passes/magnitudes.py


@frozen(kw_only=True)
class Target:
    """`kind` picks the schedules. A device with a compiler of its own has a kind that lowering does not know."""

    kind: ClassVar[str]
    device: str
    description: str
    numerics: Numerics = Numerics()
    channels_last: bool = True
    narrows_activations: bool = False  # whether a 16-bit model's matmuls gain from 16-bit activations
    converts_float16: bool = False  # by casts, in both directions
    unpacks_float16: bool = False  # from its bits
    packs_float16: bool = False  # to its bits
    has_float_atomics: bool = False

    @property
    def max_int8_weight(self) -> int:
        """The magnitude up to which the fastest int8 matmul cannot saturate."""
        return 127

    @property
    def tensor_core_types(self) -> tuple[str, ...]:
        """The names of the types that its tensor cores multiply."""
        return ()

    def with_numerics(self, numerics: Numerics) -> Self:
        return replace(self, numerics=numerics)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **json.loads(json.dumps(asdict(self)))}

    def can_run(self, saved: dict[str, Any]) -> bool:
        """Whether code runs here that was compiled for the target with this JSON."""
        return saved == self.to_json()
