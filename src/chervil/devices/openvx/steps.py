"""A driver's graph as a step of the CPU's plan: a call of the host, with its weights among the plan's constants."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from chervil.devices.openvx.network import Network, Piece
from chervil.ir.graph import TensorType
from chervil.ir.host import Host
from chervil.ir.plan import CallHost, Plan, walk

FUNCTION = "openvx"


def call_of(subgraph: Piece, number: int, results: Sequence[TensorType]) -> Host:
    return Host(FUNCTION, json.dumps({"subgraph": number, "network": subgraph.network._asdict()}), tuple(results))


def with_weights(plan: Plan, pieces: Sequence[Piece]) -> Plan:
    """They are counted from the end, since lowering decides how many constants the CPU has."""
    return replace(plan, constants=(*plan.constants, *(subgraph.weights for subgraph in reversed(pieces))))


def pieces_of(plan: Plan) -> Iterator[tuple[CallHost, Piece]]:
    for step in walk(plan.steps):
        if isinstance(step, CallHost) and step.function == FUNCTION:
            attributes = json.loads(step.attributes)
            yield step, Piece(Network.from_json(attributes["network"]), plan.constants[-1 - attributes["subgraph"]])
