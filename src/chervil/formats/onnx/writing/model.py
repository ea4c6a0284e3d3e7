"""A model's protobuf: its graphs, their nodes and the weights."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
from onnx import helper, numpy_helper

from chervil.formats.files import digest_of
from chervil.formats.onnx.writing import operators
from chervil.formats.onnx.writing.types import FIRST_OPSET, LATER_OPERATORS, element_type, opset_for
from chervil.formats.writing.layout import channels_first
from chervil.formats.writing.loops import with_counted_trips
from chervil.formats.writing.names import Names, input_names, output_names
from chervil.formats.writing.translation import Body, Native, Scope, native
from chervil.ir import build, dims, ops
from chervil.ir.dims import Symbol
from chervil.ir.dtypes import INT64, Array, DType
from chervil.ir.graph import Graph, Node, TensorType, Value, originating
from chervil.version import __version__

_MAX_FILE = 2**31 - 1  # protobuf's limit
_MIN_EXTERNAL = 1 << 10
_PAGE = 1 << 12  # external weights start on one, so that a runtime can map them


def write(graph: Graph) -> dict[str, bytes]:
    graph = channels_first(with_counted_trips(graph))
    inputs, names = dict(zip(input_names(graph), graph.inputs)), Names([*input_names(graph), *output_names(graph)])
    outputs = [_output_name(name, x, inputs, names) for name, x in zip(output_names(graph), graph.outputs)]
    main = _GraphWriter(model := _ModelState(names))
    for name, x in inputs.items():
        main.declare(x, name)
    main.bind(graph.inputs)
    results = main.inline(graph, graph.inputs)
    symbols = dims.symbols_of(*(size for x in graph.inputs for size in x.shape))
    proto = main.finish("model", inputs, results, outputs, symbols)
    main.refusals.expect_none("ONNX")
    opsets = [helper.make_opsetid("", model.opset)]
    imports = [*opsets, *(helper.make_opsetid(domain, 1) for domain in sorted(model.domains - {""}))]
    whole = helper.make_model(proto, opset_imports=imports, producer_name="chervil", producer_version=__version__)
    whole.ir_version = helper.find_min_ir_version_for(opsets)
    beside = _add_weights(whole, dict(model.constants.values()))
    return {"": whole.SerializeToString(), **beside}


def _output_name(name: str, x: Value, inputs: Mapping[str, Value], names: Names) -> str:
    """Inputs and outputs share one set of names in ONNX, unlike in a SavedModel."""
    if inputs.get(name, x) == x:
        return name
    other = names.fresh(name)
    warnings.warn(f"the output {name!r} is {other!r} in ONNX, as an input has its name", stacklevel=1)
    return other


def _add_weights(model: onnx.ModelProto, arrays: Mapping[str, Array]) -> dict[str, bytes]:
    """The file for the large ones, if the model cannot hold them. It is named after its contents."""
    size = model.ByteSize() + sum(array.nbytes + len(name.encode()) + _PAGE for name, array in arrays.items())
    parts, places, end = list[bytes](), [], 0
    for name, array in arrays.items():
        tensor = numpy_helper.from_array(array, name)
        is_external = size > _MAX_FILE and array.nbytes >= _MIN_EXTERNAL
        if is_external:
            data = tensor.raw_data
            parts += [bytes(-end % _PAGE), data]
            end += len(parts[-2]) + len(data)
            tensor.ClearField("raw_data")
            places.append((len(model.graph.initializer), end - len(data), len(data)))
        model.graph.initializer.append(tensor)
    if not places:
        return {}
    contents = b"".join(parts)
    location = f"weights-{digest_of(contents)[:16]}.data"
    for position, offset, length in places:
        tensor = model.graph.initializer[position]
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
    return {location: contents}


@dataclass
class _ModelState:
    names: Names
    constants: dict[object, tuple[str, Array]] = field(default_factory=dict)  # by their place in memory
    opset: int = FIRST_OPSET
    domains: set[str] = field(default_factory=set)


class _GraphWriter(Scope):
    def __init__(self, model: _ModelState, parent: _GraphWriter | None = None) -> None:
        super().__init__(parent)
        self._model = model
        self._nodes: list[onnx.NodeProto] = []
        self._conditions: list[Value] = []

    def translate(self, node: Node) -> Value | Sequence[Value]:
        return operators.translate(self, node)

    def size_of(self, x: Value, axis: int) -> Value:
        return native("Shape", TensorType(INT64, (1,)), x, start=axis, end=axis + 1)

    def emit_assertion(self, holds: Value, message: str) -> None:
        """ONNX has no assertion, so this is a 0 that is gathered from out of range unless the condition holds."""
        index = build.cast(build.logical_not(holds), INT64)
        with originating(message):  # a runtime's error names the node
            self._conditions.append(native("Gather", index.type, build.constant([0], INT64), index))

    def emit(self, node: Node, operands: Sequence[str]) -> Sequence[str]:
        for x in node.types:
            self._element_type(x.dtype, node)
        if isinstance(node.op, ops.Constant):
            array, constants = node.op.array, self._model.constants
            place = array.ctypes.data, array.dtype, array.shape, array.strides
            return [constants.setdefault(place, (self._model.names.fresh("constant"), array))[0]]
        assert isinstance(node.op, Native)
        self._model.opset = max(self._model.opset, LATER_OPERATORS.get(node.op.name, FIRST_OPSET))
        bodies = {name: self._region(body) for name, body in node.op.bodies.items()}
        stem = node.origin[-1] if node.origin else node.op.name
        names = [self._model.names.fresh(stem or node.op.name) for _ in node.types]
        domain, _, op = node.op.name.rpartition(".")
        self._model.domains.add(domain)
        attributes = {**node.op.attributes, **bodies}
        self._nodes.append(helper.make_node(op, operands, names, names[0], domain=domain or None, **attributes))
        return names

    def finish(
        self,
        title: str,
        inputs: Mapping[str, Value],
        results: Sequence[Value],
        outputs: Sequence[str],
        symbols: frozenset[Symbol] = frozenset(),
    ) -> onnx.GraphProto:
        """The sizes that depend on `symbols` alone are declared, and the others are left open."""
        results = [*map(self._guarded, results[:1]), *results[1:]]
        self._give_names(list(map(self.name, results)), outputs, inputs)
        taken = [self._declared(name, x, symbols) for name, x in inputs.items()]
        given = [self._declared(name, x, symbols) for name, x in zip(outputs, results)]
        return helper.make_graph(self._nodes, title, taken, given)

    def _give_names(self, tensors: Sequence[str], outputs: Sequence[str], inputs: Iterable[str]) -> None:
        """A result of this graph's own nodes is renamed. Any other tensor, and a second name, needs an Identity."""
        own, given, renamed = {name for node in self._nodes for name in node.output}, set(inputs), dict[str, str]()
        for tensor, output in zip(tensors, outputs):
            if output in given:
                continue
            given.add(output)
            if tensor in own and tensor not in renamed:
                renamed[tensor] = output
            else:
                self._nodes.append(helper.make_node("Identity", [tensor], [output], self._model.names.fresh(output)))
        for node in _every_node(self._nodes):
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]

    def _guarded(self, x: Value) -> Value:
        """The same tensor, by a way that needs each condition's 0."""
        for zero in self._conditions:
            x = native("Squeeze", x.type, build.reshape(x, (1, *x.shape)), zero)
        return x

    def _region(self, body: Body) -> onnx.GraphProto:
        inner, fresh = _GraphWriter(self._model, self), self._model.names.fresh
        inputs = {fresh("carried"): x for x in body.parameters}
        for name, x in inputs.items():
            inner.declare(x, name)
        results = body.fill(inner)
        return inner.finish(fresh("region"), inputs, results, [fresh("result") for _ in results])

    def _declared(self, name: str, x: Value, symbols: frozenset[Symbol]) -> onnx.ValueInfoProto:
        sizes = [n if isinstance(n, int) else str(n) if n.symbols <= symbols else None for n in x.shape]
        return helper.make_tensor_value_info(name, self._element_type(x.dtype, x.node), sizes)

    def _element_type(self, dtype: DType, node: Node) -> int:
        with self.refusals.catching(node):
            self._model.opset = max(self._model.opset, opset_for(dtype))
            return element_type(dtype)
        return onnx.TensorProto.UNDEFINED


def _every_node(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _every_node(attribute.g.node if attribute.HasField("g") else ())
