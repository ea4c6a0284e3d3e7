"""The float32 route: operators become an NNEF model, which the driver imports as one kernel."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from chervil.devices.openvx.builder import MAX_AXES, is_constant, shape_of
from chervil.devices.openvx.network import Network, Origin, Piece, VxPort, VxTensor
from chervil.formats.nnef.writing import write
from chervil.ir import build, composites, ops
from chervil.ir.dtypes import BOOL, FLOAT32
from chervil.ir.graph import Graph, Node, Value
from chervil.ir.rewrite import Subgraph


def _kind(op: type, test: Callable[[Any], object] = lambda node: True) -> Callable[[Node], bool]:
    return lambda node: isinstance(node.op, op) and bool(test(node))


def _function(op: type, function: str) -> Callable[[Node], bool]:
    return _kind(op, lambda node: node.op.function == function)


FUNCTIONS = [name for name, (_, kinds) in ops.SIGNATURES.items() if "f" in kinds or "b" in kinds]
FUNCTIONS.remove("rem")
# What a driver may get wrong, each apart from the rest. It must have passed every one that describes a node.
RULES: dict[str, Callable[[Node], bool]] = {
    "convolution": _kind(ops.Conv),
    "grouped convolution": _kind(ops.Conv, lambda node: node.op.groups > 1),
    "dilated convolution": _kind(ops.Conv, lambda node: max(node.op.window.dilations) > 1),
    "1-D or 3-D convolution": _kind(ops.Conv, lambda node: node.output.rank != 4),
    "matrix product": _kind(ops.MatMul),
    "stack of matrix products": _kind(ops.MatMul, lambda node: node.output.rank > 2),
    "max pooling": _function(ops.Pool, "max"),
    "average pooling": _function(ops.Pool, "add"),
    "dilated pooling": _kind(ops.Pool, lambda node: max(node.op.window.dilations, default=1) > 1),
    **{f"reduction by {name}": _function(ops.Reduce, name) for name in ("add", "mul", "min", "max")},
    **{name: _function(ops.Elementwise, name) for name in FUNCTIONS},
    "softmax": _kind(composites.Softmax),
    "normalisation": _kind(composites.Normalize),
    "attention": _kind(composites.Attention),
    "running reduction": _kind(ops.Cumulative),
    "cast": _kind(ops.Cast),
    "reshape": _kind(ops.Reshape),
    "transpose": _kind(ops.Transpose),
    "broadcast": _kind(ops.Broadcast),
    "slice": _kind(ops.Slice),
    "strided slice": _kind(ops.Slice, lambda node: set(node.op.steps) - {1}),
    "pad": _kind(ops.Pad),
    "concat": _kind(ops.Concat),
    "gather": _kind(ops.Gather),
}


def imported(
    nodes: Sequence[Node], outputs: Sequence[Value], origin: Origin, rules: Sequence[str]
) -> tuple[Piece, list[Value]]:
    """The network with its files, and its operands."""
    members = set(nodes)
    operands = list({x: None for node in nodes for x in node.inputs if x.node not in members and not is_constant(x)})
    parameters = [build.parameter(f"input{n}", FLOAT32, _port_shape(x)) for n, x in enumerate(operands)]
    subgraph = Subgraph(tuple(nodes), tuple(operands), tuple(outputs))
    body = subgraph.to_graph(parameters, lambda parameter, x: build.cast(build.reshape(parameter, x.shape), x.dtype))
    results = tuple(build.reshape(build.cast(x, FLOAT32), _port_shape(x)) for x in body.outputs)
    files = write(Graph(body.inputs, results))
    ends = list(accumulate(map(len, files.values())))
    values = [*operands, *outputs]
    ports = [VxPort(n, shape_of(x), x.dtype.name, 1, x.node.origin) for n, x in enumerate(values)]
    tensors, count = [VxTensor(_port_shape(x)[::-1]) for x in values], len(operands)
    network = Network(tensors, ports[:count], ports[count:], origin, rules, files=list(zip(files, [0, *ends], ends)))
    return Piece(network, np.frombuffer(b"".join(files.values()), np.uint8)), operands


def takes(x: Value) -> bool:
    """Bools cross as floats, since drivers differ on their size. An integer might be an index out of range."""
    return x.dtype in (FLOAT32, BOOL) or is_constant(x)


def _port_shape(x: Value) -> tuple[int, ...]:
    return shape_of(x) if 0 < x.rank <= MAX_AXES else (int(np.prod(shape_of(x))),)
