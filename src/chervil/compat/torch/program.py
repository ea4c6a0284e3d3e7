"""One segment of an ATen graph, as a model."""

import json
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from chervil.compat.torch.tracing import float_input
from chervil.formats.files import Blob
from chervil.formats.source import Source
from chervil.formats.torch.aliasing import mutated_inputs
from chervil.formats.torch.capture import GraphWriter, document, hint_of, weight_array
from chervil.formats.torch.program import Json, parse_program


class SizeInput(NamedTuple):
    """A symbol that no input's shape tells: the number `node`, or the size of its `axis`."""

    symbol: Any
    node: Node
    axis: int | None
    is_size: bool  # never negative, so it can be passed as the shape of an empty tensor


def memory_order(x: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the slowest to the fastest, or None if that is their own order.

    Tensors cross in this order, so a channels-last one is not copied, and a result has PyTorch's strides.
    """
    strides = {axis: hint_of(stride) for axis, stride in enumerate(x.stride()) if hint_of(x.shape[axis]) != 1}
    if not all(strides.values()) or (axes := sorted(strides, key=lambda axis: -strides[axis])) == list(strides):
        return None
    places = iter(axes)
    return tuple(next(places) if axis in strides else axis for axis in range(x.dim()))


class SegmentProgram:
    """A call takes the `operands`: the inputs, then the weights, the floats and the sizes."""

    def __init__(
        self,
        module: GraphModule,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        weights: Mapping[Node, bool],
        floats: Sequence[Node],
        sizes: Sequence[SizeInput],
        outputs: Sequence[Node],
    ) -> None:
        """`weights` says whether each is a parameter."""
        self._module, self._nodes = module, nodes
        self.inputs, self.weights, self.floats, self.sizes, self.outputs = inputs, weights, floats, sizes, outputs
        self.operands = [*inputs, *weights, *floats, *(x.node for x in sizes)]
        self.mutated = set[str]()
        if any(getattr(getattr(x.target, "_schema", None), "is_mutable", False) for x in nodes):
            self.mutated = mutated_inputs(parse_program(json.loads(document(self._graph({}), {}))).main)

    def source(self, constants: Mapping[Node, Any], label: str) -> Source:
        """With these weights and floats as constants, and the others as inputs."""
        weights = {
            x.name: Blob.of_arrays((weight_array(x.name, constants[x]),)) for x in self.weights if x in constants
        }
        return Source("aten", label, Blob.of_bytes(document(self._graph(constants), {x: x for x in weights})), weights)

    def interpreted(self, operands: Sequence[Any]) -> list[torch.Tensor]:
        """Its results, by PyTorch. The sizes that are no operands come from their formulas."""
        values, symbols = dict(zip(self.operands, operands)), dict[Any, int]()
        for node, x in values.items():
            pairs = zip(node.meta["val"].shape, x.shape) if isinstance(x, torch.Tensor) else [(node.meta["val"], x)]
            symbols |= {size.node.expr: number for size, number in pairs if isinstance(size, torch.SymInt)}

        def value_of(node: Node) -> Any:
            if node in values or node.op == "get_attr":
                return values[node] if node in values else attrgetter(str(node.target))(self._module)
            found = sympy.sympify(node.meta["val"].node.expr).xreplace(
                {k: sympy.Integer(v) for k, v in symbols.items()}
            )
            return node.meta["val"].node.pytype(found)

        for node in self._nodes:
            assert callable(node.target)
            values[node] = node.target(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))
        return [values[x] for x in self.outputs]

    def _graph(self, constants: Mapping[Node, Any]) -> Json:
        writer, inputs = GraphWriter(self._module), list[Json]()
        for node in (*self.inputs, *self.weights):
            value = node.meta["val"]
            order = None if node in constants else memory_order(value)
            inputs.append(given := writer.value(node.name, value, order))
            back = order and [order.index(axis) for axis in range(len(order))]
            writer.replaced[node] = _permuted(writer, f"{node.name}.axes", given, value, back, None) if back else given
        values = tree_leaves([x.meta.get("val") for x in (*self.inputs, *self.weights, *self._nodes)])
        is_wide = any(getattr(x, "dtype", None) in (torch.float64, torch.complex128) for x in values)
        # The operators would round a float to float32 anyway, and every GPU has that.
        dtype = torch.float64 if is_wide else torch.float32
        for node in self.floats:
            writer.replaced[node] = (
                {"as_float": constants[node]} if node in constants else float_input(writer, node, dtype)
            )
            inputs += [] if node in constants else [writer.replaced[node]]
        for x in self.sizes:
            inputs.append(
                writer.empty(str(x.symbol), x.symbol) if x.is_size else writer.number(str(x.symbol), "int", x.symbol)
            )
        writer.write(self._nodes)
        outputs = []
        for node in self.outputs:
            result, order = writer.argument(node), memory_order(node.meta["val"])
            outputs.append(
                _permuted(writer, f"{node.name}.stored", result, node.meta["val"], order, order) if order else result
            )
        return writer.graph(inputs, outputs)


def _permuted(
    writer: GraphWriter,
    name: str,
    operand: Json,
    value: torch.Tensor,
    axes: Collection[int],
    order: Sequence[int] | None,
) -> Json:
    result = writer.value(name, value, order)
    writer.add(name, "torch.ops.aten.permute.default", [("self", operand), ("dims", {"as_ints": list(axes)})], [result])
    return result
