"""From protobuf messages to definitions."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.contents import Contents
from chervil.formats.building.messages import blaming
from chervil.formats.building.validate import Opaque
from chervil.formats.detect import unknown_format
from chervil.formats.onnx import protos
from chervil.formats.onnx.definitions import Attribute, FunctionDef, GraphDef, NodeDef
from chervil.formats.protobuf import varints
from chervil.frozen import frozen
from chervil.ir import dtypes
from chervil.ir.dtypes import Array, DType

_TYPE_NAMES = {number: name.lower() for number, name in enumerate(protos.DATA_TYPES) if number}
# The IR's name for each of the standard's.
_RENAMED = {"float": "float32", "double": "float64", "string": "object", **{name: name for name in dtypes.NAMES}}
_RENAMED |= {re.sub(r"_|(?<=e8m0)fnu|(?<=[46]_e\dm\d)fn", "", name): name for name in dtypes.NARROW_NAMES}
_ATTRIBUTE_KINDS = dict(enumerate(protos.ATTRIBUTE_TYPES))
# Where a tensor without raw data has its elements, if not in int32_data.
_DATA_FIELDS = {"float32": "float", "float64": "double", "int64": "int64", "uint32": "uint64", "uint64": "uint64"}


def parse_model(data: memoryview) -> protos.ModelProto:
    try:
        model = protos.ModelProto.parse(data)
        if "graph" in vars(model):
            return model
        cause = "it holds no graph"
    except ValueError as error:
        cause = str(error)
    if bytes(data[:1]) == b"\x08":
        raise ModelError(f"the model is truncated or damaged: {cause}")
    raise unknown_format(cause)


def element_type(number: int) -> DType | Opaque:
    name = _TYPE_NAMES.get(number, f"number {number}")
    return dtypes.from_name(_RENAMED[name]) if name in _RENAMED else Opaque(f"element type {name}")


def bits_of(dtype: DType) -> int:
    """In a file, where narrow types are packed."""
    return int(re.findall(r"\d", dtype.name)[0]) if dtypes.is_narrow(dtype) else 8 * dtype.itemsize


def declared_type(declared: protos.TypeProto) -> tuple[str, Contents | Opaque]:
    """The outermost kind, "tensor", "sequence", "optional" or "map", and what is inside. Only its rank is trusted."""
    if declared.map_type:
        kind, inside = declared_type(declared.map_type.value_type)
        return "map", inside if kind == "tensor" else Opaque(f"type map of {kind}")
    if declared.sequence_type and declared.sequence_type.elem_type.map_type:
        return "sequence", Contents(True, dtypes.OBJECT, None)
    kinds: list[str] = []
    for kind in ("optional", "sequence"):
        if declared.kind == kind:
            kinds.append(kind)
            declared = getattr(declared, f"{kind}_type").elem_type
    kinds.append(declared.kind)
    tensor = declared.tensor_type
    dtype = element_type(tensor.elem_type) if kinds[-1] == "tensor" else Opaque(f"type {' of '.join(kinds)}")
    shape = (None,) * len(tensor.shape.dim) if tensor.shape else None
    return kinds[0], dtype if isinstance(dtype, Opaque) else Contents("sequence" in kinds, dtype, shape)


def supported_type(number: int) -> DType:
    if isinstance(dtype := element_type(number), Opaque):
        raise UnsupportedError(f"{dtype.what} is not supported")
    return dtype


def opsets(imports: Iterable[protos.OperatorSetIdProto]) -> dict[str, int]:
    return {domain(entry.domain): entry.version for entry in imports}


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _no_external(location: str) -> memoryview:
    raise ModelError(f"the external data {location!r} cannot be opened here")


@frozen
class ProtoParser:
    open_external: Callable[[str], memoryview] = _no_external

    def graph(self, graph: protos.GraphProto) -> GraphDef:
        initializers: dict[str, Array | Opaque] = {}
        for tensor in graph.initializer:
            with blaming(f"initializer {tensor.name!r}"):
                initializers[tensor.name] = self.tensor(tensor)
        initializers |= {sparse.values.name: Opaque("sparse tensor") for sparse in graph.sparse_initializer}
        inputs, outputs = (tuple(port.name for port in ports) for ports in (graph.input, graph.output))
        return GraphDef(inputs, outputs, tuple(map(self.node, graph.node)), initializers)

    def function(self, function: protos.FunctionProto, outer_opsets: dict[str, int]) -> FunctionDef:
        inputs, outputs = tuple(function.input), tuple(function.output)
        body = GraphDef(inputs, outputs, tuple(map(self.node, function.node)))
        defaults = {attribute.name: self.attribute(attribute) for attribute in function.attribute_proto}
        return FunctionDef(body, outer_opsets | opsets(function.opset_import), defaults)

    def node(self, node: protos.NodeProto) -> NodeDef:
        op, outputs = node.op_type, tuple(node.output)
        name = node.name or f"{op}:{next(filter(None, outputs), '')}"
        with blaming(f"node {name!r}"):
            attributes = {attribute.name: self.attribute(attribute) for attribute in node.attribute}
        key = domain(node.domain), op, node.overload
        return NodeDef(name, key, tuple(node.input), outputs, attributes)

    def attribute(self, attribute: protos.AttributeProto) -> Attribute:
        kind = (attribute.type and _ATTRIBUTE_KINDS.get(attribute.type)) or _inferred_kind(attribute)
        if attribute.ref_attr_name:
            return Attribute(kind, None, attribute.ref_attr_name)
        value: Any
        match kind:
            case "FLOAT" | "INT":
                value = attribute.f if kind == "FLOAT" else attribute.i
            case "FLOATS" | "INTS":
                value = tuple(attribute.floats if kind == "FLOATS" else attribute.ints)
            case "STRING" | "STRINGS":
                value = attribute.s if kind == "STRING" else tuple(attribute.strings)
            case "TENSOR":
                value = self.tensor(attribute.t)
            case "GRAPH":
                value = self.graph(attribute.g)
            case "TYPE_PROTO":
                value = declared_type(attribute.tp)[1]
            case _:
                value = Opaque(f"attribute of kind {kind.lower()}")
        return Attribute(kind, value)

    def tensor(self, tensor: protos.TensorProto) -> Array | Opaque:
        shape = tuple(tensor.dims)
        if min(shape, default=0) < 0 or not tensor.data_type:
            raise ModelError(f"a tensor has shape {list(shape)} and element type number {tensor.data_type}")
        limits.check_shape(shape)
        if isinstance(dtype := element_type(tensor.data_type), Opaque):
            return dtype
        count, bits = math.prod(shape), bits_of(dtype)
        if dtype == dtypes.OBJECT:
            if len(tensor.string_data) != count:
                raise ModelError(f"shape {list(shape)} needs {count:,} strings, but has {len(tensor.string_data):,}")
            return np.array(tensor.string_data, object).reshape(shape)
        bits = 8 if bits == 6 and any(tensor.int32_data) else bits  # there, 6-bit floats are not packed
        needed = -(-count * bits // 8)
        content = self._content(tensor, dtype, needed)
        if len(content) != needed:
            raise ModelError(f"{dtype.name}{list(shape)} needs {needed:,} bytes, but its data has {len(content):,}")
        stored = np.frombuffer(content.toreadonly(), np.uint8)
        array = (_unpacked(stored, bits)[:count] if bits < 8 else stored).view(dtype).reshape(shape)
        return np.asarray(array.view(np.uint8) != 0) if dtype == dtypes.BOOL else array

    def _content(self, tensor: protos.TensorProto, dtype: DType, needed: int) -> memoryview:
        if tensor.data_location == protos.EXTERNAL:
            return self._external({entry.key: entry.value for entry in tensor.external_data}, needed)
        if tensor.raw_data is not None:
            return tensor.raw_data
        runs: list[memoryview] = getattr(tensor, f"{_DATA_FIELDS.get(dtypes.name_of(dtype), 'int32')}_data")
        stored = runs[0] if len(runs) == 1 else memoryview(b"".join(runs))
        if dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
            return stored
        try:
            return varints(stored).astype(f"u{dtype.itemsize}").view(np.uint8).data  # each is an element's bits
        except ValueError as error:
            raise ModelError(f"its data is damaged: {error}") from None

    def _external(self, entries: dict[str, str], needed: int) -> memoryview:
        location = entries.get("location")
        offset, length = entries.get("offset") or "0", entries.get("length") or "0"
        if not (location and _is_count(offset) and _is_count(length)):
            raise ModelError(f"external data needs a location, and an offset and a length that are counts: {entries}")
        content = self.open_external(location).cast("B")
        stop = int(offset) + (int(length) or needed)
        if stop > len(content):
            raise ModelError(f"its data ends at byte {stop:,} of {location!r}, which has only {len(content):,}")
        return content[int(offset) : stop]


def _inferred_kind(attribute: protos.AttributeProto) -> str:
    """IR version 1 has no field for the kind."""
    kinds = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH"}
    kinds |= {name: name.upper() for name in ("floats", "ints", "strings")}
    return next((kind for name, kind in kinds.items() if name in vars(attribute)), "UNDEFINED")


def _unpacked(stored: Array, bits: int) -> Array:
    """A byte for each value. Values are packed from the lowest bit up."""
    if bits == 6:
        triples = np.pad(stored, (0, -len(stored) % 3)).reshape(-1, 3)
        stored = np.pad(triples, [(0, 0), (0, 1)]).view("<u4").ravel()
    shifts = np.arange(0, math.lcm(bits, 8), bits, dtype=stored.dtype)
    return np.asarray(stored[:, None] >> shifts & (1 << bits) - 1, np.uint8).ravel()


def _is_count(digits: str) -> bool:
    return digits.isdecimal() and len(digits) < 20
