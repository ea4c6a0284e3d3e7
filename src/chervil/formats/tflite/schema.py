"""TFLite's flatbuffer tables as plain data: names, options and tensors."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from chervil.errors import UnsupportedError
from chervil.formats.building import limits
from chervil.formats.building.validate import Opaque
from chervil.formats.tensorflow.program import ComplexType
from chervil.frozen import frozen
from chervil.installing import missing_extra
from chervil.ir import dtypes
from chervil.ir.dtypes import OBJECT, Array, DType

try:
    import tflite
    from flatbuffers import flexbuffers

    from chervil.formats.tflite.fields import integer_at, unread, unread_in
except ImportError as error:
    raise UnsupportedError(missing_extra("a TFLite model", "tflite", error)) from None

__all__ = [
    "UNREAD", "Quantization", "TensorDef", "builtin_of", "custom_options_of", "each", "flexbuffers", "name_in",
    "numbers", "options_of", "tensor_of", "tflite", "unread",
]  # fmt: skip

UNREAD = "unread field"

_NEWER_VALUES = {
    "BuiltinOperator": {209: "STABLEHLO_CASE"},
    "TensorType": {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"},
    "QuantizationDetails": {2: "BlockwiseQuantization", 3: "MultiAxisQuantization"},
}
_PACKED_BITS = {"int2": 2, "int4": 4, "uint4": 4}
_STORED_AS = {"int2": "int8", "int4": "int8", "uint4": "uint8"} | dict.fromkeys(
    ("string", "resource", "variant"), "object"
)
_BUILTIN_CODE_SLOT, _EXTERNAL_BUFFER_SLOT = 3, 10
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}


@frozen
class Quantization:
    """A real number is (quantised value - zero) * scale. Each has one element, or one for each index along the axis."""

    scale: Array
    zero: Array
    axis: int
    block: int = 0  # if not 0, there is a scale for each run of this many elements along the last axis
    as_signed: bool = False  # the tensor is declared as uint8, but holds int8


@frozen
class TensorDef:
    name: str
    dtype: DType | Opaque
    shape: tuple[int, ...]  # -1 for a size that may change
    quantization: Quantization | None
    content: Array | Opaque | None
    bits: int = 0  # of a type narrower than a byte
    is_variable: bool = False  # it keeps its value between runs, and `content` is the first


def each(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]


def numbers(table: Any, field: str) -> Array:
    found = getattr(table, f"{field}AsNumpy")()
    return found if isinstance(found, np.ndarray) else np.zeros(0, np.uint8)  # it gives 0 for an absent vector


@cache
def name_in(enumeration: str, number: int) -> str:
    # Python adds attributes of its own to a class, and since 3.13 one of them is a line number.
    members = {value: name for name, value in vars(getattr(tflite, enumeration)).items() if not name.startswith("_")}
    return (_NEWER_VALUES.get(enumeration, {}) | members).get(number, f"number {number}")


def builtin_of(code: Any) -> str:
    """A writer may fill in either of two fields. The package's `BuiltinCode` disregards the newer one below 127."""
    return name_in("BuiltinOperator", max(code.DeprecatedBuiltinCode(), integer_at(code._tab, _BUILTIN_CODE_SLOT)))


def options_of(operator: Any) -> dict[str, Any]:
    """The builtin options, with their names in snake case. What cannot be read is an `Opaque`, under `UNREAD`."""
    options, unsupported = {}, unread(operator)
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        number = getattr(operator, f"{union}Type")()
        if not number or not (table := getattr(operator, union)()):
            continue
        if not (kind := getattr(tflite, name_in(union, number), None)):
            unsupported = f"the table number {number} of {union}"
            continue
        (own := kind()).Init(table.Bytes, table.Pos)
        unsupported = unsupported or unread(own)
        for field, name in _fields(kind):
            is_vector = hasattr(own, f"{field}AsNumpy")
            options[name] = numbers(own, field).tolist() if is_vector else getattr(own, field)()
    return options | {UNREAD: Opaque(unsupported)} if unsupported else options


