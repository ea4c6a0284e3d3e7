"""The CPU device: LLVM compiles the kernels, and a native interpreter runs the plan on a pool of threads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from chervil.devices.cpu import host, llvm, pool
from chervil.devices.cpu.executable import Calls, CpuExecutable
from chervil.devices.device import Capabilities, Device, Hardware, OnKernel, OpenOptions, TuneOptions
from chervil.ir.plan import Plan
from chervil.ir.target import CpuTarget, Target

if TYPE_CHECKING:
    from chervil.ir.graph import Graph
    from chervil.ir.kernel import Kernel
    from chervil.lower import Lowered


class Cpu(Device):
    """Its code is a sequence of object files, each after its length in 8 bytes. The first is the interpreter."""

    title, name = "the CPU", "cpu"
    capabilities = Capabilities(("exact", "int8"), is_host=True, appends_in_place=True, tensors="host")
    target: CpuTarget

    def __init__(self, target: CpuTarget | None = None, tuning: TuneOptions | None = None) -> None:
        self.target, self._tuning = target or host.host_target(), tuning
        if self.target.has_bfloat16_dot:
            self.capabilities = replace(self.capabilities, precisions=("exact", "int8", "bf16"))

    @classmethod
    def discover(cls, kind: str) -> list[Hardware]:
        target = host.host_target()
        return [Hardware(f"{target.cpu}, {target.isa}")]

    @classmethod
    def open(cls, name: str, options: OpenOptions) -> Cpu:
        return cls()

    def tuned(self, options: TuneOptions) -> Cpu:
        """Its plans are tuned layer by layer, as they are built."""
        return Cpu(self.target, options)

    def lower(self, graph: Graph, target: Target, on_kernel: OnKernel) -> Lowered:
        assert isinstance(target, CpuTarget)
        if self._tuning and target.numerics.precision != "bf16":  # the search times no bfloat16 kernel
            from chervil.devices.cpu.tuning import with_choices

            graph = with_choices(graph, Cpu(target), self._tuning)
        if target.isa != "amx":
            return super().lower(graph, target, on_kernel)
        from chervil.devices.cpu import amx

        target, warnings = amx.checked(graph, target, Cpu)
        lowered = super().lower(graph, target, on_kernel)
        return replace(lowered, plan=replace(lowered.plan, warnings=(*warnings, *lowered.plan.warnings)))

    def render(self, kernel: Kernel) -> str:
        from chervil.devices.cpu.render import render

        return render([kernel], self.target)

    def assembly(self, kernel: Kernel) -> str:
        return llvm.assembly(self.render(kernel), self.target)

    def generate(self, kernel: Kernel) -> Callable[[], bytes]:
        return llvm.object_job(self.render(kernel), self.target)

    def start_compiler(self) -> None:
        _machine_object(self.target)

    def link(self, parts: Sequence[tuple[Kernel, bytes]]) -> bytes:
        objects = [_machine_object(self.target), *(code for _, code in parts)]
        return b"".join(len(data).to_bytes(8, "little") + data for data in objects)

    def load(self, plan: Plan, code: bytes, calls: Calls | None = None) -> CpuExecutable:
        machine, *objects = split_objects(code)
        library = llvm.JitLibrary(objects, {launch.kernel for launch in plan.launches}, self.target)
        executable = CpuExecutable(plan, library, pool.shared_pool(machine, self.target), calls)
        if sum(constant.nbytes for constant in plan.constants) >= llvm.LARGE_WEIGHTS:
            llvm.drop_pages()  # those of the linker, before the arena comes
        return executable

    def peak_flops(self, threads: int, instruction: str = "float32") -> float:
        from chervil.devices.cpu.peak import peak_flops

        return peak_flops(self.target, threads, instruction)

    def cache_bandwidth(self, threads: int) -> float:
        from chervil.devices.cpu.peak import cache_bandwidth

        return cache_bandwidth(self.target, threads)

    def peak_bandwidth(self, threads: int) -> float:
        from chervil.devices.cpu.peak import peak_bandwidth

        return peak_bandwidth(self.target, threads)


def split_objects(code: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(code):
        end = start + 8 + int.from_bytes(code[start : start + 8], "little")
        yield bytes(code[start + 8 : end])
        start = end


@functools.cache
def _machine_object(target: CpuTarget) -> bytes:
    return llvm.compile_object(pool.machine_source(target), target)
