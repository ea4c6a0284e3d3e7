"""Our reader of protobuf, and our tables of the standard, against the libraries that define them."""

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor
from onnx import helper

from chervil.formats import protobuf
from chervil.formats.onnx import protos, schemas
from chervil.formats.onnx.parse import ProtoParser

THEIRS = {
    "MapTypeProto": onnx.TypeProto.Map,
    "Dimension": onnx.TensorShapeProto.Dimension,
    "TensorTypeProto": onnx.TypeProto.Tensor,
    "ContainerTypeProto": onnx.TypeProto.Sequence,
}
OURS = [x for x in vars(protos).values() if isinstance(x, type) and x.__module__ == protos.__name__]
WIRE_TYPES = {FieldDescriptor.TYPE_FLOAT: 5, FieldDescriptor.TYPE_DOUBLE: 1}
WIRE_TYPES |= {getattr(FieldDescriptor, f"TYPE_{name}"): 2 for name in ("STRING", "BYTES", "MESSAGE")}


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


@pytest.mark.parametrize("ours", OURS, ids=lambda x: x.__name__)
def test_fields_have_the_standards_numbers_and_types(ours):
    theirs = (THEIRS.get(ours.__name__) or getattr(onnx, ours.__name__)).DESCRIPTOR.fields_by_name
    assert ours._tags
    for tag, (name, _, is_repeated, _) in ours._tags.items():
        wire_type = WIRE_TYPES.get(theirs[name].type, 0)
        assert (tag >> 3, is_repeated) == (theirs[name].number, theirs[name].is_repeated)
        assert tag & 7 in ({wire_type, 2} if is_repeated else {wire_type})


def test_the_enumerations_and_the_schemas_are_the_standards():
    assert dict(enumerate(protos.DATA_TYPES)) == {n: name for name, n in onnx.TensorProto.DataType.items()}
    assert dict(enumerate(protos.ATTRIBUTE_TYPES)) == {n: x for x, n in onnx.AttributeProto.AttributeType.items()}
    assert protos.EXTERNAL == onnx.TensorProto.EXTERNAL
    assert schemas.TABLE.read_text() == schemas.table_text(), "run python -m chervil.formats.onnx.schemas"


@pytest.mark.parametrize("seed", range(4))
def test_numbers_of_every_length_and_sign(seed):
    rng = np.random.default_rng(seed)
    numbers = (rng.integers(-(2**63), 2**63 - 1, 300) >> rng.integers(0, 64, 300)).tolist()
    numbers += [0, -1, 127, 128, 2**63 - 1, -(2**63)]
    attribute = protos.AttributeProto.parse(memoryview(helper.make_attribute("a", numbers).SerializeToString()))
    tensor = helper.make_tensor("t", onnx.TensorProto.INT64, [len(numbers)], numbers).SerializeToString()
    assert attribute.ints == ProtoParser().tensor(protos.TensorProto.parse(memoryview(tensor))).tolist() == numbers


@pytest.mark.parametrize(
    "data",
    [
        field(1, b"\x02") + b"\x10\x01" + field(4, np.float32([1, 2]).tobytes()),  # dims packed, as proto3 writes them
        b"\x08\x02\x10\x01" + b"".join(b"\x25" + np.float32(x).tobytes() for x in (1, 2)),  # data not packed
        b"\x08\x02\x10\x07\x38\x01" + field(7, b"\x02"),  # both ways
        b"\x08\x02\x10\x07\x10\x02" + field(9, b"zz") + field(12, b"a note") + field(9, b"\x01\x02"),  # the last wins
    ],
)
def test_encodings_that_other_writers_use(data):
    wanted = onnx.numpy_helper.to_array(onnx.TensorProto.FromString(data))
    assert wanted.tolist() == [1, 2]
    np.testing.assert_array_equal(ProtoParser().tensor(protos.TensorProto.parse(memoryview(data))), wanted, strict=True)


def test_a_message_that_stands_twice_is_merged():
    parts = (onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto(name=name)])) for name in "ab")
    merged = protos.ModelProto.parse(memoryview(b"".join(part.SerializeToString() for part in parts)))
    assert [node.name for node in merged.graph.node] == ["a", "b"]


def test_numbers_without_an_end_and_endless_nesting_are_refused():
    for data in (b"\x01\x80", b"\xff" * 10 + b"\x01"):
        with pytest.raises(ValueError, match="no end"):
            protobuf.varints(data)
    for data in (field(7, b"\x00\x00\x80"), field(8, b"\x80")):
        with pytest.raises(ValueError, match="no end"):
            protos.AttributeProto.parse(memoryview(data))
    inner = outer = onnx.TypeProto()
    for _ in range(60):
        inner = inner.sequence_type.elem_type
    inner.tensor_type.elem_type = 1
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        protos.TypeProto.parse(memoryview(outer.SerializeToString()))
