"""A model as C99 that builds its OpenVX graph, for boards without Python."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from chervil.deploy.export_model import ExportModel
from chervil.deploy.names import comment_text, identifiers
from chervil.deploy.openvx.networks import nodes_source, weights_source
from chervil.deploy.openvx.text import c_float, filled, joined, wrapped
from chervil.devices.openvx.builder import shape_of
from chervil.devices.openvx.network import Piece
from chervil.devices.openvx.partition import Partition
from chervil.devices.openvx.routes import MAX_PARAMETERS, route_of
from chervil.errors import InputError, UnsupportedError, listed
from chervil.formats.writing.names import input_names, output_names
from chervil.ir import dims, ops
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph, Value, describe_origin
from chervil.passes import magnitudes

# The board's driver cannot be probed from here. These are optional in the specification, or fail on Khronos's sample.
UNPORTABLE = {"q7.8": ("average pooling", "bounded relu", "padded max pooling"), "nnef": ("strided slice",)}
_TOLERANCES = {"q7.8": 0.25, "nnef": 1e-3}
_MAX_KNOWN = 1024  # elements of each output


def export(model: ExportModel) -> dict[str, bytes]:
    """In float32, the driver imports NNEF files. In Q7.8, the source makes vx_khr_nn nodes and holds the weights."""
    model.expect_precision("OpenVX", "exact", "q7.8")
    route, found = "q7.8" if model.precision.name == "q7.8" else "nnef", model.precision.ranges.magnitudes()
    graph, name = model.optimized(), model.name
    ports = dict(zip(_port_names(graph), zip((*input_names(graph), *output_names(graph)), _ports(graph))))
    if free := [f"{label!r} {x.type}" for label, x in zip(input_names(graph), graph.inputs) if _is_free(x)]:
        raise InputError(f"OpenVX needs known sizes; fix those of {listed(free)} with --shape")
    split = Partition(graph, route_of(route, dict.fromkeys(UNPORTABLE[route], "not every driver has it"), found))
    _expect_whole(model.label, graph, split, route)

    summary = f"{comment_text(name)} for OpenVX 1.3, in {'Q7.8' if route == 'q7.8' else 'float32'}. Written by Chervil."
    kinds = ["const float"] * len(graph.inputs) + ["float"] * len(graph.outputs)
    common = {"name": name, "summary": summary, "parameters": joined(f"{x} *{y}" for x, y in zip(kinds, ports))}
    sizes = (
        f"#define {f'{name}_{port}'.upper()}_SIZE {x.type.size} /* {comment_text(repr(label))}: {x.type} */"
        for port, (label, x) in ports.items()
    )
    if route == "nnef":
        note, (body, data) = "`folder` holds graph.nnef and its .dat files.", _imported(*split.pieces)
    else:
        note, body = "`folder` is not used.", nodes_source(name, split.pieces)
        data = {f"{name}_weights.c": weights_source(name, split.pieces).encode()}
    results = [x for call in split.graph.effects for x in call.outputs]
    source = filled(
        "common.c",
        **common,
        extension="vx_khr_nn" if route == "q7.8" else "vx_khr_import_kernel",
        graph_count=len(split.pieces) * (2 if route == "q7.8" else 1),
        result_count=len(results),
        result_sizes=joined(x.type.size for x in results),
        route=body,
        steps=_steps(split.graph, list(ports), results),
    )
    sources = [f"{name}_main.c", f"{name}.c", *(file for file in data if file.endswith(".c"))]
    texts = {
        f"{name}.h": filled("header.h", **common, NAME=name.upper(), sizes="\n".join(sizes), folder_note=note),
        f"{name}.c": source,
        f"{name}_main.c": _main(graph, found, **common, sources=" ".join(sources), tolerance=_TOLERANCES[route]),
    }
    return {file: text.encode() for file, text in texts.items()} | data


def _ports(graph: Graph) -> tuple[Value, ...]:
    return *graph.inputs, *graph.outputs


def _port_names(graph: Graph) -> list[str]:
    """The prefixes keep them apart from the names in the templates."""
    names = [*(f"in_{x}" for x in input_names(graph)), *(f"out_{x}" for x in output_names(graph))]
    return identifiers(names, taken=["in_range"])


def _is_free(x: Value) -> bool:
    return bool(dims.symbols_of(*x.shape))


def _under_reshapes(x: Value) -> Value:
    while isinstance(x.op, ops.Reshape):
        x = x.node.inputs[0]
    return x


def _expect_whole(label: str, graph: Graph, split: Partition, route: str) -> None:
    """There is no CPU path beside the driver."""
    lacking = [f"{describe_origin(x.origin)} ({listed(x.reasons, 8)})" for x in split.fallbacks]
    for name, x in zip((*input_names(graph), *output_names(graph)), _ports(split.graph)):
        if x.dtype != FLOAT32 or x.type.size == 0:
            lacking.append(f"{name!r} ({x.type}; the program takes and gives only float32, and nothing empty)")
        elif isinstance(_under_reshapes(x).op, ops.Constant):
            lacking.append(f"{name!r} (a constant)")
    if not lacking and (not split.pieces or len(split.pieces) < len(split.graph.effects)):
        lacking.append("a model that computes nothing" if not split.pieces else "checks at run time")
    if not lacking and route == "nnef" and len(split.pieces) > 1:
        lacking.append(f"more than {MAX_PARAMETERS} inputs and outputs")
    if lacking:
        advice = ". In float32 more operators are at hand" * (route == "q7.8" and bool(split.fallbacks))
        raise UnsupportedError(f"{label} needs what OpenVX lacks: {listed(dict.fromkeys(lacking), 32)}{advice}")


def _imported(subgraph: Piece) -> tuple[str, dict[str, bytes]]:
    network, weights = subgraph
    counts = joined(x.size for x in network.tensors)
    body = filled("import.c", inputs=len(network.inputs), parameters=len(network.tensors), counts=counts)
    return body, {file: weights[start:end].tobytes() for file, start, end in network.files}


def _steps(graph: Graph, ports: Sequence[str], results: Sequence[Value]) -> str:
    """The body of a run. Between the driver's graphs there are only reshapes, which move nothing."""
    places = dict(zip(graph.inputs, ports)) | {x: f"s->results[{n}]" for n, x in enumerate(results)}
    lines = [f"(void){port};" for x, port in zip(graph.inputs, ports) if not graph.users[x]]
    for number, call in enumerate(graph.effects):
        operands = f"(const float *[]){{{joined(places[_under_reshapes(x)] for x in call.inputs)}}}"
        first = results.index(call.output)
        lines.append(f"if (!process(s, {number}, {operands}, s->results + {first})) return s->status;")
    for port, x in zip(ports[len(graph.inputs) :], graph.outputs):
        lines.append(f"memcpy({port}, {places[_under_reshapes(x)]}, {x.type.size} * sizeof(float));")
    return "\n".join(f"    {line}" for line in lines)


