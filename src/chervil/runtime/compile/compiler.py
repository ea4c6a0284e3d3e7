"""Takes a source and a signature through the front end, the passes and lowering."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING

from chervil.devices.device import Device, OnKernel
from chervil.errors import UnsupportedError
from chervil.formats.files import Blob
from chervil.formats.mapping import MappedBlobs
from chervil.formats.model import Model, NeedsSizes, NeedsValues
from chervil.formats.source import Source
from chervil.frozen import frozen
from chervil.ir import dims, dtypes
from chervil.ir.graph import Graph, TensorType, sorted_nodes
from chervil.ir.plan import Plan, describe_cpu_fallbacks
from chervil.ir.target import Target
from chervil.runtime.compile.pipeline import Pipeline
from chervil.runtime.compile.precision import EXACT, Precision
from chervil.runtime.compile.progress import report_progress
from chervil.runtime.request.signatures import Variant, show_sizes

if TYPE_CHECKING:
    from chervil.ir.kernel import Kernel
    from chervil.lower import Lowered
    from chervil.passes.engine import Observer
    from chervil.passes.in_place import KvCacheGroup

_MAX_SHAPE_LENGTH = 16
# Trimming takes tens of milliseconds, which a small model would not repay.
_MIN_TRIMMED_BYTES = 4 << 20


@frozen
class Stages:
    source: Graph
    optimized: Graph
    rules: list[tuple[str, tuple[str, ...]]]  # each firing's rule and source nodes
    lowered: Lowered


class Compiler(threading.local):
    """It holds the parsed model only between `model` and `release`, and for each thread apart.

    Until then the model's weights, and the constants of a plan, may be views of its mapped `files`.
    """

    def __init__(
        self,
        source: Source,
        device: Device,
        skipped_rules: tuple[str, ...],
        strict: bool,
        precision: Precision = EXACT,
        is_quiet: bool = False,
    ) -> None:
        self.source, self.device, self.skipped_rules, self._strict = source, device, skipped_rules, strict
        self.precision, self.files, self._is_quiet = precision, MappedBlobs(), is_quiet
        self._model: Model | None = None
        self._began: float | None = None

    def model(self, is_mapped: bool = True) -> Model:
        model = self._model
        if model is None:
            if self._began is None:
                self._began = perf_counter()
                self.log(f"not in the cache, so compiling for {self.device.name}")
            report_progress("reading")
            model = self._model = self.source.model(self.files.read if is_mapped else Blob.read)
        return model

    def log(self, message: str) -> None:
        if "logging" in sys.modules:  # or else no handler can be listening
            import logging

            level = logging.DEBUG if self._is_quiet else logging.INFO
            logging.getLogger("chervil").log(level, "%s: %s", self.source.label, message)

    def graph(self, variant: Variant) -> Graph:
        graph = self.model().graph(variant.signature)
        if variant.singleton and (names := [x for x in _shape_inputs(graph) if x not in variant.signature.values]):
            raise NeedsValues(names)
        return graph

    def needs_sizes(self, variant: Variant) -> bool:
        """Whether the device compiles only for fixed sizes, and these are not."""
        return self.device.capabilities.needs_static_shapes and not variant.is_static

    def build(
        self, variant: Variant, on_graph: Callable[[Graph], None], on_kernel: OnKernel
    ) -> tuple[Plan, tuple[Kernel, ...], list[KvCacheGroup]]:
        lowered, groups = self._lower(variant, on_graph, on_kernel)
        plan, kernels = lowered.plan, lowered.kernels
        if plan.fallbacks and self._strict:
            problem = f"cannot run wholly on {self.device.target.device}, as strict=True asks"
            raise UnsupportedError(
                f"{self.source.label} {problem}. It needs the CPU for {describe_cpu_fallbacks(plan)}"
            )
        for kernel in kernels:
            on_kernel(kernel)
        return plan, kernels, groups

    def stages(self, variant: Variant) -> Stages:
        graphs: list[Graph] = []
        rules: list[tuple[str, tuple[str, ...]]] = []
        self._model = None
        self.model(is_mapped=False)  # the caller keeps the graphs
        lowered, _ = self._lower(variant, graphs.append, lambda kernel: None, lambda *firing: rules.append(firing))
        return Stages(graphs[0], graphs[1], rules, lowered)

    def source_graph(self, variant: Variant) -> Graph:
        self._model = None
        self.model(is_mapped=False)  # the caller keeps the graph
        return self.graph(variant)

    def release(self) -> None:
        self._model = None
        self.files.close()
        if (began := self._began) is not None:
            self._began = None
            dims.clear_memos()
            if sum(blob.size for blob in self.source.blobs) >= _MIN_TRIMMED_BYTES:
                from chervil.devices.cpu import llvm

                llvm.drop_pages()
                trim_heap()
            self.log(f"done after {perf_counter() - began:.1f} s")
            report_progress("done")

    def _lower(
        self, variant: Variant, on_graph: Callable[[Graph], None], on_kernel: OnKernel, on_rule: Observer | None = None
    ) -> tuple[Lowered, list[KvCacheGroup]]:
        def read() -> Graph:
            graph, self._model = self.graph(variant), None  # the parsed weights go before the passes copy them
            self.log(f"optimising {len(graph.nodes):,} nodes for {show_sizes(shapes) or 'no inputs'}")
            return graph

        def lower(graph: Graph, target: Target) -> Lowered:
            self.files.drop_pages()
            self.log(f"lowering {len(graph.nodes):,} nodes, and generating their kernels")
            return self.device.lower(graph, target, on_kernel)

        if self.needs_sizes(variant):
            raise NeedsSizes
        signature = variant.signature
        shapes = {name: x.shape for name, x in signature.types.items()}
        growing = {y: x for y, x in variant.state if x in signature.types and x not in signature.values}
        pipeline = Pipeline(self.device.target, self.precision, self.skipped_rules, on_graph, on_rule)
        return pipeline.compile(read, lower, growing)


def trim_heap() -> None:
    """Give Linux back the freed part of the C heap."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


def _shape_inputs(graph: Graph) -> list[str]:
    """The small integer inputs from which alone some size is computed. Token ids and the like are not among them."""
    from chervil.ir import ops

    names: dict[str, None] = {}
    for effect in graph.effects:
        if isinstance(effect.op, ops.ReadSize):
            inputs = [node.op for node in sorted_nodes([effect]) if isinstance(node.op, ops.Input)]
            if all(_may_be_shape(x.type) for x in inputs):
                names.update(dict.fromkeys(x.name for x in inputs))
    return list(names)


def _may_be_shape(x: TensorType) -> bool:
    return dtypes.is_integer(x.dtype) and x.rank <= 1 and dims.at_most(x.size, _MAX_SHAPE_LENGTH)