def custom_options_of(operator: Any, data: memoryview) -> bytes:
    """Files over 2 GB keep them after the flatbuffer."""
    if (offset := operator.LargeCustomOptionsOffset()) > 1:
        return bytes(np.frombuffer(data, np.uint8, operator.LargeCustomOptionsSize(), offset))
    return bytes(numbers(operator, "CustomOptions"))


@cache
def _fields(kind: type) -> list[tuple[str, str]]:
    fields = [x for x in vars(kind) if not re.search("^_|^GetRoot|^Init$|(Identifier|AsNumpy|Length|IsNone)$", x)]
    return [(field, re.sub("(?<=.)(?=[A-Z])", "_", field).lower()) for field in fields]


def tensor_of(table: Any, model: Any, data: memoryview, subgraph: Any) -> TensorDef:
    """The scales of a blockwise quantisation are another tensor of the `subgraph`."""
    kind, name = name_in("TensorType", table.Type()).lower(), (table.Name() or b"").decode(errors="replace")
    stored, shape = _STORED_AS.get(kind, kind), tuple(numbers(table, "Shape").tolist())
    signature, parameters = tuple(numbers(table, "ShapeSignature").tolist()) or shape, table.Quantization()
    if kind.startswith("complex") and not _unsupported_part(table, model):
        own, raw = ComplexType.named(kind), _buffer(model, table.Buffer(), data)
        constant = replace(own, array=np.frombuffer(raw, kind).reshape(shape)) if len(raw) else None
        return TensorDef(name, own, signature, None, constant)
    if what := _unsupported_part(table, model) or (
        stored not in (*dtypes.NAMES, "object") and f"the element type {kind}"
    ):
        return TensorDef(name, Opaque(what), signature, None, Opaque(what))
    dtype, quantization = dtypes.from_name(stored), None
    if parameters and parameters.DetailsType():
        quantization = _blockwise(parameters.Details(), shape, model, data, subgraph)
    elif parameters and parameters.ScaleLength() and dtypes.is_integer(dtype):
        scale, zero = numbers(parameters, "Scale"), numbers(parameters, "ZeroPoint")
        zero = zero[:1] if len(set(zero.tolist())) == 1 else zero if len(zero) else np.zeros(1, np.int64)
        # Some converters give a bias the axis of its weights.
        quantization = Quantization(scale, zero, parameters.QuantizedDimension() if len(shape) > 1 else 0)
    raw, content = _buffer(model, table.Buffer(), data), None
    if table.IsVariable():
        limits.check_shape(shape)
        first = quantization.zero[0] if quantization and kind == "int8" else 0  # LiteRT resets other types to 0
        content = np.broadcast_to(np.array(first).astype(dtype), shape)
    elif len(raw) or 0 in shape:
        limits.check_shape(shape)
        elements = _elements(raw, kind, dtype)
        if sparsity := table.Sparsity():
            content = _dense(elements, shape, sparsity)
        else:
            content = elements[: math.prod(shape)].reshape(shape)
    return TensorDef(name, dtype, signature, quantization, content, _PACKED_BITS.get(kind, 0), table.IsVariable())


def _unsupported_part(table: Any, model: Any) -> str | None:
    """What a tensor has that is not read here."""
    if integer_at(table._tab, _EXTERNAL_BUFFER_SLOT):
        return "a tensor in an external buffer"
    parameters, sparsity = table.Quantization(), table.Sparsity()
    if parameters and parameters.DetailsType():
        kind, details = name_in("QuantizationDetails", parameters.DetailsType()), parameters.Details()
        if kind != "BlockwiseQuantization":
            return f"the quantisation details {kind}"
        if integer_at(details, 1) != -1:
            return "blockwise quantisation with zero points"
        if what := unread_in(details, kind, 3):
            return what
    buffer = model.Buffers(table.Buffer()) if table.Buffer() < model.BuffersLength() else None
    parts = [parameters, buffer, sparsity, *(each(sparsity, "DimMetadata") if sparsity else ())]
    return unread(table, 1) or next(filter(None, map(unread, parts)), None)


