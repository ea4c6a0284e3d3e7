"""The one way from a graph to a plan, for the runtime and for the exports."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from chervil.frozen import frozen
from chervil.ir.graph import Graph
from chervil.ir.target import Target
from chervil.runtime.compile.precision import Precision
from chervil.runtime.compile.progress import report_progress

if TYPE_CHECKING:
    from chervil.lower import Lowered
    from chervil.passes.engine import Observer
    from chervil.passes.in_place import KvCacheGroup


@frozen
class Pipeline:
    """It calls `read` for the graph, so that no caller holds one stage's weights while the next copies them."""

    target: Target
    precision: Precision
    skipped_rules: tuple[str, ...] = ()
    on_graph: Callable[[Graph], None] = lambda graph: None  # gets the graph as read, and then as optimised
    on_rule: Observer | None = None

    def optimize(self, read: Callable[[], Graph]) -> Graph:
        return self._optimize(read)[0]

    def _optimize(self, read: Callable[[], Graph]) -> tuple[Graph, Precision]:
        from chervil.passes import optimize

        self.on_graph(graph := read())
        report_progress("optimising")
        precision = self.precision.for_model(graph, self.target)
        graph = precision.before_rules(graph, self.target)
        graph = optimize(graph, self.target, observer=self.on_rule, skip=self.skipped_rules)
        self.on_graph(graph := precision.after_rules(graph, self.target))
        return graph, precision

    def compile(
        self,
        read: Callable[[], Graph],
        lower: Callable[[Graph, Target], Lowered],
        kv_caches: Mapping[str, str] | None = None,
    ) -> tuple[Lowered, list[KvCacheGroup]]:
        """`kv_caches` pairs outputs with the inputs that they may grow in place; the groups are those that do."""
        from chervil.passes.in_place import grow_in_place

        graph, precision = self._optimize(read)
        graph, groups = grow_in_place(graph, kv_caches or {})
        report_progress("lowering")
        return lower(graph, self.target.with_numerics(precision.numerics)), groups
