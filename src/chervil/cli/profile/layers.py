"""Finds a launch's name and shapes in the model as it was read, since the compiler changes layouts and merges nodes."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from chervil.ir import dims, ops
from chervil.ir.dims import Shape, Symbol
from chervil.ir.dtypes import Array
from chervil.ir.graph import Graph, Node
from chervil.ir.plan import Launch
from chervil.ir.work import kind_of

Sizes = Mapping[Symbol, int]

# What the model may have had where a kernel is of some kind, likeliest first.
_RESTATED: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(("conv", "matmul"), (("conv", "matmul"),)),
    **dict.fromkeys(("pool", "reduce"), (("pool", "reduce"), ("conv", "matmul"))),
}
_WITH_INPUTS = ("conv", "matmul", "attention", "pool", "concat")


class Layer(NamedTuple):
    name: str
    kind: str
    shape: list[int]
    input_shapes: list[list[int]]  # empty unless it is one operator of the model


class SourceLayers:
    def __init__(self, graph: Graph | None, feed: Mapping[str, Array]) -> None:
        self._nodes: dict[str, list[Node]] = {}
        self._sizes: dict[Symbol, int] = {}
        weights: set[Node] = set()
        for node in graph.all_nodes() if graph else ():
            if isinstance(node.op, ops.Constant) or (node.inputs and all(x.node in weights for x in node.inputs)):
                weights.add(node)
            elif node.origin and node.types and not isinstance(node.op, ops.Input):
                self._nodes.setdefault(node.origin[0], []).append(node)
        for value in graph.inputs if graph else ():
            if isinstance(value.op, ops.Input) and value.op.name in feed:
                pairs = zip(value.shape, getattr(feed[value.op.name], "shape", ()))
                self._sizes |= {size: given for size, given in pairs if isinstance(size, Symbol)}

    def find(self, launch: Launch, sizes: Sizes) -> Layer:
        """For a call with these sizes. A node's shape serves if it has as many elements as the launch's result."""
        kind, own = launch.work.kind, [dims.evaluate(size, sizes) for size in launch.work.shape]
        names = launch.origin[: launch.anchor_names or None]
        if kind in ("program", "fallback"):  # many layers in one
            return Layer(" to ".join(dict.fromkeys(names[:1] + names[-1:])) or launch.label, kind, own, [])
        known, nodes = {**self._sizes, **sizes}, [node for name in names for node in self._nodes.get(name, ())]
        shapes = {node: shape for node in nodes if (shape := _evaluated(node.types[0].shape, known)) is not None}
        fitting = [node for node, shape in shapes.items() if prod(shape) == prod(own)]
        alike = _of_kinds(nodes, _RESTATED.get(kind, ((kind,),)))
        if launch.in_bands and len(alike) == 1 and alike[0] in shapes:
            fitting = alike
        if found := [node for node in alike if node in fitting]:
            (name, *_), kind = found[0].origin, kind_of(found[0].op.label) or kind
            is_clear = kind in _WITH_INPUTS and len({tuple(x.shape for x in node.inputs) for node in found}) == 1
            result = self._nodes[name][-1]  # a front end may reshape what the operator gives
            shape = shapes[result if result in fitting else found[0]]
            return Layer(name, kind, shape, _input_shapes(found[0], known) if is_clear else [])
        # Of a fused group, the last node that computes gives the result.
        last = [node for node in fitting if not isinstance(node.op, ops.VIEWS)][-1:] or fitting[-1:]
        name = next((node.origin[0] for node in (*alike, *last)), names[0] if names else launch.label)
        return Layer(name, kind, shapes[last[0]] if last else own, [])


def _of_kinds(nodes: Sequence[Node], choices: Sequence[Sequence[str]]) -> list[Node]:
    """For the first choice that has any."""
    return next(filter(None, ([x for x in nodes if kind_of(x.op.label) in kinds] for kinds in choices)), [])


def _evaluated(shape: Shape, sizes: Sizes) -> list[int] | None:
    return [dims.evaluate(size, sizes) for size in shape] if dims.symbols_of(*shape) <= sizes.keys() else None


def _input_shapes(node: Node, sizes: Sizes) -> list[list[int]]:
    shapes = [shape for x in node.inputs if (shape := _evaluated(x.shape, sizes)) is not None]
    return shapes if len(shapes) == len(node.inputs) else []
