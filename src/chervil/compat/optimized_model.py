"""The file for `optimized_model_filepath`: the model's own nodes, less the constant and the dead ones.

Chervil's fusions have no ONNX form, and the tools that read this file match the exporter's nodes and names.
"""

import math
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from chervil.compat.editing import draws, graphs_of, names_read, nodes_of, parsed
from chervil.compat.errors import Fail, Unsupported
from chervil.compat.options import GraphOptimizationLevel, SessionOptions, config_of
from chervil.formats.files import Blob, Bytes, write_atomically
from chervil.formats.onnx.parse import bits_of, supported_type
from chervil.formats.source import Source, expect_inside
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings

_DATA_FILE = "session.optimized_model_external_initializers_file_name"
_MIN_EXTERNAL_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"
_MAX_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the nodes
_ALIGNMENT = 4096


def write_optimized(source: Source, options: SessionOptions, shapes: Mapping[str, Sequence[int | None]]) -> None:
    path, entries = Path(options.optimized_model_filepath), config_of(options).entries
    if entries.get("session.save_model_format", path.suffix[1:]).upper() == "ORT":
        raise Unsupported(f"cannot write {str(path)!r} in the ORT format; give optimized_model_filepath an .onnx file")
    model = parsed(source)
    if model.ir_version < 4:  # until then every initializer was an input too, though a constant one
        weights = {tensor.name for tensor in model.graph.initializer}
        _keep(model.graph.input, [port.name not in weights for port in model.graph.input])
        model.ir_version = 4
        if not model.opset_import:
            model.opset_import.add(version=1)
    for port in model.graph.input:
        for dim, size in zip(port.type.tensor_type.shape.dim, shapes.get(port.name, ())):
            if size is not None:
                dim.dim_value = size
    if options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL:
        _drop_dead(model.graph)  # such nodes may be unsupported
        _fold_constants(model, source)
        _drop_dead(model.graph)
    _save(model, source, path, entries)


def _fold_constants(model: onnx.ModelProto, source: Source) -> None:
    graph = model.graph
    known = {tensor.name for tensor in graph.initializer} - {port.name for port in graph.input} | {""}
    outputs, is_constant = {port.name for port in graph.output}, []
    for node in graph.node:
        is_constant.append(_is_foldable(node) and known.issuperset(node.input) and outputs.isdisjoint(node.output))
        known.update(node.output if is_constant[-1] else ())
    constants = [node for node, flag in zip(graph.node, is_constant) if flag]
    read = {name for node, flag in zip(graph.node, is_constant) if not flag for name in names_read(node)}
    if wanted := [name for node in constants for name in node.output if name and name in read]:
        operands = {name for node in constants for name in node.input}
        weights = [tensor for tensor in graph.initializer if tensor.name in operands]
        ports = [onnx.ValueInfoProto(name=name) for name in wanted]
        body = onnx.helper.make_graph(constants, "constants", [], ports, weights)
        part = onnx.helper.make_model(body, opset_imports=model.opset_import, functions=model.functions)
        part_source = replace(source, main=Blob.of_bytes(part.SerializeToString()))
        values = CompiledModel(part_source, Options(), Settings()).run({})
        graph.initializer.extend(onnx.numpy_helper.from_array(values[name], name) for name in wanted)
    _keep(graph.node, [not flag for flag in is_constant])


def _is_foldable(node: onnx.NodeProto) -> bool:
    """An initializer holds only a tensor, and quantised weights must stay quantised."""
    is_kept = node.op_type == "DequantizeLinear" or "Sequence" in node.op_type or "Optional" in node.op_type
    has_body = any(attribute.HasField("g") for attribute in node.attribute)
    return node.domain in ("", "ai.onnx") and not (is_kept or has_body or draws(node))


def _drop_dead(graph: onnx.GraphProto) -> None:
    producers = {name: node for node in graph.node for name in node.output if name}
    pending = [port.name for port in (*graph.output, *graph.input)]
    live = set(pending)
    while pending:
        if node := producers.get(pending.pop()):
            pending += (fresh := names_read(node) - live - {""})
            live |= fresh
    _keep(graph.node, [not live.isdisjoint(node.output) for node in graph.node])
    _keep(graph.initializer, [tensor.name in live for tensor in graph.initializer])
    _keep(graph.value_info, [port.name in live for port in graph.value_info])


def _keep(items: MutableSequence[Any], flags: Sequence[bool]) -> None:
    for position in reversed(range(len(flags))):
        if not flags[position]:
            del items[position]


def _save(model: onnx.ModelProto, source: Source, path: Path, entries: Mapping[str, str]) -> None:
    """The result never refers to the source's weight files, which may lie elsewhere or only in memory."""
    tensors = [tensor for graph in graphs_of(model) for tensor in graph.initializer]
    attributes = [x.t for node in nodes_of(model) for x in node.attribute if x.HasField("t")]
    contents = _contents([*tensors, *attributes], source)
    is_large = sum(len(data) for _, data in contents) > _MAX_INLINE_BYTES
    location = entries.get(_DATA_FILE) or (f"{path.name}.data" if is_large else "")
    expect_inside(str(path), location)
    if not (threshold := entries.get(_MIN_EXTERNAL_BYTES, "1024")).isdecimal():
        raise Fail(f"{_MIN_EXTERNAL_BYTES} must be a number of bytes, not {threshold!r}")
    chunks: list[Bytes] = []
    offset = 0
    for tensor, data in contents:
        for name in ("raw_data", "external_data", "data_location"):
            tensor.ClearField(name)
        if not location or len(data) < max(int(threshold), 1):
            tensor.raw_data = bytes(data)
            continue
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", len(data))):
            tensor.external_data.add(key=key, value=str(value))
        chunks += [data, bytes(-len(data) % _ALIGNMENT)]
        offset += len(data) + len(chunks[-1])
    try:
        if chunks:
            write_atomically(path.parent / location, chunks)
        write_atomically(path, [model.SerializeToString()])
    except OSError as error:
        raise Fail(f"cannot write {str(path)!r}: {error.strerror}") from None


def _contents(tensors: Iterable[onnx.TensorProto], source: Source) -> list[tuple[onnx.TensorProto, Bytes]]:
    """The bytes of those tensors that are stored as bytes."""
    read = cache(lambda location: source.external[location].read())
    contents: list[tuple[onnx.TensorProto, Bytes]] = []
    for tensor in tensors:
        if uses_external_data(tensor):
            info, dtype = ExternalDataInfo(tensor), supported_type(tensor.data_type)
            start, size = info.offset or 0, -(-math.prod(tensor.dims) * bits_of(dtype) // 8)
            contents.append((tensor, read(info.location)[start : start + size]))
        elif tensor.HasField("raw_data"):
            contents.append((tensor, tensor.raw_data))
    return contents
