"""A CPU as a target."""

from dataclasses import field
from typing import Any

from chervil.frozen import frozen
from chervil.ir.dtypes import DType, compute_type
from chervil.ir.target.base import Target
from chervil.ir.target.matrix import DOT_BFLOAT16, MatrixInstruction


@frozen(kw_only=True)
class CpuTarget(Target):
    kind = "cpu"
    cache_line_bytes = 64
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
    microkernels: tuple[MatrixInstruction, ...] = ()  # fastest first, beyond FMA and DOT_INT16, which every CPU runs
    matrix_units: tuple[MatrixInstruction, ...] = ()
    allows_winograd: bool = True
    allows_chains: bool = True
    has_host_functions: bool = True
    unroll: int = 4  # steps of K in one iteration of a full register tile's loop

    def __post_init__(self) -> None:
        object.__setattr__(self, "description", f"{self.isa} ({self.cpu}, {self.triple})")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(compute_type(dtype).itemsize, 4)

    @property
    def max_int8_weight(self) -> int:
        return min((x.b_range[1] for x in self.microkernels), default=127)

    @property
    def has_bfloat16_dot(self) -> bool:
        return DOT_BFLOAT16 in self.microkernels

    def can_run(self, saved: dict[str, Any]) -> bool:
        if saved["kind"] != self.kind or saved["triple"] != self.triple:
            return False
        return {*saved["features"].split(",")} <= {*self.features.split(",")}
