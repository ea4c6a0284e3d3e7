"""What all GPUs share: everything but a `Driver`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from chervil.devices.cpu import Cpu
from chervil.devices.device import (
    Capabilities,
    Device,
    Hardware,
    Memoize,
    OnKernel,
    OpenOptions,
    TuneOptions,
    unmemoized,
)
from chervil.devices.gpu import discovery
from chervil.devices.gpu.driver import DeviceArray, Driver, Shader
from chervil.devices.gpu.executable import GpuExecutable
from chervil.devices.gpu.memory import WEIGHT_SHARE, Allocator
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph
from chervil.ir.plan import Plan
from chervil.ir.target import Target
from chervil.ir.target.gpu import GpuTarget, Tuning
from chervil.ir.target.matrix import Path

if TYPE_CHECKING:
    from chervil.ir.kernel import Kernel
    from chervil.lower import Lowered

_MIN_WEIGHT_CHUNK_BYTES = 1 << 16


class Gpu(Device):
    """One model's use of a driver. Its code is a line of JSON for the shaders, then that of the CPU fallbacks."""

    title = "a GPU"
    capabilities = Capabilities(("exact", "fp16", "int8"), has_memory_budget=True, tensors="device")
    target: GpuTarget

    def __init__(
        self,
        driver: Driver,
        budget: int | None = None,
        tuning: Tuning | None = None,
        memoize: Memoize = unmemoized,
    ) -> None:
        self.name, self.driver, self.allocator = driver.name, driver, Allocator(driver, budget)
        # A KV cache belongs to the caller, so its spare capacity would escape a budget.
        self.capabilities = replace(self.capabilities, appends_in_place=budget is None)
        if "float32" in driver.target.tensor_core_types:
            self.capabilities = replace(self.capabilities, precisions=("exact", "tf32", "bf16", "fp16", "int8"))
        self._memoize, self._verdicts = memoize, dict[Path, dict[str, Any]]()
        largest = driver.target.max_weight_bytes
        if self.allocator.limit is not None:
            largest = min(largest, max(self.allocator.limit // WEIGHT_SHARE, _MIN_WEIGHT_CHUNK_BYTES))
        self.target = replace(driver.target, max_weight_bytes=largest, tuning=tuning or driver.target.tuning)
        self.dlpack_device, self._cpu = driver.dlpack_device, Cpu(self.target.host)

    @classmethod
    def discover(cls, kind: str) -> list[Hardware]:
        return [Hardware(x.description, x.is_software) for x in discovery.adapters(kind)]

    @classmethod
    def open(cls, name: str, options: OpenOptions) -> Gpu:
        return cls(cls.connection(name), options.memory_budget, memoize=options.memoize)

    @classmethod
    def connection(cls, name: str) -> Driver:
        return discovery.open_driver(name)

    @property
    def peak_bytes(self) -> int:
        return self.allocator.peak_bytes

    @property
    def max_tensor_bytes(self) -> int:
        return self.target.max_buffer_bytes // 16 * 16

    def upload(self, array: Array, is_blank: bool) -> DeviceArray:
        return self.allocator.upload(array, is_blank)

    def tuned(self, options: TuneOptions) -> Gpu:
        def search() -> dict[str, Any]:
            from chervil.devices.gpu.search import search

            return asdict(search(self.driver, partial(Gpu, self.driver, None), options.progress))

        if (saved := options.saved_target) and self.target.can_run(saved):
            found = saved["tuning"]
        elif options.may_search:
            found = options.memoize(f"tuning {self.driver.target}", search)
        else:
            return self
        return Gpu(self.driver, self.allocator.budget, Tuning(**found), self._memoize)

    def lower(self, graph: Graph, target: Target, on_kernel: OnKernel) -> Lowered:
        """Again without any tensor-core path that it took, and that fails its tests on this GPU."""
        from chervil.lower.schedules.gpu.tensor_cores import paths_of

        assert isinstance(target, GpuTarget)
        lowered = super().lower(graph, target, on_kernel)
        verdicts = {path: self._verdict(path) for path in sorted(paths_of(lowered.graph))}
        rejected = tuple(path for path, verdict in verdicts.items() if not verdict["is_used"])
        if not rejected or target.tensor_cores is None:
            return lowered
        cores = replace(target.tensor_cores, excluded=target.tensor_cores.excluded + rejected)
        lowered = self.lower(graph, replace(target, tensor_cores=cores), on_kernel)
        messages = tuple(
            f"{path.schedule} on {path.a_type} does not use the tensor cores of {target.description}, "
            f"and is slower, because they failed a known-answer test: {verdict['fault']}"
            for path, verdict in verdicts.items()
            if verdict["fault"]
        )
        return replace(lowered, plan=replace(lowered.plan, warnings=messages + lowered.plan.warnings))

    def _verdict(self, path: Path) -> dict[str, Any]:
        def test() -> dict[str, Any]:
            from chervil.devices.gpu.known_answers import find_fault, is_better

            trial = Gpu(self.driver), self.driver.target, path
            fault = find_fault(*trial)
            return {"fault": fault, "is_used": not fault and (path.products == 1 or is_better(*trial))}

        if path not in self._verdicts:
            self._verdicts[path] = self._memoize(f"known answers {path} {self.driver.target}", test)
        return self._verdicts[path]

    def shares_memory(self, other: Device) -> bool:
        return isinstance(other, Gpu) and other.driver is self.driver

    def from_dlpack(self, producer: Any) -> DeviceArray:
        return self.driver.from_dlpack(producer)

    def synchronize(self) -> None:
        with self.driver:
            self.driver.finish_own()

    def render(self, kernel: Kernel) -> str:
        return self.driver.render(kernel) if kernel.kind != "cpu" else self._cpu.render(kernel)

    def assembly(self, kernel: Kernel) -> str:
        return self.driver.assembly(kernel) if kernel.kind != "cpu" else self._cpu.assembly(kernel)

    def generate(self, kernel: Kernel) -> Callable[[], bytes]:
        if kernel.kind == "cpu":
            return self._cpu.generate(kernel)
        return lambda: json.dumps(asdict(Shader.of(kernel, self.driver.compile(kernel)))).encode()

    def link(self, parts: Sequence[tuple[Kernel, bytes]]) -> bytes:
        shaders = b",".join(code for kernel, code in parts if kernel.kind != "cpu")
        for_cpu = [(kernel, code) for kernel, code in parts if kernel.kind == "cpu"]
        return b"[" + shaders + b"]\n" + (self._cpu.link(for_cpu) if for_cpu else b"")

    def load(self, plan: Plan, code: bytes) -> GpuExecutable:
        table, _, for_cpu = code.partition(b"\n")
        shaders = {fields["name"]: Shader(**fields) for fields in json.loads(table)}
        return GpuExecutable(
            plan, shaders, self.allocator, lambda x: self._cpu.load(x, for_cpu or self._cpu.compile([]))
        )

    def peak_flops(self, threads: int, instruction: str = "float32") -> float:
        from chervil.devices.gpu.peak import peak_flops

        return peak_flops(self.driver, self.target, instruction)

    def peak_bandwidth(self, threads: int) -> float:
        from chervil.devices.gpu.peak import peak_bandwidth

        return peak_bandwidth(self.driver, self.target, self.allocator.limit)
