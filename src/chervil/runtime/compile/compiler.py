"""Takes a source and a signature through the front end, the passes, lowering and the device's code generator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from chervil.devices.device import Device
from chervil.errors import UnsupportedError
from chervil.formats.model import Model, NeedsSizes, NeedsValues
from chervil.formats.source import Source
from chervil.ir import dims, dtypes
from chervil.ir.graph import Graph, TensorType, sorted_nodes
from chervil.ir.plan import Plan, describe_cpu_fallbacks
from chervil.runtime.cache.blobs import trim_memory
from chervil.runtime.compile.precision import EXACT, Precision
from chervil.runtime.request.signatures import Variant

if TYPE_CHECKING:
    from chervil.lower import Lowered
    from chervil.passes.engine import Observer
    from chervil.passes.in_place import Group

# Gets a stage's name, the work done and the total, which is 0 when unknown.
Progress: TypeAlias = Callable[[str, int, int], None]

_MAX_SHAPE_LENGTH = 16
# Trimming takes tens of milliseconds, which a small model would not repay.
_MIN_TRIMMED = 4 << 20

_progress: ContextVar[Progress] = ContextVar("progress", default=lambda stage, done, total: None)


@contextmanager
def reporting(progress: Progress) -> Iterator[None]:
    """Tell `progress` about the plans that are built inside."""
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def current_progress() -> Progress:
    return _progress.get()


@dataclass(frozen=True)
class Stages:
    source: Graph
    optimized: Graph
    rules: list[tuple[str, tuple[str, ...]]]  # each firing's rule and source nodes
    lowered: Lowered


class Compiler(threading.local):
    """It holds the parsed model only between `model` and `rest`, and for each thread apart."""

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
            _progress.get()("reading", 0, 0)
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
        return self.device.target.kind in ("xla", "openvx") and not variant.is_static

    def build(
        self, variant: Variant, see: Callable[[Graph], None] = lambda graph: None
    ) -> tuple[Plan, bytes, list[Group]]:
        lowered, groups = self._lower(variant, see)
        plan, kernels = lowered.plan, lowered.kernels
        del lowered
        if plan.fallbacks and self._strict:
            problem = f"cannot run wholly on {self.device.target.device}, as strict=True asks"
            raise UnsupportedError(
                f"{self.source.label} {problem}. It needs the CPU for {describe_cpu_fallbacks(plan)}"
            )
        self._trim()
        return plan, self.device.compile(kernels, partial(_progress.get(), "generating code")), groups

    def stages(self, variant: Variant) -> Stages:
        graphs: list[Graph] = []
        rules: list[tuple[str, tuple[str, ...]]] = []
        lowered, _ = self._lower(variant, graphs.append, lambda *firing: rules.append(firing))
        return Stages(graphs[0], graphs[1], rules, lowered)

    def rest(self) -> None:
        self._model = None
        if self._has_worked:
            self._has_worked = False
            self._trim()
            _progress.get()("done", 0, 0)

    def _lower(
        self, variant: Variant, keep: Callable[[Graph], None] = lambda graph: None, observer: Observer | None = None
    ) -> tuple[Lowered, list[Group]]:
        """`keep` gets the graph as read, and then as optimised."""
        from chervil.passes import optimize
        from chervil.passes.in_place import grow_in_place

        if self.needs_sizes(variant):
            raise NeedsSizes
        report, target = _progress.get(), self.device.target
        keep(graph := self.graph(variant))
        self._model = None  # each stage's weights go before the next stage copies them
        report("optimising", 0, 0)
        graph = self.precision.before_rules(graph, target)
        keep(graph := self.precision.after_rules(optimize(graph, target, observer=observer, skip=self.skipped_rules)))
        growing = {y: x for y, x in variant.state if x in variant.signature.types and x not in variant.signature.values}
        graph, groups = grow_in_place(graph, growing)
        report("lowering", 0, 0)
        return self.device.lower(graph, self.precision.target(target)), groups

    def _trim(self) -> None:
        if sum(blob.size for blob in self.source.blobs) >= _MIN_TRIMMED:
            trim_memory()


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
