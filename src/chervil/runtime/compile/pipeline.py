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
        from chervil.passes import optimize

        self.on_graph(graph := read())
        report_progress("optimising")
        graph = self.precision.before_rules(graph, self.target)
        graph = self.precision.after_rules(optimize(graph, self.target, observer=self.on_rule, skip=self.skipped_rules))
        self.on_graph(graph)
        return graph

    def compile(
        self,
        read: Callable[[], Graph],
        lower: Callable[[Graph, Target], Lowered],
        kv_caches: Mapping[str, str] | None = None,
    ) -> tuple[Lowered, list[KvCacheGroup]]:
        """`kv_caches` pairs outputs with the inputs that they may grow in place; the groups are those that do."""
        from chervil.passes.in_place import grow_in_place

        graph, groups = grow_in_place(self.optimize(read), kv_caches or {})
        report_progress("lowering")
        return lower(graph, self.target.with_numerics(self.precision.numerics)), groups
