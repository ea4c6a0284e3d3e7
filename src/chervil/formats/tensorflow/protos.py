"""From TensorFlow's protocol buffers to nodes, functions and arrays. TensorBoard has their definitions."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.validate import Opaque
from chervil.formats.detect import text_of
from chervil.formats.tensorflow import xla_call_module
from chervil.formats.tensorflow.idioms import respell_gelus
from chervil.formats.tensorflow.model import port_named
from chervil.formats.tensorflow.program import ComplexType, TfFunction, TfNode, TfPort
from chervil.formats.tensorflow.registry import OPERATORS
from chervil.installing import missing_extra
from chervil.ir import dtypes
from chervil.ir.dtypes import OBJECT, Array, DType

try:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto import graph_pb2, meta_graph_pb2, node_def_pb2, tensor_shape_pb2, types_pb2
except ImportError as error:
    raise UnsupportedError(missing_extra("a TensorFlow model", "tensorflow", error)) from None

AssetFileDef = meta_graph_pb2.AssetFileDef
NodeDef = node_def_pb2.NodeDef
TensorShapeProto = tensor_shape_pb2.TensorShapeProto

_RENAMED = {"float": "float32", "double": "float64", "half": "float16", "string": "object"}
# The field in which a tensor lists its elements, where that is not `int_val`.
_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "float16": "half_val",
    "bfloat16": "half_val",
    **{name: f"{name}_val" for name in ("bool", "int64", "uint32", "uint64")},
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "object": "string_val",
}


def parsed(message: Any, data: memoryview | str) -> Any:
    try:
        if isinstance(data, str):
            return text_format.Parse(data, message, allow_unknown_field=True)
        return message.FromString(data)
    except (DecodeError, text_format.ParseError, RecursionError) as error:
        raise damaged(str(error)) from None


def graph_def(data: memoryview) -> Any:
    return _file(graph_pb2.GraphDef(), data)


def saved_model(data: memoryview) -> Any:
    """TensorBoard lacks this message, which is only a list of MetaGraphDefs."""
    file = descriptor_pb2.FileDescriptorProto(name="chervil.proto", dependency=[meta_graph_pb2.DESCRIPTOR.name])
    graph = f".{meta_graph_pb2.MetaGraphDef.DESCRIPTOR.full_name}"
    message = file.message_type.add(name="ChervilSavedModel")
    message.field.add(name="meta_graphs", number=2, label="LABEL_REPEATED", type="TYPE_MESSAGE", type_name=graph)
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return _file(message_factory.GetMessageClass(added.message_types_by_name[message.name])(), data)


def _file(message: Any, data: memoryview) -> Any:
    """Binary messages have control characters among their first field numbers and lengths."""
    head = bytes(data[:4096])
    is_text = head[:2] in (b"\xff\xfe", b"\xfe\xff") or not any(byte < 32 and byte not in b"\t\n\r" for byte in head)
    return parsed(message, text_of(data) if is_text else data)


def damaged(cause: str) -> ModelError:
    return ModelError(f"the file is truncated or damaged ({cause[:200]})")


def element_type(number: int) -> DType | Opaque:
    """Handles have the type of strings: object."""
    is_known = number in types_pb2.DataType.values()
    name = types_pb2.DataType.Name(number)[3:].lower().removesuffix("_ref") if is_known else str(number)
    name = "object" if name in ("resource", "variant") else _RENAMED.get(name, name)
    if name.startswith("complex"):
        return ComplexType.named(name)
    return dtypes.from_name(name) if name in (*dtypes.NAMES, "object") else Opaque(f"the element type {name}")


def shape_of(proto: Any) -> tuple[int, ...] | None:
    return None if proto.unknown_rank else tuple(dim.size for dim in proto.dim)


def array_of(proto: Any) -> Array | Opaque:
    dtype, shape = element_type(proto.dtype), shape_of(proto.tensor_shape) or ()
    if isinstance(dtype, ComplexType):
        return replace(dtype, array=_elements(proto, np.result_type(dtype.part, np.complex64), shape))
    if isinstance(dtype, Opaque) or (dtype == OBJECT and proto.dtype != types_pb2.DT_STRING):
        return dtype if isinstance(dtype, Opaque) else Opaque("a constant that is a list or a resource")
    return _elements(proto, dtype, shape)


def _elements(proto: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    limits.check_shape(shape)
    if content := proto.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape)
    listed = list(getattr(proto, _FIELDS.get(dtype.name, "int_val")))
    if dtype == OBJECT:
        items = np.array([text_in(item) for item in listed] or [""], object)
    elif _FIELDS.get(dtype.name) == "half_val":
        items = np.array(listed or [0]).astype(np.uint16).view(dtype)
    elif dtype.kind == "c":
        items = np.array(listed or [0, 0], np.finfo(dtype).dtype).view(dtype)
    else:
        items = np.array(listed or [0], dtype)
    if len(items) == 1:
        return np.broadcast_to(items.reshape(()), shape)
    return np.pad(items, (0, math.prod(shape) - len(items)), "edge").reshape(shape)  # the last one repeats


def text_in(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class FunctionLibrary:
    """Parses each function once, when a node first names it."""

    def __init__(self, functions: Iterable[Any] = ()) -> None:
        self._protos = {function.signature.name: function for function in functions}
        self._functions: dict[str, TfFunction | Opaque] = {}
        self._depth = 0

    def nodes(self, protos: Iterable[Any], port: Callable[[str], TfPort] = port_named) -> dict[str, TfNode]:
        nodes: dict[str, TfNode] = {}
        for proto in protos:
            if proto.name in nodes:
                raise ModelError(f"two nodes are named {proto.name!r}")
            inputs = [port(name) for name in proto.input if not name.startswith("^")]
            controls = [name[1:] for name in proto.input if name.startswith("^")]
            node = nodes[proto.name] = TfNode(proto.name, proto.op, inputs, self.attributes(proto), controls)
            if proto.op in self._protos:
                node.op, node.attributes = "PartitionedCall", {"f": self._function(proto.op)}
        respell_gelus(nodes)
        return nodes

    def attributes(self, node: Any) -> dict[str, Any]:
        """Names that start with an underscore are notes for TensorFlow's own tools."""
        skipped = "module" if node.op == xla_call_module.CALL else None
        names = [name for name in node.attr if not name.startswith("_") and name != skipped]
        try:
            found = {name: self._attribute(node.attr[name]) for name in names}
        except (ValueError, OverflowError) as error:
            raise ModelError(f"node {node.name!r} holds a damaged tensor ({error})") from None
        if node.op == xla_call_module.CALL:
            found["module"] = xla_call_module.Embedded(node.attr["module"].s, found)
        return found

    def _attribute(self, proto: Any) -> Any:
        kind = proto.WhichOneof("value")
        if kind == "list":
            return [self._value(field.name, item) for field, items in proto.list.ListFields() for item in items]
        return kind and self._value(kind, getattr(proto, kind))

    def _value(self, kind: str, value: Any) -> Any:
        readers: Mapping[str, Callable[[Any], Any]] = {
            "s": text_in,
            "type": element_type,
            "shape": shape_of,
            "tensor": array_of,
            "func": lambda reference: self._function(reference.name),
        }
        return readers[kind](value) if kind in readers else value

    def _function(self, name: str) -> TfFunction | Opaque:
        if name not in self._protos:
            raise ModelError(f"the function {name!r} is missing; the file may be truncated")
        if name not in self._functions:
            limits.check_nesting(self._depth, "functions")
            self._functions[name] = Opaque("a function that calls itself")
            self._depth += 1
            self._functions[name] = self._parsed(self._protos[name])
            self._depth -= 1
        return self._functions[name]

    def _parsed(self, proto: Any) -> TfFunction:
        ops = {node.name: node.op for node in proto.node_def}

        def port(name: str) -> TfPort:
            """For "parameter" or "node:result:position"."""
            node, _, rest = name.partition(":")
            result, position = port_named(rest)
            op = ops.get(node, "")
            if op in self._protos:
                results = [x.name for x in self._protos[op].signature.output_arg]
            else:
                results = list(OPERATORS[op].results) if op in OPERATORS else []
            if results and result not in results:
                raise ModelError(f"node {node!r} has no output {result!r}")
            return TfPort(node, position + (results.index(result) if results else 0))

        parameters = [TfPort(x.name) for x in proto.signature.input_arg]
        results = [port(proto.ret.get(x.name, "")) for x in proto.signature.output_arg]
        return TfFunction(self.nodes(proto.node_def, port), parameters, results, sorted(proto.control_ret.values()))
