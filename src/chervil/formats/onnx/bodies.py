"""The function bodies by which the standard defines some operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from chervil.formats.onnx.definitions import Attribute, FunctionDef, NodeDef
from chervil.formats.onnx.parse import ProtoParser
from chervil.formats.onnx.protos import FunctionProto
from chervil.ir.graph import TypeMismatch, Value


def standard_body(
    opset: int, node: NodeDef, operands: Sequence[Value | None], attributes: Mapping[str, Attribute]
) -> FunctionDef:
    """It has no nodes when the standard does not define one for these types."""
    schema: Any = onnx.defs.get_schema(node.key[1], opset, "")  # its methods for function bodies have no type stubs
    contextual = schema.has_context_dependent_function
    prefix = "context_dependent_function" if contextual else "function"
    offered = getattr(schema, f"{prefix}_opset_versions")
    chosen = max((number for number in offered if number <= opset), default=min(offered))
    context: tuple[object, ...] = ()
    if contextual:
        proto = onnx.helper.make_node(node.key[1], ["x" if x else "" for x in operands], node.outputs)
        for name, attribute in attributes.items():
            kind = onnx.AttributeProto.AttributeType.Value(attribute.kind)
            proto.attribute.append(onnx.helper.make_attribute(name, attribute.value, attr_type=kind))
        context = proto.SerializeToString(), [_type_proto(x).SerializeToString() for x in operands]
    try:
        serialised = getattr(schema, f"get_{prefix}_with_opset_version")(chosen, *context)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise TypeMismatch(f"the standard does not define it for these inputs and attributes ({error})") from error
    return ProtoParser().function(FunctionProto.parse(memoryview(serialised)), {"": chosen})


def _type_proto(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)