def _blockwise(details: Any, shape: tuple[int, ...], model: Any, data: memoryview, subgraph: Any) -> Quantization:
    index, block = integer_at(details, 0), integer_at(details, 2)
    holder = subgraph.Tensors(index) if 0 <= index < subgraph.TensorsLength() else None
    is_plain = holder and not (holder.Quantization() and holder.Quantization().DetailsType())
    scales = tensor_of(holder, model, data, subgraph).content if is_plain else None
    if not isinstance(scales, np.ndarray) or not dtypes.is_float(scales.dtype):
        raise ValueError(f"tensor {index} cannot hold the scales of a blockwise quantisation")
    if block <= 0 or shape[-1] % block:
        raise ValueError(f"blocks of {block} do not fit the shape {list(shape)}")
    scales = scales.astype(np.float32)
    return Quantization(scales.reshape(*shape[:-1], shape[-1] // block, 1), np.zeros(1, np.int64), -1, block)


def _buffer(model: Any, index: int, data: memoryview) -> Array:
    """Files over 2 GB keep their buffers after the flatbuffer."""
    if index >= max(model.BuffersLength(), 1):
        raise ValueError(f"there is no buffer {index}")
    buffer = model.Buffers(index) if index else None
    if buffer and buffer.Offset() > 1:
        return np.frombuffer(data, np.uint8, buffer.Size(), buffer.Offset())
    return numbers(buffer, "Data") if buffer else np.zeros(0, np.uint8)


def _elements(raw: Array, kind: str, dtype: DType) -> Array:
    if bits := _PACKED_BITS.get(kind):  # the first element is in the lowest bits
        return np.stack([raw << shift for shift in range(8 - bits, -1, -bits)], -1).view(dtype).ravel() >> 8 - bits
    if dtype != OBJECT or not len(raw):
        return np.require(raw.view(dtype), requirements="A") if len(raw) else np.zeros(0, dtype)
    ends = np.frombuffer(raw, np.int32, int(raw[:4].view(np.int32)[0]) + 1, 4)
    return np.array([bytes(raw[a:b]).decode(errors="surrogateescape") for a, b in pairwise(ends)], object)


def _dense(elements: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    """The axes, and then those of the blocks, are visited in some order. Each is dense, or compressed as in CSR."""
    order, blocked = numbers(sparsity, "TraversalOrder").tolist(), numbers(sparsity, "BlockMap").tolist()
    levels, coordinates, count = each(sparsity, "DimMetadata"), list[Array](), 1
    for level in levels:
        if level.Format() == tflite.DimensionType.DENSE:
            if not 0 <= count * level.DenseSize() <= math.prod(shape):
                raise ValueError("a sparse tensor is larger than its shape")
            widths, own = np.full(count, level.DenseSize()), np.tile(np.arange(level.DenseSize()), count)
        else:
            segments, own = _index_vectors(level)
            widths = np.diff(segments)
        coordinates, count = [*(x.repeat(widths) for x in coordinates), own], len(own)
    places = dict(zip(order, coordinates, strict=True))
    for extra, axis in enumerate(blocked, len(shape)):
        places[axis] = places[axis] * levels[order.index(extra)].DenseSize() + places[extra]
    dense = np.zeros(shape, elements.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = elements[:count]
    return dense


def _index_vectors(level: Any) -> Iterator[Array]:
    for field in ("ArraySegments", "ArrayIndices"):
        table, vector = getattr(level, field)(), _INDEX_VECTORS[getattr(level, f"{field}Type")()]()
        vector.Init(table.Bytes, table.Pos)
        yield numbers(vector, "Values").astype(np.int64)
