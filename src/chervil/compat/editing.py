"""What a session's options change in its model: weights and seeds. Only such options import `onnx`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import onnx

from chervil.compat import elements
from chervil.errors import ModelError
from chervil.formats.files import Blob, bytes_of, digest_of
from chervil.formats.onnx.parse import bits_of
from chervil.formats.source import Source
from chervil.ir.dtypes import Array

_RANDOM_OPERATORS = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial", "Dropout"),
}


def parsed(source: Source) -> onnx.ModelProto:
    """Without its external data."""
    return onnx.load_model_from_string(bytes(source.main.read()))


def graphs_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """Their subgraphs, at any depth."""
    for node in nodes:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield graph
                yield from graphs_in(graph.node)


def names_read(node: onnx.NodeProto) -> set[str]:
    """With every name that its subgraphs read, their own too."""
    graphs = list(graphs_in([node]))
    inner = {name for graph in graphs for x in graph.node for name in x.input}
    return {*node.input, *inner, *(port.name for graph in graphs for port in graph.output)}


def graphs_of(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for body in (model.graph, *model.functions) for graph in graphs_in(body.node))]


def nodes_of(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for body in (*graphs_of(model), *model.functions) for node in body.node]


def with_initializers(source: Source, arrays: Mapping[str, Array], required: set[str]) -> Source:
    """Each array becomes external data of the new source. Names that are not `required` may belong to other models."""
    model, external, found = parsed(source), dict(source.external), set()
    for tensor in (x for graph in graphs_of(model) for x in graph.initializer if x.name in arrays):
        array = arrays[tensor.name]
        given, own = (elements.number_of(array.dtype), list(array.shape)), (tensor.data_type, list(tensor.dims))
        if given != own:
            types = [f"{elements.tensor_type(number)} of the shape {shape}" for number, shape in (own, given)]
            raise ModelError(f"{source.label}: initializer {tensor.name!r} is a {types[0]}, but was given a {types[1]}")
        found.add(tensor.name)
        if tensor.data_type == onnx.TensorProto.STRING or bits_of(array.dtype) < 8:  # a file stores these otherwise
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
            continue
        location = f"<added initializer {len(external)}>"
        external[location] = Blob.of_bytes(bytes_of(array))
        tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
    if missing := sorted(required - found):
        raise ModelError(f"{source.label} has no initializer {missing[0]!r}")
    return replace(source, main=Blob.of_bytes(model.SerializeToString()), external=external)


def with_seed(source: Source, seed: int) -> Source:
    """Each random operator without a seed gets its own."""
    model = parsed(source)
    nodes = [node for node in nodes_of(model) if draws(node) and all(x.name != "seed" for x in node.attribute)]
    first = int(digest_of(str(seed).encode()), 16)
    for offset, node in enumerate(nodes):
        own = (first + offset) % 2**24  # exact as a float32
        node.attribute.append(onnx.helper.make_attribute("seed", own if node.op_type == "Dropout" else float(own)))
    return replace(source, main=Blob.of_bytes(model.SerializeToString())) if nodes else source


def draws(node: onnx.NodeProto) -> bool:
    """Dropout does only if it has the operand `training_mode`."""
    is_random = node.op_type in _RANDOM_OPERATORS and node.domain in ("", "ai.onnx")
    return is_random and (node.op_type != "Dropout" or len(node.input) > 2)
