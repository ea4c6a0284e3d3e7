"""Rewrites a graph into the operators that a target schedules, with its weights packed."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from chervil.frozen import frozen
from chervil.ir import build, ops
from chervil.ir.composites import Attention
from chervil.ir.dims import Dim, Symbol
from chervil.ir.graph import Graph, Node, Op, TensorType, Value, originating
from chervil.ir.launch import RunKernel
from chervil.ir.rewrite import Rewriter, map_regions, rebuild_value, with_inputs
from chervil.ir.target import Target
from chervil.lower.schedules.kinds import Schedules, schedules_for
from chervil.lower.select import views, weights
from chervil.lower.select.cpu_fallback import OnCpu


@frozen
class Define(Op):
    """A `ReadSize` of an expression, which the plan computes without a kernel."""

    symbol: Symbol
    size: Dim
    is_effect: ClassVar[bool] = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return ()

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


def prepare(graph: Graph, target: Target) -> Graph:
    schedules, rewriter, merger = schedules_for(target), Rewriter(), _Merger()
    for node in graph.nodes:
        inputs = list(rewriter.mapped(node.inputs))
        with originating(*node.origin):
            for position in node.op.written if isinstance(node.op, RunKernel) else ():
                inputs[position] = views.stored(inputs[position])
            selected = None if node.op.is_effect or not inputs else _select(node, inputs, schedules)
        if isinstance(node.op, ops.ReadSize) and isinstance(inputs[0].op, ops.Sizes):
            rewriter.effects.append(Node(Define(node.op.symbol, *inputs[0].op.elements), (), node.origin))
        elif selected is None:
            inside = schedules.host if isinstance(node.op, OnCpu) else target
            op = map_regions(node.op, partial(prepare, target=inside))
            rewriter.add(merger.keep(with_inputs(node, tuple(inputs), op)), node.outputs)
        else:
            rewriter.values[node.output] = merger.merge(selected)
        # Lowering may drop or replace a node, and the model's own checks come before those of its replacement.
        if not node.op.is_effect:
            rewriter.effects += [Node(ops.Require(check), (), node.origin) for check in node.checks]

    # Each output needs its own buffer, so one that already lives in another is copied.
    outputs: dict[Value, None] = {}
    for value in rewriter.mapped(graph.outputs):
        has_buffer = (
            value in outputs or value.op.is_effect or isinstance(value.op, ops.Input | ops.Constant | ops.Append)
        )
        outputs[views.stored(value) if has_buffer else value] = None
    return replace(graph, outputs=tuple(outputs), effects=tuple(rewriter.effects))


def _select(node: Node, inputs: list[Value], schedules: Schedules) -> Value | None:
    result = node.output
    if isinstance(node.op, ops.Append):
        cache = inputs[0].node.inputs[0] if isinstance(inputs[0].op, ops.Reshape) else inputs[0]
        ops.expect(isinstance(cache.op, ops.Input), "only an input can be appended to in place")
    elif 0 in result.shape:
        return build.broadcast(build.constant(np.zeros((), result.dtype)), result.shape)
    if isinstance(node.op, Attention):
        inputs = [inputs[0], *map(views.before_upcast, inputs[1:])]  # a KV cache is read as it is stored
    return schedules.select(node, inputs)


class _Merger:
    """Merges equal nodes that selection makes, and packs the constants among them: each once, however often used."""

    def __init__(self) -> None:
        self._settled: set[Node] = set()
        self._made: dict[Hashable, Node] = {}

    def keep(self, node: Node) -> Node:
        self._settled.add(node)
        return node

    def merge(self, value: Value) -> Value:
        return rebuild_value(value, self._merged, skip=self._settled)

    def _merged(self, node: Node, inputs: tuple[Value, ...]) -> Node:
        key: Hashable = (node.op, inputs)
        if isinstance(node.op, ops.Constant) and node.op.array.size == 1:
            key = (node.types, node.op.array.tobytes())
        if key not in self._made:
            # A stored constant, such as a packed weight, is computed now.
            array = weights.constant_of(inputs[0]) if isinstance(node.op, views.Stored) else None
            self._made[key] = self.keep(Node(node.op, inputs) if array is None else Node(ops.Constant(array), ()))
        return self._made[key]
