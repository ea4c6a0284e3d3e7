"""What a session says of its model: inputs, outputs and metadata."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from chervil.compat import elements
from chervil.compat.errors import InvalidProtobuf, Unsupported
from chervil.compat.options import Config
from chervil.errors import ModelError
from chervil.formats.model import TensorInfo
from chervil.formats.source import Source
from chervil.runtime.cache.disk import Cache
from chervil.runtime.cache.serialize import Record

if TYPE_CHECKING:
    from chervil.formats.onnx import protos

Size: TypeAlias = int | str | None
_NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model without one


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    _shape: tuple[Size, ...]

    @property
    def shape(self) -> list[Size]:
        """A new list each time, since clients fill in its dynamic sizes. It is empty when the rank is unknown."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Interface:
    """The model's declarations, with the options' sizes put in. They are cached for a warm start."""

    def __init__(self, source: Source, config: Config) -> None:
        cache, key = Cache(None, 1), f"{source.format} {source.main.digest} interface"
        if (record := cache.get(key)) is None:
            cache.put(key, record := _read(source), {})
        self.metadata = ModelMetadata(**record["metadata"])
        self.inputs: list[NodeArg] = []
        self.initializers: list[NodeArg] = []
        self.fixed_shapes: dict[str, list[int | None]] = {}
        self.scalars = [port["name"] for port in record["inputs"] if port["shape"] == []]
        self.unread = {port["name"] for port in record["inputs"] if not port["is_read"]}
        self._outputs = {port["name"]: port for port in record["outputs"]}
        self.output_names = [port["name"] for port in record["outputs"]]
        for port in record["inputs"]:
            declared = port["shape"] or []
            shape = [_overridden(size, meaning, config) for size, meaning in zip(declared, port["denotations"])]
            if shape != declared:
                self.fixed_shapes[port["name"]] = [size if isinstance(size, int) else None for size in shape]
            ports = self.initializers if port["has_default"] else self.inputs
            ports.append(NodeArg(port["name"], port["type"], tuple(shape)))

    def outputs(self, inferred: Mapping[str, TensorInfo]) -> list[NodeArg]:
        """As in ONNX Runtime, inference completes the declarations, and cancels those that it contradicts."""
        names = {size for port in self.inputs for size in port.shape}

        def merged(declared: Size, found: Size) -> Size:
            if isinstance(found, int):
                return None if isinstance(declared, int) and declared != found else found
            return found if declared is None and found in names else declared

        outputs = []
        for name in self.output_names:
            port, info = self._outputs[name], inferred[name]
            shape = port["shape"]
            if info.shape is not None and not port["type"].startswith(("seq", "optional")):
                shape = [None] * len(info.shape) if shape is None else shape
                shape = list(map(merged, shape, info.shape)) if len(shape) == len(info.shape) else None
            kind = port["type"] or elements.tensor_type(elements.number_of(info.dtype))
            outputs.append(NodeArg(name, kind, tuple(shape or ())))
        return outputs


def _overridden(size: Size, denotation: str, config: Config) -> Size:
    by_name = config.sizes_by_name.get(size, size) if isinstance(size, str) else size
    chosen = config.sizes_by_denotation.get(denotation.lower(), by_name) if denotation else by_name
    if isinstance(by_name, int) and chosen != by_name:
        raise ModelError(f"the override of {denotation!r} is {chosen}, but an axis so denoted has the size {by_name}")
    return chosen


def _read(source: Source) -> Record:
    from chervil.formats.onnx.parse import parse_model

    if source.format != "onnx":
        raise Unsupported(f"{source.label} holds no ONNX model; open it with chervil.load")
    try:
        model = parse_model(source.main.read())
    except ModelError as error:
        raise InvalidProtobuf(f"{source.label}: {error}") from None
    graph = model.graph
    defaults = {tensor.name for tensor in graph.initializer}
    # Before version 4 every weight had to be listed as an input too.
    inputs = [port for port in graph.input if model.ir_version >= 4 or port.name not in defaults]
    branches, read = _branch_outputs(graph), _names_read(graph)
    return {
        "inputs": [
            {"name": x.name, "has_default": x.name in defaults, "is_read": x.name in read, **_port(x.type)}
            for x in inputs
        ],
        "outputs": [{"name": x.name, **_output(x, branches.get(x.name, []))} for x in graph.output],
        "metadata": {
            "producer_name": model.producer_name,
            "graph_name": graph.name,
            "graph_description": graph.doc_string,
            "domain": model.domain,
            "description": model.doc_string,
            "version": _NO_VERSION if model.model_version is None else model.model_version,
            "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
        },
    }


def _names_read(graph: protos.GraphProto) -> set[str]:
    names = {port.name for port in graph.output}
    for node in graph.node:
        names.update(node.input, *(_names_read(attribute.g) for attribute in node.attribute))
    return names


def _branch_outputs(graph: protos.GraphProto) -> dict[str, list[protos.ValueInfoProto]]:
    """How the branches declare each result of an If."""
    return {
        name: declarations
        for node in graph.node
        if node.op_type == "If"
        for name, *declarations in zip(node.output, *(branch.g.output for branch in node.attribute))
    }


def _output(declared: protos.ValueInfoProto, branches: list[protos.ValueInfoProto]) -> dict[str, Any]:
    """An unnamed axis takes the name that both branches give it."""
    port, shapes = _port(declared.type), [_port(branch.type)["shape"] or [] for branch in branches]
    if port["shape"] and len(shapes) == 2 and len(port["shape"]) == len(shapes[0]) == len(shapes[1]):
        for axis, (size, left, right) in enumerate(zip(port["shape"], *shapes)):
            if size is None and isinstance(left, str) and left == right:
                port["shape"][axis] = left
    return port


def _port(declared: protos.TypeProto) -> dict[str, Any]:
    """The type is empty when it is not declared."""

    def size(dim: protos.Dimension) -> Size:
        return dim.dim_value if dim.dim_value >= 0 else dim.dim_param or None

    if declared.sequence_type:
        return {"type": f"seq({_port(declared.sequence_type.elem_type)['type']})", "shape": None, "denotations": []}
    if pairs := declared.map_type:
        key = elements.tensor_type(pairs.key_type).removeprefix("tensor(").removesuffix(")")
        return {"type": f"map({key},{_port(pairs.value_type)['type']})", "shape": None, "denotations": []}
    if declared.optional_type:
        content = _port(declared.optional_type.elem_type)
        return {**content, "type": f"optional({content['type']})"}
    tensor = declared.tensor_type
    return {
        "type": elements.tensor_type(tensor.elem_type) if tensor.elem_type else "",
        "shape": list(map(size, tensor.shape.dim)) if tensor.shape else None,
        "denotations": [dim.denotation for dim in tensor.shape.dim] if tensor.shape else [],
    }
