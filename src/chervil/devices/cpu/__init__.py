"""The CPU device: LLVM compiles the kernels, and a native interpreter runs the plan on a pool of threads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from chervil.devices.cpu import host, llvm, pool
from chervil.devices.cpu.executable import Calls, CpuExecutable
from chervil.ir.plan import Plan
from chervil.ir.target import CpuTarget, Target

if TYPE_CHECKING:
    from chervil.ir.graph import Graph
    from chervil.ir.kernel import Kernel
    from chervil.lower import Lowered

_KERNELS_PER_OBJECT = 16


class Cpu:
    """Its code is a sequence of object files, each after its length in 8 bytes. The first is the interpreter."""

    name = "cpu"
    peak_bytes = None

    def __init__(self, target: CpuTarget | None = None) -> None:
        self.target = target or host.host_target()

    def default_threads(self) -> int:
        return host.usable_cores()

    def lower(self, graph: Graph, target: Target) -> Lowered:
        from chervil.lower import lower

        return lower(graph, target)

    def render(self, kernel: Kernel) -> str:
        return self._source([kernel])

    def assembly(self, kernel: Kernel) -> str:
        return llvm.assembly(self.render(kernel), self.target)

    def compile(self, kernels: Sequence[Kernel], progress: Callable[[int, int], None] | None = None) -> bytes:
        objects = [_machine_object(self.target)]
        for start in range(0, len(kernels), _KERNELS_PER_OBJECT):
            objects.append(llvm.compile_object(self._source(kernels[start : start + _KERNELS_PER_OBJECT]), self.target))
            if progress:
                progress(min(start + _KERNELS_PER_OBJECT, len(kernels)), len(kernels))
        return b"".join(len(data).to_bytes(8, "little") + data for data in objects)

    def load(self, plan: Plan, code: bytes, calls: Calls | None = None) -> CpuExecutable:
        machine, *objects = split_objects(code)
        library = llvm.Library(objects, {launch.kernel for launch in plan.launches}, self.target)
        executable = CpuExecutable(plan, library, pool.shared_pool(machine, self.target), calls)
        if sum(constant.nbytes for constant in plan.constants) >= llvm.LARGE_WEIGHTS:
            llvm.drop_pages()  # those of the linker, before the arena comes
        return executable

    def peak_flops(self, threads: int) -> float:
        from chervil.devices.cpu.peak import peak_flops

        return peak_flops(self.target, threads)

    def peak_bandwidth(self, threads: int) -> float:
        from chervil.devices.cpu.peak import peak_bandwidth

        return peak_bandwidth(self.target, threads)

    def _source(self, kernels: Sequence[Kernel]) -> str:
        from chervil.devices.cpu.render import render

        return render(kernels, self.target)


def split_objects(code: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(code):
        end = start + 8 + int.from_bytes(code[start : start + 8], "little")
        yield bytes(code[start + 8 : end])
        start = end


@functools.cache
def _machine_object(target: CpuTarget) -> bytes:
    return llvm.compile_object(pool.machine_source(target), target)
