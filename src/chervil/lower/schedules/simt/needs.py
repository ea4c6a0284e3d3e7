"""What a hand-written kernel needs of a device: the layout of its memory, and what rules a GPU out."""

import math
from collections.abc import Sequence

import numpy as np

from chervil.frozen import frozen
from chervil.ir import dtypes, simt
from chervil.ir.dtypes import BOOL, FLOAT64, DType
from chervil.ir.launch import RunKernel
from chervil.ir.simt import Touch
from chervil.ir.target.gpu import GpuTarget
from chervil.lower.codegen import narrow_types
from chervil.lower.schedules.simt.phases import PhaseSplitter, loops, regions


@frozen
class Allocation:
    """A memory space as the kernel IR holds it. Parameters that are given one tensor share an allocation."""

    name: str
    kind: str
    unit: DType  # as large as the smallest access; a larger one takes several
    nbytes: int
    operand: int | None

    @property
    def length(self) -> int:
        return max(self.nbytes // self.unit.itemsize, 1)


class Needs:
    def __init__(self, op: RunKernel) -> None:
        self.op, self.workgroup_size = op, math.prod(op.block)
        split = PhaseSplitter(op.program, self.workgroup_size)
        self.phases, self.loops = split.phases, loops(split.phases)
        self.regions = regions(split.phases)
        self.statements = [x for region in self.regions for x in simt.walk(region.statements)]
        groups: dict[tuple[bool, int], list[Touch]] = {}
        for x in (x for x in self.statements if isinstance(x, Touch)):
            groups.setdefault((x.space in op.operand_of, op.operand_of.get(x.space, x.space)), []).append(x)
        self.allocations: dict[int, Allocation] = {}
        for touches in groups.values():
            space, operand = split.spaces[first := touches[0].space], op.operand_of.get(first)
            nbytes = space.nbytes or (op.shared_bytes if space.kind == "shared" else 0)
            allocation = Allocation(f"{space.name} {first}", space.kind, _unit(touches), nbytes, operand)
            self.allocations.update(dict.fromkeys((x.space for x in touches), allocation))

    def of_kind(self, kind: str) -> list[Allocation]:
        return list(dict.fromkeys(x for x in self.allocations.values() if x.kind == kind))

    def obstacle(self, target: GpuTarget) -> str | None:
        shared = sum(-(-x.length * max(x.unit.itemsize, 4) // 16) * 16 for x in self.of_kind("shared"))
        atomics = [x for x in self.statements if isinstance(x, Touch) and x.function not in ("load", "store")]
        computes = (x for x in self.statements if isinstance(x, simt.Compute) and not is_move(x))
        if target.kind == "fragment":
            return "the device cannot run a CUDA kernel"
        if self.workgroup_size > target.max_workgroup_size:
            return f"the device has at most {target.max_workgroup_size} threads in a block"
        if shared + 16 * bool(self.loops) + 4 * len(self.loops) > target.shared_bytes:
            return f"the device has only {target.shared_bytes:,} bytes of shared memory"
        if len(self.of_kind("buffer")) + 1 > target.max_buffers:
            return f"the device binds only {target.max_buffers} buffers"
        if not target.has_float64 and any(y.dtype == FLOAT64 for x in computes for y in (x.result, *x.operands)):
            return "the device has no float64"
        if not target.has_float64 and any(x.dtype.itemsize == 8 for x in atomics):
            return "the device has no 64-bit atomics"
        return None


def is_move(x: simt.Compute) -> bool:
    return x.function == "cast" and x.operands[0].dtype == x.result.dtype


def held_as(dtype: DType) -> DType:
    """The type that memory holds it as."""
    return np.dtype(np.uint8) if dtype == BOOL else narrow_types.stored_type(dtype)


def unsigned(nbytes: int) -> DType:
    return np.dtype(f"u{nbytes}")


def _unit(touches: Sequence[Touch]) -> DType:
    types = {held_as(x.dtype) for x in touches}
    atomic = {x.dtype for x in touches if x.function not in ("load", "store")}
    size = min(x.itemsize for x in types)
    if len(types) == 1 and not atomic:
        return types.pop()
    return dtypes.INT32 if size == 4 and atomic == {dtypes.INT32} else unsigned(size)
