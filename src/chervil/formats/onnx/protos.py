"""The messages of onnx.proto, as far as Chervil reads them. Importing `onnx` can take longer than compiling a model."""

from __future__ import annotations

from collections.abc import Sequence

from chervil.formats.protobuf import (
    BYTES,
    FIXED32_BYTES,
    FIXED64_BYTES,
    FLOAT,
    INT,
    TEXT,
    VARINT_BYTES,
    Message,
    repeated,
    single,
)

# The names in TensorProto.DataType and AttributeProto.AttributeType, by number.
DATA_TYPES = (
    *("UNDEFINED", "FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "STRING", "BOOL", "FLOAT16"),
    *("DOUBLE", "UINT32", "UINT64", "COMPLEX64", "COMPLEX128", "BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ"),
    *("FLOAT8E5M2", "FLOAT8E5M2FNUZ", "UINT4", "INT4", "FLOAT4E2M1", "FLOAT8E8M0", "UINT2", "INT2", "FLOAT6E2M3"),
    "FLOAT6E3M2",
)
ATTRIBUTE_TYPES = (
    *("UNDEFINED", "FLOAT", "INT", "STRING", "TENSOR", "GRAPH", "FLOATS", "INTS", "STRINGS", "TENSORS", "GRAPHS"),
    *("SPARSE_TENSOR", "SPARSE_TENSORS", "TYPE_PROTO", "TYPE_PROTOS"),
)
EXTERNAL = 1  # a tensor's data_location


class StringStringEntryProto(Message):
    key: str = single(1, TEXT, "")
    value: str = single(2, TEXT, "")


class OperatorSetIdProto(Message):
    domain: str = single(1, TEXT, "")
    version: int = single(2, INT, 0)


class TensorProto(Message):
    dims: Sequence[int] = repeated(1, INT)
    data_type: int = single(2, INT, 0)
    float_data: Sequence[memoryview] = repeated(4, FIXED32_BYTES)
    int32_data: Sequence[memoryview] = repeated(5, VARINT_BYTES)
    string_data: Sequence[str] = repeated(6, TEXT)
    int64_data: Sequence[memoryview] = repeated(7, VARINT_BYTES)
    name: str = single(8, TEXT, "")
    raw_data: memoryview | None = single(9, BYTES)
    double_data: Sequence[memoryview] = repeated(10, FIXED64_BYTES)
    uint64_data: Sequence[memoryview] = repeated(11, VARINT_BYTES)
    external_data: Sequence[StringStringEntryProto] = repeated(13, "StringStringEntryProto")
    data_location: int = single(14, INT, 0)


class SparseTensorProto(Message):
    values: TensorProto = single(1, "TensorProto", TensorProto())


class Dimension(Message):
    dim_value: int = single(1, INT, -1)
    dim_param: str = single(2, TEXT, "")
    denotation: str = single(3, TEXT, "")


class TensorShapeProto(Message):
    dim: Sequence[Dimension] = repeated(1, "Dimension")


class TensorTypeProto(Message):
    elem_type: int = single(1, INT, 0)
    shape: TensorShapeProto | None = single(2, "TensorShapeProto")


class TypeProto(Message):
    tensor_type: TensorTypeProto = single(1, "TensorTypeProto", TensorTypeProto())
    sequence_type: ContainerTypeProto | None = single(4, "ContainerTypeProto")
    map_type: MapTypeProto | None = single(5, "MapTypeProto")
    opaque_type: memoryview | None = single(7, BYTES)
    sparse_tensor_type: memoryview | None = single(8, BYTES)
    optional_type: ContainerTypeProto | None = single(9, "ContainerTypeProto")

    @property
    def kind(self) -> str:
        """Which of the fields it has."""
        return next(reversed(vars(self)), "undeclared").removesuffix("_type")


class ContainerTypeProto(Message):
    elem_type: TypeProto = single(1, "TypeProto", TypeProto())


class MapTypeProto(Message):
    key_type: int = single(1, INT, 0)
    value_type: TypeProto = single(2, "TypeProto", TypeProto())


class ValueInfoProto(Message):
    name: str = single(1, TEXT, "")
    type: TypeProto = single(2, "TypeProto", TypeProto())


class NodeProto(Message):
    input: Sequence[str] = repeated(1, TEXT)
    output: Sequence[str] = repeated(2, TEXT)
    name: str = single(3, TEXT, "")
    op_type: str = single(4, TEXT, "")
    attribute: Sequence[AttributeProto] = repeated(5, "AttributeProto")
    domain: str = single(7, TEXT, "")
    overload: str = single(8, TEXT, "")


class GraphProto(Message):
    node: Sequence[NodeProto] = repeated(1, "NodeProto")
    name: str = single(2, TEXT, "")
    initializer: Sequence[TensorProto] = repeated(5, "TensorProto")
    doc_string: str = single(10, TEXT, "")
    input: Sequence[ValueInfoProto] = repeated(11, "ValueInfoProto")
    output: Sequence[ValueInfoProto] = repeated(12, "ValueInfoProto")
    sparse_initializer: Sequence[SparseTensorProto] = repeated(15, "SparseTensorProto")


class AttributeProto(Message):
    name: str = single(1, TEXT, "")
    f: float = single(2, FLOAT, 0.0)
    i: int = single(3, INT, 0)
    s: str = single(4, TEXT, "")
    t: TensorProto = single(5, "TensorProto", TensorProto())
    g: GraphProto = single(6, "GraphProto", GraphProto())
    floats: Sequence[float] = repeated(7, FLOAT)
    ints: Sequence[int] = repeated(8, INT)
    strings: Sequence[str] = repeated(9, TEXT)
    tp: TypeProto = single(14, "TypeProto", TypeProto())
    type: int = single(20, INT, 0)
    ref_attr_name: str = single(21, TEXT, "")


class FunctionProto(Message):
    name: str = single(1, TEXT, "")
    input: Sequence[str] = repeated(4, TEXT)
    output: Sequence[str] = repeated(5, TEXT)
    node: Sequence[NodeProto] = repeated(7, "NodeProto")
    opset_import: Sequence[OperatorSetIdProto] = repeated(9, "OperatorSetIdProto")
    domain: str = single(10, TEXT, "")
    attribute_proto: Sequence[AttributeProto] = repeated(11, "AttributeProto")
    overload: str = single(13, TEXT, "")


class ModelProto(Message):
    ir_version: int = single(1, INT, 0)
    producer_name: str = single(2, TEXT, "")
    domain: str = single(4, TEXT, "")
    model_version: int | None = single(5, INT)
    doc_string: str = single(6, TEXT, "")
    graph: GraphProto = single(7, "GraphProto", GraphProto())
    opset_import: Sequence[OperatorSetIdProto] = repeated(8, "OperatorSetIdProto")
    metadata_props: Sequence[StringStringEntryProto] = repeated(14, "StringStringEntryProto")
    functions: Sequence[FunctionProto] = repeated(25, "FunctionProto")
