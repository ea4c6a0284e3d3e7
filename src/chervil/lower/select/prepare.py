"""Rewrites a graph into the operators that a target schedules, with its weights packed."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from chervil.ir import build, ops
from chervil.ir.composites import Attention
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph, Node, Value, originating, sorted_nodes
from chervil.ir.launch import RunKernel
from chervil.ir.target import CpuTarget, GpuTarget, Target
from chervil.lower.schedules.cpu import dispatch as cpu
from chervil.lower.schedules.gpu import dispatch as gpu
from chervil.lower.select import views, weights
from chervil.lower.select.partition import OnCpu

# Works out a value that is to be stored, if it is constant.
Packer: TypeAlias = Callable[[Value], Array | None]


def prepare(graph: Graph, target: Target, pack: Packer = weights.constant_of) -> Graph:
    values: dict[Value, Value] = {}
    effects: list[Node] = []
    merger = _Merger(pack)
    for node in graph.nodes:
        inputs = [values[value] for value in node.inputs]
        with originating(*node.origin):
            for position in node.op.written if isinstance(node.op, RunKernel) else ():
                inputs[position] = views.stored(inputs[position])
            selected = None if node.op.is_effect or not inputs else _select(node, inputs, target)
        if selected is None:
            inside = target.host if isinstance(target, GpuTarget) and isinstance(node.op, OnCpu) else target
            op = node.op.with_regions([prepare(region, inside, pack) for region in node.op.regions])
            kept = merger.keep(Node(op, inputs, node.origin) if inputs else node)
            values.update(zip(node.outputs, kept.outputs))
            effects += [kept] * node.op.is_effect
        else:
            values[node.output] = merger.merge(selected)
        # Lowering may drop or replace a node, and the model's own checks come before those of its replacement.
        if not node.op.is_effect:
            effects += [Node(ops.Require(check), (), node.origin) for check in node.checks]

    # An output needs memory of its own, which a value that is already somewhere else does not get.
    outputs: dict[Value, None] = {}
    for value in (values[output] for output in graph.outputs):
        elsewhere = (
            value in outputs or value.op.is_effect or isinstance(value.op, ops.Input | ops.Constant | ops.Append)
        )
        outputs[views.stored(value) if elsewhere else value] = None
    return replace(graph, outputs=tuple(outputs), effects=tuple(effects))


def _select(node: Node, inputs: list[Value], target: Target) -> Value | None:
    result = node.output
    if isinstance(node.op, ops.Append):
        ops.expect(isinstance(inputs[0].op, ops.Input), "only an input can be appended to in place")
    elif 0 in result.shape:
        return build.broadcast(build.constant(np.zeros((), result.dtype)), result.shape)
    if isinstance(node.op, Attention):
        inputs = [inputs[0], *map(views.before_upcast, inputs[1:])]  # a KV cache is read as it is stored
    assert isinstance(target, CpuTarget | GpuTarget)
    if isinstance(target, CpuTarget):
        return cpu.SELECTOR(node, inputs, target)
    return (gpu.SELECTOR if target.kind == "gpu" else gpu.FRAGMENT_SELECTOR)(node, inputs, target)


class _Merger:
    """Merges equal nodes that selection makes, and packs the constants among them: each once, however often used."""

    def __init__(self, pack: Packer) -> None:
        self._pack = pack
        self._settled: set[Node] = set()
        self._made: dict[Hashable, Node] = {}

    def keep(self, node: Node) -> Node:
        self._settled.add(node)
        return node

    def merge(self, value: Value) -> Value:
        merged: dict[Value, Value] = {}
        for node in sorted_nodes([value.node], skip=self._settled):
            inputs = tuple(merged.get(x, x) for x in node.inputs)
            key: Hashable = (node.op, inputs)
            if isinstance(node.op, ops.Constant) and node.op.array.size == 1:
                key = (node.types, node.op.array.tobytes())
            if key not in self._made:
                self._made[key] = self.keep(_packed(Node(node.op, inputs, node.origin), self._pack))
            merged[node.output] = self._made[key].output
        return merged.get(value, value)


def _packed(node: Node, pack: Packer) -> Node:
    """A stored constant, such as a packed weight, is worked out now."""
    array = pack(node.inputs[0]) if isinstance(node.op, views.Stored) else None
    return node if array is None else Node(ops.Constant(array), (), node.origin)
