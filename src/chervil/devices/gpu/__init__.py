"""What all GPUs share: everything but a `Driver`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from chervil.devices.cpu import Cpu
from chervil.devices.gpu.driver import Driver, Shader
from chervil.devices.gpu.executable import GpuExecutable
from chervil.devices.gpu.memory import WEIGHT_SHARE, Allocator
from chervil.ir.plan import Plan
from chervil.ir.target import GpuTarget as GpuTarget
from chervil.ir.target import Target, Tuning

if TYPE_CHECKING:
    from chervil.ir.graph import Graph
    from chervil.ir.kernel import Kernel
    from chervil.lower import Lowered

_MIN_PIECE = 1 << 16


class Gpu:
    """One engine's use of a driver. Its code is a line of JSON for the shaders, then the CPU's code for the detours."""

    def __init__(self, driver: Driver, budget: int | None = None, tuning: Tuning | None = None) -> None:
        self.name, self.driver, self.allocator = driver.name, driver, Allocator(driver, budget)
        largest = driver.target.max_weight_bytes
        if self.allocator.limit is not None:
            largest = min(largest, max(self.allocator.limit // WEIGHT_SHARE, _MIN_PIECE))
        self.target = replace(driver.target, max_weight_bytes=largest, tuning=tuning or driver.target.tuning)
        self._cpu = Cpu(self.target.host)

    @property
    def peak_bytes(self) -> int:
        return self.allocator.peak_bytes

    def default_threads(self) -> int:
        return self._cpu.default_threads()

    def lower(self, graph: Graph, target: Target) -> Lowered:
        from chervil.lower import lower

        return lower(graph, target)

    def render(self, kernel: Kernel) -> str:
        return self.driver.render(kernel) if kernel.kind != "cpu" else self._cpu.render(kernel)

    def assembly(self, kernel: Kernel) -> str:
        return self.driver.assembly(kernel) if kernel.kind != "cpu" else self._cpu.assembly(kernel)

    def compile(self, kernels: Sequence[Kernel], progress: Callable[[int, int], None] | None = None) -> bytes:
        shaders = []
        for kernel in (x for x in kernels if x.kind != "cpu"):
            shaders.append(asdict(self.shader(kernel)))
            if progress:
                progress(len(shaders), len(kernels))
        for_cpu = [x for x in kernels if x.kind == "cpu"]
        return json.dumps(shaders).encode() + b"\n" + (self._cpu.compile(for_cpu) if for_cpu else b"")

    def shader(self, kernel: Kernel) -> Shader:
        from chervil.devices.gpu.printer import has_faults, written

        writes = [memory in written(kernel) for memory in kernel.buffers] + [True] * has_faults(kernel)
        return Shader(kernel.name, self.driver.compile(kernel), kernel.workgroup_size, writes, 2 + len(kernel.sizes))

    def load(self, plan: Plan, code: bytes) -> GpuExecutable:
        table, _, for_cpu = code.partition(b"\n")
        shaders = {fields["name"]: Shader(**fields) for fields in json.loads(table)}
        return GpuExecutable(
            plan, shaders, self.allocator, lambda x: self._cpu.load(x, for_cpu or self._cpu.compile([]))
        )

    def peak_flops(self, threads: int) -> float:
        from chervil.devices.gpu.peak import peak_flops

        return peak_flops(self)

    def peak_bandwidth(self, threads: int) -> float:
        from chervil.devices.gpu.peak import peak_bandwidth

        return peak_bandwidth(self)
