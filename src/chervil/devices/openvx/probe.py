"""Tries each rule on a driver. A graph that verifies can still be wrong, so only right answers count."""

import numpy as np

from chervil.devices.openvx import examples
from chervil.devices.openvx.builder import Declined, shape_of
from chervil.devices.openvx.network import ONE, Piece
from chervil.devices.openvx.partition import whole
from chervil.devices.openvx.process import DriverFailure, timeout_check
from chervil.devices.openvx.routes import Route, route_of
from chervil.devices.openvx.session import Session
from chervil.errors import DeviceError, InputError
from chervil.ir.dtypes import BOOL, Array
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph

# With large inputs, Q7.8 overflows, which must not go unnoticed; in float32, a careless exp does.
_SMALL, _LARGE = 2, 120
_FLOAT_TOLERANCE = 1e-4
_MAX_RAW_ERROR = 2  # beside one for each product of a sum


def faults_of(session: Session, name: str) -> dict[str, str]:
    """What the driver did, for each of a route's rules that it failed."""
    faults = {}
    for rule, own in (examples.IMPORTS if name == "nnef" else examples.NODES).items():
        route = route_for(name, rule)
        if fault := next(filter(None, (_fault(session, examples.graph_of(x), route) for x in own)), None):
            faults[rule] = fault
    session.close()
    return faults


def route_for(name: str, rule: str) -> Route:
    """One that tries no earlier rule with the same examples."""
    rivals = {"padded max pooling": "max pooling", "average pooling by convolution": "average pooling"}
    return route_of(name, {rivals[rule]: ""} if rule in rivals else {})


def _fault(session: Session, graph: Graph, route: Route) -> str | None:
    try:
        subgraph, order = whole(graph, route)
    except Declined as declined:  # some rules are only for Q7.8
        return str(declined)
    for size in (_SMALL, _LARGE):
        arrays = [examples.numbers(shape_of(x), size, seed) for seed, x in enumerate(graph.inputs)]
        arrays = [array > 0 if x.dtype == BOOL else array for x, array in zip(graph.inputs, arrays)]
        try:
            (got,) = session.run(subgraph, [arrays[n] for n in order], timeout_check())
        except InputError:
            if size == _SMALL:
                return "the driver gives wrong answers"
            continue
        except DeviceError as error:
            if not isinstance(error.__cause__, DriverFailure):
                raise  # the fault is this machine's, so it is not to be remembered
            session.close()
            return f"the driver fails ({error.__cause__})"
        if not _agrees(got, evaluate(graph, arrays)[0], subgraph):
            return "the driver gives wrong answers" if size == _SMALL else "the driver is wrong on large values"
    return None


def _agrees(got: Array, expected: Array, subgraph: Piece) -> bool:
    network = subgraph.network
    if not network.is_fixed:
        size = np.abs(expected[np.isfinite(expected)], dtype=np.float64)
        slack = _FLOAT_TOLERANCE * (np.median(size) if size.size else 0) + 1e-6
        return np.allclose(got, expected, _FLOAT_TOLERANCE, slack, equal_nan=True)
    products = max((x.size // x.dims[-1] for x in network.tensors if x.offset is not None and network.sums), default=0)
    return np.allclose(got, expected, _FLOAT_TOLERANCE, (_MAX_RAW_ERROR + products) / ONE / network.outputs[0].scale)
