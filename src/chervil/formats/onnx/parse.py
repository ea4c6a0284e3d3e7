"""From protobuf messages to definitions. Nothing that is returned keeps a message alive."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.contents import Contents
from chervil.formats.building.messages import blaming
from chervil.formats.building.validate import Opaque
from chervil.formats.detect import unknown_format
from chervil.formats.onnx import wire
from chervil.formats.onnx.definitions import Attribute, FunctionDef, GraphDef, NodeDef
from chervil.ir import dtypes
from chervil.ir.dtypes import Array, DType

_TYPE_NAMES = {number: name.lower() for name, number in onnx.TensorProto.DataType.items() if number}
# The IR's name for each of the standard's.
_RENAMED = {"float": "float32", "double": "float64", "string": "object", **{name: name for name in dtypes.NAMES}}
_RENAMED |= {re.sub(r"_|(?<=e8m0)fnu|(?<=[46]_e\dm\d)fn", "", name): name for name in dtypes.NARROW_NAMES}
_ATTRIBUTE_KINDS = {number: name for name, number in onnx.AttributeProto.AttributeType.items()}


def parse_model(data: memoryview) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(wire.without_weights(data))
        if model.HasField("graph"):
            return model
        cause = "it holds no graph"
    except (ValueError, DecodeError) as error:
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


def declared_type(declared: onnx.TypeProto) -> tuple[str, Contents | Opaque]:
    """The outermost kind, "tensor", "sequence" or "optional", and the tensors inside. Only their rank is trusted."""
    kinds = []
    for kind in ("optional", "sequence"):
        if declared.WhichOneof("value") == f"{kind}_type":
            kinds.append(kind)
            declared = getattr(declared, f"{kind}_type").elem_type
    kinds.append((declared.WhichOneof("value") or "undeclared").removesuffix("_type"))
    tensor = declared.tensor_type
    dtype = element_type(tensor.elem_type) if kinds[-1] == "tensor" else Opaque(f"type {' of '.join(kinds)}")
    shape = (None,) * len(tensor.shape.dim) if tensor.HasField("shape") else None
    return kinds[0], dtype if isinstance(dtype, Opaque) else Contents("sequence" in kinds, dtype, shape)


def supported_type(number: int) -> DType:
    if isinstance(dtype := element_type(number), Opaque):
        raise UnsupportedError(f"{dtype.what} is not supported")
    return dtype


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain(entry.domain): entry.version for entry in imports}


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def _no_external(location: str) -> memoryview:
    raise ModelError(f"the external data {location!r} cannot be opened here")


@dataclass(frozen=True)
class ProtoParser:
    data: memoryview = memoryview(b"")  # noqa: RUF009
    open_external: Callable[[str], memoryview] = _no_external

    def graph(self, graph: onnx.GraphProto) -> GraphDef:
        initializers: dict[str, Array | Opaque] = {}
        for tensor in graph.initializer:
            with blaming(f"initializer {text(tensor.name)!r}"):
                initializers[text(tensor.name)] = self.tensor(tensor)
        initializers |= {text(sparse.values.name): Opaque("sparse tensor") for sparse in graph.sparse_initializer}
        inputs, outputs = (tuple(text(port.name) for port in ports) for ports in (graph.input, graph.output))
        return GraphDef(inputs, outputs, tuple(map(self.node, graph.node)), initializers)

    def function(self, function: onnx.FunctionProto, outer_opsets: dict[str, int]) -> FunctionDef:
        inputs, outputs = tuple(map(text, function.input)), tuple(map(text, function.output))
        body = GraphDef(inputs, outputs, tuple(map(self.node, function.node)))
        defaults = {text(attribute.name): self.attribute(attribute) for attribute in function.attribute_proto}
        return FunctionDef(body, outer_opsets | opsets(function.opset_import), defaults)

    def node(self, node: onnx.NodeProto) -> NodeDef:
        op, outputs = text(node.op_type), tuple(map(text, node.output))
        name = text(node.name) or f"{op}:{next(filter(None, outputs), '')}"
        with blaming(f"node {name!r}"):
            attributes = {text(attribute.name): self.attribute(attribute) for attribute in node.attribute}
        key = domain(node.domain), op, text(node.overload)
        return NodeDef(name, key, tuple(map(text, node.input)), outputs, attributes)

    def attribute(self, attribute: onnx.AttributeProto) -> Attribute:
        kind = _ATTRIBUTE_KINDS[attribute.type] if attribute.type else _inferred_kind(attribute)
        if attribute.ref_attr_name:
            return Attribute(kind, None, text(attribute.ref_attr_name))
        value: Any
        match kind:
            case "FLOAT" | "INT":
                value = attribute.f if kind == "FLOAT" else attribute.i
            case "FLOATS" | "INTS":
                value = tuple(attribute.floats if kind == "FLOATS" else attribute.ints)
            case "STRING" | "STRINGS":
                value = text(attribute.s) if kind == "STRING" else tuple(map(text, attribute.strings))
            case "TENSOR":
                value = self.tensor(attribute.t)
            case "GRAPH":
                value = self.graph(attribute.g)
            case "TYPE_PROTO":
                value = declared_type(attribute.tp)[1]
            case _:
                value = Opaque(f"attribute of kind {kind.lower()}")
        return Attribute(kind, value)

    def tensor(self, tensor: onnx.TensorProto) -> Array | Opaque:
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
            return np.array(list(map(text, tensor.string_data)), object).reshape(shape)
        bits = 8 if bits == 6 and tensor.int32_data else bits  # there, 6-bit floats are not packed
        needed = -(-count * bits // 8)
        content = self._content(tensor, dtype, needed)
        if len(content) != needed:
            raise ModelError(f"{dtype.name}{list(shape)} needs {needed:,} bytes, but its data has {len(content):,}")
        stored = np.frombuffer(content.toreadonly(), np.uint8)
        array = (_unpacked(stored, bits)[:count] if bits < 8 else stored).view(dtype).reshape(shape)
        return np.asarray(array.view(np.uint8) != 0) if dtype == dtypes.BOOL else array

    def _content(self, tensor: onnx.TensorProto, dtype: DType, needed: int) -> memoryview:
        entries = [(text(entry.key), text(entry.value)) for entry in tensor.external_data]
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return self._external(dict(entries), needed)
        cuts = [value.split() for key, value in entries if key == wire.CUT]
        if not all(len(cut) == 3 and all(map(_is_count, cut)) for cut in cuts):
            raise ModelError(f"the external-data key {wire.CUT!r} is reserved")
        raw, floats = (
            [self.data[int(start) : int(stop)] for number, start, stop in cuts if int(number) == wanted]
            for wanted in (wire.RAW_DATA, wire.FLOAT_DATA)
        )
        if raw or tensor.HasField("raw_data"):
            return raw[-1] if raw else memoryview(tensor.raw_data)
        if floats and dtype == dtypes.FLOAT32:
            return floats[0] if len(floats) == 1 else memoryview(b"".join(floats))
        field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        numbers = np.array(getattr(tensor, field), {"float_data": "f4"}.get(field, field.removesuffix("_data")))
        # Types of up to 16 bits are stored as their bits.
        return memoryview(numbers.astype(f"u{dtype.itemsize}" if dtype.itemsize <= 2 else dtype).tobytes())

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


def _inferred_kind(attribute: onnx.AttributeProto) -> str:
    """IR version 1 has no field for the kind."""
    kinds = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH"}
    kinds |= {name: name.upper() for name in ("floats", "ints", "strings")}
    return next((kinds[field.name] for field, _ in attribute.ListFields() if field.name in kinds), "UNDEFINED")


def _unpacked(stored: Array, bits: int) -> Array:
    """A byte for each value. Values are packed from the lowest bit up."""
    if bits == 6:
        triples = np.pad(stored, (0, -len(stored) % 3)).reshape(-1, 3)
        stored = np.pad(triples, [(0, 0), (0, 1)]).view("<u4").ravel()
    shifts = np.arange(0, math.lcm(bits, 8), bits, dtype=stored.dtype)
    return np.asarray(stored[:, None] >> shifts & (1 << bits) - 1, np.uint8).ravel()


def _is_count(digits: str) -> bool:
    return digits.isdecimal() and len(digits) < 20