def _main(graph: Graph, found: Mapping[str, float], **fields: object) -> str:
    amplitudes = [found.get(magnitudes.name_of(x), 2) / 2 for x in graph.inputs]
    noise = [_noise(n, shape_of(x)) * np.float32(size) for n, (x, size) in enumerate(zip(graph.inputs, amplitudes))]
    answers = [x.reshape(-1) for x in evaluate(graph, noise)]
    steps = [-(-x.size // _MAX_KNOWN) for x in answers]
    return filled(
        "main.c",
        **fields,
        usage=" ".join(name.upper() for name in _port_names(graph)),
        inputs=len(graph.inputs),
        tensors=len(_ports(graph)),
        counts=joined(x.type.size for x in _ports(graph)),
        amplitudes=joined(map(c_float, amplitudes)),
        steps=joined(steps),
        known=wrapped(c_float(number) for x, step in zip(answers, steps) for number in x[::step]),
        arguments=joined(f"data[{n}]" for n in range(len(_ports(graph)))),
    )


def _noise(number: int, shape: Sequence[int]) -> Array:
    """As main.c makes it."""
    mixed = (np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(number + 1)) * np.uint32(2654435761)
    mixed = (mixed ^ mixed >> 15) * np.uint32(2246822519)
    return np.asarray((mixed >> 24) / 128 - 1, FLOAT32).reshape(shape)
