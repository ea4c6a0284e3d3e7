"""What a CPU schedule is given."""

from dataclasses import dataclass

from chervil.ir import dtypes
from chervil.ir.dtypes import DType
from chervil.ir.target import CpuTarget
from chervil.lower.schedules.context import Work


def lanes_of(target: CpuTarget, dtype: DType) -> int:
    return target.vector_bytes // max(dtypes.compute_type(dtype).itemsize, 4)


@dataclass(frozen=True)
class Context(Work):
    target: CpuTarget

    def lanes(self, dtype: DType) -> int:
        return lanes_of(self.target, dtype)
