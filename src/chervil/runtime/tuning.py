"""Keeps what tuning finds. A search may end elsewhere each time and sum in another order, so it is done once."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from chervil.devices.cpu import Cpu
from chervil.devices.device import Device
from chervil.errors import UnsupportedError
from chervil.formats.chv import Archive
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.target import CpuTarget, Target, Tuning
from chervil.runtime.cache.disk import Cache, compiler_identity, kept
from chervil.runtime.compile.compiler import current_progress

if TYPE_CHECKING:
    from chervil.devices.gpu import Gpu
    from chervil.lower import Lowered
    from chervil.runtime.cache.serialize import Record


class TuningCpu(Cpu):
    """Its plans are tuned layer by layer, as they are built."""

    def __init__(self, plain: Cpu, cache: Cache | None, threads: int) -> None:
        super().__init__(plain.target)
        self._cache, self._threads = cache, threads

    def lower(self, graph: Graph, target: Target) -> Lowered:
        if isinstance(target, CpuTarget) and target.numerics.precision != "bf16":  # the search times no bfloat16 kernel
            graph = self._with_choices(graph, target)
        return super().lower(graph, target)

    def _with_choices(self, graph: Graph, target: CpuTarget) -> Graph:
        from chervil.devices.cpu.search import search, sizes_to_time
        from chervil.ir import ops
        from chervil.lower.schedules.cpu.choices import Choice, Chosen
        from chervil.passes.engine import rebuild

        shapes = {node: shape for node in graph.nodes if (shape := sizes_to_time(node))}
        numbers, found = {node: number for number, node in enumerate(shapes)}, dict[str, Choice]()

        def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Node | None:
            if node.op.regions:
                return Node(node.op.with_regions([self._with_choices(x, target) for x in node.op.regions]), inputs)
            if node not in shapes or not isinstance(node.op, ops.MatMul | ops.Conv):
                return None
            current_progress()("tuning", numbers[node], len(shapes))
            operands = [(x.type, x.op.label) for x in node.inputs[1:]]
            key = f"tuning {target} {self._threads} {node.op} {shapes[node]} {operands}"
            if key not in found:
                found[key] = Choice(
                    **kept(self._cache, key, lambda: asdict(search(Cpu(target), node, shapes[node], self._threads)))
                )
            return Node(Chosen(node.op, found[key]), inputs).output

        return rebuild(graph, visit)


def tuned(device: Device, cache: Cache | None, archive: Archive | None, threads: int) -> Device:
    if isinstance(device, Cpu):
        return TuningCpu(device, cache, threads)
    from chervil.devices.gpu import Gpu

    if not isinstance(device, Gpu):
        raise UnsupportedError(f"tune is not supported on {device.name!r}, whose kernels are not Chervil's")
    return Gpu(device.driver, device.allocator.budget, _gpu_tuning(device, cache, archive))


def _gpu_tuning(gpu: Gpu, cache: Cache | None, archive: Archive | None) -> Tuning | None:
    if archive and archive.index["compiler"] == compiler_identity() and gpu.target.can_run(archive.index["target"]):
        return Tuning(**archive.index["target"]["tuning"])
    if cache is None:
        return None

    def searched() -> Record:
        from chervil.devices.gpu.search import search

        return asdict(search(gpu.driver, partial(current_progress(), "tuning")))

    return Tuning(**kept(cache, f"tuning {gpu.driver.target}", searched))
