"""A CPU as a target, and the matmul microkernels that one can have."""

from dataclasses import field
from typing import Any

from chervil.frozen import frozen
from chervil.ir.dtypes import DType, compute_type
from chervil.ir.target.base import Target


@frozen
class Microkernel:
    """The step of a matmul's register tile: it adds `k_per_word` products to each 32-bit lane of a sum."""

    opcode: str  # the value of an `Opcode`, as a warm start does not import the kernel IR
    k_per_word: int = 1
    a_type: str | None = None  # None for the matmul's own
    b_range: tuple[int, int] = (-128, 127)  # for 8-bit A, the weights with which no sum saturates
    needs_temporaries: bool = False  # it is several instructions, so fewer registers are left for sums


FMA = Microkernel("fma")
DOT_INT16 = Microkernel("dot_int16", 2, "int16")
DOT_BFLOAT16 = Microkernel("dot_bfloat16", 2, "bfloat16")
DOT_INT8 = Microkernel("dot_int8", 4, "int8")  # sdot
DOT_UINT8 = Microkernel("dot_uint8", 4, "uint8")  # VNNI
# pmaddubsw sums pairs in 16 bits. Quantisers offer such weights as a reduced range.
DOT_UINT8_SMALL = Microkernel("dot_uint8_small", 4, "uint8", (-64, 64), needs_temporaries=True)
# pmaddubsw alone, whose 16-bit sums are widened once for each block. It comes with DOT_UINT8_SMALL.
DOT_UINT8_PAIRS = Microkernel("dot_uint8_pairs", 4, "uint8")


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
    microkernels: tuple[Microkernel, ...] = ()  # fastest first, beyond FMA and DOT_INT16, which every CPU runs
    allows_winograd: bool = True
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
