"""A Graph as a model: stored as its text and arrays, and made again for each signature."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from operator import is_
from typing import Any

import numpy as np

from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.model import Model, Signature, TensorInfo
from chervil.ir import build, dims, dtypes, ops
from chervil.ir.dims import Dim, Expr, Symbol
from chervil.ir.graph import Check, Graph, Node, TypeMismatch, Value, describe_origin
from chervil.ir.plan import ALIGNMENT
from chervil.ir.rewrite import Rewriter
from chervil.ir.text import format_graph, parse_graph


def write_graph(graph: Graph) -> tuple[bytes, tuple[dtypes.Array, ...]]:
    """The main file, and the parts of the external one."""
    arrays: list[dtypes.Array] = []
    text = format_graph(graph, arrays)
    starts, parts = aligned(arrays)
    table = [[array.dtype.name, array.shape, start] for array, start in zip(arrays, starts)]
    return json.dumps({"text": text, "arrays": table}).encode(), parts


def aligned(arrays: Iterable[dtypes.Array]) -> tuple[list[int], tuple[dtypes.Array, ...]]:
    """Where each array starts in one file, and that file's parts, with the padding."""
    starts, parts, end = [], list[dtypes.Array](), 0
    for array in arrays:
        starts.append(end)
        parts += [array, np.zeros(-array.nbytes % ALIGNMENT, np.uint8)]
        end += array.nbytes + len(parts[-1])
    return starts, tuple(parts)


def read_graph(data: memoryview, open_external: Callable[[str], memoryview]) -> Model:
    document, weights = json.loads(bytes(data)), open_external("arrays")
    arrays = [np.ndarray(shape, dtypes.from_name(dtype), weights, start) for dtype, shape, start in document["arrays"]]
    return GraphModel(parse_graph(document["text"], arrays))


class GraphModel:
    optional_inputs: Sequence[TensorInfo] = ()

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        names = graph.output_names or [f"output_{position}" for position in range(len(graph.outputs))]
        self.inputs = [TensorInfo.of(x.op.name, x.type) for x in graph.inputs if isinstance(x.op, ops.Input)]
        self.outputs = [TensorInfo.of(name, x.type) for name, x in zip(names, graph.outputs)]
        if len({info.name for info in self.inputs}) < len(self.inputs):
            raise ModelError("two of the graph's inputs have the same name")
        named = {size for x in graph.inputs for size in x.shape}
        if hidden := sorted(x.name for x in dims.symbols_of(*named) if x not in named):
            raise UnsupportedError(f"the size {hidden[0]!r} must stand alone in the shape of some input of the graph")

    def check(self, outputs: Sequence[str] | None = None) -> None:
        names = [info.name for info in self.outputs]
        if unknown := [name for name in outputs or () if name not in names]:
            raise InputError(f"the graph has no output {unknown[0]!r}; it has {', '.join(map(repr, names))}")

    def graph(self, signature: Signature) -> Graph:
        self.check(signature.outputs)
        positions = {info.name: position for position, info in enumerate(self.outputs)}
        names = tuple(signature.outputs or positions)
        inputs = {name: build.parameter(name, x.dtype, x.shape) for name, x in signature.types.items()}
        pairs = [(info.name, old, inputs[info.name]) for info, old in zip(self.inputs, self._graph.inputs)]
        sizes = [(name, a, b) for name, old, new in pairs for a, b in zip(old.shape, new.shape)]
        resize = Resizer({old: new for _, old, new in reversed(sizes) if isinstance(old, Symbol)})
        # A graph's sizes are types, not hints, so the signature must keep to them.
        checks = [Check(new, "equals", resize(old), f"the size {old} of input {name!r}") for name, old, new in sizes]
        for name, old, new in sizes:
            for check in ops.bounds_checks(new, old) if isinstance(old, Symbol) else ():
                checks.append(replace(check, right=resize(check.right), what=f"the size {old} of input {name!r}"))
        required = tuple(Node(ops.Require(check), ()) for check in checks if not check.decided())
        given = inputs | {name: build.constant(array) for name, array in signature.values.items()}
        body = resize.graph(self._graph, [build.reshape(given[name], resize(old.shape)) for name, old, _ in pairs])
        outputs = tuple(body.outputs[positions[name]] for name in names)
        return Graph(tuple(inputs.values()), outputs, names, required + body.effects)


class Resizer:
    """Makes operators and graphs again with other sizes in the place of symbols. `sizes` gains the others."""

    def __init__(self, sizes: Mapping[Symbol, Dim]) -> None:
        self.sizes = dict(sizes)

    def __call__(self, item: Any) -> Any:
        if isinstance(item, Expr):
            for symbol in item.symbols - self.sizes.keys():
                self.sizes[symbol] = Symbol(symbol.name, symbol.low, self(symbol.high))
            return dims.substitute(item, self.sizes)
        if isinstance(item, tuple):
            return item if all(map(is_, item, parts := tuple(map(self, item)))) else parts
        if isinstance(item, Graph):
            return self.graph(item, [Node(self(x.op), (), x.node.origin).output for x in item.inputs])
        if is_dataclass(item) and not isinstance(item, type):
            old = {field.name: getattr(item, field.name) for field in fields(item)}
            new = {name: self(value) for name, value in old.items()}
            return item if all(map(is_, old.values(), new.values())) else replace(item, **new)
        return item

    def graph(self, graph: Graph, inputs: Sequence[Value]) -> Graph:
        rewriter = Rewriter(zip(graph.inputs, inputs))
        for node in graph.nodes[len(graph.inputs) :]:
            op = self(node.op)
            try:
                rewriter.copy(node, op)
            except TypeMismatch as error:
                raise TypeMismatch(f"{describe_origin(node.origin)}: {error}") from None
        return replace(rewriter.finish(graph), inputs=tuple(inputs))
