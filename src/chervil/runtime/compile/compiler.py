"""Takes a source and a signature through the front end, the passes, lowering and the device's code generator."""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from chervil.devices.device import Device
from chervil.errors import UnsupportedError
from chervil.formats.model import Model, NeedsSizes, NeedsValues
from chervil.formats.source import Source
from chervil.ir import dims, dtypes
from chervil.ir.graph import Graph, TensorType, sorted_nodes
from chervil.ir.plan import Plan, describe_cpu_fallbacks
from chervil.runtime.compile.pipeline import Pipeline
from chervil.runtime.compile.precision import EXACT, Precision
from chervil.runtime.compile.progress import report_progress
from chervil.runtime.request.signatures import Variant

if TYPE_CHECKING:
    from chervil.lower import Lowered
    from chervil.passes.engine import Observer
    from chervil.passes.in_place import KvCacheGroup

_MAX_SHAPE_LENGTH = 16
# Trimming takes tens of milliseconds, which a small model would not repay.
_MIN_TRIMMED_BYTES = 4 << 20


@dataclass(frozen=True)
class Stages:
    source: Graph
    optimized: Graph
    rules: list[tuple[str, tuple[str, ...]]]  # each firing's rule and source nodes
    lowered: Lowered


class Compiler(threading.local):
    """It holds the parsed model only between `model` and `release`, and for each thread apart."""

    def __init__(
        self, source: Source, device: Device, skipped_rules: tuple[str, ...], strict: bool, precision: Precision = EXACT
    ) -> None:
        self.source, self.device, self.skipped_rules, self._strict = source, device, skipped_rules, strict
        self.precision = precision
        self._model: Model | None = None
        self._has_worked = False

    def model(self) -> Model:
        model = self._model
        if model is None:
            report_progress("reading")
            self._has_worked = True
            model = self._model = self.source.model()
        return model

    def graph(self, variant: Variant) -> Graph:
        graph = self.model().graph(variant.signature)
        if variant.singleton and (names := [x for x in _shape_inputs(graph) if x not in variant.signature.values]):
            raise NeedsValues(names)
        return graph

    def needs_sizes(self, variant: Variant) -> bool:
        """Whether the device compiles only for fixed sizes, and these are not."""
        return self.device.capabilities.needs_static_shapes and not variant.is_static

    def build(self, variant: Variant, on_graph: Callable[[Graph], None]) -> tuple[Plan, bytes, list[KvCacheGroup]]:
        lowered, groups = self._lower(variant, on_graph)
        plan, kernels = lowered.plan, lowered.kernels
        del lowered
        if plan.fallbacks and self._strict:
            problem = f"cannot run wholly on {self.device.target.device}, as strict=True asks"
            raise UnsupportedError(
                f"{self.source.label} {problem}. It needs the CPU for {describe_cpu_fallbacks(plan)}"
            )
        self._trim()
        return plan, self.device.compile(kernels, partial(report_progress, "generating code")), groups

    def stages(self, variant: Variant) -> Stages:
        graphs: list[Graph] = []
        rules: list[tuple[str, tuple[str, ...]]] = []
        lowered, _ = self._lower(variant, graphs.append, lambda *firing: rules.append(firing))
        return Stages(graphs[0], graphs[1], rules, lowered)

    def release(self) -> None:
        self._model = None
        if self._has_worked:
            self._has_worked = False
            self._trim()
            report_progress("done")

    def _lower(
        self, variant: Variant, on_graph: Callable[[Graph], None], on_rule: Observer | None = None
    ) -> tuple[Lowered, list[KvCacheGroup]]:
        def read() -> Graph:
            graph, self._model = self.graph(variant), None  # the parsed weights go before the passes copy them
            return graph

        if self.needs_sizes(variant):
            raise NeedsSizes
        signature = variant.signature
        growing = {y: x for y, x in variant.state if x in signature.types and x not in signature.values}
        pipeline = Pipeline(self.device.target, self.precision, self.skipped_rules, on_graph, on_rule)
        return pipeline.compile(read, self.device.lower, growing)

    def _trim(self) -> None:
        """Give Linux back what only compiling needs: the freed part of the C heap, and the resident pages of LLVM."""
        if sum(blob.size for blob in self.source.blobs) >= _MIN_TRIMMED_BYTES:
            from chervil.devices.cpu import llvm

            gc.collect()
            llvm.drop_pages()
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
