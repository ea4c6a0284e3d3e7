"""Networks of vx_khr_nn nodes as C: tables of their tensors, and the calls that make their nodes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from chervil.deploy.names import c_string
from chervil.deploy.openvx.text import c_float, filled, joined, wrapped
from chervil.devices.openvx.network import ONE, Network, Origin, Piece, VxCall
from chervil.ir.graph import describe_origin

# The graph keeps a scalar for as long as it needs it.
_MULTIPLY = """\
static vx_node multiply(vx_graph g, vx_tensor a, vx_tensor b, vx_float32 scale, vx_enum policy, vx_enum rounding,
                        vx_tensor result) {
    vx_scalar scalar = vxCreateScalar(vxGetContext((vx_reference)g), VX_TYPE_FLOAT32, &scale);
    vx_node handle;
    if (vxGetStatus((vx_reference)scalar) != VX_SUCCESS) return NULL;
    handle = vxTensorMultiplyNode(g, a, b, scalar, policy, rounding, result);
    vxReleaseScalar(&scalar);
    return handle;
}
"""


def nodes_source(name: str, pieces: Sequence[Piece]) -> str:
    networks = [subgraph.network for subgraph in pieces]
    multiplies = any(call.function == "vxTensorMultiplyNode" for x in networks for call in x.calls)
    tables = ("tensors", "inputs", "outputs", "limits", "sums", "add_nodes")
    rows = [[len(x.tensors), *(f"{table}{n}" for table in tables)] for n, x in enumerate(networks)]
    parts = [*[_MULTIPLY] * multiplies, *(_network(name, n, x) for n, x in enumerate(networks))]
    return filled("nodes.c", networks="\n".join([*parts, _table("network", "networks", rows)]))


def weights_source(name: str, pieces: Sequence[Piece]) -> str:
    arrays = [(n, subgraph.weights.view("<i2")) for n, subgraph in enumerate(pieces) if subgraph.weights.size]
    tables = (f"\nconst vx_int16 {name}_weights{n}[] = {{\n{wrapped(raw.tolist())}\n}};\n" for n, raw in arrays)
    return f'/* The weights, in Q7.8. */\n#include "{name}.h"\n{"".join(tables)}'


def _network(name: str, number: int, network: Network) -> str:
    weights = f"{name}_weights{number}"
    places = ["NULL" if x.offset is None else f"{weights} + {x.offset // 2}" for x in network.tensors]
    tensors = [[len(x.dims), f"{{{joined(x.dims)}}}", y, int(x.is_virtual)] for x, y in zip(network.tensors, places)]
    inputs = [[x.tensor, c_float(x.scale * ONE), _overflow(x.origin)] for x in network.inputs]
    outputs = [[x.tensor, c_float(1 / (x.scale * ONE)), '""'] for x in network.outputs]
    limits = [[x.tensor, x.threshold, _overflow(x.origin)] for x in network.limits]
    sums = [[*x[:-1], _overflow(x.origin)] for x in network.sums]
    calls = " &&\n           ".join(f'node(s, {_call(call)}, "{call.function} failed")' for call in network.calls)
    return "\n".join(
        [
            f"extern const vx_int16 {weights}[];",
            _table("tensor_spec", f"tensors{number}", tensors),
            _table("port", f"inputs{number}", [*inputs, [0]]),
            _table("port", f"outputs{number}", [*outputs, [0]]),
            _table("limit", f"limits{number}", [*limits, [0]]),
            _table("sum", f"sums{number}", [*sums, [0]]),
            f"static int add_nodes{number}(state *s, vx_graph g, const tensor *t, vx_enum policy) {{",
            f"    (void)policy;\n    return {calls};\n}}\n",
        ]
    )


def _table(kind: str, name: str, rows: Iterable[Sequence[object]]) -> str:
    lines = "".join(f"    {{{joined(row)}}},\n" for row in rows)
    return f"static const {kind} {name}[] = {{\n{lines}}};\n"


def _overflow(origin: Origin) -> str:
    return c_string(f"{describe_origin(origin):.300}: a value is out of range for Q7.8")


def _call(call: VxCall) -> str:
    function = "multiply" if call.function == "vxTensorMultiplyNode" else call.function
    return f"{function}({joined(['g', *map(_argument, call.arguments)])})"


def _argument(argument: Any) -> str:
    match argument:
        case {"tensor": position}:
            return f"t[{position}].handle"
        case {"scalar": number} | (float() | np.floating() as number):
            return c_float(float(number))
        case {"convolution": fields}:
            return f"&(vx_nn_convolution_params_t){{{joined(fields)}}}, sizeof(vx_nn_convolution_params_t)"
    return str(argument)
